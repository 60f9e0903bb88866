"""A small table on two devices, and quick ways to train on it."""

import lightgbm
import numpy as np
import pandas as pd
import xgboost

from thinwire.factoring.split import split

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


def timed(rows):
    return rows.assign(time=pd.date_range("2024-01-01", periods=len(rows), freq="s", tz="UTC"))


def split_on(model, rows=X, **options):
    return split(PIPELINE, model, timed(rows), **options)


def boosted(target=AMOUNT, rows=X, rounds=5, **settings):
    matrix = xgboost.DMatrix(rows, target, enable_categorical=True)
    return xgboost.train({"max_depth": 3, "nthread": 1} | settings, matrix, rounds)


def light(target=AMOUNT, rows=X, **settings):
    return lightgbm.train(QUIET | settings, lightgbm.Dataset(rows, target), 5)
