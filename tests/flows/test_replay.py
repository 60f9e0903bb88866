import random
import time
from datetime import timedelta

import bytewax.operators as op
import numpy as np
import polars as pl
import pytest
from bytewax.dataflow import Dataflow
from bytewax.testing import TestingSource

from benchmarks import workload
from tests import sensors
from tests.stepping import Nodes
from thinwire.edge.nodes.device_set import Recorded
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.replay import predict_finite, replay
from thinwire.flows.replay_steps.results import ReplayResults
from thinwire.flows.replay_steps.source import channels_in
from thinwire.operators.errors import UserError
from thinwire.recordings.recording import open_recording
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import read_clocks
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import Delivery

ROWS = sensors.rows(sites=3, ticks=400, seed=3)


def test_the_reference_workload_is_exact_and_small_in_process_and_through_brokers(
    data_dir, mosquitto, kafka, tmp_path
):
    rows, bundle = workload.reference_rows()[1], workload.reference_bundle()
    rows = rows.sort("subject", "timestamp")
    own = workload.reference_model().inplace_predict(rows[workload.reference_channels()].to_numpy())
    summary = replay(bundle, rows, output=tmp_path / "direct.parquet").summary
    direct = pl.read_parquet(tmp_path / "direct.parquet")
    assert direct.height == 71_250
    assert (direct["prediction"].to_numpy() == own.argmax(axis=1)).all()
    np.testing.assert_allclose(direct.select("^p_.*$").to_numpy(), own, atol=1e-6)
    assert summary["body_bytes"] <= 17.5 * direct.height
    assert summary["payload_bytes"] <= 20.5 * direct.height

    brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}
    replay(bundle, rows, output=tmp_path / "brokers.parquet", **brokers)
    assert pl.read_parquet(tmp_path / "brokers.parquet").equals(direct)


def test_shuffled_and_duplicated_frames_give_the_same_predictions():
    bundle = sensors.bundle()
    nodes = Nodes(bundle, (), sensors.DEVICES, Store(), read_clocks())
    recording = open_recording(ROWS, bundle.pipeline.recording)
    blocks = recording.blocks(channels_in(recording, bundle.parts.values()))
    sent = nodes.step(read_clocks(), [Recorded(block, 0, last=True) for block in blocks])
    frames = [Delivery(it.site, [(it.node, p)]) for it in sent for p in it.payloads] * 2
    random.Random(0).shuffle(frames)
    with ReplayResults(bundle) as results:
        stream = op.input("frames", Dataflow("shuffled"), TestingSource(frames, 7))
        predict_finite(stream, Catalogue(bundle), results, Counters())
        shuffled = pl.concat(results.tables())
    assert shuffled.drop("time").equals(replay(bundle, ROWS).predictions.drop("time"))


@pytest.mark.parametrize("kind", ["trees", "linear"])
@pytest.mark.parametrize("parents", [sensors.STAR, sensors.CHAIN])
def test_gateways_stay_exact_and_each_link_is_counted(kind, parents):
    done = replay(sensors.bundle(kind=kind, parents=parents), ROWS)
    np.testing.assert_allclose(
        done.predictions["prediction"], sensors.expected(ROWS, kind), rtol=1e-5, atol=1e-5
    )
    links = done.summary["links"]
    assert {it["node"]: it["to"] for it in links} == parents
    assert done.summary["payload_bytes"] == links[0]["payload_bytes"]
    if kind == "linear":
        assert {it["body_bytes"] for it in links} == {4 * ROWS.height}


@pytest.mark.parametrize("parents", [None, sensors.CHAIN])
def test_rows_that_lack_a_device_are_predicted_as_the_model_would_and_say_so(parents):
    lacking = pl.int_range(pl.len()).is_between(30, 129)
    rows = ROWS.with_columns(pl.when(~lacking).then(pl.col(sensors.channels("b"))))
    done = replay(sensors.bundle(parents=parents), rows)
    assert (done.predictions["prediction"].to_numpy() == sensors.expected(rows)).all()
    expected = [["b"] if it else [] for it in rows.select(lacking).to_series()]
    assert done.predictions["missing"].to_list() == expected
    assert done.summary["missing_share_by_device"] == {"a": 0, "b": 100 / rows.height, "c": 0}


@pytest.mark.parametrize("parents", [None, sensors.CHAIN])
def test_ticks_that_only_a_holding_device_reports_name_the_others(parents):
    bundle = sensors.bundle(parents=parents, channels={"c_*": {"hold": "200ms"}})
    rows = ROWS.filter(~pl.int_range(pl.len()).is_between(100, 149))
    missing = replay(bundle, rows).predictions["missing"].to_list()
    assert missing[100:106] == [["a", "b"]] * 5 + [[]]
    assert len(missing) == rows.height + 5


def test_send_on_change_gives_the_same_predictions_from_fewer_frames():
    rows = sensors.slow(ROWS)
    always, changes = (
        replay(sensors.bundle(max_delay="40ms", send=send), rows)
        for send in ("always", "on_change")
    )
    assert changes.predictions.equals(always.predictions)
    assert changes.summary["frames"] < always.summary["frames"] / 20


def test_many_small_sites_keep_their_own_predictions_and_targets():
    rows = sensors.rows(sites=80, ticks=30)
    done, expected = replay(sensors.bundle(), rows), sensors.expected(rows)
    assert done.predictions["site"].equals(rows["site"])
    np.testing.assert_allclose(done.predictions["prediction"], expected, rtol=1e-5)
    error = np.sqrt(np.mean((expected - rows["load"].to_numpy()) ** 2))
    assert done.summary["score"]["value"] == pytest.approx(error)


def test_the_score_is_that_of_the_predictions_against_the_target():
    score = replay(sensors.bundle(), ROWS.sample(fraction=1, shuffle=True, seed=0)).summary["score"]
    errors = sensors.expected(ROWS) - ROWS["load"].to_numpy()
    assert (score["rows"], score["value"]) == (
        ROWS.height,
        pytest.approx(np.sqrt(np.mean(errors**2))),
    )
    assert replay(sensors.bundle(), ROWS.drop("load")).summary["score"] is None


def test_a_speed_paces_all_sites_together_and_does_not_wait_out_a_long_gap():
    later = pl.when(pl.int_range(pl.len()).over("site") >= 200).then(timedelta(days=9))
    rows = ROWS.with_columns(pl.col("time") + later.otherwise(timedelta(0)))
    bundle, began_s = sensors.bundle(), time.monotonic()
    paced = replay(bundle, rows, speed=20).predictions
    assert time.monotonic() - began_s > 0.7
    assert paced.equals(replay(bundle, rows).predictions)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_every_kind_of_file_has_the_documented_columns(suffix, tmp_path):
    replay(sensors.bundle(), ROWS, output=(path := tmp_path / f"out.{suffix}"))
    read = {"parquet": pl.read_parquet, "csv": pl.read_csv, "jsonl": pl.read_ndjson}[suffix](path)
    assert read.columns[:6] == ["site", "time", "prediction", "missing", "assumed", "revision"]
    np.testing.assert_allclose(read["prediction"], sensors.expected(ROWS), rtol=1e-6)


def test_a_recording_that_lacks_a_needed_channel_is_refused_and_writes_nothing(tmp_path):
    needed = sensors.bundle().parts["a"].features[0].name
    with pytest.raises(UserError, match=f'no column "{needed}"'):
        replay(sensors.bundle(), ROWS.drop(needed), output=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())
