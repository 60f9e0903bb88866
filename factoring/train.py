"""From recordings to a scored bundle."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline, PipelineLike
from thinwire.factoring.anomaly.task import prepare_healthy
from thinwire.factoring.neural.kinds import prepare_pipeline
from thinwire.factoring.offload.exits import learning_pipeline, train_exits
from thinwire.factoring.splitting.flash import too_large, with_flash, within_flash
from thinwire.factoring.targets.each import Each
from thinwire.factoring.tolerance.calibration import calibrated_for
from thinwire.factoring.tolerance.savings import advised
from thinwire.factoring.training.folds import Fold, cross_validated
from thinwire.factoring.training.scores import training_report
from thinwire.factoring.training_task import ClassWeights, Task, Trained, prepare_task
from thinwire.operators.errors import UserError, suggest
from thinwire.recordings.recording import RecordingsLike

KINDS = {
    "auto": "training.auto:train_auto",
    "xgboost": "training.boosting:train_xgboost",
    "forest": "training.sklearn_models:train_forest",
    "tree": "training.sklearn_models:train_tree",
    "linear": "training.sklearn_models:train_linear",
    "anomaly": "anomaly.detector:train_detector",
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
    model: str = "auto",
    test: RecordingsLike | None = None,
    holdout: str = "auto",
    predict: str | None = None,
    class_weights: ClassWeights = None,
    refit: bool = True,
    seed: int = 0,
    exits: bool = False,
    flash: str | int | None = None,
    **settings: Any,
) -> Bundle:
    """Train a model and split it. Its scores are in `bundle.cloud.report["training"]`.

    `holdout` says which rows are held out, and `test` replaces the test part. With `refit`, the
    model then learns from all rows but those of `test`. `predict` is "classes" or "number", and by
    default follows the target. `class_weights` is "balanced", or a weight for some classes.
    `exits` stands for `offload = "learnt"`, with which a network gets early exits, and `flash`
    for the key of that name. `settings` go to the kind, as `false_alarms` does to "anomaly".
    """
    holding: dict[str, Any] = {"test": test, "holdout": holdout, "predict": predict, "seed": seed}
    holding["class_weights"] = class_weights
    pipeline = learning_pipeline(with_flash(pipeline, flash), model, exits)
    if len(pipeline.recording.targets) > 1:
        each = each_target(pipeline, recordings, model, settings)
        return each.train(train, model=model, refit=refit, **holding, **settings)
    fit, task = prepare(pipeline, recordings, model, settings, **holding)
    chosen = fit(task)
    folds = (
        [] if holdout in ("time", "blocks") or model == "anomaly" else cross_validated(task, chosen)
    )
    return finished(task, chosen, model, refit, folds)


def each_target(
    pipeline: Pipeline, recordings: RecordingsLike, model: str, settings: Mapping[str, Any]
) -> Each:
    """Return what trains a kind for each of several targets."""
    check_kind(model)
    if model == "anomaly":
        raise UserError(
            f"{pipeline.origin}: recording.target: an anomaly detector is scored on one column of "
            "labels. Name one, or remove the key."
        )
    is_network = KINDS[model].startswith("neural.")
    windowed = prepare_pipeline(pipeline, model, settings) if is_network else pipeline
    return Each(pipeline, windowed, recordings)


def finished(
    task: Task,
    chosen: Bundle,
    model: str,
    refit: bool,
    folds: Sequence[Fold] = (),
    is_allowed: Callable[[Bundle], bool] = lambda _: True,
) -> Bundle:
    """Fit a chosen model again to all rows, calibrate it, and give it its scores.

    The chosen one stays if the new one is not allowed, or is too large for a node.
    """
    assert task.framed is not None
    refitted = None
    if refit and isinstance(chosen, Trained):
        refitted = calibrated_for(task, chosen.again(task.whole()))
        if too_large(refitted) or not is_allowed(refitted):
            refitted = None
    # A plain bundle lets go of the rows that a trained one keeps.
    plain = Bundle(chosen.pipeline, chosen.parts, chosen.cloud)
    bundle = advised(refitted or calibrated_for(task, within_flash(plain)), task.framed)
    model = kind_of(chosen, model)
    choice = {"model": model, "candidates": chosen.cloud.report.pop("candidates", [])}
    bundle.cloud.report["training"] = choice | training_report(task, chosen, refitted, folds)
    return bundle


def kind_of(bundle: Bundle, model: str) -> str:
    """Return the kind of model that was asked for or, for "auto", the one that it chose."""
    candidates = bundle.cloud.report.get("candidates")
    return str(candidates[0]["model"]) if candidates else model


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
) -> tuple["partial[Bundle]", Task]:
    """Return the function that trains a kind, and its task."""
    check_kind(model)
    pipeline = learning_pipeline(pipeline, model, exits=False)
    fit = partial(trainer(model, pipeline), **settings)
    if model == "anomaly":
        return fit, prepare_healthy(pipeline, recordings, **holding)
    if KINDS[model].startswith("neural."):
        pipeline = prepare_pipeline(pipeline, model, settings)
    return fit, prepare_task(pipeline, recordings, **holding)
