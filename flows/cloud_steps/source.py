"""The frames topic as a Bytewax source, with the time for which it has been caught up."""

import threading
import time
from datetime import UTC, datetime
from typing import Any

from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition

from thinwire.bundle.pipeline import Pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import patiently
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import Extent, KafkaReader
from thinwire.transport.kafka.records import CaughtUp, DeadLetter, Delivery, read_record

VERSION = 1
CAUGHT_UP_EVERY_S = 0.2
ROUND_S = 0.02
_AT_ONCE = datetime.fromtimestamp(0, UTC)
BATCH_BYTES = 256 << 10
_BATCH_TICKS = 250_000
_SMALLEST_FRAME_BYTES = 20


Fetched = Delivery | DeadLetter | CaughtUp


class _Rounds:
    """Has a process's partitions read together, so that they share the fixed costs of a batch.

    Left to wait, Bytewax would wake every millisecond. It runs the whole flow between two reads
    of a partition, so sleeping once for each round, and not for each partition, holds nothing up.
    """

    def __init__(self) -> None:
        self._entered: set[int] = set()
        self._next_s = 0.0

    def enter(self, partition: int) -> None:
        if partition in self._entered:
            time.sleep(max(self._next_s - time.monotonic(), 0))
            self._entered.clear()
            self._next_s = time.monotonic() + ROUND_S
        self._entered.add(partition)

    def hurry(self) -> None:
        """Start the next round at once, because there is a backlog."""
        self._next_s = 0.0


class FrameSource(FixedPartitionedSource[Fetched, Any]):
    """Reads from the start of `extent`, to its end if `bounded` and otherwise until `stop`."""

    def __init__(
        self,
        cluster: KafkaCluster,
        topic: str,
        extent: Extent,
        counters: Counters,
        stop: threading.Event,
        *,
        bounded: bool = False,
        pipeline: Pipeline | None = None,
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self.extent = extent
        self._counters = counters
        self.stop = stop
        self.bounded = bounded
        # Sensors that stand still make frames of many ticks and few bytes.
        ticks = pipeline.quiet_ns // pipeline.hop_ns if pipeline else 1
        self.batch_bytes = min(_BATCH_TICKS // ticks * _SMALLEST_FRAME_BYTES, BATCH_BYTES)
        self.rounds = _Rounds()
        self._offsets: dict[int, int] = {}
        self._reader: KafkaReader | None = None

    def list_parts(self) -> list[str]:
        return [str(number) for number in self.extent.starts]

    def build_part(self, step_id: str, for_part: str, resume_state: Any) -> "_Partition":
        number = int(for_part)
        offset = self.extent.starts[number]
        if resume_state and resume_state["topic_id"] == self.extent.topic_id:
            offset = resume_state["offset"]
        elif resume_state:
            self._counters.warn(
                "topic", f'"{self._topic}" is a new topic, and is read from its start'
            )
        self._offsets[number] = offset
        # Bytewax builds partitions as their state loads, so a reader may already have begun.
        self.close()
        return _Partition(self, number, self._offsets)

    def reader(self) -> KafkaReader:
        """Return the one reader that this process's partitions share."""
        if self._reader is None:
            self._reader = patiently(
                lambda: KafkaReader(self._cluster, self._topic, self._offsets, self._counters),
                self._counters,
                self.stop,
            )
        self._counters.alive_at = time.monotonic()
        return self._reader

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None


class _Partition(StatefulSourcePartition[Fetched, Any]):
    def __init__(self, source: FrameSource, number: int, offsets: dict[int, int]) -> None:
        self._source = source
        self._number = number
        self._offsets = offsets
        self._reported_s = time.monotonic()

    def next_batch(self) -> list[Fetched]:
        source, number = self._source, self._number
        if source.stop.is_set():
            raise StopIteration
        stops = source.extent.stops
        if source.bounded and all(offset >= stops[it] for it, offset in self._offsets.items()):
            source.close()
            raise StopIteration
        source.rounds.enter(number)
        reader, end = source.reader(), stops[number]
        if source.bounded and (self._offsets[number] >= end or reader.has_reached(number, end)):
            # What came since is not wanted, but must not fill the reader.
            self._offsets[number] = end
            reader.take(number, BATCH_BYTES)
            return []
        records = reader.take(number, source.batch_bytes)
        if sum(len(record.value or b"") for record in records) >= source.batch_bytes // 4:
            source.rounds.hurry()
        if records:
            self._offsets[number] = records[-1].offset + 1
        batch: list[Fetched] = [
            read_record(record) for record in records if not source.bounded or record.offset < end
        ]
        waited_s = time.monotonic() - self._reported_s
        if waited_s >= CAUGHT_UP_EVERY_S and not source.bounded and reader.is_caught_up(number):
            self._reported_s += waited_s
            batch.append(
                CaughtUp(number, len(source.extent.starts), min(waited_s, 2 * CAUGHT_UP_EVERY_S))
            )
        return batch

    def next_awake(self) -> datetime:
        return _AT_ONCE

    def snapshot(self) -> Any:
        topic_id = self._source.extent.topic_id
        return {"version": VERSION, "topic_id": topic_id, "offset": self._offsets[self._number]}
