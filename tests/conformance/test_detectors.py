"""Outlier detectors give a `score` that rises for stranger readings, and true for an outlier."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import SGDOneClassSVM
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from tests.conformance.families import same
from tests.conformance.onnx_graphs import autoencoder, run
from tests.conformance.small_models import PIPELINE, X, split_on, timed
from thinwire.factoring.split import split
from thinwire.flows.replay import replay

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = X.mul(np.where(X.index % 10 == 0, 4, 1), axis=0)
FOREST = {"n_estimators": 10, "random_state": 0}


@pytest.mark.parametrize(
    "model",
    [
        IsolationForest(**FOREST),
        IsolationForest(max_features=2, contamination=0.1, **FOREST),
        make_pipeline(StandardScaler(), IsolationForest(bootstrap=True, **FOREST)),
        SGDOneClassSVM(random_state=0),
        make_pipeline(StandardScaler(), OneClassSVM(nu=0.1)),
        EllipticEnvelope(random_state=0),
        LocalOutlierFactor(novelty=True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_detector_gives_the_librarys_score_and_outliers(model):
    predictions = replay(split_on(model.fit(X)), timed(ROWS)).predictions
    assert predictions.columns[2:5] == ["prediction", "score", "missing"]
    assert predictions["prediction"].to_list() == (model.predict(ROWS) < 0).tolist()
    assert 0 < predictions["prediction"].mean() < 1
    same(predictions["score"].to_numpy(), -model.score_samples(ROWS), 1e-5)


def test_an_autoencoder_scores_by_its_error_and_takes_a_threshold():
    rows = X.assign(a_y=X["a_x"] * 2 + X["a_y"] / 10, b_x=X["b_y"] - X["a_x"])
    model, broken = autoencoder(rows.to_numpy()), rows.assign(a_y=-rows["a_y"])
    errors = [np.square(run(model, it.to_numpy()) - it).mean(axis=1) for it in (rows, broken)]
    for threshold, limit in ((None, errors[0].quantile(0.99)), (0.5, 0.5)):
        bundle = split_on(model, rows, feature_names=list(X), threshold=threshold)
        predictions = replay(bundle, timed(broken)).predictions
        same(predictions["score"].to_numpy(), errors[1], 1e-5)
        assert predictions["prediction"].to_list() == (errors[1] > limit).tolist()
        assert predictions["prediction"].mean() > 0.5


def test_a_detector_that_was_exported_to_onnx_is_still_one():
    model = OneClassSVM(nu=0.1).fit(X)
    bundle = split_on(to_onnx(model, X[:1].to_numpy(np.float32)), feature_names=list(X))
    predictions = replay(bundle, timed(ROWS + 0.01)).predictions
    assert predictions["prediction"].to_list() == (model.predict(ROWS + 0.01) < 0).tolist()
    same(predictions["score"].to_numpy(), -model.decision_function(ROWS + 0.01), 1e-4)


def test_labels_score_a_detector_and_a_gateway_can_answer_for_it():
    model = IsolationForest(**FOREST).fit(X)
    devices = PIPELINE["devices"] | {"b": {"channels": ["b_*"], "parent": "a"}}
    pipeline = PIPELINE | {"devices": devices, "recording": {"target": "fault"}, "offload": "never"}
    rows = timed(ROWS).assign(fault=(model.predict(ROWS) < 0).astype(int))
    replayed = replay(split(pipeline, model, rows), rows)
    assert replayed.summary["score"]["value"] == 1
    assert replayed.predictions["score"].null_count() == len(rows)
