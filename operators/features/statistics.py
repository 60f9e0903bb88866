"""Statistics of windows, each a function of its window's values alone, to the last bit.

A running sum would depend on where the stream began. So each window is cut into panes, which
are then folded: the second half is laid on the first, pane by pane, until one is left. The order
of the arithmetic depends only on the window's length and hop. Overlapping windows share their
panes and their folds, so n windows of L panes cost O(L + n log L).
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from functools import cached_property
from math import ceil, floor, nan
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.features.panes import Panes, upper_part
from thinwire.operators.features.ticks import latest_index

Terms: TypeAlias = tuple[NDArray[Any], ...]
Merge: TypeAlias = Callable[[Terms, Terms, int], Terms]
"""Joins two sets of terms, of which the second lies some ticks after the first."""

GATHER_VALUES = 2**18
_SORT_LIMIT = 256


def median_of(windows: Floats) -> Floats:
    """Return the median along the last axis, of the values that are not missing."""
    return _midway(*_around(windows, 0.5))


class Windows:
    """Windows of one length over some channels. Each statistic is (channels, windows).

    The length, and the distance between any two starts, are multiples of `pane_ticks`.
    """

    def __init__(
        self, series: Floats, starts: Ints, length: int, pane_ticks: int, step_s: float
    ) -> None:
        self._given = series[:, starts[0] : starts[-1] + length]
        self._starts = starts - starts[0]
        self._length = length
        self._pane_ticks = pane_ticks
        self._step_s = step_s

    @cached_property
    def count(self) -> Floats:
        """How many values are not missing. As in pandas, an infinite one is."""
        shape = len(self._given), len(self._starts)
        if self._panes.whole:
            return np.full(shape, float(self._length))
        return np.broadcast_to(self._fold((self._panes.count,), _add)[0], shape)

    @cached_property
    def sum(self) -> Floats:
        """The sum. Upper and lower bits are added apart, so that it is rounded only once."""
        total: Floats = self._sums[0] + self._sums[1] + 0.0
        return total

    @cached_property
    def mean(self) -> Floats:
        """The mean. One that needs no rounding gets none, as that of a constant window."""
        (upper, lower), count = self._sums, self.count
        fine = upper / count + lower / count + 0.0
        fine_upper = upper_part(fine)
        exact = (fine_upper * count == upper) & ((fine - fine_upper) * count == lower)
        return np.where(exact, fine, self.sum / count)

    @cached_property
    def min(self) -> Floats:
        """The least value."""
        return self._extreme(np.fmin)

    @cached_property
    def max(self) -> Floats:
        """The greatest value."""
        return self._extreme(np.fmax)

    @cached_property
    def var(self) -> Floats:
        """The sample variance."""
        return np.where(self.count > 1, self._squares / (self.count - 1), np.nan)

    @cached_property
    def std(self) -> Floats:
        """The sample standard deviation."""
        return np.sqrt(self.var)

    @cached_property
    def rms(self) -> Floats:
        """The root of the mean square."""
        return np.sqrt(self._fold((self._panes.square_sums(),), _add)[0] / self.count)

    @cached_property
    def slope(self) -> Floats:
        """The slope of the least-squares line, per second."""
        panes = self._panes
        terms = (*map(panes.place_sums, range(3)), np.add(*panes.sums), panes.placed_sums())
        n, t, tt, x, tx = self._fold(terms, _add_timed)
        slope = (n * tx - t * x) / (n * tt - t * t) / self._step_s + 0.0
        return np.where(n > 1, np.where(self.min == self.max, 0.0, slope), np.nan)

    @cached_property
    def last(self) -> Floats:
        """The latest value."""
        latest = self._latest[:, self._starts + self._length - 1]
        values = np.take_along_axis(self._series, latest, axis=1)
        return np.where(latest >= self._starts, values, np.nan)

    @cached_property
    def zero_crossings(self) -> Floats:
        """How often one of two successive values is negative and the other is not."""
        negative = self._series < 0
        crosses = np.zeros_like(negative)
        before = np.take_along_axis(negative, self._latest[:, :-1], axis=1)
        crosses[:, 1:] = self._valid[:, 1:] & (negative[:, 1:] != before)
        # A window's first value crossed, if at all, from one outside it.
        first = -1 - latest_index(self._valid[:, ::-1])[:, -1 - self._starts]
        entering = np.take_along_axis(crosses, first, axis=1)
        return np.where(self.count > 0, self._counters(crosses) - entering, np.nan)

    @cached_property
    def peak_to_peak(self) -> Floats:
        """The greatest value less the least."""
        return self.max - self.min

    @cached_property
    def crest_factor(self) -> Floats:
        """The greatest magnitude over the root of the mean square."""
        return np.maximum(np.abs(self.min), np.abs(self.max)) / self.rms

    @cached_property
    def skewness(self) -> Floats:
        """The sample skewness, corrected for bias. A constant window has none."""
        n, (squares, cubes, _) = self.count, self._powers
        skewness = n * np.sqrt(n - 1) / (n - 2) * (cubes / (squares * np.sqrt(squares))) + 0.0
        return np.where((n > 2) & (self.min < self.max), skewness, np.nan)

    @cached_property
    def kurtosis(self) -> Floats:
        """The sample excess kurtosis, corrected for bias. A constant window has none."""
        n, (squares, _, fourths) = self.count, self._powers
        excess = (n + 1) * n * (fourths / (squares * squares)) - 3 * (n - 1)
        kurtosis = excess * (n - 1) / ((n - 2) * (n - 3))
        return np.where((n > 3) & (self.min < self.max), kurtosis, np.nan)

    @cached_property
    def median(self) -> Floats:
        """The median."""
        return _midway(*self._ranked(0.5))

    def percentile(self, percent: float) -> Floats:
        """The value at a rank, on a straight line between the two values nearest to it."""
        low, high = self._ranked(percent / 100)
        rank = percent / 100 * (self.count - 1)
        between: Floats = low + (high - low) * (rank - np.floor(rank)) + 0.0
        return between

    def band(self, low_hz: float, high_hz: float) -> Floats:
        """The share of the variance at frequencies above `low_hz`, up to `high_hz`."""
        bins = band_bins(low_hz, high_hz, self._length, self._step_s)
        power = self._power[..., bins.start : bins.stop].cumsum(axis=-1)[..., -1]
        return np.where(self.count > 0, power / (self.count * self._length), np.nan)

    def standardised(self) -> "Windows":
        """The same windows, each brought to zero mean and unit variance."""
        spread = np.sqrt(self._squares / self.count)
        spread[spread == 0] = 1.0
        scaled = (self._gather(self._starts) - self.mean[..., None]) / spread[..., None]
        starts = np.arange(len(self._starts)) * self._length
        series = scaled.reshape(len(scaled), -1)
        return Windows(series, starts, self._length, self._length, self._step_s)

    def samples(self, rows: Ints, positions: Ints) -> Floats:
        """One value of each window, for each pair of a channel and a position."""
        places: Ints = (rows * self._series.shape[1] + positions)[:, None] + self._starts
        return self._series.take(places)

    @cached_property
    def _panes(self) -> Panes:
        return Panes(self._given, self._pane_ticks)

    @cached_property
    def _valid(self) -> Bools:
        return np.isfinite(self._given)

    @cached_property
    def _series(self) -> Floats:
        return np.where(self._valid, self._given, np.nan)

    @cached_property
    def _sums(self) -> Terms:
        return self._fold(self._panes.sums, _add)

    @cached_property
    def _squares(self) -> Floats:
        """The sum of squared distances from the mean."""
        return np.where(self.min == self.max, 0.0, self._fold(self._panes.moments(), _pool)[2])

    @cached_property
    def _powers(self) -> Terms:
        """The sums of the second, third and fourth powers of the distances from the mean."""
        return self._fold(self._panes.moments(higher=True), _pool_higher)[2:]

    @cached_property
    def _latest(self) -> Ints:
        return latest_index(self._valid)

    @cached_property
    def _power(self) -> Floats:
        def power(windows: Floats, which: slice) -> Floats:
            centred = np.where(np.isnan(windows), 0.0, windows - self.mean[:, which, None])
            spectrum = np.fft.rfft(centred)
            both_sides = spectrum.real * spectrum.real + spectrum.imag * spectrum.imag
            both_sides[..., 1 : (self._length + 1) // 2] *= 2
            return both_sides

        return self._each(power)

    def _extreme(self, choose: np.ufunc) -> Floats:
        extremes = self._fold((self._panes.extreme(choose),), lambda a, b, _: (choose(*a, *b),))
        return extremes[0] + 0.0

    def _fold(self, terms: Terms, merge: Merge) -> Terms:
        starts = self._starts // self._pane_ticks
        # Folding the windows in between too costs less than picking the wanted ones at each step.
        span = int(starts[-1]) + 1
        is_dense = span <= 2 * len(starts)

        def at(terms: Terms, offset: int) -> Terms:
            if is_dense:
                return tuple(term[:, offset : offset + span] for term in terms)
            return tuple(term.take(starts + offset, axis=1) for term in terms)

        length, odd_ones = self._length // self._pane_ticks, []
        while length > 1:
            if length % 2:
                odd_ones.append((at(terms, length - 1), length - 1))
            half = length // 2
            size = terms[0].shape[1] - (length - half)
            first = tuple(term[:, :size] for term in terms)
            second = tuple(term[:, half : half + size] for term in terms)
            terms, length = merge(first, second, half * self._pane_ticks), half
        folded = at(terms, 0)
        for odd_one, offset in odd_ones:
            folded = merge(folded, odd_one, offset * self._pane_ticks)
        if is_dense and span > len(starts):
            return tuple(term.take(starts, axis=1) for term in folded)
        return folded

    def _counters(self, marked: Bools) -> Ints:
        running = np.zeros((len(marked), marked.shape[1] + 1), np.int64)
        marked.cumsum(axis=1, out=running[:, 1:])
        return running[:, self._starts + self._length] - running[:, self._starts]

    def _gather(self, starts: Ints) -> Floats:
        return np.ascontiguousarray(sliding_window_view(self._series, self._length, 1)[:, starts])

    def _each(self, function: Callable[[Floats, slice], Floats]) -> Floats:
        """Apply a function to (channels, windows, ticks), a few windows at a time."""
        size = max(GATHER_VALUES // (len(self._series) * self._length), 1)
        slices = [slice(first, first + size) for first in range(0, len(self._starts), size)]
        return np.concatenate([function(self._gather(self._starts[s]), s) for s in slices], axis=1)

    def _ranked(self, share: float) -> Floats:
        """The values just below and just above the rank `share` * (count - 1), stacked."""
        if self._length * len(self._starts) > _SORT_LIMIT * self._series.shape[1]:
            pairs = np.array([self._sliding((row + 0.0).tolist(), share) for row in self._series])
        else:
            pairs = self._each(lambda windows, _: np.stack(_around(windows, share), axis=-1))
        return np.moveaxis(pairs, -1, 0)

    def _sliding(self, series: list[float], share: float) -> list[tuple[float, float]]:
        ordered: list[float] = []
        pairs, begin, end = [], 0, 0
        for start in self._starts.tolist():
            for value in series[end : start + self._length]:
                if value == value:
                    insort(ordered, value)
            for value in series[begin:start]:
                if value == value:
                    del ordered[bisect_left(ordered, value)]
            begin, end = start, start + self._length
            rank = share * (len(ordered) - 1)
            pairs.append((ordered[floor(rank)], ordered[ceil(rank)]) if ordered else (nan, nan))
        return pairs


STATISTICS = (
    *("mean", "std", "var", "min", "max", "median", "sum", "count"),
    *("rms", "slope", "last", "zero_crossings", "band"),
    *("peak_to_peak", "crest_factor", "skewness", "kurtosis", "percentile"),
)
"""The attributes of `Windows` that a feature can name."""


def band_bins(low_hz: float, high_hz: float, length: int, step_s: float) -> range:
    """Return the bins of a window's spectrum above `low_hz`, up to and including `high_hz`."""
    low, high = (int(hz * length * step_s + 1e-9) for hz in (low_hz, high_hz))
    return range(low + 1, min(high, length // 2) + 1)


def _around(windows: Floats, share: float) -> tuple[Floats, Floats]:
    """Return the values just below and just above a rank, along the last axis."""
    ordered = np.sort(windows, axis=-1)
    rank = share * (np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True) - 1)
    low, high = (
        np.take_along_axis(ordered, rounded(rank).astype(np.int64), axis=-1)[..., 0]
        for rounded in (np.floor, np.ceil)
    )
    return low, high


def _midway(low: Floats, high: Floats) -> Floats:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(low == high, low, (low + high) / 2) + 0.0


def _add(a: Terms, b: Terms, _: int) -> Terms:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _add_timed(a: Terms, b: Terms, later: int) -> Terms:
    """Add sums of 1, t, t*t, x and t*x, with t counted from the start of the first."""
    n, t, tt, x, tx = b
    return _add(a, (n, t + later * n, tt + later * (2 * t + later * n), x, tx + later * x), 0)


def _pool(a: Terms, b: Terms, _: int) -> Terms:
    """Join counts, means and sums of squares as Chan, Golub and LeVeque do, which is stable."""
    count = a[0] + b[0]
    share = b[0] / np.maximum(count, 1.0)
    distance = b[1] - a[1]
    mean = distance * share
    mean += a[1]
    squares = np.square(distance, out=distance)
    squares *= share * a[0]
    squares += a[2]
    squares += b[2]
    return count, mean, squares


def _pool_higher(a: Terms, b: Terms, _: int) -> Terms:
    """As `_pool`, with sums of cubes and fourth powers too. Each side moves to the joint mean."""
    count, mean, squares = _pool(a[:3], b[:3], 0)
    return count, mean, squares, *_add(_moved(a, mean), _moved(b, mean), 0)


def _moved(terms: Terms, centre: Floats) -> Terms:
    """Return the sums of cubes and fourth powers of the distances from another centre."""
    n, mean, squares, cubes, fourths = terms
    d = mean - centre
    return (
        cubes + d * (3 * squares + n * d * d),
        fourths + d * (4 * cubes + d * (6 * squares + n * d * d)),
    )
