"""One model with several outputs, against its own library's predictions."""

import catboost
import numpy as np
import polars as pl
import pytest
import xgboost
from onnx import TensorProto, helper, numpy_helper
from sklearn import linear_model
from sklearn.ensemble import RandomForestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from thinwire import UserError, replay, split
from thinwire.operators.models.grid import GridEncoder
from thinwire.recordings.simulator import simulate, simulated_pipeline

ROWS = simulate(sites=1, ticks=400, devices=2, channels=2).with_columns(
    heat=pl.col("load") ** 2,
    high=(pl.col("load") > 13).cast(int),
    loud=(pl.col("b_current") > pl.col("b_current").median()).cast(int),
    level=(pl.col("load").rank() // 134).replace_strict({0: "low", 1: "mid", 2: "top"}),
)
X = ROWS.select("^._.*$").to_pandas()
NUMBERS, FLAGS, LABELS = ["load", "heat"], ["high", "loud"], ["state", "level"]
SMALL = {"n_estimators": 3, "n_jobs": 1}


def pipeline(targets):
    return simulated_pipeline(devices=2, target=targets)


def predicted(bundle, targets):
    made = replay(bundle, ROWS).predictions
    return made.select(f"{target}_prediction" for target in targets).to_numpy()


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (DecisionTreeRegressor(max_depth=4), NUMBERS),
        (RandomForestClassifier(max_depth=4, **SMALL), LABELS),
        (make_pipeline(StandardScaler(), linear_model.Ridge()), NUMBERS),
        (linear_model.RidgeClassifier(), FLAGS),
        (xgboost.XGBRegressor(**SMALL), NUMBERS),
        (xgboost.XGBRegressor(multi_strategy="multi_output_tree", **SMALL), NUMBERS),
        (xgboost.XGBClassifier(**SMALL), FLAGS),
        (
            catboost.CatBoostRegressor(
                3, loss_function="MultiRMSE", verbose=0, allow_writing_files=False
            ),
            NUMBERS,
        ),
        (KNeighborsRegressor(2), NUMBERS),
        (make_pipeline(StandardScaler(), MultiOutputRegressor(linear_model.Lasso(0.1))), NUMBERS),
        (MultiOutputClassifier(DecisionTreeClassifier(max_depth=3)), LABELS),
    ],
    ids=lambda it: type(it).__name__,
)
def test_each_output_is_a_target(model, targets):
    model.fit(X, ROWS[targets].to_numpy())
    ours = predicted(split(pipeline(targets), model, ROWS, expect=ROWS), targets)
    if targets is NUMBERS:
        np.testing.assert_allclose(ours, model.predict(X), rtol=1e-5)
    else:
        assert (ours == model.predict(X)).all()


def test_a_boosters_labels_can_be_named_for_one_target():
    model = xgboost.XGBClassifier(**SMALL).fit(X, ROWS[FLAGS].to_numpy())
    bundle = split(pipeline(FLAGS), model.get_booster(), ROWS, classes={"loud": ["no", "yes"]})
    made = replay(bundle, ROWS).predictions
    np.testing.assert_allclose(made["high_p_1", "loud_p_yes"], model.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("predict", [None, "classes"])
def test_an_onnx_graph_gives_a_number_or_a_logit_for_each_target(predict):
    weights = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
    weights -= weights.mean(axis=0)
    given, made = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, width])
        for name, width in (("x", 4), ("y", 2))
    )
    product, fixed = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array
    graph = helper.make_graph([product], "g", [given], [made], [fixed(weights, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    bundle = split(pipeline(FLAGS), model, ROWS, feature_names=list(X), predict=predict)
    theirs = X.to_numpy() @ weights
    np.testing.assert_allclose(
        predicted(bundle, FLAGS), theirs > 0 if predict else theirs, atol=1e-4
    )


def test_whole_models_share_the_features_that_both_take():
    models = {
        "load": KNeighborsRegressor(2).fit(X.iloc[:, 1:], ROWS["load"]),
        "heat": KNeighborsRegressor(3).fit(X.iloc[:, ::-1], ROWS["heat"]),
    }
    bundle = split(pipeline(NUMBERS), models, ROWS)
    assert all(type(part.encoder) is GridEncoder for part in bundle.parts.values())
    report = bundle.cloud.report
    assert report["bytes"]["body"] < 1.05 * report["targets"]["heat"]["alone"]["body"]
    theirs = [it.predict(X[it.feature_names_in_]) for it in models.values()]
    np.testing.assert_allclose(predicted(bundle, NUMBERS).T, theirs, rtol=1e-5)


def test_categories_go_to_the_models_that_have_the_feature():
    rows = ROWS.with_columns(a_mode=pl.col("level"))
    numbered = X.assign(a_mode=ROWS["level"].rank("dense").to_numpy() - 1)
    models = [DecisionTreeRegressor(max_depth=3).fit(it, ROWS["load"]) for it in (numbered, X)]
    categories = {"a_mode": ["low", "mid", "top"]}
    made = replay(split(pipeline(NUMBERS), models, rows, categories=categories), rows).predictions
    assert (made["load_prediction"].to_numpy() == models[0].predict(numbered)).all()
    with pytest.raises(UserError, match='no model has "a_mood"'):
        split(pipeline(NUMBERS), models, rows, categories={"a_mood": ["low"]})


@pytest.mark.parametrize(
    ("model", "targets", "complaint"),
    [
        (linear_model.Ridge(), "load", "predicts 2 targets, and pipeline names 1: load. List"),
        (MultiOutputRegressor(linear_model.Ridge()), [*FLAGS, "load"], "models for 2 targets"),
        (KNeighborsClassifier(), FLAGS, "Put it in a MultiOutputClassifier"),
    ],
)
def test_outputs_that_do_not_match_the_targets_are_refused(model, targets, complaint):
    with pytest.raises(UserError, match=complaint):
        split(pipeline(targets), model.fit(X, ROWS[FLAGS].to_numpy()), ROWS)
