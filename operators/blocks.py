"""The blocks that pass between steps.

Every two-dimensional array has time on its last axis, so that one channel, feature or code
lies contiguous in memory.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Partials: TypeAlias = NDArray[Any]
"""(width, ticks): codes in the smallest unsigned type that holds them, or float32 sums."""


@dataclass(frozen=True, slots=True)
class Readings:
    """Rows of readings from one site."""

    site: str
    times_ns: Ints
    channels: tuple[str, ...]
    values: Floats
    """(channels, rows). NaN is no reading. Text is its index in `Channel.categories`."""
    gone: Bools | None = None
    """(channels, rows). True where a sensor said that it has no value, which ends a hold."""


@dataclass(frozen=True, slots=True)
class Rows:
    """One device's features at rising ticks, counted in the pipeline's hops."""

    ticks: Ints
    values: Floats
    """(features, ticks). NaN is missing."""
    present: Bools
    """False where the device had a row, but no value in any channel."""


class Evidence(IntEnum):
    """What is known of one device at one tick. It only ever rises."""

    ASSUMED = 0
    """Taken as unchanged since the device last spoke."""
    SILENT = 1
    ABSENT = 2
    """The device said that it had nothing."""
    PRESENT = 3


class Run(NamedTuple):
    """One node's partials for the ticks from `start` up to `stop`."""

    start: int
    stop: int
    partials: Partials
    """A single tick's partials stand for every tick of the run."""
    evidence: bytes
    """One `Evidence` for each device that the node speaks for, the same at every tick."""
    holds: bool = False
    """The last partial may be assumed until the node's next heartbeat."""

    def between(self, start: int, stop: int) -> "Run":
        """Return the part of the run from `start` up to `stop`."""
        partials = self.partials
        if partials.shape[1] > 1:
            partials = partials[:, start - self.start : stop - self.start]
        return Run(start, stop, partials, self.evidence)
