"""`offload = "learnt"`, replayed and deployed."""

import json
import time

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from tests import sensors
from tests.answering import TINY, doubting, learnt, pipeline
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.fleet import Feed
from tests.flows.test_jobs import ROWS, SITES, site  # noqa: F401
from tests.waiting import wait_until
from thinwire.bundle.bundle import parse_bundle
from thinwire.cli.replay import command
from thinwire.factoring.offload.answering import exit_inputs
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.scores import predictions
from thinwire.flows.cloud import run_cloud
from thinwire.flows.replay import replay
from thinwire.flows.replay_steps.link_trace import read_trace
from thinwire.infra.enrolment.rights import job_rights, node_rights
from thinwire.operators.errors import UserError

TRACE = "seconds,kbit_s,round_trip_ms\n0,500,40\n2,0,\n5,2000,20\n"


@pytest.mark.parametrize("kind", ["mlp", "conv"])
def test_each_tick_has_the_answer_of_the_place_that_it_names(kind):
    bundle = parse_bundle(doubting(learnt(kind)).to_bytes(), "learnt")
    exits, table = bundle.answering.exits, feature_table(bundle.pipeline, ROWS)
    shallow, deep = (exits.chances(it, exit_inputs(bundle.inputs[0], table)) for it in (0, 1))
    places = np.where(shallow.max(0) >= 0.9, 0, np.where(deep.max(0) >= 0.8, 1, 2))
    chosen = np.choose(places, [shallow.argmax(0), deep.argmax(0), predictions(bundle, table)])

    got = replay(bundle, ROWS).predictions
    assert got["made_at"].to_list() == [("shallow", "deep", "cloud")[it] for it in places]
    assert got["made_at"].n_unique() == 3
    assert got["prediction"].to_list() == bundle.cloud.output.labels(chosen).tolist()
    assert np.array_equal(got["p_idle"].is_not_null(), places == 2)


@pytest.mark.parametrize("kind", ["mlp", "conv"])
def test_on_change_an_offloaded_tick_is_news(kind):
    rows, keys = sensors.slow(ROWS, 100), {"max_delay": "40ms"}
    each = replay(doubting(learnt(kind), **keys), rows)
    changed = replay(doubting(learnt(kind), send="on_change", **keys), rows)
    columns = ["site", "time", "prediction", "made_at"]
    assert changed.predictions[columns].equals(each.predictions[columns])
    assert changed.summary["frames"] < each.summary["frames"]
    if kind == "conv":
        assert changed.summary["frames"] >= (each.predictions["made_at"] == "cloud").sum() > 0


@pytest.mark.parametrize("kind", ["mlp", "conv"])
def test_every_exit_learns_and_knows_how_often_it_is_right(kind):
    scores = learnt(kind).cloud.report["offload"]
    assert min(scores["accuracy"].values()) > 0.6
    for place, confidence in scores["confidence"].items():
        assert confidence == pytest.approx(scores["accuracy"][place], abs=0.12)


def test_a_share_has_the_exits_and_not_the_clouds_layers():
    bundle = learnt("conv")
    share = parse_bundle(bundle.to_bytes("a"), "share")
    assert share.inputs[0].frames.seed == bundle.inputs[0].frames.seed
    with pytest.raises(UserError, match="cloud"):
        share.cloud  # noqa: B018


