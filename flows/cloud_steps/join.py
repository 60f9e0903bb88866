"""The cloud's join for one version of the model.

Nearly always, a site's nodes send frames of the same ticks within moments of each other. Such a
set is only counted, and handed to the head still coded. Any other frame, and any set that stays
incomplete for a moment, is decoded and goes through the join in full. The latest sets are kept,
still coded, for the rare frame that contradicts or corrects one.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.catalogue import Checked, ModelVersion
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import SKIPS
from thinwire.operators.join.answer_join import AnswerJoin
from thinwire.operators.join.history import History
from thinwire.operators.join.join import FAULTS, Join, Joined, silent_run
from thinwire.operators.join.leases import Timing
from thinwire.operators.join.storage import Changes
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import DeadLetter

GATHER_S = 0.25
MAX_GATHERING = 20_000
_HEARD = int(Evidence.ABSENT)
_FRAME_BYTES = 80
"""What a remembered frame takes in memory besides its payload."""


class Ready(NamedTuple):
    """Ticks for the head of one version."""

    version: ModelVersion
    joined: list[Joined]
    sets: list[list[Checked]]
    """Complete ticks, each stretch as one frame from every input."""


class VersionJoin:
    """A join with its stores, and with the history that its head may need."""

    def __init__(
        self,
        version: ModelVersion,
        bundle: Bundle,
        wait_s: float,
        store: Store,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._monotonic = monotonic
        pipeline, scope = bundle.pipeline, "{}/{}".format(*version)
        lease_ticks = pipeline.quiet_ns // pipeline.hop_ns if pipeline.heartbeat_ticks else 0
        self._version = version
        self._inputs = bundle.inputs
        self._join_store = DiskJoinStore(store, scope)
        self.join = (AnswerJoin if bundle.answering else Join)(
            [silent_run(node.frames.silence, len(node.devices)) for node in bundle.inputs],
            Timing(wait_s, pipeline.hop_ns / 1e9, lease_ticks),
            self._join_store,
            self._run_of,
        )
        self._history_store = DiskJoinStore(store, f"{scope}/history")
        self._history = None
        if (look_back := bundle.look_back) > 1:
            silence = np.concatenate([node.silence for node in bundle.inputs])
            self._history = History(
                silence, len(bundle.devices), look_back, self._history_store, bundle.channel_counts
            )
        self._gathers = not (lease_ticks or self._history or bundle.answering)
        self._gathering: dict[tuple[str, int], list[Any]] = {}
        """By site and end: a frame or None for each input, and then how many are lacking, their
        first tick, and when the first came, by the join's clock and the monotonic one."""
        self._sets: list[list[Checked]] = []
        self._loose: list[tuple[Checked, float]] = []

    @property
    def is_idle(self) -> bool:
        return not (self._gathering or self.join.fronts or self._join_store.has_due())

    def add(self, frames: list[Checked], clock_s: float) -> None:
        if not self._gathers:
            self._loose += [(frame, clock_s) for frame in frames]
            return
        gathering, claim, inputs = self._gathering, self.join.claim, len(self._inputs)
        now_s, remember = self._monotonic(), self.join.lately_closed.add
        for frame in frames:
            site, _, slot, _, (start, stop, _, flags, _, evidence), _ = frame
            if (group := gathering.get((site, stop))) is None:
                group = gathering[site, stop] = [None] * inputs + [inputs, start, clock_s, now_s]
            # Flags from `SKIPS` up mean skipped ticks or an era, and neither may close a tick.
            odd = flags >= SKIPS or (evidence and min(evidence) < _HEARD)
            if odd or group[slot] or group[-3] != start:
                self._loose.append((frame, clock_s))
                self._loosen((site, stop))
                continue
            group[slot] = frame
            group[-4] -= 1
            if not group[-4]:
                if claim(site, start, stop):
                    self._sets.append(whole := gathering.pop((site, stop))[:inputs])
                    payloads = tuple([it[3] for it in whole])
                    size = sum(map(len, payloads), inputs * _FRAME_BYTES)
                    remember(site, start, stop, payloads, size)
                else:
                    self._loosen((site, stop))

    def settle(self, *, everything: bool = False) -> list[DeadLetter]:
        """Put the frames that are in no set through the join, and return those that are bad."""
        gathering, since_s = self._gathering, self._monotonic() - GATHER_S
        stale: list[tuple[str, int]] = []
        for key, group in gathering.items():
            if (
                not everything
                and group[-1] > since_s
                and len(gathering) - len(stale) < MAX_GATHERING
            ):
                break
            stale.append(key)
        for key in stale:
            self._loosen(key)
        by_slot: dict[int, list[tuple[Checked, float]]] = {}
        for loose in self._loose:
            by_slot.setdefault(loose[0][2], []).append(loose)
        self._loose = []
        dead = []
        for slot, some in by_slot.items():
            node = self._inputs[slot]
            runs = node.frames.unpack([frame[3] for frame, _ in some], compiled=True)
            for ((site, _, _, payload, _, age_s), clock_s), run in zip(some, runs, strict=True):
                if isinstance(run, BadData):
                    dead.append(DeadLetter(site, node.name, run.cause, str(run), payload))
                else:
                    self.join.add(site, slot, run, clock_s, age_s)
        return dead

    def take(self) -> Ready:
        """Return what is ready for the head."""
        joined, sets, self._sets = self.join.take(), self._sets, []
        if self._history and joined:
            joined = self._history.windows(joined, self.join.closed)
        return Ready(self._version, joined, sets)

    def report(self, counters: Counters) -> None:
        """Count the duplicates and faults that have been met since the last call."""
        join = self.join
        if join.duplicates:
            counters.counts["duplicate_frames"] += join.duplicates
            join.duplicates = 0
        while join.faults:
            (cause, site, slot), count = join.faults.popitem()
            counters.set_aside(cause, f"{site}/{self._inputs[slot].name}", FAULTS[cause], count)

    def changes(self) -> list[tuple[DiskJoinStore, Changes]]:
        """Return what brings the stores up to date, and let go of it."""
        changes = [(self._join_store, self.join.changes())]
        self.join.forget()
        if self._history:
            changes.append((self._history_store, self._history.changes()))
            self._history.forget()
        return [(join_store, it) for join_store, it in changes if it.added or it.removed]

    def state(self) -> dict[str, Any]:
        """Return a copy of what is not in the store."""
        frames = [it for group in self._gathering.values() for it in group[:-4] if it]
        return {"fronts": self.join.fronts.copy(), "frames": frames}

    def restore(self, state: dict[str, Any], clock_s: float) -> None:
        self.join.fronts = state["fronts"]
        self.add(state["frames"], clock_s)

    def _run_of(self, slot: int, kept: Run | bytes) -> Run:
        if isinstance(kept, Run):
            return kept
        node = self._inputs[slot]
        (run,) = node.frames.unpack([kept], compiled=True)
        return run if isinstance(run, Run) else silent_run(node.frames.silence, len(node.devices))

    def _loosen(self, key: tuple[str, int]) -> None:
        *frames, _, _, clock_s, _ = self._gathering.pop(key)
        self._loose += [(frame, clock_s) for frame in frames if frame]
