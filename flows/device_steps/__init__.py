"""The steps of the device flow."""
