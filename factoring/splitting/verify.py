"""Compares a bundle with the library that its model came from, before anyone relies on it."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.importers.binding import BoundModel
from thinwire.factoring.importers.estimator import Estimator, Whole
from thinwire.factoring.measure import spread
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Scores

TOLERANCE = 1e-5

_CHUNK_VALUES = 1 << 21
_OUTCOME_ROWS = 2000
_HUGE = 1e30
_TIED = 1e-12

Allowance: TypeAlias = Callable[[Floats, Floats, Floats], Floats]
"""How far each score may differ, given the rows, our scores and the library's."""


def compare(
    bundle: Bundle, model: BoundModel, raw: Floats, allowance: Allowance | None
) -> tuple[float, float]:
    """Return the largest differences of a raw score and of a probability, or refuse the model.

    `raw` is (inputs, rows).
    """
    if model.front.transforms or not model.takes_infinity:
        overflows = (np.abs(raw) > _HUGE) & ~(np.isinf(raw) & model.takes_infinity)
        raw = raw[:, ~overflows.any(axis=0)]
    largest = of_chances = 0.0
    step = max(_CHUNK_VALUES // max(len(model.front.sources), len(raw)), 1)
    for start in range(0, raw.shape[1], step):
        rows = raw[:, start : start + step]
        features = dict(zip(model.names, rows, strict=True))
        ours, theirs = scores_of(bundle, features), model.scores(rows)
        # Scores that are all tiny must not pass for being tiny.
        unit = min(float(np.abs(theirs).max()), 1.0)
        allowed = TOLERANCE * np.maximum(np.abs(theirs), unit)
        if allowance:
            allowed = allowance(rows, np.asarray(ours, np.float64), theirs)
        _require(np.abs(ours - theirs) <= allowed, "a raw score", ours, theirs, model, rows)
        largest = max(largest, float(np.abs(ours - theirs).max()))
        if not start:
            some = spread(rows.shape[1], _OUTCOME_ROWS)
            parted = model.estimator.output.parted
            for own in zip(
                model.estimator.each, parted(ours[:, some]), parted(allowed[:, some]), strict=True
            ):
                of_chances = max(of_chances, _compare_outcomes(model, rows[:, some], *own))
    return largest, of_chances


def scores_of(bundle: Bundle, features: Mapping[str, Floats]) -> Scores:
    """Like `Bundle.scores`, but with calendar features as given, so that they can be crafted."""
    stack, calendar = [bundle.partials(features)], bundle.cloud.calendar
    if calendar.encoder:
        stack.append(
            calendar.encoder.encode(np.stack([features[f.name] for f in calendar.features]))
        )
    return bundle.cloud.head.scores(np.concatenate(stack))


def _compare_outcomes(
    model: BoundModel, rows: Floats, estimator: Estimator, scores: Scores, allowed: Scores
) -> float:
    """Check the link and the labels, and return the largest difference of a probability.

    A difference that `allowed` in the scores explains is no fault.
    """
    output = estimator.output
    outcome = output.outcome(scores)
    theirs = np.asarray(model.call(estimator.predict, rows)).reshape(1, -1)
    ours = output.labels(outcome.prediction)[None]
    slack = allowed.max(axis=0)
    if output.classes is None:
        low, high = (output.outcome(scores + side * 2 * slack).prediction for side in (-1, 1))
        close = np.isclose(ours, theirs, rtol=TOLERANCE, atol=1e-37)
        _require(
            close | (low <= theirs) & (theirs <= high), "a prediction", ours, theirs, model, rows
        )
        return 0.0
    # A calibration can be steep and a threshold can lie anywhere, so each score is moved in turn.
    possible, reach = ours == theirs, np.full(len(slack), TOLERANCE)
    for row, side in product(range(len(scores)), (-2, 2)):
        moved = scores.astype(np.float64)
        moved[row] += side * slack
        other = output.outcome(moved)
        possible |= output.labels(other.prediction) == theirs
        if other.probabilities is not None and outcome.probabilities is not None:
            reach += np.abs(other.probabilities - outcome.probabilities).max(axis=0)
    largest = 0.0
    if estimator.probabilities and (own := outcome.probabilities) is not None:
        chances = np.asarray(model.call(estimator.probabilities, rows)).T
        _require(~(np.abs(own - chances) > reach), "a probability", own, chances, model, rows)
        largest = float(np.nan_to_num(np.abs(own - chances)).max())
        second, best = np.sort(own, axis=0)[-2:]
        lead = best - second if output.cutoff is None else own[output.cutoff_class] - output.cutoff
        possible |= np.abs(lead) <= _TIED
    _require(possible, "a label", ours, theirs, model, rows)
    return largest


def _require(
    agree: Any, what: str, ours: Any, theirs: Any, model: BoundModel, rows: Floats
) -> None:
    if agree.all():
        return
    wrong = ~agree.all(axis=0)
    row = int(wrong.argmax())
    place = int(agree[:, row].argmin()), row
    shown = [f"{name} = {model.show(i, rows[i, row])}" for i, name in enumerate(model.names[:8])]
    raise UserError(
        f"this model cannot be split exactly, so no bundle was made. On {wrong.sum():,} of "
        f"{len(wrong):,} rows, {what} differs from the library's own: {ours[place]} against "
        f"{theirs[place]} where {', '.join(shown)}{', ...' if len(model.names) > 8 else ''}. "
        f"{_advice(model, rows[:, wrong])}"
    )


def _advice(model: BoundModel, wrong: Floats) -> str:
    if not isinstance(model.estimator.core, Whole):
        return "If the model is a plain one of a supported kind, please report this."
    if model.estimator.description.startswith("ONNX"):
        return "Its ONNX graph must treat each row alone and without chance."
    if np.isnan(wrong).any(axis=0).all():
        return (
            "All those rows have a missing value, which skl2onnx may treat otherwise. Begin the "
            "model's Pipeline with a SimpleImputer."
        )
    return (
        "skl2onnx's graph may round to float32, and choose otherwise among neighbours that tie. "
        "Scale the features in the model's Pipeline, or train a model of another kind."
    )
