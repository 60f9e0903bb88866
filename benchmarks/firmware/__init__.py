"""Exported C on the host and on emulated microcontrollers."""
