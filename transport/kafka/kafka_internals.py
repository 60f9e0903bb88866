"""All that thinwire takes from kafka-python's private names."""

from typing import Any

from kafka import KafkaProducer


def forbid_topic_creation(client: Any) -> None:
    """Do what `allow_auto_create_topics=False` should, which the client does not pass on."""
    cluster = client._metadata if isinstance(client, KafkaProducer) else client._cluster
    cluster.config["allow_auto_create_topics"] = False


def bearings(consumer: Any, topic: str) -> tuple[Any, dict[int, Any]]:
    """Return a topic's id and, for each partition, its leader's epoch and our connection to it.

    The client reconnects and follows new leaders without a word, and only this shows that it has.
    """
    cluster, connections = consumer._manager.cluster, consumer._manager._conns
    partitions = cluster._partitions.get(topic, {}).items()
    leaders = {n: (it.leader_epoch, connections.get(it.leader_id)) for n, it in partitions}
    return cluster.topic_id(topic), leaders
