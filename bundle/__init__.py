"""The pipeline file and the bundle format."""
