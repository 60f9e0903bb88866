"""Calibrating a node's exits, and learning its policy as a contextual bandit.

Validation rows meet a simulated link and battery. The policy sees only what a node would sense,
and is rewarded by what really happened. In a simulation both choices can be tried in the same
situation, so what is fitted is the difference between their rewards, the last decision first.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import measure_bytes
from thinwire.factoring.offload.answering import (
    exit_inputs,
    in_stretches,
    with_answers,
)
from thinwire.factoring.table import FeatureTable, moments
from thinwire.factoring.training.scores import predictions
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.frames.wire_estimate import SEGMENT_BYTES, publish_bytes
from thinwire.operators.models.networks import Graph
from thinwire.operators.offload.answers import AnswerLayout
from thinwire.operators.offload.costs import Spent, Trace, simulated_trace
from thinwire.operators.offload.policy import Exits, Policy, Signals
from thinwire.transport.replies import reply_bytes

SITUATIONS = 200_000
_SIMULATED_S = 200 * 3600
_MOST_ROWS = 20_000
_MOST_COPIES = 12
_OFFSET = 0.25
"""In deviations of the feature."""
_TEMPERATURES = np.geomspace(0.1, 10, 93)
_TOPIC_BYTES = 32
_HEADER_BYTES = 12


class Judged(NamedTuple):
    """What the exits and the cloud make of some rows."""

    confidence: Floats
    """(2, rows): the shallow exit's, and the deep one's."""
    right: Bools
    """(3, rows): whether those, and the cloud, have the right class."""

    def take(self, rows: Ints) -> "Judged":
        return Judged(self.confidence[:, rows], self.right[:, rows])


class Played(NamedTuple):
    """What came of some decisions, for each tick."""

    right: Bools
    spent: Spent
    penalty: Floats
    reward: Floats


class Simulation:
    """Rows at some moments of a trace."""

    def __init__(
        self, bundle: Bundle, policy: Policy, rows: Judged, trace: Trace, seconds: Floats
    ) -> None:
        pipeline = bundle.pipeline
        self.costs = pipeline.offload.costs
        self.rows = rows
        self.world = trace.at(seconds)
        self.sensed = trace.sensed(seconds, pipeline.receipts_ns / 1e9, self.costs.timeout_s)
        self._sizes = policy.offload_bytes, pipeline.hop_ns / 1e9

    def play(self, deeper: Any, offloaded: Any) -> Played:
        """Run the deep exit for some ticks, or for all or none, and likewise offload."""
        shallow, deep, cloud = self.rows.right
        deeper, offloaded = (np.broadcast_to(it, deep.shape) for it in (deeper, offloaded))
        spent = self.costs.spend(deeper, offloaded, self.world, *self._sizes)
        right = np.where(spent.answered, cloud, np.where(deeper, deep, shallow))
        penalty = self.costs.penalty(spent, self.world)
        return Played(right, spent, penalty, self.costs.alpha * right - penalty)

    def choices(self, policy: Policy) -> tuple[Bools, Bools]:
        """Return where a policy runs the deep exit, and where it offloads."""
        deeper, further = (policy.goes_on(i, self.rows.confidence[i], self.sensed) for i in (0, 1))
        return deeper, deeper & further


def with_exits(bundle: Bundle, task: Task, shallow: Graph, deep: Graph) -> Bundle:
    """Return the bundle with calibrated exits, and a policy for its pipeline's costs."""
    table, (top,), output = _some(task.validation), bundle.inputs, bundle.cloud.output
    assert top.alphabets is not None
    assert output.classes is not None
    inputs, answers = exit_inputs(top, table), task.answers(table)
    first, second = (_temperature(it.run(inputs), answers) for it in (shallow, deep))
    frame_bytes = _HEADER_BYTES + np.log2(top.alphabets).sum() / 8
    packets = [
        publish_bytes(_TOPIC_BYTES, it) for it in (frame_bytes, reply_bytes(len(output.classes)))
    ]
    timeout_s = bundle.pipeline.offload.costs.timeout_s
    untaught = Policy(np.empty((2, 0)), float(sum(packets) + 2 * SEGMENT_BYTES), timeout_s)
    exits = Exits(shallow, deep, (first, second), output, untaught)
    rows = practice_rows(bundle, exits, task)
    exits = replace(exits, policy=learn_policy(bundle, untaught, rows, task.seed))

    # The policy may offload little here and much in the field, so the tables are shown both.
    layout, shown = AnswerLayout(len(output.classes), 1, 0, top.alphabets), _some(task.training)
    codes = layout.pack(exits.decide(exit_inputs(top, shown), Signals())[0])
    some = np.random.default_rng(task.seed).random(len(shown)) < 0.15
    layout.offload(codes, some, top.partials(shown.take(some).values))
    made = with_answers(bundle, shown, layout, codes, exits)
    made.cloud.report.update(measure_bytes(made, table))
    made.cloud.report["offload"] |= _scores(made, exits, task)
    return made


