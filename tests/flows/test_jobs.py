"""Edge, bridge and cloud together, on real brokers."""

import base64
import json
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from datetime import timedelta

import polars as pl
import pytest
from bytewax.testing import TestingSource
from kafka import KafkaAdminClient, TopicPartition

from tests import sensors
from tests.fleet import Feed, Link, Running, assert_same, reading
from tests.waiting import wait_until
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.device import run_edge
from thinwire.flows.replay import recompute, replay
from thinwire.flows.status import status
from thinwire.infra.servers.server import free_port
from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import extent_of
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

ROWS = sensors.rows(sites=2, ticks=150, seed=1)
SITES = ROWS["site"].unique().sort().to_list()


class Deployment:
    def __init__(self, stack, name, mosquitto, kafka, folder):
        self.stack, self.name, self.folder = stack, name, folder
        self.mosquitto, self.kafka = mosquitto, kafka
        self.cluster = KafkaCluster.from_address(kafka.address)
        self.cluster.ensure_topic(f"{name}.frames", partitions=2)
        self.predictions = stack.enter_context(reading(kafka, f"{name}.predictions", 2))

    def use(self, **keys):
        self.bundle = sensors.bundle(self.name, **{"wait": "400ms", **keys})
        return self

    def run(self, job, **settings):
        return self.stack.enter_context(Running(job, self.bundle, **settings))

    def bridge(self, **settings):
        return self.run(run_bridge, mqtt=self.mosquitto.url, kafka=self.kafka.address, **settings)

    def cloud(self, **settings):
        return self.run(run_cloud, kafka=self.kafka.address, state=self.folder / "c", **settings)

    def edge(self, node, source=None, rows=ROWS, **settings):
        source = source or Feed(*sensors.messages(rows, node), None)
        settings = {"mqtt": self.mosquitto.url, "sites": SITES, "nodes": [node]} | settings
        return self.run(run_edge, source=source, state=self.folder / node, **settings)

    def send(self, *nodes, **settings):
        """Run devices until all their frames are confirmed."""
        edges = [self.edge(node, **settings) for node in nodes]
        return [edge.future.result(60) for edge in edges]

    def connect(self, **settings):
        connection = MqttConnection(MqttBroker.from_url(self.mosquitto.url), **settings)
        assert self.stack.enter_context(connection).wait_connected(10)
        return connection

    def assert_ends_as_replay(self, rows=ROWS):
        wait_until(lambda: len(self.predictions.complete()) == rows.height, 60)
        assert_same(self.predictions.table(), replay(self.bundle, rows).predictions)


@pytest.fixture
def site(pipeline_name, mosquitto, kafka, tmp_path):
    with ExitStack() as stack:
        yield Deployment(stack, pipeline_name, mosquitto, kafka, tmp_path)


def fetch(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=5) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def test_live_readings_give_the_replay_s_predictions_in_kafka_mqtt_and_a_file(site):
    published, port = [], free_port()
    site.use(wait="1min").connect(
        subscriptions=[f"{site.name}/predictions/+/out"],
        on_message=lambda topic, payload, retained: published.append(json.loads(payload)),
    )
    site.bridge()
    path = site.folder / "out.jsonl"
    path.write_text('{"site":"cut sho')
    cloud = site.cloud(mqtt=site.mosquitto.url, output=path, metrics=str(port))
    site.send("a", "b", "c")
    site.assert_ends_as_replay()
    wait_until(lambda: len(published) == ROWS.height)
    assert fetch(port, "/health") == (200, "ok\n")
    assert f"thinwire_cloud_predictions_total {ROWS.height}.0" in fetch(port, "/metrics")[1]
    assert cloud.stop()["predictions"] == ROWS.height
    written = [json.loads(line) for line in path.read_text().splitlines()]
    key = lambda row: (row["site"], row["time"])  # noqa: E731
    assert sorted(written, key=key) == sorted(published, key=key)
    assert sorted(written, key=key) == sorted(site.predictions.all(), key=key)


def test_a_device_that_never_starts_is_named_and_a_late_one_revises_after_a_restart(site):
    site.use().bridge()
    cloud = site.cloud()
    site.send("a", "b")
    wait_until(
        lambda: sum(row["missing"] == ["c"] for row in site.predictions.finals()) == ROWS.height
    )
    rows = {(it["site"], it["device"]): it for it in status(site.bundle, kafka=site.kafka.address)}
    assert [rows[SITES[0], device]["missing_share"] for device in "abc"] == [0, 0, 1]
    assert rows[SITES[0], "c"]["last_seen_s"] is None
    cloud.stop()
    site.send("c")
    site.cloud()
    site.assert_ends_as_replay()


