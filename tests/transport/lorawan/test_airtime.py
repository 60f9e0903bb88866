import pytest

from tests import sensors
from thinwire.cli.main import main
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.transport.lorawan.airtime import rate_of

ROWS = sensors.rows(sites=2, ticks=200)


@pytest.mark.parametrize(
    ("factor", "size", "ms"),
    [("SF7", 11, 61.7), ("sf9", 11, 205.8), (12, 11, 1482.8), (12, 51, 2793.5), (7, 242, 399.6)],
)
def test_airtime_is_that_of_the_published_tables(factor, size, ms):
    assert rate_of(factor).seconds(size) * 1000 == pytest.approx(ms, abs=0.05)


@pytest.mark.parametrize(
    ("factor", "region", "message"),
    [
        ("SF12", "us915", "SF7 to SF10 in US915"),
        ("SF6", "EU868", "SF7 to SF12"),
        (7, "EU863", "EU868"),
    ],
)
def test_a_rate_that_does_not_exist_is_refused(factor, region, message):
    with pytest.raises(UserError, match=message):
        rate_of(factor, region)


def test_replay_cuts_frames_to_the_data_rate_and_says_what_does_not_fit(tmp_path, capsys):
    bundle = sensors.bundle()
    fast = replay(bundle, ROWS, lorawan="SF7").summary["lorawan"]["nodes"]["a"]
    assert fast["uplinks_a_day"] == pytest.approx(86_400, rel=0.15)
    assert fast["over"] == ["duty cycle", "fair use"]
    slow = replay(bundle, ROWS, lorawan="SF10", region="US915").summary["lorawan"]["nodes"]["a"]
    assert slow["payload_bytes"] <= 11 < fast["payload_bytes"]
    assert slow["uplinks_a_day"] > fast["uplinks_a_day"]

    bundle.save(tmp_path / "b")
    ROWS.write_parquet(tmp_path / "r.parquet")
    files = [str(tmp_path / name) for name in ("b", "r.parquet", "p.parquet")]
    with pytest.raises(SystemExit):
        main(["replay", *files[:2], "-o", files[2], "--lorawan", "SF7"])
    assert "no: duty cycle, fair use" in capsys.readouterr().out
