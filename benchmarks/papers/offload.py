"""The learnt offload policy beside always offloading, always answering locally, and thresholds.

The model is `conv` with exits, in int8 and 40% pruned, over 2 s windows of the reference workload
as one device. Local compute is measured here. The links are simulated, by a generator that the
policy has not seen, and power is an estimate. Every contender has the same timeout, falls back on
a local answer, and offloads nothing while it knows that the link is down. The cloud's own time is
taken as nothing. Last, two of them run for real over a link shaped by `tc`, which needs root.
"""

from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.papers.offload_link import KBIT_S, over_real_link
from benchmarks.papers.page import kept, table, wants_resume
from benchmarks.verdict import Figure, conclude, cpu_seconds
from benchmarks.workload import DEVICES, reference_pipeline, reference_rows
from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.offload.answering import exit_inputs
from thinwire.factoring.offload.exits import train_exits
from thinwire.factoring.offload.policy import Judged, Simulation, judge, practice_rows, with_exits
from thinwire.factoring.training_task import Task, prepare_task
from thinwire.operators.blocks import Bools, Evidence, Run
from thinwire.operators.models.interfaces import Outcome
from thinwire.operators.offload.costs import Trace
from thinwire.operators.offload.policy import Signals
from thinwire.transport.replies import reply_bytes

SEEDS = (0, 1, 2)
RECIPE = {"int8": True, "prune": 0.4, "epochs": 20}
TRACES = 100
THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999, 1.1)
OURS, OFFLOAD, FIXED = "learnt", "always offload", "best fixed thresholds"
LOCAL = ("always shallow", "always deep")
PIPELINE = reference_pipeline() | {
    "offload": "learnt",
    "devices": {"body": {"channels": [f"{device}_*" for device in DEVICES]}},
    "window": {"length": "2s", "hop": "1s", "features": ["raw"]},
}


def windows_task() -> Task:
    training, test = reference_rows()
    return prepare_task(PIPELINE, training, test=test)


def trained(task: Task, resume: bool) -> Bundle:
    name = f"offload seed {task.seed}.tw"
    return parse_bundle(
        kept(name, lambda: train_exits(task, "conv", **RECIPE).to_bytes(), resume), name
    )


def with_measured_times(bundle: Bundle, task: Task) -> Bundle:
    """Time each step for one window, put that in the pipeline, and learn the policy again."""
    (top,), layout, exits = bundle.inputs, bundle.answering.layout, bundle.answering.exits
    one, signals, asked = task.test.take(slice(1)), Signals(), np.ones(1, bool)
    features = np.stack([one.values[it.name] for it in top.part.features])
    inputs, codes = exit_inputs(top, one), layout.silence.copy()
    policy = replace(exits.policy, weights=np.zeros((2, 9)))

    def exit_at(stage: int, given: Any) -> object:
        return policy.goes_on(stage, exits.chances(stage, given).max(axis=0), signals)

    def encode() -> object:
        layout.offload(codes, asked, top.part.encoder.encode(features))
        return top.frames.pack([Run(0, 1, codes, bytes([Evidence.PRESENT]))])

    steps = {
        "shallow": lambda: exit_at(0, top.part.encoder.scaling.apply(features)),
        "deep": lambda: exit_at(1, inputs),
        "encode": encode,
    }
    seconds = cpu_seconds(*steps.values())
    power = {name: f"{round(1e6 * it)}us" for name, it in zip(steps, seconds, strict=True)}
    print(f"seed {task.seed}: {power}")
    timed = Bundle(load_pipeline(PIPELINE | {"power": power}), bundle.parts, bundle.cloud)
    return with_exits(timed, task, exits.shallow, exits.deep)


def wandering_link(seconds: int, random: np.random.Generator) -> Trace:
    """200 kbit/s to 5 Mbit/s and 20 to 200 ms, changing each second, and down 5% of the time."""

    def between(low: float, high: float) -> Any:
        walk = random.random() + random.normal(0, 0.04, seconds).cumsum()
        return low * (high / low) ** np.abs(walk % 2 - 1)

    up = np.ones(seconds, bool)
    for start in np.flatnonzero(random.random(seconds) < 1 / 400):
        up[start : start + random.integers(5, 36)] = False
    return Trace(
        np.arange(seconds, dtype=float), Signals(up, between(200, 5000), between(0.02, 0.2))
    )


def meeting(bundle: Bundle, rows: Judged, repeats: int, seed: list[int]) -> Simulation:
    """Play the rows in order, a second apart, over so many stretches of a link."""
    count = repeats * rows.right.shape[1]
    trace, order = wandering_link(count, np.random.default_rng(seed)), np.arange(count)
    played = rows.take(order % rows.right.shape[1])
    return Simulation(bundle, bundle.answering.exits.policy, played, trace, order + 0.5)


def fixed(simulation: Simulation, first: float, second: float) -> tuple[Bools, Bools]:
    deeper = simulation.rows.confidence[0] < first
    return deeper, deeper & (simulation.rows.confidence[1] < second) & simulation.sensed.up


def best_thresholds(simulation: Simulation) -> tuple[float, float]:
    pairs = product(THRESHOLDS, repeat=2)
    return max(pairs, key=lambda it: simulation.play(*fixed(simulation, *it)).reward.mean())


