"""Windows that line up with a machine's cycle, from training to predictions."""

import numpy as np
import polars as pl
import pytest

from thinwire.factoring.features import features
from thinwire.factoring.train import train
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError


def cycles():
    """Simulated: cycles of ten seconds, which end at 3 s past each ten. The load is their peak."""
    load = np.random.default_rng(0).uniform(1, 9, 200).repeat(10)
    seconds = np.arange(2000) + 1_700_000_004
    shape = np.tile([0, 0, 0.5, 1, 0.5, 0, 0, 0, 0, 0], 200)
    times = pl.Series(seconds * 1000).cast(pl.Datetime("ms", "UTC"))
    return pl.DataFrame({"time": times, "force": load * shape, "load": load})


def pipeline(offset):
    return {
        "name": "press",
        "step": "1s",
        "recording": {"time": "time", "target": "load"},
        "devices": {"a": {"channels": ["force"]}},
        "window": {"length": "10s", "hop": "10s", "offset": offset, "features": ["peak_to_peak"]},
        "features": {"second": {"calendar": "time_of_day"}},
    }


def test_each_prediction_is_of_one_cycle_and_is_stamped_at_its_end():
    rows = cycles()
    ends = rows.gather_every(10, offset=9)
    table = features(pipeline("3s"), rows)
    assert table["time"].to_list() == ends["time"].to_list()
    assert table["force_peak_to_peak"].to_list() == table["load"].to_list() == [*ends["load"]]
    np.testing.assert_allclose(table["second"] * 3600 % 10, 3)

    played = replay(train(pipeline("3s"), rows, model="linear"), rows)
    assert played.predictions["time"].to_list() == ends["time"].to_list()
    np.testing.assert_allclose(played.predictions["prediction"], ends["load"], atol=0.01)


def test_an_offset_of_a_whole_hop_is_refused():
    with pytest.raises(UserError, match=r"window\.offset: expected from 0 to 9 steps, got 10"):
        features(pipeline("10s"), cycles())
