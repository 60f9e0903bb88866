"""What a device reads."""

from dataclasses import dataclass
from typing import Literal

UNTIL_CHANGE = 2**62
"""The `hold_ticks` of a channel that keeps its value until the next reading."""


@dataclass(frozen=True, slots=True)
class Channel:
    """One named series of readings, and how it is put on the grid of ticks."""

    name: str
    categories: tuple[str, ...] | None = None
    """For text: a value is its index here, and an unseen one is `len(categories)`."""
    low: float | None = None
    high: float | None = None
    """The range in the training data."""
    combine: Literal["latest", "mean", "max"] = "latest"
    hold_ticks: int = 0
    median_ticks: int = 1
    interpolate_ticks: int = 0
