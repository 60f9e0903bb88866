"""An ordinary model, as a user would bring one. The demo splits it."""

import polars as pl
from xgboost import XGBClassifier


def fit_example(features: pl.DataFrame, target: pl.Series, seed: int) -> XGBClassifier:
    """Fit XGBoost to a text target. Its class k is the k-th of the texts in sorted order."""
    model = XGBClassifier(n_estimators=30, max_depth=5, random_state=seed, n_jobs=1)
    model.fit(features.to_numpy(), target.rank("dense").to_numpy() - 1)
    model.get_booster().feature_names = features.columns
    return model
