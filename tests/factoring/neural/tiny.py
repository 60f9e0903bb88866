"""A small task with a known answer, and settings that train on it in a moment."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest

from thinwire.factoring.training_task import prepare_task

TINY = {"widths": (12,), "cloud_widths": (16,), "epochs": 20, "batch": 64, "learning_rate": 0.02}
CHANNELS = ["a_x", "a_y", "b_x", "b_y"]


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """On tiny networks, optimising the code takes far longer than running it."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@cache
def rows(count=2400):
    """Slow waves. `amount` needs both devices, and `delayed` needs the past."""
    random, ticks = np.random.default_rng(0), np.arange(count)
    waves = np.sin(ticks / np.array([[7.0], [11.3], [17.9], [5.1]]))
    frame = pd.DataFrame(
        dict(zip(CHANNELS, waves + random.normal(0, 0.02, waves.shape), strict=True))
    )
    frame["b_y"] = random.normal(size=count)
    amount = frame["a_x"] + frame["b_x"]
    return frame.assign(
        time=pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(ticks * 40, "ms"),
        amount=1000 + amount,
        level=np.array(["low", "middle", "high"])[np.searchsorted([-0.5, 0.5], amount)],
        delayed=frame["b_y"].shift(2).fillna(0),
    )


def pipeline(target="level", **tables):
    devices = {"a": {"channels": ["a_*"]}, "b": {"channels": ["b_*"]}}
    recording = {"time": "time", "target": target}
    return {"name": "tiny", "step": "40ms", "recording": recording, "devices": devices} | tables


@cache
def task(target="level"):
    return prepare_task(pipeline(target), rows())
