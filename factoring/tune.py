"""The fewest bytes for the accuracy that is needed.

Besides the keys that `train` gives it, a tuned bundle's report has `tuning`:

    max_loss, max_wire, max_bytes   the goal. All but one are None
    metric                "accuracy" or "rmse"
    chosen                the index of this bundle among the trials
    trials                in the order tried, the untuned model first:
        settings      such as `bins`
        devices       the devices that it needs, and `features`, how many they use
        scout         whether it learnt from only a sample of the training rows
        validation    `score`, `loss`, `loss_bound`, `wire` and `payload`: what decides
        test          `score`, and bytes a prediction: `wire`, `body` and `payload`
        frontier      whether every other trial, in validation, sends more or scores worse
    failures              settings that gave no model, each with its `cause`
    untuned               its `bytes` and `silent` scores on the test rows
    loss                  this bundle's, on the test rows

Bytes are those of frames of the whole recording, but for the `test` bytes when the test rows are a
recording of their own. Trials have not been fitted again to all rows.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import PipelineLike
from thinwire.factoring.measure import measure_bytes
from thinwire.factoring.offload.exits import learning_pipeline
from thinwire.factoring.splitting.flash import stored_bytes, with_flash
from thinwire.factoring.train import check_kind, each_target, finished, kind_of, prepare, trainer
from thinwire.factoring.training.boosting import boost_once
from thinwire.factoring.training.scores import predictions, score, training_report
from thinwire.factoring.training_task import ClassWeights, Task
from thinwire.factoring.tuning.detectors import WidthSpace
from thinwire.factoring.tuning.features import sent_features
from thinwire.factoring.tuning.networks import NetworkSpace, with_one_teacher
from thinwire.factoring.tuning.search import Limit, Search, Space, Trial
from thinwire.factoring.tuning.trees import FeatureSpace, TreeSpace
from thinwire.operators.errors import UserError
from thinwire.recordings.recording import RecordingsLike

_USUAL_TRIALS = 20


def tune(
    pipeline: PipelineLike,
    recordings: RecordingsLike,
    *,
    model: str = "auto",
    max_loss: float | None = None,
    max_wire: float | None = None,
    max_bytes: float | None = None,
    test: RecordingsLike | None = None,
    holdout: str = "auto",
    predict: str | None = None,
    class_weights: ClassWeights = None,
    refit: bool = True,
    seed: int = 0,
    exits: bool = False,
    flash: str | int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Bundle:
    """Search for a smaller model than `train` gives, whose options this shares.

    `max_loss` asks for the fewest wire bytes within that loss of accuracy (0.01 is one point)
    or rise of RMSE (0.01 is 1%). `max_wire` asks for the best score within that many wire bytes a
    prediction, and `max_bytes` within that many of payload. `progress` is called with the models
    trained and a guess at their total.
    """
    goal = _goal(max_loss, max_wire, max_bytes)
    check_kind(model)
    pipeline = learning_pipeline(with_flash(pipeline, flash), model, exits)
    holding: dict[str, Any] = {"test": test, "holdout": holdout, "predict": predict, "seed": seed}
    holding["class_weights"] = class_weights
    if len(pipeline.recording.targets) > 1:
        limits = {"max_loss": max_loss, "max_wire": max_wire, "max_bytes": max_bytes}
        each = each_target(pipeline, recordings, model, settings)
        options = limits | holding | settings
        return each.tune(tune, model=model, refit=refit, progress=progress, **options)
    train, task = prepare(pipeline, recordings, model, settings, **holding)
    assert task.framed is not None
    counter = count()

    def advance(*_: object) -> None:
        if progress:
            done = next(counter)
            progress(done, max(done + 2, _USUAL_TRIALS))

    advance()
    untuned, train = with_one_teacher(task, train)
    if (kind := kind_of(untuned, model)) != model:
        train = trainer(kind, task.training.pipeline)
    space = _space(kind, task, train, untuned, goal.size)
    search = Search(task, task.framed, space, goal, advance)
    best = search.run(untuned)
    if best is None:
        raise _nothing_fits(goal, search.trials)
    tuning = {"max_loss": max_loss, "max_wire": max_wire, "max_bytes": max_bytes}
    tuning |= _report(search, best)
    candidates = untuned.cloud.report.pop("candidates", [])

    def fits(bundle: Bundle) -> bool:
        return bool(bundle.cloud.report["bytes"][goal.size] <= goal.max_bytes)

    bundle = finished(task, best.fitted, kind, refit, is_allowed=fits)
    bundle.cloud.report["training"]["candidates"] = candidates
    bundle.cloud.report["tuning"] = tuning
    return bundle


def _goal(max_loss: float | None, max_wire: float | None, max_bytes: float | None) -> Limit:
    limits = {"--max-loss": max_loss, "--max-wire": max_wire, "--max-bytes": max_bytes}
    given = {name: limit for name, limit in limits.items() if limit is not None}
    if len(given) != 1:
        got = " and ".join(given) or "none"
        raise UserError(f"expected one of --max-loss, --max-wire and --max-bytes, got {got}.")
    ((name, limit),) = given.items()
    if max_loss is not None:
        if not 0 <= limit < 1:
            raise UserError(
                f"--max-loss: expected a fraction from 0 up to 1, got {limit:g}. "
                "One point of accuracy, or 1% more RMSE, is 0.01."
            )
        return Limit(max_loss=limit)
    if not 0 < limit < inf:
        raise UserError(f"{name}: expected a number above 0, got {limit:g}.")
    return Limit(max_bytes=limit, size="wire" if max_bytes is None else "payload")


def _space(
    model: str, task: Task, train: "partial[Bundle]", untuned: Bundle, size: str
) -> Space[Any]:
    if model == "anomaly":
        return WidthSpace(task, train)
    if model == "linear":
        return FeatureSpace(task, train, untuned, size)
    if model in ("xgboost", "forest", "tree"):
        return TreeSpace(task, boost_once if model == "xgboost" else train, untuned, size)
    return NetworkSpace(task, train, untuned, size)


def _nothing_fits(goal: Limit, trials: list[Trial]) -> UserError:
    if met := [it.bundle for it in trials if goal.admits(it)]:
        needed = min(max(map(stored_bytes, it.parts.values())) for it in met)
        return UserError(
            f"flash: of the models within the limit, the smallest needs {needed:,} bytes on one "
            "node. Allow that much, or loosen the limit."
        )
    least = min(trials, key=lambda trial: trial.sent)
    report = least.bundle.cloud.report
    header = least.sent - report["bytes"]["body"]
    advice = "Allow more bytes."
    if header > least.sent / 3:
        advice = "Allow more bytes, or raise max_delay so that more ticks share a header."
    if least.bundle.pipeline.heartbeat_ticks:
        advice = "Allow more bytes, or raise tolerance or heartbeat so that devices speak less."
    return UserError(
        f"--max-{'wire' if goal.size == 'wire' else 'bytes'}: no model fits in {goal.max_bytes:g} "
        f"{goal.size} bytes a prediction. The least found is {least.sent + 0.005:.2f}, from "
        f"{', '.join(least.bundle.devices)}. Of that, {header:.2f} is headers, in "
        f"{report['frame_ticks']}-tick frames. {advice}"
    )


def _report(search: Search[Any], best: Trial) -> dict[str, Any]:
    """Score every trial on the test rows, now that the choice is made."""
    task, trials = search.task, search.trials
    sent = [
        (measure_bytes(it.bundle, task.test) if task.has_own_test else it.bundle.cloud.report)[
            "bytes"
        ]
        for it in trials
    ]
    rows = [_row(search, trial, own) for trial, own in zip(trials, sent, strict=True)]
    untuned = training_report(task, trials[0].bundle)
    before, after = untuned["test"], rows[trials.index(best)]["test"]["score"]
    return {
        "metric": untuned["metric"],
        "chosen": trials.index(best),
        "trials": rows,
        "failures": search.failures,
        "untuned": {"bytes": sent[0], "silent": untuned["silent"]},
        "loss": before - after if task.classes else (after - before) / max(before, 1e-15),
    }


def _row(search: Search[Any], trial: Trial, sent: dict[str, Any]) -> dict[str, Any]:
    task, bundle = search.task, trial.bundle
    validation, test = (
        score(task, predictions(bundle, table), task.answers(table))
        for table in (task.validation, task.test)
    )
    beaten = any(
        (other.sent, other.loss) < (trial.sent, trial.loss) and other.loss <= trial.loss
        for other in search.trials
    )
    return {
        "settings": {} if trial.settings is None else search.space.describe(trial.settings),
        "devices": list(bundle.devices),
        "features": len(sent_features(bundle)),
        "scout": trial.scout,
        "validation": {
            "score": validation,
            "loss": trial.loss,
            "loss_bound": trial.loss_bound,
            **{key: bundle.cloud.report["bytes"][key] for key in ("wire", "payload")},
        },
        "test": {"score": test, **{key: sent[key] for key in ("wire", "body", "payload")}},
        "frontier": not beaten,
    }
