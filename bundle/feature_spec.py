"""The keys of a pipeline file that say which features there are."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from thinwire.bundle.keys import Keys, format_duration
from thinwire.operators.blocks import Ints
from thinwire.operators.errors import suggest
from thinwire.operators.features import calendar
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.operators.features.spec import Feature
from thinwire.operators.features.statistics import STATISTICS, band_bins

TOP_KEYS = ("hold", "horizon", "channels", "window", "features")
DEVICE_KEYS = ("features",)

CHANNEL = "{channel}"
"""Stands for the channel in the name of a feature."""
MAX_WINDOW_TICKS = 1_000_000
MAX_RAW_TICKS = 4096
MAX_MEDIAN_TICKS = 1001
MAX_INTERPOLATE_TICKS = 10_000

Ticks = TypeVar("Ticks", int, Ints)

_DEFAULT_STATISTICS = ("mean", "std", "min", "max")
_PERCENTILE = re.compile(r"p(100|\d{1,2}(?:\.\d{1,12})?)")
_BAND = re.compile(r"band_(\d{1,9}(?:\.\d{1,12})?)_(\d{1,9}(?:\.\d{1,12})?)")


@dataclass(frozen=True, slots=True)
class Declared:
    """A feature whose name may hold `CHANNEL`, and whose channel may be a glob."""

    feature: Feature
    learnt: bool = False
    """Whether it is normalised by statistics of the training data."""


@dataclass(frozen=True, slots=True)
class FeatureSpec:
    """The features that a pipeline file declares, before they meet a recording's columns."""

    hop_ticks: int = 1
    horizon_ns: int = 0
    hold_ticks: int = 0
    channels: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Fields of `Channel`, by name or glob."""
    windows: dict[str, tuple[Declared, ...]] = field(default_factory=dict)
    """What each device computes for each of its channels. Empty without `[window]`."""
    own: tuple[Declared, ...] = ()
    """The `[features]` table."""
    offset_ticks: int = 0
    """How many steps after each multiple of the hop a prediction is made. Less than the hop."""

    def step_of(self, ticks: Ticks) -> Ticks:
        """Return the steps at which the windows of some predictions end."""
        return ticks * self.hop_ticks + self.offset_ticks

    def target_channel(self, name: str, categories: tuple[str, ...] | None = None) -> Channel:
        """Return how the target is read. Only a table under its exact name applies to it."""
        named = (keys for key, keys in self.channels.items() if key.casefold() == name.casefold())
        return Channel(name, categories, **next(named, {}))


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that a name or glob means. The most literal reading that fits wins."""
    if pattern in names:
        return [pattern]
    for glob in dict.fromkeys([pattern.replace("[", "[[]"), pattern]):
        for spell in (str, str.casefold):
            if found := [name for name in names if fnmatchcase(spell(name), spell(glob))]:
                return found
    return []