def test_a_cloud_that_is_behind_emits_no_incomplete_predictions(site):
    rows = sensors.rows(sites=2, ticks=4000, seed=2)
    site.use(wait="1ms", max_delay="40ms").bridge()
    for node in "abc":
        site.send(node, rows=rows)
    site.cloud()
    site.assert_ends_as_replay(rows)
    assert len(site.predictions.all()) == rows.height


def test_a_device_starts_offline_stores_its_readings_and_drains_unprompted(site):
    ten, port = ROWS.head(10), free_port()
    site.use(lateness="100ms", max_delay="200ms").bridge()
    site.cloud()
    with Link(site.mosquitto.url) as link:
        link.is_cut = True
        edge = site.edge("a", Feed(*sensors.messages(ten, "a")), mqtt=link.url, metrics=str(port))
        wait_until(lambda: "thinwire_edge_outbox_frames 2.0" in fetch(port, "/metrics")[1])
        assert fetch(port, "/health")[0] == 503
        link.is_cut = False
        wait_until(lambda: len(site.predictions.finals()) == 10)
        edge.stop()


def test_frames_that_the_broker_drops_while_no_bridge_listens_are_sent_again(site):
    sent = []
    site.use().connect(subscriptions=[f"{site.name}/+/+"], on_message=lambda *it: sent.append(it))
    edges = [site.edge(node) for node in "abc"]
    wait_until(lambda: len(sent) == 3 * ROWS.height // 25)
    site.bridge()
    site.cloud()
    assert all(edge.future.result(60)["frames_sent"] > ROWS.height // 25 for edge in edges)
    site.assert_ends_as_replay()


@pytest.mark.parametrize("kind", ["linear", "trees"])
def test_a_late_child_replaces_what_a_restarted_gateway_sent_without_it(site, kind):
    site.use(kind=kind, parents=sensors.STAR).bridge()
    site.cloud()
    gateway = site.edge("a")
    site.send("b")
    wait_until(
        lambda: sum(row["missing"] == ["c"] for row in site.predictions.finals()) == ROWS.height
    )
    gateway.stop()
    late = site.edge("c")
    site.edge("a", Feed(None))
    late.future.result(60)
    site.assert_ends_as_replay()


@pytest.mark.parametrize("send", ["always", "on_change"])
def test_gateways_nest(site, send):
    rows = sensors.slow(ROWS)
    site.use(parents=sensors.CHAIN, send=send, max_delay="40ms").bridge()
    site.cloud()
    for node in "abc":
        site.edge(node, rows=rows)
    site.assert_ends_as_replay(rows)


def test_the_cloud_reports_its_live_error_from_its_own_revisions(site):
    keys = {"send": "on_change", "heartbeat": "1s", "tolerance": 5.0, "max_delay": "40ms"}
    site.use(parents=sensors.STAR, wait="100ms", **keys).bridge()
    cloud = site.cloud()
    messages = sensors.messages(ROWS.filter(site=SITES[0]), "")
    site.edge("a", feed := Feed(), nodes=["a", "b", "c"])

    def has_error():
        feed.put(*(messages.pop(0) for _ in range(min(len(messages), 5))))
        time.sleep(0.2)
        return any(it["site_live_error"] for it in status(site.bundle, kafka=site.kafka.address))

    wait_until(has_error, 90)
    assert cloud.stop()["live_error"] > 0


def test_held_codes_are_assumed_on_time_and_withdrawn_when_the_device_dies(site):
    site.use(send="on_change", heartbeat="2s", max_delay="40ms", wait="200ms", lateness="50ms")
    site.bridge()
    site.cloud()
    first = ROWS.head(1)
    site.send("a", "b", "c", rows=first)
    wait_until(lambda: len(site.predictions.complete()) == 1)
    later = first.with_columns(pl.col("time") + timedelta(seconds=5))
    for node in "abc":
        site.edge(node, Feed(*sensors.messages(later, node)))
    wait_until(lambda: any(row["assumed"] == list("abc") for row in site.predictions.finals()))
    assumed = [row for row in site.predictions.finals() if row["assumed"]]
    assert {row["prediction"] for row in assumed} == {site.predictions.complete()[0]["prediction"]}
    wait_until(lambda: not any(row["assumed"] for row in site.predictions.finals()))
    wait_until(lambda: all(it["missing"] == list("abc") for it in site.predictions.finals()[2:]))
    assert len(assumed) <= len(site.predictions.finals()) - 2 <= 50


def test_junk_is_a_dead_letter_and_another_bundle_waits_and_the_log_stays_short(site, caplog):
    letters = site.stack.enter_context(reading(site.kafka, f"{site.name}.dead-letters", 1))
    other = site.use(kind="linear").bundle
    site.use().bridge()
    site.cloud()
    site.send("a", "b")
    publisher = site.connect()
    for number in range(2000):
        publisher.publish(f"{site.name}/{SITES[0]}/c", b"junk %d" % number)
    wait_until(lambda: len(letters.all()) == 2000)
    assert base64.b64decode(letters.all()[0]["payload"]) == b"junk 0"
    source = Feed(*sensors.messages(ROWS, "c"), None)
    run_edge(
        other, sites=SITES, nodes=["c"], source=source, mqtt=site.mosquitto.url, state=site.folder
    )
    row = lambda: status(site.bundle, kafka=site.kafka.address)[2]  # noqa: E731
    wait_until(lambda: row()["site_frames_waiting"] == 6)
    assert "bundle" in row()["refusal"]
    assert len(letters.all()) == 2000
    site.send("c")
    site.assert_ends_as_replay()
    assert len([it for it in caplog.records if it.levelname == "WARNING"]) < 10


def test_a_clock_that_is_hours_ahead_waits_and_is_shown_and_harms_nobody(site):
    start = time.time_ns() // sensors.STEP_NS * sensors.STEP_NS - 6 * 10**9
    ticks = pl.int_range(pl.len()).over("site") * sensors.STEP_NS
    now = ROWS.with_columns(time=(start + ticks).cast(pl.Datetime("ns", "UTC")))
    site.use().bridge()
    cloud = site.cloud()
    site.send("a", "b", rows=now)
    site.send("c", rows=now.with_columns(pl.col("time") + timedelta(hours=8)))
    wait_until(
        lambda: sum(row["missing"] == ["c"] for row in site.predictions.finals()) == now.height
    )
    offsets = [row["clock_offset_s"] for row in status(site.bundle, kafka=site.kafka.address)]
    assert offsets == pytest.approx([0, 0, 8 * 3600] * 2, abs=30)
    site.send("c", rows=now)
    site.assert_ends_as_replay(now)
    assert cloud.stop()["frames_waiting"] >= 12


def test_a_gateway_whose_own_clock_is_ahead_sends_all_the_same_and_is_shown(site):
    start = time.time_ns() // sensors.STEP_NS * sensors.STEP_NS
    times = (start + pl.int_range(pl.len()) * sensors.STEP_NS).cast(pl.Datetime("ns", "UTC"))
    now = ROWS.head(100).with_columns(time=times)
    site.use(parents=sensors.STAR, max_ahead="1min").bridge()
    site.cloud()
    gateway = site.edge("a", feed := Feed(*sensors.messages(now, "a")))
    wait_until(site.predictions.finals)
    time.sleep(0.5)
    ahead = ROWS.head(400).with_columns(pl.col("time") - ROWS["time"][0] + now["time"][0])
    feed.put(*sensors.messages(ahead.with_columns(pl.col("time") + timedelta(hours=8)), "a"), None)
    rows = lambda: status(site.bundle, kafka=site.kafka.address)  # noqa: E731
    wait_until(lambda: rows()[0]["clock_offset_s"] > 7 * 3600)
    assert not gateway.stop()["set_aside"]


def test_what_a_gateway_cannot_decode_reaches_the_dead_letters(site):
    letters = site.stack.enter_context(reading(site.kafka, f"{site.name}.dead-letters", 1))
    site.use(parents=sensors.STAR).bridge()
    site.cloud()
    site.edge("a", Feed())
    publisher = site.connect()
    topic = f"{site.name}/{SITES[0]}/b/to/a"
    wait_until(
        lambda: publisher.publish(topic, b"not a frame") and (time.sleep(0.1) or letters.all())
    )
    assert base64.b64decode(letters.all()[0]["payload"]) == b"not a frame"


def test_a_channel_that_never_arrives_is_named_by_edge_and_status(site, caplog):
    site.use().bridge()
    needed = site.bundle.parts["a"].features[0].name
    lacking = [{k: v for k, v in it.items() if k != needed} for it in sensors.messages(ROWS, "a")]
    site.send("a", source=Feed(*lacking, None))
    assert f'needs "{needed}", which never arrived' in caplog.text
    assert status(site.bundle, kafka=site.kafka.address)[0]["never_arrived"] == [needed]


def test_offsets_that_kafka_has_deleted_are_reported_and_passed(site):
    site.use().bridge()
    cloud = site.cloud()
    site.send("a", rows=ROWS.head(25))
    wait_until(lambda: site.predictions.finals())
    cloud.stop()
    site.send("a", rows=ROWS[25:50])
    topic = f"{site.name}.frames"
    stops = extent_of(site.cluster, topic).stops
    with closing(KafkaAdminClient(bootstrap_servers=site.kafka.address)) as admin:
        admin.delete_records({TopicPartition(topic, it): stop for it, stop in stops.items()})
    cloud = site.cloud()
    site.send("a", rows=ROWS[50:75])
    wait_until(lambda: len(site.predictions.finals()) == 50)
    assert cloud.stop()["set_aside"] == {"deleted by Kafka": 1}


@pytest.mark.parametrize("settings", [[{"shared": True}] * 2, [{"sites": [it]} for it in SITES]])
def test_bridges_share_a_fleet(site, settings):
    site.use()
    ports = [free_port(), free_port()]
    bridges = [
        site.bridge(metrics=str(port), **it) for port, it in zip(ports, settings, strict=True)
    ]
    wait_until(lambda: all("receipts_total" in fetch(port, "/metrics")[1] for port in ports))
    wait_until(lambda: all(fetch(port, "/health")[0] == 200 for port in ports))
    site.cloud()
    site.send("a", "b", "c")
    site.assert_ends_as_replay()
    carried = [bridge.stop()["frames"] for bridge in bridges]
    assert min(carried) > 0
    assert sum(carried) == 3 * ROWS.height // 25


def test_a_broker_s_own_bridge_needs_only_receipts(site):
    producer = site.stack.enter_context(closing(site.cluster.producer(compression_type="snappy")))

    def forward(topic, payload, retained):
        producer.send(f"{site.name}.frames", payload, key=topic.encode())

    site.use().connect(subscriptions=[f"{site.name}/+/+"], on_message=forward)
    site.bridge(receipts_only=True)
    site.cloud()
    site.send("a", "b", "c")
    site.assert_ends_as_replay()


def test_a_time_range_is_recomputed_from_kafka(site):
    site.use().bridge()
    site.send("a", "b", "c")
    since, before = ROWS["time"][30], ROWS["time"][110]
    again = recompute(site.bundle, kafka=site.kafka.address, since=since, until=before).predictions
    whole = replay(site.bundle, ROWS).predictions
    assert again.height == 2 * 80
    assert again.equals(whole.filter(pl.col("time").is_between(since, before, "left")))


def test_a_recording_goes_on_after_a_restart_at_its_speed(site):
    path = site.folder / "rows.parquet"
    ROWS.write_parquet(path)
    site.use(max_delay="200ms").bridge()
    site.cloud()
    settings = {"source": path, "nodes": list("abc"), "speed": 2}
    began_s, first = time.monotonic(), site.edge("all", **settings)
    wait_until(lambda: site.predictions.finals())
    read = first.stop()["readings"]
    assert read + site.edge("all", **settings).future.result(60).get("readings", 0) == ROWS.height
    assert time.monotonic() - began_s > 2.9
    site.assert_ends_as_replay()


def test_a_partitioned_source_goes_on_from_the_position_stored_with_its_frames(site):
    readings = sensors.messages(ROWS, "a")
    site.use().bridge()
    site.cloud()
    pausing = [*readings[:110], TestingSource.PAUSE(timedelta(hours=1)), *readings[110:]]
    first = site.edge("a", TestingSource(pausing, 10), metrics=str(port := free_port()))
    wait_until(lambda: "thinwire_edge_readings_total 110.0" in fetch(port, "/metrics")[1])
    first.stop()
    (second,) = site.send("a", source=TestingSource([*readings[:110], {}, *readings[110:]], 10))
    assert second["readings"] == ROWS.height - 110
    site.send("b", "c")
    site.assert_ends_as_replay()


def test_readings_come_from_topics_on_a_local_broker(site):
    site.use().bridge()
    site.cloud()
    publisher, topic = site.connect(), f"{site.name}-sensors/all"
    source = f"{site.mosquitto.url}/{site.name}-sensors/#"
    edge = site.edge("all", source, nodes=list("abc"), metrics=str(port := free_port()))
    heard = lambda: "set_aside_total{" in fetch(port, "/metrics")[1]  # noqa: E731
    wait_until(lambda: publisher.publish(topic, b"{oops") and heard())
    for message in sensors.messages(ROWS, ""):
        publisher.publish(topic, json.dumps(message).encode())
    site.assert_ends_as_replay()
    assert edge.stop()["readings"] == ROWS.height


def test_two_processes_cannot_share_one_state(site):
    site.use()
    port = free_port()
    site.edge("a", Feed(), metrics=str(port))
    wait_until(lambda: fetch(port, "/health")[0])
    with pytest.raises(UserError, match="another process is using this state"):
        run_edge(
            site.bundle,
            sites=SITES,
            nodes=["a"],
            source=Feed(),
            mqtt=site.mosquitto.url,
            state=site.folder / "a",
        )
