"""The settings that a pipeline's Kafka topics are made with, and those that would lose data."""

from collections.abc import Iterator, Mapping

from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster, TopicFacts

PARTITIONS = 8
FRAME_RETENTION_MS = 30 * 86_400_000

# Kafka deletes records by their stamps and refuses some, so no job's clock may set them.
_EVERY_TOPIC = {"cleanup.policy": "delete", "message.timestamp.type": "LogAppendTime"}
_BY_KIND = {
    "alerts": {"retention.ms": str(FRAME_RETENTION_MS)},
    "frames": {"retention.ms": str(FRAME_RETENTION_MS)},
    "bundles": {"retention.ms": "-1", "retention.bytes": "-1"},
    "sites": {"cleanup.policy": "compact"},
}
_IN_ONE_PARTITION = ("alerts", "bundles", "dead-letters", "sites")


def prepare_topic(cluster: KafkaCluster, name: str, partitions: int = PARTITIONS) -> TopicFacts:
    """Make a pipeline's topic unless it exists, and refuse one that would lose data."""
    kind = name.rpartition(".")[2]
    partitions = cluster.ensure_topic(
        name,
        partitions=1 if kind in _IN_ONE_PARTITION else partitions,
        settings=_EVERY_TOPIC | _BY_KIND.get(kind, {}),
    )
    if kind == "bundles" and partitions > 1:
        raise UserError(
            f'the Kafka topic "{name}": expected 1 partition, so that rollouts keep their order, '
            f"got {partitions}. Delete it, and the cloud makes it again."
        )
    if faults := list(_faults(kind, cluster.settings_of(name))):
        found, wanted = (", ".join(it) for it in zip(*faults, strict=True))
        raise UserError(
            f'the Kafka topic "{name}" has {found}, with which Kafka deletes records that are '
            f"still needed. Set {wanted} on it."
        )
    return cluster.describe(name) or TopicFacts("", partitions)


def _faults(kind: str, settings: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each harmful setting and its remedy. One that we may not see is taken to be right."""
    if kind != "sites" and "compact" in (policy := settings.get("cleanup.policy", "")):
        yield f"cleanup.policy={policy}", "cleanup.policy=delete"
    for limit in _BY_KIND["bundles"] if kind == "bundles" else ():
        if int(settings.get(limit, -1)) >= 0:
            yield f"{limit}={settings[limit]}", f"{limit}=-1"
