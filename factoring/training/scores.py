"""Scoring a bundle on held-out rows, through the encoders and head that will be deployed."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import Predictor
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training_task import Task
from thinwire.operators.features.spec import Feature, needed_channels

MAX_SILENT_CELLS = 2_000_000
"""With many devices, each is silenced on an even sample of the test rows."""
MAX_DEAD_CELLS = 500_000
"""Likewise for channels."""


def predictions(bundle: Bundle, table: FeatureTable, silent: Collection[str] = ()) -> NDArray[Any]:
    """Return a number or a class index for each row."""
    stacked = bundle.partials(table.values, silent)
    stacked = bundle.with_history(stacked, table.site_index, table.ticks)
    return bundle.predict(stacked, table.ticks).prediction


def score(task: Task, predicted: NDArray[Any], answers: NDArray[Any]) -> float:
    """Return the accuracy, or the RMSE where a number is predicted."""
    if task.classes is None:
        return float(np.sqrt(np.square(predicted - answers).mean()))
    return float((predicted == answers).mean())


def training_report(task: Task, bundle: Bundle) -> dict[str, Any]:
    """Return the scores of a bundle whose classes are the task's, as plain JSON values."""
    parts = {"training": task.training, "validation": task.validation, "test": task.test}
    answers = {name: task.answers(table) for name, table in parts.items()}
    every = -(-len(task.test) * len(bundle.devices) // MAX_SILENT_CELLS)
    predict = Predictor(bundle, task.test, np.arange(0, len(task.test), every))
    predicted = predict(None) if every == 1 else predictions(bundle, task.test)
    sampled = answers["test"][::every]
    return {
        "metric": "rmse" if task.classes is None else "accuracy",
        "validation": score(task, predictions(bundle, task.validation), answers["validation"]),
        "test": score(task, predicted, answers["test"]),
        "baseline": _baseline(task, answers["training"], answers["test"]),
        "silent": {device: score(task, predict(device), sampled) for device in bundle.devices},
        "dead_channels": _dead_channels(task, bundle, answers["test"]),
        "classes": _by_class(task, answers, predicted),
        "unknown_class_rows": int((answers["test"] < 0).sum()) if task.classes else 0,
        "holdout": task.holdout,
        "rows": {name: len(table) for name, table in parts.items()},
        "left_out": task.left_out,
    }


def _dead_channels(task: Task, bundle: Bundle, answers: NDArray[Any]) -> dict[str, float]:
    """Return the test score without each channel that is not all that its device has."""
    channels = [
        (device, channel)
        for device in bundle.devices
        if len(needed := needed_channels(bundle.parts[device].features)) > 1
        for channel in sorted(needed)
    ]
    if not channels:
        return {}
    every = -(-len(answers) * len(channels) // MAX_DEAD_CELLS)
    predict = Predictor(bundle, task.test, np.arange(0, len(answers), every))
    return {it: score(task, predict(device, it), answers[::every]) for device, it in channels}


def _baseline(task: Task, known: NDArray[Any], answers: NDArray[Any]) -> dict[str, Any]:
    """The best of the guesses that need no model."""
    if task.classes is None:
        guesses = {"the training mean": np.full(len(answers), known.mean())}
    else:
        guesses = {"the commonest class": np.full(len(answers), np.bincount(known).argmax())}
    if (current := _current_target(task)) is not None:
        fallback = next(iter(guesses.values()))
        guesses["no change"] = np.where(np.isfinite(current), current, fallback)
    scores = {name: score(task, guess, answers) for name, guess in guesses.items()}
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
    task: Task, answers: dict[str, NDArray[Any]], predicted: NDArray[Any]
) -> list[dict[str, Any]]:
    figures = []
    for index, label in enumerate(task.classes or ()):
        rows = {part: int((own == index).sum()) for part, own in answers.items()}
        chosen = predicted == index
        right = int((chosen & (answers["test"] == index)).sum())
        recall = right / rows["test"] if rows["test"] else None
        precision = right / int(chosen.sum()) if chosen.any() else None
        figures.append({"class": label, "rows": rows, "recall": recall, "precision": precision})
    return figures
