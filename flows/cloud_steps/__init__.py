"""The steps of the cloud flow."""
