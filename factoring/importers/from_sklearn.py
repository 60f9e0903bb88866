"""Reads scikit-learn's tree and linear models, alone or at the end of a Pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import ensemble, linear_model, svm, tree
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline

from thinwire.factoring.importers import sklearn_internals as internals
from thinwire.factoring.importers import sklearn_wrappers as wrappers
from thinwire.factoring.importers.estimator import (
    Estimator,
    Front,
    Input,
    Linear,
    NoExactSplit,
    class_labels,
    for_targets,
    importer_for,
    untrained,
)
from thinwire.factoring.importers.forest import Forest, Rules, Tree, bitset_members
from thinwire.factoring.importers.transformers import (
    as_columns,
    flatten,
    front_of,
    needed_inputs,
    origins,
)
from thinwire.operators.models.output import Link, Output
from thinwire.operators.models.shared import SharedOutput

_TREES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_FORESTS = (
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
)
_BOOSTING = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def feature_names(model: Any) -> tuple[list[str] | None, int]:
    """Return the model's names for its features, if it has any, and how many it takes."""
    first = _steps(model)[0]
    if isinstance(first, wrappers.WRAPPERS):
        return feature_names(wrappers.wrapped(first)[0])
    if hasattr(first, "predict") and importer_for(first).__name__ != __name__:
        named: tuple[list[str] | None, int] = importer_for(first).feature_names(first)
        return named
    if not hasattr(first, "n_features_in_"):
        raise untrained(first)
    if not hasattr(first, "feature_names_in_"):
        return None, first.n_features_in_
    names = first.feature_names_in_[needed_inputs(first)].tolist()
    return names, len(names)


def members(model: Any) -> list[Any] | None:
    """Return the model of each target, if this is no more than a list of them."""
    *before, last = _steps(model)
    if not isinstance(last, MultiOutputClassifier | MultiOutputRegressor):
        return None
    if not hasattr(last, "estimators_"):
        raise untrained(last)
    return [make_pipeline(*before, it) if before else it for it in last.estimators_]