def judge(bundle: Bundle, exits: Exits, task: Task, table: FeatureTable) -> Judged:
    """Run both exits and the cloud on every row."""
    inputs = exit_inputs(bundle.inputs[0], table)
    chances = np.stack([exits.chances(stage, inputs) for stage in (0, 1)])
    chosen = np.vstack([chances.argmax(axis=1), predictions(bundle, table)])
    return Judged(chances.max(axis=1), chosen == task.answers(table))


def practice_rows(bundle: Bundle, exits: Exits, task: Task) -> Judged:
    """Judge the validation rows, and copies of them in which each channel is a little off.

    A good network doubts only a few dozen validation rows: too few to show what the cloud adds.
    """
    table, random = _some(task.validation), np.random.default_rng(task.seed)
    judged = [judge(bundle, exits, task, table)]
    spreads = {name: moments(values)[1] for name, values in table.values.items()}
    for _ in range(min(_MOST_COPIES, _MOST_ROWS // len(table))):
        offsets: dict[str | None, Floats] = {}
        values = dict(table.values)
        for name, feature in table.features.items():
            if table.owners[name] and name not in table.categories:
                if feature.channel not in offsets:
                    offsets[feature.channel] = random.normal(0, _OFFSET, len(table))
                values[name] = values[name] + offsets[feature.channel] * spreads[name]
        judged.append(judge(bundle, exits, task, replace(table, values=values)))
    return Judged(*(np.concatenate(parts, axis=1) for parts in zip(*judged, strict=True)))


def learn_policy(bundle: Bundle, policy: Policy, rows: Judged, seed: int) -> Policy:
    """Return `policy` with weights learnt from rows that the networks were not trained on."""
    simulation = _simulate(bundle, policy, rows, np.random.default_rng([seed, 0]))
    alpha, sensed, (first, second) = simulation.costs.alpha, simulation.sensed, simulation.rows[0]
    shallow, deep, cloud = (simulation.play(stage > 0, stage > 1) for stage in range(3))

    def fitted(confidence: Floats, gain: Floats, cost: Floats, allowed: Any) -> Floats:
        # Apart, the noise in a few wrong answers cannot drown costs that are far smaller.
        parts = (policy.gains(confidence), gain), (policy.costs(confidence, sensed), -cost)
        return np.concatenate([np.linalg.lstsq(x.T[allowed], y[allowed])[0] for x, y in parts])

    reachable = sensed.answer_s(policy.offload_bytes) < policy.timeout_s
    gain = alpha * (1.0 * cloud.right - deep.right)
    last = fitted(second, gain, cloud.penalty - deep.penalty, reachable)
    offloads = replace(policy, weights=np.stack([last, last])).goes_on(1, second, sensed)
    gain = alpha * (1.0 * deep.right - shallow.right) + offloads * (cloud.reward - deep.reward)
    weights = [fitted(first, gain, deep.penalty - shallow.penalty, slice(None)), last]
    return replace(policy, weights=np.stack(weights))


def _simulate(
    bundle: Bundle, policy: Policy, rows: Judged, random: np.random.Generator
) -> Simulation:
    trace, seconds = (
        simulated_trace(_SIMULATED_S, random),
        random.uniform(0, _SIMULATED_S, SITUATIONS),
    )
    drawn = rows.take(np.arange(SITUATIONS) % rows.right.shape[1])
    return Simulation(bundle, policy, drawn, trace, seconds)


def _temperature(scores: Any, answers: Ints) -> float:
    """Return what makes the scores likeliest. As if one more row were wrong, it stays finite."""
    known = np.flatnonzero(answers >= 0)
    scores, doubt = scores[:, known].astype(np.float64), 1 / (len(known) + 2)
    scores -= scores.max(axis=0)
    wanted = (1 - doubt) * scores[answers[known], np.arange(len(known))] + doubt * scores.mean(0)

    def loss(temperature: float) -> float:
        return float(
            (np.log(np.exp(scores / temperature).sum(axis=0)) - wanted / temperature).sum()
        )

    return float(min(_TEMPERATURES, key=loss))


def _scores(bundle: Bundle, exits: Exits, task: Task) -> dict[str, Any]:
    """The test rows' accuracy at each place, and the policy's over a fresh simulated link."""
    rows = judge(bundle, exits, task, _some(task.test))
    simulation = _simulate(bundle, exits.policy, rows, np.random.default_rng([task.seed, 1]))
    deeper, offloaded = simulation.choices(exits.policy)
    shares = (~deeper).mean(), (deeper & ~offloaded).mean(), offloaded.mean()
    places = ("shallow", "deep", "cloud")
    return {
        "accuracy": dict(zip(places, rows.right.mean(axis=1).tolist(), strict=True))
        | {"policy": float(simulation.play(deeper, offloaded).right.mean())},
        "confidence": dict(zip(places[:2], rows.confidence.mean(axis=1).tolist(), strict=True)),
        "shares": dict(zip(places, map(float, shares), strict=True)),
    }


def _some(table: FeatureTable) -> FeatureTable:
    return in_stretches(table, _MOST_ROWS)
