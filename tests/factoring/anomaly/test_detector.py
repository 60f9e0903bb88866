import json

import numpy as np
import polars as pl
import pytest

from tests.factoring.anomaly.machine import (
    FAULT,
    SETTLED,
    changed,
    detector,
    healthy,
    pipeline,
    rows,
)
from thinwire import refresh, replay, train, tune
from thinwire.bundle.bundle import load_bundle
from thinwire.cli.main import main
from thinwire.operators.errors import UserError

FAULTS = {
    "step": ("a_noise", lambda it: it + 0.3),
    "stuck": ("a_noise", lambda it: 10.0),
    "noisier": ("a_noise", lambda it: 10 + 8 * (it - 10)),
    "broken relation": ("b_flow", lambda it: 20 - it),
    "infinitely far": ("c_speed", lambda it: 1e30),
}


def predicted(bundle, frame):
    return replay(bundle, frame).predictions


def alarms(bundle, frame):
    return predicted(bundle, frame)["prediction"].to_numpy()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_alarms_and_names_its_device(fault):
    found = predicted(detector(), changed(rows(), *FAULTS[fault]))
    assert found[: FAULT.start]["prediction"].mean() < 0.05
    assert found[SETTLED]["prediction"].mean() > 0.85
    assert (found["prediction"] == (found["score"] > 1)).all()
    first = found[SETTLED].filter("prediction")["contributors"].list.first()
    assert (first == FAULTS[fault][0][0]).mean() > 0.95


@pytest.mark.parametrize("share", [0.01, 0.1])
def test_false_alarms_on_new_rows_are_about_as_asked(share):
    bundle = train(pipeline(), healthy(), model="anomaly", false_alarms=share)
    assert share / 3 < alarms(bundle, rows(6000)).mean() < share * 2


