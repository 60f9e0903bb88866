"""A small simulated pipeline, its model and its bundles, for tests of the flows."""

from functools import cache

import numpy as np
import polars as pl
import xgboost
from sklearn.linear_model import Ridge

from thinwire.factoring.split import split
from thinwire.recordings.simulator import simulate, simulated_pipeline

STEP_NS = 40_000_000
DEVICES = ("a", "b", "c")
CHAIN = {"a": None, "b": "a", "c": "b"}
STAR = {"a": None, "b": "a", "c": "a"}


@cache
def rows(sites=2, ticks=600, seed=0):
    return simulate(sites=sites, ticks=ticks, seed=seed)


def channels(device=""):
    return [name for name in rows().columns if name[1] == "_" and name.startswith(device)]


@cache
def model(kind):
    features = rows().select(channels()).to_pandas()
    fitted = xgboost.XGBRegressor(n_estimators=12, max_depth=4, n_jobs=1)
    return (Ridge() if kind == "linear" else fitted).fit(features, rows()["load"].to_numpy())


def bundle(name="simulated", *, kind="trees", parents=None, **keys):
    pipeline = simulated_pipeline(target="load", name=name, **{"receipts": "100ms", **keys})
    for device, parent in (parents or {}).items():
        if parent:
            pipeline["devices"][device]["parent"] = parent
    return split(pipeline, model(kind), rows())


def expected(recorded, kind="trees"):
    """The source library's predictions."""
    return model(kind).predict(recorded.select(channels()).to_pandas())


def slow(recorded, every=40):
    """The same sensors, changing only now and then, each device at its own ticks."""
    index = np.arange(recorded.height)
    return recorded.with_columns(
        pl.col(channels(device)).gather(np.maximum((index + shift) // every * every - shift, 0))
        for device, shift in zip(DEVICES, (0, 7, 19), strict=True)
    )


def messages(recorded, device):
    """A device's rows, as it would publish them."""
    time_ns = pl.col("time").dt.epoch("ns")
    return recorded.select(time_ns, "site", *channels(device)).to_dicts()
