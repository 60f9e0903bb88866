"""Making bundles whose top node answers."""
