"""Rollouts on real brokers, while readings flow."""

import time
from contextlib import ExitStack
from functools import cache

import polars as pl
import pytest
import xgboost

from tests import sensors
from tests.fleet import Feed, Link, Process, Running, assert_same, reading
from tests.waiting import wait_until
from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.features import features
from thinwire.factoring.split import split
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.cloud_steps.bundle_log import bundle_log_of
from thinwire.flows.device import run_edge
from thinwire.flows.replay import replay
from thinwire.flows.rollout import rollout
from thinwire.flows.status import status
from thinwire.operators.errors import UserError
from thinwire.transport import offers
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.topics import Topics

pytestmark = pytest.mark.rollout

ROWS = sensors.rows(sites=2, ticks=6000, seed=5)
SITES = ROWS["site"].unique().sort().to_list()
ROLLING = {
    f"{name}_mean": {"channel": name, "stat": "mean", "length": 10} for name in sensors.channels()
}


@cache
def _rolling_model():
    table = features(sensors.simulated_pipeline(target="load", features=ROLLING), sensors.rows())
    model = xgboost.XGBRegressor(n_estimators=8, max_depth=3, n_jobs=1)
    return model.fit(table.select(list(ROLLING)).to_pandas(), table["load"].to_numpy())


class Fleet:
    """A bridge and a cloud running `old`, and `new`, whose windows need time to fill."""

    def __init__(self, stack, name, mosquitto, kafka, folder, parents=None):
        self.stack, self.folder, self.url = stack, folder, mosquitto.url
        self.old = sensors.bundle(name, parents=parents, wait="500ms")
        pipeline = self.old.pipeline.source | {"features": ROLLING}
        self.new = split(pipeline, _rolling_model(), sensors.rows())
        self.public = offers.make_key(folder / "key")
        self.brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}
        self.predictions = stack.enter_context(reading(kafka, f"{name}.predictions"))
        stack.enter_context(Running(run_bridge, self.old, **self.brokers))
        self.start_cloud()

    def start_cloud(self):
        cloud = Running(run_cloud, self.old, kafka=self.brokers["kafka"], state=self.folder / "c")
        self.cloud = self.stack.enter_context(cloud)

    def edge(self, node, source, **settings):
        settings = {"mqtt": self.url, "trust": [self.public], "sites": SITES} | settings
        job = Running(
            run_edge, self.old, nodes=[node], source=source, state=self.folder / node, **settings
        )
        return self.stack.enter_context(job)

    def roll_out(self, bundle, sites=None, **settings):
        return rollout(bundle, key=self.folder / "key", sites=sites, **self.brokers, **settings)

    def running(self, site):
        rows = status(self.old, kafka=self.brokers["kafka"])
        return [row["generation"] for row in rows if row["site"] == site]

    def assert_every_tick_is_exact(self, rows):
        wait_until(lambda: len(self.predictions.complete()) == rows.height, 90)
        final = self.predictions.table()
        for bundle in (self.old, self.new):
            named = final.filter(pl.col("bundle") == bundle.id).drop("revision")
            whole = replay(bundle, rows).predictions.drop("revision")
            assert_same(named, whole.join(named, on=["site", "time"], how="semi"))
        return final


