"""Latency and estimated energy against float32, over slow links. It needs root.

docs/papers/README.md gives the method, and a run of the whole grid writes its tables and pictures.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl
import xgboost

from benchmarks import pamap2
from benchmarks.papers.paced_link import Carried, Offer, carrier
from benchmarks.papers.page import draw, kept, publish, table
from benchmarks.verdict import Figure, conclude
from benchmarks.workload import reference_bundle, reference_pipeline, reference_rows
from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.factoring.pages.charts import Axis, Chart, Point, Series
from thinwire.factoring.split import split
from thinwire.factoring.train import train

DATA = ("PAMAP2", "Activity")
BATCHINGS = ("one tick", "100 ms")
LINKS_KBIT_S = (200, 700, 5000)
JUDGED_KBIT_S = (200, 700)
"""The links that the targets are for. On the fastest, the radio costs too little to matter."""
RATES = (200, 300, 400)
MODELS = ("XGBoost", "MLP")
FLOAT32 = "float32"
SECONDS = 2

CPU_WATTS = 4.0
RADIO_WATTS = 0.5
"""Assumed, not measured: a busy core, and a radio for as long as its bytes occupy the link."""

_GROWTH_S = 0.025
_BLOCK_ROWS = 200
_PAMAP2_STEP_NS = 10_000_000


class Cell(NamedTuple):
    data: str
    batching: str
    kbit_s: int
    rate: int


@dataclass(frozen=True)
class Workload:
    """Bundles by model, and rows that they were not trained on."""

    bundles: dict[str, Bundle]
    rows: pl.DataFrame

    def offer(self, cell: Cell, model: str) -> Offer:
        """Each tenth of a second comes from another place, so that all activities are played."""
        places = np.linspace(0, len(self.rows) // _BLOCK_ROWS - 1, 10 * SECONDS).astype(int)
        rows = self.rows[(places[:, None] * _BLOCK_ROWS + np.arange(cell.rate // 10)).ravel()]
        bundle, readings = self.bundles["MLP" if model == FLOAT32 else model], {}
        for node in bundle.inputs:
            names = [feature.name for feature in node.part.features]
            if model == FLOAT32:
                names = [name for name in rows.columns if name.startswith(f"{node.name}_")]
            readings[node.name] = np.ascontiguousarray(rows[names].to_numpy().T, np.float64)
        frame_ticks = 1 if cell.batching == "one tick" else cell.rate // 10
        first_tick = int(time.time() * cell.rate)
        return Offer(
            bundle.to_bytes(), model == FLOAT32, readings, cell.rate, frame_ticks, first_tick
        )


@dataclass(frozen=True)
class Score:
    """One contender in one cell."""

    cell: Cell
    run: Carried

    @property
    def keeps_up(self) -> bool:
        first, *_, last = map(np.median, np.array_split(self.run.latencies_s, 4))
        return bool(last - first < _GROWTH_S) and not self.run.spoilt

    def latency_s(self) -> float:
        return float(self.run.latencies_s.mean())

    def floored_latency_s(self) -> float:
        """`tbf` passes a packet's worth of bytes at once, which a real radio could not."""
        airtime_s = self._airtime_s(self.run.up_bytes) / len(self.run.latencies_s)
        return max(self.latency_s(), self.run.compute_s + airtime_s)

    def joules(self) -> float:
        return CPU_WATTS * self.run.cpu_s + RADIO_WATTS * self._airtime_s(self.run.wire_bytes)

    def __str__(self) -> str:
        ticks, mark = SECONDS * self.cell.rate, "" if self.keeps_up else "†"
        cost = f"{self.run.wire_bytes / ticks:.0f} / {1e6 * self.run.cpu_s / ticks:.0f}"
        return f"{1000 * self.latency_s():,.1f}{mark} / {cost}"

    def _airtime_s(self, count: int) -> float:
        return count / (125 * self.cell.kbit_s)


Grid = dict[Cell, dict[str, Score]]
Measure = Callable[[Score], float]
MEASURES: dict[str, Measure] = {"latency": Score.latency_s, "estimated energy": Score.joules}
PUBLISHED = {"latency": (Score.floored_latency_s, 67), "estimated energy": (Score.joules, 63)}


def workload(data: str, resume: bool) -> Workload:
    if data == "Activity":
        pipeline, (training, played) = reference_pipeline(), reference_rows()
    else:
        pipeline, rows = pamap2.pipeline(_PAMAP2_STEP_NS), pamap2.rows(_PAMAP2_STEP_NS)
        is_played = pl.int_range(pl.len()) // _BLOCK_ROWS % 2 == 1
        training, played = rows.filter(~is_played), rows.filter(is_played)

    def trees() -> Bundle:
        if data == "Activity":
            return reference_bundle()
        # Made-up classes are easy. Few choices at each split keep the trees from being tiny.
        model = xgboost.XGBClassifier(n_estimators=95, max_depth=6, colsample_bynode=0.05)
        model.fit(training.drop("time", "fifth").to_pandas(), training["fifth"].to_numpy())
        return split(pipeline, model, training)

    makers = {"XGBoost": trees, "MLP": lambda: train(pipeline, training, model="mlp")}
    bundles = {
        model: parse_bundle(
            kept(f"paper {data} {model}.tw", lambda make=make: make().to_bytes(), resume), model
        )
        for model, make in makers.items()
    }
    return Workload(bundles, played)


