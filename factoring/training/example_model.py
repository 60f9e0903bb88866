"""An ordinary model, as a user would bring one. The demo splits it."""

import polars as pl
from xgboost import XGBClassifier


def fit_example(features: pl.DataFrame, target: pl.Series, seed: int) -> XGBClassifier:
    """Fit XGBoost to classes that are numbered from 0."""
    model = XGBClassifier(n_estimators=30, max_depth=5, random_state=seed, n_jobs=1)
    model.fit(features.to_numpy(), target.to_numpy())
    model.get_booster().feature_names = features.columns
    return model
