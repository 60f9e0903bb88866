"""Reading a topic so that no record is skipped, whatever happens to the topic.

Whenever a topic may have changed, its last record that was read is fetched again and compared.
If Kafka no longer has that very record, reading goes back to one that it does have.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import rest
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.position import Position, mark_of
from thinwire.transport.kafka.topic import Extent, KafkaTopic, Topic

__all__ = ["Extent", "KafkaReader", "Reader", "extent_of", "reached_by_user"]

MAX_WAITING_BYTES = 8 << 20
_BYTES_A_RECORD = 300


@contextmanager
def reached_by_user() -> Iterator[None]:
    """A job waits for Kafka, but to a command, one that is not there is a wrong address."""
    try:
        yield
    except ConnectionError as error:
        raise UserError(f"{error}. Check --kafka, or start one with `thinwire up`.") from error


def extent_of(cluster: KafkaCluster, topic: str, since_ns: int | None = None) -> Extent:
    """Return each partition's offsets, starting from the records that arrived at `since_ns`."""
    with closing(KafkaTopic(cluster, topic, Counters())) as opened:
        return opened.open(since_ns)


class Reader:
    """Keeps a bounded supply of records for each partition that it `wants`, also for new ones.

    `fetch` fills the supply and `take` empties it, and each may have its own thread. A partition
    with no position is read from its start.
    """

    def __init__(
        self,
        topic: Topic,
        positions: Mapping[int, Position],
        counters: Counters,
        wants: Callable[[int], bool] = lambda partition: True,
    ) -> None:
        self._topic, self._counters, self._wants = topic, counters, wants
        # An alert on the rise of a metric needs to have seen it at 0.
        counters.counts.setdefault("kafka_resets", 0)
        self.positions = dict(positions)
        """Those after the records that were taken."""
        self.partitions = tuple(positions)
        self.is_open = False
        self._waiting: dict[int, deque[Any]] = {}
        self._starts: dict[int, int] = {}
        self._unproven: set[int] = set()
        self._went_back: set[int] = set()
        self._fetched_to: dict[int, int] = {}
        self._behind: dict[int, int] = {}
        self._added_bytes = self._taken_bytes = 0
        self._lock = threading.Lock()

    def take(self, partition: int, most_bytes: int) -> list[Any]:
        """Return records that have been fetched, without waiting."""
        if not (waiting := self._waiting.get(partition)):
            return []
        records, size = [], 0
        with self._lock:
            while waiting and size < most_bytes:
                records.append(waiting.popleft())
                size += _size(records[-1])
            self.positions[partition] = self.positions[partition].after(records[-1])
            self._taken_bytes += size
        return records

    def has_reached(self, partition: int, offset: int) -> bool:
        """Whether every record before `offset` has been taken."""
        if (position := self.positions.get(partition)) and position.offset >= offset:
            return True
        return self._fetched_to.get(partition, -1) >= offset and not self._waiting.get(partition)

    def is_caught_up(self, partition: int) -> bool:
        """Whether Kafka is known to hold nothing more."""
        return not self._behind.get(partition, 1) and not self._waiting.get(partition)

    def check(self) -> None:
        """Raise whatever has ended the fetching on another thread."""

    def fetch(self) -> bool:
        """Ask Kafka for more. Return False if records must be taken first, or Kafka is away."""
        if self._added_bytes - self._taken_bytes > MAX_WAITING_BYTES:
            return False
        try:
            if not (self.is_open and self._topic.is_steady()):
                self.is_open, self._behind = False, {}
                with self._lock:
                    if any(self._waiting.values()):
                        return False
                self._open()
            fetched = self._topic.poll()
            if self._topic.is_steady():
                for partition in self.partitions:
                    self._accept(partition, fetched.get(partition))
                self._counters.levels["records_behind"] = sum(self._behind.values())
        except ConnectionError as error:
            self.is_open, self._behind = False, {}
            self._counters.problem("kafka reads", str(error))
            self._counters.warn("kafka", str(error))
            return False
        return True

    def close(self) -> None:
        self._topic.close()

    def _open(self) -> None:
        topic_id, self._starts, stops = self._topic.open()
        if any(it.topic_id not in (None, topic_id) for it in self.positions.values()):
            self._counters.warn(
                "topic",
                f'"{self._topic.name}" is a new topic, and is read from its start. Any frames of '
                "the old one that had not been read are lost",
            )
            self._counters.counts["kafka_resets"] += 1
        positions = {}
        for number in filter(self._wants, stops):
            known = self.positions.get(number)
            if known is None or known.topic_id not in (None, topic_id):
                known = Position(topic_id, self._starts[number])
            positions[number] = self._within(number, known._replace(topic_id=topic_id), stops)
        self.positions, self._unproven = positions, set()
        self._waiting = {number: deque() for number in positions}
        for number in positions:
            self._follow(number)
        self.partitions, self.is_open = tuple(positions), True
        self._counters.problem("kafka reads", None)

    def _within(self, partition: int, position: Position, stops: dict[int, int]) -> Position:
        """Return the nearest position that Kafka still has, and report the gap."""
        start, stop = self._starts[partition], stops[partition]
        if position.offset > stop:
            self._report_reuse(partition, position.offset)
            return position.before(stop, start)
        if position.offset < start:
            self._counters.lose(
                "deleted by Kafka",
                f"{self._topic.name} partition {partition}",
                f"Kafka no longer has offset {position.offset}, so reading goes on from {start}. "
                "Predictions for the frames that it deleted are lost. Raise retention.ms",
                start - position.offset,
            )
        return Position(position.topic_id, start) if position.offset <= start else position

    def _follow(self, partition: int) -> None:
        _, offset, marks = self.positions[partition]
        (self._unproven.add if marks else self._unproven.discard)(partition)
        self._fetched_to[partition] = first = marks[-1][0] if marks else offset
        self._topic.follow({partition: first})

    def _accept(self, partition: int, records: list[Any] | None) -> None:
        if records and partition in self._unproven:
            position = self.positions[partition]
            if mark_of(records[0]) != position.marks[-1]:
                self._report_reuse(partition, position.offset)
                earlier = position.before(position.marks[-1][0], self._starts[partition])
                self.positions[partition] = earlier
                self._follow(partition)
                return
            self._unproven.remove(partition)
            records = records[1:]
        if records:
            self._went_back.discard(partition)
            self._added_bytes += sum(map(_size, records))
            self._waiting[partition].extend(records)
        reached, end = self._topic.progress(partition)
        self._fetched_to[partition] = reached
        self._behind[partition] = 1 if end is None else max(end - reached, 0)

    def _report_reuse(self, partition: int, offset: int) -> None:
        if partition not in self._went_back:
            self._went_back.add(partition)
            self._counters.counts["kafka_resets"] += 1
            self._counters.warn(
                "offsets",
                f"{self._topic.name} partition {partition}: Kafka has lost records before offset "
                f"{offset}, as after a restore from a backup. What it holds in their place is read "
                "now. Any of the lost frames that had not been read will have no predictions",
            )


class KafkaReader(Reader):
    """A reader of a real cluster, which fetches on a thread that no flow waits for."""

    def __init__(
        self,
        cluster: KafkaCluster,
        topic: str,
        offsets: Mapping[int, int | Position],
        counters: Counters,
        wants: Callable[[int], bool] = lambda partition: True,
        *,
        kept: bool = False,
    ) -> None:
        positions = {
            number: it if isinstance(it, Position) else Position(None, it)
            for number, it in offsets.items()
        }
        super().__init__(
            KafkaTopic(cluster, topic, counters, kept=kept), positions, counters, wants
        )
        self._failure: BaseException | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="thinwire-kafka", daemon=True)
        self._thread.start()

    def take(self, partition: int, most_bytes: int) -> list[Any]:
        self.check()
        return super().take(partition, most_bytes)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2)

    def _run(self) -> None:
        try:
            while not self._closed.is_set():
                if not self.fetch():
                    rest(0.005 if self.is_open else 0.2)
        except BaseException as error:
            self._failure = error
        finally:
            super().close()


def _size(record: Any) -> int:
    return len(record.value or b"") + _BYTES_A_RECORD
