"""Writing a device as C for a microcontroller. The templates are in `c/` and `library/`."""
