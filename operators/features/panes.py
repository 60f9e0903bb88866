"""Sums and extremes of panes: the equal stretches of ticks that overlapping windows share."""

from functools import cached_property

import numpy as np

from thinwire.operators.blocks import Floats

_UPPER_BITS = np.int64(-(1 << 26))


def upper_part(values: Floats) -> Floats:
    """Return the values with half their bits cleared, so that many add up with no rounding."""
    return (values.view(np.int64) & _UPPER_BITS).view(np.float64)


class Panes:
    """A series cut into panes. Each result is (channels, panes), and skips what is not finite.

    The panes are laid side by side, so that each step adds one long row to another. The few
    that have gaps are mended apart, which spares the rest any test for missing values.
    """

    def __init__(self, series: Floats, ticks: int) -> None:
        self._shape = (len(series), series.shape[1] // ticks)
        laid = series.reshape(*self._shape, ticks).transpose(2, 0, 1).copy()
        self._values = laid.reshape(ticks, -1)
        self._gappy = np.flatnonzero(~np.isfinite(self._values).all(axis=0))
        with_gaps = self._values[:, self._gappy]
        self._valid = np.isfinite(with_gaps)
        self._with_gaps = np.where(self._valid, with_gaps, np.nan)
        self._values[:, self._gappy] = np.where(self._valid, with_gaps, 0.0)

    @property
    def whole(self) -> bool:
        """Whether no value is missing."""
        return not len(self._gappy)

    def place_sums(self, power: int) -> Floats:
        """Sum a power of the place of each value. One row serves channels of the same gaps."""
        terms = np.arange(len(self._values), dtype=np.float64) ** power
        if self.whole:
            return np.full((1, self._shape[1]), terms.sum())
        sums = np.full(self._shape, terms.sum())
        sums.flat[self._gappy] = (self._valid * terms[:, None]).sum(axis=0)
        return sums[:1] if (sums == sums[0]).all() else sums

    @cached_property
    def count(self) -> Floats:
        """How many values there are."""
        return self.place_sums(0)

    @cached_property
    def sums(self) -> tuple[Floats, Floats]:
        """The sums of the values' upper and lower bits."""
        parts = upper_part(self._values)
        upper = self._total(parts)
        return upper, self._total(np.subtract(self._values, parts, out=parts))

    def extreme(self, choose: np.ufunc) -> Floats:
        """The least or greatest value, by `np.fmin` or `np.fmax`."""
        extremes: Floats = choose.reduce(self._values, axis=0)
        extremes[self._gappy] = choose.reduce(self._with_gaps, axis=0)
        return extremes.reshape(self._shape)

    def moments(self, higher: bool = False) -> tuple[Floats, ...]:
        """The count, the mean (zero for none) and the sum of squared distances from it.

        With `higher`, the sums of their cubes and fourth powers follow.
        """
        mean = (self.sums[0] + self.sums[1]) / np.maximum(self.count, 1.0)
        distances = self._values - mean.reshape(-1)
        distances[:, self._gappy] = np.where(self._valid, distances[:, self._gappy], 0.0)
        squares = np.square(distances, out=None if higher else distances)
        powers = (squares, squares * distances, squares * squares) if higher else (squares,)
        return self.count, mean, *map(self._total, powers)

    def square_sums(self) -> Floats:
        """The sum of squares."""
        return self._total(np.square(self._values))

    def placed_sums(self) -> Floats:
        """The sum of each value times its place."""
        return self._total(self._values * np.arange(len(self._values))[:, None])

    def _total(self, terms: Floats) -> Floats:
        # numpy adds rows in order, but a lone column pairwise, which would change the last bit.
        total = terms.cumsum(axis=0)[-1] if terms.shape[1] == 1 else terms.sum(axis=0)
        return np.asarray(total).reshape(self._shape)
