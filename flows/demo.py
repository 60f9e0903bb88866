"""The whole path on simulated sensors: train a model, split it, and replay it."""

from typing import Any

import polars as pl

from thinwire.factoring.example_model import fit_example
from thinwire.factoring.split import split
from thinwire.flows.replay import replay
from thinwire.recordings.simulator import simulate, simulated_pipeline


def demo(seed: int = 0) -> dict[str, Any]:
    """Return a replay's summary, with its `agreement` with the model that was split."""
    rows = simulate(sites=4, ticks=5000, devices=5, channels=6, seed=seed)
    later = pl.col("time") > pl.col("time").quantile(0.7)
    training, test = rows.filter(~later), rows.filter(later).sort("site", "time")
    channels = [name for name in rows.columns if name not in ("time", "site", "state", "load")]
    model = fit_example(training.select(channels), training["state"], seed)
    classes = sorted(training["state"].unique())
    bundle = split(simulated_pipeline(devices=5), model, training, classes=classes)
    done = replay(bundle, test)
    own = pl.Series(classes).gather(model.predict(test.select(channels).to_numpy()))
    return done.summary | {"agreement": (done.predictions["prediction"] == own).mean()}
