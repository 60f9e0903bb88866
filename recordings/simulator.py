"""Simulated sensors on a machine, for the demo and for tests."""

from string import ascii_lowercase
from typing import Any

import numpy as np
import polars as pl

from thinwire.bundle.keys import format_duration
from thinwire.operators.blocks import Floats

START_NS = 1_704_067_200 * 10**9
STATES = ("idle", "cutting", "drilling", "polishing")
CHANNELS = ("vibration", "current", "temperature", "pressure", "flow", "sound")

_STATE_TICKS = 50


def simulate(
    *,
    sites: int = 2,
    ticks: int = 3000,
    devices: int = 3,
    channels: int = 3,
    step_ns: int = 40_000_000,
    seed: int = 0,
) -> pl.DataFrame:
    """Return `ticks` rows for each site: `time`, `site`, the channels, `state` and `load`.

    Two hidden switches make the four states, and each device feels only one of them, so no
    single device can tell the state. `load` is a noisy sum over all devices.
    """
    # The machine is the same whatever the seed, so a model of one run suits another.
    machine = np.random.default_rng(0).uniform(size=(4, devices * channels, 1))
    level, gain, swing, period = 20 * machine[0], 1.5 + machine[1], machine[2], 30 + 60 * machine[3]
    switch = np.repeat(np.arange(devices) % 2, channels)[:, None]
    names = [
        f"{device}_{CHANNELS[index % len(CHANNELS)]}{index // len(CHANNELS) or ''}"
        for device in _device_names(devices)
        for index in range(channels)
    ]
    tick = np.arange(ticks)
    times = pl.Series("time", (START_NS // step_ns + tick) * step_ns).cast(pl.Datetime("ns", "UTC"))
    frames = []
    for site in range(sites):
        random = np.random.default_rng([seed, site])
        rounds = np.tile(np.arange(len(STATES)), (ticks // (_STATE_TICKS * len(STATES)) + 1, 1))
        state = np.repeat(random.permuted(rounds, axis=1), _STATE_TICKS)[:ticks]
        phase = random.uniform(0, 2 * np.pi, size=(len(names), 1))
        signal = (
            gain * _smooth(((state >> switch) & 1).astype(np.float64), 3)
            + 0.6 * swing * np.sin(2 * np.pi * tick / period + phase)
            + 2.0 * _smooth(random.normal(size=(len(names), ticks)), 24)
            + 0.02 * random.normal(size=(len(names), ticks))
        )
        load = 10 + 5 * signal.mean(axis=0) + 0.1 * random.normal(size=ticks)
        columns = {
            "time": times,
            "site": pl.repeat(f"site{site + 1}", ticks, eager=True),
            **dict(zip(names, np.round(level + signal, 3), strict=True)),
            "state": pl.Series(STATES).gather(state),
            "load": np.round(load, 3),
        }
        frames.append(pl.DataFrame(columns))
    return pl.concat(frames, rechunk=True)


def simulated_pipeline(
    *, devices: int = 3, step_ns: int = 40_000_000, target: str = "state", **keys: Any
) -> dict[str, Any]:
    """Return the pipeline for `simulate`, at 25 ticks a frame. `keys` replace top-level keys."""
    return {
        "name": "simulated",
        "step": format_duration(step_ns),
        "max_delay": format_duration(25 * step_ns),
        "recording": {"time": "time", "site": "site", "target": target},
        "devices": {name: {"channels": [f"{name}_*"]} for name in _device_names(devices)},
        **keys,
    }


def _device_names(count: int) -> list[str]:
    letters = len(ascii_lowercase)
    return [f"{ascii_lowercase[index % letters]}{index // letters or ''}" for index in range(count)]


def _smooth(series: Floats, ticks: int) -> Floats:
    sums = np.cumsum(np.pad(series, ((0, 0), (ticks, 0))), axis=1)
    return (sums[:, ticks:] - sums[:, :-ticks]) / ticks
