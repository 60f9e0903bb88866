"""Which features a network takes, how they are scaled, and how they are varied in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from thinwire.factoring.neural.settings import Settings
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Bools, Ints
from thinwire.operators.models.networks import Scaling, Singles

MAX_CATEGORIES = 64
"""Rarer ones share the input of a category that was never seen."""

_CHUNK_VALUES = 1 << 22
_NOISE_VALUES = 1 << 20
_LARGEST = 1e100


@dataclass(frozen=True)
class Inputs:
    """The features of one device, or of the calendar, as a network takes them."""

    features: tuple[str, ...]
    scaling: Scaling
    sensors: Ints
    """For each channel of the network, a number for the sensor's channel that it comes from."""

    def rows(self, table: FeatureTable) -> tuple[Singles, np.ndarray]:
        """Return (rows, length, channels) inputs, and whether each row is silent."""
        channels, length = self.scaling.sources.shape
        inputs = np.empty((len(table), length, channels), np.float32)
        silent = np.empty(len(table), bool)
        step = max(_CHUNK_VALUES // self.scaling.sources.size, 1)
        for start in range(0, len(table), step):
            some = slice(start, start + step)
            values = np.stack([table.values[name][some] for name in self.features])
            inputs[some], silent[some] = self.scaling.apply(values).T, np.isnan(values).all(axis=0)
        return inputs, silent


def learn_inputs(table: FeatureTable, windows: bool) -> dict[str | None, Inputs]:
    """Return the inputs of each device that has any, in stacking order, then of the calendar.

    With `windows`, the samples of a raw window form one channel, and a device's other features
    are repeated along it.
    """
    series: dict[str | None, list[list[str]]] = {}
    for names in _series(table) if windows else ([name] for name in table.values):
        if np.isfinite(table.values[names[-1]]).any():
            series.setdefault(table.owners[names[0]], []).append(names)
    owners = [owner for owner in (*table.pipeline.stacking_order(), None) if owner in series]
    return {owner: _learn(table, series[owner]) for owner in owners}


def _series(table: FeatureTable) -> list[list[str]]:
    """Return raw windows, oldest first, and the other features that they do not already hold."""
    raw: dict[str | None, list[str]] = {}
    for name, feature in sorted(table.features.items(), key=lambda item: item[1].position):
        if feature.kind == "sample":
            raw.setdefault(feature.channel, []).append(name)
    return [*raw.values()] + [
        [name]
        for name, feature in table.features.items()
        if feature.reach_ticks > len(raw.get(feature.channel, ()))
        or (feature.kind != "sample" and table.features[raw[feature.channel][0]].per_window)
    ]


def _learn(table: FeatureTable, series: Sequence[list[str]]) -> Inputs:
    length = max(map(len, series))
    sources, channels, first = [], [], 0
    for names in series:
        places = np.resize(np.arange(first, first := first + len(names)), length)
        some = [table.values[name] for name in names[:: -max(len(names) // 4, 1)]]
        values = np.concatenate(some)
        values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
        if names[0] in table.categories:
            shares = np.bincount(values.astype(np.int64)) / len(values)
            common = np.argsort(-shares, kind="stable")[:MAX_CATEGORIES]
            own = [(shares[i], 1.0, 0.0, 1.0, i) for i in np.sort(common) if shares[i]]
        else:
            own = [(*_robust_moments(values), -1)]
        sources += [places] * len(own)
        channels += own
    centres, spreads, lows, highs, categories = np.array(channels, np.float64).T.copy()
    scaling = Scaling(
        np.array(sources, np.int32), centres, spreads, lows, highs, categories.astype(np.int64)
    )
    features = tuple(name for names in series for name in names)
    read = [table.features[features[places[0]]].channel or "" for places in sources]
    return Inputs(features, scaling, np.unique(read, return_inverse=True)[1])


def _robust_moments(values: np.ndarray) -> tuple[float, float, float, float]:
    """Return the mean, deviation and limits of a channel, which a few glitches do not move."""
    low, high = np.quantile(values, [0.001, 0.999])
    if low == high:
        low, high = values.min(), values.max()
    low, high = low - (high - low), high + (high - low)
    values = values.clip(low, high)
    # A channel that is nearly always idle would otherwise reach hundreds of deviations.
    spread = max(values.std(), np.ptp(values) / 24)
    return values.mean(), spread if high > low else 1.0, low, high


def augmented(inputs: Singles, settings: Settings, random: np.random.Generator) -> Singles:
    """Vary (rows, members, length, channels) inputs as sensors and their wearers vary."""
    rows, members, length, channels = inputs.shape
    if settings.time_scaling and length > 1:
        inputs = _stretched(inputs, settings.time_scaling, random)
    if settings.drift:
        gains, offsets = settings.drift * _normal((2, rows, members, 1, channels), random)
        inputs = inputs * np.exp(gains / 2) + offsets
    if settings.noise:
        inputs = inputs + settings.noise * _normal(inputs.shape, random)
    return inputs


def living(sensors: Ints, rows: int, share: float, random: np.random.Generator) -> Bools:
    """Return which (rows, members, 1, channels) inputs are left when some sensors die.

    `sensors` has each member's `Inputs.sensors`. A member loses one in a `share` of the rows.
    """
    counts, shape = sensors.max(axis=1) + 1, (rows, len(sensors))
    dies = (random.random(shape) < share) & (counts > 1)
    dead = np.where(dies, random.integers(counts, size=shape), -1)
    return np.asarray(sensors != dead[..., None])[:, :, None]


def _stretched(inputs: Singles, most: float, random: np.random.Generator) -> Singles:
    """Play each row faster or slower, ending where it ended. Its start is mirrored if need be."""
    rows, members, length, _ = inputs.shape
    speeds = 1 + random.uniform(-most, most, (rows, 1, 1))
    times = np.abs(length - 1 - np.arange(length)[::-1] * speeds)
    before = np.minimum(times.astype(np.intp), length - 2)
    after_share = (times - before).astype(np.float32)[..., None]
    at = before + length * np.arange(rows * members).reshape(rows, members, 1)
    flat = inputs.reshape(-1, inputs.shape[-1])
    earlier = flat.take(at, axis=0)
    result: Singles = earlier + (flat.take(at + 1, axis=0) - earlier) * after_share
    return result


def _normal(shape: tuple[int, ...], random: np.random.Generator) -> Singles:
    """Cut noise from a long strip, since drawing it anew would take as long as the training."""
    size = int(np.prod(shape))
    start = random.integers(_NOISE_VALUES)
    return _strip(size.bit_length())[start : start + size].reshape(shape)


@cache
def _strip(bits: int) -> Singles:
    return np.random.default_rng(0).standard_normal(_NOISE_VALUES + (1 << bits), np.float32)
