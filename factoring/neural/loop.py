"""The training loop, for any architecture.

    loss = task + distil_weight * distillation + prune_weight * strengths + the model's own term

A model with pruning or int8 is trained in floats first, then compressed and trained on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from thinwire.factoring.neural import compression
from thinwire.factoring.neural.jax_layers import JaxLayers
from thinwire.factoring.neural.layers import Tensor, Weights
from thinwire.factoring.neural.settings import Settings
from thinwire.factoring.table import FeatureTable, moments
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Output

Draw: TypeAlias = Callable[[Ints, np.random.Generator, bool], Any]
"""Gives the arrays of a batch for (rows, random, whether to augment them)."""
Teach: TypeAlias = Callable[[FeatureTable], Floats]
"""Gives a teacher's (rows, outputs) log-probabilities of the task's classes, or numbers."""

DEFAULT_EPOCHS = 30
DEFAULT_STEPS = (1500, 8000)
"""The least and most steps that the default number of epochs comes to."""

_TUNING_SHARE = 0.3
_TUNING_PACE = 0.2
_CHECKS = 8
_CHECKED_ROWS = 4096
_CLEARLY_BETTER = 0.93
_CALIBRATION_ROWS = 1024


class Model(Protocol):
    """Networks, and how they are wired together."""

    def sampler(self, table: FeatureTable) -> Draw:
        """Prepare to draw batches from a table."""

    def forward(self, layers: JaxLayers, batch: Any) -> tuple[Sequence[Tensor], Tensor]:
        """Return (rows, outputs) scores for each exit, the deepest last, and a term of the loss."""


@dataclass(frozen=True)
class Goal:
    """What a network's outputs stand for."""

    output: Output
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, task: Task, teach: Teach | None = None) -> "Goal":
        """Numbers are learnt in deviations from their mean."""
        if task.classes is not None:
            return cls(Output(task.classes, "softmax"))
        known = task.training.target
        if teach and (known is None or not np.isfinite(known).any()):
            known = teach(task.training)
        assert known is not None
        return cls(Output(), *moments(known))

    @property
    def width(self) -> int:
        """How many outputs the last network has."""
        return len(self.output.classes or [0])


def fit(
    model: Model,
    task: Task,
    settings: Settings,
    teach: Teach | None = None,
    start: Weights | None = None,
) -> Weights:
    """Train a model, from `start` if given, and return weights that are ready for export.

    Rows without a target are learnt from the teacher alone.
    """
    return Trainer(model, task, settings, teach).fit(start)


