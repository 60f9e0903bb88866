"""The small coding model, for nodes that have no room for tables."""
