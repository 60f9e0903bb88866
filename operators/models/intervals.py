"""The encoder of tree models: which interval between the model's thresholds a value is in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.models.interfaces import code_type

MISSING_CODE = 0

_GRID_FROM_TICKS = 2048
_CHUNK_TICKS = 16_384


@dataclass(frozen=True)
class IntervalEncoder:
    """Gives each feature one code, which is all that the model can tell about its value.

    A value is in interval `i` if `edges[i - 1] < value <= edges[i]`. Intervals that the model
    treats alike, such as some categories, share a code. A missing value is `MISSING_CODE`.
    """

    edges: tuple[Floats, ...]
    """For each feature, rising and below infinity."""
    codes: tuple[Ints, ...]
    """For each feature, the code of each of its `len(edges) + 1` intervals."""

    @cached_property
    def alphabets(self) -> Ints:
        """How many codes each feature has."""
        return np.array([max(int(codes.max()) + 1, 2) for codes in self.codes], np.int64)

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (features, ticks) codes."""
        ticks = features.shape[1]
        if ticks == 1:
            blank, all_edges, all_codes = self._one_search
            keys = blank.copy()
            keys.imag = features
            return all_codes.take(all_edges.searchsorted(keys))
        encoded = np.empty(features.shape, self._type)
        if ticks < _GRID_FROM_TICKS:
            for row, (edges, codes) in enumerate(self._searches):
                encoded[row] = codes[edges.searchsorted(features[row])]
            return encoded
        for row, grid in enumerate(self._grids):
            for start in range(0, ticks, _CHUNK_TICKS):
                chunk = slice(start, start + _CHUNK_TICKS)
                encoded[row, chunk] = grid.encode(features[row, chunk])
        return encoded

    def explain(self, features: list[str]) -> list[str]:
        """Say what each code stands for."""
        lines = []
        for name, codes in zip(features, self.codes, strict=True):
            count = len(np.unique(codes))
            kind = "intervals" if count == len(codes) else "groups of values"
            lines.append(f"{name}: one of {count} {kind}" if count > 1 else f"{name}: known or not")
        return lines

    @cached_property
    def _type(self) -> np.dtype[np.unsignedinteger]:
        return code_type(self.alphabets)

    @cached_property
    def _searches(self) -> list[tuple[Floats, Partials]]:
        # NaN sorts after infinity, so one more edge gives it a place of its own.
        return [
            (np.append(edges, np.inf), np.append(codes, MISSING_CODE).astype(self._type))
            for edges, codes in zip(self.edges, self.codes, strict=True)
        ]

    @cached_property
    def _one_search(self) -> tuple[NDArray[Any], NDArray[Any], Partials]:
        """For a single tick, a call for each feature would cost more than its search.

        Complex numbers sort by their real part first, so that holds the feature's index. One whose
        imaginary part is NaN sorts after all others, where the last code is.
        """
        indices = np.arange(len(self.edges)).astype(complex)
        edges = indices.repeat([len(own) + 1 for own in self.edges])
        edges.imag = np.concatenate([[], *(np.append(own, np.inf) for own in self.edges)])
        codes = np.concatenate([*self.codes, [MISSING_CODE]]).astype(self._type)
        return indices[:, None], edges, codes

    @cached_property
    def _grids(self) -> list["_Grid"]:
        return [_Grid(edges, codes) for edges, codes in self._searches]


class _Grid:
    """A search in a few passes over a block, where a binary search would mispredict branches.

    Values fall into equal buckets, so many that few hold more than one edge. Edges get their
    buckets from the same rising function as values do, so rounding cannot misplace a value.
    """

    def __init__(self, edges: Floats, codes: Partials) -> None:
        self._edges, self._codes = edges, codes
        usual = edges[np.abs(edges) < 1e30]
        trim = len(usual) // 100
        low, high = (usual[trim], usual[-1 - trim]) if len(usual) else (0.0, 0.0)
        self._last = min(max(32 * len(edges), 1024), 1 << 17)
        self._scale = (self._last - 8) / (high - low if high - low > 1e-30 else 1.0)
        self._origin = low - 4 / self._scale
        counts = np.bincount(self._buckets(edges[:-1]), minlength=self._last + 1)
        # A crowded bucket points past every interval, which sends its values to the search.
        self._crowded = len(codes)
        self._first = np.where(counts > 1, self._crowded, counts.cumsum() - counts)
        self._padded_edges = np.append(edges, [np.inf, np.inf])

    def encode(self, values: Floats) -> Partials:
        interval = self._first.take(self._buckets(values))
        interval += values > self._padded_edges.take(interval)
        unsure = np.flatnonzero((interval == self._crowded) | np.isnan(values))
        interval[unsure] = self._edges.searchsorted(values[unsure])
        return self._codes.take(interval)

    def _buckets(self, values: Floats) -> Ints:
        with np.errstate(over="ignore", invalid="ignore"):
            place = values - self._origin
            place *= self._scale
            buckets = place.clip(0, self._last, out=place).astype(np.int64)
        # What NaN turns into depends on the processor.
        return buckets.clip(0, self._last, out=buckets)
