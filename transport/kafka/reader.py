"""Reading a topic's partitions from known offsets, on a thread that no flow waits for."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from kafka import TopicPartition, errors

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import TIMEOUT_MS, KafkaCluster

MAX_WAITING_BYTES = 8 << 20
_CHECK_EVERY_S = 5.0
_BYTES_A_RECORD = 300


class Extent(NamedTuple):
    """The records that a topic holds."""

    topic_id: str
    """Differs between topics that had the same name."""
    starts: dict[int, int]
    stops: dict[int, int]


@contextmanager
def reached_by_user() -> Iterator[None]:
    """A job waits for Kafka, but to a command, one that is not there is a wrong address."""
    try:
        yield
    except ConnectionError as error:
        raise UserError(f"{error}. Check --kafka, or start one with `thinwire up`.") from error


def extent_of(cluster: KafkaCluster, topic: str, since_ns: int | None = None) -> Extent:
    """Return each partition's offsets, starting from the records that arrived at `since_ns`."""
    with closing(cluster.consumer()) as consumer:
        try:
            numbers = consumer.partitions_for_topic(topic)
            if not numbers:
                raise UserError(
                    f'Kafka at {cluster.address} has no topic "{topic}". Has the bridge run?'
                )
            parts = [TopicPartition(topic, number) for number in sorted(numbers)]
            starts = consumer.beginning_offsets(parts, TIMEOUT_MS)
            stops = consumer.end_offsets(parts, TIMEOUT_MS)
            if since_ns is not None:
                times = dict.fromkeys(parts, max(since_ns // 10**6, 0))
                found = consumer.offsets_for_times(times, TIMEOUT_MS)
                starts = {it: found[it].offset if found.get(it) else stops[it] for it in parts}
        except errors.KafkaError as error:
            raise ConnectionError(f"Kafka at {cluster.address} does not answer: {error}") from error
        return Extent(
            cluster.topic_id(topic),
            {it.partition: starts[it] for it in parts},
            {it.partition: stops[it] for it in parts},
        )


class KafkaReader:
    """Keeps a bounded supply of records for each of the partitions in `offsets`."""

    def __init__(
        self, cluster: KafkaCluster, topic: str, offsets: Mapping[int, int], counters: Counters
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self._counters = counters
        self._parts = {number: TopicPartition(topic, number) for number in offsets}
        self._waiting: dict[int, deque[Any]] = {number: deque() for number in offsets}
        self._fetched_to = dict(offsets)
        self._behind = dict.fromkeys(offsets, 1)
        self._added_bytes = self._taken_bytes = 0
        self._failure: BaseException | None = None
        self._closed = threading.Event()
        self._consumer = cluster.consumer()
        self._consumer.assign(list(self._parts.values()))
        for number, offset in offsets.items():
            self._consumer.seek(self._parts[number], offset)
        self._thread = threading.Thread(target=self._run, name="thinwire-kafka", daemon=True)
        self._thread.start()

    def take(self, partition: int, most_bytes: int) -> list[Any]:
        """Return records that have been fetched, without waiting."""
        if self._failure:
            raise self._failure
        records, waiting, size = [], self._waiting[partition], 0
        while waiting and size < most_bytes:
            records.append(waiting.popleft())
            size += _size(records[-1])
        self._taken_bytes += size
        return records

    def has_reached(self, partition: int, offset: int) -> bool:
        """Whether every record before `offset` has been taken."""
        return self._fetched_to[partition] >= offset and not self._waiting[partition]

    def is_caught_up(self, partition: int) -> bool:
        """Whether Kafka is known to hold nothing more."""
        return not self._behind[partition] and not self._waiting[partition]

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2)

    def _run(self) -> None:
        consumer = self._consumer
        check_s, partitions, reachable = 0.0, 0, True
        try:
            while not self._closed.is_set():
                if self._added_bytes - self._taken_bytes > MAX_WAITING_BYTES:
                    time.sleep(0.005)
                    continue
                try:
                    if time.monotonic() >= check_s:
                        check_s, reachable = time.monotonic() + _CHECK_EVERY_S, False
                        consumer.end_offsets(list(self._parts.values()), int(_CHECK_EVERY_S * 1000))
                        partitions, reachable = self._check_partitions(partitions), True
                        self._counters.problem("kafka reads", None)
                    self._fetch(reachable)
                except errors.OffsetOutOfRangeError:
                    self._skip_gaps()
                except (errors.AuthorizationError, errors.UnsupportedCodecError) as error:
                    raise UserError(f'Kafka refuses to read "{self._topic}": {error}') from error
                except errors.KafkaError as error:
                    problem = f"Kafka at {self._cluster.address} cannot be read: {error}"
                    self._counters.problem("kafka reads", problem)
                    self._counters.warn("kafka", problem)
                    self._behind = dict.fromkeys(self._parts, 1)
                    self._closed.wait(0.2)
        except BaseException as error:
            self._failure = error
        finally:
            consumer.close(autocommit=False, timeout_ms=0)

    def _fetch(self, reachable: bool) -> None:
        consumer = self._consumer
        fetched = consumer.poll(timeout_ms=100)
        for number, part in self._parts.items():
            end, position = consumer.highwater(part), consumer.position(part, 0)
            if records := fetched.get(part):
                self._added_bytes += sum(map(_size, records))
                self._waiting[number].extend(records)
            if position is not None:
                self._fetched_to[number] = position
            known = end is not None and position is not None and (reachable or bool(fetched))
            self._behind[number] = max(end - position, 0) if known else 1
        self._counters.levels["records_behind"] = sum(self._behind.values())

    def _check_partitions(self, before: int) -> int:
        now = len(self._consumer.partitions_for_topic(self._topic) or ())
        if now > before > 0:
            raise OSError(f'the Kafka topic "{self._topic}" has new partitions. Start again.')
        return now or before

    def _skip_gaps(self) -> None:
        """Go on from the oldest record that there is, and report what was missed."""
        try:
            parts = list(self._parts.values())
            starts = self._consumer.beginning_offsets(parts, TIMEOUT_MS)
            stops = self._consumer.end_offsets(parts, TIMEOUT_MS)
        except errors.KafkaError:
            return
        for number, part in self._parts.items():
            offset, start = self._fetched_to[number], starts[part]
            if not start <= offset <= stops[part]:
                detail = (
                    f"Kafka no longer has offset {offset}, so reading goes on from {start}. "
                    "Predictions for the frames that it deleted are lost. Raise retention.ms"
                )
                source = f"{self._topic} partition {number}"
                self._counters.set_aside("deleted by Kafka", source, detail, max(start - offset, 1))
                self._fetched_to[number] = start
            self._consumer.seek(part, self._fetched_to[number])


def _size(record: Any) -> int:
    return len(record.value or b"") + _BYTES_A_RECORD
