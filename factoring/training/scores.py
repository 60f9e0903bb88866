"""Scoring a bundle on held-out rows, through the encoders and head that will be deployed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import Predictor, spread
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.cautions import Evidence, conflicts, label_cautions, score_cautions
from thinwire.factoring.training.folds import Fold
from thinwire.factoring.training.uncertainty import score_interval
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Floats
from thinwire.operators.features.spec import Feature, needed_channels
from thinwire.operators.models.interfaces import Outcome

MAX_SILENT_CELLS = 2_000_000
"""With many devices, each is silenced on an even sample of the test rows."""
MAX_DEAD_CELLS = 500_000
"""Likewise for channels."""
MAX_TEACHER_ROWS = 5000


def outcome_of(bundle: Bundle, table: FeatureTable, silent: Collection[str] = ()) -> Outcome:
    """Return what the cloud would predict for each row."""
    stacked = bundle.partials(table.values, silent)
    stacked = bundle.with_history(stacked, table.site_index, table.ticks)
    return bundle.predict(stacked, table.ticks)


def predictions(bundle: Bundle, table: FeatureTable, silent: Collection[str] = ()) -> NDArray[Any]:
    """Return a number or a class index for each row."""
    return outcome_of(bundle, table, silent).prediction


def row_errors(task: Task, predicted: NDArray[Any], answers: NDArray[Any]) -> Floats:
    """Return each row's squared error, or 1 for a wrong class."""
    errors = predicted != answers if task.classes else np.square(predicted - answers)
    return np.asarray(errors, np.float64)


def validation_errors(task: Task, bundle: Bundle) -> Floats:
    """Return the `row_errors` that choices are made by, which follow the class weights."""
    answers = task.answers(task.validation)
    errors = row_errors(task, predictions(bundle, task.validation), answers)
    return errors if (weights := task.weights(answers)) is None else errors * weights


def validation_error(task: Task, bundle: Bundle) -> float:
    """Return the RMSE, or the weighted share of wrong classes."""
    return float(validation_errors(task, bundle).mean() ** (1 if task.classes else 0.5))


def score(task: Task, predicted: NDArray[Any], answers: NDArray[Any]) -> float:
    """Return the accuracy, or the RMSE where a number is predicted."""
    if task.classes is None:
        return float(np.sqrt(np.square(predicted - answers).mean()))
    return float((predicted == answers).mean())


def teacher_scores(task: Task, teach: Callable[[FeatureTable], Floats]) -> dict[str, float | None]:
    """Return a teacher's `score` on the validation rows that have a target, and a `guess`'s."""
    table = task.validation
    if table.target is None or not np.isfinite(table.target).any():
        return {"score": None, "guess": None}
    known = np.flatnonzero(np.isfinite(table.target))
    table = table.take(known[spread(len(known), MAX_TEACHER_ROWS)])
    answers, said = task.answers(table), teach(table)
    guess = np.full(len(answers), _guess(task, answers[answers >= 0] if task.classes else answers))
    predicted = said.argmax(axis=1) if task.classes else said[:, 0]
    return {"score": score(task, predicted, answers), "guess": score(task, guess, answers)}


def training_report(
    task: Task, bundle: Bundle, refitted: Bundle | None = None, folds: Sequence[Fold] = ()
) -> dict[str, Any]:
    """Return the scores of a bundle whose classes are the task's, as plain JSON values.

    `refitted` is its model fitted to all rows, which only a test recording of its own can score.
    With `folds`, every row is a test row.
    """
    evidence, final = Evidence(task), refitted or bundle
    if folds:
        task = replace(task, test=task.whole().training)
    tested = folds or [Fold(final if task.has_own_test else bundle, task.test)]
    parts = {"training": task.training, "validation": task.validation, "test": task.test}
    answers = {name: task.answers(table) for name, table in parts.items()}
    outcome = _joined([outcome_of(*fold) for fold in tested])
    interval = score_interval(task, row_errors(task, outcome.prediction, answers["test"]))
    by_class = _by_class(task, answers, outcome, evidence)
    devices = {device: (device, None) for device in final.devices}
    report = {
        "metric": "rmse" if task.classes is None else "accuracy",
        "validation": score(task, predictions(bundle, task.validation), answers["validation"]),
        "test": score(task, outcome.prediction, answers["test"]),
        "interval": interval if evidence.is_enough else None,
        **{key: _overall(by_class, key) for key in ("f1", "auc")},
        "baseline": _baseline(task, answers["test"]),
        "silent": _without(task, tested, devices, MAX_SILENT_CELLS),
        "dead_channels": _without(task, tested, _channels(final), MAX_DEAD_CELLS),
        "classes": by_class,
        "class_weights": task.class_weights,
        "unknown_class_rows": int((answers["test"] < 0).sum()) if task.classes else 0,
        "conflicts": (conflicting := conflicts(task)),
        "stretches": evidence.stretches,
        "holdout": task.holdout,
        "folds": len(folds),
        "refitted": refitted is not None,
        "rows": {name: len(table) for name, table in parts.items()},
        "left_out": task.left_out,
    }
    teacher = bundle.cloud.report.get("network", {}).get("teacher")
    # Where both cannot tell, the count of stretches is the better reason, and comes later.
    cautions = (*score_cautions(report, teacher), *evidence.cautions())
    report["cautions"] = dict([*cautions, *label_cautions(task, conflicting)])
    return task.amended(report, tested[0].bundle)


