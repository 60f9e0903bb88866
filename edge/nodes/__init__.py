"""Devices and gateways: readings and children's frames in, frames out."""
