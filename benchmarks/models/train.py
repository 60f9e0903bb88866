"""`train` with default settings on the reference workload: accuracy, silence, bytes and time."""

import time

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import on_test_rows, reference_pipeline, reference_rows, seed
from thinwire.factoring.train import train


def main() -> None:
    training, began = reference_rows()[0], time.process_time()
    bundle = train(reference_pipeline(), training, seed=seed())
    seconds, got = time.process_time() - began, on_test_rows(bundle)
    conclude(
        [
            Figure("accuracy", got["accuracy"], "%", at_least=98.5),
            Figure("reported", got["reported"], "%"),
            Figure("off by", abs(got["reported"] - got["accuracy"]), "points", at_most=1.5),
            Figure("worst with one device silent", got["silent"], "%", at_least=97.5),
            *(Figure(size, got[size], "bytes") for size in ("body", "payload", "wire")),
            Figure("training, splitting and scoring", seconds, "CPU s"),
        ]
    )


if __name__ == "__main__":
    main()
