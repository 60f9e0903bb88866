"""The cloud's joins for a share of the sites, kept in step with Bytewax's recovery.

Each snapshot moves what the joins hold to the shard's own file, so memory does not grow with idle
sites or with ticks that wait for a dead device. Bytewax's snapshot then holds little more than a
serial number and a pair of ticks for each busy site. The file may be ahead of the last snapshot
that Bytewax committed, so it also keeps the latest changes, and undoes them on resuming.
"""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from bytewax.operators import StatefulBatchLogic

from thinwire.flows.cloud_steps.catalogue import Catalogue, ModelVersion
from thinwire.flows.cloud_steps.check import ShardBatch
from thinwire.flows.cloud_steps.join import Ready, VersionJoin
from thinwire.operators.blocks import Evidence
from thinwire.operators.errors import UserError
from thinwire.operators.join.storage import Changes, Entry
from thinwire.runtime.counters import Counters
from thinwire.runtime.retention import revising_s
from thinwire.runtime.store import DiskJoinStore, Store
from thinwire.transport.kafka.records import CaughtUp, DeadLetter

VERSION = 1
UNDO_KEPT = 8
"""Bytewax reads on only once an epoch is committed, so it is never this many behind."""
_MOST_CREDIT_S = 1.0
_MODEL_VERSION = itemgetter(1)


class Shard(StatefulBatchLogic[ShardBatch, Ready | DeadLetter, dict[str, Any]]):
    """Without a `folder` the data is finite, and its end emits every tick that still waits."""

    def __init__(
        self,
        catalogue: Catalogue,
        wait_s: float,
        folder: Path | None,
        resumed: dict[str, Any] | None,
        counters: Counters,
    ) -> None:
        self._catalogue = catalogue
        self._wait_s = wait_s
        self._folder = folder
        self._counters = counters
        self._serial: int = resumed["serial"] if resumed else 0
        self._clock_s: float = resumed["clock_s"] if resumed else 0.0
        """It runs only while every partition is caught up: being behind is not silence."""
        self._credit_s: dict[int, float] = {}
        self._joins: dict[ModelVersion, VersionJoin] = {}
        self._name: str | None = None
        if resumed:
            self._open(resumed["name"])
            for version, state in resumed["editions"].items():
                if catalogue.has(version[1]):
                    self._join_of(version).restore(state, self._clock_s)

    def close(self) -> None:
        if self._name is not None:
            self._store.close()

    def on_batch(self, values: list[ShardBatch]) -> tuple[Iterable[Ready | DeadLetter], bool]:
        if self._name is None:
            self._open(values[0].shard)
        clock_s, dead = self._clock_s, []
        for _, frames, caught_up, letters in values:
            for version, alike in groupby(frames, _MODEL_VERSION):
                self._join_of(version).add(list(alike), self._clock_s)
            for idle in caught_up:
                self._count_time(idle)
            dead += letters
        for version_join in self._joins.values():
            dead += version_join.settle()
            if self._clock_s > clock_s:
                version_join.join.advance(self._clock_s)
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
        if changed := [
            it for version_join in self._joins.values() for it in version_join.changes()
        ]:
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
            "clock_s": self._clock_s,
            "editions": {version: it.state() for version, it in self._joins.items()},
        }

    def _join_of(self, version: ModelVersion) -> VersionJoin:
        if (version_join := self._joins.get(version)) is None:
            bundle = self._catalogue.bundle(version[1])
            version_join = self._joins[version] = VersionJoin(
                version, bundle, self._wait_s, self._store
            )
        return version_join

    def _ready(self) -> list[Ready]:
        ready = []
        for version_join in self._joins.values():
            if version_join.join.duplicates:
                self._counters.counts["duplicate_frames"] += version_join.join.duplicates
                version_join.join.duplicates = 0
            taken = version_join.take()
            # During a rollout, say nothing incomplete of a tick that another version has answered.
            for other in self._joins.values():
                if other is not version_join:
                    taken.joined[:] = [
                        it
                        for it in taken.joined
                        if min(it.evidence) >= Evidence.ABSENT
                        or not other.join.is_complete(*it[:3])
                    ]
            if taken.joined or taken.sets:
                ready.append(taken)
        return ready

    def _count_time(self, idle: CaughtUp) -> None:
        credit = self._credit_s
        earned_s = credit.get(idle.partition, 0) + idle.seconds
        credit[idle.partition] = min(earned_s, _MOST_CREDIT_S)
        if len(credit) == idle.partitions and (passed_s := min(credit.values())) > 0:
            self._clock_s += passed_s
            self._credit_s = {partition: left - passed_s for partition, left in credit.items()}

    def _open(self, name: str) -> None:
        path = self._folder and self._folder / f"join-{name}.db"
        store = self._store = Store(path, write_ahead=True)
        self._name = name
        reached = store.get("serial") or 0
        if not self._serial <= reached <= self._serial + UNDO_KEPT:
            raise UserError(
                f"{path}: this file is not the one that the recovery state was saved with. "
                "All cloud processes need the same state folder, and it is restored as a whole."
            )
        with store.transaction():
            for serial in range(reached, self._serial, -1):
                for scope, *entries in store.get(f"undo/{serial}"):
                    changes = Changes(*([Entry(*entry) for entry in part] for part in entries))
                    DiskJoinStore(store, scope).apply(changes)
                store.put(f"undo/{serial}", None)
                store.put("serial", serial - 1)


def _undoing(join_store: DiskJoinStore, changes: Changes) -> tuple[Any, ...]:
    added = [(site, 0, stop, None, None) for site, _, stop, _, _ in changes.added]
    return join_store.scope, added, [entry[:] for entry in changes.removed]
