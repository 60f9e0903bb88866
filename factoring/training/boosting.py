"""Boosted trees with no more thresholds than their accuracy needs.

Every threshold is a code that a device must tell apart, so it costs bytes. A first model is free
to split anywhere. Later ones may split only at a few places, chosen where the first gained most,
and the first of those that does about as well on the validation rows is kept.
"""

import json
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xgboost
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.training.examples import Examples, examples, split_trained
from thinwire.factoring.training_task import Task, Trained

Edges: TypeAlias = dict[int, NDArray[np.float32]]
"""The thresholds allowed for each numeric feature. With none, it is not used."""

THRESHOLD_BUDGETS = (8, 32)
"""The mean number of thresholds a feature, in the order tried."""
SAMPLE_ROWS = 25_000
MAX_ROUNDS = 400
PATIENCE_ROUNDS = 10
_THREADS_FROM_VALUES = 2_000_000
"""With fewer, threads mostly wait for each other, and far longer if any core is busy."""
_EDGE = float(np.finfo(np.float32).max)


@dataclass(frozen=True, slots=True)
class Boosted:
    """A model of raw features, and how it did on the validation rows."""

    booster: xgboost.Booster
    errors: NDArray[np.float64]
    """On all rows, and on those with no device silent: the RMSE or the share of wrong classes.

    For classes, also the mean of their own shares, so that a rare one is not given up.
    """
    edges: Edges | None


class Boosting:
    """Trains models for one task."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._training = examples(task, task.training)
        self._validation = examples(task, task.validation)
        table = task.training
        self._types = ["c" if name in table.categories else "q" for name in table.values]
        self._threads = 1 if self._training.values.size < _THREADS_FROM_VALUES else 0

    def frugal(self) -> Boosted:
        """Return the model with the fewest thresholds that is about as good as a free one."""
        free = self.fit()
        allowed = free.errors * 1.01
        if self._task.classes is not None:
            allowed = free.errors + np.minimum(free.errors / 4 + 0.001, 0.005)
        for budget in THRESHOLD_BUDGETS:
            edges = self.best_edges(free.booster, budget * self._types.count("q"))
            if not any(map(len, edges.values())):
                break
            if ((limited := self.fit(edges)).errors <= allowed).all():
                return limited
        return free

    def fit(self, edges: Edges | None = None) -> Boosted:
        """Train until the validation loss stops falling, splitting only at `edges` if given."""
        training = self._matrix(self._training, edges or {}, None)
        validation = self._matrix(self._validation, edges or {}, training)
        least_gain = 1e-4 * (1.0 if self._task.classes else float(self._training.answers.std()))
        stopping = xgboost.callback.EarlyStopping(
            rounds=PATIENCE_ROUNDS, min_delta=least_gain, save_best=True
        )
        booster = xgboost.train(
            self._settings(),
            training,
            MAX_ROUNDS,
            evals=[(validation, "validation")],
            callbacks=[stopping],
            verbose_eval=False,
        )
        errors = self._errors(booster.predict(validation))
        return Boosted(_with_raw_thresholds(booster, edges) if edges else booster, errors, edges)

    def repeat(self, rounds: int, edges: Edges | None) -> xgboost.Booster:
        """Train for a number of rounds that was found before."""
        training = self._matrix(self._training, edges or {}, None)
        booster = xgboost.train(self._settings(), training, rounds)
        return _with_raw_thresholds(booster, edges) if edges else booster

    def best_edges(self, booster: xgboost.Booster, total: int) -> Edges:
        """Share out about `total` thresholds among features and along each, by a model's gains."""
        trees = _trees(json.loads(booster.save_raw("json")))
        keys = ("left_children", "split_indices", "split_conditions", "loss_changes")
        left, columns, thresholds, gains = (np.concatenate([t[k] for t in trees]) for k in keys)
        # Roots temper the huge gains of the first few splits, so that fine ones get their turn.
        weights = np.sqrt(np.where(left < 0, 0.0, gains.clip(0)))
        edges = {}
        for column in np.flatnonzero(np.array(self._types) == "q").tolist():
            own = np.flatnonzero((columns == column) & (weights > 0))
            own = own[thresholds[own].argsort()]
            count = min(round(total * weights[own].sum() / (weights.sum() or 1)), 254)
            marks = (np.arange(count) + 0.5) / max(count, 1) * weights[own].sum()
            chosen = own[weights[own].cumsum().searchsorted(marks)]
            edges[column] = np.unique(thresholds[chosen].astype(np.float32))
        return edges

    def _settings(self) -> dict[str, Any]:
        classes = self._task.classes
        shared: dict[str, Any] = {"max_depth": 6, "seed": self._task.seed, "nthread": self._threads}
        if classes is None:
            return shared | {"objective": "reg:squarederror", "eta": 0.1, "min_child_weight": 10}
        # A tree that lacks some features learns to do without them, as when a device is silent.
        shared |= {"eta": 0.3, "colsample_bytree": min(max(16 / len(self._types), 0.4), 1.0)}
        if len(classes) == 2:
            return shared | {"objective": "binary:logistic"}
        return shared | {"objective": "multi:softprob", "num_class": len(classes)}

    def _matrix(self, rows: Examples, edges: Edges, like: Any) -> xgboost.DMatrix:
        values = rows.values.copy(order="F") if edges else rows.values
        for column, own in edges.items():
            known = ~np.isnan(values[:, column]) & (len(own) > 0)
            values[:, column] = np.where(
                known, own.searchsorted(values[:, column], "right"), np.nan
            )
        return xgboost.QuantileDMatrix(
            values,
            rows.answers,
            weight=rows.weights,
            feature_types=self._types,
            enable_categorical=True,
            ref=like,
            nthread=self._threads,
        )

    def _errors(self, predicted: NDArray[Any]) -> NDArray[np.float64]:
        answers = self._validation.answers
        if self._task.classes is None:
            squares = np.square(predicted - answers)
            return np.array([squares.mean() ** 0.5, squares[::2].mean() ** 0.5])
        wrong = (predicted.argmax(axis=1) if predicted.ndim == 2 else predicted > 0.5) != answers
        by_class = [wrong[answers == label].mean() for label in np.unique(answers)]
        weighted = wrong if self._validation.weights is None else wrong * self._validation.weights
        return np.array([weighted.mean(), weighted[::2].mean(), np.mean(by_class)])


