"""An order-2 polynomial over all features. It is a baseline only, since it cannot be split."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from thinwire.factoring.neural.inputs import learn_inputs
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.scores import score
from thinwire.factoring.training_task import Task

RIDGE_PENALTIES = (1e7, 1e6, 1e5, 1e4, 1e3, 1e2, 1e1, 1e0)
"""On the products alone, so that the largest comes close to the linear model."""
LOGISTIC_PENALTIES = (100.0, 1.0, 0.01)


def polynomial_score(task: Task) -> float:
    """Lower the penalty until the validation score worsens, and return the test score."""
    inputs = learn_inputs(task.training, windows=False).values()
    is_number = np.concatenate([own.scaling.categories < 0 for own in inputs])

    def terms(table: FeatureTable) -> Any:
        plain = np.hstack([own.rows(table)[0][:, 0] for own in inputs])
        numbers = plain[:, is_number]
        products = [numbers[:, i:] * numbers[:, i, None] for i in range(numbers.shape[1])]
        return np.hstack([np.ones((len(table), 1), np.float32), plain, *products])

    x, y = terms(task.training), task.answers(task.training)
    held = [(terms(table), task.answers(table)) for table in (task.validation, task.test)]
    sign, scores = (-1 if task.classes else 1), []
    for predict in _logistic(x, y) if task.classes else _ridge(x, y, 1 + len(is_number)):
        validation, test = (score(task, predict(rows), answers) for rows, answers in held)
        if scores and sign * validation > sign * scores[-1][0]:
            break
        scores.append((validation, test))
    return scores[-1][1]


def _ridge(x: Any, y: Any, linear_terms: int) -> Iterator[Any]:
    x = x.astype(np.float64)
    gram, moments = x.T @ x, x.T @ y
    for penalty in RIDGE_PENALTIES:
        diagonal = np.where(np.arange(len(gram)) < linear_terms, 1.0, penalty)
        weights = linalg.cho_solve(linalg.cho_factor(gram + np.diag(diagonal)), moments)
        yield lambda rows, weights=weights: rows @ weights


def _logistic(x: Any, y: Any) -> Iterator[Any]:
    model = LogisticRegression(max_iter=200, warm_start=True)
    for penalty in LOGISTIC_PENALTIES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.set_params(C=1 / penalty).fit(x, y)
        yield model.predict
