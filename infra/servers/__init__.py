"""Real Mosquitto and Kafka as child processes, for `up` and for tests."""
