"""Readings in, features out: the one implementation for a device, live and offline."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thinwire.operators.blocks import Readings, Rows
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.grid import Grid
from thinwire.operators.features.holds import Stretch
from thinwire.operators.features.spec import Feature
from thinwire.operators.features.windows import Windower


@dataclass(frozen=True, slots=True)
class ExtractorStatistics:
    """What became of readings that did not simply take a tick of their own."""

    collisions: int
    """Readings that met an earlier one of their channel in their tick."""
    filled: int
    """Empty cells that were interpolated, or that jitter left and the earlier value took."""
    held: int
    """Empty cells that took a held value."""
    late: int
    """Rows set aside because their tick had already been closed."""


class Extractor:
    """Computes one device's features at one site.

    Results depend neither on how readings are batched nor on `restore`, to the last bit. The
    methods that yield rows work as they are iterated: exhaust one before calling anything else.
    Rows may share memory with the readings.
    """

    def __init__(
        self,
        step_ns: int,
        hop_ticks: int,
        channels: Sequence[Channel],
        features: Sequence[Feature],
        offset_ticks: int = 0,
    ) -> None:
        """Hop number n ends with the step `n * hop_ticks + offset_ticks`."""
        self._hop_ticks, self._offset_ticks = hop_ticks, offset_ticks
        self._grid = Grid(step_ns, channels)
        self._windower = Windower(step_ns, hop_ticks, channels, features, offset_ticks)

    @property
    def settled(self) -> int:
        """The tick, in hops, below which no more rows will come. Far below zero at first."""
        return -((self._offset_ticks - self._grid.done) // self._hop_ticks)

    def push(self, readings: Readings | None, until: int) -> Iterator[Rows]:
        """Take readings of exactly the device's channels, and yield the rows that are final.

        `until`, in steps, promises that no later call brings a reading for an earlier tick.
        Readings at or past it are kept. With no readings, held values go on up to it.
        """
        return self._rows(self._grid.push(readings, until))

    def flush(self) -> Iterator[Rows]:
        """Yield the rest, since the data has ended. Holds do not run on past the last row."""
        return self._rows(self._grid.flush())

    def jump(self) -> Iterator[Rows]:
        """Flush, and go on at any other time with empty windows and the until-change values."""
        yield from self.flush()
        self._grid.restart()
        self._windower.restart()

    def state(self) -> dict[str, Any]:
        """Return a copy of the state, as plain values and arrays."""
        return {"grid": self._grid.state(), "windows": self._windower.state()}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to the `state` of an extractor with the same channels and features."""
        self._grid.restore(state["grid"])
        self._windower.restore(state["windows"])

    def statistics(self) -> ExtractorStatistics:
        """Return the counts so far."""
        return ExtractorStatistics(**self._grid.counts)

    def _rows(self, stretches: Iterable[Stretch]) -> Iterator[Rows]:
        for stretch in stretches:
            yield from self._windower.push(stretch)
