"""The whole path on simulated sensors: train a model, split it, and replay it."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from thinwire.factoring.split import split
from thinwire.factoring.training.example_model import fit_example
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.recordings.draft import draft_pipeline
from thinwire.recordings.simulator import simulate
from thinwire.recordings.writer import TableWriter

FILES = ("thinwire.toml", "train.csv", "test.csv", "model.json", "model.bundle")


def demo(seed: int = 0, folder: str | PathLike[str] | None = None) -> dict[str, Any]:
    """Return a replay's summary, with its `agreement` with the model that was split.

    With a `folder`, `FILES` are left there to try the other commands on.
    """
    paths = [Path(folder, name) for name in FILES] if folder else []
    if taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists. Give the demo an empty folder.")
    rows = simulate(sites=4, ticks=5000, devices=5, channels=6, seed=seed).drop("load")
    rows = rows.with_columns(pl.col("state").rank("dense").cast(pl.Int64) - 1)
    later = pl.col("time") > pl.col("time").quantile(0.7)
    training, test = rows.filter(~later), rows.filter(later).sort("site", "time")
    channels = rows.drop("time", "site", "state").columns

    pipeline = draft_pipeline(training, target="state", name="demo").text
    model = fit_example(training.select(channels), training["state"], seed)
    bundle = split(tomllib.loads(pipeline), model, training)
    done = replay(bundle, test)
    own = model.predict(test.select(channels).to_numpy())

    if paths:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        paths[0].write_text(pipeline, encoding="utf-8")
        for path, table in zip(paths[1:3], (training, test), strict=True):
            with TableWriter(path) as writer:
                writer.write(table)
        model.save_model(paths[3])
        bundle.save(paths[4])
    return done.summary | {"agreement": (done.predictions["prediction"].to_numpy() == own).mean()}
