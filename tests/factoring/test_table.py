import numpy as np
import pandas as pd
import polars as pl
import pytest

from thinwire.factoring.features import features
from thinwire.factoring.table import feature_table
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.ticks import to_ticks
from thinwire.recordings.recording import open_recording

HOURS = 300


def pipeline(devices=None, **keys):
    devices = devices or {"a": ["a_*"], "b": ["b_*"]}
    return {
        "name": "p",
        "step": "1h",
        "recording": {"time": "time", "site": "home", "target": "y"},
        "devices": {name: {"channels": channels} for name, channels in devices.items()},
    } | keys


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    rows = 2 * HOURS
    return pd.DataFrame(
        {
            "home": np.repeat(["h1", "h2"], HOURS),
            "time": [*pd.date_range("2024-03-25", periods=HOURS, freq="h", tz="UTC")] * 2,
            "a_x": np.where(random.random(rows) < 0.1, np.nan, random.normal(5, 2, rows)),
            "a_wind": random.choice(["N", "SW", "E"], rows),
            "b_x": random.normal(size=rows).astype(np.float32),
            "y": random.normal(size=rows),
        }
    )


def assert_columns(got, expected):
    for name, column in expected.items():
        np.testing.assert_allclose(got[name].to_numpy(), column, rtol=1e-9, err_msg=name)


def test_without_a_window_the_features_are_the_channels(frame):
    got = features(pipeline(), frame)
    expected = pl.from_pandas(frame).rename({"home": "site"})
    assert got.equals(expected.with_columns(pl.col("time").dt.cast_time_unit("ns")))


def test_own_features_are_those_of_pandas_and_never_cross_sites(frame):
    declared = {
        "{channel}_lag": {"channel": "a_*", "lag": "2h"},
        "change": {"channel": "a_x", "diff": 1, "lag": 1},
        "day": {"channel": "a_x", "stat": "mean", "length": "24h", "min_count": 20},
        "before": {"channel": "a_x", "stat": "std", "length": 6, "lag": 1},
        "hour": {"calendar": "hour", "time_zone": "Europe/Berlin"},
    }
    got = features(pipeline(features=declared), frame)
    x = frame.groupby("home")["a_x"]
    expected = {
        "a_x": frame["a_x"],
        "a_x_lag": x.shift(2),
        "change": x.transform(lambda s: s.diff().shift()),
        "day": x.transform(lambda s: s.rolling(24, min_periods=20).mean()),
        "before": x.transform(lambda s: s.shift().rolling(6).std()),
        "hour": frame["time"].dt.tz_convert("Europe/Berlin").dt.hour,
    }
    assert_columns(got, expected)
    lagged = frame.groupby("home")["a_wind"].shift(2).fillna("")
    assert got["a_wind_lag"].fill_null("").to_list() == lagged.tolist()


