"""Readings in, one final value a channel and tick out.

In order: the readings of a tick are combined, the median filter replaces them, short gaps are
filled, and values are held. Two marks move forward:

- every reading for a tick below `until` has come;
- every tick below `done` has been given out. It trails `until` only while a later reading could
  still change a value.

The cells kept are those not yet given out, and the few before them that filters look back at.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from thinwire.operators.blocks import Bools, Readings
from thinwire.operators.features import filters
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.holds import Holds, Stretch
from thinwire.operators.features.ticks import NEVER, Cells, spans, squeeze

CHUNK_VALUES = 2**18


class Grid:
    """Puts the readings of some channels on ticks."""

    def __init__(self, step_ns: int, channels: Sequence[Channel]) -> None:
        self._step_ns = step_ns
        self._channels = channels
        self._means = np.flatnonzero([channel.combine == "mean" for channel in channels])
        # A hold or a line already covers the tick that jitter leaves empty.
        plain = [not (channel.hold_ticks or channel.interpolate_ticks) for channel in channels]
        self._jittery = np.flatnonzero(plain)
        self._gap_ticks = np.array([c.interpolate_ticks for c in channels], np.int64)
        self._interpolates = bool(self._gap_ticks.any())
        self._gap_ticks[self._jittery] = 1
        self._longest_gap = int(self._gap_ticks.max(initial=0))
        self._ahead = max((channel.median_ticks // 2 for channel in channels), default=0)
        self._behind = self._longest_gap + self._ahead + 1
        self._chunk_ticks = max(CHUNK_VALUES // max(len(channels), 1), 4 * self._behind)
        self._holds = Holds(channels, self._chunk_ticks)
        self._counts = {"collisions": 0, "filled": 0, "late": 0}
        self.restart()

    @property
    def counts(self) -> dict[str, int]:
        """The fields of `ExtractorStatistics`."""
        return self._counts | {"held": self._holds.held}

    def restart(self) -> None:
        """Forget the time and all that depends on it."""
        nothing = Readings("", np.empty(0, np.int64), (), np.empty((len(self._channels), 0)))
        self._cells = Cells.of(nothing, self._step_ns)
        self._until = self.done = NEVER
        self._holds.drop_timed()

    def push(self, readings: Readings | None, until: int) -> Iterator[Stretch]:
        """Take readings, and yield the ticks that have become final."""
        if readings is not None and len(readings.times_ns):
            self._take(Cells.of(readings, self._step_ns))
        if until > self._until:
            yield from self._advance(until, closing=False)
        self._cells = self._cells.since(self.done - self._behind)

    def flush(self) -> Iterator[Stretch]:
        """Yield all up to the last row, as if no reading came after it."""
        until = int(self._cells.ticks.max(initial=self._until - 1)) + 1
        if until > self.done:
            yield from self._advance(until, closing=True)
        self._cells = self._cells.since(self.done - self._behind)

    def state(self) -> dict[str, Any]:
        """Return a copy of all that `restore` needs."""
        return {
            "until": self._until,
            "done": self.done,
            "cells": [part.copy() for part in self._cells],
            "held": self._holds.values.copy(),
            "lapses": self._holds.lapses.copy(),
            "counts": self.counts,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state`."""
        self._until, self.done = state["until"], state["done"]
        self._cells = Cells._make(part.copy() for part in state["cells"])
        self._holds.values, self._holds.lapses = state["held"].copy(), state["lapses"].copy()
        self._counts = dict(state["counts"])
        self._holds.held = self._counts.pop("held")

    def _take(self, cells: Cells) -> None:
        if cells.ticks.min() < self._until:
            late = cells.ticks < self._until
            self._counts["late"] += int(late.sum())
            cells = cells.take(~late)
        self._cells, collisions = self._cells.then(cells).combined(self._channels)
        self._counts["collisions"] += collisions

    def _advance(self, until: int, closing: bool) -> Iterator[Stretch]:
        ticks = self._cells.ticks
        if self.done == NEVER:
            self.done = int(ticks.min(initial=until))
        fresh = ticks[slice(*ticks.searchsorted([self._until, until]))]
        self._until = until
        if len(fresh) and until - fresh[0] > self._chunk_ticks:
            for span in spans(squeeze(fresh, self._longest_gap + 1), self._chunk_ticks):
                if span.stop < len(fresh):
                    yield from self._give(int(fresh[span.stop]), closing=False)
        yield from self._give(until, closing)

    def _give(self, until: int, closing: bool) -> Iterator[Stretch]:
        cells = self._filtered(until)
        stop = until
        if not closing:
            cells = cells.take(slice(cells.ticks.searchsorted(until - self._ahead)))
            stop = self._first_undecided(cells, until - self._ahead)
        if stop > self.done:
            read, gone = self._filled(cells, stop)
            start, self.done = self.done, stop
            yield from self._holds.apply(start, read, gone)

    def _filtered(self, until: int) -> Cells:
        needed = slice(*self._cells.ticks.searchsorted([self.done - self._behind, until]))
        cells = self._cells.take(needed)
        if not (len(self._means) or self._ahead):
            return cells
        values = cells.values.copy()
        values[self._means] /= np.broadcast_to(cells.counts, values.shape)[self._means]
        for row, channel in zip(values, self._channels, strict=True):
            if channel.median_ticks > 1:
                row[:] = filters.median_filtered(cells.ticks, row, channel.median_ticks)
        return cells._replace(values=values)

    def _first_undecided(self, cells: Cells, until: int) -> int:
        """The first tick of any gap that a reading at `until` or later could still fill."""
        recent = cells.ticks.searchsorted(until - self._longest_gap - 1)
        read = np.where(np.isnan(cells.values[:, recent:]), NEVER, cells.ticks[recent:])
        gap_starts = read.max(axis=1, initial=NEVER) + 1
        return int(gap_starts.min(initial=until, where=until - gap_starts <= self._gap_ticks))

    def _filled(self, cells: Cells, stop: int) -> tuple[Stretch, Bools]:
        found = list(filters.jitter_fills(cells, self._jittery, self._step_ns))
        if self._interpolates:
            found += filters.linear_fills(cells, self._channels)
        cells = cells.take(slice(*cells.ticks.searchsorted([self.done, stop])))
        if not any(len(fills.ticks) for fills in found):
            return Stretch(cells.ticks, cells.values, stop), cells.gone

        rows, at, fills = map(np.concatenate, zip(*found, strict=True))
        due = (at >= self.done) & (at < stop)
        self._counts["filled"] += int(due.sum())
        ticks = np.union1d(cells.ticks, at[due])
        values = np.full((len(cells.values), len(ticks)), np.nan)
        gone = np.zeros((len(cells.gone), len(ticks)), bool)
        had_row = ticks.searchsorted(cells.ticks)
        values[:, had_row], gone[:, had_row] = cells.values, cells.gone
        values[rows[due], ticks.searchsorted(at[due])] = fills[due]
        return Stretch(ticks, values, stop), gone
