"""Alerts from a deployed cloud, over real brokers."""

import json
import urllib.request
from contextlib import ExitStack, closing
from datetime import datetime

import polars as pl
import pytest

from tests import sensors
from tests.fleet import Feed, Process, Running, reading
from tests.waiting import wait_until
from thinwire.flows.alert_steps.outlets import AlertOutlets
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.device import run_edge
from thinwire.flows.replay import recompute, replay
from thinwire.infra.servers.server import free_port
from thinwire.runtime.store import Store
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

ROWS = sensors.rows(sites=2, ticks=600, seed=1)
SITES = ROWS["site"].unique().sort().to_list()
RULES = f"""
[alerts.high]
above = {ROWS["load"].median()}
for = "120ms"
unknown_after = "1s"

[alerts.running]
above = -1e9
unknown_after = "1h"

[quiet]
site = "1h"
device = "1s"
"""
ALWAYS = {"alerts": {"running": {"above": -1e9}}, "quiet": {"site": "1s"}}


def ticks(start, stop):
    return ROWS.filter(pl.int_range(pl.len()).over("site").is_between(start, stop - 1))


class Deployment:
    def __init__(self, stack, name, mosquitto, kafka, folder):
        self.stack, self.name, self.folder = stack, name, folder
        self.mqtt, self.kafka = mosquitto.url, kafka.address
        self.bundle = sensors.bundle(name, wait="300ms")
        self.records = stack.enter_context(reading(kafka, f"{name}.alerts", 1))
        self.predictions = stack.enter_context(reading(kafka, f"{name}.predictions", 2))
        bridge = Running(run_bridge, self.bundle, mqtt=self.mqtt, kafka=self.kafka, partitions=2)
        stack.enter_context(bridge)

    def cloud(self, alerts):
        settings = {"kafka": self.kafka, "mqtt": self.mqtt, "state": self.folder / "cloud"}
        return self.stack.enter_context(Running(run_cloud, self.bundle, alerts=alerts, **settings))

    def send(self, nodes, rows):
        for node in nodes:
            source, state = Feed(*sensors.messages(rows, node), None), self.folder / node
            run_edge(
                self.bundle, source=source, state=state, mqtt=self.mqtt, sites=SITES, nodes=[node]
            )

    def episodes(self):
        """What a reader has who keeps the last record of each."""
        names = ("site", "rule", "source", "state", "start")
        last = {tuple(map(it.get, names)): it for it in self.records.all()}
        return {
            (*key[:4], *(it[end] and datetime.fromisoformat(it[end]) for end in ("start", "end")))
            for key, it in last.items()
            if not it["withdrawn"]
        }

    def lasting(self, rule, state="firing"):
        return [it for it in self.episodes() if (it[1], it[3], it[5]) == (rule, state, None)]

    def retained(self):
        """What a new subscriber is given, by topic, and whatever follows."""
        states = {}

        def keep(topic, payload, retained):
            states[topic.removeprefix(f"{self.name}/alerts/")] = (
                payload and json.loads(payload)["state"]
            )

        broker, topics = MqttBroker.from_url(self.mqtt), [f"{self.name}/alerts/+/rule/#"]
        self.stack.enter_context(MqttConnection(broker, subscriptions=topics, on_message=keep))
        return states


@pytest.fixture
def site(pipeline_name, mosquitto, kafka, tmp_path):
    with ExitStack() as stack:
        yield Deployment(stack, pipeline_name, mosquitto, kafka, tmp_path)


