"""Values on and beside thresholds, and the check that guards them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.conformance.running import predict
from tests.conformance.small_models import (
    AMOUNT,
    X,
    boosted,
    light,
    split_on,
)
from thinwire.factoring.importers import forest, from_xgboost
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")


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
