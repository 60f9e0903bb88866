import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

from thinwire.factoring.features import features
from thinwire.factoring.split import split
from thinwire.operators.errors import UserError

PIPELINE = {
    "name": "test",
    "step": "1h",
    "recording": {"time": "at", "site": "home"},
    "devices": {"a": {"channels": ["x", "wind"]}},
    "features": {
        "x_lag": {"channel": "x", "lag": 2},
        "x_mean": {"channel": "x", "stat": "mean", "length": 6},
        "x_std": {"channel": "x", "stat": "std", "length": 6},
        "hour": {"calendar": "hour"},
    },
}
NAMES = ["x", "wind", "x_lag", "x_mean", "x_std", "hour"]
WINDS = ["N", "S"]

random = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "at": np.tile(pd.date_range("2024-01-01", periods=200, freq="h"), 2),
        "home": np.repeat(["one", "two"], 200),
        "x": 1000 + random.integers(5, size=400).repeat(4)[:400] / 10,
        "wind": random.choice(WINDS, 400),
    }
)
BY_HOME = DATA.groupby("home")["x"]
TABLE = DATA.assign(
    x_lag=BY_HOME.shift(2),
    x_mean=BY_HOME.transform(lambda x: x.rolling(6).mean()),
    x_std=BY_HOME.transform(lambda x: x.rolling(6).std()),
    hour=DATA["at"].dt.hour,
).dropna()
MODEL = DecisionTreeRegressor(max_depth=5, random_state=0).fit(
    TABLE[NAMES].assign(wind=TABLE["wind"].map(WINDS.index)), TABLE["x_mean"] + TABLE["x_std"]
)


def compared(table):
    bundle = split(PIPELINE, MODEL, DATA, expect=table, categories={"wind": WINDS})
    return bundle.cloud.report["expected"]


def test_a_table_made_in_pandas_agrees_but_for_rounding(tmp_path):
    TABLE.sample(frac=1, random_state=0).to_csv(tmp_path / "table.csv")
    for table in (TABLE, TABLE.set_index("at"), tmp_path / "table.csv"):
        report = compared(table)
        assert (report["rows"], report["features"]) == (len(TABLE), len(NAMES))
        assert report["rounding"] > 0


def test_the_table_that_features_writes_agrees_to_the_bit():
    report = compared(features(PIPELINE, DATA))
    assert (report["rows"], report["rounding"], report["flipped_codes"]) == (len(DATA), 0, 0)


def test_rounding_that_crosses_a_threshold_is_counted_and_the_fix_is_given(caplog):
    own = features(PIPELINE, DATA).to_pandas().dropna()
    nudged = own.assign(x_mean=own["x_mean"] * (1 + 9e-7))
    exact = DecisionTreeRegressor().fit(
        pd.concat([own, nudged])[["x_mean"]], [0] * len(own) + [1] * len(own)
    )
    report = split(PIPELINE, exact, DATA, expect=nudged).cloud.report["expected"]
    assert report["flipped_codes"] == report["rounding"] == len(own)
    assert (report["changed_predictions"], report["largest_change"]) == (len(own), 1)
    assert f"predicts {len(own)} of {len(own)} rows differently" in caplog.text
    assert '"x_mean"' in caplog.text
    assert "thinwire features" in caplog.text


def test_the_first_feature_that_differs_is_named_with_its_row_and_both_values():
    table = TABLE.copy()
    table.loc[[230, 300], ["x_mean", "hour"]] = 7
    with pytest.raises(UserError) as caught:
        compared(table)
    message = str(caught.value)
    assert '"x_mean" is not what' in message
    assert (
        f'in 2 of {len(TABLE)} rows. The first is site "two" at 2024-01-02 06:00:00 UTC' in message
    )
    assert f"has 7.0 and thinwire has {str(TABLE['x_mean'][230])[:6]}" in message


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(x_lag=BY_HOME.shift(1)), '"x_lag" is not what'),
        (TABLE.assign(x_std=BY_HOME.transform(lambda x: x.rolling(6).std(ddof=0))), '"x_std"'),
        (TABLE.assign(x_mean=np.nan), "has no value and"),
        (TABLE.assign(wind="N"), 'has "N" and thinwire has "S"'),
        (TABLE.drop(columns="x_std"), 'no column "x_std"'),
        (TABLE.drop(columns="home"), 'expected a column "home"'),
        (TABLE.assign(at=TABLE["at"] + pd.Timedelta(days=99)), "no row has a site and time"),
    ],
)
def test_a_table_that_differs_is_refused_with_the_cause(table, message):
    with pytest.raises(UserError, match=message):
        compared(table)
