"""A model that was trained in pandas, on features of the user's own, runs from raw channels."""

import lightgbm
import numpy as np
import pandas as pd

from thinwire.factoring.split import split
from thinwire.flows.replay import replay

STATIONS = ["dongsi", "gucheng", "tiantan"]


def test_a_next_hour_model_of_the_beijing_data_replays_to_its_own_predictions(data_dir):
    raw = pd.read_parquet(data_dir / "beijing_air.parquet").set_index("timestamp")
    raw = raw[[f"{own}_{name}" for own in STATIONS for name in ("pm25", "wind_dir")]]
    table = raw.astype({f"{own}_wind_dir": "category" for own in STATIONS})
    for name in (f"{own}_pm25" for own in STATIONS):
        table[f"{name}_lag3"] = raw[name].shift(3)
        table[f"{name}_day"] = raw[name].rolling(24, min_periods=12).mean()
    table["hour"] = raw.index.hour
    target = raw["tiantan_pm25"].shift(-1)
    known = target.notna()
    model = lightgbm.LGBMRegressor(n_estimators=60, n_jobs=1, verbose=-1)
    model.fit(table[known], target[known])

    pipeline = {
        "name": "air",
        "step": "1h",
        "max_delay": "24h",
        "horizon": "1h",
        "recording": {"time": "timestamp", "target": "tiantan_pm25"},
        "devices": {own: {"channels": [f"{own}_*"]} for own in STATIONS},
        "features": {
            "{channel}_lag3": {"channel": "*_pm25", "lag": 3},
            "{channel}_day": {"channel": "*_pm25", "stat": "mean", "length": 24, "min_count": 12},
            "hour": {"calendar": "hour"},
        },
    }
    bundle = split(pipeline, model, raw, expect=table)
    assert bundle.cloud.report["expected"]["flipped_codes"] == 0
    np.testing.assert_array_equal(
        replay(bundle, raw).predictions["prediction"], model.predict(table)
    )
