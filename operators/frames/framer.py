"""Where one device's frames begin and end.

Frames end at multiples of `frame_ticks`, so that all devices of a site cut at the same ticks
and a source that is read again gives the same frames again.
"""

from bisect import bisect_left
from copy import copy
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Evidence, Floats, Ints, Partials, Run
from thinwire.operators.frames.trigger import Trigger, alarms, has_moved

MOST_SKIPPED = 32
"""A longer gap ends a frame, since a run takes memory for the ticks that it skips."""

_EVIDENCE = {True: bytes([Evidence.PRESENT]), False: bytes([Evidence.ABSENT])}


class FramedRun(NamedTuple):
    """A run, and the offsets in it at which frames begin and end."""

    run: Run
    bounds: Ints

    def frames(self) -> list[Run]:
        """Return the run of each frame."""
        run, ticks = self.run, (self.run.start + self.bounds).tolist()
        return [run.between(*span)._replace(holds=run.holds) for span in pairwise(ticks)]


def borders(start: int, stop: int, frame_ticks: int) -> range:
    """Return the ticks after `start`, up to and with `stop`, at which frames end."""
    return range(start - start % frame_ticks + frame_ticks, stop + 1, frame_ticks)


def spoken_ends(framed_runs: list[FramedRun], frame_ticks: int) -> Ints:
    """Return the ends of frames, but for flushes that came after their last tick was due."""
    ends = [np.empty(0, np.int64)]
    for run, bounds in framed_runs:
        if run.holds or run.stop % frame_ticks:
            ends.append(run.start + bounds[1:])
    return np.concatenate(ends)


def live_ticks(ticks: Ints, ends: Ints, frame_ticks: int) -> Ints:
    """Return for each tick the one that stands for it when it is first predicted.

    That is the tick itself if a frame brought it in time, and else the last one sent before it.
    """
    due = ticks - ticks % frame_ticks + frame_ticks
    heard_to = np.append(np.iinfo(np.int64).max, ends)[ends.searchsorted(due, "right")]
    return np.asarray(np.minimum(ticks, heard_to - 1))


def stretches(ticks: Ints, kinds: NDArray[Any], frame_ticks: int) -> list[slice]:
    """Cut ticks wherever their kind changes, or no frame could skip from one to the next."""
    if len(ticks) < 2:
        return [slice(0, 1)] * len(ticks)
    ends = kinds[1:] != kinds[:-1]
    gaps = np.flatnonzero(ticks[1:] - ticks[:-1] != 1)
    if len(gaps):
        ends[gaps] |= ~_may_follow(ticks[gaps], ticks[gaps + 1], frame_ticks)
    return list(starmap(slice, pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), len(ticks)])))


def run_over(ticks: Ints, partials: Partials, evidence: bytes, lacking: Bools | None) -> Run:
    """Return the run of one of the `stretches`. It skips the ticks that are not given."""
    start, stop = ticks.item(0), ticks.item(-1) + 1
    if lacking is not None and not lacking.any():
        lacking = None
    if stop - start == len(ticks):
        return Run(start, stop, partials, evidence, False, 0, lacking)

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        wide = np.zeros((*values.shape[:-1], stop - start), values.dtype)
        wide[..., ticks - start] = values
        return wide

    lacking = None if lacking is None else spread(lacking)
    skipped = ~spread(np.ones(len(ticks), bool))
    return Run(start, stop, spread(partials), evidence, False, 0, lacking, skipped)


