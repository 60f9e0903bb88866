import errno
import math
import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import orjson
import polars as pl
import pytest

from tests import sensors
from tests.fleet import Process, Running
from tests.waiting import wait_until
from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.recorder import Recorder
from thinwire.factoring.refresh import refresh
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.flows.device import run_edge
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import open_recording
from thinwire.recordings.simulator import simulated_pipeline
from thinwire.runtime.counters import Counters

X = [Channel("x")]
PLAIN = RecordingSpec()


def fill(recorder, times):
    for at in times:
        recorder.hear("home", at * 10**9, {"x": math.sin(at)}, X)


def read(folder, channels=X, spec=PLAIN):
    with open_recording(folder, spec) as recording:
        (block,) = recording.blocks(channels)
    return block


def seconds(folder):
    return (read(folder).times_ns // 10**9).tolist()


def record(folder, bundle, rows):
    for device in sensors.DEVICES:
        channels = bundle.parts[device].channels
        with closing(Recorder(folder / device, device, 10**8, Counters())) as recorder:
            for row in sensors.messages(rows, device):
                recorder.hear(row["site"], row["time"], row, channels)


def test_the_folders_of_several_devices_replay_as_the_original(tmp_path):
    bundle, rows = sensors.bundle(), sensors.rows()
    record(tmp_path, bundle, rows)
    expected = replay(bundle, rows).predictions
    assert replay(bundle, [tmp_path / it for it in sensors.DEVICES]).predictions.equals(expected)
    assert replay(bundle, tmp_path).predictions.equals(expected)


def test_the_folders_give_the_features_of_the_original(tmp_path):
    bundle, rows = sensors.bundle(), sensors.rows()
    record(tmp_path, bundle, rows)
    kept, original = (feature_table(bundle.pipeline, it) for it in (tmp_path, rows))
    np.testing.assert_equal((kept.ticks, kept.values), (original.ticks, original.values))


def test_refresh_takes_the_folders_with_targets_from_a_file_beside_them(tmp_path):
    bundle = train(simulated_pipeline(), sensors.rows(), model="tree")
    rows = sensors.rows(seed=1).with_columns(pl.col(sensors.channels("b")) + 2.0)
    record(tmp_path / "kept", bundle, rows)
    rows.select("time", "site", "state").write_csv(tmp_path / "labels.csv")
    done = refresh(bundle, [tmp_path / "kept", tmp_path / "labels.csv"])
    assert done.bundle.id == refresh(bundle, rows).bundle.id


@pytest.mark.parametrize(
    "spec",
    [
        PLAIN,
        replace(PLAIN, channel="entity", value="state", time=("Date", "Time"), decimal=","),
        replace(PLAIN, rate=25, files="{site}/{device}", time_format="%d/%m/%Y"),
    ],
)
def test_odd_values_come_back_whatever_the_shape_of_the_pipelines_recordings(tmp_path, spec):
    channels = [Channel("x"), Channel("gear", ("1", '=a,"b"\n.'))]
    heard = [(1.234, 0.0), (None, 1.0), (math.nan, 2.0), (-math.inf, None), (0.1 + 0.2, math.nan)]
    with closing(Recorder(tmp_path, "a", 10**6, Counters())) as recorder:
        for at, (x, gear) in enumerate(heard):
            recorder.hear("home", at, {"x": x, "gear": gear}, channels)
    block = read(tmp_path, channels, spec)
    np.testing.assert_array_equal(block.values.T, np.array(heard, float))
    assert block.gone.T.tolist() == [[it is None for it in row] for row in heard]


def test_the_oldest_readings_go_first_also_across_restarts_and_only_its_own(tmp_path):
    (tmp_path / "notes-1.txt").write_text("mine")
    for start in (0, 5000):
        with closing(Recorder(tmp_path, "a", 40_000, Counters())) as recorder:
            fill(recorder, range(start, start + 5000))
    files = list(tmp_path.glob("a-*"))
    assert 30_000 < sum(path.stat().st_size for path in files) <= 40_000
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    kept = seconds(tmp_path)
    assert kept == list(range(kept[0], 10_000))
    assert (tmp_path / "notes-1.txt").exists()


def test_a_file_cut_at_any_byte_gives_the_readings_before_the_cut(tmp_path):
    with closing(Recorder(tmp_path, "a", 10**6, Counters())) as recorder:
        fill(recorder, range(5))
        recorder.advance(10**9)
        first = next(tmp_path.iterdir()).stat().st_size
        fill(recorder, range(5, 10))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for size in range(first, len(whole), 7):
        path.write_bytes(whole[:size])
        kept = seconds(tmp_path)
        assert kept == list(range(max(len(kept), 5)))


def test_a_failed_write_is_counted_and_recording_goes_on(tmp_path, monkeypatch):
    def full(descriptor, data, write=os.write):
        write(descriptor, data[:12])
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(Recorder(tmp_path, "a", 10**6, counters := Counters())) as recorder:
        for second in range(3):
            fill(recorder, [second])
            with monkeypatch.context() as patch:
                patch.setattr(os, "write", full if second == 1 else os.write)
                recorder.advance((second + 1) * 10**9)
    assert seconds(tmp_path) == [0, 2]
    assert counters.by_cause() == counters.lost == {"not recorded": 1}


def test_the_files_give_way_when_the_disk_runs_short(tmp_path, monkeypatch):
    with closing(Recorder(tmp_path, "a", 10**6, counters := Counters())) as recorder:
        fill(recorder, range(10))
        recorder.advance(10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
        recorder.give_way(tmp_path)
        assert not list(tmp_path.iterdir())
        fill(recorder, range(3))
    assert not list(tmp_path.iterdir())
    assert counters.by_cause() == {"not recorded": 3}


def test_a_folder_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--record: cannot use"):
        Recorder(tmp_path / "file", "a", 10**6, Counters())


def rows_in(folder):
    try:
        return len(read(folder, ()).times_ns)
    except UserError:
        return 0


def test_a_killed_device_has_kept_what_it_heard(tmp_path, mosquitto):
    sensors.bundle().save(tmp_path / "a.tw")
    rows = sensors.rows(sites=1, ticks=100)
    where = ("--state", tmp_path / "state", "--record", tmp_path / "kept", "--mqtt", mosquitto.url)
    what = ("edge", tmp_path / "a.tw", "--site", "site1", "--node", "a", "--source", "-")
    with Process(tmp_path / "log", *what, *where, stdin=subprocess.PIPE) as device:
        device.process.stdin.writelines(
            orjson.dumps(it) + b"\n" for it in sensors.messages(rows, "a")
        )
        device.process.stdin.flush()
        wait_until(lambda: rows_in(tmp_path / "kept") == 100)
    channels = [Channel(name) for name in sensors.channels("a")]
    assert (
        rows[sensors.channels("a")].to_numpy() == read(tmp_path / "kept", channels).values.T
    ).all()


def test_a_played_recording_is_kept_too(tmp_path, mosquitto):
    bundle, rows = sensors.bundle(), sensors.rows(sites=1, ticks=100)
    rows.write_parquet(tmp_path / "rows.parquet")
    reading = {"sites": ["site1"], "nodes": sensors.DEVICES, "source": tmp_path / "rows.parquet"}
    places = {"mqtt": mosquitto.url, "state": tmp_path / "state", "record": tmp_path / "kept"}
    with Running(run_edge, bundle, speed=math.inf, **reading, **places):
        wait_until(lambda: rows_in(tmp_path / "kept") == 100)
    assert replay(bundle, tmp_path / "kept").predictions.equals(replay(bundle, rows).predictions)
