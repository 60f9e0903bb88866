"""Reads the wrappers that only calibrate a classifier's probabilities or move its threshold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from thinwire.factoring.importers import sklearn_internals as internals
from thinwire.factoring.importers.estimator import (
    Estimator,
    Front,
    Linear,
    NoExactSplit,
    Values,
    Whole,
    untrained,
)
from thinwire.factoring.importers.forest import Forest, side_by_side
from thinwire.operators.errors import UserError
from thinwire.operators.models.calibration import Curve, Fold
from thinwire.operators.models.output import Label

THRESHOLDS = (FixedThresholdClassifier, TunedThresholdClassifierCV)
WRAPPERS = (CalibratedClassifierCV, *THRESHOLDS)

Reader: TypeAlias = Callable[[Any], tuple[Front, Estimator]]
"""Reads a wrapped model as if it stood in the wrapper's place."""


def wrapped(wrapper: Any) -> list[Any]:
    """Return the trained models inside a wrapper."""
    if isinstance(wrapper, THRESHOLDS):
        return [getattr(wrapper, "estimator_", wrapper.estimator)]
    if not hasattr(wrapper, "calibrated_classifiers_"):
        raise untrained(wrapper)
    return [fold.estimator for fold in wrapper.calibrated_classifiers_]


def read(wrapper: Any, reader: Reader, before: Sequence[Any]) -> tuple[Front, Estimator]:
    """Read a wrapper that stands behind the transformers `before`."""
    fronts, inner = zip(*map(reader, wrapped(wrapper)), strict=True)
    front = _joined(fronts)
    if isinstance(wrapper, THRESHOLDS):
        estimator = _thresholded(wrapper, inner[0])
    else:
        estimator = _calibrated(wrapper, inner)

    def own(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(fed: Any) -> Any:
            rows = front.plain(fed[0])
            for step in before:
                rows = step.transform(rows)
            return method(rows)

        return call

    def scores(fed: Any) -> Any:
        return np.column_stack([it.scores(rows) for it, rows in zip(inner, fed[1:], strict=True)])

    return front, replace(
        estimator,
        description=f"{estimator.description}, in a {type(wrapper).__name__}",
        scores=scores,
        predict=own(wrapper.predict),
        probabilities=own(wrapper.predict_proba) if estimator.output.has_probabilities else None,
    )


def _joined(fronts: Sequence[Front]) -> Front:
    """Return a front that feeds the values themselves, and then what each of `fronts` feeds."""

    def feed(values: Values) -> list[Any]:
        return [values, *(front.feed(values) for front in fronts)]

    labels: dict[int, list[Label]] = {}
    for front in fronts:
        for i, own in front.labels.items():
            labels[i] = list(dict.fromkeys([*labels.get(i, ()), *own]))
    return Front(
        feed,
        lambda fed: np.vstack([it.columns(x) for it, x in zip(fronts, fed[1:], strict=True)]),
        np.concatenate([front.sources for front in fronts]),
        np.concatenate([front.looked_up for front in fronts]),
        labels,
        fronts[0].transforms,
        fronts[0].plain,
    )


def _thresholded(wrapper: Any, inner: Estimator) -> Estimator:
    output, (model,) = inner.output, wrapped(wrapper)
    method = wrapper.response_method
    by_chance = hasattr(model, "predict_proba") if method == "auto" else method == "predict_proba"
    if isinstance(wrapper, TunedThresholdClassifierCV):
        if not hasattr(wrapper, "best_threshold_"):
            raise untrained(wrapper)
        threshold, positive = wrapper.best_threshold_, internals.positive_label(wrapper)
    else:
        threshold, positive = wrapper.threshold, wrapper.pos_label
        threshold = 0.5 * by_chance if threshold == "auto" else threshold
    chosen = 1 if positive is None else wrapper.classes_.tolist().index(positive)
    if by_chance and output.has_probabilities:
        return replace(inner, output=replace(output, cutoff=float(threshold), cutoff_class=chosen))
    if by_chance or isinstance(inner.core, Whole):
        raise UserError(
            f"{type(wrapper).__name__} sets a threshold on a figure of {type(model).__name__} "
            "that thinwire does not compute. Put a CalibratedClassifierCV between the two."
        )
    boundary = np.nextafter(threshold, -np.inf) if chosen else -threshold
    return replace(inner, output=replace(output, boundary=float(boundary), by_probability=False))


def _calibrated(wrapper: Any, inner: Sequence[Estimator]) -> Estimator:
    output, cores = inner[0].output, [it.core for it in inner]
    if output.folds or any(len(it.output.classes or ()) != len(wrapper.classes_) for it in inner):
        raise NoExactSplit("the folds of this CalibratedClassifierCV are not plain classifiers.")
    core: Forest | Linear
    if forests := [it for it in cores if isinstance(it, Forest)]:
        core = side_by_side(forests)
    else:
        from scipy.linalg import block_diag

        lines = [it for it in cores if isinstance(it, Linear)]
        weights = block_diag(*(it.weights for it in lines))
        core = Linear(weights, np.concatenate([it.intercepts for it in lines]))
    output = replace(
        output,
        classes=tuple(np.array(wrapper.classes_.tolist()).tolist()),
        folds=tuple(map(_fold, wrapper.calibrated_classifiers_)),
        cutoff=None,
    )
    if hasattr(wrapped(wrapper)[0], "decision_function"):
        output = replace(output, link="margin", scale=1.0)
    copies = f"{len(inner)} times " * (len(inner) > 1)
    return replace(inner[0], description=copies + inner[0].description, core=core, output=output)


def _fold(fold: Any) -> Fold:
    if fold.method == "temperature":
        return Fold(sharpness=float(fold.calibrators[0].beta_))
    if fold.method == "sigmoid":
        return Fold(tuple(Curve(-float(it.a_), -float(it.b_)) for it in fold.calibrators))
    knots = [(it.X_thresholds_.tolist(), it.y_thresholds_.tolist()) for it in fold.calibrators]
    return Fold(tuple(Curve(knots=tuple(x), heights=tuple(y)) for x, y in knots))
