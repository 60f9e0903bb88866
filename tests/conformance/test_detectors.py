"""Outlier detectors give a `score` that rises for stranger readings, and true for an outlier."""

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import SGDOneClassSVM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.conformance.families import same
from tests.conformance.small_models import PIPELINE, X, split_on, timed
from thinwire.factoring.split import split
from thinwire.flows.replay import replay

ROWS = X.mul(np.where(X.index % 10 == 0, 4, 1), axis=0)
FOREST = {"n_estimators": 10, "random_state": 0}


@pytest.mark.parametrize(
    "model",
    [
        IsolationForest(**FOREST),
        IsolationForest(max_features=2, contamination=0.1, **FOREST),
        make_pipeline(StandardScaler(), IsolationForest(bootstrap=True, **FOREST)),
        SGDOneClassSVM(random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_detector_gives_the_librarys_score_and_outliers(model):
    predictions = replay(split_on(model.fit(X)), timed(ROWS)).predictions
    assert predictions.columns[2:5] == ["prediction", "score", "missing"]
    assert predictions["prediction"].to_list() == (model.predict(ROWS) < 0).tolist()
    assert 0 < predictions["prediction"].mean() < 1
    same(predictions["score"].to_numpy(), -model.score_samples(ROWS), 1e-5)


def test_labels_score_a_detector_and_a_gateway_can_answer_for_it():
    model = IsolationForest(**FOREST).fit(X)
    devices = PIPELINE["devices"] | {"b": {"channels": ["b_*"], "parent": "a"}}
    pipeline = PIPELINE | {"devices": devices, "recording": {"target": "fault"}, "offload": "never"}
    rows = timed(ROWS).assign(fault=(model.predict(ROWS) < 0).astype(int))
    replayed = replay(split(pipeline, model, rows), rows)
    assert replayed.summary["score"]["value"] == 1
    assert replayed.predictions["score"].null_count() == len(rows)
