"""From recordings to a scored bundle."""

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline, PipelineLike
from thinwire.factoring.neural.kinds import prepare_pipeline
from thinwire.factoring.offload.exits import learning_pipeline, train_exits
from thinwire.factoring.splitting.flash import with_flash, within_flash
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.targets.each import Each
from thinwire.factoring.tolerance.calibration import calibrated_for
from thinwire.factoring.tolerance.savings import advised
from thinwire.factoring.training.scores import training_report
from thinwire.factoring.training_task import Task, prepare_task
from thinwire.operators.errors import UserError, suggest
from thinwire.recordings.recording import RecordingsLike

KINDS = {
    "xgboost": "training.boosting:train_xgboost",
    "forest": "training.sklearn_models:train_forest",
    "tree": "training.sklearn_models:train_tree",
    "linear": "training.sklearn_models:train_linear",
    "mlp": "neural.kinds:train_mlp",
    "lstm": "neural.kinds:train_lstm",
    "conv": "neural.kinds:train_conv",
    "ppr": "neural.kinds:train_ppr",
}
"""For each kind of model, the function in this package that turns a `Task` into a bundle.

It is imported only when used. Its bundle's classes are the task's, in order.
"""


def train(
    pipeline: PipelineLike,
    recordings: RecordingsLike,
    *,
    model: str = "xgboost",
    test: RecordingsLike | None = None,
    holdout: str = "time",
    predict: str | None = None,
    seed: int = 0,
    exits: bool = False,
    flash: str | int | None = None,
    **settings: Any,
) -> Bundle:
    """Train a model and split it. Its scores are in `bundle.cloud.report["training"]`.

    Rows are held out in blocks of "time" or by "site"; `test` replaces the test part. `predict`
    is "classes" or "number", and by default follows the target. `settings` go to the kind.
    `exits` stands for `offload = "learnt"`, with which a network gets early exits, and `flash`
    for the key of that name.
    """
    holding = {"test": test, "holdout": holdout, "predict": predict, "seed": seed}
    pipeline = learning_pipeline(with_flash(pipeline, flash), model, exits)
    if len(pipeline.recording.targets) > 1:
        each = each_target(pipeline, recordings, model, settings)
        return each.train(train, model=model, **holding, **settings)
    fit, task, recorded = prepare(pipeline, recordings, model, settings, **holding)
    bundle = advised(calibrated_for(task, within_flash(fit(task))), recorded)
    bundle.cloud.report["training"] = {"model": model} | training_report(task, bundle)
    return bundle


def each_target(
    pipeline: Pipeline, recordings: RecordingsLike, model: str, settings: Mapping[str, Any]
) -> Each:
    """Return what trains a kind for each of several targets."""
    check_kind(model)
    is_network = KINDS[model].startswith("neural.")
    windowed = prepare_pipeline(pipeline, model, settings) if is_network else pipeline
    return Each(pipeline, windowed, recordings)


def check_kind(model: str) -> None:
    """Refuse a kind of model that there is not."""
    if model not in KINDS:
        raise UserError(
            f'--model: expected one of {", ".join(KINDS)}, got "{model}".{suggest(model, KINDS)}'
        )


def trainer(model: str, pipeline: Pipeline) -> "partial[Bundle]":
    """Return the function that turns a `Task` and settings into a kind's bundle."""
    if pipeline.offload.is_learnt:
        return partial(train_exits, kind=model)
    return partial(resolve_name(f"thinwire.factoring.{KINDS[model]}"))


def prepare(
    pipeline: PipelineLike,
    recordings: RecordingsLike,
    model: str,
    settings: Mapping[str, Any],
    **holding: Any,
) -> tuple["partial[Bundle]", Task, FeatureTable]:
    """Return the function that trains a kind, its task, and the rows to measure bytes on."""
    check_kind(model)
    pipeline = learning_pipeline(pipeline, model, exits=False)
    fit = partial(trainer(model, pipeline), **settings)
    if KINDS[model].startswith("neural."):
        pipeline = prepare_pipeline(pipeline, model, settings)
    task = prepare_task(pipeline, recordings, **holding)
    assert task.framed is not None
    return fit, task, task.framed
