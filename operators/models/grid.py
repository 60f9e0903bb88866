"""The encoder of models that run whole in the cloud: features without loss, as codes.

A sensor reports whole steps of its own resolution, such as 0.1 degrees. So a value travels as its
place on that *grid*, which takes far fewer bits than a float. A partial has three kinds of column,
in this order:

    place    the nearest point of the grid, counted from 1, or 0 for a missing value
    escape   the value as a float32, if that point is not it. A feature with no grid has only this.
    rest     for a feature that must arrive as float64, what rounding to float32 lost

The last code of an escape or a rest means "none". Their alphabets are such that this code has a
position of its own in a frame's tables, which makes it nearly free.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.models.interfaces import code_type
from thinwire.operators.models.linear import LARGEST

_POSITIVE_FLOATS = 0x7F80_0000
NO_ESCAPE = 2 * _POSITIVE_FLOATS
"""The codes below it are the finite float32 values, in rising order."""
NO_REST = 1 << 29
"""The codes below it count float64 steps, of which a rounding to float32 moves at most 2 ** 28."""

_SIGN = 1 << 31
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True, eq=False)
class GridEncoder:
    """Point `k` of a feature's grid is `round(origin + k * step) / divisor`.

    The rounding is the sensor's own: one that counts sixteenths may report two decimals. A value
    beyond `LARGEST`, such as infinity, counts as missing.
    """

    origins: Floats
    steps: Floats
    divisors: Floats
    points: Ints
    """How many each grid has. Zero for a feature without one."""
    escapes: Bools
    """False for text, which is always on its grid."""
    doubles: Bools
    """Which features arrive as float64. The others arrive as float32."""

    @cached_property
    def alphabets(self) -> Ints:
        """How many codes each column has."""
        wide = [NO_ESCAPE + 1] * int(self.escapes.sum()) + [NO_REST + 1] * int(self.doubles.sum())
        return np.array([*self.points[self.points > 0] + 1, *wide], np.int64)

    @property
    def width(self) -> int:
        """How many columns a partial has."""
        return len(self.alphabets)

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (columns, ticks) codes."""
        known = np.abs(features) < LARGEST
        values = np.where(known, features, 0).astype(np.float64)
        singles = values.astype(np.float32)
        places, on_grid = self.nearest(values)
        sent = known & ~on_grid
        escapes = np.where(sent, _ranks(singles), NO_ESCAPE)[self.escapes]
        rests = values.view(np.int64) - singles.astype(np.float64).view(np.int64)
        rests = (rests * (sent & (np.abs(values) >= _LEAST_NORMAL)))[self.doubles]
        columns = [((places + 1) * known)[self.points > 0], escapes, (rests - 1) % (NO_REST + 1)]
        return np.concatenate(columns).astype(self._type)

    def decode(self, partials: Partials) -> Floats:
        """Turn (columns, ticks) codes back into (features, ticks)."""
        gridded = self.points > 0
        borders = np.cumsum([gridded.sum(), self.escapes.sum()])
        codes, escapes, rests = np.split(partials.astype(np.int64), borders)
        places = np.full((len(gridded), partials.shape[1]), -1)
        places[gridded] = codes - 1
        values = np.where(places < 0, np.nan, self._values(places))
        sent = _floats(np.minimum(escapes, NO_ESCAPE - 1))
        values[self.escapes] = np.where(escapes < NO_ESCAPE, sent, values[self.escapes])
        steps = (rests + 1 + NO_REST // 2) % (NO_REST + 1) - NO_REST // 2
        rounded = values[self.doubles]
        values[self.doubles] = (rounded.view(np.int64) + steps * (abs(rounded) > 0)).view(float)
        return values

    def nearest(self, values: Floats) -> tuple[Ints, Bools]:
        """Return the nearest point to each of some finite values, and whether it is the value."""
        places = (values * self.divisors[:, None] - self.origins[:, None]) / self.steps[:, None]
        nearest = np.rint(places).clip(0, np.maximum(self.points - 1, 0)[:, None]).astype(np.int64)
        return nearest, (self._values(nearest) == self._kept(values)) & (self.points > 0)[:, None]

    def explain(self, features: list[str]) -> list[str]:
        """Say what each column carries."""
        names, gridded = np.array(features, object), self.points > 0
        places = [
            f"{name}: in steps of {step:.6g}" if is_number else f"{name}: its category"
            for name, step, is_number in zip(
                names[gridded],
                (self.steps / self.divisors)[gridded],
                self.escapes[gridded],
                strict=True,
            )
        ]
        floats = names + np.where(gridded, ": as a float, if off those steps", ": as a float")
        return [*places, *floats[self.escapes], *names[self.doubles] + ": that float's last digits"]

    @cached_property
    def _type(self) -> np.dtype[Any]:
        return code_type(self.alphabets)

    def _values(self, places: Ints) -> Floats:
        # Dividing whole numbers gives the very float that the decimal is read as.
        counts = np.rint(self.origins[:, None] + places * self.steps[:, None])
        return self._kept(counts / self.divisors[:, None])

    def _kept(self, values: Floats) -> Floats:
        return np.where(self.doubles[:, None], values, values.astype(np.float32))


@dataclass(frozen=True, eq=False)
class FloatEncoder:
    """Plain float32 distances from `centres`, for a model that only teaches and is never sent."""

    centres: Floats

    @property
    def alphabets(self) -> None:
        """Distances are floats."""

    @property
    def width(self) -> int:
        """How many columns a partial has."""
        return len(self.centres)

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into as many floats."""
        distances = features - self.centres[:, None]
        return np.where(np.abs(distances) < LARGEST, distances, 2 * LARGEST).astype(np.float32)

    def decode(self, partials: Partials) -> Floats:
        """Turn floats back into features."""
        return np.where(partials < LARGEST, partials + self.centres[:, None], np.nan)

    def explain(self, features: list[str]) -> list[str]:
        """Name the feature behind each float."""
        return [f"{name}: as a float" for name in features]


def _ranks(singles: NDArray[np.float32]) -> Ints:
    bits = singles.view(np.uint32).astype(np.int64)
    return _POSITIVE_FLOATS + np.where(bits < _SIGN, bits, _SIGN - 1 - bits)


def _floats(ranks: Ints) -> NDArray[np.float32]:
    above = ranks - _POSITIVE_FLOATS
    return np.where(above < 0, _SIGN - 1 - above, above).astype(np.uint32).view(np.float32)
