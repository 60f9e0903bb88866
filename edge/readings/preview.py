"""What `edge --dry-run` shows: how messages were understood, beside the training data."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from typing import Any

from thinwire.edge.readings.parser import Parser, Reading
from thinwire.operators.features.channels import Channel

_MARGIN = 0.1
"""The share of the training range by which a value may pass it and still be ordinary."""


@dataclass(slots=True)
class _Seen:
    count: int = 0
    missing: int = 0
    odd: int = 0
    """Values outside the training range, or of an unseen category."""
    last: float | None = None
    low: float = math.inf
    high: float = -math.inf


class Preview:
    """Keeps a few figures for each channel. `needed` names those that the model uses."""

    def __init__(self, channels: Sequence[Channel], needed: Collection[str]) -> None:
        self._channels = {channel.name: channel for channel in channels}
        self._needed = needed
        self._seen = {name: _Seen() for name in self._channels}
        self._readings = 0

    def add(self, reading: Reading) -> None:
        """Count a reading."""
        self._readings += 1
        for name, value in reading.values.items():
            seen = self._seen[name]
            if value is None or math.isnan(value):
                seen.missing += 1
                continue
            seen.count += 1
            seen.odd += _is_odd(self._channels[name], value)
            seen.last, seen.low, seen.high = value, min(seen.low, value), max(seen.high, value)

    def line(self, reading: Reading) -> str:
        """Say what a reading was understood as."""
        parts = ["on arrival" if reading.time_ns is None else _format_time(reading.time_ns)]
        if reading.site is not None:
            parts.append(f"site {reading.site}")
        for name, value in reading.values.items():
            shown = "unavailable" if value is None else _shown(self._channels[name], value)
            parts.append(f"{name}={shown:.10g}" if type(shown) is float else f"{name}={shown}")
        return "  ".join(parts)

    def summary(self, parser: Parser) -> dict[str, Any]:
        """Return everything seen so far, as values that JSON can hold."""
        absent = {name.casefold(): name for name, seen in self._seen.items() if not seen.count}
        return {
            "readings": self._readings,
            "channels": [self._row(channel) for channel in self._channels.values()],
            "unplaced": [
                {"name": name, "count": count, "nearest": _nearest(name, absent)}
                for name, count in parser.unplaced.most_common()
            ],
            "set_aside": [
                {"cause": cause, "count": count, "example": parser.examples.get(cause)}
                for cause, count in parser.set_aside.most_common()
            ],
        }

    def _row(self, channel: Channel) -> dict[str, Any]:
        seen, needed = self._seen[channel.name], channel.name in self._needed
        ranged = seen.count and channel.categories is None
        problem = _problem(channel, seen)
        return {
            "channel": channel.name,
            "needed": needed,
            "count": seen.count,
            "missing": seen.missing,
            "last": None if seen.last is None else _shown(channel, seen.last),
            "min": _shown(channel, seen.low) if ranged else None,
            "max": _shown(channel, seen.high) if ranged else None,
            "training_min": channel.low,
            "training_max": channel.high,
            "ok": not (needed and problem),
            "verdict": (problem or "ok") if needed else "not used by the model",
        }


def _is_odd(channel: Channel, value: float) -> bool:
    if channel.categories is not None:
        return value >= len(channel.categories)
    if channel.low is None or channel.high is None:
        return False
    margin = _MARGIN * (channel.high - channel.low)
    return not channel.low - margin <= value <= channel.high + margin


def _problem(channel: Channel, seen: _Seen) -> str | None:
    if not seen.count:
        return "always missing" if seen.missing else "never arrived"
    if not seen.odd:
        return None
    share = f"{seen.odd} of {seen.count}"
    if channel.categories is not None:
        return f"unseen category in {share}"
    return f"outside the training range in {share}" + (
        ": another unit?" if 2 * seen.odd > seen.count else ""
    )


def _shown(channel: Channel, value: float) -> float | str:
    if not math.isfinite(value):
        return "empty" if math.isnan(value) else str(value)
    if channel.categories is None:
        return float(value)
    return channel.categories[int(value)] if value < len(channel.categories) else "(unseen)"


def _nearest(name: str, absent: dict[str, str]) -> str | None:
    """Only a channel that still lacks readings can be the one that was meant."""
    for spelling in (name, name.rpartition(".")[2]):
        if matches := get_close_matches(spelling.casefold(), absent, n=1, cutoff=0.5):
            return absent[matches[0]]
    return None


def _format_time(time_ns: int) -> str:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_ns // 1000)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
