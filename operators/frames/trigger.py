"""When a device that sends on change has moved far enough to speak before its heartbeat.

Each value of a partial has a position on a scale of influence. The device adds up, over its
columns, how far the positions are from those that it last sent. It speaks when the square of that
distance, plus a quarter of the squares at each tick since it last spoke, passes that of `LIMIT`.
So a small move that lasts is sent before long, and one that passes is not. For codes this takes
only a table and integers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.models.interfaces import floats_of

LIMIT = 255
USUAL, MISSING, FAR = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Trigger:
    """One device's scales, in units that make its share of the tolerance `LIMIT`."""

    lows: Floats
    highs: Floats
    """For each feature. A value beyond these is far outside the training data."""
    positions: tuple[NDArray[np.unsignedinteger[Any]], ...] = ()
    """For each column of codes, the position of each code."""
    slopes: Floats | None = None
    """For each column of floats, what turns a value into its position. Floats follow any codes."""
    knots: tuple[Ints, ...] | None = None
    """Where some column is too wide for a table: for each, the codes that have `positions`.
    Those of the codes between them are interpolated."""

    def place(self, partials: Partials) -> NDArray[Any]:
        """Turn (width, ticks) partials into (ticks, width) positions."""
        if self.slopes is not None and not self.positions:
            return np.multiply(floats_of(partials).T, self.slopes, order="C")
        table, firsts = self._table
        entries = np.add(partials[: len(firsts)].T, firsts, order="C")
        placed = table.take(entries) if self.knots is None else np.interp(entries, self._all, table)
        if self.slopes is None:
            return placed
        return np.hstack([placed, floats_of(partials[len(firsts) :]).T * self.slopes])

    def marks(self, features: Floats) -> NDArray[np.uint8]:
        """Say of each value whether it is `USUAL`, `MISSING` or `FAR`.

        This takes features, because a tree's outermost code hides how far out a value is.
        """
        far = (features < self.lows[:, None]) | (features > self.highs[:, None])
        marks: NDArray[np.uint8] = far * np.uint8(FAR) + np.isnan(features)
        return marks

    @cached_property
    def _table(self) -> tuple[Ints, Ints]:
        sizes = np.array([len(own) for own in self.positions])
        if self.knots is not None:
            sizes = np.array([own[-1] + 1 for own in self.knots])
        return np.concatenate(self.positions).astype(np.int64), sizes.cumsum() - sizes

    @cached_property
    def _all(self) -> Ints:
        """The knots of all columns on one scale."""
        pairs = zip(self.knots or (), self._table[1], strict=True)
        return np.concatenate([own + first for own, first in pairs])


def has_moved(positions: NDArray[Any], sent: NDArray[Any]) -> Bools:
    """Say for each tick since positions were last `sent` whether it is time to speak."""
    distances = np.abs(positions - sent).sum(axis=1)
    squares = distances * distances
    moved: Bools = 3 * squares + squares.cumsum() > 4 * LIMIT**2
    return moved


def alarms(marks: NDArray[np.uint8], partials: Partials) -> Bools:
    """Say for each tick after the first whether it must be sent, however little it has moved.

    It must if a feature goes missing, goes far out or comes back. While one is far out, the
    scales are not to be trusted, so any change is sent.
    """
    turns = (marks[:, 1:] != marks[:, :-1]).any(axis=0)
    changes = (partials[:, 1:] != partials[:, :-1]).any(axis=0)
    return np.asarray(turns | (changes & (marks[:, 1:] == FAR).any(axis=0)))
