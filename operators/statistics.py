"""Statistics of windows, each a function of its window's values alone, to the last bit.

A running sum would depend on where the stream began, and numpy's own sums on the shape of the
batch. So windows are folded instead: the second half is laid on the first, value by value, until
one value is left. The order of the arithmetic then depends only on the window's length.
Overlapping windows share their folds, so n windows of length L cost O(L + n log L).
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.ticks import latest_index

Terms: TypeAlias = tuple[NDArray[Any], ...]
Merge: TypeAlias = Callable[[Terms, Terms, int], Terms]
"""Joins two sets of terms, of which the second lies some ticks after the first."""

GATHER_VALUES = 2**18
_SORT_LIMIT = 256
_HIGH_BITS = np.int64(-(1 << 26))


def median_of(windows: Floats) -> Floats:
    """Return the median along the last axis, of the values that are not missing."""
    ordered = np.sort(windows, axis=-1)
    count = np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True)
    low = np.take_along_axis(ordered, (count - 1) // 2, axis=-1)[..., 0]
    high = np.take_along_axis(ordered, count // 2, axis=-1)[..., 0]
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(low == high, low, (low + high) / 2) + 0.0


class Windows:
    """Windows of one length over some channels. Each statistic is (channels, windows)."""

    def __init__(self, series: Floats, starts: Ints, length: int, step_s: float) -> None:
        self.length = length
        self._step_s = step_s
        series = series[:, starts[0] : starts[-1] + length]
        self._starts = starts - starts[0]
        self._valid: Bools = np.isfinite(series)
        self._whole = bool(self._valid.all())
        # As in pandas, an infinite value counts as missing.
        self._series = series if self._whole else np.where(self._valid, series, np.nan)
        # Where windows hardly overlap, it is less work to lay them side by side first.
        self._apart = len(starts) * length <= 3 * series.shape[1]

    @cached_property
    def count(self) -> Floats:
        """How many values are not missing."""
        if self._whole:
            return np.full((len(self._series), len(self._starts)), float(self.length))
        return self._tally(self._valid).astype(np.float64)

    @cached_property
    def sum(self) -> Floats:
        """The sum. Upper and lower bits are added apart, so that it is rounded only once."""
        high = (self._zeroed.view(np.int64) & _HIGH_BITS).view(np.float64)
        upper, lower = self._fold((high, self._zeroed - high), _add)
        return upper + lower + 0.0

    @cached_property
    def mean(self) -> Floats:
        """The mean, which for a constant window is that constant."""
        return np.where(self.min == self.max, self.min, self.sum / self.count)

    @cached_property
    def min(self) -> Floats:
        """The least value."""
        return self._fold((self._laid,), lambda a, b, _: (np.fmin(a[0], b[0]),))[0] + 0.0

    @cached_property
    def max(self) -> Floats:
        """The greatest value."""
        return self._fold((self._laid,), lambda a, b, _: (np.fmax(a[0], b[0]),))[0] + 0.0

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
        return np.sqrt(self._fold((self._zeroed * self._zeroed,), _add)[0] / self.count)

    @cached_property
    def slope(self) -> Floats:
        """The slope of the least-squares line, per second."""
        zero = np.zeros_like(self._weights)
        terms = (self._weights, zero, zero, self._zeroed, np.zeros_like(self._zeroed))
        n, t, tt, x, tx = self._fold(terms, _add_timed)
        slope = (n * tx - t * x) / (n * tt - t * t) / self._step_s
        return np.where(n > 1, np.where(self.min == self.max, 0.0, slope), np.nan)

    @cached_property
    def last(self) -> Floats:
        """The latest value."""
        latest = self._latest[:, self._starts + self.length - 1]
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
        return np.where(self.count > 0, self._tally(crosses) - entering, np.nan)

    @cached_property
    def median(self) -> Floats:
        """The median."""
        if self.length * len(self._starts) > _SORT_LIMIT * self._series.shape[1]:
            return np.array([self._sliding_median(row.tolist()) for row in self._series]) + 0.0
        return self._each(lambda windows, _: median_of(windows))

    def band(self, low_hz: float, high_hz: float) -> Floats:
        """The share of the variance at frequencies above `low_hz`, up to `high_hz`."""
        bins = band_bins(low_hz, high_hz, self.length, self._step_s)
        power = self._power[..., bins.start : bins.stop].cumsum(axis=-1)[..., -1]
        return np.where(self.count > 0, power / (self.count * self.length), np.nan)

    def standardised(self) -> "Windows":
        """The same windows, each brought to zero mean and unit variance."""
        spread = np.sqrt(self._squares / self.count)
        spread[spread == 0] = 1.0
        scaled = (self._gather(self._starts) - self.mean[..., None]) / spread[..., None]
        starts = np.arange(len(self._starts)) * self.length
        return Windows(scaled.reshape(len(scaled), -1), starts, self.length, self._step_s)

    def samples(self, rows: Ints, positions: Ints) -> Floats:
        """One value of each window, for each pair of a channel and a position."""
        return self._series.take((rows * self._series.shape[1] + positions)[:, None] + self._starts)

    @cached_property
    def _laid(self) -> Floats:
        """The values to fold, with time on axis 1."""
        if not self._apart:
            return self._series
        return self._series.take(np.arange(self.length)[:, None] + self._starts, axis=1)

    @cached_property
    def _zeroed(self) -> Floats:
        return self._laid if self._whole else np.where(np.isnan(self._laid), 0.0, self._laid)

    @cached_property
    def _weights(self) -> Floats:
        if self._whole:
            return np.ones((1, self._laid.shape[1], 1)[: self._laid.ndim])
        return np.isfinite(self._laid).astype(np.float64)

    @cached_property
    def _squares(self) -> Floats:
        """The sum of squared distances from the mean."""
        terms = (self._weights, self._zeroed, np.zeros_like(self._weights))
        return self._fold(terms, _pool)[2]

    @cached_property
    def _latest(self) -> Ints:
        return latest_index(self._valid)

    @cached_property
    def _power(self) -> Floats:
        def power(windows: Floats, which: slice) -> Floats:
            centred = np.where(np.isnan(windows), 0.0, windows - self.mean[:, which, None])
            spectrum = np.fft.rfft(centred)
            both_sides = spectrum.real * spectrum.real + spectrum.imag * spectrum.imag
            both_sides[..., 1 : (self.length + 1) // 2] *= 2
            return both_sides

        return self._each(power)

    def _fold(self, terms: Terms, merge: Merge) -> Terms:
        def at(terms: Terms, offset: int) -> Terms:
            where = offset if self._apart else self._starts + offset
            return tuple(term.take(where, axis=1) for term in terms)

        length, odd_ones = self.length, []
        while length > 1:
            if length % 2:
                odd_ones.append((at(terms, length - 1), length - 1))
            half = length // 2
            size = terms[0].shape[1] - (length - half)
            first = tuple(term[:, :size] for term in terms)
            terms = merge(first, tuple(term[:, half : half + size] for term in terms), half)
            length = half
        folded = at(terms, 0)
        for odd_one, offset in odd_ones:
            folded = merge(folded, odd_one, offset)
        return folded

    def _tally(self, marked: Bools) -> Ints:
        running = np.zeros((len(marked), marked.shape[1] + 1), np.int64)
        marked.cumsum(axis=1, out=running[:, 1:])
        return running[:, self._starts + self.length] - running[:, self._starts]

    def _gather(self, starts: Ints) -> Floats:
        return np.ascontiguousarray(sliding_window_view(self._series, self.length, 1)[:, starts])

    def _each(self, function: Callable[[Floats, slice], Floats]) -> Floats:
        """Apply a function to (channels, windows, ticks), a few windows at a time."""
        size = max(GATHER_VALUES // (len(self._series) * self.length), 1)
        slices = [slice(first, first + size) for first in range(0, len(self._starts), size)]
        return np.concatenate([function(self._gather(self._starts[s]), s) for s in slices], axis=1)

    def _sliding_median(self, series: list[float]) -> list[float]:
        ordered: list[float] = []
        medians, begin, end = [], 0, 0
        for start in self._starts.tolist():
            for value in series[end : start + self.length]:
                if value == value:
                    insort(ordered, value)
            for value in series[begin:start]:
                if value == value:
                    del ordered[bisect_left(ordered, value)]
            begin, end = start, start + self.length
            middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1] or [np.nan]
            medians.append(middle[0] if middle[0] == middle[-1] else (middle[0] + middle[1]) / 2)
        return medians


STATISTICS = (
    *("mean", "std", "var", "min", "max", "median", "sum", "count"),
    *("rms", "slope", "last", "zero_crossings", "band"),
)
"""The attributes of `Windows` that a feature can name."""


def band_bins(low_hz: float, high_hz: float, length: int, step_s: float) -> range:
    """Return the bins of a window's spectrum above `low_hz`, up to and including `high_hz`."""
    low, high = (int(hz * length * step_s + 1e-9) for hz in (low_hz, high_hz))
    return range(low + 1, min(high, length // 2) + 1)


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
    shift = distance * share
    return count, a[1] + shift, a[2] + b[2] + distance * shift * a[0]