def test_each_device_chooses_its_statistics_and_text_keeps_its_last_value(frame):
    keys = pipeline(window={"length": "6h", "hop": "3h", "features": ["mean", "median"]})
    keys["devices"]["b"]["features"] = ["max", "value"]
    table = feature_table(keys, frame)
    owners = {"a_x_mean": "a", "a_x_median": "a", "a_wind_last": "a", "b_x_max": "b", "b_x": "b"}
    assert table.owners == owners
    assert table.float32 == {"b_x_max", "b_x"}
    assert table.categories == {"a_wind_last": ("E", "N", "SW")}
    rolling = frame.groupby("home")[["a_x", "b_x"]].rolling(6, min_periods=1)
    expected = {"a_x_median": rolling.median()["a_x"], "b_x_max": rolling.max()["b_x"]}
    assert_columns(table.to_frame(), {name: column[::3] for name, column in expected.items()})
    assert np.flatnonzero(table.starts).tolist() == [0, HOURS // 3]


def test_a_forecast_pairs_each_tick_with_a_later_target_which_may_be_a_channel(frame):
    got = features(pipeline({"a": ["y"]}, horizon="2h"), frame)
    assert got.columns == ["site", "time", "y", "y_ahead"]
    assert_columns(got, {"y": frame["y"], "y_ahead": frame.groupby("home")["y"].shift(-2)})


def test_a_glob_takes_neither_time_nor_site_nor_target(frame):
    assert list(feature_table(pipeline({"a": ["*"]}), frame).values) == ["a_x", "a_wind", "b_x"]


def test_a_channels_own_table_wins_over_a_glob_and_that_over_the_default(frame):
    tables = {"a_x": {"hold": "1h"}, "a_*": {"hold": "2h", "interpolate": 3}}
    table = feature_table(pipeline(hold="5h", channels=tables), frame)
    channels = [*table.channels["a"], *table.channels["b"]]
    assert [(c.hold_ticks, c.interpolate_ticks) for c in channels] == [(1, 3), (2, 0), (5, 0)]
    assert (channels[0].low, channels[0].high) == (frame["a_x"].min(), frame["a_x"].max())


def test_test_data_is_coded_and_normalised_as_the_training_data_was(frame):
    keys = pipeline(features={"a_x": {"channel": "a_x", "normalise": "training"}})
    training, later = frame[frame["a_wind"] != "E"], frame.assign(a_x=frame["a_x"] + 10)
    table = feature_table(keys, training)
    got = feature_table(keys, later, like=table).to_frame()
    mean, std = training["a_x"].mean(), training["a_x"].std(ddof=0)
    assert_columns(table.to_frame(), {"a_x": (training["a_x"] - mean) / std})
    assert_columns(got, {"a_x": (later["a_x"] - mean) / std})
    assert got["a_wind"].to_list() == later["a_wind"].replace("E", "(unseen)").tolist()


def test_a_raw_window_is_its_samples_oldest_first_and_can_be_normalised_by_itself(frame):
    window = {"length": 4, "features": ["raw"], "normalise": "window"}
    got = features(pipeline({"b": ["b_x"]}, window=window), frame)
    samples = frame["b_x"].to_numpy(np.float64)[7:11]
    row = got.select(f"b_x_raw{place}" for place in range(4)).row(10)
    np.testing.assert_allclose(row, (samples - samples.mean()) / samples.std())


def test_a_device_that_has_no_value_at_a_tick_is_not_present(frame):
    frame.loc[5:7, "b_x"] = np.nan
    table = feature_table(pipeline(channels={"a_*": {"hold": "3h"}}), frame.drop([20, 21]))
    assert np.flatnonzero(~table.present["b"]).tolist() == [5, 6, 7, 20, 21]
    assert table.present["a"].all()
    assert np.isnan(table.values["b_x"][20:22]).all()
    assert np.flatnonzero(np.isnan(table.target)).tolist() == [20, 21]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (pipeline({"a": ["a_*"], "b": ["a_x"]}), '"a_x" is already a channel of "a"'),
        (pipeline({"a": ["c_*"]}), r'devices.a.channels: "c_\*" matches no channel'),
        (pipeline({"a": ["a_wnd"]}), 'Did you mean "a_wind"'),
        (pipeline({"a": ["a_x", "Y"]}), '"Y" is the target.*horizon'),
        (pipeline({"a": ["y*"]}), "matches only the target"),
        (pipeline(channels={"c": {"hold": "1h"}}), 'channels."c": matches no channel'),
        (pipeline(channels={"a_wind": {"median": 3}}), "holds text"),
        (pipeline(features={"f": {"channel": "y", "lag": 1}}), 'no device has a channel "y"'),
        (pipeline(features={"f": {"channel": "*_x", "lag": 1}}), 'Write "{channel}_f"'),
        (pipeline(features={"f": {"channel": "a_wind", "diff": 1}}), "holds text"),
        (pipeline(features={"a_x": {"channel": "b_x"}}), 'two features are called "a_x"'),
        (pipeline(features={"site": {"channel": "b_x"}}), 'a feature is called "site"'),
    ],
)
def test_a_name_that_means_nothing_or_too_much_is_refused(frame, keys, message):
    with pytest.raises(UserError, match=message):
        features(keys, frame)


@pytest.mark.parametrize(
    ("file", "step", "pattern"),
    [("room_occupancy.parquet", "30s", "s*"), ("pamap2_subject109.parquet", "10ms", "h*")],
)
def test_a_device_fed_real_readings_in_random_batches_matches_the_table(
    data_dir, file, step, pattern
):
    kinds = ["mean", "std", "median", "rms", "slope", "last", "zero_crossings", "band_0_50"]
    keys = {
        "name": "p",
        "step": step,
        "recording": {"time": "timestamp"},
        "devices": {"a": {"channels": [pattern]}},
        "channels": {pattern: {"median": 3, "interpolate": 12}},
        "window": {"length": 40, "hop": 20, "features": kinds, "normalise": "training"},
    }
    table = feature_table(keys, data_dir / file)
    step_ns, channels = table.pipeline.step_ns, table.channels["a"]
    extractor = Extractor(step_ns, 20, channels, list(table.features.values()))
    random, chunks = np.random.default_rng(0), []
    with open_recording(data_dir / file, table.pipeline.recording, step_ns) as recording:
        for block in recording.blocks(channels):
            count = len(block.times_ns)
            for rows in np.split(np.arange(count), np.unique(random.integers(1, count, 150))):
                batch = Readings("", block.times_ns[rows], block.channels, block.values[:, rows])
                chunks += extractor.push(batch, to_ticks(int(batch.times_ns[-1]), step_ns))
    chunks += extractor.flush()
    live = np.concatenate([rows.values for rows in chunks], axis=1)
    assert live.tobytes() == np.stack(list(table.values.values())).tobytes()
