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

from thinwire.edge.outbox import revising_s
from thinwire.edge.store import DiskShelf, Store
from thinwire.edge.tally import Tally
from thinwire.flows.catalogue import Catalogue, Edition
from thinwire.flows.joining import Joining, Ready
from thinwire.flows.records import DeadLetter, Pulse
from thinwire.flows.sorting import Parcel
from thinwire.operators.blocks import Evidence
from thinwire.operators.errors import UserError
from thinwire.operators.shelved import Changes, Entry

VERSION = 1
UNDO_KEPT = 8
"""Bytewax reads on only once an epoch is committed, so it is never this many behind."""
_MOST_CREDIT_S = 1.0
_EDITION = itemgetter(1)


class Shard(StatefulBatchLogic[Parcel, Ready | DeadLetter, dict[str, Any]]):
    """Without a `folder` the data is finite, and its end emits every tick that still waits."""

    def __init__(
        self,
        catalogue: Catalogue,
        wait_s: float,
        folder: Path | None,
        resumed: dict[str, Any] | None,
        tally: Tally,
    ) -> None:
        self._catalogue = catalogue
        self._wait_s = wait_s
        self._folder = folder
        self._tally = tally
        self._serial: int = resumed["serial"] if resumed else 0
        self._clock_s: float = resumed["clock_s"] if resumed else 0.0
        """It runs only while every partition is caught up: being behind is not silence."""
        self._credit_s: dict[int, float] = {}
        self._joinings: dict[Edition, Joining] = {}
        self._name: str | None = None
        if resumed:
            self._open(resumed["name"])
            for edition, state in resumed["editions"].items():
                if catalogue.has(edition[1]):
                    self._joining(edition).restore(state, self._clock_s)

    def close(self) -> None:
        if self._name is not None:
            self._store.close()

    def on_batch(self, values: list[Parcel]) -> tuple[Iterable[Ready | DeadLetter], bool]:
        if self._name is None:
            self._open(values[0].shard)
        clock_s, dead = self._clock_s, []
        for _, frames, pulses, letters in values:
            for edition, alike in groupby(frames, _EDITION):
                self._joining(edition).add(list(alike), self._clock_s)
            for pulse in pulses:
                self._count_time(pulse)
            dead += letters
        for joining in self._joinings.values():
            dead += joining.settle()
            if self._clock_s > clock_s:
                joining.join.advance(self._clock_s)
        return [*self._ready(), *dead], self.RETAIN

    def on_eof(self) -> tuple[Iterable[Ready | DeadLetter], bool]:
        ended: list[Ready | DeadLetter] = []
        while self._folder is None:
            joinings = self._joinings.values()
            ended += [letter for it in joinings for letter in it.settle(everything=True)]
            more = any(it.join.finish() for it in joinings)
            ended += self._ready()
            if not more:
                break
            self.snapshot()
        return ended, self.RETAIN

    def snapshot(self) -> dict[str, Any]:
        if changed := [it for joining in self._joinings.values() for it in joining.changes()]:
            self._serial += 1
            with self._store.transaction():
                for shelf, changes in changed:
                    shelf.apply(changes)
                if self._folder:
                    self._store.expire(revising_s(self._catalogue.base.pipeline), self._tally)
                    self._store.put(f"undo/{self._serial}", [_undoing(*it) for it in changed])
                    self._store.put(f"undo/{self._serial - UNDO_KEPT}", None)
                    self._store.put("serial", self._serial)
        # An edition that has gone quiet is made again if a late frame needs it.
        if len(self._joinings) > 1 and not changed:
            self._joinings = {key: it for key, it in self._joinings.items() if not it.is_idle}
        return {
            "version": VERSION,
            "name": self._name,
            "serial": self._serial,
            "clock_s": self._clock_s,
            "editions": {edition: it.state() for edition, it in self._joinings.items()},
        }

    def _joining(self, edition: Edition) -> Joining:
        if (joining := self._joinings.get(edition)) is None:
            bundle = self._catalogue.bundle(edition[1])
            joining = self._joinings[edition] = Joining(edition, bundle, self._wait_s, self._store)
        return joining

    def _ready(self) -> list[Ready]:
        ready = []
        for joining in self._joinings.values():
            if joining.join.duplicates:
                self._tally.counts["duplicate_frames"] += joining.join.duplicates
                joining.join.duplicates = 0
            taken = joining.take()
            # During a rollout, say nothing incomplete of a tick that another edition has answered.
            for other in self._joinings.values():
                if other is not joining:
                    taken.joined[:] = [
                        it
                        for it in taken.joined
                        if min(it.evidence) >= Evidence.ABSENT
                        or not other.join.is_complete(*it[:3])
                    ]
            if taken.joined or taken.sets:
                ready.append(taken)
        return ready

    def _count_time(self, pulse: Pulse) -> None:
        credit = self._credit_s
        earned_s = credit.get(pulse.partition, 0) + pulse.seconds
        credit[pulse.partition] = min(earned_s, _MOST_CREDIT_S)
        if len(credit) == pulse.partitions and (passed_s := min(credit.values())) > 0:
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
                    DiskShelf(store, scope).apply(changes)
                store.put(f"undo/{serial}", None)
                store.put("serial", serial - 1)


def _undoing(shelf: DiskShelf, changes: Changes) -> tuple[Any, ...]:
    added = [(site, 0, stop, None, None) for site, _, stop, _, _ in changes.added]
    return shelf.scope, added, [entry[:] for entry in changes.removed]
