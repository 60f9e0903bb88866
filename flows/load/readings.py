"""The features that a load test's sites play: from a recording, or from simulated readings."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from thinwire.bundle.bundle import Bundle, Part
from thinwire.flows.replay_steps.source import channels_in
from thinwire.operators.blocks import Floats, Readings, Rows
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.ticks import to_ticks
from thinwire.recordings.recording import RecordingsLike, open_recording

MOST_TICKS = 20_000
MOST_VALUES = 4_000_000
SIMULATED_TICKS = 2000
_BLOCK_STEPS = 4096
_FASTEST_STEPS, _SLOWEST_STEPS = 30, 3000
"""The periods of the waves that make up a simulated channel."""


def recorded_features(bundle: Bundle, recordings: RecordingsLike) -> dict[str, Floats]:
    """Return the features of a recording's first ticks, with its sites laid end to end."""
    pipeline = bundle.pipeline
    with open_recording(recordings, pipeline.recording, pipeline.step_ns) as recording:
        blocks = recording.blocks(channels_in(recording, _parts(bundle)))
        return _features(bundle, blocks)


def simulated_features(bundle: Bundle) -> dict[str, Floats]:
    """Return the features of simulated readings, which wander over each channel's known range."""
    pipeline, parts = bundle.pipeline, _parts(bundle)
    channels = [channel for part in parts for channel in part.channels]
    hop_ticks = pipeline.features.hop_ticks
    reach = max(feature.reach_ticks for part in parts for feature in part.features)
    ticks = max(min(SIMULATED_TICKS, 10 * MOST_VALUES // (len(channels) * hop_ticks)), 16)
    steps = max(ticks, pipeline.frame_ticks) * hop_ticks + reach

    random = np.random.default_rng(0)
    shape = (3, len(channels), 1)
    periods = np.exp(random.uniform(np.log(_FASTEST_STEPS), np.log(_SLOWEST_STEPS), shape))
    phases = random.uniform(0, 1, shape)

    def blocks() -> Iterator[Readings]:
        for first in range(0, steps, _BLOCK_STEPS):
            step = np.arange(first, min(first + _BLOCK_STEPS, steps))
            shares = 0.5 + np.sin(2 * np.pi * (step / periods + phases)).mean(axis=0) / 2
            values = np.stack([_in_range(*it) for it in zip(channels, shares, strict=True)])
            yield Readings("", step * pipeline.step_ns, tuple(it.name for it in channels), values)

    return _features(bundle, blocks())


def _in_range(channel: Channel, shares: Floats) -> Floats:
    if channel.categories is not None:
        return np.floor(shares * len(channel.categories))
    if channel.low is None or channel.high is None:
        return shares
    return channel.low + shares * (channel.high - channel.low)


def _parts(bundle: Bundle) -> list[Part]:
    if not bundle.devices:
        raise UserError(f"{bundle.pipeline.origin}: the model needs no device, so nothing is sent.")
    return [bundle.parts[device] for device in bundle.devices]


def _features(bundle: Bundle, blocks: Iterable[Readings]) -> dict[str, Floats]:
    names = [feature.name for part in _parts(bundle) for feature in part.features]
    wanted = max(min(MOST_TICKS, MOST_VALUES // len(names)), bundle.pipeline.frame_ticks)
    tables = [np.empty((len(names), 0))]
    for _, site_blocks in groupby(blocks, lambda block: block.site):
        tables.append(_site_features(bundle, site_blocks, wanted))
        if (wanted := wanted - tables[-1].shape[1]) <= 0:
            break
    return dict(zip(names, np.concatenate(tables, axis=1), strict=True))


def _site_features(bundle: Bundle, blocks: Iterable[Readings], wanted: int) -> Floats:
    """Return (features, ticks) for up to `wanted` of the ticks that any device has."""
    pipeline, parts = bundle.pipeline, _parts(bundle)
    step_ns, hop_ticks = pipeline.step_ns, pipeline.features.hop_ticks
    offset = pipeline.features.offset_ticks
    extractors = [Extractor(step_ns, hop_ticks, it.channels, it.features, offset) for it in parts]
    found: list[list[Rows]] = [[] for _ in parts]
    for block in blocks:
        columns = dict(zip(block.channels, block.values, strict=True))
        blank = np.full(len(block.times_ns), np.nan)
        for part, extractor, rows in zip(parts, extractors, found, strict=True):
            names = tuple(channel.name for channel in part.channels)
            values = np.stack([columns.get(name, blank) for name in names])
            own = Readings(block.site, block.times_ns, names, values)
            rows += extractor.push(own, to_ticks(int(block.times_ns[-1]), step_ns))
        if min(sum(len(it.ticks) for it in rows) for rows in found) >= wanted:
            break
    for extractor, rows in zip(extractors, found, strict=True):
        rows += extractor.flush()

    every = [np.empty(0, np.int64), *(it.ticks for rows in found for it in rows)]
    ticks = np.unique(np.concatenate(every))[:wanted]
    tables = [np.full((len(part.features), len(ticks)), np.nan) for part in parts]
    for table, rows in zip(tables, found, strict=True):
        for it in rows:
            kept = it.ticks <= ticks[-1:].sum()
            table[:, ticks.searchsorted(it.ticks[kept])] = it.values[:, kept]
    return np.concatenate(tables)
