"""What `init` works out about a recording."""
