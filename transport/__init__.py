"""What passes between jobs, and the MQTT and Kafka clients that carry it."""
