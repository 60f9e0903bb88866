"""The tree head against each source library's own prediction, on one thread.

The head gets codes and the library floats, each in the layout that it likes best.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import lightgbm
import numpy as np
import xgboost
from sklearn.ensemble import RandomForestClassifier

from benchmarks import workload
from benchmarks.verdict import Figure, conclude, cpu_seconds
from thinwire.factoring.split import split

XGBOOST_TARGETS = {1: 3, 25: 3, 4096: 10}
NO_SLOWER = dict.fromkeys(XGBOOST_TARGETS, 1)


def compare(
    name: str, model: Any, predict: Callable[[Any], Any], targets: dict[int, int]
) -> Iterator[Figure]:
    """Time `predict`, which gives raw scores, and the head on the same test rows."""
    train, test = workload.reference_rows()
    bundle = split(workload.reference_pipeline(), model, train.gather_every(10))
    head = bundle.cloud.head
    for count, target in targets.items():
        # Rows from all over the recording, and other ones in each call, so that neither side
        # runs on a branch predictor that has learnt them.
        rows = test.sample(max(count, 500), shuffle=True, seed=count)
        rows = rows.select(workload.reference_channels())
        stacked = bundle.partials({row.name: row.to_numpy().astype(np.float64) for row in rows})
        calls = len(rows) // count
        floats = np.split(rows.to_numpy(order="c"), calls)
        codes = [block.copy() for block in np.split(stacked, calls, axis=1)]
        expected = predict(floats[0]).reshape(count, -1)
        np.testing.assert_allclose(head.scores(codes[0]).T, expected, rtol=1e-5, atol=1e-5)
        theirs, ours = cpu_seconds(
            lambda floats=floats: list(map(predict, floats)),
            lambda codes=codes: list(map(head.scores, codes)),
            rounds=3,
        )
        label = f"{name}, {count:,} at a time ({ours / len(rows) * 1e6:.2f} us a row)"
        yield Figure(label, theirs / ours, "times as fast", at_least=target)


def compare_xgboost(name: str, model: xgboost.Booster) -> Iterator[Figure]:
    """Compare with `inplace_predict`, spared its check of feature names."""
    model.set_param("nthread", 1)

    def predict(rows: Any) -> Any:
        return model.inplace_predict(rows, predict_type="margin", validate_features=False)

    return compare(name, model, predict, XGBOOST_TARGETS)


def figures() -> Iterator[Figure]:
    """Train each model and compare."""
    yield from compare_xgboost("reference XGBoost", workload.reference_model())

    channels, rows = workload.reference_channels(), workload.reference_rows()[0].gather_every(3)
    values, labels = rows.select(channels).to_numpy(), rows["activity_id"].to_numpy() - 1

    # A regression keeps every tree full, where a classifier's late trees would be stumps.
    matrix = xgboost.DMatrix(values, labels, feature_names=channels)
    large = xgboost.train({"max_depth": 6, "eta": 0.02}, matrix, num_boost_round=5000)
    yield from compare_xgboost("XGBoost of 5,000 trees", large)

    settings = {"objective": "multiclass", "num_class": 19, "verbose": -1}
    leafwise = lightgbm.train(settings, lightgbm.Dataset(values, labels, feature_name=channels), 25)
    yield from compare(
        "LightGBM",
        leafwise,
        lambda rows: leafwise.predict(rows, raw_score=True, num_threads=1),
        NO_SLOWER,
    )

    forest = RandomForestClassifier(100, random_state=0, n_jobs=-1).fit(values, labels)
    forest.n_jobs = 1
    named = copy.copy(forest)
    named.feature_names_in_ = np.array(channels, object)
    yield from compare("forest of 100 deep trees", named, forest.predict_proba, NO_SLOWER)


if __name__ == "__main__":
    conclude(figures())
