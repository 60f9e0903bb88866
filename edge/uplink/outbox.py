"""The frames that a node has made and that nobody has yet confirmed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import NamedTuple

from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

MAX_UNSAVED_BYTES = 16 * 10**6
_ROW_BYTES = 24


class Frame(NamedTuple):
    """A frame in the outbox. Later frames have higher numbers."""

    number: int
    topic: str
    payload: bytes

    @property
    def size(self) -> int:
        """About what it takes on disk, where the index holds its topic too."""
        return 2 * len(self.topic) + len(self.payload) + _ROW_BYTES


class Outbox:
    """A bounded queue on disk. Past its limit the oldest frames go, and are counted.

    Changes wait in memory until `saving`, and stay there if the disk is full.
    """

    def __init__(self, store: Store, limit_bytes: int, counters: Counters) -> None:
        self._db = store.db
        self._store = store
        self._counters = counters
        self.limit_bytes = limit_bytes
        with store.explaining:
            self.frames, self._newest, self.size = self._db.execute(
                "SELECT count(*), coalesce(max(id), 0), "
                f"coalesce(sum(2 * length(topic) + length(payload) + {_ROW_BYTES}), 0) FROM frames"
            ).fetchone()
            by_topic = self._db.execute("SELECT topic, count(*) FROM frames GROUP BY topic")
            self._waiting = Counter(dict(by_topic))
        self._grown: dict[str, None] = {}
        self._unsaved: dict[int, Frame] = {}
        self._unsaved_of: dict[str, dict[int, Frame]] = {}
        self._unsaved_bytes = 0
        self._removed: set[int] = set()
        self.on_drop: Callable[[Frame], None] = lambda frame: None
        self._dropped_to = 0
        self._saved_to = self._newest

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def has_room(self) -> bool:
        """Whether it is far from dropping frames, on disk and in memory."""
        return self.size < self.limit_bytes / 2 and self._unsaved_bytes < MAX_UNSAVED_BYTES / 2

    @property
    def has_removed(self) -> bool:
        return bool(self._removed)

    def topics(self) -> set[str]:
        """The links that frames wait for, which an earlier run may have served."""
        return set(+self._waiting)

    def waiting(self, topic: str) -> int:
        return self._waiting[topic]

    def take_grown(self) -> dict[str, None]:
        """Return the links that have had frames added since the last call."""
        grown, self._grown = self._grown, {}
        return grown

    def add(self, topic: str, payloads: Iterable[bytes]) -> list[Frame]:
        """Queue frames, and return them with their numbers."""
        frames = [Frame(n, topic, payload) for n, payload in enumerate(payloads, self._newest + 1)]
        own = self._unsaved_of.setdefault(topic, {})
        for frame in frames:
            self._unsaved[frame.number] = own[frame.number] = frame
            self._unsaved_bytes += (size := frame.size)
            self.size += size
        self._newest += len(frames)
        self.frames += len(frames)
        self._waiting[topic] += len(frames)
        self._grown[topic] = None
        while self.size > self.limit_bytes and (oldest := self.after(None, self._dropped_to, 64)):
            for frame in oldest:
                if self.size > self.limit_bytes:
                    self._drop(frame, "outbox full", "the oldest frames go. Raise --outbox-mb")
                    self._dropped_to = frame.number
        return frames

    def remove(self, frame: Frame) -> None:
        """Let go of a frame, unless it has already been dropped."""
        size = frame.size
        if self._unsaved.pop(frame.number, None):
            del self._unsaved_of[frame.topic][frame.number]
            self._unsaved_bytes -= size
        elif self._dropped_to < frame.number <= self._saved_to:
            self._removed.add(frame.number)
        else:
            return
        self.frames -= 1
        self.size -= size
        self._waiting[frame.topic] -= 1

    def remove_if(self, topic: str, is_needless: Callable[[bytes], bool]) -> set[int]:
        """Let go of the frames of a link that no longer need to be sent. Return their numbers."""
        number, gone = 0, set()
        while frames := self.after(topic, number, 1024):
            number = frames[-1].number
            for frame in frames:
                if is_needless(frame.payload):
                    self.remove(frame)
                    self.on_drop(frame)
                    gone.add(frame.number)
        return gone

    def after(self, topic: str | None, number: int, count: int) -> list[Frame]:
        """Return the oldest frames of a link, or of any, that are later than `number`."""
        frames: list[Frame] = []
        if number < self._saved_to:
            of_topic = "AND topic = :topic" if topic else ""
            query = f"SELECT * FROM frames WHERE id > :number {of_topic} ORDER BY id"
            wanted = {"number": number, "topic": topic}
            with self._store.explaining, closing(self._db.execute(query, wanted)) as rows:
                frames += islice((Frame(*it) for it in rows if it[0] not in self._removed), count)
        unsaved = self._unsaved_of.get(topic, {}) if topic else self._unsaved
        later = (frame for frame in unsaved.values() if frame.number > number)
        return frames + list(islice(later, count - len(frames)))

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Write the changes, in one transaction with whatever the caller writes inside."""
        with self._store.transaction():
            self._delete(self._removed)
            self._db.executemany("INSERT INTO frames VALUES (?, ?, ?)", self._unsaved.values())
            yield
        self._removed.clear()
        self._unsaved.clear()
        self._unsaved_of.clear()
        self._saved_to, self._unsaved_bytes = self._newest, 0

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
        self.on_drop(frame)
        self._counters.lose(cause, frame.topic, detail)
