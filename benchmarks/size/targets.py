"""The hydraulic rig's four targets on one set of frames, against a deployment for each.

The data is "Condition monitoring of hydraulic systems" (Helwig, Pignanelli and Schütze 2015; ZeMA;
UCI 447; CC BY 4.0). All models come from `train` with its defaults, and the wire is the estimate
that `replay` gives for the whole recording. Name cases as arguments to run only those.
"""

import sys
from collections.abc import Iterator
from typing import Any

import polars as pl

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire import replay, train

TARGETS = ["cooler", "valve", "pump", "accumulator"]
CASES: dict[str, dict[str, Any]] = {
    "second": {},
    "cycle": {"window": {"length": "60s", "hop": "60s", "features": ["mean", "std", "min", "max"]}},
    "batched": {"max_delay": "60s"},
}
"""A prediction each second, as `init` drafts it; one for each cycle; and one each second, sent once
a minute. In that last case the body, which grows with each target, is most of the wire, so its
share is shown for comparison only."""


def measure(case: str, rows: pl.DataFrame) -> Iterator[Figure]:
    channels = [name for name in rows.columns if name not in ("timestamp", *TARGETS)]

    def deployed(target: str | list[str]) -> tuple[pl.DataFrame, float]:
        pipeline = {
            "name": "rig",
            "step": "1s",
            "recording": {"time": "timestamp", "target": target},
            "devices": {"rig": {"channels": channels}},
        }
        bundle = train(pipeline | CASES[case], rows)
        done = replay(bundle, rows)
        wire = done.summary["wire_bytes"] / done.summary["predictions"]
        print(f"{case}, {target}: {wire:.1f} bytes. {bundle.cloud.report['model']}", flush=True)
        return done.predictions, wire

    made, together = deployed(TARGETS)
    apart = changed = 0.0
    for target in TARGETS:
        own, wire = deployed(target)
        apart += wire
        changed += (own["prediction"] != made[f"{target}_prediction"]).sum()
    yield Figure(f"{case}: four deployments", apart, "wire bytes a prediction")
    yield Figure(f"{case}: one set of frames", together, "wire bytes a prediction")
    bound = None if case == "batched" else 40
    yield Figure(f"{case}: share", 100 * together / apart, "%", at_most=bound)
    yield Figure(f"{case}: labels that differ", changed, at_most=0)


def main() -> None:
    rows = pl.read_parquet(data_file("hydraulic.parquet"))
    conclude(figure for case in sys.argv[1:] or CASES for figure in measure(case, rows))


if __name__ == "__main__":
    main()
