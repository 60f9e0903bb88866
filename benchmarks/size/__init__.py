"""Bytes, in bodies and on the wire."""
