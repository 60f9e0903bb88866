"""How a model meets the data: names, categories, gaps, and refusals."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsRegressor, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

from tests.conformance.families import same
from tests.conformance.running import predict
from tests.conformance.small_models import (
    AMOUNT,
    BY_MODE,
    GRADE,
    MODE,
    PIPELINE,
    QUIET,
    X,
    boosted,
    light,
    split_on,
    timed,
)
from thinwire.factoring.split import split
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")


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


def test_columns_that_the_model_drops_need_no_device():
    rows = X.assign(note="x")[["note", *X.columns[::-1]]]
    for chosen in (["a_x", "b_y"], [4, 1]):
        front = make_column_transformer((StandardScaler(), chosen))
        model = make_pipeline(front, linear_model.Ridge()).fit(rows, AMOUNT)
        same(predict(split_on(model), X), model.predict(rows), 1e-5)


def test_a_dummy_column_is_traced_to_its_text():
    rows = X.assign(a_mode=MODE)
    model = linear_model.Ridge().fit(pd.get_dummies(rows), BY_MODE)
    with pytest.raises(UserError, match=r'"a_mode_eco".*dummy column of "a_mode"'):
        split_on(model, rows)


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
        (fit(KernelRidge()), "KernelRidge is neither trees nor.*skl2onnx"),
        (fit(PCA(2), xgboost.XGBRegressor(n_estimators=2)), "step PCA.*XGBRegressor"),
        (fit(PCA(2)), "this PCA does not"),
        (fit(LocalOutlierFactor()), "this LocalOutlierFactor does not"),
        (fit(KNeighborsRegressor(), target=X), "predicts . targets"),
        (fit(SimpleImputer(missing_values=-200), linear_model.Ridge()), "takes -200 for missing"),
        (fit(StandardScaler(), OneHotEncoder(), linear_model.Ridge()), "Encode it first"),
        (fit(linear_model.Ridge(), target=X), "predicts . targets"),
        (fit(tree.DecisionTreeRegressor(), target=X), "predicts . targets"),
        (fit(linear_model.Lasso(99)), "predicts a constant"),
        (fit(ensemble.GradientBoostingRegressor(init=linear_model.Ridge())), "init=None"),
        (lambda: boosted(X), "predicts . targets"),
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
