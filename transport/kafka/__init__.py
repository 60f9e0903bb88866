"""Kafka clients with safe settings, and the records that they carry."""
