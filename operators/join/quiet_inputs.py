"""What comes before a gateway's join when its inputs send on change.

Such inputs rarely speak together, except at the end of each period of the heartbeat. So their runs
are held until then, and the join merges them as it does any others. Meanwhile, what an input says
early goes up as a *preview*: its latest ticks beside the last that the others said, which are
marked as assumed. No final prediction depends on a preview.

Time is passed in. Memory holds only the sites touched since `forget`.
"""

import marshal
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.join.join import Joined
from thinwire.operators.join.leases import as_assumed, may_be_assumed
from thinwire.operators.join.storage import (
    MARSHAL_VERSION,
    Changes,
    Entry,
    JoinStore,
    build_run,
    flatten_run,
)


class Release(NamedTuple):
    """Runs that are ready for the join, each with the slot of its input."""

    site: str
    runs: list[tuple[int, Run]]
    holds: bool
    """Whether any input may be assumed to go on."""


class Preview(NamedTuple):
    """The latest ticks as they seem, before every input has spoken of them."""

    joined: Joined
    before: Joined | None
    """The quiet ticks before them, as far as the gateway looks back."""


class Pace(NamedTuple):
    """How a gateway's inputs cut their frames, and how long it waits for them."""

    frame_ticks: int
    period_ticks: int
    gather_s: float
    """For other inputs to speak at the same tick."""
    lapse_s: float
    """For an input's next heartbeat."""
    look_back: int = 1


@dataclass(slots=True)
class _Site:
    arrived: list[tuple[int, Run]] = field(default_factory=list)
    arrived_at: float = math.inf
    held: list[tuple[int, Run]] = field(default_factory=list)
    latest: dict[int, Run] = field(default_factory=dict)
    """Each input's newest ticks, as many as fill a frame."""
    heard_at: dict[int, float] = field(default_factory=dict)


