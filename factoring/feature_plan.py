"""Matching a pipeline's names and globs to the columns of a recording."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from thinwire.bundle.feature_spec import CHANNEL, Declared, matching
from thinwire.bundle.pipeline import Pipeline
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import Feature
from thinwire.recordings.recording import Recording

MAX_FEATURES = 200_000
COPYING_KINDS = ("value", "sample", "last")
"""The features that are one of a channel's own values, and so can be text."""


@dataclass(frozen=True, slots=True)
class FeaturePlan:
    """The channels and features that a pipeline means, for one recording."""

    channels: dict[str, tuple[Channel, ...]]
    features: dict[str, Feature]
    owners: dict[str, str | None]
    learnt: frozenset[str]
    """The features to be normalised by statistics of the training data."""


def lay_out(pipeline: Pipeline, recording: Recording) -> FeaturePlan:
    """Resolve every name and glob, refusing those that mean nothing or too much."""
    device_of = _devices(pipeline, recording)
    channels = _channels(pipeline, recording, list(device_of))
    declared: dict[str, Declared] = {}
    for found in _windowed(pipeline, channels, device_of):
        _add(pipeline, declared, found)
    for found in _own(pipeline, channels):
        # A channel's own name may be declared anew, to lag or normalise it.
        name = found.feature.name
        if name == found.feature.channel and declared.get(name) == Declared(Feature(name, name)):
            del declared[name]
        _add(pipeline, declared, found)

    by_device: dict[str, list[Channel]] = {device: [] for device in pipeline.devices}
    for name, device in device_of.items():
        by_device[device].append(channels[name])
    features = {name: found.feature for name, found in declared.items()}
    return FeaturePlan(
        channels={device: tuple(own) for device, own in by_device.items()},
        features=features,
        owners={
            name: None if feature.channel is None else device_of[feature.channel]
            for name, feature in features.items()
        },
        learnt=frozenset(name for name, found in declared.items() if found.learnt),
    )


def _devices(pipeline: Pipeline, recording: Recording) -> dict[str, str]:
    """Return the device of each channel."""
    targets = () if pipeline.features.horizon_ns else pipeline.recording.targets
    barred = list(filter(None, map(recording.find, targets)))
    open_to_globs = dict.fromkeys(column for column in recording.columns if column not in barred)
    taken: dict[str, tuple[str, str]] = {}
    for device in pipeline.devices.values():
        where = f"{pipeline.origin}: devices.{device.name}.channels"
        for pattern in device.channels:
            column = recording.find(pattern)
            if column in barred:
                raise UserError(
                    f'{where}: "{pattern}" is the target, so a model would be told its answer. '
                    'Remove it, or forecast it by adding a horizon, as in horizon = "1h".'
                )
            names = (
                {column: pattern} if column else {c: c for c in matching(pattern, open_to_globs)}
            )
            if not names:
                only_target = matching(pattern, barred)
                hint = f' It matches only the target, "{only_target[0]}".' if only_target else ""
                raise UserError(
                    f'{where}: "{pattern}" matches no channel in the recording.'
                    f"{hint or _hint(pattern, list(open_to_globs))}"
                )
            for column, name in names.items():
                _, owner = taken.setdefault(column, (name, device.name))
                if owner != device.name:
                    raise UserError(
                        f'{where}: "{name}" is already a channel of "{owner}". '
                        "Give each channel to one device."
                    )
    return dict(taken.values())


