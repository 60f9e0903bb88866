"""Keeping a channel's value in the ticks after a reading."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.operators.features.ticks import NEVER, latest_index


class Stretch(NamedTuple):
    """The final values of channels, in the ticks that had a row or have a value."""

    ticks: Ints
    values: Floats
    stop: int
    """No later stretch has a tick below this."""


class Holds:
    """The value that each channel holds, and the tick at which it lapses."""

    def __init__(self, channels: Sequence[Channel], chunk_ticks: int) -> None:
        self._rows = np.flatnonzero([channel.hold_ticks > 0 for channel in channels])
        self._hold_ticks = np.array([channel.hold_ticks for channel in channels], np.int64)[
            self._rows
        ]
        self._chunk_ticks = chunk_ticks
        self.values = np.full(len(self._rows), np.nan)
        self.lapses = np.full(len(self._rows), NEVER)
        self.held = 0

    def drop_timed(self) -> None:
        """Forget the values whose hold is counted in ticks, which a clock jump makes void."""
        lasting = (self._hold_ticks >= UNTIL_CHANGE) & (self.lapses == UNTIL_CHANGE)
        self.lapses = np.where(lasting, UNTIL_CHANGE, NEVER)

    def apply(self, start: int, read: Stretch, gone: Bools) -> Iterator[Stretch]:
        """Yield the ticks from `start` up to `read.stop`, with held values filled in."""
        if not len(self._rows):
            yield read
            return
        values, lapses = self._after_each_cell(read, gone)
        self.values, self.lapses = values[:, -1].copy(), lapses[:, -1].copy()

        # Column 0 stands for the ticks before the first cell. Each column begins a run of ticks
        # that lasts while anything is held, so an empty stretch costs nothing.
        begins = np.concatenate([[start], read.ticks])
        ends = np.minimum(lapses.max(axis=0), np.append(read.ticks, read.stop))
        lengths = np.maximum(ends - begins, np.arange(len(begins)) > 0)
        run_stops = lengths.cumsum()
        total = int(run_stops[-1])
        for first in range(0, max(total, 1), self._chunk_ticks):
            places = np.arange(first, min(first + self._chunk_ticks, total))
            runs = run_stops.searchsorted(places, "right")
            into = places - (run_stops[runs] - lengths[runs])
            ticks = begins[runs] + into
            filled = np.full((len(read.values), len(ticks)), np.nan)
            own = (into == 0) & (runs > 0)
            filled[:, own] = read.values[:, runs[own] - 1]
            held = np.where(ticks < lapses[:, runs], values[:, runs], np.nan)
            self.held += int(np.isnan(filled[self._rows]).sum() - np.isnan(held).sum())
            filled[self._rows] = held
            is_last = first + self._chunk_ticks >= total
            yield Stretch(ticks, filled, read.stop if is_last else int(ticks[-1]) + 1)

    def _after_each_cell(self, read: Stretch, gone: Bools) -> tuple[Floats, Ints]:
        values = read.values[self._rows]
        has_value = ~np.isnan(values)
        ended = gone if len(gone) == 1 else gone[self._rows]
        hold_ticks = self._hold_ticks[:, None]
        lapses = np.where(hold_ticks >= UNTIL_CHANGE, UNTIL_CHANGE, read.ticks + hold_ticks + 1)
        lapses = np.where(ended, read.ticks + has_value, lapses)
        latest = np.zeros((len(values), len(read.ticks) + 1), np.int64)
        latest[:, 1:] = latest_index(has_value | ended) + 1
        return (
            np.take_along_axis(np.column_stack([self.values, values]), latest, axis=1),
            np.take_along_axis(np.column_stack([self.lapses, lapses]), latest, axis=1),
        )
