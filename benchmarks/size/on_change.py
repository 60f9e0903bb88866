"""Wire bytes with send on change, against a frame a tick, on two sets of slow sensors.

Models are fitted to the first 70% of the rows, and the targets are for the rest.
Wire bytes are replay's estimate, which `benchmarks.size.wire` checks against interface counters: at
real time these recordings last for days. Receipts and keepalives are included.

Data: Room Occupancy Estimation (Singh et al. 2018; UCI 864; CC BY 4.0) and Intel Berkeley Lab
(Bodik et al. 2004; subset by Le Borgne, Dricot and Bontempi 2008).
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import xgboost

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire.factoring.features import features
from thinwire.factoring.split import split
from thinwire.flows.replay import replay

CASES = {
    "occupancy": ("room_occupancy", xgboost.XGBClassifier(max_depth=6, n_estimators=50), 3.5),
    "intel": ("intel_lab", xgboost.XGBRegressor(max_depth=6, n_estimators=100, eta=0.1), 10),
}


def figures() -> Iterator[Figure]:
    for name, (data, model, target) in CASES.items():
        rows = pl.read_parquet(data_file(f"{data}.parquet"))
        training, later = rows[: (cut := rows.height * 7 // 10)], rows[cut:]
        pipeline = tomllib.loads((Path(__file__).parents[2] / f"examples/{name}.toml").read_text())
        answer = pipeline["recording"]["target"]
        table = features(pipeline, training).drop_nulls(answer)
        model.fit(table.drop("site", "time", answer).to_pandas(), table[answer].to_numpy())
        on_change = pipeline | {"send": "on_change", "heartbeat": "30min"}
        bundles = [split(it, model, training) for it in (pipeline, on_change)]
        for part, replayed, bound in (("last 30%", later, target), ("all rows", rows, None)):
            every, changes = (replay(bundle, replayed) for bundle in bundles)
            assert changes.predictions.drop("bundle").equals(every.predictions.drop("bundle"))
            wires = [
                it.summary["wire_bytes"] / it.summary["predictions"] for it in (every, changes)
            ]
            yield Figure(f"{name}, {part}: a frame a tick", wires[0], "wire bytes a prediction")
            yield Figure(f"{name}, {part}: on change", wires[1], "wire bytes a prediction")
            yield Figure(f"{name}, {part}: fewer by", wires[0] / wires[1], "x", at_least=bound)


if __name__ == "__main__":
    conclude(figures())
