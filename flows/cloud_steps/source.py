"""The frames topic as a Bytewax source, with the time for which it has been caught up.

Bytewax asks for a source's parts only once, and needs the same ones for as long as its state
lives, while a topic may gain partitions or come back with fewer. So its parts are a fixed number
of lanes, and each partition belongs to the lane of its number's remainder.
"""

import threading
import time
from datetime import datetime
from typing import Any

from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition

from thinwire.bundle.pipeline import Pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import AT_ONCE, rest
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.position import Position
from thinwire.transport.kafka.reader import Extent, KafkaReader, Reader
from thinwire.transport.kafka.records import CaughtUp, DeadLetter, Delivery, read_record

VERSION = 2
CAUGHT_UP_EVERY_S = 0.2
ROUND_S = 0.02
BATCH_BYTES = 256 << 10
_BATCH_TICKS = 250_000
_SMALLEST_FRAME_BYTES = 20


Fetched = Delivery | DeadLetter | CaughtUp


class Lane:
    """One of so many `lanes`. It reads no clock and never waits."""

    def __init__(self, number: int, lanes: int, batch_bytes: int = BATCH_BYTES) -> None:
        self.number, self._lanes, self._batch_bytes = number, lanes, batch_bytes
        self.has_backlog = False
        self._all: tuple[int, ...] | None = None
        self._own: list[int] = []
        self._reported_s: float | None = None

    def resume(self, state: dict[str, Any] | None) -> dict[int, Position]:
        """Return the positions in a snapshot. In version 1, a lane was one partition."""
        if state and state["version"] == 1:
            return {self.number: Position(state["topic_id"], state["offset"])}
        return {number: Position(*it) for number, it in state["positions"].items()} if state else {}

    def snapshot(self, positions: dict[int, Position]) -> dict[str, Any]:
        own = {n: tuple(it) for n, it in positions.items() if n % self._lanes == self.number}
        return {"version": VERSION, "positions": own}

    def read(self, reader: Reader, now_s: float) -> list[Fetched]:
        """Return what the reader has for this lane, at a time on the monotonic clock."""
        reader.check()
        if (partitions := reader.partitions) is not self._all:
            self._all = partitions
            self._own = [it for it in partitions if it % self._lanes == self.number]
        records = []
        for partition in self._own:
            records += reader.take(partition, self._batch_bytes // len(self._own) + 1)
        self.has_backlog = sum(len(it.value or b"") for it in records) >= self._batch_bytes // 4
        batch: list[Fetched] = list(map(read_record, records))
        if self._reported_s is None:
            self._reported_s = now_s
        waited_s = now_s - self._reported_s
        if (
            waited_s >= CAUGHT_UP_EVERY_S
            and reader.is_open
            and all(map(reader.is_caught_up, self._own))
        ):
            self._reported_s = now_s
            batch.append(CaughtUp(self.number, self._lanes, min(waited_s, 2 * CAUGHT_UP_EVERY_S)))
        return batch


class _Rounds:
    """Has a process's lanes read together, so that they share the fixed costs of a batch.

    Left to wait, Bytewax would wake every millisecond. It runs the whole flow between two reads
    of a lane, so sleeping once for each round, and not for each lane, holds nothing up.
    """

    def __init__(self) -> None:
        self._entered: set[int] = set()
        self._next_s = 0.0

    def enter(self, lane: int) -> None:
        if lane in self._entered:
            rest(max(self._next_s - time.monotonic(), 0))
            self._entered.clear()
            self._next_s = time.monotonic() + ROUND_S
        self._entered.add(lane)

    def hurry(self) -> None:
        """Start the next round at once, because there is a backlog."""
        self._next_s = 0.0


class FrameSource(FixedPartitionedSource[Fetched, Any]):
    """Reads just the records of `extent` if `bounded`, and otherwise all until `stop`."""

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
        lanes: int | None = None,
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self.extent = extent
        self._counters = counters
        self.stop = stop
        self._bounded = bounded
        self._lanes = lanes or len(extent.starts)
        # Sensors that stand still make frames of many ticks and few bytes.
        ticks = pipeline.quiet_ns // pipeline.hop_ns if pipeline else 1
        self._batch_bytes = min(_BATCH_TICKS // ticks * _SMALLEST_FRAME_BYTES, BATCH_BYTES)
        self._rounds = _Rounds()
        self._built: set[int] = set()
        self._positions: dict[int, Position] = {}
        self._reader: KafkaReader | None = None

    def list_parts(self) -> list[str]:
        return [str(number) for number in range(self._lanes)]

    def build_part(self, step_id: str, for_part: str, resume_state: Any) -> "_Part":
        # Bytewax builds parts as their state loads, so a reader may already have begun.
        self.close()
        lane = Lane(number := int(for_part), self._lanes, self._batch_bytes)
        self._built.add(number)
        self._positions |= lane.resume(resume_state)
        if self._bounded:
            self._positions[number] = Position(self.extent.topic_id, self.extent.starts[number])
        return _Part(self, lane)

    def reader(self) -> Reader:
        """Return the one reader that this process's lanes share."""
        if self._reader is None:
            built = self._built.copy()
            self._reader = KafkaReader(
                self._cluster,
                self._topic,
                self._positions,
                self._counters,
                lambda it: (it if self._bounded else it % self._lanes) in built,
                kept=not self._bounded,
            )
        self._counters.note_step()
        return self._reader

    def positions(self) -> dict[int, Position]:
        return self._reader.positions if self._reader else self._positions

    def next_batch(self, lane: Lane) -> list[Fetched]:
        if self.stop.is_set():
            raise StopIteration
        self._rounds.enter(lane.number)
        if self._bounded:
            return self._next_of_extent(lane.number)
        batch = lane.read(self.reader(), time.monotonic())
        if lane.has_backlog:
            self._rounds.hurry()
        return batch

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._positions, self._reader = self._reader.positions.copy(), None

    def _next_of_extent(self, partition: int) -> list[Fetched]:
        reader, stops = self.reader(), self.extent.stops
        if all(reader.has_reached(*it) for it in stops.items()):
            self.close()
            self.stop.set()
            raise StopIteration
        # What came since is not wanted, but must not fill the reader.
        if records := reader.take(partition, self._batch_bytes):
            self._rounds.hurry()
        return [read_record(it) for it in records if it.offset < stops[partition]]


class _Part(StatefulSourcePartition[Fetched, Any]):
    def __init__(self, source: FrameSource, lane: Lane) -> None:
        self._source, self._lane = source, lane

    def next_batch(self) -> list[Fetched]:
        return self._source.next_batch(self._lane)

    def next_awake(self) -> datetime:
        return AT_ONCE

    def snapshot(self) -> Any:
        return self._lane.snapshot(self._source.positions())