def saving(scores: dict[str, Score], model: str, measure: Measure) -> float:
    """Return by how many per cent a model is below float32."""
    return 100 * (1 - measure(scores[model]) / measure(scores[FLOAT32]))


def tables(grid: Grid) -> str:
    header = ["kbit/s", "readings/s", FLOAT32]
    header += [text for model in MODELS for text in (model, "latency", "energy")]
    parts: dict[str, list[list[object]]] = {}
    for cell, scores in grid.items():
        row = [f"{cell.kbit_s:,}", cell.rate, scores[FLOAT32]]
        for model in MODELS:
            changes = (f"{-saving(scores, model, it):+.0f}%" for it in MEASURES.values())
            row += [scores[model], *changes]
        parts.setdefault(f"### {cell.data}, {cell.batching} a frame", []).append(row)
    return "\n\n".join(f"{title}\n\n{table(header, rows)}" for title, rows in parts.items())


def pictures(grid: Grid) -> str:
    """Draw the savings on the paper's own data, and return the links to them."""
    links = []
    for batching, (what, measure) in product(BATCHINGS, MEASURES.items()):
        series = []
        for (kbit_s, colour), (model, marker) in product(
            zip(LINKS_KBIT_S, ("blue", "orange", "green"), strict=True),
            zip(MODELS, ("square", "circle"), strict=True),
        ):
            cells = [Cell(DATA[0], batching, kbit_s, rate) for rate in RATES]
            points = [Point(cell.rate, -saving(grid[cell], model, measure)) for cell in cells]
            series.append(Series(f"{model}, {kbit_s:,} kbit/s", points, "both", colour, marker))
        title = f"{DATA[0]}, {batching} a frame: {what}"
        change = Axis("Change from float32", show="{:+,.0f}%".format, from_zero=True)
        name = f"links-{batching}-{what.split()[-1]}".replace(" ", "-")
        draw(name, Chart(title, Axis("Readings a second"), change, series))
        links.append(f"![{title}]({name}.svg)")
    return "\n".join(links)


def figures(grid: Grid) -> list[Figure]:
    """Return the figures of the judged cells that have been run. None is a best case."""
    judged = {cell: scores for cell, scores in grid.items() if cell.kbit_s in JUDGED_KBIT_S}

    def cells(**wanted: object) -> list[dict[str, Score]]:
        return [own for cell, own in judged.items() if wanted.items() <= cell._asdict().items()]

    found = []
    for data, model in product(DATA, MODELS):
        # Two seconds of CPU time are noisy, and the work is the same in each of these cells.
        if some := cells(data=data, batching=BATCHINGS[0]):
            ours, theirs = (sum(own[it].run.cpu_s for own in some) for it in (model, FLOAT32))
            name = f"{data}, {model}, one tick a frame: CPU against float32"
            found.append(Figure(name, ours / theirs, "x", at_most=1.5))
    for batching, model in product(BATCHINGS, MODELS):
        if some := cells(batching=batching):
            least = min(saving(own, model, Score.joules) for own in some)
            name = f"{model}, {batching} a frame: least estimated energy saving"
            found.append(Figure(name, least, "%", at_least=0))
    for data, batching, model in product(DATA, BATCHINGS, MODELS):
        if some := cells(data=data, batching=batching, kbit_s=JUDGED_KBIT_S[0]):
            for what, (measure, published) in PUBLISHED.items():
                mean = fmean(saving(own, model, measure) for own in some)
                name = f"{data}, {model}, {batching} a frame, 200 kbit/s: {what} saving"
                found.append(Figure(f"{name} (the paper: {published}%)", mean, "%"))
    spoilt = sum(score.run.spoilt for scores in grid.values() for score in scores.values())
    return [*found, Figure("frames lost or wrong", spoilt, at_most=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="reuse an earlier run's trainings")
    axes = dict(zip(Cell._fields, (DATA, BATCHINGS, LINKS_KBIT_S, RATES), strict=True))
    for name, values in axes.items():
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, nargs="+", type=type(values[0]), choices=values, default=values)
    parser.add_argument("--judged", action="store_true", help="run only the cells with targets")
    chosen = parser.parse_args()
    if chosen.judged:
        chosen.kbit_s = [it for it in chosen.kbit_s if it in JUDGED_KBIT_S]

    workloads = {data: workload(data, chosen.resume) for data in chosen.data}
    grid: Grid = {}
    with carrier() as carry:
        for cell in map(Cell._make, product(*(getattr(chosen, name) for name in axes))):
            grid[cell] = {
                model: Score(cell, carry(workloads[cell.data].offer(cell, model), cell.kbit_s))
                for model in (FLOAT32, *MODELS)
            }
            print(*cell, *grid[cell].values(), sep="  ", file=sys.stderr)
    if grid.keys() == set(product(*axes.values())):
        summary = [[own.name, f"{own.value:.3g}{own.unit}", own.target] for own in figures(grid)]
        summary_table = table(["at 700 kbit/s or less", "measured", "target"], summary)
        publish("paper", "\n\n".join([summary_table, pictures(grid), tables(grid)]))
    else:
        print(tables(grid), end="\n\n")
    conclude(figures(grid))


if __name__ == "__main__":
    main()