class Framer:
    """Holds a device's partials until they are due to be sent.

    With `heartbeat_ticks`, a frame is sent only if a partial in it differs from the one before,
    a channel dies or returns, a tick is skipped, or the device would otherwise be quiet for longer
    than that. With a `trigger` too, a partial must differ by enough. With `period_ticks`, frames
    also end at the multiples of that, so that a gateway's inputs all speak together then.
    """

    def __init__(
        self,
        frame_ticks: int,
        heartbeat_ticks: int = 0,
        trigger: Trigger | None = None,
        period_ticks: int = 0,
    ) -> None:
        self._frame_ticks = frame_ticks
        self._quiet_ticks = heartbeat_ticks - heartbeat_ticks % frame_ticks or frame_ticks
        self._on_change = heartbeat_ticks > 0
        self._trigger = trigger
        self._period_ticks = period_ticks
        self._urgent: list[int] = []
        """The held ticks that are news, whatever their partials."""
        self._marks: NDArray[np.uint8] | None = None
        """The trigger's marks for the last tick taken."""
        self._held: Run | None = None
        """Ticks not yet sent."""
        self._last: Run | None = None
        """The last tick sent, while the cloud may assume that it goes on."""

    @property
    def timing(self) -> tuple[int, int, int, bool]:
        """Its ticks in a frame, in its longest frame and in a period, and if it sends on change."""
        return self._frame_ticks, self._quiet_ticks, self._period_ticks, self._on_change

    @property
    def has_news(self) -> bool:
        """Whether something is held that the cloud cannot assume."""
        if (held := self._held) is None or not self._on_change:
            return held is not None
        if self._news(held):
            return True
        if self._trigger is None or self._last is None:
            return False
        positions, sent = map(self._trigger.place, (held.partials, self._last.partials))
        return bool(has_moved(positions, sent).any())

    def push(
        self,
        ticks: Ints,
        partials: Partials,
        present: Bools,
        lacking: Bools | None = None,
        *,
        features: Floats | None = None,
        urgent: Bools | None = None,
    ) -> list[FramedRun]:
        """Take the partials of rising ticks, and the channels that they lacked.

        A trigger also needs their `features`. `urgent` ticks are news even if nothing changed.
        """
        if self._trigger and features is not None and len(ticks):
            alarming = self._alarms(self._trigger.marks(features), partials)
            urgent = alarming if urgent is None else urgent | alarming
        framed_runs: list[FramedRun] = []
        for span in stretches(ticks, present, self._frame_ticks):
            lacked = None if lacking is None else lacking[:, span]
            evidence = _EVIDENCE[bool(present[span.start])]
            run = run_over(ticks[span], partials[:, span], evidence, lacked)
            before = self._held or self._last
            if before and (before.evidence != evidence or not self._goes_on_at(run.start)):
                framed_runs += self.flush()
            if urgent is not None and self._on_change:
                self._urgent += ticks[span][urgent[span]].tolist()
            self._held = run = _extended(self._held, run) if self._held else run
            framed_runs += self._send(self._due_ends(run))
        return framed_runs

    def settle(self, settled: int) -> list[FramedRun]:
        """Learn that no more ticks below `settled` will come."""
        before = self._held or self._last
        ended = before and before.stop < settled and not self._goes_on_at(settled)
        return self.flush() if ended else []

    def release(self) -> list[FramedRun]:
        """Send any news now, although its frame is not full."""
        return self._send([self._held.stop]) if self._held and self.has_news else []

    def flush(self) -> list[FramedRun]:
        """Send all that is held, and say that nothing is to be assumed after it."""
        run = self._held or self._last
        self._held = self._last = None
        self._urgent = []
        return [FramedRun(run, np.array([0, run.stop - run.start]))] if run else []

    def state(self) -> Any:
        runs = [run and tuple(map(copy, run)) for run in (self._held, self._last)]
        return [*runs, self._urgent.copy(), self._marks] if self._on_change else runs

    def restore(self, state: Any) -> None:
        self._held, self._last = (fields and Run(*fields) for fields in state[:2])
        self._urgent, self._marks = state[2:] or ([], None)

    def _goes_on_at(self, tick: int) -> bool:
        """Whether a tick can follow those so far, without a flush in between."""
        if self._held:
            return bool(_may_follow(self._held.stop - 1, tick, self._frame_ticks))
        return self._last is not None and self._last.stop == tick

    def _alarms(self, marks: NDArray[np.uint8], partials: Partials) -> Bools:
        before = self._held or self._last
        earlier = np.zeros_like(marks[:, :1]) if self._marks is None else self._marks
        self._marks = marks[:, -1:].copy()
        previous = before.partials[:, -1:] if before else partials[:, :1]
        return alarms(np.hstack([earlier, marks]), np.hstack([previous, partials]))

    def _news(self, run: Run) -> list[int]:
        """Return the ticks that must be sent, however little a trigger says that they moved."""
        news = self._outages(run) if self._trigger else self._changes(run)
        news[0] |= self._last is None
        return sorted((run.start + np.flatnonzero(news)).tolist() + self._urgent)

    def _changes(self, run: Run) -> Bools:
        partials = run.partials
        changes = np.ones(partials.shape[1], bool)
        changes[1:] = (partials[:, 1:] != partials[:, :-1]).any(axis=0)
        if self._last:
            changes[0] = (partials[:, 0] != self._last.partials[:, 0]).any()
        return changes | self._outages(run)

    def _outages(self, run: Run) -> Bools:
        """Where a tick is skipped, or a channel dies or returns. Codes need not show either."""
        turns = np.zeros(run.stop - run.start, bool) if run.skipped is None else run.skipped.copy()
        last = self._last or run._replace(stop=run.start + 1, lacking=None)
        if channels := _channels(last, run):
            lacking = np.concatenate([last.lacked(channels), run.lacked(channels)], axis=1)
            turns |= (lacking[:, 1:] != lacking[:, :-1]).any(axis=0)
        return turns

    def _due_ends(self, run: Run) -> list[int]:
        size = self._frame_ticks
        if not self._on_change:
            return list(borders(run.start, run.stop, size))
        start, trigger, period = run.start, self._trigger, self._period_ticks
        news, sent = self._news(run), start - start % size
        ends: list[int] = []
        if trigger:
            positions = trigger.place(run.partials)
            known = trigger.place((self._last or run).partials[:, :1])
        while True:
            first, last = max(sent, start), sent + self._quiet_ticks - 1
            if period:
                last = min(last, sent - sent % period + period - 1)
            if (index := bisect_left(news, first)) < len(news):
                last = min(last, news[index])
            if trigger and first < min(last, run.stop):
                moved = has_moved(positions[first - start : last - start], known)
                last = first + at if moved[at := int(moved.argmax())] else last
            if (sent := last - last % size + size) > run.stop:
                return ends
            ends.append(sent)
            if trigger:
                known = positions[sent - 1 - start]

    def _send(self, ends: list[int]) -> list[FramedRun]:
        if not ends or self._held is None:
            return []
        held, stop = self._held, ends[-1]
        self._urgent = self._urgent[bisect_left(self._urgent, stop) :]
        run = held.between(held.start, stop)._replace(holds=self._on_change)
        self._held = _plain(held.between(stop, held.stop)) if stop < held.stop else None
        self._last = _plain(held.between(stop - 1, stop)) if self._on_change else None
        return [FramedRun(run, np.array([held.start, *ends]) - held.start)]


