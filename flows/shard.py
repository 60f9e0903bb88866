"""The cloud's joins for a share of the sites, kept in step with Bytewax's recovery.

Each snapshot moves all that the joins hold to the shard's own file, so memory does not grow with
idle sites or with ticks that wait for a dead device. Bytewax's snapshot is then little more than
a serial number. The file may be ahead of the last snapshot that Bytewax committed, so it also
keeps the latest changes, and undoes them on resuming.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bytewax.operators import StatefulBatchLogic

from thinwire.edge.outbox import revising_s
from thinwire.edge.store import DiskShelf, Store
from thinwire.edge.tally import Tally
from thinwire.flows.catalogue import Catalogue, Edition
from thinwire.flows.decoding import Heard, Parcel
from thinwire.flows.joining import Joining
from thinwire.flows.records import Pulse
from thinwire.operators.blocks import Evidence
from thinwire.operators.errors import UserError
from thinwire.operators.join import Joined
from thinwire.operators.shelved import Changes, Entry

VERSION = 1
UNDO_KEPT = 8
"""Bytewax reads on only once an epoch is committed, so it is never this many behind."""
_MOST_CREDIT_S = 1.0


class Ready(NamedTuple):
    """Joined ticks for the head of one edition."""

    edition: Edition
    joined: list[Joined]


class Shard(StatefulBatchLogic[Parcel, Ready, dict[str, Any]]):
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
            for edition in resumed["editions"]:
                if catalogue.has(edition[1]):
                    self._joining(edition)

    def close(self) -> None:
        if self._name is not None:
            self._store.close()

    def on_batch(self, values: list[Parcel]) -> tuple[Iterable[Ready], bool]:
        if self._name is None:
            self._open(values[0].shard)
        clock_s = self._clock_s
        for _, items in values:
            for item in items:
                if isinstance(item, Heard):
                    site, edition, slot, run, age_s = item
                    self._joining(edition).join.add(site, slot, run, self._clock_s, age_s)
                else:
                    self._count_time(item)
        for joining in self._joinings.values() if self._clock_s > clock_s else ():
            joining.join.advance(self._clock_s)
        return self._ready(), self.RETAIN

    def on_eof(self) -> tuple[Iterable[Ready], bool]:
        ready = []
        while self._folder is None and any(it.join.finish() for it in self._joinings.values()):
            ready += self._ready()
            self.snapshot()
        return ready, self.RETAIN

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
            self._joinings = {key: it for key, it in self._joinings.items() if it.shelf.has_due()}
        return {
            "version": VERSION,
            "name": self._name,
            "serial": self._serial,
            "clock_s": self._clock_s,
            "editions": list(self._joinings),
        }

    def _joining(self, edition: Edition) -> Joining:
        if (joining := self._joinings.get(edition)) is None:
            bundle = self._catalogue.bundle(edition[1])
            joining = self._joinings[edition] = Joining(edition, bundle, self._wait_s, self._store)
        return joining

    def _ready(self) -> list[Ready]:
        ready = []
        for edition, joining in self._joinings.items():
            self._tally.counts["duplicate_frames"] += joining.join.duplicates
            joining.join.duplicates = 0
            joined = joining.take()
            # During a rollout, say nothing incomplete of a tick that another edition has answered.
            for other in self._joinings.values():
                if other is not joining:
                    joined = [
                        it
                        for it in joined
                        if min(it.evidence) >= Evidence.ABSENT
                        or not other.join.is_complete(*it[:3])
                    ]
            if joined:
                ready.append(Ready(edition, joined))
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
