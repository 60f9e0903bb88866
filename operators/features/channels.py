"""What a device reads."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from thinwire.operators.blocks import Floats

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


def recode(values: Floats, old: Channel, new: Channel) -> Floats:
    """Renumber text from one channel's categories to another's. Numbers stay as they are."""
    if old.categories == new.categories:
        return values
    if old.categories is None or new.categories is None:
        return np.full_like(values, np.nan)
    places, unseen = {text: i for i, text in enumerate(new.categories)}, len(new.categories)
    codes = np.array([*(places.get(text, unseen) for text in old.categories), unseen, np.nan])
    return np.asarray(codes[np.nan_to_num(values, nan=-1).astype(np.intp)])
