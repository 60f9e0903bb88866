import pytest

from thinwire.bundle.feature_spec import matching
from thinwire.bundle.pipeline import load_pipeline
from thinwire.operators.errors import UserError

BASE = {"name": "p", "step": "100ms", "devices": {"a": {"channels": ["x"]}}}


def own(**keys):
    return {"features": {"f": {"channel": "x", **keys}}}


def test_a_window_sets_the_time_between_predictions():
    pipeline = load_pipeline(BASE | {"window": {"length": "1600ms", "hop": "700ms"}})
    assert pipeline.hop_ns == 700_000_000
    assert {d.feature.length_ticks for d in pipeline.features.windows["a"]} == {16}


def test_a_count_of_ticks_needs_a_full_window_and_a_duration_one_value_as_in_pandas():
    counts = [
        load_pipeline(BASE | own(stat="mean", length=length)).features.own[0].feature.min_count
        for length in (20, "2s")
    ]
    assert counts == [20, 1]


def test_the_calendar_is_in_the_recordings_zone_unless_it_states_its_own():
    features = {"a": {"calendar": "hour"}, "b": {"calendar": "hour", "time_zone": "UTC"}}
    pipeline = load_pipeline(
        BASE | {"recording": {"time_zone": "Asia/Tokyo"}, "features": features}
    )
    assert [d.feature.zone for d in pipeline.features.own] == ["Asia/Tokyo", "UTC"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("use [kW]", ["use [kW]"]),
        ("* [kW]", ["use [kW]", "gen [kW]"]),
        ("s[12]_*", ["s1_t", "s2_t"]),
        ("S3_*", ["s3_t"]),
        ("s4*", []),
    ],
)
def test_the_most_literal_reading_of_a_pattern_wins(pattern, expected):
    assert matching(pattern, ["use [kW]", "gen [kW]", "use k", "s1_t", "s2_t", "s3_t"]) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window": {"hop": "1s"}}, "window.length: missing"),
        ({"window": {"length": "250ms"}}, 'window.length: .*nearest is "300ms"'),
        ({"window": {"length": "0s"}}, "window.length: expected from 1"),
        ({"window": {"length": "30d"}}, "window.length: expected from 1 to 1,000,000"),
        ({"window": {"length": "1s", "features": ["maen"]}}, 'Did you mean "mean"'),
        ({"window": {"length": "1s", "features": ["band_6_9"]}}, "up to 5 Hz"),
        ({"window": {"length": "1h", "features": ["raw"]}}, "at most 4096"),
        ({"window": {"length": "1s", "min_count": 11}}, "window.min_count"),
        ({"window": {"length": "1s", "normalize": "window"}}, 'Did you mean "normalise"'),
        ({"devices": {"a": {"channels": ["x"], "features": ["max"]}}}, r"needs a \[window\]"),
        ({"hold": "forever"}, 'hold: expected a duration or "until_change"'),
        ({"horizon": "50ms"}, "horizon: expected a whole number"),
        ({"channels": {"x": {"median": 4}}}, "channels.x.median: expected an odd"),
        ({"channels": {"x": {"combine": "sum"}}}, "latest, mean, max"),
        ({"features": {"f": "x"}}, "features.f: expected a table"),
        (own(lag=-1), "features.f.lag: expected from 0"),
        (own(stat="mean"), "features.f.length: missing"),
        (own(stat="mean", length=3, diff=1), "features.f.diff"),
        ({"features": {"f": {"calendar": "hours"}}}, "features.f.calendar"),
        ({"features": {"f": {"calendar": "year", "wave": "sin"}}}, "features.f.wave"),
        ({"features": {"f": {"calendar": "hour", "time_zone": "Europe/Pariss"}}}, "Europe/Paris"),
    ],
)
def test_a_mistake_is_refused_with_its_key(keys, message):
    with pytest.raises(UserError, match=message):
        load_pipeline(BASE | keys)
