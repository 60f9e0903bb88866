"""Frames that cannot be used yet: those of an unknown bundle, and those from the future.

Devices have deleted them by now, and neither fault need be theirs: the cloud may be the one that
is upgraded last, or whose clock is wrong. So they wait in their shard's file, and are saved and
undone together with its joins.
"""

import marshal
import math
import re
from collections import Counter

from thinwire.bundle.keys import format_duration
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked
from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import TICK_LIMIT, generation_of, peek
from thinwire.operators.join.storage import MARSHAL_VERSION, Changes, Entry
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import DeadLetter

MOST_BYTES = 256 * 10**6
"""For each shard."""
KEEP_S = 28 * 86_400
UNHEALTHY_FOR_S = 600.0
_AT_ONCE = 5000
_BYTES_A_ROW = 150
_CURABLE = ("checksum", "node", "generation", "bundle", "clock")
_TEXT = re.compile(rb"[\s -~]*")
"""The commonest junk, some of which would pass for a header."""
_ROWS = "SELECT site, start, stop, due, content FROM shelf WHERE scope = ? AND due IS NOT NULL"


def last_credible_tick(pipeline: Pipeline, arrived_ns: int | None, now_ns: int) -> int:
    """The last tick that is not from the future. One right clock of the two is enough."""
    return pipeline.last_credible_tick(max(arrived_ns, now_ns)) if arrived_ns else TICK_LIMIT


def require_credible(
    catalogue: Catalogue, frame: Checked, arrived_ns: int | None, now_ns: int
) -> None:
    """Raise `BadData` for a frame from the future."""
    pipeline, stop = catalogue.bundle(frame[1][1]).pipeline, frame[4][1]
    if stop > last_credible_tick(pipeline, arrived_ns, now_ns) + 1:
        raise BadData(
            "clock",
            f"its ticks are {(pipeline.time_ns(stop) - now_ns) // SECOND_NS} s in the future, and "
            f"`max_ahead` is {format_duration(pipeline.max_ahead_ns)}. Set the device's clock, or "
            "the cloud's",
        )


def can_wait(cause: str, payload: bytes) -> bool:
    """Whether a refused frame may yet be of use. Without its bundle, only its header can tell."""
    if cause not in _CURABLE or (cause != "clock" and _TEXT.fullmatch(payload)):
        return False
    try:
        return bool(peek(generation_of(payload)[1]))
    except BadData:
        return False


