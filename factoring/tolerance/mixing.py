"""Rows that a classifier has not been fitted to, made from those that it has.

A classifier is sure of its own training rows, so on them few moves change a label: several times
fewer than on a later day. Rows in which some devices speak from another time leave it about as
unsure as new rows do.
"""

from collections.abc import Mapping

import numpy as np

from thinwire.operators.blocks import Ints, Partials

STRETCH_TICKS = 60
"""Long enough for a head that looks back, and short enough to give many mixtures."""
_ROWS_A_ROW = 4
_MOST_ROWS = 30_000


def coins(own: Mapping[str, Partials], count: int, random: np.random.Generator) -> dict[str, Ints]:
    """Toss so many coins for each device or, if there is only one, for each of its columns."""
    return {
        device: random.integers(2, size=(len(partials) if len(own) == 1 else 1, count))
        for device, partials in own.items()
    }


class Mixture:
    """Stretches from all over a table. In each, about half of the devices are at another one."""

    def __init__(self, own: Mapping[str, Partials], length: int) -> None:
        random = np.random.default_rng(0)
        count = -(-min(_ROWS_A_ROW * length, _MOST_ROWS) // STRETCH_TICKS)
        here, there = np.arange(count) * length // count, random.integers(length, size=count)

        def stretches(firsts: Ints) -> Ints:
            rows = firsts[..., None] + np.arange(STRETCH_TICKS)
            return rows.reshape(*firsts.shape[:-1], -1) % length

        self.rows = stretches(here)
        """Where the devices that stay are."""
        self._sources = {
            device: stretches(np.where(moves, there, here))
            for device, moves in coins(own, count, random).items()
        }

    def of(self, own: Mapping[str, Partials]) -> dict[str, Partials]:
        """Mix each device's partials for the whole table."""
        return {it: np.take_along_axis(own[it], rows, 1) for it, rows in self._sources.items()}
