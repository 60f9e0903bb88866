"""Reads CatBoost's models. Where a category goes at a split is found by asking the library."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeAlias

import catboost
import numpy as np
import orjson

from thinwire.factoring.importers.estimator import (
    UNSEEN_TEXT,
    Estimator,
    Front,
    Input,
    Values,
    class_labels,
    for_targets,
    numbered,
    untrained,
)
from thinwire.factoring.importers.forest import Forest, Rules, Tree
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Link, Output

_CLASS_LINKS: dict[str, Link] = {
    "CrossEntropy": "sigmoid",
    "Focal": "sigmoid",
    "Logloss": "sigmoid",
    "MultiClass": "softmax",
    "MultiClassOneVsAll": "sigmoid",
}
_MOST_COMBINATIONS = 2_000_000
_FILLERS = (
    *("nan", "NaN", "None", "none", "null", "", "NA", "<NA>", "N/A", "-1", "-999"),
    *("missing", "Missing", "MISSING", "unknown", "Unknown", "UNKNOWN"),
)
"""CatBoost takes no missing category, so whoever trains it writes one of these in the gaps."""
_TRIED_ROWS = 500


class _Test(NamedTuple):
    """A test of one column. `left` and `right` are further tests, or 0 and 1 for the two sides."""

    column: int
    threshold: float
    missing_left: bool
    members: Ints | None = None
    """The categories that go left, if it tests those."""
    left: "_Test | int" = 0
    right: "_Test | int" = 1


_Split: TypeAlias = Mapping[str, Any]


def feature_names(model: Any) -> tuple[list[str] | None, int]:
    """Return the model's names for its features, if it has any, and how many it takes."""
    if not (isinstance(model, catboost.CatBoost) and model.is_fitted()):
        raise untrained(model)
    names = list(model.feature_names_)
    return None if names == [str(i) for i in range(len(names))] else names, len(names)


