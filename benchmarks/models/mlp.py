"""`train --model mlp` on the reference workload: accuracy, bytes, a silent device and time.

Scores are on the test rows, and bytes are those of their 25-tick frames. The time is that of the
first training, with JAX's import and compilation.
"""

import time
from typing import Any

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import on_test_rows, reference_pipeline, reference_rows, seed
from thinwire.factoring.train import train

GATEWAYS = {"right_arm": "torso", "left_arm": "torso", "left_leg": "right_leg"}
PAPER_FORM = {"k": 1, "bits": 32, "device_dropout": 0}


def trial(parents: dict[str, str], **settings: Any) -> dict[str, float]:
    """Train, and return what was measured. Accuracies are in per cent."""
    pipeline, training = reference_pipeline(), reference_rows()[0]
    for device, parent in parents.items():
        pipeline["devices"][device]["parent"] = parent
    began, cpu_began = time.perf_counter(), time.process_time()
    bundle = train(pipeline, training, model="mlp", seed=seed(), **settings)
    times = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_began}
    return times | on_test_rows(bundle)


def main() -> None:
    ours, gated, paper = trial({}), trial(GATEWAYS), trial({}, **PAPER_FORM)
    conclude(
        [
            Figure("training", ours["seconds"], "s", at_most=60),
            Figure("training, CPU", ours["cpu"], "s"),
            Figure("accuracy", ours["accuracy"], "%", at_least=98.5),
            Figure("reported", ours["reported"], "%"),
            Figure("off by", abs(ours["reported"] - ours["accuracy"]), "points", at_most=1.5),
            Figure("body", ours["body"], "bytes", at_most=0.5),
            Figure("payload", ours["payload"], "bytes"),
            Figure("wire", ours["wire"], "bytes"),
            Figure("worst with one device silent", ours["silent"], "%", at_least=96),
            Figure("two gateways: accuracy", gated["accuracy"], "%"),
            Figure("two gateways: loss", ours["accuracy"] - gated["accuracy"], "points", at_most=1),
            Figure("two gateways: body to the cloud", gated["body"], "bytes"),
            Figure("one float32 a device: accuracy", paper["accuracy"], "%"),
            Figure("one float32 a device: body", paper["body"], "bytes"),
            Figure("one float32 a device: worst with one silent", paper["silent"], "%"),
        ]
    )


if __name__ == "__main__":
    main()