def _joined(outcomes: list[Outcome]) -> Outcome:
    chances = [it.probabilities for it in outcomes if it.probabilities is not None]
    predicted = np.concatenate([it.prediction for it in outcomes])
    return Outcome(predicted, np.concatenate(chances, axis=1) if chances else None)


def _channels(bundle: Bundle) -> dict[str, tuple[str, str | None]]:
    """Return each channel that is not all that its device has, with that device."""
    return {
        channel: (device, channel)
        for device in bundle.devices
        if len(needed := needed_channels(bundle.parts[device].features)) > 1
        for channel in sorted(needed)
    }


def _without(
    task: Task, tested: Sequence[Fold], losses: Mapping[str, tuple[str, str | None]], cells: int
) -> dict[str, float]:
    """Return the test score after each loss, of a device or of one of its channels."""
    if not losses:
        return {}
    every = -(-len(task.test) * len(losses) // cells)
    answers = np.concatenate([task.answers(rows)[::every] for _, rows in tested])
    predicted: dict[str, list[NDArray[Any]]] = {name: [] for name in losses}
    for bundle, rows in tested:
        predict = Predictor(bundle, rows, np.arange(0, len(rows), every))
        for name, (device, channel) in losses.items():
            predicted[name].append(predict(device if device in bundle.devices else None, channel))
    return {name: score(task, np.concatenate(own), answers) for name, own in predicted.items()}


def _guess(task: Task, answers: NDArray[Any]) -> float:
    return float(np.bincount(answers).argmax() if task.classes else answers.mean())


def _baseline(task: Task, answers: NDArray[Any]) -> dict[str, Any]:
    """The best of the guesses that need no model."""
    guess = np.full(len(answers), _guess(task, task.answers(task.training)))
    guessed = {"the commonest class" if task.classes else "the training mean": guess}
    if (current := _current_target(task)) is not None:
        guessed["no change"] = np.where(np.isfinite(current), current, guess)
    scores = {name: score(task, own, answers) for name, own in guessed.items()}
    name = (min if task.classes is None else max)(scores, key=scores.__getitem__)
    return {"name": name, "test": scores[name]}


def _current_target(task: Task) -> NDArray[Any] | None:
    """For a forecast of one of the channels, its answer at the tick itself."""
    table, target = task.test, str(task.test.pipeline.recording.target).casefold()
    for name, feature in table.features.items():
        if name.casefold() == target and feature == Feature(name, name):
            known = np.isfinite(table.values[name])
            current = np.full(len(table), np.nan)
            current[known] = task.answers(replace(table, target=table.values[name][known]))
            return current
    return None


def _by_class(
    task: Task, answers: dict[str, NDArray[Any]], outcome: Outcome, evidence: Evidence
) -> list[dict[str, Any]]:
    figures, stretches = [], evidence.by_class.tolist() if task.classes else []
    for index, label in enumerate(task.classes or ()):
        rows = {part: int((own == index).sum()) for part, own in answers.items()}
        chosen, true = outcome.prediction == index, answers["test"] == index
        right, said = int((chosen & true).sum()), int(chosen.sum())
        chances = None if outcome.probabilities is None else outcome.probabilities[index]
        figures.append(
            {
                "class": label,
                "rows": rows,
                "stretches": stretches[index],
                "recall": right / rows["test"] if rows["test"] else None,
                "precision": right / said if said else None,
                "f1": 2 * right / (said + rows["test"]) if rows["test"] else None,
                "auc": None if chances is None else _auc(chances, true),
            }
        )
    return figures


def _auc(chances: NDArray[Any], true: Bools) -> float | None:
    """The chance that a row of the class is ranked above a row of another. Ties count half."""
    own, others = chances[true], np.sort(chances[~true])
    if not len(own) or not len(others):
        return None
    below = others.searchsorted(own) + others.searchsorted(own, "right")
    return float(below.mean() / (2 * len(others)))


def _overall(by_class: list[dict[str, Any]], key: str) -> float | None:
    """The figure of the rarer of two classes, or the mean over more."""
    if len(by_class) == 2:
        by_class = [min(reversed(by_class), key=lambda own: own["rows"]["training"])]
    known = [own[key] for own in by_class if own[key] is not None]
    return float(np.mean(known)) if known else None
