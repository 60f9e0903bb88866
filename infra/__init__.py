"""Broker configuration, the launcher behind `up`, and deployment files."""
