"""The steps that look at a channel's later readings: the median filter and filling gaps.

Each is a function of a stretch of cells alone. The caller supplies enough on either side.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.statistics import median_of
from thinwire.operators.features.ticks import Cells, spans, squeeze


class Fills(NamedTuple):
    """Values for empty cells, one entry each."""

    rows: Ints
    ticks: Ints
    values: Floats


def median_filtered(ticks: Ints, values: Floats, width_ticks: int) -> Floats:
    """Replace each of a channel's readings by the median of those in the ticks around it."""
    half = width_ticks // 2
    read = np.flatnonzero(~np.isnan(values))
    places = squeeze(ticks[read], half + 1)
    filtered = values.copy()
    for span in spans(places, max(2**18 // width_ticks, width_ticks)):
        first, last = places[span.start], places[span.stop - 1]
        near = slice(*places.searchsorted([first - half, last + half + 1]))
        dense = np.full(last - first + width_ticks, np.nan)
        dense[places[near] - first + half] = values[read[near]]
        windows = sliding_window_view(dense, width_ticks)[places[span] - first]
        filtered[read[span]] = median_of(windows)
    return filtered


def jitter_fills(cells: Cells, rows: Ints, step_ns: int) -> Iterator[Fills]:
    """Fill each lone empty tick between two readings that are at most 1.5 steps apart."""
    ticks = cells.ticks
    for apart in (1, 2):
        if apart == 1 and not (ticks[1:] - ticks[:-1] == 2).any():
            continue
        close = cells.first_ns[:, apart:] - cells.last_ns[:, :-apart] <= step_ns * 3 // 2
        before = np.flatnonzero(close.any(axis=0))
        before = before[ticks[before + apart] - ticks[before] == 2]
        if not len(before):
            continue
        earlier = cells.values[:, before]
        fill = close[:, before] & ~np.isnan(earlier) & ~np.isnan(cells.values[:, before + apart])
        fill &= ~cells.gone[:, before]
        if apart == 2:
            fill &= np.isnan(cells.values[:, before + 1]) & ~cells.gone[:, before + 1]
        row, pair = np.nonzero(fill[rows])
        yield Fills(rows[row], ticks[before[pair]] + 1, earlier[rows[row], pair])


def linear_fills(cells: Cells, channels: Sequence[Channel]) -> Iterator[Fills]:
    """Draw a straight line across each gap of at most the channel's `interpolate_ticks`."""
    for row, channel in enumerate(channels):
        if not channel.interpolate_ticks:
            continue
        read = ~np.isnan(cells.values[row])
        ticks, values = cells.ticks[read], cells.values[row, read]
        empty = ticks[1:] - ticks[:-1] - 1
        empty[empty > channel.interpolate_ticks] = 0
        gap = np.repeat(np.arange(len(empty)), empty)
        into = np.arange(len(gap)) - (empty.cumsum() - empty)[gap] + 1
        with np.errstate(invalid="ignore", over="ignore"):
            line = (values[gap + 1] - values[gap]) / (empty[gap] + 1) * into + values[gap]
        yield Fills(np.full(len(gap), row), ticks[gap] + into, line)
