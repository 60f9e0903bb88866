"""A simulated machine whose three devices all follow one load."""

from functools import cache

import numpy as np
import polars as pl

from thinwire import train

FAULT = slice(300, 500)
SETTLED = slice(315, 500)


def pipeline(**keys):
    devices = {name: {"channels": [f"{name}_*"]} for name in "abc"}
    return {"name": "machine", "step": "1s", "max_delay": "20s", "devices": devices, **keys}


def rows(count=600, seed=1):
    random, ticks = np.random.default_rng(seed), np.arange(count)
    load = np.sin(ticks / 23) + 0.5 * np.sin(ticks / 9 + seed)
    gains = {"a_current": 1, "a_noise": 0, "b_flow": 2, "c_pressure": -1, "c_speed": 0.5}
    columns = {name: 10 + it * load + random.normal(0, 0.1, count) for name, it in gains.items()}
    return pl.DataFrame({"time": pl.from_epoch(pl.Series(ticks + 1_704_067_200)), **columns})


def changed(frame, channel, change, when=FAULT):
    values = frame[channel].to_numpy().copy()
    values[when] = change(values[when])
    return frame.with_columns(pl.Series(channel, values))


def healthy():
    return rows(3000, seed=0)


@cache
def detector(**keys):
    return train(pipeline(**keys), healthy(), model="anomaly")
