import lightgbm
import numpy as np
import pandas as pd

from thinwire.factoring.split import split
from thinwire.flows.replay import replay

STATIONS = ("tiantan", "dongsi", "wanliu")


def test_a_next_hour_model_trained_in_pandas_replays_to_its_own_predictions(data_dir):
    recording = data_dir / "beijing_air.parquet"
    raw = pd.read_parquet(recording).set_index("timestamp")
    own = {"hour": raw.index.hour}
    for station in STATIONS:
        pm = raw[f"{station}_pm25"]
        own |= {
            pm.name: pm,
            f"{pm.name}_lag1": pm.shift(1),
            f"{pm.name}_lag24": pm.shift(24),
            f"{pm.name}_day": pm.rolling(24, min_periods=12).mean(),
            f"{station}_wind_dir": raw[f"{station}_wind_dir"].astype("category"),
        }
    inputs, next_hour = pd.DataFrame(own, index=raw.index), raw["tiantan_pm25"].shift(-1)
    early = next_hour.notna() & (raw.index.year < 2016)
    model = lightgbm.LGBMRegressor(n_estimators=60, n_jobs=1, verbose=-1)
    model.fit(inputs[early], next_hour[early])
    pipeline = {
        "name": "air",
        "step": "1h",
        "horizon": "1h",
        "recording": {"time": "timestamp", "target": "tiantan_pm25"},
        "devices": {s: {"channels": [f"{s}_pm25", f"{s}_wind_dir"]} for s in STATIONS},
        "features": {
            "{channel}_lag1": {"channel": "*_pm25", "lag": "1h"},
            "{channel}_lag24": {"channel": "*_pm25", "lag": "24h"},
            "{channel}_day": {"channel": "*_pm25", "stat": "mean", "length": 24, "min_count": 12},
            "hour": {"calendar": "hour"},
        },
    }

    bundle = split(pipeline, model, recording, expect=inputs[early].reset_index())
    got = replay(bundle, recording).predictions.to_pandas()

    assert list(got["time"].dt.tz_localize(None)) == list(raw.index + pd.Timedelta("1h"))
    np.testing.assert_allclose(got["prediction"], model.predict(inputs), rtol=1e-5, atol=1e-5)
