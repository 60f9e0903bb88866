"""`refresh` for two new wearers, and the drift signal on real and on shifted data.

An MLP is distilled on subjects 1 to 4, and refreshed on the first part of subjects 5 and 6.
Accuracy is on the later part of each. Where a refresh is refused, the old bundle stays.
Drift is judged for the reference model. Its shifts are simulated, on the real test rows.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import reference_bundle, reference_pipeline, reference_rows
from thinwire.bundle.bundle import Bundle
from thinwire.factoring.refresh import refresh
from thinwire.factoring.train import train
from thinwire.factoring.training.refresh_checks import answers_of
from thinwire.factoring.training.refresh_rows import tables_like
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError

IS_NEW = pl.col("subject") >= 5


def accuracy(bundle: Bundle, rows: pl.DataFrame) -> float:
    (table,) = tables_like(bundle, [], [rows])
    return 100 * float(
        np.mean(answers_of(bundle, table, bundle.cloud.output.classes) == table.target)
    )


def frame_size(bundle: Bundle, rows: pl.DataFrame) -> float:
    return float(replay(bundle, rows).summary["drift"]["size_ratio"])


def refreshes(folder: Path) -> list[Figure]:
    early, late = reference_rows()
    old, new = early.filter(~IS_NEW), early.filter(IS_NEW)
    teacher = folder / "teacher"
    first = train(reference_pipeline(), old, model="mlp", teacher="auto", save_teacher=teacher)
    before = accuracy(first, late.filter(IS_NEW))
    figures = [
        Figure("before: subjects 5-6", before, "%"),
        Figure("before: subjects 1-4", accuracy(first, late.filter(~IS_NEW)), "%"),
        Figure("before: frames of subjects 5-6", frame_size(first, late.filter(IS_NEW)), "x"),
        Figure("before: frames of subjects 1-4", frame_size(first, late.filter(~IS_NEW)), "x"),
    ]
    few = new.with_columns(pl.when(pl.col("segment") == 1).then("activity"))
    for name, rows, data, least in (
        ("no labels", new.drop("activity"), old, None),
        ("5 s of each activity labelled", few, old, None),
        ("labels", new, old, before),
        ("labels, no old data", new, None, before),
        ("no labels, no old data", new.drop("activity"), None, None),
    ):
        try:
            done = refresh(first, rows, teacher=teacher, data=data)
            after, said = done.bundle, done.summary["checks"]
        except UserError as error:
            after, said = None, str(error)
        print(f"{name}: {said}", file=sys.stderr, flush=True)
        name, after = name + " (refused)" * (after is None), after or first
        figures += [
            Figure(f"{name}: subjects 5-6", accuracy(after, late.filter(IS_NEW)), "%", least),
            Figure(f"{name}: subjects 1-4", accuracy(after, late.filter(~IS_NEW)), "%"),
        ]
    return figures


def drifts() -> list[Figure]:
    bundle, test = reference_bundle(), reference_rows()[1]
    torso = [name for name in test.columns if name.startswith("torso_")]
    random = np.random.default_rng(0)
    noisy = [pl.col(it) + 0.2 * pl.col(it).std() * random.normal(size=len(test)) for it in torso]
    swapped = [
        pl.col(it).alias(it.replace("right_leg", "torso"))
        for it in test.columns
        if "right_leg" in it
    ]
    figures = []
    for name, rows, wanted in (
        ("test rows", test, {"at_most": 0}),
        ("torso with noise of 0.2 deviations", test.with_columns(noisy), {"at_least": 1}),
        ("torso with a gain of 3", test.with_columns(pl.col(torso) * 3), {}),
        ("torso worn on a leg", test.with_columns(swapped), {}),
    ):
        drift = replay(bundle, rows).summary["drift"]
        figures += [
            Figure(f"drift, {name}: size", drift["size_ratio"], "x"),
            Figure(f"drift, {name}: refresh due", bool(drift["refresh_due"]), **wanted),
        ]
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        conclude(refreshes(Path(folder)) + drifts())


if __name__ == "__main__":
    main()
