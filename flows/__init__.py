"""Bytewax dataflows, the bridge and the Kafka connectors."""
