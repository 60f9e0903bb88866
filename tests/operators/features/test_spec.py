import numpy as np
import pandas as pd
import pytest

from thinwire.operators.features.calendar import FIELDS
from thinwire.operators.features.spec import Feature, calendar_values, needed_channels

HOUR_NS = 3600 * 10**9


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_calendar_features_are_those_of_pandas_through_clock_changes(zone):
    scattered = np.random.default_rng(0).integers(-(10**18), 2 * 10**18, 2000)
    year = pd.Timestamp("2020-12-20").value + np.arange(2 * 24 * 380) * (HOUR_NS // 2)
    times_ns = np.concatenate([scattered, year])
    local = pd.Series(pd.to_datetime(times_ns, utc=True)).dt.tz_convert(zone).dt
    expected = {
        "time_of_day": local.hour + (local.minute * 60 + local.second) / 3600,
        "weekend": local.day_of_week >= 5,
        "week": local.isocalendar().week,
    }
    got = calendar_values([Feature(kind, kind=kind, zone=zone) for kind in FIELDS], times_ns)
    for kind, values in zip(FIELDS, got, strict=True):
        wanted = expected[kind] if kind in expected else getattr(local, kind)
        np.testing.assert_array_equal(values, wanted.astype(float), kind)


def test_a_calendar_feature_can_be_a_wave_of_a_later_time():
    feature = Feature("x", kind="hour", wave="sin", ahead_ns=2 * HOUR_NS)
    got = calendar_values([feature], np.arange(22) * HOUR_NS)[0]
    np.testing.assert_array_equal(got, np.sin(2 * np.pi * np.arange(2, 24) / 24))


def test_calendar_features_need_no_channel():
    assert needed_channels([Feature("a", "x"), Feature("b", kind="hour")]) == {"x"}
