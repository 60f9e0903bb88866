"""Reads LightGBM boosters and their scikit-learn wrappers."""

import re
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np

from thinwire.factoring.importers.estimator import (
    Estimator,
    Front,
    Input,
    booster_calls,
    class_labels,
    naming_advice,
    numbering_front,
    untrained,
)
from thinwire.factoring.importers.forest import Forest, Rules, Tree, bitset_members
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Link, Output

_ZERO = float(np.float32(1e-35))
"""In dense input, LightGBM reads whatever is this close to zero as zero."""
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_IS_MISSING, _ZERO_IS_MISSING = 0, 1

_REGRESSION_LINKS: dict[str, Link] = {
    "cross_entropy": "sigmoid",
    "cross_entropy_lambda": "softplus",
    "gamma": "exp",
    "poisson": "exp",
    "tweedie": "exp",
}


def feature_names(model: Any) -> tuple[list[str] | None, int]:
    """Return the model's names for its features, if it has any, and how many it takes."""
    names = _booster(model).feature_name()
    return None if names == [f"Column_{i}" for i in range(len(names))] else names, len(names)


def read(model: Any, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    """Read a model that takes `inputs` as they are."""
    labels = _pandas_labels(_booster(model), inputs)
    return numbering_front(len(inputs), labels), read_estimator(model)


def read_estimator(model: Any, sparse: bool = False) -> Estimator:
    """Read the trees, up to the best round if training stopped early."""
    booster = _booster(model)
    header, *blocks = booster.model_to_string().partition("\nend of trees")[0].split("\nTree=")
    if not blocks:
        raise untrained(model)
    settings = _pairs(header)
    outputs = int(settings["num_tree_per_iteration"])
    trees = [_tree(_pairs(block), t % outputs, sparse) for t, block in enumerate(blocks)]
    divisor = len(trees) // outputs if "average_output" in settings else 1
    objective = settings.get("objective") or "custom"
    output = _output(model, objective, outputs)
    rules = Rules(blank=(-_ZERO, _ZERO), lowest_category=float(np.nextafter(-1, 0)))
    return Estimator(
        f"LightGBM {objective.split()[0]}, {len(trees):,} trees",
        Forest(trees, booster.num_feature(), lambda: np.zeros(outputs), rules, divisor),
        output,
        lambda rows: np.asarray(booster.predict(rows, raw_score=True)) / divisor,
        *booster_calls(model, output, booster.predict),
    )


def _booster(model: Any) -> lightgbm.Booster:
    if isinstance(model, lightgbm.Booster):
        return model
    if not isinstance(model, lightgbm.LGBMModel) or not model.__sklearn_is_fitted__():
        raise untrained(model)
    return model.booster_


def _pairs(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _output(model: Any, objective: str, outputs: int) -> Output:
    name, *words = objective.split()
    scale = float(dict(word.partition(":")[::2] for word in words).get("sigmoid", 1))
    classifies = isinstance(model, lightgbm.LGBMClassifier)
    classes = class_labels(model) if classifies else tuple(range(max(outputs, 2)))
    if name == "binary" and isinstance(model, lightgbm.LGBMRegressor):
        return Output(None, "sigmoid", scale)
    if name in ("binary", "multiclassova") or (classifies and name == "cross_entropy"):
        return Output(classes, "sigmoid", scale, by_probability=True)
    if name == "multiclass":
        return Output(classes, "softmax", by_probability=True)
    if classifies or outputs > 1:
        raise UserError(
            f'the objective "{name}" does not say what this model\'s scores mean. Train with a '
            'standard one, such as "binary" or "multiclass".'
        )
    return Output(None, "square" if "sqrt" in words else _REGRESSION_LINKS.get(name, "identity"))


def _tree(stored: dict[str, str], output: int, sparse: bool) -> Tree:
    if stored.get("is_linear") == "1":
        raise UserError(
            "linear trees need the raw values in their leaves, so intervals cannot carry them. "
            "Train with linear_tree=False."
        )

    def numbers(key: str, kind: type = np.int64) -> Any:
        return np.array(stored.get(key, "").split(), kind)

    def with_leaves(of_splits: Any, filler: int = 0) -> Any:
        return np.concatenate([of_splits, np.full(len(leaves), filler, of_splits.dtype)])

    leaves, kinds = numbers("leaf_value", np.float64), numbers("decision_type")
    threshold, missing = numbers("threshold", np.float64), kinds >> 2 & 3
    by_set = kinds & _CATEGORICAL > 0
    sets = {}
    if by_set.any():
        bounds, words = numbers("cat_boundaries"), numbers("cat_threshold")
        for node in np.flatnonzero(by_set).tolist():
            which = int(threshold[node])
            sets[node] = bitset_members(words[bounds[which] : bounds[which + 1]])
    # A model that met no gaps in training reads a missing value as zero.
    missing_left = np.where(missing == _NOTHING_IS_MISSING, threshold >= 0, kinds & _DEFAULT_LEFT)
    if not sparse:
        around_zero = np.where(threshold >= 0, _ZERO, np.nextafter(-_ZERO, -1))
        threshold = np.where(np.abs(threshold) <= _ZERO, around_zero, threshold)
    left, right = (numbers(f"{side}_child") for side in ("left", "right"))
    return Tree(
        column=with_leaves(numbers("split_feature")),
        threshold=with_leaves(threshold),
        missing_left=with_leaves((missing_left > 0) & ~by_set),
        left=with_leaves(np.where(left < 0, len(kinds) + ~left, left), -1),
        right=with_leaves(np.where(right < 0, len(kinds) + ~right, right), -1),
        values=np.concatenate([np.zeros(len(kinds)), leaves])[:, None],
        output=output,
        sets=sets,
        blanks=with_leaves((missing == _ZERO_IS_MISSING) & ~by_set),
    )


def _pandas_labels(booster: Any, inputs: Sequence[Input]) -> dict[int, Sequence[Label]]:
    """Find the feature of each list of pandas categories, which LightGBM keeps only in order."""
    given: dict[int, Sequence[Label]] = {
        i: one.labels for i, one in enumerate(inputs) if one.labels
    }
    lists = booster.pandas_categorical or []
    text = booster.model_to_string(num_iteration=1)
    ranges = _pairs(text.partition("\nTree=")[0])["feature_infos"].split()
    declared = re.search(r"\[categorical_feature: ([\d,]+)\]", text)
    categorical = {i for i, held in enumerate(ranges) if held != "none" and held[0] != "["}
    categorical |= set(map(int, declared[1].split(","))) if declared else set()

    labels: dict[int, Sequence[Label]] = {}
    for is_text in (True, False):
        own = [names for names in lists if any(isinstance(n, str) for n in names) == is_text]
        places = [
            i
            for i, one in enumerate(inputs)
            if (one.categories is not None) == is_text
            and (is_text or i in categorical | set(given))
        ]
        if len(own) == len(places):
            labels |= dict(zip(places, own, strict=True))
        elif unplaced := [names for names in own if tuple(names) not in given.values()]:
            raise UserError(
                f"LightGBM does not record which feature has the categories {unplaced[0][:5]}, "
                f"and the data does not settle it. {naming_advice('FEATURE')}"
            )
    return labels | given