def read(model: Any, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    """Read a model together with the transformers in front of it."""
    return _read(_steps(model), inputs, may_run_whole=True)


def _read(
    steps: list[Any], inputs: Sequence[Input], may_run_whole: bool
) -> tuple[Front, Estimator]:
    *before, last = steps
    calibrates = isinstance(last, CalibratedClassifierCV)

    def reader(inner: Any) -> tuple[Front, Estimator]:
        return _read([*before, *_steps(inner)], inputs, may_run_whole and not calibrates)

    try:
        if isinstance(last, wrappers.WRAPPERS):
            return wrappers.read(last, reader, before)
        return _exactly(before, last, inputs)
    except NoExactSplit as reason:
        if not may_run_whole:
            raise
        from thinwire.factoring.importers import sklearn_whole

        return sklearn_whole.read(steps, inputs, str(reason))


def _exactly(steps: list[Any], last: Any, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    importer = importer_for(last)
    if importer.__name__ != __name__ and not steps:
        alone: tuple[Front, Estimator] = importer.read(last, inputs)
        return alone
    front, routing, columns = front_of(steps, last, inputs)
    estimator: Estimator = importer.read_estimator(last, routing.sparse)
    if routing.clips and isinstance(estimator.core, Linear):
        raise NoExactSplit("a scaler with clip=True makes the model non-linear.")
    # Histogram boosting encodes its categorical columns itself, and moves them to the front.
    inner = internals.histogram_preprocessor(last) if isinstance(last, _HISTOGRAM) else None
    if inner is not None:
        coded = [column for column, is_ in zip(columns, last.is_categorical_, strict=True) if is_]
        rest = [columns[i] for i in np.flatnonzero(~last.is_categorical_)]
        columns = routing.through(inner.named_transformers_["encoder"], coded) + rest
        sources, looked_up = origins(columns)
        front = replace(front, sources=sources, looked_up=looked_up)
        front = replace(front, columns=lambda rows: as_columns(inner.transform(rows)))
    return front, estimator.behind([type(step).__name__ for step in steps])


def read_estimator(model: Any, sparse: bool = False) -> Estimator:
    """Read the last step. Sparse input means the same to it as dense."""
    name = type(model).__name__
    if not hasattr(model, "n_features_in_"):
        raise untrained(model)
    if isinstance(model, _TREES + _FORESTS) and model.n_outputs_ > 1 and is_classifier(model):
        return _several_labels(model)
    if isinstance(model, ensemble.IsolationForest | linear_model.SGDOneClassSVM):
        return _detector(model)
    core: Forest | Linear
    link: Link
    if isinstance(model, _TREES + _FORESTS):
        core, link, scores = _averaged(model), "identity", getattr(model, "predict_proba", None)
    elif isinstance(model, _BOOSTING):
        core, link, scores = _boosted(model), _link(model), None
    elif isinstance(model, _HISTOGRAM):
        core, link, scores = _histogram(model), _link(model), internals.raw_scores(model)
    elif _is_linear(model):
        core, link, scores = _linear(model), _link(model), internals.raw_scores(model)
    else:
        raise NoExactSplit(f"{name} is neither trees nor a linear model.")
    output = Output(
        class_labels(model) if is_classifier(model) else None,
        link,
        scale=2.0 if getattr(model, "loss", None) == "exponential" else 1.0,
        # Gradient boosting alone gives a score of zero to the second class.
        boundary=-5e-324 if isinstance(model, ensemble.GradientBoostingClassifier) else 0.0,
    )
    if not is_classifier(model) or internals.is_multilabel(model):
        count = len(core.base if isinstance(core, Forest) else core.weights)
        output = for_targets(replace(output, classes=output.classes and (0, 1)), count)
    trees = len(core.roots) if isinstance(core, Forest) else 0
    return Estimator(
        f"scikit-learn {name}" + f", {trees:,} trees" * (trees > 1),
        core,
        output,
        scores or getattr(model, "decision_function", model.predict),
        model.predict,
        model.predict_proba if output.has_probabilities else None,
    )


def _several_labels(model: Any) -> Estimator:
    """Read trees whose leaves hold the shares of the classes of several targets."""
    members = tuple(Output(class_labels(model, target)) for target in range(model.n_outputs_))
    return Estimator(
        f"scikit-learn {type(model).__name__}",
        _averaged(model),
        SharedOutput(members=members, widths=tuple(map(int, model.n_classes_))),
        lambda rows: np.hstack(model.predict_proba(rows)),
        model.predict,
        model.predict_proba,
    )


def _detector(model: Any) -> Estimator:
    """Read a detector. Its score is the negative of `score_samples`, so it rises for outliers."""
    name, threshold = f"scikit-learn {type(model).__name__}", -float(np.ravel(model.offset_)[0])

    def strangeness(rows: Any) -> Any:
        return -model.score_samples(rows)

    def is_outlier(rows: Any) -> Any:
        return model.predict(rows) < 0

    if not isinstance(model, ensemble.IsolationForest):
        core = Linear(-np.atleast_2d(model.coef_).astype(np.float64), np.zeros(1))
        return Estimator(name, core, Output.detector(threshold), strangeness, is_outlier)
    return Estimator(
        f"{name}, {len(model.estimators_):,} trees",
        _isolating(model),
        Output.detector(threshold, "exp", float(np.log(2))),
        lambda rows: np.log2(strangeness(rows)),
        is_outlier,
    )


def _steps(model: Any) -> list[Any]:
    """Return the transformers and then the estimator, looking inside a parameter search."""
    steps = flatten(model)
    if not steps:
        raise untrained(model)
    best = getattr(steps[-1], "best_estimator_", None)
    return steps if best is None else [*steps[:-1], *_steps(best)]


def _link(model: Any) -> Link:
    if not is_classifier(model):
        return "exp" if internals.has_log_link(model) else "identity"
    if not hasattr(model, "predict_proba") or getattr(model, "loss", None) == "modified_huber":
        return "margin"
    if len(model.classes_) == 2:
        return "sigmoid"
    one_against_rest = (
        isinstance(model, linear_model.SGDClassifier)
        or getattr(model, "multi_class", None) == "ovr"
        or getattr(model, "solver", None) == "liblinear"
    )
    return "shared_sigmoid" if one_against_rest else "softmax"


def _is_linear(model: Any) -> bool:
    known = isinstance(model, svm.LinearSVC | svm.LinearSVR | LinearDiscriminantAnalysis) or any(
        kind.__module__.startswith("sklearn.linear_model.") for kind in type(model).__mro__
    )
    return known and hasattr(model, "coef_")


def _linear(model: Any) -> Linear:
    weights = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    weights = np.atleast_2d(np.asarray(weights, np.float64))
    return Linear(weights, np.zeros(len(weights)) + np.ravel(model.intercept_))


def _tree(estimator: Any, scale: float = 1.0, output: int = 0) -> Tree:
    nodes = estimator.tree_
    values = np.hstack([nodes.value[:, k, :count] for k, count in enumerate(nodes.n_classes)])
    return Tree(
        column=nodes.feature,
        threshold=nodes.threshold,
        missing_left=nodes.missing_go_to_left,
        left=nodes.children_left,
        right=nodes.children_right,
        values=values if scale == 1 else values * scale,
        output=output,
    )


def _averaged(model: Any) -> Forest:
    trees = [_tree(member) for member in getattr(model, "estimators_", [model])]
    base = np.zeros(trees[0].values.shape[1])
    return Forest(trees, model.n_features_in_, lambda: base, Rules(float32=True), len(trees))


def _isolating(model: Any) -> Forest:
    """The score is 2 to the power of minus a row's mean depth, as a share of the usual depth."""
    trees = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        nodes, plain = member.tree_, _tree(member)
        depths = nodes.compute_node_depths() + internals.usual_depth(nodes.n_node_samples) - 1.0
        # Trees that take every column take them in order, whatever was drawn for them.
        drawn = (
            plain.column if len(columns) == model.n_features_in_ else columns[plain.column.clip(0)]
        )
        trees.append(replace(plain, column=drawn, values=-depths[:, None]))
    usual = len(trees) * float(internals.usual_depth([model.max_samples_])[0])
    return Forest(trees, model.n_features_in_, lambda: np.zeros(1), Rules(float32=True), usual)


def _boosted(model: Any) -> Forest:
    if not isinstance(model.init_, str | DummyClassifier | DummyRegressor):
        raise NoExactSplit(
            f"boosting starts from a {type(model.init_).__name__}, which needs the raw values, as "
            "init=None would not."
        )
    trees = [
        _tree(member, model.learning_rate, output)
        for stage in model.estimators_
        for output, member in enumerate(stage)
    ]
    base = internals.boosting_base(model)
    return Forest(trees, model.n_features_in_, base.ravel, Rules(float32=True))


def _histogram(model: Any) -> Forest:
    trees = []
    for stage in internals.histogram_stages(model):
        for output, predictor in enumerate(stage):
            nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
            is_leaf = nodes["is_leaf"] > 0
            by_set = np.flatnonzero((nodes["is_categorical"] > 0) & ~is_leaf).tolist()
            trees.append(
                Tree(
                    column=nodes["feature_idx"],
                    threshold=nodes["num_threshold"],
                    missing_left=nodes["missing_go_to_left"],
                    left=np.where(is_leaf, -1, nodes["left"].astype(np.int64)),
                    right=nodes["right"],
                    values=nodes["value"][:, None],
                    output=output,
                    sets={n: bitset_members(bitsets[nodes["bitset_idx"][n]]) for n in by_set},
                )
            )
    return Forest(trees, model.n_features_in_, internals.histogram_base(model).ravel, Rules())
