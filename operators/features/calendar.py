"""Parts of the local date and time, numbered as pandas numbers them."""

from collections.abc import Callable
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Ints

DAY_S = 86_400


def _since_epoch(seconds: Ints, unit: str) -> Ints:
    return seconds.astype("M8[s]").astype(f"M8[{unit}]").astype(np.int64)


def _day_of(seconds: Ints, unit: str) -> Ints:
    first = _since_epoch(seconds, unit).astype(f"M8[{unit}]").astype("M8[D]").astype(np.int64)
    return seconds // DAY_S - first + 1


def _day_of_week(seconds: Ints) -> Ints:
    return (seconds // DAY_S + 3) % 7


def _iso_week(seconds: Ints) -> Ints:
    thursday = seconds + (3 - _day_of_week(seconds)) * DAY_S
    return (_day_of(thursday, "Y") - 1) // 7 + 1


FIELDS: dict[str, Callable[[Ints], NDArray[Any]]] = {
    "minute": lambda seconds: seconds // 60 % 60,
    "hour": lambda seconds: seconds // 3600 % 24,
    "time_of_day": lambda seconds: seconds // 3600 % 24 + seconds % 3600 / 3600,
    "day_of_week": _day_of_week,
    "weekend": lambda seconds: _day_of_week(seconds) >= 5,
    "day": lambda seconds: _day_of(seconds, "M"),
    "day_of_year": lambda seconds: _day_of(seconds, "Y"),
    "week": _iso_week,
    "month": lambda seconds: _since_epoch(seconds, "M") % 12 + 1,
    "quarter": lambda seconds: _since_epoch(seconds, "M") % 12 // 3 + 1,
    "year": lambda seconds: _since_epoch(seconds, "Y") + 1970,
}
PERIODS = {
    "minute": 60,
    "hour": 24,
    "time_of_day": 24,
    "day_of_week": 7,
    "day_of_year": 365,
    "month": 12,
}
WAVES = {"sin": np.sin, "cos": np.cos}


def field(name: str, seconds: Ints, wave: str | None = None) -> NDArray[Any]:
    """Return one of `FIELDS` at these local times, or its sine or cosine over its period."""
    values = FIELDS[name](seconds)
    return values if wave is None else WAVES[wave](2 * np.pi * values / PERIODS[name])


def local_seconds(times_ns: Ints, zone: str) -> Ints:
    """Return what a clock in `zone` shows, in seconds since it showed the start of 1970."""
    seconds = times_ns // 10**9
    if zone == "UTC":
        return seconds
    # A zone is asked twice for each day, and for each time only on days when its clocks change.
    days, day_index = np.unique(seconds // DAY_S, return_inverse=True)
    at_start = _offsets(days * DAY_S, zone)
    changing = (at_start != _offsets((days + 1) * DAY_S, zone))[day_index]
    offsets = at_start[day_index]
    moments, moment_index = np.unique(seconds[changing], return_inverse=True)
    offsets[changing] = _offsets(moments, zone)[moment_index]
    return seconds + offsets


def _offsets(seconds: Ints, zone: str) -> Ints:
    rules = ZoneInfo(zone)
    offsets = [datetime.fromtimestamp(second, rules).utcoffset() for second in seconds.tolist()]
    return np.array(offsets, "m8[s]").astype(np.int64)
