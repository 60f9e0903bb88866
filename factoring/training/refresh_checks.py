"""What a refreshed model must show before it is offered for rollout."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.neural.teacher import soft_labels
from thinwire.factoring.offload.answering import exit_inputs
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.scores import score
from thinwire.factoring.training_task import Task
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label
from thinwire.operators.offload.policy import Signals

LEAST_ROWS = 30
"""Fewer held-out rows than this cannot carry a comparison alone."""
_LEAST_CLASS_SHARE = 0.2
"""Of the share that a class had in training. A teacher's mistakes alone can give it some."""
_LEAST_SPREAD_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Check:
    """The current and the refreshed model on the same held-out rows."""

    recording: str
    against: str
    rows: int
    current: float
    refreshed: float
    allowed_loss: float
    passed: bool

    def plain(self) -> dict[str, Any]:
        return asdict(self)


def answers_of(model: Bundle, table: FeatureTable, classes: Sequence[Label] | None) -> NDArray[Any]:
    """Return a model's number for each row, or its index in `classes`."""
    soft = soft_labels(model, table, classes)
    return soft[:, 0] if classes is None else soft.argmax(axis=1)


def _as_deployed(model: Bundle, task: Task) -> NDArray[Any]:
    """Return the answers for the test rows, a node's exits giving those that it would keep."""
    answers = answers_of(model, task.test, task.classes)
    if model.answering is None or (exits := model.answering.exits) is None:
        return answers
    own, offloaded = exits.decide(exit_inputs(model.inputs[0], task.test), Signals())
    return np.where(offloaded, answers, own.prediction)


def compare(
    task: Task,
    models: tuple[Bundle, Bundle],
    measured: NDArray[Any],
    is_new: NDArray[Any],
    max_forgetting: float,
) -> list[Check]:
    """Score the current and the refreshed model on the test rows, of which some are `measured`."""
    wanted = task.answers(task.test)
    given = [_as_deployed(model, task) for model in models]
    scale = 1.0 if task.classes else float(task.answers(task.training).std())
    checks = []
    for name, own, allowed in (("new", is_new, 0.0), ("old", ~is_new, max_forgetting * scale)):
        kinds = {"targets": own & measured}
        if kinds["targets"].sum() < LEAST_ROWS:
            kinds["teacher"] = own & ~measured
        for against, rows in kinds.items():
            if count := int(rows.sum()):
                current, refreshed = (score(task, each[rows], wanted[rows]) for each in given)
                loss = current - refreshed if task.classes else refreshed - current
                passed = loss <= allowed
                checks.append(Check(name, against, count, current, refreshed, allowed, passed))
    return checks


def refuse_forgetting(bundle: Bundle, task: Task, measured: NDArray[Any], has_old: bool) -> None:
    """Refuse rows that show only a part of what the current model knows.

    `measured` marks the training rows that have a target.
    """
    before, answers = bundle.cloud.report["training"], task.answers(task.training)
    advice = "Give more of the" if has_old else "Add the"
    advice += " recordings that it was trained on with --data, or record for longer."
    if task.classes is None:
        # The error of a guess that needs no model is about the target's deviation, or less.
        if not has_old and answers.std() < _LEAST_SPREAD_SHARE * before["baseline"]["test"]:
            raise UserError(
                f"the target varies by only {answers.std():.3g} in the new recording, against "
                f"{before['baseline']['test']:.3g} before, so the model would forget the rest of "
                f"its range. {advice}"
            )
        return
    counts = [np.bincount(own, minlength=len(task.classes)) for own in (answers, answers[measured])]
    shares = np.max([own / max(own.sum(), 1) for own in counts], axis=0)
    earlier = np.array([own["rows"]["training"] for own in before["classes"]])
    # With the old rows there, a class is rarer only because the new ones are many.
    least = 0 if has_old else _LEAST_CLASS_SHARE * earlier / earlier.sum()
    if lacking := [f'"{task.classes[index]}"' for index in np.flatnonzero(shares <= least)]:
        listed = ", ".join(lacking[:8]) + f" and {len(lacking) - 8} more" * (len(lacking) > 8)
        raise UserError(
            f"the recording shows little or nothing of {listed}, which the model would forget. "
            + advice
        )
