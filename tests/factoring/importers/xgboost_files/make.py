"""Writes the files beside it, from simulated data. Run it with XGBoost 2.1 and with 3.4."""

from pathlib import Path

import numpy as np
import xgboost

version = ".".join(xgboost.__version__.split(".")[:2])
here, rows = Path(__file__).parent, np.random.default_rng(0).normal(size=(40, 2)).round(2)
vector = {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}
models = {
    "2.1": {"vector": (vector, np.digitize(rows[:, 0], [-0.5, 0.5]))},
    "3.4": {
        "dart": ({"booster": "dart", "rate_drop": 0.5, "one_drop": 1}, 100 + 30 * rows[:, 0]),
        "plain": ({}, 100 + 30 * rows[:, 0]),
    },
}
for name, (settings, target) in models[version].items():
    matrix = xgboost.DMatrix(rows, target, feature_names=["a_x", "b_x"])
    booster = xgboost.train(settings | {"max_depth": 2}, matrix, 2)
    for form in ("json", "ubj"):
        booster.save_model(here / f"{name}-{version}.{form}")
    answers = booster.predict(matrix).reshape(len(rows), -1)[:, -1]
    np.savetxt(here / f"{name}-{version}.csv", np.column_stack([rows, answers]), "%.9g", ",")
