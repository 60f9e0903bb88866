"""Turning an imported model into a bundle, and checking it against its source."""
