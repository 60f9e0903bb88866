"""A model that was trained in pandas, on features of the user's own, runs from raw channels."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

from thinwire.factoring.features import features
from thinwire.factoring.split import split
from thinwire.flows.replay import replay

STATIONS = ["dongsi", "gucheng", "tiantan"]
WINDS = [f"{own}_wind_dir" for own in STATIONS]


def forecast(data_dir, *averaged):
    """Return the raw channels, the table that pandas makes of them, and the pipeline."""
    raw = pd.read_parquet(data_dir / "beijing_air.parquet").set_index("timestamp")
    numbers = [f"{own}_{name}" for own in STATIONS for name in averaged]
    raw = raw[numbers + WINDS]
    table, declared = raw.astype(dict.fromkeys(WINDS, "category")), {"hour": {"calendar": "hour"}}
    for name in numbers:
        table[f"{name}_lag3"] = raw[name].shift(3)
        table[f"{name}_day"] = raw[name].rolling(24, min_periods=12).mean()
        declared[f"{name}_lag3"] = {"channel": name, "lag": 3}
        declared[f"{name}_day"] = {"channel": name, "stat": "mean", "length": 24, "min_count": 12}
    table["hour"] = raw.index.hour
    pipeline = {
        "name": "air",
        "step": "1h",
        "max_delay": "24h",
        "horizon": "1h",
        "recording": {"time": "timestamp", "target": "tiantan_pm25"},
        "devices": {own: {"channels": [f"{own}_*"]} for own in STATIONS},
        "features": declared,
    }
    return raw, table, pipeline


def differences(raw, table, pipeline):
    """Train on a table. Return the split's comparison, and how far replay is from the model."""
    target = raw["tiantan_pm25"].shift(-1)
    known = target.notna()
    model = lightgbm.LGBMRegressor(n_estimators=60, n_jobs=1, verbose=-1)
    model.fit(table[known], target[known])
    bundle = split(pipeline, model, raw, expect=table)
    predicted = replay(bundle, raw).predictions["prediction"].to_numpy()
    return bundle.cloud.report["expected"], np.abs(predicted - model.predict(table))


def test_a_next_hour_model_of_the_beijing_data_replays_to_its_own_predictions(data_dir):
    expected, apart = differences(*forecast(data_dir, "pm25"))
    assert expected["flipped_codes"] == expected["changed_predictions"] == 0
    assert not apart.any()


def test_split_tells_exactly_what_the_rounding_of_running_sums_changes(data_dir):
    expected, apart = differences(*forecast(data_dir, "pm25", "temp", "wind_speed"))
    assert expected["changed_predictions"] == np.count_nonzero(apart) > 0
    assert expected["largest_change"] == pytest.approx(apart.max())


def test_training_on_the_table_of_features_leaves_no_difference(data_dir):
    raw, table, pipeline = forecast(data_dir, "pm25", "temp", "wind_speed")
    means = list(table.filter(like="_day"))
    table[means] = features(pipeline, raw)[means].to_numpy()
    assert not differences(raw, table, pipeline)[1].any()
