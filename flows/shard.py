"""The cloud's join for a share of the sites, with its shelf kept in step with Bytewax's recovery.

Each snapshot moves all that the join holds to the shard's own file, so memory does not grow with
idle sites or with ticks that wait for a dead device. Bytewax's snapshot is then only a serial
number. The file may be ahead of the last snapshot that Bytewax committed, so it also keeps the
latest changes, and undoes them on resuming.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bytewax.operators import StatefulBatchLogic

from thinwire.bundle.bundle import Bundle
from thinwire.edge.store import DiskShelf, Store
from thinwire.edge.tally import Tally
from thinwire.flows.decoding import Heard, Parcel
from thinwire.flows.records import Pulse
from thinwire.operators.errors import UserError
from thinwire.operators.join import Join, Joined, Timing, silent_run
from thinwire.operators.shelved import Changes, Entry

VERSION = 1
UNDO_KEPT = 8
"""Bytewax reads on only once an epoch is committed, so it is never this many behind."""
_MOST_CREDIT_S = 1.0


class Shard(StatefulBatchLogic[Parcel, list[Joined], dict[str, Any]]):
    """Without a `folder` the data is finite, and its end emits every tick that still waits."""

    def __init__(
        self,
        bundle: Bundle,
        wait_s: float,
        folder: Path | None,
        resumed: dict[str, Any] | None,
        tally: Tally,
    ) -> None:
        self._bundle = bundle
        self._wait_s = wait_s
        self._folder = folder
        self._tally = tally
        self._serial: int = resumed["serial"] if resumed else 0
        self._clock_s: float = resumed["clock_s"] if resumed else 0.0
        """It runs only while every partition is caught up: being behind is not silence."""
        self._credit_s: dict[int, float] = {}
        self._name: str | None = None
        if resumed:
            self._open(resumed["name"])

    def close(self) -> None:
        if self._name is not None:
            self._store.close()

    def on_batch(self, values: list[Parcel]) -> tuple[Iterable[list[Joined]], bool]:
        if self._name is None:
            self._open(values[0].shard)
        join, clock_s = self._join, self._clock_s
        for _, items in values:
            for item in items:
                if isinstance(item, Heard):
                    join.add(item.site, item.slot, item.run, self._clock_s, item.age_s)
                else:
                    self._count_time(item)
        if self._clock_s > clock_s:
            join.advance(self._clock_s)
        return self._emitted()

    def on_eof(self) -> tuple[Iterable[list[Joined]], bool]:
        while self._store.path is None and self._join.finish():
            self.snapshot()
        return self._emitted()

    def snapshot(self) -> dict[str, Any]:
        changes = self._join.changes()
        if changes.added or changes.removed:
            self._serial += 1
            with self._store.transaction():
                self._shelf.apply(changes)
                if self._store.path:
                    added = [(site, 0, stop, None, None) for site, _, stop, _, _ in changes.added]
                    undo = (self._shelf.scope, added, [entry[:] for entry in changes.removed])
                    self._store.put(f"undo/{self._serial}", undo)
                    self._store.put(f"undo/{self._serial - UNDO_KEPT}", None)
                    self._store.put("serial", self._serial)
        self._join.forget()
        return {
            "version": VERSION,
            "name": self._name,
            "serial": self._serial,
            "clock_s": self._clock_s,
        }

    def _open(self, name: str) -> None:
        self._store = Store(self._folder and self._folder / f"join-{name}.db", write_ahead=True)
        self._name = name
        self._rewind()
        bundle, pipeline = self._bundle, self._bundle.pipeline
        lease_ticks = pipeline.quiet_ns // pipeline.hop_ns if pipeline.heartbeat_ticks else 0
        self._shelf = DiskShelf(self._store, bundle.id)
        self._join = Join(
            [silent_run(node.silence, len(node.devices)) for node in bundle.inputs],
            Timing(self._wait_s, pipeline.hop_ns / 1e9, lease_ticks),
            self._shelf,
        )

    def _emitted(self) -> tuple[Iterable[list[Joined]], bool]:
        self._tally.counts["duplicate_frames"] += self._join.duplicates
        self._join.duplicates = 0
        joined = self._join.take()
        return [joined] if joined else [], self.RETAIN

    def _count_time(self, pulse: Pulse) -> None:
        credit = self._credit_s
        credit[pulse.partition] = min(
            credit.get(pulse.partition, 0) + pulse.seconds, _MOST_CREDIT_S
        )
        if len(credit) == pulse.partitions and (passed_s := min(credit.values())) > 0:
            self._clock_s += passed_s
            self._credit_s = {partition: left - passed_s for partition, left in credit.items()}

    def _rewind(self) -> None:
        store = self._store
        reached = store.get("serial") or 0
        if not self._serial <= reached <= self._serial + UNDO_KEPT:
            raise UserError(
                f"{store.path}: this file is not the one that the recovery state was saved with. "
                "All cloud processes need the same state folder, and it is restored as a whole."
            )
        with store.transaction():
            for serial in range(reached, self._serial, -1):
                scope, *entries = store.get(f"undo/{serial}")
                changes = Changes(*([Entry(*entry) for entry in part] for part in entries))
                DiskShelf(store, scope).apply(changes)
                store.put(f"undo/{serial}", None)
            store.put("serial", self._serial)
