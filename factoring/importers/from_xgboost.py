"""Reads XGBoost boosters and their scikit-learn wrappers."""

import json
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import orjson
import xgboost

from thinwire.factoring.importers.estimator import (
    Estimator,
    Front,
    Input,
    booster_calls,
    for_targets,
    naming_advice,
    numbering_front,
    untrained,
)
from thinwire.factoring.importers.forest import Forest, Rules, Tree, largest_rounding_within
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Link, Output

_REGRESSION_LINKS: dict[str, Link] = {
    "binary:logitraw": "identity",
    "count:poisson": "exp",
    "rank:map": "identity",
    "rank:ndcg": "identity",
    "rank:pairwise": "identity",
    "reg:absoluteerror": "identity",
    "reg:gamma": "exp",
    "reg:logistic": "sigmoid",
    "reg:pseudohubererror": "identity",
    "reg:quantileerror": "identity",
    "reg:squarederror": "identity",
    "reg:squaredlogerror": "identity",
    "reg:tweedie": "exp",
    "survival:aft": "exp",
    "survival:cox": "exp",
}


def feature_names(model: Any) -> tuple[list[str] | None, int]:
    """Return the model's names for its features, if it has any, and how many it takes."""
    booster = _booster(model)
    return list(booster.feature_names or ()) or None, booster.num_features()


