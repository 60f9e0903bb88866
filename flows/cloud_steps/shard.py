"""The cloud's joins for a share of the sites, kept in step with Bytewax's recovery.

Each snapshot moves what the joins hold to the shard's own file, so memory does not grow with idle
sites or with ticks that wait for a dead device. Bytewax's snapshot then holds little more than a
serial number and a pair of ticks for each busy site. The file may be ahead of the last snapshot
that Bytewax committed, so it also keeps the latest changes, and undoes them on resuming.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from bytewax.operators import StatefulBatchLogic

from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked, ModelVersion
from thinwire.flows.cloud_steps.caught_up_clock import CaughtUpClock
from thinwire.flows.cloud_steps.check import ShardBatch
from thinwire.flows.cloud_steps.join import Ready, VersionJoin
from thinwire.flows.cloud_steps.waiting import WaitingFrames
from thinwire.flows.cloud_steps.watches.site_watch import SiteWatch
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import UserError
from thinwire.operators.join.join import Join, Joined
from thinwire.operators.join.storage import Changes, Entry
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.lifecycle import read_clocks
from thinwire.runtime.retention import revising_s
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import DeadLetter, SiteError, SiteNote

VERSION = 1
UNDO_KEPT = 8
"""Bytewax reads on only once an epoch is committed, so it is never this many behind."""
_LONG_AGO_S = 1e9
_SITE, _MODEL_VERSION = itemgetter(0), itemgetter(1)


class Shard(StatefulBatchLogic[ShardBatch, Ready | DeadLetter, dict[str, Any]]):
    """Without a `folder` the data is finite, and its end emits every tick that still waits."""

    def __init__(
        self,
        catalogue: Catalogue,
        wait_s: float,
        folder: Path | None,
        resumed: dict[str, Any] | None,
        counters: Counters,
        *,
        tell: Callable[[SiteNote], None] = lambda note: None,
        live_error: Callable[[str], SiteError] = lambda site: None,
        clocks: Callable[[], Now] = read_clocks,
    ) -> None:
        self._tell, self._live_error, self._clocks = tell, live_error, clocks
        self._catalogue = catalogue
        self._wait_s = wait_s
        self._folder = folder
        self._counters = counters
        self._serial: int = resumed["serial"] if resumed else 0
        self._clock = CaughtUpClock(resumed["clock_s"] if resumed else 0.0)
        self._joins: dict[ModelVersion, VersionJoin] = {}
        self._used: set[ModelVersion] = set(resumed.get("used", ())) if resumed else set()
        self._name: str | None = None
        if resumed:
            self._open(resumed["name"])
            for version, state in resumed["editions"].items():
                if catalogue.has(version[1]):
                    self._join_of(version).restore(state, self._clock.now_s)

    def close(self) -> None:
        if self._name is not None:
            self._store.close()

    def on_batch(self, values: list[ShardBatch]) -> tuple[Iterable[Ready | DeadLetter], bool]:
        if self._name is None:
            self._open(values[0].shard)
        clock_s, dead = self._clock.now_s, []
        for _, frames, caught_up, letters, early in values:
            for version, alike in groupby(frames, _MODEL_VERSION):
                self._sites.hear(map(_SITE, alike), self._catalogue.bundle(version[1]).pipeline)
            self._add(frames)
            for idle in caught_up:
                self._clock.count(idle)
            dead += letters
            for letter in early:
                self._sites.hear([letter.site or ""], self._catalogue.base.pipeline)
                dead += self._waiting.add(letter) if self._folder else [letter]
        if self._clock.now_s > clock_s:
            dead += self._look_again()
        for version_join in self._joins.values():
            dead += version_join.settle()
            if self._clock.now_s > clock_s:
                version_join.join.advance(self._clock.now_s)
        return [*self._ready(), *dead], self.RETAIN

    def on_eof(self) -> tuple[Iterable[Ready | DeadLetter], bool]:
        ended: list[Ready | DeadLetter] = []
        while self._folder is None:
            joins = self._joins.values()
            ended += [letter for it in joins for letter in it.settle(everything=True)]
            more = any(it.join.finish() for it in joins)
            ended += self._ready()
            if not more:
                break
            self.snapshot()
        return ended, self.RETAIN

    def snapshot(self) -> dict[str, Any]:
        self._sites.save()
        changed = [it for version_join in self._joins.values() for it in version_join.changes()]
        if changed := changed + self._waiting.changes():
            self._serial += 1
            with self._store.transaction():
                for join_store, changes in changed:
                    join_store.apply(changes)
                if self._folder:
                    self._store.expire(revising_s(self._catalogue.base.pipeline), self._counters)
                    self._store.put(f"undo/{self._serial}", [_undoing(*it) for it in changed])
                    self._store.put(f"undo/{self._serial - UNDO_KEPT}", None)
                    self._store.put("serial", self._serial)
        # A version that has gone quiet is made again if a late frame needs it.
        if len(self._joins) > 1 and not changed:
            self._joins = {key: it for key, it in self._joins.items() if not it.is_idle}
        return {
            "version": VERSION,
            "name": self._name,
            "serial": self._serial,
            "clock_s": self._clock.now_s,
            "used": sorted(self._used),
            "editions": {version: it.state() for version, it in self._joins.items()},
        }

    def _monotonic_s(self) -> float:
        return self._clocks().monotonic_ns / 1e9

    def _add(self, frames: list[Checked]) -> None:
        for version, alike in groupby(frames, _MODEL_VERSION):
            self._join_of(version).add(list(alike), self._clock.now_s)

    def _look_again(self) -> list[DeadLetter]:
        """Do what waits for the cloud to be caught up, and return the frames that it gives up."""
        self._catalogue.refresh()
        now_ns = self._clocks().wall_ns
        frames, dead = self._waiting.release(now_ns)
        self._counters.counts["frames"] += len(frames)
        self._add(frames)
        self._sites.look(self._clock.now_s, now_ns, self._waiting.by_site)
        return dead

    def _join_of(self, version: ModelVersion) -> VersionJoin:
        if (version_join := self._joins.get(version)) is None:
            self._used.add(version)
            bundle = self._catalogue.bundle(version[1])
            version_join = self._joins[version] = VersionJoin(
                version, bundle, self._wait_s, self._store, self._monotonic_s
            )
        return version_join

    def _ready(self) -> list[Ready]:
        ready = self._take()
        if len(self._used) > 1 and sum(self._share(*it[:2]) for it in ready if it.joined):
            ready += self._take()
        # Say nothing incomplete of a tick that another version has answered.
        for taken in ready if len(self._joins) > 1 else ():
            taken.joined[:] = [
                it
                for it in taken.joined
                if not _is_incomplete(it) or not self._is_answered(taken.version, it)
            ]
        return [it for it in ready if it.joined or it.sets]

    def _take(self) -> list[Ready]:
        for version_join in self._joins.values():
            version_join.report(self._counters)
        return [it.take() for it in self._joins.values()]

    def _is_answered(self, version: ModelVersion, joined: Joined) -> bool:
        others = (it.join for key, it in self._joins.items() if key != version)
        return any(join.is_complete(*joined[:3]) for join in others)

    def _share(self, version: ModelVersion, joined: list[Joined]) -> bool:
        """Complete ticks with what other bundles of the generation hold. Return if any hold some.

        Where two bundles leave a node as it was, nothing in its frames says which they are for.
        They go to the likelier one, and the site's other frames may go to the other.
        """
        held = False
        for other in sorted(self._used):
            if other == version or other[0] != version[0] or not self._catalogue.has(other[1]):
                continue
            if not (slots := self._catalogue.shared_inputs(version[1], other[1])):
                continue
            ours, theirs = self._join_of(version).join, self._join_of(other).join
            for site, start, stop, *_ in filter(_is_incomplete, joined):
                if runs := theirs.open_runs(site, start, stop):
                    held = True
                    self._lend(site, runs, {b: a for a, b in slots.items()}, ours)
                    self._lend(site, ours.open_runs(site, start, stop), slots, theirs)
        return held

    def _lend(
        self, site: str, runs: list[tuple[int, Run]], slots: dict[int, int], to: Join
    ) -> None:
        duplicates = to.duplicates
        for slot, run in runs:
            if slot in slots:
                to.add(site, slots[slot], run, self._clock.now_s, _LONG_AGO_S)
        to.duplicates = duplicates

    def _open(self, name: str) -> None:
        path = self._folder and self._folder / f"join-{name}.db"
        store = self._store = Store(path, write_ahead=True, clock=self._monotonic_s)
        self._name = name
        reached = store.get("serial") or 0
        if not self._serial <= reached <= self._serial + UNDO_KEPT:
            raise UserError(
                f"{path}: this file is not the one that the recovery state was saved with. "
                "Restore the state folder as a whole, or move it aside to start again from Kafka."
            )
        with store.transaction():
            for serial in range(reached, self._serial, -1):
                for scope, *entries in store.get(f"undo/{serial}"):
                    changes = Changes(*([Entry(*entry) for entry in part] for part in entries))
                    DiskJoinStore(store, scope).apply(changes)
                store.put(f"undo/{serial}", None)
                store.put("serial", serial - 1)
        pipeline = self._catalogue.base.pipeline
        self._waiting = WaitingFrames(self._catalogue, store, self._counters)
        self._sites = SiteWatch(
            pipeline, store, self._counters, self._tell, self._clock.now_s, self._live_error
        )


def _is_incomplete(joined: Joined) -> bool:
    return min(joined.evidence) < Evidence.ABSENT


def _undoing(join_store: DiskJoinStore, changes: Changes) -> tuple[Any, ...]:
    added = [(site, 0, stop, None, None) for site, _, stop, _, _ in changes.added]
    return join_store.scope, added, [entry[:] for entry in changes.removed]
