"""Quantiles of any number of latencies, in fixed memory."""

import math

import numpy as np

from thinwire.operators.blocks import Floats

_LEAST_S = 1e-5
_BINS_AN_E = 500
"""A quantile is rounded up, by at most a fifth of one per cent."""
_BINS = 24 * _BINS_AN_E


class Latencies:
    """A histogram whose bins widen in proportion."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._longest_s = 0.0

    def add(self, seconds: Floats) -> None:
        if len(seconds):
            bins = np.log(np.maximum(seconds / _LEAST_S, 1)) * _BINS_AN_E
            np.add.at(self._counts, np.minimum(bins.astype(np.intp), _BINS - 1), 1)
            self._longest_s = max(self._longest_s, float(seconds.max()))

    def add_one(self, seconds: float, times: int) -> None:
        place = int(math.log(max(seconds / _LEAST_S, 1)) * _BINS_AN_E)
        self._counts[min(place, _BINS - 1)] += times
        self._longest_s = max(self._longest_s, seconds)

    def quantile(self, share: float) -> float | None:
        """Return the time that `share` of them are within, or None if there are none."""
        totals = self._counts.cumsum()
        if not totals[-1]:
            return None
        place = int(totals.searchsorted(share * totals[-1]))
        return min(_LEAST_S * math.exp((place + 1) / _BINS_AN_E), self._longest_s)

    def summary(self) -> dict[str, float | None]:
        return {"p50": self.quantile(0.5), "p99": self.quantile(0.99), "max": self.quantile(1)}
