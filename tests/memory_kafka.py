"""A Kafka topic in memory, to which a test can do what operators and disks do to real ones."""

from typing import NamedTuple

from thinwire.transport.kafka.topic import Extent


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes
    value: bytes
    headers: tuple = ()


class MemoryLog:
    """What the broker holds. Each reader gets its own `Topic` of it from `connect`."""

    def __init__(self, name="topic", partitions=1):
        self.name, self.is_reachable = name, True
        self.topic_id = self.changes = 0
        self.recreate(partitions)

    def connect(self):
        return MemoryTopic(self)

    def add(self, key, value, partition=0, timestamp_ms=0):
        records = self.partitions[partition]
        records.append(Record(partition, len(records), timestamp_ms, key, value))

    def recreate(self, partitions=1):
        self.topic_id += 1
        self.partitions, self.starts = [], []
        self.grow(partitions)

    def grow(self, more):
        self.partitions += [[] for _ in range(more)]
        self.starts += [0] * more
        self.changes += 1

    def lose_tail(self, partition, records):
        own = self.partitions[partition]
        del own[max(len(own) - records, self.starts[partition]) :]
        self.changes += 1

    def delete_before(self, partition, offset):
        self.starts[partition] = offset
        self.changes += 1


class MemoryTopic:
    def __init__(self, log, records_a_poll=50):
        self.name, self._log, self._records_a_poll = log.name, log, records_a_poll
        self._opened, self._offsets = None, {}

    def open(self):
        log = self._reached()
        self._opened, self._offsets = log.changes, {}
        stops = dict(enumerate(map(len, log.partitions)))
        return Extent(str(log.topic_id), dict(enumerate(log.starts)), stops)

    def is_steady(self):
        return self._opened == self._log.changes

    def end(self, partition):
        return len(self._reached().partitions[partition])

    def follow(self, offsets):
        self._offsets |= offsets

    def poll(self):
        partitions = self._reached().partitions
        fetched = {
            n: partitions[n][at : at + self._records_a_poll] for n, at in self._offsets.items()
        }
        self._offsets |= {n: some[-1].offset + 1 for n, some in fetched.items() if some}
        return fetched

    def progress(self, partition):
        return self._offsets[partition], self.end(partition)

    def append(self, records):
        for key, value in records:
            self._reached().add(key, value)

    def close(self):
        self._opened = None

    def _reached(self):
        if not self._log.is_reachable:
            self.close()
            raise ConnectionError("Kafka cannot be reached")
        return self._log
