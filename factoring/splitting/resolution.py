"""Finds the grid on which each feature's values lie, by what it would cost to send them on it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire.factoring.measure import spread
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.models.grid import GridEncoder
from thinwire.operators.models.linear import LARGEST

_MOST_VALUES = 10_000
_MOST_DECIMALS = 15
_MOST_POINTS = 1 << 24
_MARGIN = 0.5
"""A grid reaches beyond the usual values by this share of their range."""
_FLOAT_BITS, _ESCAPE_BITS, _REST_BITS = 26, 34, 29


class Grid(NamedTuple):
    """One feature's entries in a `GridEncoder`."""

    origin: float = 0.0
    step: float = 1.0
    divisor: float = 1.0
    points: int = 0
    escapes: bool = True
    double: bool = False


def encoder_of(grids: Sequence[Grid]) -> GridEncoder:
    """Return the encoder for some features' grids."""
    kinds = (np.float64, np.float64, np.float64, np.int64, np.bool_, np.bool_)
    arrays: list[Any] = list(map(np.array, zip(*grids, strict=True), kinds))
    return GridEncoder(*arrays)


def text_grid(categories: int) -> Grid:
    """Return a point for each category, and one for an unseen text."""
    return Grid(points=categories + 1, escapes=False)


def cheapest_grid(values: Floats, double: bool) -> Grid:
    """Return the grid that costs the fewest bits, which may be none at all."""
    values = values[np.abs(values) < LARGEST]
    values = values[spread(len(values), _MOST_VALUES)].astype(np.float64)
    best, least = Grid(double=double), float(_FLOAT_BITS + _REST_BITS * double)
    if not len(values):
        return best
    low, high = np.quantile(values, [0.001, 0.999], method="nearest")
    distinct, counts = np.unique(values, return_counts=True)
    reach = _MARGIN * (high - low)
    # What was never negative, such as a count or an amount, is likely to stay so.
    bounds = (max(low - reach, 0) if distinct[0] >= 0 else low - reach), high + reach
    for grid in _candidates(distinct, counts, bounds, double):
        missed = counts[~encoder_of([grid]).nearest(distinct[None])[1][0]].sum() / len(values)
        bits = np.log2(grid.points) + missed * (_ESCAPE_BITS + _REST_BITS * double)
        if bits < least:
            best, least = grid, bits
    return best


def _candidates(
    distinct: Floats, counts: Ints, bounds: tuple[float, float], double: bool
) -> Iterator[Grid]:
    """For each number of decimals, yield steps of one digit, and steps that fit the gaps."""
    kind, covered = (np.float64 if double else np.float32), 0
    for divisor in 10.0 ** np.arange(_MOST_DECIMALS + 1):
        digits = np.rint(distinct * divisor)
        fits = ((digits / divisor).astype(kind) == distinct.astype(kind)) & (abs(digits) < 2**52)
        if fits.sum() <= covered:
            continue
        covered, commonest = fits.sum(), digits[fits][counts[fits].argmax()]
        usual = fits & (counts > 1) & (bounds[0] <= distinct) & (distinct <= bounds[1])
        for origin, step in [(commonest, 1.0), *_fitted(np.unique(digits[usual]), commonest)]:
            first, last = np.rint((np.array(bounds) * divisor - origin) / step)
            if last - first < _MOST_POINTS:
                yield Grid(
                    origin + first * step, step, divisor, int(last - first) + 1, True, double
                )


def _fitted(digits: Floats, commonest: float) -> Iterator[tuple[float, float]]:
    """Yield origins and steps for rising values that are mostly one step or a few apart."""
    gaps = np.diff(digits)
    for usual in np.unique(np.quantile(gaps, [0.1, 0.5], method="lower")) if len(gaps) else ():
        if usual > 1:
            yield commonest, usual
            places = np.append(0, np.rint(gaps / gaps[abs(gaps - usual) <= 1].mean()).cumsum())
            origin, step = _closest_line(places, digits)
            yield origin, step
            # Binary fractions end in ties, which only the exact line rounds as the sensor does.
            yield round(origin * 8) / 8, round(step * 64) / 64


def _closest_line(places: Floats, digits: Floats) -> tuple[float, float]:
    """Return the origin and step whose largest miss is least, since each miss is a rounding."""
    rises = digits - digits[0]
    step, reach = rises[-1] / places[-1], 1 / places[-1]
    for _ in range(6):
        steps = step + reach * np.linspace(-1, 1, 9)
        step, reach = steps[np.ptp(rises - steps[:, None] * places, axis=1).argmin()], reach / 4
    misses = rises - step * places
    return digits[0] + (misses.min() + misses.max()) / 2, step