def parse_features(top: Keys, step_ns: int) -> FeatureSpec:
    """Validate `TOP_KEYS`, and `DEVICE_KEYS` of each device."""
    window, channels, own = top.table("window"), top.table("channels"), top.table("features")
    window.allow("length", "hop", "offset", "features", "min_count", "normalise")
    hop_ticks = _ticks(window, "hop", step_ns, 1, MAX_WINDOW_TICKS)
    horizon_ns = _ticks(top, "horizon", step_ns, 0, 2**62 // step_ns) * step_ns
    recorded_in = top.table("recording").values.get("time_zone")
    zone = recorded_in if isinstance(recorded_in, str) else "UTC"
    return FeatureSpec(
        hop_ticks=hop_ticks,
        offset_ticks=_ticks(window, "offset", step_ns, 0, hop_ticks - 1),
        horizon_ns=horizon_ns,
        hold_ticks=_hold_ticks(top, step_ns),
        channels={name: _channel(channels.table(name), step_ns) for name in channels.values},
        windows=_windows(top, step_ns),
        own=tuple(_own(own, name, step_ns, horizon_ns, zone) for name in own.values),
    )


def _ticks(keys: Keys, key: str, step_ns: int, least: int, most: int) -> int:
    """Read a duration or a number of ticks. Without the key, it is `least`."""
    value = keys.values.get(key, least)
    ticks, rest = (value, 0) if type(value) is int else divmod(keys.duration_ns(key), step_ns)
    if rest:
        nearest = format_duration(max(ticks + (2 * rest >= step_ns), 1) * step_ns)
        raise keys.error(
            key,
            f'expected a whole number of "{format_duration(step_ns)}" steps, got "{value}". '
            f'The nearest is "{nearest}".',
        )
    if not least <= ticks <= most:
        raise keys.error(key, f"expected from {least} to {most:,} steps, got {ticks:,}.")
    return ticks


def _hold_ticks(keys: Keys, step_ns: int) -> int:
    value = keys.values.get("hold", 0)
    if value == "until_change":
        return UNTIL_CHANGE
    if type(value) is int:
        return _ticks(keys, "hold", step_ns, 0, 2**32)
    if not str(value).strip()[:1].isdigit():
        raise keys.error("hold", f'expected a duration or "until_change", got {value!r}.')
    return keys.duration_ns("hold") // step_ns


def _channel(keys: Keys, step_ns: int) -> dict[str, Any]:
    keys.allow("hold", "combine", "median", "interpolate")
    fields = {
        "hold": _hold_ticks(keys, step_ns),
        "combine": keys.choice("combine", ("latest", "mean", "max"), "latest"),
        "median": (median := _ticks(keys, "median", step_ns, 1, MAX_MEDIAN_TICKS)),
        "interpolate": _ticks(keys, "interpolate", step_ns, 0, MAX_INTERPOLATE_TICKS),
    }
    if median % 2 == 0:
        raise keys.error(
            "median",
            f"expected an odd number of steps, so that the filter is centred; got {median}. "
            f"Write median = {median + 1}.",
        )
    return {key if key == "combine" else f"{key}_ticks": fields[key] for key in keys.values}


def _windows(top: Keys, step_ns: int) -> dict[str, tuple[Declared, ...]]:
    window, devices = top.table("window"), top.table("devices")
    own_lists = {name: devices.table(name) for name in devices.values}
    own_lists = {name: keys for name, keys in own_lists.items() if "features" in keys.values}
    if "window" not in top.values:
        for keys in own_lists.values():
            raise keys.error("features", 'needs a [window] table. Add one, with length = "2s".')
        return {}
    window.require("length", '"2s"')
    length_ticks = _ticks(window, "length", step_ns, 1, MAX_WINDOW_TICKS)
    whole = _windowed(window, Feature("", length_ticks=length_ticks), default_count=1)

    def listed(keys: Keys) -> tuple[Declared, ...]:
        names = keys.texts("features") if "features" in keys.values else _DEFAULT_STATISTICS
        found = []
        for name in dict.fromkeys(names):
            if name == "value":
                found.append(Feature(CHANNEL))
            elif name == "raw":
                if length_ticks > MAX_RAW_TICKS:
                    raise window.error("length", f"a raw window has at most {MAX_RAW_TICKS} steps.")
                sample = replace(whole.feature, kind="sample")
                found += [
                    replace(sample, name=f"{CHANNEL}_raw{place}", position=place)
                    for place in range(length_ticks)
                ]
            else:
                feature = replace(whole.feature, name=f"{CHANNEL}_{name}")
                found.append(_statistic(keys, "features", name, feature, step_ns, "raw", "value"))
        return tuple(Declared(feature, whole.learnt) for feature in found)

    shared = listed(window)
    return {d: listed(own_lists[d]) if d in own_lists else shared for d in devices.values}


def _windowed(keys: Keys, feature: Feature, default_count: int) -> Declared:
    """Apply `min_count` and `normalise`."""
    min_count = keys.get("min_count", int)
    if min_count is not None and not 0 <= min_count <= feature.length_ticks:
        raise keys.error(
            "min_count",
            f"expected at most the window's {feature.length_ticks} steps, got {min_count}.",
        )
    normalise = keys.choice("normalise", ("none", "training", "window"), "none")
    min_count = default_count if min_count is None else min_count
    feature = replace(feature, min_count=min_count, per_window=normalise == "window")
    return Declared(feature, learnt=normalise == "training")


def _statistic(
    keys: Keys, key: str, name: str, feature: Feature, step_ns: int, *others: str
) -> Feature:
    if band := _BAND.fullmatch(name):
        band_hz, step_s = (float(band[1]), float(band[2])), step_ns / 1e9
        if not band_bins(*band_hz, feature.length_ticks, step_s):
            raise keys.error(
                key,
                f'"{name}" holds none of the window\'s frequencies, which are the multiples of '
                f"{1 / (feature.length_ticks * step_s):.4g} Hz up to {0.5 / step_s:.4g} Hz.",
            )
        return replace(feature, kind="band", band_hz=band_hz)
    if percentile := _PERCENTILE.fullmatch(name):
        return replace(feature, kind="percentile", percent=float(percentile[1]))
    plain = [statistic for statistic in STATISTICS if statistic not in ("band", "percentile")]
    if name not in plain:
        raise keys.error(
            key,
            f"expected {', '.join([*plain, *others])}, a percentile such as p95, or a band in Hz "
            f'such as band_0.5_3; got "{name}".{suggest(name, plain)}',
        )
    return replace(feature, kind=name)


def _own(table: Keys, name: str, step_ns: int, horizon_ns: int, zone: str) -> Declared:
    if not isinstance(table.values[name], dict):
        raise table.error(name, 'expected a table such as { channel = "power", lag = "1h" }.')
    keys = table.table(name)
    if "calendar" in keys.values:
        return Declared(_calendar(keys, name, horizon_ns, zone))
    keys.allow("channel", "lag", "diff", "stat", "length", "min_count", "normalise", "calendar")
    keys.require("channel", '"power"')
    lag_ticks = _ticks(keys, "lag", step_ns, 0, MAX_WINDOW_TICKS)
    feature = Feature(name, keys.get("channel", str), lag_ticks=lag_ticks)
    if {"stat", "length", "min_count"} & keys.values.keys():
        keys.require("stat", '"mean"')
        keys.require("length", '"24h"')
        if "diff" in keys.values:
            raise keys.error("diff", "a feature is a difference or a statistic. Remove one.")
        length_ticks = _ticks(keys, "length", step_ns, 1, MAX_WINDOW_TICKS)
        feature = replace(feature, length_ticks=length_ticks)
        feature = _statistic(keys, "stat", keys.get("stat", str) or "", feature, step_ns)
        # As in pandas, rolling(24) needs a full window and rolling("24h") one value.
        return _windowed(keys, feature, length_ticks if type(keys.values["length"]) is int else 1)
    if "diff" in keys.values:
        distance = _ticks(keys, "diff", step_ns, 1, MAX_WINDOW_TICKS)
        feature = replace(feature, kind="diff", length_ticks=distance)
    return Declared(feature, keys.choice("normalise", ("none", "training"), "none") == "training")


def _calendar(keys: Keys, name: str, horizon_ns: int, default_zone: str) -> Feature:
    keys.allow("calendar", "time_zone", "at", "wave")
    kind = keys.choice("calendar", calendar.FIELDS, "")
    wave = keys.choice("wave", calendar.WAVES, "") or None
    if wave and kind not in calendar.PERIODS:
        raise keys.error("wave", f'applies to {", ".join(calendar.PERIODS)}; not to "{kind}".')
    zone = keys.get("time_zone", str) or default_zone
    try:
        if zone != "UTC":
            ZoneInfo(zone)
    except (KeyError, ValueError, OSError) as error:
        hint = suggest(zone, available_timezones())
        raise keys.error(
            "time_zone", f'expected a time zone such as "Europe/Paris", got "{zone}".{hint}'
        ) from error
    ahead_ns = horizon_ns if keys.choice("at", ("tick", "horizon"), "tick") == "horizon" else 0
    return Feature(name, None, kind, zone=zone, ahead_ns=ahead_ns, wave=wave)
