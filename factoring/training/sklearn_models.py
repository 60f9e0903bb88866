"""Forests, single trees and linear models, each sized on the validation rows."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.training.examples import Examples, examples, split_trained
from thinwire.factoring.training_task import Task, Trained

FOREST_TREES = 40
FOREST_TREE_ROWS = 30_000


def train_tree(task: Task) -> Bundle:
    """Return the bundle of one tree, grown until more leaves stop helping."""
    kind = DecisionTreeRegressor if task.classes is None else DecisionTreeClassifier
    leaves = (16, 64, 256, 1024, 4096)
    return _best(task, (kind(max_leaf_nodes=most, random_state=task.seed) for most in leaves))


def train_forest(task: Task) -> Bundle:
    """Return the bundle of a random forest, grown until more leaves stop helping."""
    kind = RandomForestRegressor if task.classes is None else RandomForestClassifier
    settings = {
        "n_estimators": FOREST_TREES,
        "max_features": "sqrt" if task.classes else 1 / 3,
        "max_samples": FOREST_TREE_ROWS if len(task.training) > 2 * FOREST_TREE_ROWS else None,
        "random_state": task.seed,
        "n_jobs": -1,
    }
    return _best(task, (kind(max_leaf_nodes=most, **settings) for most in (32, 256, 2048)))


def train_linear(task: Task) -> Bundle:
    """Return the bundle of a ridge or logistic regression, penalised as much as helps."""
    table = task.training
    is_text = np.array([name in table.categories for name in table.values])
    sizes = [len(table.categories[name]) for name in table.values if name in table.categories]

    def model(penalty: float) -> Any:
        numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
        known = [np.arange(size, dtype=float) for size in sizes]
        texts = OneHotEncoder(categories=known, handle_unknown="ignore", sparse_output=False)
        columns = make_column_transformer(
            (numbers, np.flatnonzero(~is_text)), (texts, np.flatnonzero(is_text))
        )
        if task.classes is None:
            return make_pipeline(columns, Ridge(penalty))
        return make_pipeline(columns, LogisticRegression(C=1 / penalty, max_iter=200))

    return _best(task, map(model, (1000.0, 30.0, 1.0, 0.03)), silence=False)


def _best(task: Task, ever_freer: Iterable[Any], silence: bool = True) -> Bundle:
    """Fit each model in turn, and keep the last before the validation error rises."""
    training, validation = (
        examples(task, table, silence=silence) for table in (task.training, task.validation)
    )
    best, least = None, np.inf
    for model in ever_freer:
        _fitted(model, training)
        if task.classes is None:
            errors = np.square(model.predict(validation.values) - validation.answers)
        else:
            # Unlike accuracy, the Brier score moves while a rare class is still being learnt.
            truth = model.classes_ == validation.answers[:, None]
            errors = np.square(model.predict_proba(validation.values) - truth).mean(axis=1)
        if (error := np.average(errors, weights=validation.weights)) >= least:
            break
        best, least = model, error

    def again(task: Task) -> Bundle:
        rows = examples(task, task.training, silence=silence)
        return split_trained(task, _fitted(clone(best), rows))

    return Trained(split_trained(task, best), again)


def _fitted(model: Any, rows: Examples) -> Any:
    last_step = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
    weights = {f"{last_step}sample_weight": rows.weights}
    with warnings.catch_warnings():
        # A fit that is cut short is judged by its validation error like any other.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(rows.values.astype(np.float64), rows.answers, **weights)
