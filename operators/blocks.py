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
    lacking: Bools | None = None
    """(channels, ticks): which of the channels that the features use a present device lacked.
    None if it lacked none."""

    def take(self, which: Bools | slice) -> "Rows":
        """Return some of the ticks."""
        lacking = None if self.lacking is None else self.lacking[:, which]
        return Rows(self.ticks[which], self.values[:, which], self.present[which], lacking)


class Evidence(IntEnum):
    """What is known of one device at one tick. It only ever rises."""

    ASSUMED = 0
    """Taken as unchanged since the device last spoke."""
    SILENT = 1
    ABSENT = 2
    """The device said that it had nothing."""
    PRESENT = 3


IN_DOUBT = 1
"""The era of ticks that were stamped ahead of time, and that their device may yet withdraw."""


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
    era: int = 0
    """0, or `IN_DOUBT`, or above that for ticks that are sent anew after a clock was put right."""
    lacking: Bools | None = None
    """(channels, ticks): which of the node's channels a present device lacked. None if it lacked
    none. As with `partials`, a single tick stands for every tick."""
    skipped: Bools | None = None
    """For each tick, whether the node says nothing of it, so that its partials mean nothing.
    Only frames have such ticks: a join takes a run's `pieces`."""

    def between(self, start: int, stop: int) -> "Run":
        """Return the part of the run from `start` up to `stop`."""
        first, _, partials, evidence, _, era, lacking, skipped = self
        span = slice(start - first, stop - first)
        if partials.shape[1] > 1:
            partials = partials[:, span]
        if lacking is not None and lacking.shape[1] > 1:
            lacking = lacking[:, span]
        if skipped is not None:
            skipped = skipped[span]
        return Run(start, stop, partials, evidence, False, era, lacking, skipped)

    def lacked(self, channels: int) -> Bools:
        """Return `lacking` in full, for a node with so many channels."""
        lacking = False if self.lacking is None else self.lacking
        return np.broadcast_to(lacking, (channels, self.stop - self.start))

    def pieces(self) -> list["Run"]:
        """Return the stretches between skipped ticks. Only the last of them `holds`."""
        if self.skipped is None:
            return [self]
        turns = self.start + np.flatnonzero(np.diff(self.skipped, prepend=True, append=True))
        return [
            self.between(start, stop)._replace(holds=self.holds and stop == self.stop, skipped=None)
            for start, stop in turns.reshape(-1, 2).tolist()
        ]