def train_xgboost(task: Task) -> Bundle:
    """Return the bundle of `Boosting.frugal`, with thresholds from a sample of many rows."""
    boosted = Boosting(sampled := task.sampled(SAMPLE_ROWS)).frugal()
    return _trained(task, boosted if sampled is task else Boosting(task).fit(boosted.edges))


def boost_once(task: Task) -> Bundle:
    """Train XGBoost without its own search for thresholds, for features that are binned already."""
    return _trained(task, Boosting(task).fit())


def _trained(task: Task, boosted: Boosted) -> Trained:
    def again(task: Task) -> Bundle:
        rounds = boosted.booster.num_boosted_rounds()
        return split_trained(task, Boosting(task).repeat(rounds, boosted.edges))

    return Trained(split_trained(task, boosted.booster), again)


def _trees(document: Any) -> Any:
    return document["learner"]["gradient_booster"]["model"]["trees"]


def _with_raw_thresholds(booster: xgboost.Booster, edges: Edges) -> xgboost.Booster:
    """Turn a model of interval numbers into the same model of the values themselves."""
    document = json.loads(booster.save_raw("json"))
    bounds = {column: [-_EDGE, *own.tolist(), _EDGE] for column, own in edges.items()}
    for tree in _trees(document):
        conditions = tree["split_conditions"]
        for node, column in enumerate(tree["split_indices"]):
            if tree["left_children"][node] >= 0 and column in bounds:
                interval = np.clip(np.ceil(conditions[node]), 0, len(bounds[column]) - 1)
                conditions[node] = bounds[column][int(interval)]
    return xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
