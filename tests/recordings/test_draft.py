import tomllib

import numpy as np
import polars as pl
import pytest

from tests.recordings.reading import saved
from thinwire.bundle.feature_spec import matching
from thinwire.bundle.pipeline import load_pipeline
from thinwire.operators.errors import UserError
from thinwire.recordings.draft import draft_pipeline
from thinwire.recordings.recording import open_recording
from thinwire.recordings.simulator import simulate


def drafted(sources, **arguments):
    """Return a draft's tables, and the channels that it gives each device."""
    tables = tomllib.loads(draft_pipeline(sources, **arguments).text)
    pipeline = load_pipeline(tables)
    columns = open_recording(sources, pipeline.recording, pipeline.step_ns).columns
    return tables, {
        name: [column for glob in device.channels for column in matching(glob, columns)]
        for name, device in pipeline.devices.items()
    }


def test_a_wide_table_gives_time_site_step_and_devices():
    tables, devices = drafted(simulate(ticks=300, channels=2).drop("load"), target="STATE")
    assert (tables["step"], tables["max_delay"]) == ("40ms", "1s")
    assert tables["recording"] == {"time": "time", "site": "site", "target": "state"}
    assert devices == {name: [f"{name}_vibration", f"{name}_current"] for name in "abc"}


@pytest.mark.parametrize(
    ("rate", "settings", "send"),
    [
        ("30s", {}, "on_change"),
        ("25Hz", {}, None),
        ("30s", {"send": "always"}, "always"),
        ("30s", {"max_delay": "5min"}, None),
    ],
)
def test_slow_sensors_send_on_change_unless_a_given_key_says_otherwise(rate, settings, send):
    frame = simulate(sites=1, ticks=50).drop("time")
    assert drafted(frame, settings={"rate": rate} | settings)[0].get("send") == send


def test_counters_constants_and_the_target_restated_are_left_out_by_name():
    frame = simulate(sites=1, ticks=300, devices=1).with_columns(
        a_row=pl.int_range(pl.len()),
        a_firmware=7,
        a_watts=1000 * pl.col("load"),
        a_state=pl.col("state").rank("dense") ** 2,
        a_seen=pl.col("time"),
    )
    for target, twin in (("load", "a_watts"), ("state", "a_state")):
        said = " ".join(g for g in draft_pipeline(frame, target=target).guesses if "Left out" in g)
        left_out = set(frame.columns[2:]).difference(*drafted(frame, target=target)[1].values())
        assert left_out == {target, twin, "a_row", "a_firmware", "a_seen"}
        assert all(name in said for name in left_out - {target})


def test_a_long_export_holds_its_slow_and_its_changing_channels():
    random = np.random.default_rng(0)
    series = {
        "sensor.hall_power": (np.arange(600) * 10, random.normal(size=600)),
        "sensor.hall_temp": (np.arange(100) * 60, random.normal(size=100)),
        "binary_sensor.door_open": (np.cumsum(random.integers(1, 300, 40)), ["on", "off"] * 20),
    }
    export = pl.concat(
        pl.DataFrame({"entity_id": name, "state": map(str, cells), "last_changed": at + 17 * 10**8})
        for name, (at, cells) in series.items()
    )
    tables, devices = drafted(export)
    assert tables["step"] == "10s"
    assert list(devices) == ["hall", "door"]
    assert tables["channels"] == {
        "sensor.hall_temp": {"hold": "3min"},
        "binary_sensor.door_open": {"hold": "until_change"},
    }


def test_files_of_equal_columns_are_devices_unless_each_has_its_own_target(tmp_path):
    paths = [tmp_path / f"log_{name}_2024-03.csv" for name in ("north_hall", "south")]
    for seed, path in enumerate(paths):
        simulate(sites=1, ticks=50, seed=seed).select("time", "a_current", "load").write_csv(path)
    tables, devices = drafted(paths)
    assert tables["recording"]["files"] == "log_{device}_????-??"
    assert devices["north_hall"] == ["north_hall_a_current", "north_hall_load"]
    assert drafted(paths, target="load")[0]["recording"]["files"] == "log_{site}_????-??"


def test_series_that_share_their_times_ask_what_tells_them_apart():
    frame = simulate(ticks=50).rename({"site": "turbine"})
    with pytest.raises(UserError, match=r'recording\.site or recording\.device to "turbine"'):
        draft_pipeline(frame)
    assert drafted(frame, settings={"recording.site": "turbine"})[0]["step"] == "40ms"


def test_odd_column_names_stay_text(tmp_path):
    names = ['a"]\nname = "x', "use [kW]", "b*", "温度\x7f", "\\"]
    frame = pl.DataFrame({name: [1.5, 7, 2] for name in names}).with_columns(**{"c\n[x]": 1})
    _, devices = drafted(frame, settings={"rate": "1s"})
    assert sorted(name for channels in devices.values() for name in channels) == sorted(names)


def test_a_wrong_setting_is_refused_with_the_nearest_key(tmp_path):
    path = saved(tmp_path, "x\n1\n5\n")
    with pytest.raises(UserError, match='Did you mean "max_delay"'):
        draft_pipeline(path, settings={"rate": 1, "maxdelay": "1s"})


def test_the_real_files_need_only_their_target(data_dir):
    raw = data_dir / "raw"
    tables, devices = drafted(raw / "Occupancy_Estimation.csv", target="Room_Occupancy_Count")
    assert (tables["step"], list(devices)) == ("30s", [f"s{number}" for number in range(1, 8)])
    tables, devices = drafted(raw / "HomeB-meter1_2014.csv", target="use [kW]")
    assert (tables["step"], len(devices), "grid" in devices) == ("30min", 14, False)
    tables, devices = drafted(sorted(raw.glob("PRSA*")), target="Changping_PM2.5")
    assert (tables["step"], list(map(len, devices.values()))) == ("1h", [12, 11])
    tables, devices = drafted(data_dir / "dsads.parquet", target="activity")
    assert list(devices) == ["torso", "right_arm", "left_arm", "right_leg", "left_leg"]