class QuietInputs:
    """Holds the runs of one gateway's inputs, for any number of sites."""

    def __init__(self, silences: Sequence[Run], pace: Pace, join_store: JoinStore) -> None:
        self._silences = silences
        self._pace = pace
        self._join_store = join_store
        self._sites: dict[str, _Site] = {}
        self._recalled: list[Entry] = []

    def add(self, name: str, slot: int, run: Run, now: float) -> None:
        """Take one frame's run."""
        site = self._site(name)
        site.arrived += [(slot, piece) for piece in run.pieces()]
        site.arrived_at = min(site.arrived_at, now)

    def wake(self, now: float) -> bool:
        """Recall the sites that have waited until `now`. Say whether any site holds anything."""
        for entry in self._join_store.due(now):
            self._site(entry.site)
        return any(site.arrived or site.latest for site in self._sites.values())

    def take(self, now: float) -> Iterator[Release | Preview]:
        """Yield in order what is ready for the join, and previews. Infinity ends all waiting."""
        for name, site in self._sites.items():
            if site.arrived:
                yield from self._take_arrived(name, site, now)
            for slot, heard_at in list(site.heard_at.items()):
                if now >= heard_at + self._pace.lapse_s:
                    del site.latest[slot], site.heard_at[slot]
            if site.held and not site.latest:
                yield self._release(name, site, math.inf)

    def holds(self, name: str) -> bool:
        """Whether any input of a site may be assumed to go on."""
        return any(map(may_be_assumed, self._site(name).latest.values()))

    def changes(self) -> Changes:
        """Return what would bring the store up to date."""
        added = []
        for name, site in self._sites.items():
            lapses = min(site.heard_at.values(), default=math.inf) + self._pace.lapse_s
            if (due := min(site.arrived_at + self._pace.gather_s, lapses)) < math.inf:
                runs = [
                    [(slot, run.holds, flatten_run(run)) for slot, run in some]
                    for some in (site.arrived, site.held, site.latest.items())
                ]
                content = marshal.dumps((runs, site.arrived_at, site.heard_at), MARSHAL_VERSION)
                added.append(Entry(name, 0, 0, due, content))
        return Changes(self._recalled.copy(), added)

    def forget(self) -> None:
        """Empty the memory, now that `changes` are safely in the store."""
        self._sites.clear()
        self._recalled.clear()

    def _site(self, name: str) -> _Site:
        if (site := self._sites.get(name)) is None:
            site = self._sites[name] = _Site()
            for entry in self._join_store.touching(name, 0, 0):
                self._recalled.append(entry)
                runs, site.arrived_at, site.heard_at = marshal.loads(entry.content or b"")
                site.arrived, site.held, latest = (
                    [(slot, build_run(*flat)._replace(holds=holds)) for slot, holds, flat in some]
                    for some in runs
                )
                site.latest = dict(latest)
        return site

    def _take_arrived(self, name: str, site: _Site, now: float) -> Iterator[Release | Preview]:
        def due(arrival: tuple[int, Run]) -> int:
            """The pieces of a frame that skips ticks share this."""
            return -(-arrival[1].stop // self._pace.frame_ticks)

        arrived = sorted(site.arrived, key=lambda it: it[1].stop)
        *earlier, latest = (list(together) for _, together in groupby(arrived, due))
        are_all_heard = len(dict(latest)) == len(self._silences)
        if are_all_heard or now >= site.arrived_at + self._pace.gather_s:
            earlier.append(latest)
            site.arrived, site.arrived_at = [], math.inf
        elif earlier:
            site.arrived, site.arrived_at = latest, now
        for together in earlier:
            yield from self._take_together(name, site, together, now)

    def _take_together(
        self, name: str, site: _Site, together: list[tuple[int, Run]], now: float
    ) -> Iterator[Release | Preview]:
        size, period = self._pace.frame_ticks, self._pace.period_ticks
        is_news, stop = False, together[-1][1].stop
        earlier = {slot: it for slot, it in site.latest.items() if may_be_assumed(it)}
        # Ticks stamped by a doubtful clock say nothing of the present.
        if doubtful := [it for it in together if it[1].era]:
            yield Release(name, doubtful, self.holds(name))
        for slot, run in together:
            if run.era:
                continue
            if Evidence.ASSUMED not in run.evidence:
                site.held.append((slot, run))
            if (old := site.latest.get(slot)) is None or old.stop <= run.stop:
                newest = run.between(max(run.start, (run.stop - 1) // size * size), run.stop)
                site.latest[slot] = newest._replace(holds=run.holds)
                site.heard_at[slot] = now
                is_news = is_news or old is None or _differs(old, newest)
        if not site.latest:
            return
        recent = {slot: it for slot, it in site.latest.items() if abs(it.stop - stop) < period}
        front = max((it.stop for it in recent.values()), default=stop)
        lagging = [
            run
            for run in recent.values()
            if may_be_assumed(run) and (run.stop < front or Evidence.ASSUMED in run.evidence)
        ]
        border = max(it.stop for it in site.latest.values()) // period * period
        release = self._release(name, site, border if lagging else max(front, border))
        if release.runs:
            yield release
        if lagging and is_news:
            start = max(run.start for run in recent.values() if run.stop == front)
            first = max([start - self._pace.look_back + 1, *(it.stop for it in earlier.values())])
            before = (
                self._seeming(name, earlier, first, start) if earlier and first < start else None
            )
            yield Preview(self._seeming(name, recent, start, front), before)

    def _release(self, name: str, site: _Site, stop: float) -> Release:
        ready = [it for it in site.held if it[1].stop <= stop]
        site.held = [it for it in site.held if it[1].stop > stop] if ready else site.held
        return Release(name, ready, self.holds(name))

    def _seeming(self, name: str, latest: dict[int, Run], start: int, stop: int) -> Joined:
        runs = list(self._silences)
        for slot, run in latest.items():
            if run.stop == stop:
                runs[slot] = run
            elif may_be_assumed(run):
                runs[slot] = as_assumed(run, start, stop)
        return Joined(name, start, stop, runs)


def _differs(old: Run, new: Run) -> bool:
    """Whether a run says anything that the last tick of the one before did not."""
    before, after = (as_assumed(run, 0, 1) for run in (old, new))
    return (
        before.evidence != after.evidence
        or bool((new.partials != before.partials).any())
        or _lacked(before) != _lacked(after)
    )


def _lacked(run: Run) -> list[int]:
    return [] if run.lacking is None else run.lacking.nonzero()[0].tolist()
