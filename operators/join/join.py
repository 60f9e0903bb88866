"""The join: runs of partials from several inputs in, aligned stretches of ticks out.

Invariants:

- For a site, input and tick, a run replaces the one before only if it has a higher `rank`. So
  duplicates, order, batching and restarts do not change where a tick ends up.
- A tick is emitted at once when every device has been heard. Otherwise it is emitted `wait_s`
  after anything new is learnt of it.
- A complete tick is closed, and its runs are soon forgotten, unless one of them has an era. Only a
  correction opens it again, with whatever is still remembered.
- Ticks are independent of each other. There is no watermark for a wrong clock to move.
- Time is passed in, and the caller lets it run only while silence means something.
- Memory holds only what was touched since `forget`, and `fronts`. The rest is in the store.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire.operators.blocks import Evidence, Ints, Partials, Run
from thinwire.operators.join import storage
from thinwire.operators.join.lately_closed import LatelyClosed
from thinwire.operators.join.leases import Leases, Timing
from thinwire.operators.join.revisions import conflict, corrections, joint_era, rank
from thinwire.operators.join.storage import LEASES, Changes, Entry, JoinStore
from thinwire.operators.join.timeline import Segment, Timeline

_ABSENT = int(Evidence.ABSENT)
_IDLE_SAVES = 120
"""A front that has not moved in this many saves, or at most twice as many, goes to the store."""
_ALL_TIME = 2**60
_REMEMBERED_BYTES = 512 * 1024
_RUN_BYTES = 300
"""What a run takes in memory besides its partials."""
FAULTS = {
    "conflict": "two frames say different things of the same ticks, and the first counts. "
    "Do two machines run as this site and node?",
    "unrepaired": "its clock was put right after these ticks had closed, so they are predicted "
    "again without the other devices",
}


class Joined(NamedTuple):
    """Ticks of one site, with a run from each input that covers them."""

    site: str
    start: int
    stop: int
    runs: Sequence[Run]
    shortfall: int = 0
    """The evidence lacking in earlier ticks that these depend on."""

    @property
    def evidence(self) -> bytes:
        return b"".join([run.evidence for run in self.runs])

    @property
    def era(self) -> int:
        return joint_era([run.era for run in self.runs])


def silent_run(silence: Partials, devices: int) -> Run:
    """Return the run that stands in, at any tick, for an input that has not been heard."""
    return Run(-_ALL_TIME, _ALL_TIME, silence, bytes([Evidence.SILENT]) * devices)


def stack(joined: Sequence[Joined]) -> tuple[Ints, Partials]:
    """Lay joined stretches end to end, and return their ticks and stacked partials."""
    columns = []
    for slot in range(len(joined[0].runs)):
        pieces = []
        for _, start, stop, runs, _ in joined:
            run = runs[slot]
            piece = run.partials
            if piece.shape[1] != stop - start:
                piece = run.between(start, stop).partials
                if piece.shape[1] == 1:
                    piece = piece.repeat(stop - start, axis=1)
            pieces.append(piece)
        columns.append(np.concatenate(pieces, axis=1))
    starts, stops = np.array([(it.start, it.stop) for it in joined]).T
    return ticks_of(starts, stops), np.concatenate(columns)


def ticks_of(starts: Ints, stops: Ints) -> Ints:
    """Return the ticks of stretches, end to end."""
    ends = (stops - starts).cumsum()
    ticks: Ints = np.arange(ends[-1]) + (stops - ends).repeat(stops - starts)
    return ticks


@dataclass(slots=True)
class _Site(Timeline):
    recalled: dict[int, Entry] = field(default_factory=dict)
    """The entries that are now in memory, by their `stop`."""
    searched: tuple[int, int] = (0, 0)
    """Ticks for which the store is known to hold nothing more."""


class Join:
    """Joins the inputs of one gateway, or of the cloud, for any number of sites."""

    def __init__(
        self,
        silences: Sequence[Run],
        timing: Timing,
        join_store: JoinStore,
        decode: Callable[[int, Any], Run] = lambda slot, run: run,
    ) -> None:
        """`decode` makes a run of what the caller puts in `lately_closed` for a slot."""
        self._decode = decode
        self.lately_closed: LatelyClosed[Sequence[Any]] = LatelyClosed(_REMEMBERED_BYTES)
        self._silences = silences
        self._timing = timing
        self._join_store = join_store
        self._leases = Leases(timing, silences, self._cover, self._schedule)
        self._sites: dict[str, _Site] = {}
        self._next_due = -math.inf
        self._ready: list[Joined] = []
        self.fronts: dict[str, tuple[int, int]] = {}
        """For sites that `claim` serves, their latest ticks: all complete, with nothing known
        beyond. These are not in the store, so the caller must save them beside it."""
        self._fronts_before: dict[str, tuple[int, int]] = {}
        self._saves = 0
        self.duplicates = 0
        """How many runs brought nothing new, and agreed with what was known."""
        self.faults: Counter[tuple[str, str, int]] = Counter()
        """Runs by their cause among `FAULTS`, site and slot. The caller clears it."""

    def add(self, site: str, slot: int, run: Run, now: float, age_s: float = 0.0) -> None:
        """Take a run from the input at `slot`, which sent it `age_s` ago."""
        if run.skipped is not None:
            for piece in run.pieces():
                self.add(site, slot, piece, now, age_s)
            return
        if self._timing.lease_ticks:
            self._renew(site, slot, run, now, age_s)
        if corrections(run.era):
            self._reopen(site, slot, run.start, run.stop)
        news = conflicts = False
        for segment in self._cover(site, run.start, run.stop):
            if (runs := segment.runs) is None:
                conflicts = conflicts or self._conflicts_with_closed(site, slot, run, segment)
                continue
            if old := runs[slot]:
                conflicts = conflicts or conflict(old, run, segment.start, segment.stop)
                if rank(old) >= rank(run):
                    continue
            news = True
            runs[slot] = run
            for heard in runs:
                if heard is None or min(heard.evidence) < _ABSENT:
                    self._schedule(segment, now)
                    break
            else:
                self._complete(site, segment, runs)  # type: ignore[arg-type]
        if conflicts:
            self.faults["conflict", site, slot] += 1
        elif not news:
            self.duplicates += 1

    def claim(self, site: str, start: int, stop: int) -> bool:
        """Close ticks that the caller has all inputs for, unless anything is known of them."""
        front = self.fronts.get(site)
        if front and front[1] == start:
            self.fronts[site] = (front[0], stop)
            return True
        segment, *others = self._cover(site, start, stop)
        if others or segment.runs is None or any(segment.runs):
            return False
        segments = self._sites[site].segments
        if (
            segment is segments[-1]
            and site not in self.fronts
            and not self._join_store.beyond(site, stop)
        ):
            self.fronts[site] = (segments.pop().start, stop)
        else:
            segment.runs = None
        return True

    def alone(self, site: str, slot: int, run: Run) -> Joined:
        """Return a run joined with nothing, and keep no trace of it."""
        runs = [*self._silences[:slot], run, *self._silences[slot + 1 :]]
        return Joined(site, run.start, run.stop, runs)

    def is_complete(self, site: str, start: int, stop: int) -> bool:
        """Whether all these ticks have been emitted complete."""
        return all(
            segment.runs is None
            or all(run and min(run.evidence) >= _ABSENT for run in segment.runs)
            for segment in self._cover(site, start, stop)
        )

    def open_runs(self, site: str, start: int, stop: int) -> list[tuple[int, Run]]:
        """Return what inputs have sent for those of these ticks that are open, with their slots."""
        return [
            (slot, run.between(segment.start, segment.stop))
            for segment in self._cover(site, start, stop)
            for slot, run in enumerate(segment.runs or ())
            if run and (run.era or max(run.evidence) >= _ABSENT)
        ]

    def closed(self, site: str, start: int, stop: int) -> Iterator[Joined]:
        """Yield those of these ticks that are closed, with silence for what is forgotten."""
        for segment in self._cover(site, start, stop):
            if segment.runs is not None:
                continue
            at, end = max(start, segment.start), min(stop, segment.stop)
            remembered = self.lately_closed.overlapping(site, at, end)
            for first, last, kept in sorted(remembered, key=lambda it: it[0]):
                if at < first:
                    yield Joined(site, at, first, self._silences)
                if at < last:
                    runs = [self._decode(*it) for it in enumerate(kept)]
                    yield Joined(site, max(at, first), at := last, runs)
            if at < end:
                yield Joined(site, at, end, self._silences)

    def take(self) -> list[Joined]:
        """Return what has been emitted since the last call."""
        ready, self._ready = self._ready, []
        return ready

    def advance(self, now: float) -> None:
        """Emit the incomplete ticks whose wait is over."""
        for entry in self._join_store.due(now):
            if self._recall(self._site(entry.site), entry):
                self._next_due = -math.inf
        if now < self._next_due:
            return
        self._next_due = math.inf
        for name, site in self._sites.items():
            self._leases.advance(name, site, now)
            self._emit_due(name, now)
            self._next_due = min(self._next_due, self._leases.wake_time(site))

    def finish(self) -> bool:
        """Emit waiting ticks at once, because the data has ended. Return whether there were any.

        The store hands them over in bounded lots, so save and call again until there are none.
        """
        for entry in self._join_store.due(math.inf):
            self._recall(self._site(entry.site), entry)
        before, had_leases = len(self._ready), any(site.leases for site in self._sites.values())
        for name, site in self._sites.items():
            site.leases.clear()
            self._emit_due(name, math.inf)
        return had_leases or len(self._ready) > before

    def changes(self) -> Changes:
        """Return what would bring the store up to date."""
        self._saves += 1
        if self._saves % _IDLE_SAVES == 0:
            for name, front in self._fronts_before.items() & self.fronts.items():
                self._cover(name, *front)
            self._fronts_before = self.fronts.copy()
        changes = Changes([], [])
        for name, site in self._sites.items():
            site.compact()
            entries = {it.stop: storage.store_segment(name, it) for it in site.segments}
            if site.leases:
                entries[LEASES] = storage.store_leases(
                    name, site.leases, self._leases.wake_time(site)
                )
            old = site.recalled
            changes.removed.extend(it for stop, it in old.items() if entries.get(stop) != it)
            changes.added.extend(it for stop, it in entries.items() if old.get(stop) != it)
        return changes

    def forget(self) -> None:
        """Empty the memory, now that `changes` are safely in the store."""
        self._sites.clear()

    def _renew(self, site: str, slot: int, run: Run, now: float, age_s: float) -> None:
        due = self._leases.renew(site, self._site(site), slot, run, now, now - age_s)
        self._next_due = min(self._next_due, due)

    def _site(self, name: str) -> _Site:
        site = self._sites.get(name)
        if site is None:
            site = self._sites[name] = _Site(len(self._silences))
            if self._timing.lease_ticks:
                for entry in self._join_store.touching(name, LEASES, LEASES):
                    self._recall(site, entry)
        return site

    def _recall(self, site: _Site, entry: Entry) -> bool:
        if entry.stop in site.recalled:
            return False
        site.recalled[entry.stop] = entry
        if entry.stop == LEASES:
            site.leases = storage.recall_leases(entry)
        else:
            site.insert(storage.recall_segment(entry))
        if entry.due is not None:
            self._next_due = min(self._next_due, entry.due)
        return True

    def _cover(self, name: str, start: int, stop: int) -> list[Segment]:
        site = self._site(name)
        if (front := self.fronts.get(name)) and stop > front[0]:
            del self.fronts[name]
            for segment in self._cover(name, *front):
                segment.runs = None
        if not site.searched[0] <= start < stop <= site.searched[1]:
            for entry in self._join_store.touching(name, start, stop):
                self._recall(site, entry)
            site.searched = (start, stop)
        return site.cover(start, stop)

    def _complete(self, site: str, segment: Segment, runs: list[Run]) -> None:
        start, stop, size = segment.start, segment.stop, 0
        self._ready.append(Joined(site, start, stop, runs.copy()))
        segment.due = None
        for run in runs:
            if run.era:
                return
            size += _RUN_BYTES + run.partials.nbytes
        segment.runs = None
        self.lately_closed.add(site, start, stop, runs, size)

    def _conflicts_with_closed(self, site: str, slot: int, run: Run, segment: Segment) -> bool:
        ticks = max(run.start, segment.start), min(run.stop, segment.stop)
        return any(
            conflict(self._decode(slot, kept[slot]), run, start, stop)
            for start, stop, kept in self.lately_closed.overlapping(site, *ticks)
        )

    def _reopen(self, name: str, slot: int, start: int, stop: int) -> None:
        site, forgotten = self._site(name), False
        for _, first, end, runs, _ in list(self.closed(name, start, stop)):
            site.reopen(site.cover(first, end)[0], first, end)
            if runs is self._silences:
                forgotten = True
            else:
                site.cover(first, end)[0].runs = list(runs)
        if forgotten and len(self._silences) > 1:
            self.faults["unrepaired", name, slot] += 1

    def _schedule(self, segment: Segment, now: float) -> None:
        if segment.due is None:
            segment.due = now + self._timing.wait_s
            self._next_due = min(self._next_due, segment.due)

    def _emit_due(self, name: str, now: float) -> None:
        site = self._sites[name]
        for due in [it for it in site.segments if it.due is not None and it.due <= now]:
            start, stop = due.start, due.stop
            self._leases.assume(site, start, stop)
            for segment in site.cover(start, stop):
                assert segment.runs is not None
                segment.due = None
                # Ticks that only a lease's clock opened, and that it then withdrew from.
                if not any(segment.runs):
                    continue
                runs = [run or self._silences[slot] for slot, run in enumerate(segment.runs)]
                segment.runs = list(runs)
                self._ready.append(Joined(name, segment.start, segment.stop, runs))
        waiting = (it.due for it in site.segments if it.due is not None)
        self._next_due = min(self._next_due, min(waiting, default=math.inf))
