"""What reaches a live device's encoder is what `features` wrote for training, to the last bit."""

import tomllib
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import orjson
import polars as pl
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from tests.stepping import Nodes
from thinwire.edge.nodes.device import Device
from thinwire.edge.readings.parser import Parser
from thinwire.factoring.split import split_table
from thinwire.factoring.table import feature_table
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

EXAMPLES = Path(__file__).parents[3] / "examples"
STATISTICS = ["mean", "std", "min", "max", "median", "rms", "slope", "last", "zero_crossings"]
SHAPES = ["skewness", "kurtosis", "crest_factor", "peak_to_peak", "p90"]
YEARS_NS = 10**17


def occupancy(data_dir, random):
    """Real jitter, a gap of a day and one of 15 days, and a fifth of the readings lost."""
    rows = pl.read_parquet(data_dir / "room_occupancy.parquet")
    after_gaps = (rows["timestamp"].diff().dt.total_hours() > 1).arg_true()
    rows = pl.concat(rows[at - 150 : at + 150] for at in after_gaps)
    lost = (rows[n].set(pl.Series(random.random(len(rows)) < 0.2), None) for n in rows.columns[1:])
    return rows.with_columns(lost), {
        "channels": {
            "s1_*": {"hold": "2min"},
            "s2_*": {"median": 3, "interpolate": 2},
            "s6_*": {"hold": "10min"},
        },
        "window": {
            "length": "5min",
            "hop": "1min",
            "offset": 1,
            "features": [*STATISTICS, *SHAPES],
        },
        "features": {"rise": {"channel": "s5_co2", "diff": 3, "lag": 1}},
    }


def pamap2(data_dir, random):
    """Real radio drops and a slow channel, with jitter and a gap of two seconds added."""
    rows = pl.read_parquet(data_dir / "pamap2_subject109.parquet")
    rows = pl.concat([rows[:900], rows[1100:2000]])
    jitter = pl.Series(random.integers(-7000, 7000, len(rows))).cast(pl.Duration("us"))
    rows = rows.with_columns(pl.col("timestamp").dt.cast_time_unit("us") + jitter).sort("timestamp")
    return rows, {
        "channels": {
            "heart_rate": {"hold": "330ms"},
            "hand_*": {"combine": "mean", "median": 5},
            "chest_*": {"interpolate": 3},
        },
        "window": {"length": "1600ms", "hop": "700ms", "features": [*STATISTICS, "band_0.5_3"]},
    }


def heard(bundle, rows, random, path, on_time):
    """Feed JSON lines to all the devices in random batches, restarting them now and then."""
    channels = [channel for part in bundle.parts.values() for channel in part.channels]
    parser, counters = Parser(channels, bundle.pipeline.recording), Counters()
    times_ns = rows["timestamp"].dt.epoch("ns")
    cells = rows.select(pl.col(channel.name for channel in channels).cast(pl.Float64))
    nodes = None
    with closing(Store(path)) as store:
        store.db.execute("PRAGMA synchronous = OFF")
        for time_ns, values in zip(times_ns, cells.iter_rows(named=True), strict=True):
            now = Now(time_ns, time_ns) if on_time else Now(times_ns[-1] + YEARS_NS, 1)
            nodes = nodes or Nodes(bundle, ["home"], list(bundle.parts), store, now, counters)
            for reading in parser.parse(orjson.dumps({"timestamp": time_ns} | values)):
                nodes.hear("home", reading.time_ns, reading.values, now)
            if random.random() < 0.05:
                nodes.step(now)
                if random.random() < 0.1:
                    nodes.save()
                    nodes = None
        nodes = nodes or Nodes(bundle, ["home"], list(bundle.parts), store, now, counters)
        nodes.step(now, ended=True)
        nodes.save()
    assert not counters.aside
    assert not parser.set_aside


@pytest.mark.parametrize("on_time", [True, False], ids=["as they happen", "from the past"])
@pytest.mark.parametrize("recorded", [occupancy, pamap2])
def test_live_features_equal_those_of_the_recording(
    recorded, on_time, data_dir, tmp_path, monkeypatch
):
    random = np.random.default_rng(0)
    rows, keys = recorded(data_dir, random)
    pipeline = tomllib.loads((EXAMPLES / f"{recorded.__name__}.toml").read_text()) | keys
    pipeline["recording"] = {"time": "timestamp"}
    table = feature_table(pipeline, rows)
    model = make_pipeline(SimpleImputer(keep_empty_features=True), Ridge())
    model.fit(table.to_frame()[list(table.values)], random.normal(size=len(table)))
    model[-1].coef_[:] = 1  # Devices compute only the features that the model needs.
    bundle = split_table(table, model)

    live, encode = defaultdict(list), Device._encode

    def watched(device, rows):
        live[device._part.features].append(rows)
        return encode(device, rows)

    monkeypatch.setattr(Device, "_encode", watched)
    heard(bundle, rows, random, tmp_path / "state.db", on_time)

    assert sum(map(len, live)) == len(table.features)
    for wanted, chunks in live.items():
        ticks = np.concatenate([chunk.ticks for chunk in chunks])
        ticks = ticks[present := np.concatenate([chunk.present for chunk in chunks])]
        values = np.concatenate([chunk.values for chunk in chunks], axis=1)[:, present]
        own = table.present[table.owners[wanted[0].name]]
        np.testing.assert_array_equal(ticks, table.ticks[own])
        offline = np.stack([table.values[feature.name][own] for feature in wanted])
        np.testing.assert_array_equal(values.view(np.int64), offline.view(np.int64))
