"""What runs on a device or a gateway."""
