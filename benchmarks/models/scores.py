"""Whether the score that `train` reports holds on runs that it was not given.

The data is the Skoltech Anomaly Benchmark (Katser and Kozitsin 2020; GPL-3.0). Every fourth of its
20 runs is left out in turn, both with the run as the site and with no site.
"""

from collections.abc import Iterator
from statistics import fmean

import polars as pl

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.scores import predictions

TURNS = 4


def figures() -> Iterator[Figure]:
    """Train on three quarters of the runs, and score on the others."""
    rows = pl.read_parquet(data_file("skab_valves.parquet"))
    runs = rows["run"].unique(maintain_order=True).to_list()
    channels = rows.drop("datetime", "anomaly", "run").columns
    for name, site in (("runs as sites", {"site": "run"}), ("no site", {})):
        pipeline = {
            "name": "pump",
            "step": "1s",
            "recording": {"time": "datetime", "target": "anomaly", **site},
            "devices": {"pump": {"channels": channels}},
        }
        reported, found = [], []
        for turn in range(TURNS):
            left_out = pl.col("run").is_in(runs[turn::TURNS])
            bundle = train(pipeline, rows.filter(~left_out))
            table = feature_table(pipeline, rows.filter(left_out))
            reported.append(100 * bundle.cloud.report["training"]["test"])
            found.append(100 * (predictions(bundle, table) == table.target).mean())
        above = [said - true for said, true in zip(reported, found, strict=True)]
        yield Figure(f"{name}: reported", fmean(reported), "%")
        yield Figure(f"{name}: on the runs left out", fmean(found), "%")
        yield Figure(f"{name}: too high by", fmean(above), "points", at_most=5)
        yield Figure(f"{name}: in the worst turn", max(above), "points")


if __name__ == "__main__":
    conclude(figures())