def _channels(pipeline: Pipeline, recording: Recording, names: list[str]) -> dict[str, Channel]:
    spec = pipeline.features
    fields: dict[str, dict[str, Any]] = {name: {"hold_ticks": spec.hold_ticks} for name in names}
    by_name: dict[str, dict[str, Any]] = {}
    targets = {target.casefold() for target in pipeline.recording.targets}
    for pattern, settings in spec.channels.items():
        found = matching(pattern, fields)
        if not found and pattern.casefold() not in targets:
            raise UserError(
                f'{pipeline.origin}: channels."{pattern}": matches no channel of any device.'
                f"{_hint(pattern, names)}"
            )
        for name in found:
            if name.casefold() == pattern.casefold():
                by_name[name] = settings
                continue
            # A glob that covers both numbers and text gives the text only its hold.
            is_text = recording.categories(name) is not None
            fields[name] |= {k: v for k, v in settings.items() if k == "hold_ticks" or not is_text}

    channels = {}
    for name in names:
        channel = Channel(name, recording.categories(name), **fields[name] | by_name.get(name, {}))
        if channel.categories is not None and computes(channel, "max"):
            raise UserError(
                f'{pipeline.origin}: channels."{name}": the channel holds text, which cannot be '
                "combined, filtered or interpolated. Only hold applies to it."
            )
        channels[name] = channel
    return channels


def computes(channel: Channel, *also: str) -> bool:
    """Whether the channel's values can be other than its readings, or it combines as in `also`."""
    return (
        channel.combine in ("mean", *also)
        or channel.median_ticks > 1
        or channel.interpolate_ticks > 0
    )


def _windowed(
    pipeline: Pipeline, channels: dict[str, Channel], device_of: dict[str, str]
) -> Iterator[Declared]:
    for name, channel in channels.items():
        listed = pipeline.features.windows.get(device_of[name], (Declared(Feature(CHANNEL)),))
        fitting = [declared for declared in listed if _fits(declared.feature, channel)]
        if listed and not fitting:
            last = replace(listed[0].feature, name=f"{CHANNEL}_last", kind="last", band_hz=None)
            fitting = [Declared(last)]
        yield from (_for_channel(declared, channel) for declared in fitting)


def _own(pipeline: Pipeline, channels: dict[str, Channel]) -> Iterator[Declared]:
    for declared in pipeline.features.own:
        feature = declared.feature
        if feature.channel is None:
            yield declared
            continue
        where = f"{pipeline.origin}: features.{feature.name}"
        found = [channels[name] for name in matching(feature.channel, channels)]
        if not found:
            hint = suggest(feature.channel, channels) or " Add it to a device's channels."
            raise UserError(f'{where}: no device has a channel "{feature.channel}".{hint}')
        fitting = [channel for channel in found if _fits(feature, channel)]
        if not fitting:
            raise UserError(
                f'{where}: "{found[0].name}" holds text, so it has no {feature.kind}. '
                'Use a lag, or stat = "last".'
            )
        if len(fitting) > 1 and CHANNEL not in feature.name:
            raise UserError(
                f'{where}: "{feature.channel}" matches {len(fitting)} channels, which need a name '
                f'each. Write "{CHANNEL}_{feature.name}".'
            )
        yield from (_for_channel(declared, channel) for channel in fitting)


def _fits(feature: Feature, channel: Channel) -> bool:
    return channel.categories is None or feature.kind in (*COPYING_KINDS, "count")


def _for_channel(declared: Declared, channel: Channel) -> Declared:
    is_number = channel.categories is None
    feature = replace(
        declared.feature,
        name=declared.feature.name.replace(CHANNEL, channel.name),
        channel=channel.name,
        per_window=declared.feature.per_window and is_number,
    )
    return Declared(feature, declared.learnt and is_number)


def _add(pipeline: Pipeline, declared: dict[str, Declared], found: Declared) -> None:
    if declared.setdefault(found.feature.name, found) != found:
        raise UserError(
            f'{pipeline.origin}: two features are called "{found.feature.name}". Rename one.'
        )
    if len(declared) > MAX_FEATURES:
        raise UserError(f"{pipeline.origin}: expected at most {MAX_FEATURES:,} features.")


def _hint(pattern: str, names: list[str]) -> str:
    listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    return suggest(pattern, names) or f" There are: {listed or 'none'}."