def read(model: Any, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    """Read a model that takes `inputs` as they are."""
    booster = _booster(model)
    document = _document(booster)
    stored = _trees_of(document).get("cats", {}).get("enc") or [{}] * len(inputs)
    labels = {}
    for i, kind in enumerate(booster.feature_types or ()):
        if kind == "c" and (found := inputs[i].labels or _labels(stored[i], inputs[i])):
            labels[i] = found
    labels |= {i: given.labels for i, given in enumerate(inputs) if given.labels}
    return numbering_front(len(inputs), labels), _estimator(model, document, sparse=False)


def read_estimator(model: Any, sparse: bool = False) -> Estimator:
    """Read the trees. In `sparse` input, XGBoost takes every zero for missing."""
    return _estimator(model, _document(_booster(model)), sparse)


def _estimator(model: Any, document: Any, sparse: bool) -> Estimator:
    booster = _booster(model)
    learner = document["learner"]
    stored = _trees_of(document)
    targets = int(learner["learner_model_param"].get("num_target", 1))
    if not stored["trees"]:
        raise untrained(model)
    objective = learner["objective"]["name"]
    output = _output(model, objective, int(learner["learner_model_param"]["num_class"]))

    # A booster predicts with every round, and the wrapper only up to where it stopped early.
    rounds = all_rounds = booster.num_boosted_rounds()
    best = booster.attr("best_iteration")
    if best is not None and (model is not booster or booster.attr("scikit_learn")):
        rounds = int(best) + 1
    missing = float(np.nan if getattr(model, "missing", None) is None else model.missing)
    blank = (0.0, 0.0) if sparse else _rounding_to(missing)
    # From XGBoost 3.4, dart's weights are inside the model.
    weights = stored.get("weight_drop") or learner["gradient_booster"].get("weight_drop")
    trees = [
        _tree(stored["trees"][t], stored["tree_info"][t], weights[t] if weights else 1, blank)
        for t in range(stored["iteration_indptr"][rounds])
    ]

    def predict(rows: Any, margin: bool = False) -> Any:
        options: dict[str, Any] = {"iteration_range": (0, rounds), "validate_features": False}
        if weights:
            # For dart, predicting in place adds and subtracts the base once for every tree.
            matrix = xgboost.DMatrix(rows, missing=missing)
            return booster.predict(matrix, output_margin=margin, **options)
        kind = "margin" if margin else "value"
        return booster.inplace_predict(rows, predict_type=kind, missing=missing, **options)

    kept = f", the first {rounds} of {all_rounds} rounds" if rounds < all_rounds else ""
    calls = booster_calls(model, output, predict, validate_features=False)
    if objective == "multi:softmax" and model is booster:
        calls = predict, None
    elif targets > 1 and output.has_probabilities and model is booster:
        calls = (lambda rows: predict(rows) > 0.5), predict
    return Estimator(
        f"XGBoost {objective}, {len(trees):,} trees{kept}",
        Forest(
            trees,
            booster.num_features(),
            lambda: _base_margin(document),
            Rules(float32=True, blank=blank),
        ),
        for_targets(output, targets),
        lambda rows: predict(rows, margin=True),
        *calls,
    )


def _booster(model: Any) -> xgboost.Booster:
    if isinstance(model, xgboost.Booster):
        return model
    if not isinstance(model, xgboost.XGBModel) or not model.__sklearn_is_fitted__():
        raise untrained(model)
    return model.get_booster()


def _document(booster: xgboost.Booster) -> Any:
    text = booster.save_raw("json")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        # XGBoost writes NaN and Infinity, which are not JSON.
        return json.loads(text)


def _trees_of(document: Any) -> Any:
    booster = document["learner"]["gradient_booster"]
    if booster["name"] == "gblinear":
        raise UserError(
            'XGBoost\'s gblinear booster reads a silent device as zeros. Use booster="gbtree", '
            "or a linear model from scikit-learn."
        )
    return booster.get("gbtree", booster)["model"]


def _output(model: Any, objective: str, class_count: int) -> Output:
    classes = tuple(range(max(class_count, 2)))
    if objective in ("multi:softprob", "multi:softmax"):
        return Output(classes, "softmax", by_probability=objective == "multi:softprob")
    if objective == "binary:hinge":
        return Output(classes, "margin")
    classifies = isinstance(model, xgboost.XGBClassifier)
    if objective == "binary:logistic" and isinstance(model, xgboost.XGBRegressor):
        return Output(None, "sigmoid")
    if objective == "binary:logistic" or (classifies and objective == "reg:logistic"):
        # Up to this margin, the probability rounds to one half in float32.
        return Output(classes, "sigmoid", boundary=1.5 * 2.0**-24)
    if objective not in _REGRESSION_LINKS or classifies or class_count > 1:
        raise UserError(
            f'the objective "{objective}" does not say what this model\'s scores mean. Train with '
            'a standard one, such as "binary:logistic", "multi:softprob" or "reg:squarederror".'
        )
    return Output(None, _REGRESSION_LINKS[objective])


def _rounding_to(missing: float) -> tuple[float, float]:
    """Return the range of float64 values that XGBoost takes for its `missing` marker."""
    marker = np.float32(missing)
    below, top = largest_rounding_within(np.array([np.nextafter(marker, -np.inf), marker], float))
    return float(np.nextafter(below, np.inf)), float(top)


def _tree(stored: Any, output: int, weight: float, blank: tuple[float, float]) -> Tree:
    left, right = np.array(stored["left_children"]), np.array(stored["right_children"])
    conditions = np.array(stored["split_conditions"], np.float32)
    missing_left = np.array(stored["default_left"], bool)
    values = conditions[:, None]
    if (width := int(stored["tree_param"]["size_leaf_vector"])) > 1:
        values = np.array(stored.get("leaf_weights", stored["base_weights"]), np.float32)
        values = values.reshape(-1, width)
        if "leaf_weights" in stored:
            values = values[np.where(left < 0, right, 0)]

    sets = {}
    places = (stored[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*places, strict=True):
        if left[node] >= 0:
            # XGBoost's sets go right.
            sets[node] = np.array(stored["categories"][start : start + size], np.int64)
            left[node], right[node] = right[node], left[node]
            missing_left[node] ^= True
    return Tree(
        column=np.array(stored["split_indices"]),
        threshold=np.nextafter(conditions, np.float32(-np.inf)),
        missing_left=missing_left,
        left=left,
        right=right,
        values=values * np.float32(weight),
        output=output,
        sets=sets,
        blanks=np.full(len(left), not np.isnan(blank[0])),
    )


def _base_margin(document: Any) -> Any:
    """Ask a copy with one tree of zeros, since what `base_score` means varies by objective."""
    stored = _trees_of(document)
    first = stored["trees"][0]
    for key in first.keys() & {"split_conditions", "base_weights", "leaf_weights"}:
        first[key] = [0.0] * len(first[key])
    stored |= {"trees": [first], "tree_info": [0], "iteration_indptr": [0, 1]}
    stored.pop("weight_drop", None)
    stored["gbtree_model_param"]["num_trees"] = "1"
    learner = document["learner"]
    learner["gradient_booster"] = {"name": "gbtree", "model": stored}
    bare = xgboost.Booster(model_file=bytearray(orjson.dumps(document)))
    row = xgboost.DMatrix(np.zeros((1, bare.num_features())))
    return bare.predict(row, output_margin=True, validate_features=False).ravel()


def _labels(stored: Any, given: Input) -> Sequence[Label] | None:
    """Return what a categorical feature's numbers stand for, or None if for themselves."""
    if "offsets" not in stored and stored.get("values"):
        return list(stored["values"])
    if stored.get("offsets"):
        text = bytes(byte & 0xFF for byte in stored.get("utf8_bytes") or stored["values"])
        if text.isascii() or "utf8_bytes" in stored:
            return [text[start:stop].decode() for start, stop in pairwise(stored["offsets"])]
        # Before 3.5, XGBoost counts characters where it stores bytes, which cuts such names short.
        # They can still be recognised.
        names = sorted(given.categories or ())
        for length in (len, lambda name: len(name.encode())):
            offsets = [0, *accumulate(map(length, names))]
            if offsets == stored["offsets"] and "".join(names).encode().startswith(text):
                return names
    elif given.categories is None:
        # From 0 up without a gap, values and pandas' numbers for them are the same.
        seen = np.unique(given.values[~np.isnan(given.values)])
        if np.array_equal(seen, np.arange(len(seen))):
            return None
    raise UserError(
        f'the model numbers the categories of "{given.name}" but does not hold their names. '
        + naming_advice(given.name)
    )