@pytest.fixture
def fleet(pipeline_name, mosquitto, kafka, tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: Fleet(stack, pipeline_name, mosquitto, kafka, tmp_path, **settings)


def test_every_tick_is_exact_through_a_kill_an_offline_device_and_a_rollback(fleet, mosquitto):
    it = fleet()
    it.old.save(bundle := it.folder / "old.bundle")
    ROWS.write_parquet(recording := it.folder / "rows.parquet")
    link = it.stack.enter_context(Link(mosquitto.url))
    killed = Process(
        *(it.folder / "a.log", "edge", bundle, "--node", "a", "--source", recording),
        *("--site", SITES[0], "--site", SITES[1], "--speed", 8, "--trust", it.public),
        *("--mqtt", mosquitto.url, "--state", it.folder / "a"),
    )
    it.stack.enter_context(killed)
    wait_until(it.predictions.finals, 60)
    it.edge("b", recording, speed=8)
    it.edge("c", recording, speed=8, mqtt=link.url)
    wait_until(it.predictions.complete)

    link.is_cut = True
    assert it.roll_out(it.new, SITES[:1])["generation"] == 1
    killed.kill()
    killed.start()
    wait_until(lambda: it.running(SITES[0]) == [1, 1, 0], 60)
    assert it.running(SITES[1]) == [0, 0, 0]
    assert it.roll_out(it.new)["generation"] == 1
    it.cloud.stop()
    it.start_cloud()
    link.is_cut = False
    wait_until(lambda: sum(row["bundle"] == it.new.id for row in it.predictions.complete()) > 400)
    back = it.roll_out(it.new, back=True)
    assert (back["bundle"], back["generation"]) == (it.old.id, 2)

    final = it.assert_every_tick_is_exact(ROWS)
    for _, site in final.group_by("site"):
        assert site["bundle"].rle().struct["value"].to_list() == [it.old.id, it.new.id, it.old.id]
    assert "left generation 0" in killed.log.read_text()


def test_a_rollout_reaches_children_on_a_gateway_s_own_broker(fleet, new_mosquitto, caplog):
    caplog.set_level("INFO", "thinwire")
    it = fleet(parents=sensors.STAR)
    local = it.stack.enter_context(new_mosquitto())
    rows, feeds = ROWS.filter(pl.col("site") == SITES[0])[:600], {it: Feed() for it in "abc"}
    it.edge("a", feeds["a"], sites=SITES[:1], local_mqtt=local.url)
    for child in "bc":
        it.edge(child, feeds[child], sites=SITES[:1], mqtt=local.url)

    def feed(some, *then):
        for node, source in feeds.items():
            source.put(*sensors.messages(some, node), *then)

    feed(rows[:200])
    wait_until(it.predictions.complete)
    it.roll_out(it.new)
    wait_until(lambda: caplog.text.count("took up bundle") == 3)
    feed(rows[200:400])
    wait_until(lambda: caplog.text.count("left generation 0") == 3)
    feed(rows[400:], None)
    final = it.assert_every_tick_is_exact(rows)
    assert final["bundle"][300:].unique().to_list() == [it.new.id]


def test_unsigned_altered_and_replayed_updates_are_refused_and_the_old_bundle_runs_on(
    fleet, caplog
):
    caplog.set_level("INFO", "thinwire")
    it = fleet()
    site, topics, kept = SITES[0], Topics(it.old.pipeline.name), {}
    rows, feeds = ROWS.filter(pl.col("site") == site)[:300], {it: Feed() for it in "abc"}
    peer = MqttConnection(
        MqttBroker.from_url(it.url),
        subscriptions=[topics.offers(None, "a"), topics.part("a", "+")],
        on_message=lambda topic, payload, _: kept.setdefault(topic, payload),
    )
    assert it.stack.enter_context(peer).wait_connected(10)
    edges = [it.edge(node, feeds[node], sites=[site]) for node in "ab"]
    edges.append(it.edge("c", feeds["c"], sites=[site], trust=[]))
    for node, source in feeds.items():
        source.put(*sensors.messages(rows[:100], node))
    wait_until(it.predictions.complete)
    it.roll_out(it.new)
    it.roll_out(it.old, back=True)
    wait_until(lambda: len(kept) == 3 and caplog.text.count("generation 2") == 2)

    topic, signer = topics.offers(None, "a"), offers.signing_key(it.folder / "key")
    first = kept[topic]
    later = offers.verify(first, [signer.public_key()])._replace(generation=7)
    offers.make_key(it.folder / "other")
    peer.publish(topics.part("a", 7), kept[topics.part("a", 1)] + b"!", 1, retain=True)
    for payload in (
        first,
        first[64:],
        first.replace(b'"generation":1', b'"generation":7'),
        offers.sign(later, offers.signing_key(it.folder / "other")),
        offers.sign(later._replace(node="b"), signer),
        offers.sign(later, signer),
    ):
        peer.publish(topic, payload, 1)
    time.sleep(1)
    for node, source in feeds.items():
        source.put(*sensors.messages(rows[100:], node), None)
    summaries = [edge.future.result(60) for edge in edges]
    assert summaries[0]["set_aside"] == {
        "replayed update": 1,
        "untrusted update": 3,
        "misdirected update": 1,
        "altered update": 1,
    }
    assert [summary["generation"] for summary in summaries] == [2, 2, 0]
    assert summaries[2]["set_aside"] == {"untrusted update": 2}
    assert it.assert_every_tick_is_exact(rows)["bundle"].unique().to_list() == [it.old.id]


@pytest.mark.parametrize("kind", ["small packets", "MQTT 3.1.1"])
def test_a_rollout_outlasts_a_broker_and_reaches_a_site_that_comes_later(
    kind, pipeline_name, new_mosquitto, new_aedes, kafka, tmp_path, caplog
):
    caplog.set_level("INFO", "thinwire")
    settings = "allow_anonymous true\nmax_packet_size 1000"
    broker = new_mosquitto(settings=settings) if kind == "small packets" else new_aedes()
    with broker, ExitStack() as stack:
        it = Fleet(stack, pipeline_name, broker, kafka, tmp_path)
        wait_until(lambda: _has_registered(it))
        assert min(it.roll_out(it.new)["share_bytes"].values()) > 1000
        broker.kill()
        broker.start()
        feeds = {node: Feed() for node in "abc"}
        edges = [it.edge(node, feeds[node], sites=SITES[:1]) for node in feeds]
        wait_until(lambda: caplog.text.count("generation 1") >= 3, 90)
        for node, feed in feeds.items():
            feed.put(*sensors.messages(ROWS[:200], node), None)
        summaries = [edge.future.result(60) for edge in edges]
        assert it.assert_every_tick_is_exact(ROWS[:200])["bundle"][-1] == it.new.id
    assert [(it["generation"], it["set_aside"]) for it in summaries] == [(1, {})] * 3


def _has_registered(fleet):
    with bundle_log_of(fleet.old, fleet.brokers["kafka"]) as bundle_log:
        return bundle_log.entries


def test_a_broker_that_retains_nothing_is_refused(pipeline_name, new_mosquitto, kafka, tmp_path):
    offers.make_key(tmp_path / "key")
    with new_mosquitto(settings="allow_anonymous true\nretain_available false") as broker:
        brokers = {"mqtt": broker.url, "kafka": kafka.address}
        with pytest.raises(UserError, match="keeps no retained messages"):
            rollout(sensors.bundle(pipeline_name), key=tmp_path / "key", sites=None, **brokers)


def test_a_signed_update_that_cannot_run_is_refused_and_the_node_runs_on(fleet, caplog):
    it = fleet()
    rows, topics, share = ROWS.head(100), Topics(it.old.pipeline.name), b"THINWIRE of the future"
    offer = offers.Offer(topics.name, None, "a", 1, "id", offers.digest_of(share), ["a"], 1)
    peer = it.stack.enter_context(MqttConnection(MqttBroker.from_url(it.url)))
    assert peer.wait_connected(10)
    signed = offers.sign(offer, offers.signing_key(it.folder / "key"))
    for topic, payload in ((topics.part("a", 1), share), (topics.offers(None, "a"), signed)):
        peer.publish(topic, payload, 1, retain=True)
    edge = it.edge("a", feed := Feed())
    wait_until(lambda: "generation 1 cannot run here" in caplog.text)
    feed.put(*sensors.messages(rows, "a"), None)
    summary = edge.future.result(60)
    assert (summary["generation"], summary["frames_confirmed"]) == (0, 4)


@pytest.mark.parametrize("change", [{"parents": sensors.STAR}, {"step": "80ms"}])
def test_a_change_of_step_or_devices_is_refused(fleet, change):
    it = fleet()
    it.edge("a", Feed(*sensors.messages(ROWS[:30], "a")))
    wait_until(it.predictions.finals)
    with pytest.raises(UserError, match=r"a rollout cannot change the (step|devices)"):
        it.roll_out(sensors.bundle(it.old.pipeline.name, **change))


def test_the_same_model_at_another_pace_is_a_new_generation(fleet):
    it = fleet()
    it.edge("a", Feed(*sensors.messages(ROWS[:30], "a")))
    wait_until(it.predictions.finals)
    pipeline = load_pipeline(it.new.pipeline.source | {"max_delay": "5s"})
    slower = Bundle(pipeline, it.new.parts, it.new.cloud)
    assert slower.id == it.new.id
    assert [it.roll_out(one)["generation"] for one in (it.new, slower, slower)] == [1, 2, 2]
    with pytest.raises(UserError, match="Roll out the old file"):
        it.roll_out(slower, back=True)


def test_a_device_s_share_holds_neither_the_head_nor_other_devices():
    bundle = sensors.bundle(parents=sensors.CHAIN)
    share = bundle.to_bytes("b")
    assert [name in share for name in (b"node.a", b"node.b", b"node.c", b"cloud")] == [0, 1, 1, 0]
