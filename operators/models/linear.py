"""Linear models by partial sums.

A linear model is a sum of terms. A term is a feature's distance from its training mean, times a
weight for each output, or a code that looks up what a category adds. A node sends one sum for
each output, or its terms where those are fewer. Centring keeps sums small, so that float32 holds
them well even for a feature like air pressure.
"""

from dataclasses import dataclass

import numpy as np

from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.models.intervals import IntervalEncoder

LARGEST = 1e30
"""A distance beyond this, such as infinity, counts as missing."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHUNK_VALUES = 1 << 16


@dataclass(frozen=True)
class Adder:
    """Adds up stacked terms and sums, in their order. It is a gateway's merger, and the head."""

    weights: Floats
    """(rows, outputs). A row that is already a sum has weight one for its own output."""
    lookup_rows: tuple[int, ...] = ()
    lookups: tuple[Floats, ...] = ()
    """For each of `lookup_rows`, (outputs, codes): what each code adds."""
    base: Floats | None = None
    """(outputs,). Added last, by the head."""

    @property
    def alphabets(self) -> None:
        """Sums are floats."""

    def scores(self, stacked: Partials) -> Floats:
        """Turn (rows, ticks) into (outputs, ticks)."""
        ticks = stacked.shape[1]
        sums = np.empty((self.weights.shape[1], ticks))
        # A matrix product would be faster, but its last bit depends on the size of the block.
        step = max(_CHUNK_VALUES // self.weights.size, 64)
        for start in range(0, ticks, step):
            block = stacked[:, start : start + step].astype(np.float64, order="C")
            with np.errstate(invalid="ignore"):
                shares = self.weights[:, :, None] * block[:, None, :]
            for row, lookup in zip(self.lookup_rows, self.lookups, strict=True):
                codes = np.nan_to_num(block[row]).clip(0, lookup.shape[1] - 1)
                shares[row] = lookup[:, codes.astype(np.intp)]
            # numpy adds rows in order, except those of a single column.
            alone = shares.shape[2] == 1
            sums[:, start : start + step] = shares.cumsum(0)[-1] if alone else shares.sum(0)
        return sums if self.base is None else sums + self.base[:, None]

    def merge(self, stacked: Partials) -> Partials:
        """Return the sums as they are sent."""
        return self.scores(stacked).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)


@dataclass(frozen=True)
class SumEncoder:
    """A device's terms, first distances and then codes, or their sums if it has an `adder`."""

    measured: Ints
    """The features that give a distance."""
    centres: Floats
    fills: Floats
    """The distance that stands in for a missing value."""
    coded: Ints
    """The features that give a code."""
    coder: IntervalEncoder
    adder: Adder | None

    @property
    def alphabets(self) -> None:
        """Terms and sums are floats."""

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (outputs, ticks) sums, or (terms, ticks)."""
        distances = features[self.measured] - self.centres[:, None]
        terms = np.where(np.abs(distances) < LARGEST, distances, self.fills[:, None])
        if len(self.coded):
            terms = np.concatenate([terms, self.coder.encode(features[self.coded])])
        return self.adder.merge(terms) if self.adder else terms.astype(np.float32)

    def explain(self, features: list[str]) -> list[str]:
        """Say what each float is."""
        if self.adder:
            over = ", ".join(features) if len(features) <= 3 else f"{len(features)} features"
            outputs = self.adder.weights.shape[1]
            which = [f" for output {k}" for k in range(outputs)] if outputs > 1 else [""]
            return [f"weighted sum of {over}{output}" for output in which]
        distances = [f"{features[i]}: distance from its mean" for i in self.measured]
        return distances + self.coder.explain([features[i] for i in self.coded])