class WaitingFrames:
    """One shard's share of them. Those for a bundle are `due` in their order, the rest in time."""

    def __init__(self, catalogue: Catalogue, store: Store, counters: Counters) -> None:
        self._catalogue, self._store, self._counters = catalogue, store, counters
        self._for_bundle = DiskJoinStore(store, "waiting/bundle")
        self._for_time = DiskJoinStore(store, "waiting/time")
        self._changes = {it: Changes([], []) for it in (self._for_bundle, self._for_time)}
        self.by_site: Counter[str] = Counter()
        self._bytes = self._number = self._tried_to = 0
        self._edition = catalogue.edition
        self._expired_s = store.age_s
        self._news: str | None = None
        self._noted_s = -math.inf
        self._subject = f"waiting {store.path}"
        counters.levels.setdefault("frames_waiting", 0)
        query = (
            "SELECT site, count(*), sum(length(content)), max(stop) FROM shelf "
            "WHERE scope IN (?, ?) GROUP BY site"
        )
        with store.explaining:
            totals = store.db.execute(query, [it.scope for it in self._changes]).fetchall()
        for site, count, size, number in totals:
            self._count(site, count, size)
            self._number = max(self._number, number)
            self._news = f"{site}: frames still wait for their bundle, or for their time to come"

    def add(self, letter: DeadLetter) -> list[DeadLetter]:
        """Keep a frame that `can_wait`, or return it if there is no room."""
        site, node, cause, detail, payload = letter
        assert site is not None
        assert node is not None
        if self._bytes + len(payload) > MOST_BYTES:
            advice = "too many frames wait already. `replay --from-kafka` can predict these later"
            self._counters.lose("no room to wait", site, advice)
            return [letter]
        self._number += 1
        shelf, due = self._for_bundle, float(self._number)
        if cause == "clock":
            shelf, due = self._for_time, self._passed_s(self._catalogue.check(site, node, payload))
        content = marshal.dumps((node, cause, payload), MARSHAL_VERSION)
        self._changes[shelf].added.append(Entry(site, self._number, self._number, due, content))
        self._count(site, 1, len(content))
        awaited = "time" if cause == "clock" else "bundle"
        self._news = f"{site}/{node}: frames wait for their {awaited}: {detail}"
        return []

    def release(self, now_ns: int) -> tuple[list[Checked], list[DeadLetter]]:
        """Return some of the frames whose wait is over, and those that have waited in vain."""
        frames: list[Checked] = []
        dead: list[DeadLetter] = []
        # What was taken out is still in the file until the next save.
        if self.by_site and not any(it.removed for it in self._changes.values()):
            if self._store.age_s > self._expired_s + UNHEALTHY_FOR_S:
                dead = self._expire()
            if not dead:
                frames, dead = self._try_all(now_ns)
        self._report()
        return frames, dead

    def changes(self) -> list[tuple[DiskJoinStore, Changes]]:
        """Return what brings the store up to date, and let go of it."""
        changed = [(shelf, it) for shelf, it in self._changes.items() if it.added or it.removed]
        self._changes |= {shelf: Changes([], []) for shelf, _ in changed}
        return changed

    def _try_all(self, now_ns: int) -> tuple[list[Checked], list[DeadLetter]]:
        if self._edition != self._catalogue.edition:
            self._edition, self._tried_to = self._catalogue.edition, 0
        untried = self._rows(self._for_bundle, "due > ?", self._tried_to)
        self._tried_to = untried[-1].stop if untried else self._tried_to
        due = self._rows(self._for_time, "due <= ?", now_ns / 1e9)
        frames, dead = [], []
        for shelf, entries in ((self._for_bundle, untried), (self._for_time, due)):
            for entry in entries:
                node, _, payload = marshal.loads(entry.content or b"")
                try:
                    frame = self._catalogue.check(entry.site, node, payload)
                    require_credible(self._catalogue, frame, now_ns, now_ns)
                    frames.append((*frame[:5], max(now_ns / 1e9 - self._passed_s(frame), 0.0)))
                except BadData as error:
                    waits = can_wait(error.cause, payload)
                    if waits and error.cause != "clock" and shelf is self._for_bundle:
                        continue
                    letter = DeadLetter(entry.site, node, error.cause, str(error), payload)
                    dead += self.add(letter) if waits else [letter]
                self._remove(shelf, entry)
        return frames, dead

    def _expire(self) -> list[DeadLetter]:
        dead, age_s = [], self._store.age_s
        for shelf in self._changes:
            for entry in self._rows(shelf, "age < ?", age_s - KEEP_S):
                node, cause, payload = marshal.loads(entry.content or b"")
                detail = f"it has waited {KEEP_S // 86_400} days for its bundle or its time"
                dead.append(DeadLetter(entry.site, node, cause, detail, payload))
                self._remove(shelf, entry)
        if not dead:
            self._expired_s = age_s
        return dead

    def _passed_s(self, frame: Checked) -> float:
        """When a right clock would have sent these ticks, so that a wrong one does not go first."""
        pipeline = self._catalogue.bundle(frame[1][1]).pipeline
        return (pipeline.time_ns(frame[4][1]) + pipeline.wait_ns) / 1e9

    def _rows(self, shelf: DiskJoinStore, condition: str, bound: float) -> list[Entry]:
        query = f"{_ROWS} AND {condition} ORDER BY due LIMIT {_AT_ONCE}"
        with self._store.explaining:
            return [Entry(*row) for row in self._store.db.execute(query, (shelf.scope, bound))]

    def _remove(self, shelf: DiskJoinStore, entry: Entry) -> None:
        self._changes[shelf].removed.append(entry)
        self._count(entry.site, -1, -len(entry.content or b""))

    def _count(self, site: str, frames: int, size: int) -> None:
        self._bytes += size + frames * _BYTES_A_ROW
        self._counters.levels["frames_waiting"] += frames
        self.by_site[site] += frames
        if not self.by_site[site]:
            del self.by_site[site]

    def _report(self) -> None:
        """One damaged frame waits for weeks, so only recent ones make the job unhealthy."""
        counters, age_s = self._counters, self._store.age_s
        if self._news and self.by_site:
            self._noted_s = age_s
            counters.problem(self._subject, self._news)
            count = counters.levels["frames_waiting"]
            counters.warn("waiting", f"{self._news} (frames waiting: {count})")
        elif not self.by_site or age_s > self._noted_s + UNHEALTHY_FOR_S:
            counters.problem(self._subject, None)
        self._news = None
