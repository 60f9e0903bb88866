"""A node's input and output: reading sources, the outbox and the MQTT uplink."""
