"""`tune --model xgboost --max-loss 0.01` on the reference workload.

With `--picture`, it also draws docs/models/frontier.svg again.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from benchmarks.verdict import Figure, conclude
from thinwire.factoring.pages.frontier import frontier_chart
from thinwire.factoring.train import train
from thinwire.factoring.tune import tune

PICTURE = Path(__file__).parents[2] / "docs" / "models" / "frontier.svg"
TITLE = "XGBoost on five body-worn devices, tuned for bytes"


def figures() -> Iterator[Figure]:
    """Tune on the training rows, and score and count on the test rows."""
    given = workload.reference_pipeline(), workload.reference_rows()[0]
    began, cpu_began = time.perf_counter(), time.process_time()
    bundle = tune(*given, max_loss=0.01, seed=workload.seed())
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    bundle.save(workload.cache_file("tuned.tw"))
    report = bundle.cloud.report
    if "--picture" in sys.argv and (chart := frontier_chart(report, TITLE)):
        PICTURE.write_text(chart.picture() + "\n", encoding="utf-8")

    tuned, untuned = map(workload.on_test_rows, (bundle, train(*given, seed=workload.seed())))
    for name, got, accuracy, body in (
        ("untuned", untuned, None, None),
        ("tuned", tuned, 98.0, 2.0),
    ):
        yield Figure(f"{name}, accuracy", got["accuracy"], "%", at_least=accuracy)
        yield Figure(f"{name}, reported", got["reported"], "%")
        yield Figure(f"{name}, worst with a device silent", got["silent"], "%")
        yield Figure(f"{name}, body", got["body"], "bytes", at_most=body)
        yield from (Figure(f"{name}, {size}", got[size], "bytes") for size in ("payload", "wire"))
    yield Figure("loss", untuned["accuracy"] - tuned["accuracy"], "points", at_most=1)
    yield Figure("models trained", len(report["tuning"]["trials"]))
    yield Figure("CPU time", cpu_seconds, "s")
    yield Figure("time", seconds, "s", at_most=300)


if __name__ == "__main__":
    conclude(figures())