def test_a_replay_shows_the_policy_over_a_trace(tmp_path):
    doubting(learnt(), -1, -1, reward={"timeout": "1s"}).save(tmp_path / "b.tw")
    ROWS.write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "trace.csv").write_text(TRACE)
    paths = [str(tmp_path / it) for it in ("b.tw", "rows.parquet", "out.jsonl", "trace.csv")]
    arguments = [*paths[:2], "-o", paths[2], "--link", paths[3], "--json"]
    done = CliRunner().invoke(command, arguments, catch_exceptions=False)
    before, outage, after = json.loads(done.stdout)["offload"]["spells"]
    assert (before["offloaded"], before["fallback"], after["fallback"]) == (1, 0, 0)
    assert 0 <= outage["fallback"] == outage["offloaded"] < 0.1
    assert 40 < before["latency_ms"] < 60
    assert "The policy over the trace" in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seconds,kbit_s\n0,1\n", 'no column "round_trip_ms"'),
        ("seconds,kbit_s,round_trip_ms\n0,1,20\n9,-1,20\n", "at 9 seconds, expected a kbit_s"),
        ("seconds,kbit_s,round_trip_ms\n0,1,\n1,1,3\n", "expected a round_trip_ms"),
        ("seconds,kbit_s,round_trip_ms,battery\n0,1,2,80\n", "battery from 0 to 1"),
    ],
)
def test_a_faulty_trace_is_refused_with_its_place(text, message, tmp_path):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_trace(tmp_path / "trace.csv")


def test_offloaded_ticks_fall_back_until_the_cloud_replies(site):  # noqa: F811
    keys = {"name": site.name, "max_delay": "1min", "lateness": "1min"}
    site.bundle = doubting(learnt("conv"), 0.05, 0.05, reward={"timeout": "1500ms"}, **keys)
    with pytest.raises(UserError, match="--to-mqtt: missing"):
        run_cloud(site.bundle, kafka=site.kafka.address)
    rows, heard = ROWS.filter(site=SITES[0]), []
    messages, expected = sensors.messages(rows, ""), replay(site.bundle, rows).predictions
    topic = f"{site.name}-local/answers"
    site.connect(subscriptions=[topic], on_message=lambda *it: heard.append(json.loads(it[1])))
    site.bridge()
    steady = {"up": True, "round_trip_s": 0.01}
    settings = {"answers": f"{site.mosquitto.url}/{topic}", "signals": lambda: steady}

    # Stopped while it waits, the node still owes its sink those ticks, and decides none again.
    edge = site.edge("a", Feed(*messages[:70]), **settings)
    wait_until(lambda: heard)
    time.sleep(0.2)
    asked = edge.stop()["answers_offloaded"]
    edge = site.edge("a", feed := Feed(), **settings)
    wait_until(lambda: sum(it["fallback"] for it in heard) == asked)
    assert {it["made_at"] for it in heard if it["fallback"]} == {"deep"}

    site.cloud(mqtt=site.mosquitto.url)
    wait_until(lambda: site.predictions.finals())
    early = len(heard)
    feed.put(*messages[70:], None)
    assert "answers_fallen_back" in edge.future.result(60)
    wait_until(lambda: len(heard) == len(site.predictions.finals()) == expected.height)
    final = site.predictions.table()
    assert final.select("prediction", "made_at").equals(expected.select("prediction", "made_at"))
    later = pl.DataFrame(heard[early:]).sort(pl.col("time").str.to_datetime(time_zone="UTC"))
    assert not later["fallback"].any()
    assert later.select("prediction", "made_at").equals(final[early:]["prediction", "made_at"])
    replied = later["made_at"] == "cloud"
    assert replied.any()
    assert np.allclose(later["p_idle"].filter(replied), final[early:]["p_idle"].filter(replied))


def test_only_the_top_node_may_read_replies_and_only_the_cloud_write_them():
    spec, right = learnt().pipeline, ("read", "simulated/home/a/a")
    granted = {node: right in node_rights(spec, "home", node) for node in ("a", "b", None)}
    assert granted == {"a": True, "b": False, None: True}
    assert ("write", "simulated/+/+/a") in job_rights("simulated")["cloud"]


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({}, {"model": "xgboost"}, "need mlp or conv"),
        ({"offload": "never"}, {}, '--exits needs "learnt"'),
        ({"target": "load"}, {}, "the target is a number"),
        ({}, {"widths": (8,)}, "at least two"),
        ({}, {"bits": 32}, "from 1 to 8"),
    ],
)
def test_exits_that_cannot_work_are_refused(keys, settings, message):
    with pytest.raises(UserError, match=message):
        train(pipeline(**keys), ROWS, exits=True, **TINY | {"model": "mlp"} | settings)
