"""A tolerance must hold on a recording that the model has not seen. The sensors are simulated."""

from functools import cache

import numpy as np
import polars as pl
import pytest
import xgboost
from scipy.signal import lfilter

from thinwire.factoring.split import split
from thinwire.factoring.table import feature_table
from thinwire.factoring.tolerance import savings
from thinwire.flows.replay import replay

CHANNELS = ["a_x", "a_y", "b_x", "b_y", "c_x", "c_y"]
THREE = {it: {"channels": [f"{it}_*"]} for it in "abc"}
LONE = {"a": {"channels": CHANNELS}}


def drifting(ticks, seed):
    """Channels that wander slowly, and a label that they only partly explain."""
    steps = np.random.default_rng(seed).normal(size=(7, ticks))
    *values, unseen = lfilter([0.2], [1, -0.98], steps)
    return pl.DataFrame(dict(zip(CHANNELS, values, strict=True))).with_columns(
        time=pl.from_epoch(1_800_000_000 + 30 * pl.int_range(ticks)),
        label=np.digitize(sum(values) / 4 + unseen, [0.3, 1.5]),
    )


@cache
def model():
    rows = drifting(1500, 0)
    fitted = xgboost.XGBClassifier(n_estimators=20, learning_rate=0.8, n_jobs=1)
    return fitted.fit(rows.select(CHANNELS).to_pandas(), rows["label"].to_numpy())


def pipeline(devices, **keys):
    recording = {"time": "time", "target": "label"}
    return {"name": "drift", "step": "30s", "recording": recording, "devices": devices, **keys}


@pytest.mark.parametrize("devices", [THREE, LONE])
def test_a_classifier_that_is_sure_of_its_own_rows_keeps_the_tolerance_on_new_ones(devices):
    bundle = split(pipeline(devices, send="on_change", tolerance=0.04), model(), drifting(1500, 0))
    found = replay(bundle, drifting(3000, 1)).summary
    assert 0.01 < found["live_error"] <= 1.5 * 0.04
    assert len(found["live_recall"]) == 3
    assert min(found["live_recall"].values()) >= 1 - 1.5 * 0.1


def test_advice_for_busy_devices_comes_from_a_few_rows_and_holds_on_all():
    rows = drifting(12_000, 2).with_columns(pl.col(CHANNELS).gather(np.arange(12_000) // 3 * 3))
    bundle = split(pipeline(THREE, max_delay="30s"), model(), rows)
    assert len(savings._sample(bundle, feature_table(bundle.pipeline, rows))) < 6000
    on_change = [it for it in bundle.cloud.report["savings"] if "send" in it["keys"]]
    for saving in on_change:
        after = split(pipeline(THREE, max_delay="30s", **saving["keys"]), model(), rows)
        assert after.cloud.report["bytes"]["wire"] == pytest.approx(saving["wire"], rel=0.2)
    assert on_change