def read(model: Any, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    """Read a model that takes `inputs` as they are. It holds only hashes of its categories."""
    texts = {i: _labels(inputs[i]) for i in model.get_cat_feature_indices()}
    fillers = _fillers(model, inputs, texts)
    texts |= {i: (*texts[i], filler) for i, filler in fillers.items()}
    labels = {i: given.labels for i, given in enumerate(inputs) if given.labels} | texts

    def feed(values: Values) -> Floats:
        columns = [numbered(it, labels[i]) if i in labels else it for i, it in enumerate(values)]
        for i, known in texts.items():
            is_given = values[i] == values[i]
            columns[i] = np.where(is_given & np.isnan(columns[i]), len(known), columns[i])
            if i in fillers:
                columns[i][~is_given] = len(known) - 1
        return np.column_stack(columns)

    places = np.arange(len(inputs))
    front = Front(feed, np.transpose, places, np.isin(places, list(labels)), labels)
    return front, _estimator(model, texts)


def read_estimator(model: Any, sparse: bool = False) -> Estimator:
    """Read the last step of a Pipeline. Sparse input means the same to it as dense."""
    if model.is_fitted() and model.get_cat_feature_indices():
        raise UserError(
            "CatBoost with cat_features cannot be split behind other steps. Train it on the "
            "features themselves, or encode the categories in the Pipeline."
        )
    return _estimator(model, {})


def loaded(content: bytes) -> Any:
    """Return the model that CatBoost saved as CBM, or as JSON, which it reads only from a file."""
    if not content.startswith(b"{"):
        return catboost.CatBoost().load_model(blob=content)
    orjson.loads(content)  # CatBoost would take what there is of a file that is cut short.
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_bytes(content)
        return catboost.CatBoost().load_model(str(path), format="json")


def _labels(given: Input) -> tuple[Label, ...]:
    if given.categories is not None:
        return tuple(dict.fromkeys([*given.categories, *(given.labels or ())]))
    seen = np.unique([*given.values[np.isfinite(given.values)], *(given.labels or ())])
    return tuple(seen.tolist())


def _fillers(
    model: Any, inputs: Sequence[Input], texts: Mapping[int, Sequence[Label]]
) -> dict[int, str]:
    """Return what stood in each text's gaps in training: a filler that is not unseen to it."""
    gappy = [i for i in texts if inputs[i].categories and np.isnan(inputs[i].values).any()]
    if not gappy:
        return {}
    some = np.linspace(0, len(inputs[0].values) - 1, _TRIED_ROWS).astype(np.intp)
    rows = np.column_stack([given.values[some] for given in inputs]).astype(np.float64)
    for i, known in texts.items():
        places = rows[:, i] if inputs[i].categories else numbered(rows[:, i], known)
        rows[:, i] = np.nan_to_num(places, nan=len(known))

    def scores(i: int, text: str) -> Any:
        spelt = _spelt(rows, texts)
        spelt[:, i] = text
        return catboost.CatBoost.predict(model, spelt, "RawFormulaVal")

    found: dict[int, str] = {}
    for i in gappy:
        unseen = scores(i, UNSEEN_TEXT)
        for text in _FILLERS:
            if text not in texts[i] and not np.array_equal(scores(i, text), unseen):
                found[i] = text
                break
    return found


def _spelt(rows: Any, texts: Mapping[int, Sequence[Label]]) -> Any:
    """Return rows with categories in the place of their numbers."""
    if not texts:
        return rows
    spelt = rows.astype(object)
    for i, labels in texts.items():
        if np.isnan(rows[:, i]).any():
            raise ValueError("CatBoost takes no missing category")
        names = [it if isinstance(it, str) else f"{it:.17g}" for it in labels]
        spelt[:, i] = np.array([*names, UNSEEN_TEXT], object)[rows[:, i].astype(np.intp)]
    return spelt


def _estimator(model: Any, texts: Mapping[int, Sequence[Label]]) -> Estimator:
    _, count = feature_names(model)
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise UserError("CatBoost's text and embedding features are no readings. Retrain without.")
    with TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json")
        document = orjson.loads(path.read_bytes())
    if not (stored := document.get("oblivious_trees") or document.get("trees")):
        raise untrained(model)
    scale, base = document["scale_and_bias"]
    loss = document["model_info"].get("params", {}).get("loss_function", {}).get("type", "RMSE")
    output = _output(model, loss, len(base := base or [0.0]))

    tests = _Tests(document, texts, count)
    trees = [_tree(it, tests.of, scale, len(base)) for it in stored]

    def call(kind: str) -> Callable[[Any], Any]:
        return lambda rows: catboost.CatBoost.predict(model, _spelt(rows, texts), kind)

    def labels(rows: Any) -> Any:
        # A model that was read from a file spells its labels as text.
        names = {str(label): label for label in output.classes or ()}
        return np.array([names[str(it)] for it in call("Class")(rows).ravel().tolist()])

    return Estimator(
        f"CatBoost {loss}, {len(trees):,} trees",
        Forest(trees, count, lambda: np.array(base, np.float64), Rules(float32=True)),
        output,
        call("RawFormulaVal"),
        labels if output.classes else call("Exponent" if output.link == "exp" else "RawFormulaVal"),
        call("Probability") if output.classes else None,
    )


def _output(model: Any, loss: str, outputs: int) -> Output:
    if loss not in _CLASS_LINKS:
        if outputs > 1 and not loss.startswith(("MultiRMSE", "MultiQuantile")):
            raise UserError(f"{loss} gives {outputs} scores a row. Train a model for each target.")
        link: Link = "exp" if loss in ("Poisson", "Tweedie") else "identity"
        return for_targets(Output(None, link), outputs)
    classes = class_labels(model) if len(model.classes_) else (0, 1)
    chance = float(dict(model.get_metadata()).get("binclass_probability_threshold", 0.5))
    with np.errstate(divide="ignore"):
        return Output(
            classes, _CLASS_LINKS[loss], boundary=float(np.log(chance) - np.log1p(-chance))
        )


class _Tests:
    """Turns each split into tests of single columns.

    A split on a statistic of a category may combine several features. It then becomes a small tree
    of its own, from the side that the library takes for every combination.
    """

    def __init__(self, document: Any, texts: Mapping[int, Sequence[Label]], count: int) -> None:
        self._document, self._texts, self._count = document, texts, count
        features = document["features_info"]
        self._floats = features.get("float_features", [])
        self._categories = features.get("categorical_features", [])
        self._made: dict[int, _Test | int] = {}
        # Splits are numbered through the borders of floats, one-hot values and then statistics.
        first = sum(len(it.get("borders") or ()) for it in self._floats)
        self._elements: dict[int, Any] = {}
        for i, feature in enumerate(self._categories):
            for _ in feature.get("values") or ():
                self._elements[first + len(self._elements)] = [{"cat_feature_index": i}]
        for statistic in features.get("ctrs", ()):
            for _ in statistic["borders"]:
                self._elements[first + len(self._elements)] = statistic["elements"]
        self._ask()

    def of(self, split: _Split) -> _Test | int:
        if split["split_type"] == "FloatFeature":
            return self._threshold(split)
        return self._made[split["split_index"]]

    def _threshold(self, split: _Split) -> _Test:
        feature = self._floats[split["float_feature_index"]]
        border = float(np.float32(split["border"]))
        missing_left = feature["nan_value_treatment"] != "AsTrue"
        return _Test(feature["flat_feature_index"], border, missing_left)

    def _ask(self) -> None:
        """Run a model with one tree for each split, on every combination that they tell apart."""
        groups: dict[str, dict[int, _Split]] = {}
        for split in _splits(self._document):
            if split["split_type"] != "FloatFeature":
                elements = self._elements[split["split_index"]]
                groups.setdefault(json.dumps(elements), {})[split["split_index"]] = split
        if not groups:
            return
        splits = {index: split for own in groups.values() for index, split in own.items()}
        stumps = [
            {"leaf_values": [0, 1], "leaf_weights": [1, 1], "splits": [it]}
            for it in splits.values()
        ]
        probe = {key: it for key, it in self._document.items() if key != "trees"}
        probe |= {"oblivious_trees": stumps, "scale_and_bias": [1, [0]], "model_info": {}}
        model, first = loaded(orjson.dumps(probe)), 0
        for key, own in groups.items():
            axes = self._axes(json.loads(key))
            shape = [len(values) for values, _ in axes.values()]
            if np.prod(shape, dtype=float) > _MOST_COMBINATIONS:
                raise UserError(
                    f"a split combines categories in more than {_MOST_COMBINATIONS:,} ways. Train "
                    "with max_ctr_complexity=2."
                )
            rows = np.zeros((np.prod(shape), self._count))
            grid = np.meshgrid(*(values for values, _ in axes.values()), indexing="ij")
            rows[:, list(axes)] = np.column_stack([it.ravel() for it in grid])
            pool = catboost.Pool(_spelt(rows, self._texts), cat_features=list(self._texts))
            sides = model.calc_leaf_indexes(pool, first, first := first + len(own), thread_count=1)
            for index, right in zip(own, sides.T > 0, strict=True):
                self._made[index] = _decide(right.reshape(shape), list(axes.items()), {})

    def _axes(self, elements: Sequence[_Split]) -> dict[int, tuple[Floats, list[_Test]]]:
        """Return for each column a value of every kind, and for a float the tests between them."""
        axes: dict[int, tuple[Floats, list[_Test]]] = {}
        for element in elements:
            if "float_feature_index" in element:
                test = self._threshold(element)
                tests = sorted({test, *axes.get(test.column, (0, []))[1]})
                beyond = np.nextafter(np.float32(tests[-1].threshold), np.float32(np.inf))
                axes[test.column] = np.array([*(it.threshold for it in tests), beyond]), tests
            else:
                column = self._categories[element["cat_feature_index"]]["flat_feature_index"]
                axes[column] = np.arange(len(self._texts[column]) + 1.0), []
        return axes


def _decide(
    right: Bools, axes: list[tuple[int, tuple[Floats, list[_Test]]]], made: dict[Any, _Test | int]
) -> _Test | int:
    """Return the tests that lead to the side in `right`, which has an axis for each of `axes`."""
    if right.all() or not right.any():
        return int(right.all())
    if (key := (right.ndim, right.tobytes())) not in made:
        (column, (_, thresholds)), *rest = axes
        below = [_decide(own, rest, made) for own in right]
        test = below[-1]
        if thresholds:
            for threshold, left in reversed(list(zip(thresholds, below, strict=False))):
                test = threshold._replace(left=left, right=test)
        for left in () if thresholds else {id(it): it for it in below}.values():
            if left is not below[-1]:
                members = np.flatnonzero([it is left for it in below])
                test = _Test(column, 0, False, members, left, test)
        made[key] = test
    return made[key]


def _splits(document: Any) -> list[_Split]:
    found = [it for tree in document.get("oblivious_trees", ()) for it in tree["splits"] or ()]
    waiting = list(document.get("trees", ()))
    while waiting:
        if "split" in (node := waiting.pop()):
            found.append(node["split"])
            waiting += [node["left"], node["right"]]
    return found


def _nested(stored: Any, width: int) -> Any:
    """Return a symmetric tree in the form of the others. Its last split is the root."""
    level = [{"value": it} for it in np.reshape(stored["leaf_values"], (-1, width)).tolist()]
    for split in stored["splits"] or ():
        pairs = zip(level[::2], level[1::2], strict=True)
        # Leaves that no training row reached are all zero, and need no split between them.
        level = [a if a == b else {"split": split, "left": a, "right": b} for a, b in pairs]
    return level[0]


def _tree(stored: Any, test_of: Callable[[_Split], _Test | int], scale: float, width: int) -> Tree:
    """Lay a tree out with children first, and then turn it round."""
    nodes: list[tuple[int, float, bool, int, int]] = []
    values: dict[int, Any] = {}
    sets: dict[int, Ints] = {}

    def add_test(test: _Test | int, sides: tuple[int, int], done: dict[int, int]) -> int:
        if isinstance(test, int):
            return sides[test]
        if id(test) not in done:
            left, right = add_test(test.left, sides, done), add_test(test.right, sides, done)
            if test.members is not None:
                sets[len(nodes)] = test.members
            done[id(test)] = len(nodes)
            nodes.append((test.column, test.threshold, test.missing_left, left, right))
        return done[id(test)]

    def add(node: Any) -> int:
        if "split" in node:
            if isinstance(test := test_of(node["split"]), int):
                return add(node["right" if test else "left"])
            return add_test(test, (add(node["left"]), add(node["right"])), {})
        values[len(nodes)] = node["value"]
        nodes.append((0, 0.0, False, -1, -1))
        return len(nodes) - 1

    last = add(_nested(stored, width) if "leaf_values" in stored else stored)
    column, threshold, missing_left, left, right = map(np.array, zip(*nodes[::-1], strict=True))
    leaves = np.zeros((len(nodes), width))
    leaves[[last - node for node in values]] = np.reshape(list(values.values()), (-1, width))
    return Tree(
        column,
        threshold,
        missing_left,
        np.where(left < 0, -1, last - left),
        last - right,
        leaves * scale,
        sets={last - node: members for node, members in sets.items()},
    )
