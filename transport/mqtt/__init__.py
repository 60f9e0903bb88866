"""An MQTT client that starts offline and mends its own connection."""
