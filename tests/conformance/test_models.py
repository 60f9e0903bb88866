"""Each library's objectives, boosters, early stopping and older files."""

from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model, svm, tree
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from tests.conformance.families import same
from tests.conformance.running import outcome, predict
from tests.conformance.small_models import AMOUNT, GRADE, QUIET, X, boosted, light, split_on
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        *(({"objective": f"reg:{name}"}, AMOUNT) for name in ("gamma", "tweedie", "absoluteerror")),
        ({"objective": "count:poisson"}, AMOUNT),
        ({"objective": "survival:cox"}, AMOUNT),
        ({"objective": "reg:logistic"}, GRADE / 2),
        ({"objective": "reg:quantileerror", "quantile_alpha": 0.9}, AMOUNT),
        ({"objective": "rank:ndcg"}, GRADE),
        ({"objective": "binary:logitraw"}, GRADE > 0),
        ({"objective": "binary:hinge"}, GRADE > 0),
        ({"objective": "multi:softmax", "num_class": 3}, GRADE),
        (
            {"objective": "multi:softmax", "num_class": 3, "multi_strategy": "multi_output_tree"},
            GRADE,
        ),
        ({"booster": "dart", "rate_drop": 0.5}, AMOUNT + 100),
        ({"num_parallel_tree": 3, "subsample": 0.5}, AMOUNT),
        ({"tree_method": "exact", "gamma": 2, "max_depth": 6}, AMOUNT),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_xgboost_objectives_and_boosters_predict_as_the_library(settings, target):
    model = boosted(target, **settings)
    same(predict(split_on(model), X), model.predict(xgboost.DMatrix(X)), 1e-6)


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        *(({"objective": name}, AMOUNT) for name in ("poisson", "tweedie", "quantile", "mape")),
        ({"objective": "regression", "reg_sqrt": True}, AMOUNT),
        ({"objective": "cross_entropy_lambda"}, GRADE / 2),
        ({"objective": "binary", "sigmoid": 0.7}, GRADE > 0),
        ({"objective": "multiclassova", "num_class": 3}, GRADE),
        ({"boosting": "dart", "drop_rate": 0.5}, AMOUNT),
        ({"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}, AMOUNT),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_lightgbm_objectives_and_boosters_predict_as_the_library(settings, target):
    model = light(target, **settings)
    ours = outcome(split_on(model), X)
    last = ours.prediction if ours.probabilities is None else ours.probabilities[-1]
    same(last, model.predict(X).reshape(len(X), -1)[:, -1], 1e-9)


def test_rankers_give_their_scores():
    for ranker in (
        lightgbm.LGBMRanker(n_estimators=4, verbose=-1),
        xgboost.XGBRanker(n_estimators=4),
    ):
        ranker.fit(X, GRADE, group=[100] * 3)
        same(predict(split_on(ranker), X), ranker.predict(X), 1e-6)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (linear_model.Lasso(0.01), AMOUNT),
        (linear_model.GammaRegressor(), AMOUNT),
        (linear_model.TweedieRegressor(power=1.5), AMOUNT),
        (linear_model.TweedieRegressor(power=0), AMOUNT),
        (linear_model.SGDClassifier(loss="log_loss", random_state=0), GRADE),
        (linear_model.LogisticRegression(), GRADE.map({0: "low", 1: "mid", 2: "high"})),
        (svm.LinearSVC(), GRADE > 0),
        (ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=4), GRADE > 0),
        (ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=4), AMOUNT),
        (GridSearchCV(tree.DecisionTreeRegressor(), {"max_depth": [2, 3]}, cv=2), AMOUNT),
        (make_pipeline(SelectKBest(f_regression, k=2), linear_model.Ridge()), AMOUNT),
        (make_pipeline(xgboost.XGBRegressor(n_estimators=4, missing=1.0)), AMOUNT),
    ],
    ids=lambda value: "" if isinstance(value, pd.Series) else type(value).__name__,
)
def test_other_estimators_predict_as_the_library(model, target):
    same(predict(split_on(model.fit(X, target)), X), model.predict(X), 1e-5)


def test_early_stopping_counts_as_it_does_for_whoever_saved_the_model(tmp_path):
    wrapper = xgboost.XGBRegressor(n_estimators=60, early_stopping_rounds=3, learning_rate=0.9)
    wrapper.fit(X[:150], AMOUNT[:150], eval_set=[(X[150:], AMOUNT[150:])], verbose=False)
    booster = wrapper.get_booster()
    assert not np.allclose(wrapper.predict(X), booster.inplace_predict(X))
    booster.save_model(tmp_path / "booster.json")
    wrapper.save_model(tmp_path / "wrapper.json")
    for model in (wrapper, tmp_path / "wrapper.json"):
        same(predict(split_on(model), X), wrapper.predict(X), 0)
    for model in (booster, tmp_path / "booster.json"):
        same(predict(split_on(model), X), booster.inplace_predict(X), 0)

    training, held = (
        lightgbm.Dataset(X[part], AMOUNT[part]) for part in (slice(150), slice(150, None))
    )
    stopped = lightgbm.train(
        QUIET | {"learning_rate": 0.9, "early_stopping_round": 3},
        training,
        valid_sets=[held],
        keep_training_booster=True,
    )
    assert stopped.best_iteration < stopped.current_iteration()
    same(predict(split_on(stopped), X), stopped.predict(X), 0)


@pytest.mark.parametrize("name", ["binary.json", "multiclass.ubj", "poisson.json"])
def test_files_saved_by_xgboost_2_predict_as_it_did(name):
    folder = Path(__file__).parent / "xgboost2"
    answers = pd.read_csv(folder / "answers.csv")
    rows = answers[["a_x", "b_x", "b_mode"]]
    with pytest.raises(UserError, match='--categories "b_mode='):
        split_on(folder / name, rows)
    ours = outcome(
        split_on(folder / name, rows, categories={"b_mode": ["eco", "fan", "heat"]}), rows
    )
    last = ours.prediction if ours.probabilities is None else ours.probabilities[-1]
    same(last, answers[name], 1e-6)