@pytest.mark.parametrize("lost", [["b_flow"], ["c_speed"], ["a_current", "b_flow", "c_pressure"]])
def test_lost_channels_neither_raise_an_alarm_nor_hide_a_fault_elsewhere(lost):
    frame = changed(rows(), *FAULTS["step"])
    for channel in lost:
        frame = changed(frame, channel, lambda it: np.nan, np.arange(600) // 25 % 2 > 0)
    found = alarms(detector(), frame)
    assert found[: FAULT.start].sum() <= alarms(detector(), rows())[: FAULT.start].sum()
    assert found[SETTLED].mean() > 0.95


def test_a_channel_that_only_rose_in_training_may_go_on_rising():
    warming = 20 + np.arange(1500) / 100 + np.random.default_rng(0).normal(0, 0.05, 1500)
    frame = rows(1500).with_columns(a_temperature=warming)
    assert alarms(train(pipeline(), frame[:500], model="anomaly"), frame).mean() < 0.08


def test_constant_slow_empty_and_text_channels_are_borne():
    def odd(frame):
        slow = pl.when(pl.int_range(pl.len()) % 20 == 0).then("a_noise")
        empty = pl.lit(None, pl.Float64)
        return frame.with_columns(a_set=0.1, b_slow=slow, b_mode=pl.lit("on"), c_dead=empty)

    bundle, frame = train(pipeline(), odd(healthy()), model="anomaly"), odd(rows())
    assert alarms(bundle, frame).mean() < 0.05
    for channel in ("a_set", "b_slow"):
        assert alarms(bundle, changed(frame, channel, lambda it: it + 1))[SETTLED].mean() > 0.4


def test_a_window_of_the_pipeline_takes_the_place_of_the_smoothing():
    window = {"length": "10s", "hop": "5s", "features": ["max"]}
    bundle = train(pipeline(window=window), healthy(), model="anomaly")
    assert [it.name for it in bundle.parts["b"].features] == ["b_flow_max"]
    assert alarms(bundle, changed(rows(), "b_flow", lambda it: it + 2))[63:100].all()


@pytest.mark.parametrize("offload", ["always", "never"])
def test_a_gateway_changes_no_alarm(offload):
    tables, frame = pipeline(offload=offload), changed(rows(), *FAULTS["step"])
    tables["devices"]["b"]["parent"] = tables["devices"]["c"]["parent"] = "a"
    found = predicted(train(tables, healthy(), model="anomaly"), frame)
    direct = predicted(detector(), frame)
    assert found.columns == direct.columns
    assert found["prediction"].equals(direct["prediction"])


def test_labels_only_score_it():
    labels = pl.int_range(pl.len()).is_between(FAULT.start, FAULT.stop - 1)
    test = changed(rows(), *FAULTS["step"]).with_columns(fault=labels)
    tables = pipeline(recording={"target": "fault"})
    bundle = train(tables, healthy().with_columns(fault=labels), model="anomaly", test=test)
    found, scores = alarms(bundle, test), bundle.cloud.report["training"]
    assert np.array_equal(found, alarms(detector(), test))
    assert scores["labelled"]["recall"] == pytest.approx(found[FAULT].mean())
    assert "faults_learnt" in scores["cautions"]


def test_a_tolerance_saves_messages_and_still_shows_a_broken_relation_live():
    bundle = detector(send="on_change", max_delay="1s", tolerance=0.02)
    every_change = detector(send="on_change", max_delay="1s")
    done = replay(bundle, frame := changed(rows(), "b_flow", lambda it: it + 0.6))
    assert np.array_equal(done.predictions["prediction"], alarms(every_change, frame))
    assert done.summary["frames"] < 0.85 * replay(every_change, frame).summary["frames"]
    assert done.summary["live_recall"]["True"] > 0.9
    assert done.summary["live_error"] < 0.03


def test_tune_widens_the_intervals_and_drops_nothing():
    tuned = tune(pipeline(), healthy(), model="anomaly", max_loss=0.03)
    assert tuned.cloud.report["bytes"]["body"] < 0.8 * detector().cloud.report["bytes"]["body"]
    assert tuned.channels == detector().channels
    assert alarms(tuned, changed(rows(), *FAULTS["broken relation"]))[SETTLED].mean() > 0.8


def test_refresh_learns_a_new_normal():
    def repaired(frame):
        return frame.with_columns(pl.col("b_flow") + 1)

    done = refresh(detector(), repaired(rows(2000, seed=2)))
    assert done.summary["alarms"] > 0.9
    assert alarms(done.bundle, repaired(rows())).mean() < 0.05
    assert alarms(done.bundle, changed(repaired(rows()), *FAULTS["step"]))[SETTLED].all()


def test_refresh_refuses_to_go_blind_on_the_old_recording():
    wild = changed(rows(3000, seed=2), "a_noise", lambda it: 30 * it - 290, slice(None))
    done = refresh(detector(), wild, data=healthy())
    assert done.bundle is None
    assert [it["recording"] for it in done.summary["checks"] if not it["passed"]] == ["old"]


@pytest.mark.parametrize(
    ("frame", "keys", "options", "message"),
    [
        (rows(60), {}, {}, "expected at least 100"),
        (rows(), {}, {"false_alarms": 5}, "One in a hundred is 0.01"),
        (rows(), {}, {"predict": "number"}, "learns from no target"),
        (rows().with_columns(y=3), {"recording": {"target": "y"}}, {}, "0 or false"),
        (rows().with_columns(y=0, z=0), {"recording": {"target": ["y", "z"]}}, {}, "one column"),
    ],
)
def test_what_cannot_be_learnt_is_refused(frame, keys, options, message):
    with pytest.raises(UserError, match=message):
        train(pipeline(**keys), frame, model="anomaly", **options)


def test_the_commands_describe_a_detector(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert not stop.value.code, capsys.readouterr().err
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    rows().write_csv("old.csv")
    rows(seed=2).with_columns(pl.col("b_flow") + 1).write_csv("new.csv")
    devices = "".join(f'devices.{it}.channels = ["{it}_*"]\n' for it in "abc")
    (tmp_path / "p.toml").write_text(f'name = "m"\nstep = "1s"\n{devices}')
    given = "p.toml old.csv --model anomaly --false-alarms 0.05 -o"
    assert "as 5% of held-out rows were" in run(f"train {given} 1.bundle")
    assert "width" in run(f"tune {given} 2.bundle --max-loss 0.1 --report page.html")
    assert "Anomaly detector" in run("inspect 2.bundle")
    assert "taken as healthy" in run("refresh 2.bundle new.csv -o 3.bundle")
    assert json.loads(run("replay 3.bundle new.csv -o out.csv --json"))["predictions"] == 600
    tuned, refreshed = (load_bundle(f"{it}.bundle").cloud.report["detector"] for it in "23")
    assert refreshed == tuned
