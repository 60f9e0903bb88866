"""What a model takes as input: statistics of channels over windows, and parts of the date."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.features import calendar
from thinwire.operators.features.channels import Channel


@dataclass(frozen=True, slots=True)
class Feature:
    """One input of a model. `Feature("x", "x")` is the channel x itself."""

    name: str
    channel: str | None = None
    """None for a calendar feature."""
    kind: str = "value"
    """Either "value", "diff", "sample", or a key of `STATISTICS` or `calendar.FIELDS`."""
    length_ticks: int = 1
    """The window. For "diff", the distance between the two values."""
    lag_ticks: int = 0
    """How long before the prediction's tick the window ends."""
    min_count: int = 1
    """A statistic of fewer values is missing."""
    position: int = 0
    """For "sample", one value of a raw window: its place, oldest first."""
    band_hz: tuple[float, float] | None = None
    per_window: bool = False
    """Whether each window is first brought to zero mean and unit variance."""
    centre: float = 0.0
    spread: float = 1.0
    """The result is `(x - centre) / spread`."""
    zone: str = "UTC"
    ahead_ns: int = 0
    """A calendar feature describes the time this long after the tick."""
    wave: str | None = None
    """Either "sin" or "cos", of a calendar field over its period."""
    percent: float | None = None
    """For "percentile", from 0 to 100."""

    @property
    def reach_ticks(self) -> int:
        """How many ticks it needs, counting back from the prediction's own."""
        return self.lag_ticks + self.length_ticks + (self.kind == "diff")


def needed_channels(features: Iterable[Feature]) -> set[str]:
    """Return the channels that these features are computed from."""
    return {feature.channel for feature in features if feature.channel is not None}


def used_channels(channels: Iterable[Channel], features: Iterable[Feature]) -> tuple[str, ...]:
    """Return the needed channels in the device's order, which is that of `Rows.lacking`."""
    needed = needed_channels(features)
    return tuple(channel.name for channel in channels if channel.name in needed)


def calendar_values(features: Sequence[Feature], times_ns: Ints) -> Floats:
    """Return (features, times) values of calendar features, at the times of ticks."""
    values = np.empty((len(features), len(times_ns)))
    clocks = {
        (zone, ahead_ns): calendar.local_seconds(times_ns + ahead_ns, zone)
        for zone, ahead_ns in {(feature.zone, feature.ahead_ns) for feature in features}
    }
    for row, feature in zip(values, features, strict=True):
        field = calendar.field(feature.kind, clocks[feature.zone, feature.ahead_ns], feature.wave)
        row[:] = (field - feature.centre) / feature.spread
    return values
