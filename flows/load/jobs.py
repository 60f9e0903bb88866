"""A bridge and a cloud of the load test's own, and the topics between them."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from kafka import TopicPartition, errors
from kafka.admin import ConfigResource

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.infra.servers.server import LOOPBACK, Server
from thinwire.transport.kafka.cluster import TIMEOUT_MS, KafkaCluster
from thinwire.transport.kafka.reader import extent_of
from thinwire.transport.topics import Topics

RETENTION_MS = 3_600_007
"""An hour, and a mark that no deployment's topic has: only topics with it are ever emptied."""
_LOGINS = ("THINWIRE_MQTT_", "THINWIRE_KAFKA_")

log = logging.getLogger(__name__)


class Job(Server):
    """A Python module in a child process."""

    def __init__(self, name: str, module: str, arguments: Sequence[object]) -> None:
        super().__init__(None, LOOPBACK, None)
        self.name = self._name = name
        self._arguments = [sys.executable, "-m", module, *map(str, arguments)]

    def usage(self) -> tuple[float, float] | None:
        """Its CPU seconds so far and its peak memory in bytes, where the system tells them."""
        return process_usage(self.pid)

    def _prepare(self) -> list[str]:
        # The options' twins are meant for the user's own jobs: their state, outputs and sites.
        twins = [it for it in os.environ if it.startswith("THINWIRE_")]
        unset = [word for it in twins if not it.startswith(_LOGINS) for word in ("-u", it)]
        return ["env", *unset, *self._arguments]

    def _wait_ready(self) -> None:
        """It has no port. It is ready when a prediction comes through."""


def process_usage(pid: int | None) -> tuple[float, float] | None:
    """Return a process's CPU seconds and peak memory in bytes, if Linux's /proc has them."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        peak_kb = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
    except (OSError, IndexError):
        return None
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(peak_kb) * 1024


def renamed(bundle: Bundle, name: str) -> Bundle:
    """Return the same model under other topics."""
    pipeline = load_pipeline({**bundle.pipeline.source, "name": name}, bundle.pipeline.origin)
    return Bundle(pipeline, bundle.parts, bundle.cloud)


@contextmanager
def own_jobs(
    bundle: Bundle, mqtt: str, kafka: str, cloud: Sequence[str] = ("thinwire.cli", "cloud")
) -> Iterator[list[Job]]:
    """Run a bridge and a cloud on empty topics. `cloud` is a module and its first arguments."""
    cluster, topics = KafkaCluster.from_address(kafka), Topics(bundle.pipeline.name)
    with ExitStack() as stack:
        for topic in (topics.kafka_frames, topics.kafka_predictions):
            cluster.ensure_topic(topic, retention_ms=RETENTION_MS)
            empty_topic(cluster, topic)
            stack.callback(empty_topic, cluster, topic)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="thinwire-load-")))
        bundle.save(path := folder / "bundle")
        both = [path, "--kafka", kafka]
        replies = ["--to-mqtt", mqtt] if bundle.pipeline.offload.is_learnt else []
        jobs = [
            Job("bridge", "thinwire.cli", ["bridge", *both, "--mqtt", mqtt]),
            Job("cloud", cloud[0], [*cloud[1:], *both, *replies, "--state", folder / "state"]),
        ]
        yield [stack.enter_context(job) for job in jobs]


def empty_topic(cluster: KafkaCluster, topic: str) -> None:
    """Delete an earlier test's records, which a new cloud would otherwise work through first."""
    try:
        _, starts, stops = extent_of(cluster, topic)
        if starts == stops:
            return
        with closing(cluster.admin()) as admin:
            settings = admin.describe_configs([ConfigResource("topic", topic)])["topic"][topic]
            if settings.get("retention.ms", {}).get("value") != str(RETENTION_MS):
                log.warning('"%s" was not made by a load test, so its records stay', topic)
                return
            ends = {TopicPartition(topic, number): stop for number, stop in stops.items()}
            admin.delete_records(ends, TIMEOUT_MS)
    except (errors.KafkaError, ConnectionError) as error:
        log.warning('"%s" could not be emptied, so its records stay: %s', topic, error)
