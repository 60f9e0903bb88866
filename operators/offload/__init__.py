"""Answering on a node, and choosing when to ask the cloud."""
