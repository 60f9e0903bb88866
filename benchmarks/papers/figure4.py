"""Error against bytes for each family of model, on four recordings.

docs/papers/README.md gives the method, and this writes its tables and pictures.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import polars as pl

from benchmarks.papers.page import FOLDER, draw, kept, publish, table, wants_resume
from benchmarks.papers.polynomial import polynomial_score
from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file, reference_rows
from thinwire.factoring.measure import measure
from thinwire.factoring.neural.kinds import prepare_pipeline, train_teacher
from thinwire.factoring.pages.charts import Axis, Chart, Point, Series
from thinwire.factoring.train import KINDS
from thinwire.factoring.training.scores import predictions, score
from thinwire.factoring.training_task import Task, prepare_task


class Data(NamedTuple):
    example: str
    file: str
    title: str
    error: str


class Result(NamedTuple):
    """Bytes are those of one prediction. A baseline has no frames, so no payload."""

    error: float
    body: float
    payload: float | None = None


class Contender(NamedTuple):
    family: str
    variant: str
    run: Callable[[Data], Result]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.family, self.variant)))


DATA = (
    Data("activity", "dsads.parquet", "Activity", "wrong, %"),
    Data("smartstar", "smartstar.parquet", "Smart*", "RMSE, kW"),
    Data("intel", "intel_lab.parquet", "Intel", "RMSE, °C"),
    Data("beijing", "beijing_air.parquet", "Beijing", "RMSE, µg/m³"),
)
LOOKS = {
    "order-2 polynomial": ("grey", "triangle"),
    "monolithic MLP": ("red", "square"),
    "linear": ("grey", "diamond"),
    "trees": ("green", "triangle"),
    "PPR": ("purple", "diamond"),
    "LSTM": ("orange", "square"),
    "hierarchical MLP in float32": ("red", "dot"),
    "hierarchical MLP": ("blue", "circle"),
}


@lru_cache(1)
def task_of(data: Data, windows: bool) -> Task:
    """The last fifth of a recording is its test rows, unless it is the reference workload."""
    if data.example == "activity":
        training, test = reference_rows()
    else:
        rows = pl.read_parquet(data_file(data.file))
        training, test = rows[: len(rows) * 4 // 5], rows[len(rows) * 4 // 5 :]
    example = FOLDER.parents[1] / "examples" / f"{data.example}.toml"
    pipeline = prepare_pipeline(example, "lstm" if windows else "mlp", {})
    return prepare_task(pipeline, training, test=test)


def as_error(task: Task, value: float) -> float:
    return 100 * (1 - value) if task.classes else value


def ours(kind: str, data: Data, **settings: Any) -> Result:
    task = task_of(data, kind == "lstm" and "placement" not in settings)
    bundle = resolve_name(f"thinwire.factoring.{KINDS[kind]}")(task, **settings)
    value = score(task, predictions(bundle, task.test), task.answers(task.test))
    sent = measure(bundle, task.test)["bytes"]
    return Result(as_error(task, value), sent["body"], sent["payload"])


def unsplit(test_score: Callable[[Task], float], data: Data) -> Result:
    task = task_of(data, False)
    return Result(as_error(task, test_score(task)), 4 * len(task.test.values))


def monolith_score(task: Task) -> float:
    return score(task, predictions(train_teacher(task), task.test), task.answers(task.test))


BASELINES = (
    Contender("order-2 polynomial", "", partial(unsplit, polynomial_score)),
    Contender("monolithic MLP", "", partial(unsplit, monolith_score)),
)
SPLIT = (
    Contender("linear", "", partial(ours, "linear")),
    Contender("trees", "", partial(ours, "xgboost")),
    *(Contender("PPR", f"k={k}", partial(ours, "ppr", k=k)) for k in (1, 4)),
    Contender(
        "hierarchical MLP in float32", "k=1", partial(ours, "mlp", k=1, bits=32, device_dropout=0)
    ),
    *(Contender("hierarchical MLP", f"k={k}", partial(ours, "mlp", k=k)) for k in (1, 2, 4, 8)),
    Contender("LSTM", "on the devices", partial(ours, "lstm")),
)


def result_of(contender: Contender, data: Data, resume: bool) -> Result:
    name = f"figure4 {data.example} {contender.name}.json"
    return Result(*json.loads(kept(name, lambda: json.dumps(contender.run(data)).encode(), resume)))


def chart(data: Data, results: dict[Contender, Result]) -> Chart:
    points: dict[str, list[Point]] = {family: [] for family in LOOKS}
    for contender, (error, body, _) in results.items():
        note = f"{contender.name}: {error:.3g} at {body:.3g} bytes"
        points[contender.family].append(Point(body, error, note))
    return Chart(
        f"{data.title}: error against bytes",
        Axis("Body bytes a prediction (log scale)", log=True),
        Axis(f"Test rows: {data.error} (log scale)", log=True),
        [Series(family, own, "both", *LOOKS[family]) for family, own in points.items()],
    )


def main() -> None:
    resume, contenders = wants_resume(__doc__), BASELINES + SPLIT
    results = {data: {own: result_of(own, data, resume) for own in contenders} for data in DATA}

    def cells(result: Result) -> list[str]:
        payload = "" if result.payload is None else f" ({result.payload:.1f})"
        return [f"{result.error:#.3g}", f"{result.body:.1f}{payload}"]

    header = [text for data in DATA for text in (f"{data.title}: {data.error}", "bytes")]
    rows = [
        [own.name, *(cell for data in DATA for cell in cells(results[data][own]))]
        for own in contenders
    ]
    publish("figure4", table(["model", *header], rows))
    figures = []
    for data, own in results.items():
        draw(f"error-{data.example}", chart(data, own))
        best, whole = (min(own[it] for it in some) for some in (SPLIT, BASELINES))
        title = f"{data.title}: best split over best unsplit"
        figures.append(Figure(f"{title}, error", best.error / whole.error, "x"))
        figures.append(Figure(f"{title}, body", best.body / whole.body, "x"))
    conclude(figures)


if __name__ == "__main__":
    main()