def _may_follow(earlier: Any, later: Any, frame_ticks: int) -> Any:
    """Whether two ticks are neighbours, or one frame can skip those between them."""
    in_one_frame = earlier // frame_ticks == later // frame_ticks
    return (later - earlier == 1) | (
        in_one_frame & (earlier < later) & (later - earlier <= MOST_SKIPPED + 1)
    )


def _channels(*runs: Run) -> int:
    return max([len(run.lacking) for run in runs if run.lacking is not None], default=0)


def _extended(held: Run, run: Run) -> Run:
    """Return one run with the ticks of two, which skips any between them."""
    gap, parts = run.start - held.stop, [held, run]
    if gap:
        filler = np.zeros((len(run.partials), gap), run.partials.dtype)
        parts.insert(1, Run(held.stop, run.start, filler, b"", skipped=np.ones(gap, bool)))
    lacking = skipped = None
    if channels := _channels(held, run):
        lacking = np.concatenate([it.lacked(channels) for it in parts], axis=1)
    if any(it.skipped is not None for it in parts):
        skipped = np.concatenate(
            [
                np.zeros(it.stop - it.start, bool) if it.skipped is None else it.skipped
                for it in parts
            ]
        )
    partials = np.concatenate([it.partials for it in parts], axis=1)
    return Run(held.start, run.stop, partials, run.evidence, False, 0, lacking, skipped)


def _plain(run: Run) -> Run:
    """Drop marks that mark nothing, so that they cost no work further on."""
    if run.lacking is not None and not run.lacking.any():
        run = run._replace(lacking=None)
    if run.skipped is not None and not run.skipped.any():
        run = run._replace(skipped=None)
    return run
