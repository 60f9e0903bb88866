"""Integer time, and readings gathered by tick."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints, Readings
from thinwire.operators.features.channels import Channel

Times = TypeVar("Times", int, Ints)

NEVER = -(2**61)
"""A tick before any other."""


def to_ticks(times_ns: Times, step_ns: int) -> Times:
    """Return the nearest multiple of the step, counted from the epoch. Halves go up."""
    return (times_ns + step_ns // 2) // step_ns


def latest_index(marked: Bools) -> Ints:
    """For each place on the last axis, return the last marked one up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(marked.shape[-1]), -1), axis=-1)


class Cells(NamedTuple):
    """What each channel read in each tick that had a row.

    All but `ticks` are (channels, ticks). Those after `values` may instead have a single row
    that stands for every channel, which keeps one row of readings a tick cheap.
    """

    ticks: Ints
    values: Floats
    """For a channel that takes the mean, the sum so far."""
    counts: Ints
    first_ns: Ints
    last_ns: Ints
    gone: Bools
    """Whether the sensor's last word in the tick was that it has no value."""

    @classmethod
    def of(cls, readings: Readings, step_ns: int) -> "Cells":
        """Return one cell for each reading. Ticks may repeat until they are `combined`."""
        times_ns = readings.times_ns[None]
        return cls(
            to_ticks(readings.times_ns, step_ns),
            readings.values,
            np.ones(times_ns.shape, np.int64),
            times_ns,
            times_ns,
            np.zeros(times_ns.shape, bool) if readings.gone is None else readings.gone,
        )

    def take(self, which: slice | Ints | Bools) -> "Cells":
        """Return some of the ticks."""
        return Cells._make(part[..., which] for part in self)

    def since(self, tick: int) -> "Cells":
        """Return a compact copy of the cells from `tick` on."""
        ticks, values, *others = self.take(slice(self.ticks.searchsorted(tick), None))
        alike = [part[:1] if len(part) > 1 and (part == part[0]).all() else part for part in others]
        return Cells._make(part.copy() for part in (ticks, values, *alike))

    def then(self, later: "Cells") -> "Cells":
        """Return these cells followed by others."""
        if not len(self.ticks):
            return later
        parts = [np.concatenate([self.ticks, later.ticks])]
        for pair in zip(self[1:], later[1:], strict=True):
            rows = max(map(len, pair))
            whole = [part if len(part) == rows else part.repeat(rows, axis=0) for part in pair]
            parts.append(np.concatenate(whole, axis=1))
        return Cells._make(parts)

    def combined(self, channels: Sequence[Channel]) -> tuple["Cells", int]:
        """Return one cell a tick, and how many readings met an earlier one in their tick."""
        steps = self.ticks[1:] - self.ticks[:-1]
        if steps.min(initial=1) > 0:
            return self, 0
        if steps.min() < 0:
            return self.take(np.argsort(self.ticks, kind="stable")).combined(channels)

        opens = np.concatenate([[True], steps > 0])
        starts, places = np.flatnonzero(opens), np.arange(len(opens))
        valid = ~np.isnan(self.values)
        last = np.maximum.reduceat(np.where(valid, places, -1), starts, axis=1)
        first = np.minimum.reduceat(np.where(valid, places, places[-1]), starts, axis=1)
        last_gone = np.maximum.reduceat(np.where(self.gone, places, -2), starts, axis=1)
        values = np.take_along_axis(self.values, last, axis=1)
        for row, channel in enumerate(channels):
            if channel.combine == "latest":
                continue
            if channel.combine == "max":
                merged = np.fmax.reduceat(self.values[row], starts)
            else:
                # bincount adds in order, so a sum does not depend on where a batch ended.
                merged = np.bincount(opens.cumsum() - 1, np.where(valid[row], self.values[row], 0))
            # Nor does the sign of a zero: it is the latest reading's, or else positive.
            np.copyto(values[row], merged + 0.0, where=merged != values[row])
        values[last < 0] = np.nan
        cells = Cells(
            self.ticks[starts],
            values,
            np.add.reduceat(valid * self.counts, starts, axis=1),
            np.take_along_axis(self.first_ns, first, axis=1),
            np.take_along_axis(self.last_ns, last, axis=1),
            last_gone >= last,
        )
        return cells, int(np.count_nonzero(valid) - np.count_nonzero(last >= 0))


def spans(places: Ints, size: int) -> Iterator[slice]:
    """Cut rising places into slices that each cover less than `size`."""
    start = 0
    while start < len(places):
        stop = int(places.searchsorted(places[start] + size))
        yield slice(start, stop)
        start = stop


def squeeze(ticks: Ints, longest: int) -> Ints:
    """Return places for rising ticks, from zero, with each gap cut down to `longest`."""
    places = np.zeros(len(ticks), np.int64)
    np.minimum(ticks[1:] - ticks[:-1], longest).cumsum(out=places[1:])
    return places
