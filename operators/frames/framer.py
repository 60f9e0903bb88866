"""Where one device's frames begin and end.

Frames end at multiples of `frame_ticks`, so that all devices of a site cut at the same ticks
and a source that is read again gives the same frames again.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from thinwire.operators.blocks import Bools, Evidence, Ints, Partials, Run

_EVIDENCE = {True: bytes([Evidence.PRESENT]), False: bytes([Evidence.ABSENT])}


class FramedRun(NamedTuple):
    """A run, and the offsets in it at which frames begin and end."""

    run: Run
    bounds: Ints


def borders(start: int, stop: int, frame_ticks: int) -> range:
    """Return the ticks after `start`, up to and with `stop`, at which frames end."""
    return range(start - start % frame_ticks + frame_ticks, stop + 1, frame_ticks)


class Framer:
    """Holds a device's partials until they are due to be sent.

    With `heartbeat_ticks`, a frame is sent only if a partial in it differs from the one before,
    or the device would otherwise be quiet for longer than that.
    """

    def __init__(self, frame_ticks: int, heartbeat_ticks: int = 0) -> None:
        self._frame_ticks = frame_ticks
        self._quiet_ticks = heartbeat_ticks - heartbeat_ticks % frame_ticks or frame_ticks
        self._on_change = heartbeat_ticks > 0
        self._held: Run | None = None
        """Ticks not yet sent."""
        self._last: Run | None = None
        """The last tick sent, while the cloud may assume that it goes on."""

    @property
    def has_news(self) -> bool:
        """Whether something is held that the cloud cannot assume."""
        return bool(self._held and (not self._on_change or self._changes(self._held).any()))

    def push(self, ticks: Ints, partials: Partials, present: Bools) -> list[FramedRun]:
        """Take the partials of rising ticks."""
        breaks = np.flatnonzero((np.diff(ticks) != 1) | (present[1:] != present[:-1])) + 1
        framed_runs: list[FramedRun] = []
        for first, end in pairwise([0, *breaks.tolist(), len(ticks)] if len(ticks) else []):
            start = int(ticks[first])
            evidence = _EVIDENCE[bool(present[first])]
            run = Run(start, start + end - first, partials[:, first:end], evidence)
            before = self._held or self._last
            if before and (before.stop != start or before.evidence != evidence):
                framed_runs += self.flush()
            if held := self._held:
                joined = np.concatenate([held.partials, run.partials], axis=1)
                run = Run(held.start, run.stop, joined, evidence)
            self._held = run
            framed_runs += self._send(self._due_ends(run))
        return framed_runs

    def settle(self, settled: int) -> list[FramedRun]:
        """Learn that no more ticks below `settled` will come."""
        before = self._held or self._last
        return self.flush() if before and before.stop < settled else []

    def release(self) -> list[FramedRun]:
        """Send any news now, although its frame is not full."""
        return self._send([self._held.stop]) if self._held and self.has_news else []

    def flush(self) -> list[FramedRun]:
        """Send all that is held, and say that nothing is to be assumed after it."""
        run = self._held or self._last
        self._held = self._last = None
        return [FramedRun(run, np.array([0, run.stop - run.start]))] if run else []

    def state(self) -> Any:
        return [run and run._replace(partials=run.partials.copy())[:] for run in self._runs()]

    def restore(self, state: Any) -> None:
        self._held, self._last = (fields and Run(*fields) for fields in state)

    def _runs(self) -> tuple[Run | None, Run | None]:
        return self._held, self._last

    def _changes(self, run: Run) -> Bools:
        partials = run.partials
        changes = np.ones(partials.shape[1], bool)
        changes[1:] = (partials[:, 1:] != partials[:, :-1]).any(axis=0)
        if self._last:
            changes[0] = (partials[:, 0] != self._last.partials[:, 0]).any()
        return changes

    def _due_ends(self, run: Run) -> list[int]:
        size = self._frame_ticks
        if not self._on_change:
            return list(borders(run.start, run.stop, size))
        changed = run.start + np.flatnonzero(self._changes(run))
        last_border = run.stop - run.stop % size
        ends: list[int] = []
        sent = run.start - run.start % size
        for end in [*np.unique(changed - changed % size + size).tolist(), last_border + 1]:
            end = min(end, last_border + 1)
            ends += range(sent + self._quiet_ticks, end, self._quiet_ticks)
            if end > last_border:
                break
            ends.append(sent := end)
        return ends

    def _send(self, ends: list[int]) -> list[FramedRun]:
        if not ends or self._held is None:
            return []
        held, stop = self._held, ends[-1]
        run = held.between(held.start, stop)._replace(holds=self._on_change)
        self._held = held.between(stop, held.stop) if stop < held.stop else None
        self._last = held.between(stop - 1, stop) if self._on_change else None
        return [FramedRun(run, np.array([held.start, *ends]) - held.start)]
