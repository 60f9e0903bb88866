"""Frames and receipts over a LoRaWAN network server."""
