"""`tune --model xgboost --max-loss 0.01` on the reference workload.

With `--picture`, it also draws docs/models/frontier.svg again.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from benchmarks.verdict import Figure, conclude
from thinwire.factoring.pages.frontier import frontier_chart, standing
from thinwire.factoring.tune import tune

PICTURE = Path(__file__).parents[2] / "docs" / "models" / "frontier.svg"
TITLE = "XGBoost on five body-worn devices, tuned for bytes"


def figures() -> Iterator[Figure]:
    """Tune on the training rows, and score and count on the test rows."""
    training, test = workload.reference_rows()
    began, cpu_began = time.perf_counter(), time.process_time()
    bundle = tune(workload.reference_pipeline(), training, max_loss=0.01, test=test)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    bundle.save(workload.cache_file("tuned.tw"))
    report = bundle.cloud.report
    if "--picture" in sys.argv and (chart := frontier_chart(report, TITLE)):
        PICTURE.write_text(chart.picture() + "\n", encoding="utf-8")

    tuned, untuned, *baselines = standing(report).contenders
    for baseline in reversed(baselines):
        yield Figure(f"{baseline.name}, body", baseline.body, "bytes")
    for model, silent, accuracy, body in (
        (untuned, report["tuning"]["untuned"]["silent"], None, None),
        (tuned, report["training"]["silent"], 98.0, 3.0),
    ):
        yield Figure(f"{model.name}, accuracy", 100 * (model.score or 0), "%", at_least=accuracy)
        yield Figure(f"{model.name}, worst with a device silent", 100 * min(silent.values()), "%")
        yield Figure(f"{model.name}, body", model.body, "bytes", at_most=body)
        yield Figure(f"{model.name}, payload", model.payload, "bytes")
        yield Figure(f"{model.name}, wire", model.wire, "bytes")
    yield Figure("models trained", len(report["tuning"]["trials"]))
    yield Figure("CPU time", cpu_seconds, "s")
    yield Figure("time", seconds, "s", at_most=300)


if __name__ == "__main__":
    conclude(figures())
