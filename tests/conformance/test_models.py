"""The corners of each library: thresholds, objectives, names, categories and refusals."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler, TargetEncoder
from threadpoolctl import threadpool_limits

from tests.conformance.families import same
from tests.conformance.running import outcome, predict
from thinwire.factoring import forest, from_xgboost
from thinwire.factoring.split import split
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")

PIPELINE = {
    "name": "test",
    "step": "1s",
    "max_delay": "10s",
    "devices": {"a": {"channels": ["a_*"]}, "b": {"channels": ["b_*"]}},
}
QUIET = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5, "min_data_per_group": 5}

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(300, 4)), columns=["a_x", "a_y", "b_x", "b_y"])
X["b_y"] = X["b_y"].round()
AMOUNT = np.exp((X["a_x"] + X["a_y"] * X["b_x"] + X["b_y"]) / 3)
GRADE = pd.Series(np.digitize(AMOUNT, [0.8, 1.2]))
MODE = pd.Series(random.choice(["eco", "fan", "heat", "off"], len(X)))
BY_MODE = AMOUNT + MODE.map({"eco": 2, "fan": 0, "heat": 3, "off": 1})


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def timed(rows):
    return rows.assign(time=pd.date_range("2024-01-01", periods=len(rows), freq="s", tz="UTC"))


def split_on(model, rows=X, **options):
    return split(PIPELINE, model, timed(rows), **options)


def boosted(target=AMOUNT, rows=X, rounds=5, **settings):
    matrix = xgboost.DMatrix(rows, target, enable_categorical=True)
    return xgboost.train({"max_depth": 3, "nthread": 1} | settings, matrix, rounds)


def light(target=AMOUNT, rows=X, **settings):
    return lightgbm.train(QUIET | settings, lightgbm.Dataset(rows, target), 5)


@cache
def narrow_scaled_tree():
    steps = StandardScaler(), tree.DecisionTreeRegressor(max_depth=5)
    return make_pipeline(*steps).fit(X.astype(np.float32), AMOUNT)


def xgboost_case():
    model = boosted()
    splits = model.trees_to_dataframe().dropna(subset="Split")
    return model, model.inplace_predict, zip(splits["Feature"], splits["Split"], strict=True)


def lightgbm_case(**settings):
    model = light(**settings)
    splits = model.trees_to_dataframe().dropna(subset="threshold")
    return model, model.predict, zip(splits["split_feature"], splits["threshold"], strict=True)


def tree_case(*front):
    model = make_pipeline(*front, tree.DecisionTreeRegressor(max_depth=5)).fit(X, AMOUNT)
    nodes = model[-1].tree_
    inner = nodes.feature >= 0
    values = np.tile(nodes.threshold[inner, None], 4)
    values = front[0].inverse_transform(values) if front else values
    columns = nodes.feature[inner]
    thresholds = values[np.arange(len(columns)), columns]
    return model, model.predict, zip(X.columns[columns], thresholds, strict=True)


def histogram_case():
    model = ensemble.HistGradientBoostingRegressor(max_iter=3).fit(X, AMOUNT)
    nodes = np.concatenate([stage[0].nodes for stage in model._predictors])
    nodes = nodes[nodes["is_leaf"] == 0]
    columns = X.columns[nodes["feature_idx"]]
    return model, model.predict, zip(columns, nodes["num_threshold"], strict=True)


@pytest.mark.parametrize(
    ("make", "infinite"),
    [
        (xgboost_case, True),
        (lightgbm_case, True),
        (lambda: lightgbm_case(zero_as_missing=True), True),
        (tree_case, False),
        (lambda: tree_case(StandardScaler()), False),
        (histogram_case, True),
    ],
    ids=["xgboost", "lightgbm", "zero as missing", "tree", "scaled tree", "histogram"],
)
def test_values_on_and_beside_every_threshold_get_the_librarys_leaf(make, infinite):
    model, oracle, thresholds = make()
    trials = [(name, value) for name in X for value in (0.0, -0.0, 1e-36, -1e-36, np.nan)]
    trials += [(name, value) for name in X for value in (np.inf, -np.inf) if infinite]
    for name, threshold in thresholds:
        narrow = np.float32(threshold)
        steps = np.nextafter(narrow, np.float32([-np.inf, np.inf])).astype(float)
        for centre in (threshold, float(narrow), *steps, *(steps + float(narrow)) / 2):
            trials += [(name, v) for v in (centre, *np.nextafter(centre, [-np.inf, np.inf]))]
    values = np.tile(X.to_numpy()[:60], (len(trials), 1, 1))
    for block, (name, value) in zip(values, trials, strict=True):
        block[:, X.columns.get_loc(name)] = value
    rows = pd.DataFrame(values.reshape(-1, 4), columns=X.columns)
    np.testing.assert_array_equal(predict(split_on(model), rows), oracle(rows))


def test_a_scaler_works_in_float32_where_the_data_does():
    model, narrow = narrow_scaled_tree(), X.astype(np.float32)
    bundle = split_on(model, narrow)
    part = bundle.parts["a"]
    edges = part.encoder.edges[0].astype(np.float32)
    values = np.concatenate([edges, *(np.nextafter(edges, np.float32(to)) for to in (-9, 9))])
    rows = narrow.iloc[np.tile(np.arange(len(X)), len(values))].copy()
    rows[part.features[0].name] = values.repeat(len(X))
    np.testing.assert_array_equal(predict(bundle, rows), model.predict(rows))


def test_a_threshold_that_is_one_step_off_stops_the_split(monkeypatch):
    right = forest.largest_rounding_within
    monkeypatch.setattr(forest, "largest_rounding_within", lambda t: np.nextafter(right(t), 9))
    with pytest.raises(UserError, match="cannot be split exactly"):
        split_on(boosted())


def test_a_wrong_link_stops_the_split(monkeypatch):
    right = from_xgboost._output
    monkeypatch.setattr(from_xgboost, "_output", lambda *a: replace(right(*a), link="identity"))
    with pytest.raises(UserError, match="a prediction differs"):
        split_on(boosted(objective="count:poisson"))


def test_crafted_rows_reach_every_threshold():
    checked = split_on(tree.DecisionTreeRegressor().fit(X, AMOUNT)).cloud.report["checked"]
    assert checked["thresholds_checked"] == checked["thresholds"] > 200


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


@pytest.mark.parametrize("train", [boosted, light])
@pytest.mark.parametrize(
    "spelling",
    [str.upper, {"eco": 12, "fan": 3, "heat": 7, "off": 1}.get, lambda text: f"é{text}"],
    ids=["text", "numbers", "accents"],
)
def test_categories_keep_their_meaning_when_the_data_has_them_in_another_order(train, spelling):
    rows = X.assign(b_mode=MODE.map(spelling))
    model = train(BY_MODE, rows.astype({"b_mode": "category"}))
    oracle = model.inplace_predict if train is boosted else model.predict
    expected = oracle(rows.astype({"b_mode": "category"}))
    # XGBoost cuts accented names short, so those must all be in the data to be recognised.
    lacking = rows if spelling("eco") == "éeco" and train is boosted else rows[MODE != "eco"]
    same(predict(split_on(model, lacking), rows), expected, 0)


def test_whole_numbers_declared_as_categories_are_read_as_the_library_reads_them():
    rows = X.assign(b_mode=MODE.map({"eco": 0, "fan": 1, "heat": 2, "off": 3}).astype(float))
    odd = rows.assign(b_mode=np.resize([-1, -0.5, 0.5, 1.99999999, 2.5, 3, 4, 99, np.nan], len(X)))
    model = lightgbm.train(
        QUIET, lightgbm.Dataset(rows, BY_MODE, categorical_feature=["b_mode"]), 5
    )
    same(predict(split_on(model, rows), odd), model.predict(odd), 0)
    kinds = {
        "feature_names": list(rows),
        "feature_types": [*"qqqq", "c"],
        "enable_categorical": True,
    }
    model = xgboost.train({}, xgboost.DMatrix(rows.to_numpy(), BY_MODE, **kinds), 4)
    same(predict(split_on(model, rows), odd), model.inplace_predict(odd.to_numpy()), 0)


def test_categories_that_no_split_tells_apart_share_a_code():
    rows = X.assign(b_mode=MODE)
    model = light(
        MODE.isin(["eco", "heat"]) * 1.0, rows.astype({"b_mode": "category"}), num_leaves=2
    )
    bundle = split_on(model, rows)
    assert bundle.devices == ("b",)
    assert bundle.cloud.report["unused"] == ["a"]
    assert bundle.parts["a"].encoder is None
    assert bundle.node("b").alphabets.tolist() == [2]


@pytest.mark.parametrize(
    "last", [linear_model.Ridge(), ensemble.GradientBoostingRegressor(n_estimators=9)]
)
def test_where_the_library_would_raise_the_mean_or_mode_stands_in(last):
    rows = (X + 50).assign(b_mode=MODE, b_y=X["b_y"])
    front = make_column_transformer((OneHotEncoder(), ["b_mode", "b_y"]), remainder="passthrough")
    model = make_pipeline(front, last).fit(rows, BY_MODE)
    gaps = rows.assign(a_x=np.nan, b_y=0.5, b_mode=np.resize(np.array(["new", None]), len(X)))
    filled = rows.assign(a_x=rows["a_x"].mean(), b_y=X["b_y"].mode()[0], b_mode=MODE.mode()[0])
    same(predict(split_on(model, rows), gaps), model.predict(filled), 1e-5)


def test_text_can_be_target_encoded_or_missing_as_none():
    rows = X.assign(b_mode=pd.Series(np.where(MODE == "off", None, MODE), dtype=object))
    for encoder in (TargetEncoder(), OneHotEncoder(handle_unknown="ignore")):
        front = make_column_transformer((encoder, ["b_mode"]), remainder="passthrough")
        model = make_pipeline(front, linear_model.Ridge()).fit(rows, BY_MODE)
        same(predict(split_on(model, rows), rows), model.predict(rows), 1e-5)


def test_whole_numbers_and_booleans_can_be_categories():
    rows = X.assign(a_on=X["a_x"] > 0, b_y=X["b_y"].astype(int))
    front = make_column_transformer(
        (OneHotEncoder(drop="if_binary"), ["a_on"]),
        (
            make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(min_frequency=9)),
            ["b_y"],
        ),
        (StandardScaler(), ["a_y", "b_y"]),
    )
    kinds = rows.astype({"a_on": "category", "b_y": "category"})
    histogram = ensemble.HistGradientBoostingRegressor(
        max_iter=4, categorical_features="from_dtype"
    )
    for model, view in (
        (make_pipeline(front, linear_model.Ridge()), rows),
        (make_pipeline(front, tree.DecisionTreeRegressor(max_depth=5)), rows),
        (histogram, kinds),
        (lightgbm.LGBMRegressor(n_estimators=4, verbose=-1), kinds),
    ):
        same(predict(split_on(model.fit(view, AMOUNT), rows), rows), model.predict(view), 1e-5)


def test_categories_spelt_otherwise_in_the_data_are_refused():
    model = light(BY_MODE, X.assign(b_mode=MODE.astype("category")))
    with pytest.raises(UserError, match=r"knows \"b_mode\" as 'eco'.*none of those"):
        split_on(model, X.assign(b_mode=MODE.str.upper()))


def test_a_linear_node_sends_sums_or_raw_values_whichever_are_fewer():
    three = split_on(linear_model.LogisticRegression().fit(X, GRADE))
    one = split_on(linear_model.Ridge().fit(X, AMOUNT))
    assert [len(bundle.node("a").silence) for bundle in (three, one)] == [2, 1]


def test_a_large_offset_costs_a_linear_model_no_precision():
    rows = X.assign(a_x=X["a_x"] + 1e8)
    model = linear_model.Ridge().fit(rows, AMOUNT)
    same(predict(split_on(model, rows), rows), model.predict(rows), 1e-6)


def test_calendar_features_cost_no_bytes():
    pipeline = PIPELINE | {"features": {"minute": {"calendar": "minute"}}}
    rows = X.assign(minute=np.arange(len(X)) // 60)
    for model in (tree.DecisionTreeRegressor(max_depth=4), linear_model.Ridge()):
        bundle = split(pipeline, model.fit(rows, AMOUNT + rows["minute"]), timed(X))
        assert bundle.cloud.report["calendar"] == ["minute"]
        same(predict(bundle, X), model.predict(rows), 1e-5)


@pytest.mark.parametrize("train", [boosted, light])
def test_features_are_bound_by_name_whatever_their_order_and_spaces(train):
    rows = X.rename(columns={"a_x": "a_x in m"})
    model = train(rows=rows[rows.columns[[2, 0, 3, 1]]])
    oracle = model.inplace_predict if train is boosted else model.predict
    ours = predict(split_on(model, rows[rows.columns[::-1]]), rows)
    same(ours, oracle(rows[rows.columns[[2, 0, 3, 1]]]), 0)


def test_a_misspelt_feature_is_named_with_the_nearest():
    with pytest.raises(UserError, match=r'needs "a_X".*Did you mean "a_x"'):
        split_on(boosted(rows=X.rename(columns={"a_x": "a_X"})))


def test_a_feature_given_to_two_devices_is_named():
    devices = {"a": {"channels": ["a_*", "b_x"]}, "b": {"channels": ["b_*"]}}
    with pytest.raises(UserError, match="b_x"):
        split(PIPELINE | {"devices": devices}, boosted(), timed(X))


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBRegressor(n_estimators=3),
        lightgbm.LGBMRegressor(verbose=-1),
        linear_model.Ridge(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_without_feature_names_is_refused_until_given_them(model):
    backwards = X[X.columns[::-1]]
    model.fit(backwards.to_numpy(), AMOUNT)
    with pytest.raises(UserError, match="--feature-names"):
        split_on(model)
    with pytest.raises(UserError, match="takes 4 features, got 2"):
        split_on(model, feature_names=["a_x", "a_y"])
    ours = predict(split_on(model, feature_names=list(backwards)), X)
    same(ours, model.predict(backwards.to_numpy()), 1e-5)


def test_numbered_classes_are_scored_only_once_named():
    names = ["low", "mid", "high"]
    pipeline = PIPELINE | {"recording": {"target": "grade"}}
    rows = timed(X).assign(grade=np.array(names)[GRADE])
    model = boosted(GRADE, objective="multi:softprob", num_class=3)
    assert "--classes" in split(pipeline, model, rows).cloud.report["score"]["reason"]
    score = split(pipeline, model, rows, classes=names).cloud.report["score"]
    assert score["value"] == pytest.approx((model.inplace_predict(X).argmax(1) == GRADE).mean())
    with pytest.raises(UserError, match="expected 3 different names"):
        split(pipeline, model, rows, classes=names[:2])


def fit(*steps, target=AMOUNT):
    return lambda: make_pipeline(*steps).fit(X, target)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (fit(MLPRegressor(max_iter=2)), "train --model mlp --teacher"),
        (fit(KNeighborsRegressor()), "KNeighborsRegressor cannot be split"),
        (fit(PCA(2), linear_model.Ridge()), "PCA cannot be split"),
        (fit(MinMaxScaler(clip=True), linear_model.Ridge()), "clip=True"),
        (fit(SimpleImputer(missing_values=-200), linear_model.Ridge()), "takes -200 for missing"),
        (fit(StandardScaler(), OneHotEncoder(), linear_model.Ridge()), "Encode it first"),
        (fit(linear_model.Ridge(), target=X), "several targets"),
        (fit(tree.DecisionTreeRegressor(), target=X), "several targets"),
        (fit(linear_model.Lasso(99)), "predicts a constant"),
        (fit(ensemble.GradientBoostingRegressor(init=linear_model.Ridge())), "init=None"),
        (lambda: boosted(X), "several targets"),
        (lambda: boosted(booster="gblinear"), "gblinear"),
        (lambda: boosted(gamma=1e9), "predicts a constant"),
        (lambda: boosted(rounds=0), "Train it first"),
        (lambda: light(linear_tree=True), "linear trees"),
        (linear_model.Ridge, "Train it first"),
        (xgboost.XGBRegressor, "Train it first"),
        (lightgbm.LGBMRegressor, "Train it first"),
        (dict, "expected a model from XGBoost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_exact_is_refused_with_the_reason(make, reason):
    model = make()
    with pytest.raises(UserError, match=reason):
        split_on(model)


def test_text_that_the_user_numbered_is_refused_until_its_numbering_is_given():
    order = ["off", "eco", "heat", "fan"]
    numbered, rows = X.assign(b_mode=MODE.map(order.index)), X.assign(b_mode=MODE)
    for model in (
        tree.DecisionTreeRegressor(),
        linear_model.Ridge(),
        xgboost.XGBRegressor(n_estimators=4),
    ):
        model.fit(numbered, BY_MODE)
        with pytest.raises(UserError, match='takes "b_mode" as a number'):
            split_on(model, rows)
        bundle = split_on(model, rows, categories={"b_mode": order})
        same(predict(bundle, rows), model.predict(numbered), 1e-5)
