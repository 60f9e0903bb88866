"""One Kafka topic, as the little that its readers need of it."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Protocol

from kafka import TopicPartition, errors

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import TIMEOUT_MS, KafkaCluster
from thinwire.transport.kafka.kafka_internals import bearings
from thinwire.transport.kafka.topic_settings import PARTITIONS, prepare_topic
from thinwire.transport.kafka.writer import KafkaWriter

_METADATA_EVERY_MS = 3000
_PROBE_EVERY_S = 5.0


class Extent(NamedTuple):
    """The records that a topic holds."""

    topic_id: str
    """Differs between topics that had the same name."""
    starts: dict[int, int]
    stops: dict[int, int]


class Topic(Protocol):
    """Any method may raise `ConnectionError`. A record has the fields of kafka-python's."""

    name: str

    def open(self) -> Extent:
        """Connect afresh, following no partition."""

    def is_steady(self) -> bool:
        """Whether it is open, and since then nothing has happened that could change its offsets."""

    def end(self, partition: int) -> int:
        """Ask which offset the next record will get."""

    def follow(self, offsets: Mapping[int, int]) -> None:
        """Have `poll` go on from these offsets, and from where it is in other partitions."""

    def poll(self) -> Mapping[int, list[Any]]:
        """Return the next records of each partition. They count only if it is still steady."""

    def progress(self, partition: int) -> tuple[int, int | None]:
        """Return the offset that `poll` has reached, and the end if it has seen that."""

    def append(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """Write keys and values, and return once they are safe."""

    def close(self) -> None: ...


class KafkaTopic:
    """A `Topic` in a real cluster. If it is `kept`, it is made again whenever it has gone."""

    def __init__(
        self,
        cluster: KafkaCluster,
        name: str,
        counters: Counters,
        stop: threading.Event | None = None,
        *,
        kept: bool = False,
    ) -> None:
        self.name = name
        self._cluster, self._counters, self._kept = cluster, counters, kept
        self._stop = stop or threading.Event()
        self._consumer: Any = None
        self._bearings: Any = None
        self._parts: dict[int, TopicPartition] = {}
        self._followed: dict[int, int] = {}
        self._probe_s = 0.0

    def open(self, since_ns: int | None = None) -> Extent:
        """With `since_ns`, the extent starts at the first records that arrived from then on."""
        self.close()
        facts = (
            prepare_topic(self._cluster, self.name, len(self._parts) or PARTITIONS)
            if self._kept
            else self._cluster.describe(self.name)
        )
        if facts is None:
            raise UserError(
                f'Kafka at {self._cluster.address} has no topic "{self.name}". Has the bridge run?'
            )
        consumer = self._consumer = self._cluster.consumer(metadata_max_age_ms=_METADATA_EVERY_MS)
        self._parts = {it: TopicPartition(self.name, it) for it in range(facts.partitions)}
        parts, self._followed = list(self._parts.values()), {}
        with self._translated():
            consumer.assign(parts)
            consumer.pause(*parts)
            starts = consumer.beginning_offsets(parts, TIMEOUT_MS)
            topic_id, leaders = found = bearings(consumer, self.name)
            stops = consumer.end_offsets(parts, TIMEOUT_MS)
            if since_ns is not None:
                times = dict.fromkeys(parts, max(since_ns // 10**6, 0))
                first = consumer.offsets_for_times(times, TIMEOUT_MS)
                starts = {it: first[it].offset if first.get(it) else stops[it] for it in parts}
        for part in parts:
            consumer.seek(part, stops[part])
        if len(leaders) == len(parts) and str(topic_id) == facts.topic_id:
            self._bearings = found
        self._probe_s = time.monotonic() + _PROBE_EVERY_S
        return Extent(
            facts.topic_id,
            {it.partition: starts[it] for it in parts},
            {it.partition: stops[it] for it in parts},
        )

    def is_steady(self) -> bool:
        if self._bearings and bearings(self._consumer, self.name) != self._bearings:
            self._bearings = None
        return self._bearings is not None

    def end(self, partition: int) -> int:
        part = self._parts[partition]
        with self._translated():
            return int(self._consumer.end_offsets([part], TIMEOUT_MS)[part])

    def follow(self, offsets: Mapping[int, int]) -> None:
        for number, offset in offsets.items():
            self._consumer.seek(self._parts[number], offset)
            self._consumer.resume(self._parts[number])
        self._followed |= offsets

    def poll(self) -> dict[int, list[Any]]:
        with self._translated():
            # A broker that hangs, or a link that has died, looks just like a quiet topic.
            if time.monotonic() >= self._probe_s:
                self._probe_s = time.monotonic() + _PROBE_EVERY_S
                self._consumer.end_offsets(list(self._parts.values()), int(_PROBE_EVERY_S * 1000))
            try:
                return {it.partition: some for it, some in self._consumer.poll(100).items()}
            except (errors.OffsetOutOfRangeError, errors.LogTruncationError):
                self._bearings = None
                return {}

    def progress(self, partition: int) -> tuple[int, int | None]:
        part = self._parts[partition]
        with self._translated():
            position = self._consumer.position(part, 0)
        if position is None:
            return self._followed[partition], None
        return position, self._consumer.highwater(part)

    def append(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        with closing(KafkaWriter(self._cluster, self._counters, self._stop)) as writer:
            for key, value in records:
                writer.send(self.name, key, value)
                writer.flush()

    def close(self) -> None:
        consumer, self._consumer, self._bearings = self._consumer, None, None
        if consumer:
            consumer.close(autocommit=False, timeout_ms=0)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (errors.AuthorizationError, errors.UnsupportedCodecError) as error:
            raise UserError(f'Kafka refuses to read "{self.name}": {error}') from error
        except errors.KafkaError as error:
            self._bearings = None
            address = self._cluster.address
            raise ConnectionError(f"Kafka at {address} cannot be read: {error}") from error
