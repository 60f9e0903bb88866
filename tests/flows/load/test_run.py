"""Load tests against real brokers."""

import json
import os
import signal
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests import sensors
from tests.fleet import Running
from thinwire.bundle.bundle import Bundle
from thinwire.cli.main import main
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.load import jobs
from thinwire.flows.load.generator import Generator
from thinwire.flows.load.ramp import CLOSE_ENOUGH, highest_held, next_rate
from thinwire.flows.load.report import page, verdict
from thinwire.flows.load.run import load_test
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Output
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import extent_of


@pytest.fixture(scope="module")
def deployment(new_mosquitto, kafka, tmp_path_factory):
    """A user's running jobs, and a function that tests them."""
    bundle = sensors.bundle(f"deployed{os.getpid()}", max_delay="200ms")
    KafkaCluster.from_address(kafka.address).ensure_topic(f"{bundle.pipeline.name}.predictions")
    state = tmp_path_factory.mktemp("cloud")
    with (
        new_mosquitto() as mosquitto,
        Running(run_bridge, bundle, mqtt=mosquitto.url, kafka=kafka.address),
        Running(run_cloud, bundle, kafka=kafka.address, state=state),
    ):
        brokers = {"mqtt": mosquitto.url, "kafka": kafka.address, "deployed": True}

        def test(played=bundle, **settings):
            return load_test(played, **brokers, **settings)

        yield SimpleNamespace(test=test, bundle=bundle, mosquitto=mosquitto)


def test_the_command_runs_its_own_jobs_and_leaves_the_users_alone(
    mosquitto, kafka, pipeline_name, tmp_path, monkeypatch, capsys
):
    sensors.bundle(pipeline_name).save(tmp_path / "bundle")
    sensors.rows().write_parquet(tmp_path / "rows.parquet")
    monkeypatch.setenv("THINWIRE_OUTPUT", str(tmp_path / "the-users.jsonl"))
    arguments = [tmp_path / "bundle", tmp_path / "rows.parquet", "--report", tmp_path / "r.html"]
    arguments += ["--mqtt", mosquitto.url, "--kafka", kafka.address, "--sites", 4, "--rate", 1000]
    arguments += ["--duration", "1s", "--max-p99", "20s", "--min-rate", 2000, "--json"]
    with pytest.raises(SystemExit) as ended:
        main(["load", *map(str, arguments)])

    summary = json.loads(capsys.readouterr().out)
    assert (ended.value.code, summary["held"], summary["passed"]) == (1, True, False)
    assert [summary[it] for it in ("predictions", "lost", "wrong", "frames")] == [1000, 0, 0, 120]
    assert 0 < summary["body_bytes"] < summary["payload_bytes"] < summary["wire_bytes"]
    assert "is under 2,000" in (tmp_path / "r.html").read_text()
    assert not (tmp_path / "the-users.jsonl").exists()
    cluster = KafkaCluster.from_address(kafka.address)
    with closing(cluster.consumer()) as consumer:
        assert not [it for it in consumer.topics() if it.startswith(f"{pipeline_name}.")]
    _, starts, stops = extent_of(cluster, f"{pipeline_name}-load.predictions")
    assert starts == stops
    assert any(stops.values())


def test_a_topic_that_no_load_test_made_is_never_emptied(kafka, pipeline_name):
    cluster = KafkaCluster.from_address(kafka.address)
    cluster.ensure_topic(pipeline_name, partitions=1)
    with closing(cluster.producer()) as producer:
        producer.send(pipeline_name, b"precious").get(10)
    jobs.empty_topic(cluster, pipeline_name)
    assert extent_of(cluster, pipeline_name)[1:] == ({0: 0}, {0: 1})


def test_a_stalled_broker_shows_as_latency_and_slows_no_site(deployment):
    pid, seen = deployment.mosquitto.pid, []

    def stall_once(sample):
        if sample.rate == 500 and not seen:
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(1.2, os.kill, (pid, signal.SIGCONT)).start()
            seen.append(sample)

    load = deployment.test(sites=20, duration="2s", max_p99="1s", watch=stall_once)
    stage = load.stage
    assert (stage.predictions, stage.lost, stage.wrong) == (1000, 0, 0)
    assert stage.latency_s["max"] > 1.2
    assert stage.samples[1].waiting > 300
    assert ["p99" in it for it in load.failures] == [True]


def test_a_cloud_with_another_head_is_wrong_every_time(deployment):
    bundle = deployment.bundle
    cloud = replace(bundle.cloud, output=Output(scale=2))
    load = deployment.test(Bundle(bundle.pipeline, bundle.parts, cloud), duration="200ms")
    assert (load.stage.wrong, load.passed) == (50, False)


def test_a_ramp_says_at_which_rate_the_generator_fell_behind(deployment, monkeypatch):
    send = Generator.send

    def slow_at_high_rates(generator, now_s):
        if generator.turns == 0 and generator._schedule.sites == 40 and now_s < 0.7:
            return False
        return send(generator, now_s)

    monkeypatch.setattr(Generator, "send", slow_at_high_rates)
    monkeypatch.setattr("thinwire.flows.load.ramp.STAGES", 100)
    monkeypatch.setattr(
        "thinwire.flows.load.ramp.next_rate", lambda stages: 1000 if len(stages) == 1 else None
    )
    load = deployment.test(ramp=True, rate=250, duration="20s", max_p99="1500ms")
    assert [it.sites for it in load.stages] == [10, 40]
    assert load.stages[1].limited_by == "generator"
    assert "(generator)" in page(load)
    assert verdict(load)[0].startswith("Held")


@pytest.mark.parametrize("limit", [3, 100, 101, 5000, 123_456])
def test_a_ramp_closes_in_on_the_limit_from_either_side(limit):
    stages, rate = [], 100
    while rate:
        stages.append(SimpleNamespace(rate=rate, held=rate <= limit, cores={"load": 0.5}))
        rate = next_rate(stages)
    assert limit / CLOSE_ENOUGH <= highest_held(stages).rate <= limit
    assert len(stages) < 17


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": 0}, "--sites: expected a number above 0"),
        ({"rate": float("nan")}, "--rate: expected a number above 0"),
        ({"duration": "soon"}, "--duration: expected a duration"),
        ({"duration": "500ms"}, "a frame takes 1 s to fill"),
        ({"sites": 10**6}, "at most 1,000,000 sending nodes"),
        ({"sites": 10, "rate": 1e9}, "at most 500,000,000 predictions"),
        ({"sites": 1000, "connections": 2000}, "--connections: expected at most 1,000"),
    ],
)
def test_a_test_that_cannot_be_run_is_refused(mosquitto, kafka, settings, message):
    with pytest.raises(UserError, match=message):
        load_test(sensors.bundle(), mqtt=mosquitto.url, kafka=kafka.address, **settings)


def test_jobs_that_are_not_running_are_named(mosquitto, kafka, pipeline_name, monkeypatch):
    bundle, brokers = sensors.bundle(pipeline_name), {"mqtt": mosquitto.url, "kafka": kafka.address}
    with pytest.raises(UserError, match="has no topic"):
        load_test(bundle, **brokers, deployed=True)
    KafkaCluster.from_address(kafka.address).ensure_topic(f"{pipeline_name}.predictions")
    monkeypatch.setattr("thinwire.flows.load.run.DEPLOYED_WITHIN_S", 0.1)
    with pytest.raises(UserError, match="Are the bridge and cloud running"):
        load_test(bundle, **brokers, deployed=True)
