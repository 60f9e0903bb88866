"""How each column of a recording behaves, as far as drafting a pipeline needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import Recording

SAMPLE_CELLS = 1 << 20
MIN_READINGS = 10
"""Fewer than this show no pattern."""


@dataclass(slots=True)
class ColumnProfile:
    """One column: its range over all rows, and an even sample of the rest."""

    is_text: bool
    low: float = np.inf
    high: float = -np.inf
    readings: int = 0
    counts_up: bool = True
    values: Floats = field(default_factory=lambda: np.empty(0))
    """At the same rows for every column."""
    gaps_ns: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """From one reading to the next."""
    repeats: int = 0
    """Readings that equal the one before."""

    def add(self, times_ns: Ints, values: Floats, sampled: slice) -> None:
        """Take in one block."""
        self.values = np.concatenate([self.values, values[sampled]])
        given = ~np.isnan(values)
        times_ns, values = times_ns[given], values[given]
        if not len(values):
            return
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        self.readings += len(values)
        self.repeats += int((values[1:] == values[:-1]).sum())
        gaps = np.diff(times_ns)
        self.gaps_ns = np.concatenate([self.gaps_ns, gaps[gaps > 0][:: sampled.step]])
        self.counts_up = self.counts_up and _counts_up(times_ns, values)

    @property
    def is_counter(self) -> bool:
        """Whether it only numbers the rows, or tells the time again."""
        enough = self.readings >= MIN_READINGS and self.high > self.low
        return enough and self.counts_up and not self.is_text

    @property
    def period_ns(self) -> float:
        """The usual time between readings."""
        return float(np.median(self.gaps_ns))

    @property
    def is_regular(self) -> bool:
        """Whether it reports by the clock rather than on events."""
        return bool(np.mean(np.abs(self.gaps_ns / self.period_ns - 1) < 0.25) > 0.7)

    @property
    def likely_marker(self) -> float | None:
        """A value that repeats, further from all the others than those are from each other."""
        values, counts = np.unique(self.values[np.isfinite(self.values)], return_counts=True)
        for end, rest in ((0, values[1:]), (-1, values[:-1])) if len(values) > 5 else ():
            if values[end] and counts[end] > 1 and np.abs(rest - values[end]).min() > np.ptp(rest):
                return None if self.is_text else float(values[end])
        return None

    def restates(self, target: "ColumnProfile") -> bool:
        """Whether it is the target again, in other units or under other labels."""
        both = np.isfinite(self.values) & np.isfinite(target.values)
        ours, theirs = self.values[both], target.values[both]
        if len(ours) < MIN_READINGS or not (np.ptp(ours) and np.ptp(theirs)):
            return False
        classes = len(np.unique(theirs))
        if classes == len(np.unique(ours)) and 5 * classes <= len(ours):
            return len(np.unique(ours + 1j * theirs)) == classes
        return bool(abs(np.corrcoef(ours, theirs)[0, 1]) > 1 - 1e-7)


def _counts_up(times_ns: Ints, values: Floats) -> bool:
    if len(values) < 3 or not np.isfinite(values).all():
        return len(values) < 3
    steps = np.diff(values)
    if not steps.any():
        return False
    elapsed = (times_ns - times_ns[0]).astype(np.float64)
    line = elapsed * (values[-1] - values[0]) / max(elapsed[-1], 1)
    if values[-1] > values[0] and np.allclose(
        values - values[0], line, atol=steps.max() / 1e3, rtol=0
    ):
        return True
    # A counter rises by one at a fixed number of rows, and may start again.
    changes = np.flatnonzero(steps)
    rises = steps[changes] == 1
    lengths = np.diff(changes)
    even = len(lengths) > 2 and np.mean(lengths == np.median(lengths)) > 0.95
    return bool(even and rises.mean() > 0.75 and (steps[changes][~rises] < -2).all())


def observe(recording: Recording, channels: Sequence[Channel]) -> dict[str, ColumnProfile]:
    """Read the whole recording once, in bounded memory."""
    profiles = {channel.name: ColumnProfile(channel.categories is not None) for channel in channels}
    stride = recording.rows * len(channels) // SAMPLE_CELLS + 1
    row = 0
    for block in recording.blocks(channels, repeats=True):
        for profile, values in zip(profiles.values(), block.values, strict=True):
            profile.add(block.times_ns, values, slice(-row % stride, None, stride))
        row += len(block.times_ns)
    return profiles