def sent_bytes(bundle: Bundle, task: Task, deeper: Bools, offloaded: Bools) -> float:
    """The payload of a window's frame, and of its reply, over the first stretch of the link."""
    (top,), layout, rows = bundle.inputs, bundle.answering.layout, task.test
    deeper, offloaded = deeper[: len(rows)], offloaded[: len(rows)]
    chances = [bundle.answering.exits.chances(it, exit_inputs(top, rows)) for it in (0, 1)]
    answers = np.where(deeper, chances[1].argmax(axis=0), chances[0].argmax(axis=0))
    codes = layout.pack(Outcome(answers, None, 2 + deeper))
    layout.offload(codes, offloaded, top.partials(rows.values)[:, offloaded])
    run = Run(start := int(rows.ticks[0]), start + len(rows), codes, bytes([Evidence.PRESENT]))
    frames = top.frames.pack_block(run, np.arange(len(rows) + 1), compiled=True)
    return fmean(map(len, frames)) + offloaded.mean() * reply_bytes(layout.classes)


def contest(bundle: Bundle, task: Task) -> dict[str, dict[str, float]]:
    exits = bundle.answering.exits
    tested = judge(bundle, exits, task, task.test)
    simulation = meeting(bundle, tested, TRACES, [task.seed, 2])
    # Thresholds are tuned on the test's kind of link, which the policy never met, with the rows
    # that the policy had and with the plain validation rows. The better of the two counts.
    known = practice_rows(bundle, exits, task), judge(bundle, exits, task, task.validation)
    tuned = [
        fixed(simulation, *best_thresholds(meeting(bundle, rows, repeats, [task.seed, 3])))
        for rows, repeats in zip(known, (4, 50), strict=True)
    ]
    hindsight = best_thresholds(meeting(bundle, tested, 20, [task.seed, 3]))
    up = simulation.sensed.up
    choices = {
        OURS: simulation.choices(exits.policy),
        OFFLOAD: (~up, up),
        LOCAL[0]: fixed(simulation, 0, 0),
        LOCAL[1]: fixed(simulation, 1.1, 0),
        FIXED: max(tuned, key=lambda it: simulation.play(*it).reward.mean()),
        "thresholds tuned on the test rows": fixed(simulation, *hindsight),
    }
    results = {}
    for name, (deeper, offloaded) in choices.items():
        played = simulation.play(deeper, offloaded)
        results[name] = {
            "reward x 100": 100 * played.reward.mean(),
            "accuracy, %": 100 * played.right.mean(),
            "ms": 1000 * played.spent.latency_s.mean(),
            "mW (estimate)": 1000 * played.spent.watts.mean(),
            "offloaded, %": 100 * offloaded.mean(),
            "payload bytes": sent_bytes(bundle, task, deeper, offloaded),
        }
    return results


def main() -> None:
    resume, task = wants_resume(__doc__), windows_task()
    tasks = [replace(task, seed=seed) for seed in SEEDS]
    bundles = [with_measured_times(trained(it, resume), it) for it in tasks]
    seeds = [contest(*it) for it in zip(bundles, tasks, strict=True)]
    means = {
        name: {key: fmean(it[name][key] for it in seeds) for key in own}
        for name, own in seeds[0].items()
    }
    rows = [
        [
            name,
            *(f"{it:.3f}" for it in own.values()),
            ", ".join(f"{it[name]['reward x 100']:.3f}" for it in seeds),
        ]
        for name, own in means.items()
    ]
    print(table(["", *means[OURS], "reward by seed"], rows), end="\n\n", flush=True)
    ours, theirs = means[OURS], means[OFFLOAD]
    real = {name: over_real_link(bundles[0], always=name == OFFLOAD) for name in (OURS, OFFLOAD)}

    def lead(*names: str) -> float:
        return ours["reward x 100"] - max(means[name]["reward x 100"] for name in names)

    sooner = 100 * (1 - real[OURS].mean_ms / real[OFFLOAD].mean_ms)
    conclude(
        [
            Figure(
                "time to the answer, below always offloading",
                100 * (1 - ours["ms"] / theirs["ms"]),
                "%",
                at_least=38,
            ),
            Figure(
                "accuracy, behind it",
                theirs["accuracy, %"] - ours["accuracy, %"],
                "points",
                at_most=0.5,
            ),
            Figure("reward x 100, above it", lead(OFFLOAD), at_least=1e-9),
            Figure("reward x 100, above always local", lead(*LOCAL), at_least=1e-9),
            Figure("reward x 100, above fixed thresholds", lead(FIXED), at_least=1e-9),
            *(
                Figure(f"tc, {KBIT_S} kbit/s, {name}: {what}", value, unit)
                for name, own in real.items()
                for what, value, unit in (
                    ("time to the answer", own.mean_ms, "ms"),
                    ("offloaded", 100 * own.offloaded, "%"),
                    ("fell back", 100 * own.fell_back, "%"),
                    ("wire", own.wire_bytes, "bytes"),
                )
            ),
            Figure("tc: time to the answer, below always offloading", sooner, "%", at_least=1e-9),
        ]
    )


if __name__ == "__main__":
    main()
