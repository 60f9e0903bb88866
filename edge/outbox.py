"""The frames that a node has made and that nobody has yet confirmed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from thinwire.edge.store import Store
from thinwire.edge.tally import Tally

DEFAULT_LIMIT_BYTES = 256 * 10**6
MAX_UNSAVED_BYTES = 16 * 10**6
_ROW_BYTES = 16


class Frame(NamedTuple):
    """A frame in the outbox. Later frames have higher numbers."""

    number: int
    topic: str
    payload: bytes

    @property
    def size(self) -> int:
        """About what it takes on disk."""
        return len(self.topic) + len(self.payload) + _ROW_BYTES


class Outbox:
    """A bounded queue on disk. Past its limit the oldest frames go, and are counted.

    Changes wait in memory until `saving`, and stay there if the disk is full.
    """

    def __init__(self, store: Store, limit_bytes: int, tally: Tally) -> None:
        self._db = store.db
        self._store = store
        self._tally = tally
        self.limit_bytes = limit_bytes
        self.frames, self.newest, self.size = self._db.execute(
            "SELECT count(*), coalesce(max(id), 0), "
            f"coalesce(sum(length(topic) + length(payload) + {_ROW_BYTES}), 0) FROM frames"
        ).fetchone()
        self._unsaved: dict[int, Frame] = {}
        self._unsaved_bytes = 0
        self._removed: set[int] = set()
        self._dropped_to = 0
        self._saved_to = self.newest

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def has_removed(self) -> bool:
        return bool(self._removed)

    def topics(self) -> set[str]:
        """The links that saved frames wait for, which an earlier run may have served."""
        return {topic for (topic,) in self._db.execute("SELECT DISTINCT topic FROM frames")}

    def add(self, topic: str, payloads: Iterable[bytes]) -> list[Frame]:
        """Queue frames, and return them with their numbers."""
        frames = [Frame(n, topic, payload) for n, payload in enumerate(payloads, self.newest + 1)]
        size = sum(frame.size for frame in frames)
        self._unsaved.update((frame.number, frame) for frame in frames)
        self._unsaved_bytes += size
        self.newest += len(frames)
        self.frames += len(frames)
        self.size += size
        while self.size > self.limit_bytes and (oldest := self.after(self._dropped_to, 64)):
            for frame in oldest:
                if self.size > self.limit_bytes:
                    self._drop(frame, "outbox full", "the oldest frames go. Raise --outbox-mb")
                    self._dropped_to = frame.number
        return frames

    def remove(self, frame: Frame) -> None:
        """Let go of a frame, unless it has already been dropped."""
        if self._unsaved.pop(frame.number, None):
            self._unsaved_bytes -= frame.size
        elif self._dropped_to < frame.number <= self._saved_to:
            self._removed.add(frame.number)
        else:
            return
        self.frames -= 1
        self.size -= frame.size

    def after(self, number: int, count: int) -> list[Frame]:
        """Return the oldest frames that are later than `number`."""
        rows = self._db.execute("SELECT * FROM frames WHERE id > ? ORDER BY id", (number,))
        frames = list(islice((Frame(*row) for row in rows if row[0] not in self._removed), count))
        rows.close()
        unsaved = (frame for frame in self._unsaved.values() if frame.number > number)
        return frames + list(islice(unsaved, count - len(frames)))

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Write the changes, in one transaction with whatever the caller writes inside."""
        with self._store.transaction():
            self._delete(self._removed)
            self._db.executemany("INSERT INTO frames VALUES (?, ?, ?)", self._unsaved.values())
            yield
        self._removed.clear()
        self._unsaved.clear()
        self._saved_to = self.newest
        self._unsaved_bytes = 0

    def make_room(self) -> None:
        """After a failed save, free what the disk allows and bound what waits in memory."""
        while self._unsaved_bytes > MAX_UNSAVED_BYTES:
            frame = next(iter(self._unsaved.values()))
            self._drop(frame, "disk full", "no more frames fit in memory. Free some disk space")
        while batch := set(islice(self._removed, 32)):
            with self._store.transaction():
                self._delete(batch)
            self._removed -= batch

    def _delete(self, numbers: Iterable[int]) -> None:
        self._db.executemany("DELETE FROM frames WHERE id = ?", [(n,) for n in numbers])

    def _drop(self, frame: Frame, cause: str, detail: str) -> None:
        self.remove(frame)
        self._tally.set_aside(cause, frame.topic, detail)
