"""`train` with default settings on the reference workload: accuracy, silence, bytes and time."""

import time

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import reference_pipeline, reference_rows
from thinwire.factoring.train import train


def main() -> None:
    training, test = reference_rows()
    began = time.process_time()
    report = train(reference_pipeline(), training, test=test).cloud.report
    seconds = time.process_time() - began
    scores = report["training"]
    conclude(
        [
            Figure("test accuracy", 100 * scores["test"], "%", at_least=98.5),
            *(
                Figure(f"with {device} silent", 100 * accuracy, "%", at_least=97.5)
                for device, accuracy in scores["silent"].items()
            ),
            Figure("body, on the training rows", report["bytes"]["body"], "bytes a prediction"),
            Figure("payload", report["bytes"]["payload"], "bytes a prediction"),
            Figure("training, splitting and scoring", seconds, "CPU s"),
        ]
    )


if __name__ == "__main__":
    main()
