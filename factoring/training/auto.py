"""The default model: linear or boosted trees, whichever does better on the validation rows."""

from contextlib import suppress
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import measure_bytes
from thinwire.factoring.splitting.flash import too_large
from thinwire.factoring.training.boosting import train_xgboost
from thinwire.factoring.training.scores import validation_error
from thinwire.factoring.training.sklearn_models import train_linear
from thinwire.factoring.training_task import Task
from thinwire.operators.errors import UserError

TIED_POINTS = 0.005
TIED_RMSE_SHARE = 0.01
SAMPLE_ROWS = 5000
_HOPELESS_TIES = 10
"""A linear model of a sample that is behind by this many ties is not fitted to all rows."""


def train_auto(task: Task) -> Bundle:
    """Return the better bundle or, if they tie, the one that costs less wire.

    Its report has `candidates`, the winner first.
    """
    bundles: dict[str, Bundle] = {}
    errors: dict[str, float] = {}

    def enter(kind: str, bundle: Bundle) -> None:
        bundles[kind], errors[kind] = bundle, validation_error(task, bundle)

    def fitting() -> list[str]:
        return [kind for kind in bundles if not too_large(bundles[kind])] or [*bundles]

    def is_within(kind: str, ties: int) -> bool:
        least = min(errors[it] for it in fitting())
        tie = TIED_POINTS if task.classes else TIED_RMSE_SHARE * least
        return errors[kind] <= least + ties * tie

    # Only logistic regression is slow enough to be worth trying on a sample.
    sampled = task.sampled(SAMPLE_ROWS) if task.classes else task
    enter("linear", train_linear(sampled))
    # With very few rows, trees find nothing to split on.
    with suppress(UserError):
        enter("xgboost", train_xgboost(task))
    if sampled is not task and is_within("linear", _HOPELESS_TIES):
        enter("linear", train_linear(task))

    tied = [kind for kind in fitting() if is_within(kind, 1)]
    framed = task.training if task.framed is None else task.framed
    wires = {k: measure_bytes(bundles[k], framed)["bytes"]["wire"] for k in tied if len(tied) > 1}
    best = min(tied, key=lambda kind: (wires.get(kind, 0), errors[kind]))
    candidates: list[dict[str, Any]] = [
        {
            "model": kind,
            "validation": 1 - errors[kind] if task.classes else errors[kind],
            "wire": wires.get(kind),
        }
        for kind in sorted(bundles, key=lambda kind: kind != best)
    ]
    bundles[best].cloud.report["candidates"] = candidates
    return bundles[best]
