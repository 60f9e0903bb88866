"""What a replay puts around the device and cloud flows."""