class Trainer:
    """Trains one model. Its step is compiled once, whatever rows it is then given."""

    def __init__(self, model: Model, task: Task, settings: Settings, teach: Teach | None) -> None:
        self._model, self._settings, self._goal = model, settings, Goal.of(task, teach)
        self._random, self._teach = np.random.default_rng(task.seed), teach
        self._learn_from(task)
        steps = round((settings.epochs or DEFAULT_EPOCHS) * len(task.training) / settings.batch)
        self._steps = max(steps, 2) if settings.epochs else int(np.clip(steps, *DEFAULT_STEPS))
        self._useful_share = 1.0
        """How far into the latest descent the weights were that it kept."""

        draw, wanted = (
            model.sampler(task.validation),
            _wanted(task, task.validation, self._goal, teach),
        )
        count = -(-min(_CHECKED_ROWS, len(task.validation)) // settings.batch)
        checked = np.resize(self._random.permutation(len(task.validation)), (count, settings.batch))
        self._checks = [(draw(rows, self._random, False), _some(wanted, rows)) for rows in checked]

        def decays(weights: Weights) -> Weights:
            return {name: {part: part == "w" for part in own} for name, own in weights.items()}

        self._optimiser = optax.chain(
            optax.clip_by_global_norm(2.0),
            optax.adamw(1.0, b2=0.99, weight_decay=settings.weight_decay, mask=decays),
        )
        self._step = jax.jit(self._one_step)

    def fit(self, start: Weights | None = None) -> Weights:
        """As the function `fit`."""
        settings, steps = self._settings, self._steps
        weights = self.initial() if start is None else start
        tuning = max(round(steps * _TUNING_SHARE), 1)
        if settings.prune:
            weights = self.descend(weights, (steps - tuning) // 2, 1, settings.prune_weight)
            weights = compression.pruned(weights, settings.prune)
            steps -= (steps - tuning) // 2
        if not settings.int8:
            return self.settled(self.descend(weights, steps, 1), int8=False)
        weights = self.settled(self.descend(weights, steps - tuning, 1), int8=True)
        return self.descend(weights, tuning, _TUNING_PACE)

    def carry_on(self, weights: Weights, task: Task) -> Weights:
        """Train what `fit` gave on more rows, for less long if it had begun to overfit."""
        self._learn_from(task)
        steps = max(round(self._steps * self._useful_share * _TUNING_SHARE), 1)
        return self.descend(weights, steps, _TUNING_PACE)

    def initial(self) -> Weights:
        layers, batch = JaxLayers({}, self._random), self._checks[0][0]
        jax.eval_shape(lambda batch: self._model.forward(layers, batch), batch)
        return layers.weights

    def descend(self, weights: Weights, steps: int, pace: float, sparsity: float = 0) -> Weights:
        """Return the last weights, unless earlier ones were clearly better on validation rows."""
        shapes = jax.eval_shape(self._optimiser.init, weights)
        state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        weights, state = jax.device_put((weights, state))
        along = (np.arange(steps) + 0.5) / max(steps, 1)
        rates = np.minimum(along * 20, np.cos(along * np.pi / 2) ** 2)
        rates = (rates * pace * self._settings.learning_rate).astype(np.float32)
        penalty, checked = np.float32(sparsity), []
        for stretch in np.array_split(rates, _CHECKS):
            for rate in stretch:
                rows = next(self._batches)
                batch = self._draw(rows, self._random, True), _some(self._wanted, rows)
                weights, state, _ = self._step(weights, state, *batch, rate, penalty)
            # Measuring with the step itself saves compiling a second function.
            errors = [
                float(self._step(weights, state, *batch, np.float32(0), penalty)[2])
                for batch in self._checks
            ]
            checked.append((np.mean(errors), weights))
        if not np.isfinite(checked[-1][0]):
            raise UserError("training diverged. Try a lower --learning-rate.")
        best = int(np.argmin([error for error, _ in checked]))
        if not checked[best][0] < _CLEARLY_BETTER * checked[-1][0]:
            best = _CHECKS - 1
        self._useful_share = (best + 1) / _CHECKS
        chosen: Weights = jax.device_get(checked[best][1])
        return chosen

    def settled(self, weights: Weights, int8: bool) -> Weights:
        """Fix what was measured batch by batch: normalisation and, for int8, ranges."""
        if not int8 and not any("gain" in layer for layer in weights.values()):
            return weights

        def observe(weights: Weights, batch: Any) -> Weights:
            layers = JaxLayers(weights)
            self._model.forward(layers, batch)
            needed = ("mean", "deviation", *(("input", "output") if int8 else ()))
            return {n: {k: own[k] for k in needed if k in own} for n, own in layers.seen.items()}

        rows = self._random.integers(len(self._wanted["known"]), size=_CALIBRATION_ROWS)
        seen = jax.device_get(jax.jit(observe)(weights, self._draw(rows, self._random, True)))
        weights = compression.folded(weights, seen)
        return compression.with_grids(weights, seen) if int8 else weights

    def _learn_from(self, task: Task) -> None:
        self._draw = self._model.sampler(task.training)
        self._wanted = _wanted(task, task.training, self._goal, self._teach)
        self._batches = self._shuffled(len(task.training))

    def _shuffled(self, count: int) -> Iterator[Ints]:
        size = self._settings.batch
        while True:
            yield from np.resize(self._random.permutation(count), (-(-count // size), size))

    def _one_step(
        self, weights: Weights, state: Any, batch: Any, wanted: Any, rate: Tensor, sparsity: Tensor
    ) -> tuple[Weights, Any, Tensor]:
        def loss(weights: Weights) -> tuple[Tensor, Tensor]:
            exits, total = self._model.forward(JaxLayers(weights), batch)
            for scores in exits:
                own, error = self._losses(scores, wanted)
                total += own / len(exits)
            for layer in weights.values() if self._settings.prune else ():
                total += sparsity * compression.strengths(layer).sum() if "mask" in layer else 0
            return total, error

        gradients, error = jax.grad(loss, has_aux=True)(weights)
        changes, state = self._optimiser.update(gradients, state, weights)
        return jax.tree.map(lambda old, change: old + rate * change, weights, changes), state, error

    def _losses(self, scores: Tensor, wanted: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the loss, and the error to judge by: squared, so that boldness costs little."""
        known, soft, heat = wanted["known"], wanted.get("soft"), self._settings.temperature
        if self._goal.output.classes is None:
            truth, guess = wanted["answers"][:, None], scores
            task = jnp.square(scores - truth)[:, 0]
            imitation = 0 if soft is None else jnp.square(scores - soft)[:, 0]
        else:
            truth = jax.nn.one_hot(wanted["answers"], scores.shape[1])
            guess = jax.nn.softmax(scores)
            task, imitation = -(truth * jax.nn.log_softmax(scores)).sum(axis=1), 0
            if soft is not None:
                theirs, ours = jax.nn.log_softmax(soft / heat), jax.nn.log_softmax(scores / heat)
                imitation = heat**2 * (jnp.exp(theirs) * (theirs - ours)).sum(axis=1)
                soft = jnp.exp(soft)
        truth = truth if soft is None else jnp.where(known[:, None], truth, soft)
        losses = task * known + self._settings.distil_weight * imitation
        errors, weights = jnp.square(guess - truth).mean(axis=1), wanted.get("weights", 1)
        return (losses * weights).mean(), (errors * weights).mean()


def _wanted(
    task: Task, table: FeatureTable, goal: Goal, teach: Teach | None
) -> dict[str, NDArray[Any]]:
    """Return each row's answer, whether it has one, its weight, and what the teacher says."""
    known = np.zeros(len(table), bool) if table.target is None else np.isfinite(table.target)
    answers = np.zeros(len(table), np.float32)
    if known.any():
        given = task.answers(table if known.all() else table.take(known))
        answers[known] = (given - goal.centre) / goal.spread
    wanted: dict[str, NDArray[Any]] = {"known": known, "answers": answers}
    if task.classes is not None:
        wanted["answers"] = answers.astype(np.int32)
        if (weights := task.weights(wanted["answers"][known])) is not None:
            wanted["weights"] = np.ones(len(table), np.float32)
            wanted["weights"][known] = weights
    if teach:
        wanted["soft"] = ((teach(table) - goal.centre) / goal.spread).astype(np.float32)
    return wanted


def _some(wanted: dict[str, NDArray[Any]], rows: Ints) -> dict[str, NDArray[Any]]:
    return {name: values[rows] for name, values in wanted.items()}
