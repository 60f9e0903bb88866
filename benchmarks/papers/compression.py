"""Compressed `conv` beside three standard networks, and what each kind of compression does.

docs/papers/README.md gives the method, and this writes its tables and pictures.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl

from benchmarks.papers.page import draw, kept, publish, table, wants_resume
from benchmarks.papers.standard_networks import STANDARD
from benchmarks.verdict import Figure, conclude, cpu_seconds
from benchmarks.workload import DEVICES, data_file, reference_pipeline
from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.factoring.neural.kinds import train_conv, train_monolith, train_teacher
from thinwire.factoring.pages.charts import Axis, Chart, Point, Series
from thinwire.factoring.training.scores import predictions, score
from thinwire.factoring.training_task import Task, prepare_task
from thinwire.operators.models.networks import Graph, open_session

EPOCHS = 20
SEEDS = (0, 1, 2)
HELD_OUT_SUBJECTS = (5, 6)
PRUNING = (0.0, 0.2, 0.4, 0.6, 0.8)
TEACHER = "teacher"


@dataclass(frozen=True)
class Recipe:
    """How `conv` is compressed."""

    int8: bool = False
    prune: float = 0.0
    distilled: bool = False

    def __str__(self) -> str:
        pruned = f"{self.prune:.0%} pruned" if self.prune else ""
        return ", ".join(
            filter(None, ["conv", "int8" * self.int8, pruned, "distilled" * self.distilled])
        )


COMPRESSED = Recipe(int8=True, prune=0.4, distilled=True)
ALONE = (Recipe(int8=True), Recipe(prune=COMPRESSED.prune), Recipe(distilled=True))
SWEEP = tuple(replace(COMPRESSED, prune=share) for share in PRUNING)
CONTENDERS = (*STANDARD, TEACHER, COMPRESSED, Recipe(), *ALONE, *SWEEP)


@dataclass(frozen=True)
class Result:
    """Accuracies are in per cent, one for each seed."""

    accuracies: list[float]
    seen_subjects: float
    parameters: int
    kilobytes: float
    microseconds: float

    @property
    def accuracy(self) -> float:
        return fmean(self.accuracies)


def windows_task() -> Task:
    """All 45 channels as one device, in 2 s windows that overlap by half."""
    pipeline = reference_pipeline() | {
        "devices": {"body": {"channels": [f"{device}_*" for device in DEVICES]}},
        "window": {"length": "2s", "hop": "1s", "features": ["raw"]},
    }
    rows = pl.read_parquet(data_file("dsads.parquet"))
    held = pl.col("subject").is_in(HELD_OUT_SUBJECTS)
    return prepare_task(pipeline, rows.filter(~held), test=rows.filter(held))


def trained(contender: str | Recipe, task: Task, resume: bool) -> Bundle:
    def train() -> Bundle:
        if isinstance(contender, Recipe):
            teacher = trained(TEACHER, task, resume=True) if contender.distilled else None
            compression = {"int8": contender.int8, "prune": contender.prune, "teacher": teacher}
            return train_conv(task, epochs=EPOCHS, **compression)
        if contender == TEACHER:
            return train_teacher(task, windows=True, epochs=EPOCHS)
        return train_monolith(task, STANDARD[contender], contender, "conv", epochs=EPOCHS)

    name = f"compression {contender} seed {task.seed}.tw"
    return parse_bundle(kept(name, lambda: train().to_bytes(), resume), name)


def graphs(bundle: Bundle) -> list[Graph]:
    """Return all that runs between a window and its scores: for ours, on both ends of the link."""
    parts = [bundle.parts["body"].encoder, bundle.cloud.head]
    return [part.graph for part in parts if hasattr(part, "graph")]


def one_window(bundle: Bundle) -> Callable[[], object]:
    calls = []
    for graph in graphs(bundle):
        session, row = open_session(graph.onnx.tobytes()), graph.probes[:1].astype(np.float32)
        calls.append(partial(session.run, None, {session.get_inputs()[0].name: row}))
    return lambda: [call() for call in calls]


def measured(task: Task, resume: bool) -> dict[Any, Result]:
    bundles: dict[Any, list[Bundle]] = {contender: [] for contender in CONTENDERS}
    for seed in SEEDS:
        for contender, own in bundles.items():
            own.append(trained(contender, replace(task, seed=seed), resume))
    seconds = cpu_seconds(*(one_window(own[0]) for own in bundles.values()))

    def accuracies(own: list[Bundle], rows: Any) -> list[float]:
        return [100 * score(task, predictions(it, rows), task.answers(rows)) for it in own]

    return {
        contender: Result(
            accuracies(own, task.test),
            fmean(accuracies(own, task.validation)),
            own[0].cloud.report["network"]["parameters"],
            sum(len(graph.onnx) for graph in graphs(own[0])) / 1000,
            1e6 * latency,
        )
        for (contender, own), latency in zip(bundles.items(), seconds, strict=True)
    }


def comparison(results: dict[Any, Result]) -> str:
    header = ["network", "new subjects, %", "by seed", "seen subjects, %", "parameters", "kB", "µs"]
    rows = [
        [
            f"**{contender}**" if contender == COMPRESSED else contender,
            f"{own.accuracy:.1f}",
            ", ".join(f"{accuracy:.1f}" for accuracy in own.accuracies),
            f"{own.seen_subjects:.1f}",
            f"{own.parameters:,}",
            f"{own.kilobytes:,.0f}",
            f"{own.microseconds:,.0f}",
        ]
        for contender in (*STANDARD, TEACHER, Recipe(), *SWEEP)
        for own in [results[contender]]
    ]
    return table(header, rows)


def ablation(results: dict[Any, Result]) -> str:
    plain, rows = results[Recipe()], []
    for recipe in (*ALONE, COMPRESSED):
        own = results[recipe]
        changes = np.subtract(own.accuracies, plain.accuracies)
        rows.append(
            [
                str(recipe).removeprefix("conv, "),
                f"{changes.mean():+.1f} ± {changes.std(ddof=1) / len(changes) ** 0.5:.1f}",
                ", ".join(f"{change:+.1f}" for change in changes),
                f"{own.kilobytes / plain.kilobytes:.2f}x",
                f"{own.microseconds / plain.microseconds:.2f}x",
            ]
        )
    return table(["against plain `conv`", "accuracy, points", "by seed", "size", "latency"], rows)


def chart(results: dict[Any, Result], what: str, title: str, field: str) -> Chart:
    def point(contender: object) -> Point:
        own = results[contender]
        return Point(getattr(own, field), own.accuracy, f"{contender}: {own.accuracy:.1f}%")

    seeds = [
        Point(getattr(results[contender], field), accuracy, f"{contender}, one seed")
        for contender in (*STANDARD, Recipe(), *SWEEP)
        for accuracy in results[contender].accuracies
    ]
    looks = zip(("red", "green", "purple"), ("square", "triangle", "diamond"), strict=True)
    sweep = f"conv, int8, distilled, {PRUNING[-1]:.0%} to {PRUNING[0]:.0%} pruned"
    series = [
        Series("single seeds", seeds, "points", "grey", "dot"),
        *(Series(it, [point(it)], "points", *own) for it, own in zip(STANDARD, looks, strict=True)),
        Series("conv, plain", [point(Recipe())], "points", "orange", "circle"),
        Series(sweep, list(map(point, SWEEP)), "both", "blue", "circle"),
    ]
    accuracy = Axis("Accuracy on subjects 5 and 6", show="{:.4g}%".format)
    return Chart(f"Accuracy against {what}", Axis(title, log=True), accuracy, series)


def main() -> None:
    resume = wants_resume(__doc__)
    results = measured(windows_task(), resume)
    publish("compression", comparison(results))
    publish("ablation", ablation(results))
    draw("pruning-size", chart(results, "size", "ONNX graphs, kB (log scale)", "kilobytes"))
    latency = "onnxruntime, µs a window (log scale)"
    draw("pruning-latency", chart(results, "latency", latency, "microseconds"))

    ours, theirs = results[COMPRESSED], [results[name] for name in STANDARD]
    behind = max(own.accuracy for own in theirs) - ours.accuracy
    size = ours.kilobytes / min(own.kilobytes for own in theirs)
    speed = ours.microseconds / min(own.microseconds for own in theirs)
    conclude(
        [
            Figure("accuracy", ours.accuracy, "%"),
            Figure("behind the best standard network", behind, "points", at_most=0.7),
            Figure("size, of the smallest's", 100 * size, "%", at_most=20),
            Figure("latency, of the quickest's", 100 * speed, "%", at_most=50),
        ]
    )


if __name__ == "__main__":
    main()
