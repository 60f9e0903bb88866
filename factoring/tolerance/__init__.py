"""When a device that sends on change should speak early."""
