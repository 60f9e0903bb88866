"""Writes the files beside it, from simulated data. Run it with XGBoost 2 and pandas installed."""

from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

assert xgboost.__version__.startswith("2.")
here, random = Path(__file__).parent, np.random.default_rng(0)
rows = pd.DataFrame(random.normal(size=(120, 2)).round(2), columns=["a_x", "b_x"])
rows["b_mode"] = pd.Categorical(random.choice(["eco", "fan", "heat"], len(rows)))
amount = rows["a_x"] - rows["b_x"] + 2 * (rows["b_mode"] == "fan")
rows.loc[::9, "a_x"] = np.nan
targets = {
    "binary.json": ({"objective": "binary:logistic"}, amount > 1.5),
    "multiclass.ubj": ({"objective": "multi:softprob", "num_class": 3}, amount.clip(0, 2).round()),
    "poisson.json": ({"objective": "count:poisson"}, amount.clip(0).round() * 3),
}
answers = rows.copy()
for name, (settings, target) in targets.items():
    matrix = xgboost.DMatrix(rows, target, enable_categorical=True)
    booster = xgboost.train(settings | {"max_depth": 3}, matrix, 2)
    booster.save_model(here / name)
    answers[name] = booster.predict(matrix).reshape(len(rows), -1)[:, -1]
answers.to_csv(here / "answers.csv", index=False)