def test_live_alerts_with_the_cloud_killed_and_a_device_late_end_up_as_replay_s(site, tmp_path):
    (rules := tmp_path / "alerts.toml").write_text(RULES)
    site.bundle.save(bundle := tmp_path / "bundle")
    replayed, port = replay(site.bundle, ROWS, alerts=rules).alerts, free_port()
    assert replayed.filter(rule="high").height > 4
    brokers = ("--kafka", site.kafka, "--to-mqtt", site.mqtt, "--metrics", port)
    words = ("cloud", bundle, *brokers, "--state", tmp_path / "cloud", "--alerts", rules)
    with Process(tmp_path / "cloud.log", *words) as cloud:
        site.send("abc", ticks(0, 200))
        site.send("ac", ticks(200, 400))
        wait_until(lambda: len(site.lasting("quiet_device")) == 2, 90)
        assert len(site.lasting("high", "unknown")) == 2
        site.send("ac", ticks(400, 600))
        cloud.kill()
        site.send("b", ticks(200, 450))
        cloud.start()
        wait_until(lambda: len(site.predictions.complete()) == 900, 90)
        cloud.kill()
        cloud.start()
        site.send("b", ticks(450, 600))
        wait_until(lambda: site.episodes() == set(replayed.rows()), 90)

        expected = {
            f"{it}/rule/{rule}": "ok"
            for it in SITES
            for rule in ("high", "quiet_site", "quiet_device/b")
        }
        expected |= {f"{it[0]}/rule/{it[1]}": "firing" for it in replayed.rows() if it[5] is None}
        retained = site.retained()
        wait_until(lambda: retained == expected)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            labels = f'pipeline="{site.name}",rule="running",severity="critical",site="{SITES[0]}"'
            assert f'cloud_alert_raised{{{labels},source=""}} 1.0' in response.read().decode()
        assert cloud.stop() == 0

    records = site.records.all()
    onsets = [
        (it["site"], it["rule"], it["source"], it["start"])
        for it in records
        if it["state"] == "firing" and not it["end"] and not it["withdrawn"]
    ]
    assert len(onsets) == len(set(onsets))
    assert {it["rule"] for it in records if it["withdrawn"]} == {"high", "quiet_device"}
    assert recompute(site.bundle, kafka=site.kafka, alerts=rules).alerts.equals(replayed)


def test_a_silent_site_stays_raised_through_restarts_until_it_is_retired(site, monkeypatch):
    monkeypatch.setattr("thinwire.flows.alert_steps.shard.quiet_after_s", lambda pipeline: 1)
    site.send("abc", ticks(0, 50))
    retained, (one, other) = site.retained(), SITES
    with site.cloud(ALWAYS):
        wait_until(lambda: len(site.lasting("quiet_site")) == 2, 60)
    with site.cloud(None):
        site.send("abc", ticks(50, 51).filter(site=other))
        wait_until(lambda: len(site.predictions.complete()) == 101, 60)
    changed = {"alerts": {"running": {"above": -1e8}}, "quiet": {"site": "1s"}, "retired": [other]}
    with site.cloud(changed):
        wait_until(lambda: len(site.lasting("quiet_site")) == 1, 60)
        wait_until(lambda: retained[f"{other}/rule/running"] == b"")
    assert retained[f"{one}/rule/quiet_site"] == "firing"
    assert [it[0] for it in site.lasting("running")] == [one]
    assert sorted(it["rule"] for it in site.records.all() if it["site"] == one) == [
        "quiet_site",
        "running",
    ]


@pytest.mark.parametrize("reached_kafka", [False, True])
def test_a_record_that_was_being_written_at_a_crash_is_in_kafka_once(
    site, monkeypatch, reached_kafka
):
    write = AlertOutlets.write

    def crash(outlets, records):
        write(outlets, records if reached_kafka else [])
        raise OSError("crash")

    def untold():
        for path in (site.folder / "cloud").glob("alerts-*.db"):
            with closing(Store(path)) as store:
                yield from store.get("untold") or ()

    site.send("abc", ticks(0, 50).filter(site=SITES[0]))
    with monkeypatch.context() as patch:
        patch.setattr(AlertOutlets, "write", crash)
        with pytest.raises(OSError, match="crash"):
            run_cloud(site.bundle, kafka=site.kafka, state=site.folder / "cloud", alerts=ALWAYS)
    assert len(list(untold())) == 1
    retained = site.retained()
    with site.cloud(ALWAYS):
        wait_until(lambda: retained.get(f"{SITES[0]}/rule/running") == "firing", 60)
    wait_until(site.records.all)
    assert [it["rule"] for it in site.records.all()] == ["running"]
    assert not list(untold())
