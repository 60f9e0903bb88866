"""The bridge on real brokers, behind a simulated network server."""

import json
from contextlib import closing

import pytest

from benchmarks.firmware.network_server import SimulatedServer
from tests import sensors
from tests.fleet import Running
from tests.transport.lorawan.test_ledger import FIRST, SEED, frame_of, lengths_in
from tests.transport.memory import MemoryBroker
from tests.waiting import wait_until
from thinwire.flows.bridge import lorawan_behind, run_bridge
from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader
from thinwire.transport.kafka.records import read_record
from thinwire.transport.lorawan.budget import Budget
from thinwire.transport.lorawan.messages import Hello, Message, shorten, write_hello
from thinwire.transport.lorawan.network import LorawanNetwork
from thinwire.transport.lorawan.servers import SERVERS
from thinwire.transport.mqtt.connection import MqttBroker

OURS, ELSEWHERE, UNKNOWN = (f"70b3d57ed000000{it}" for it in "abc")


@pytest.fixture
def euis(tmp_path):
    (path := tmp_path / "euis.csv").write_text(
        f"eui,site,node\n{OURS},hall,a\n{ELSEWHERE},shed,a\n"
    )
    return path


@pytest.mark.parametrize(
    ("make", "brand"),
    [("chirpstack", "mosquitto"), ("things-stack", "mosquitto"), ("things-stack", "aedes")],
)
def test_uplinks_reach_kafka_as_whole_frames_and_a_receipt_shows_the_hole(
    make, brand, kafka, pipeline_name, euis, request, tmp_path
):
    url, cluster = request.getfixturevalue(brand).url, KafkaCluster.from_address(kafka.address)
    cluster.ensure_topic(topic := f"{pipeline_name}.frames", partitions=1)
    server = SimulatedServer(MqttBroker.from_url(url), make)
    settings = {"network": make, "euis": euis, "downlinks": 10**6, "sites": ["hall"]}
    settings["state"] = tmp_path
    frames, stored = [frame_of(FIRST + start) for start in (0, 40)], []

    def answer_to(uplink):
        return server.send(OURS, uplink)[0] or Message(0, b"")

    with (
        closing(server.link),
        closing(KafkaReader(cluster, topic, {0: 0}, Counters())) as reader,
        Running(
            run_bridge, sensors.bundle(pipeline_name), mqtt=url, kafka=kafka.address, **settings
        ) as bridge,
    ):
        wait_until(lambda: answer_to(shorten(frames[0], SEED)).port == 193)
        for eui in (OURS, ELSEWHERE, UNKNOWN):
            server.send(eui, write_hello(Hello(SEED, FIRST)))
            server.send(eui, shorten(frames[0], SEED))
        server.send(OURS, Message(1, b"\x01\x67\x00\xe1"))
        server.send(OURS, Message(0, b""))
        wait_until(lambda: lengths_in(answer_to(shorten(frames[1], SEED))) == [20, 20, 20])
        wait_until(
            lambda: (
                stored.extend(map(read_record, reader.take(0, 1 << 20)))
                or len({it for own in stored for it in own.frames}) > 1
            )
        )
        aside = bridge.stop()["set_aside"]
    assert {(own.site, *it) for own in stored for it in own.frames} == {
        ("hall", "a", it) for it in frames
    }
    assert aside.pop("no hello")
    assert aside == {"unknown device": 2, "foreign": 1}
    assert not server.queues[ELSEWHERE]


@pytest.mark.parametrize("make", SERVERS)
def test_events_of_any_other_shape_are_counted_and_skipped(make):
    broker, counters, frames = MemoryBroker(), Counters(), []
    budget = Budget(Store(), counters)
    network = LorawanNetwork(broker, SERVERS[make], {OURS: "p/hall/a"}, counters, budget)
    network.connect(["p/+/+"], lambda *message: frames.append(message))
    server = SimulatedServer(broker, make)
    server.send(OURS, write_hello(Hello(SEED, FIRST)))
    server.send(OURS, shorten(frame_of(FIRST), SEED))
    (topic, _), (_, sound) = broker.log
    events = [b"", b"\n$17c8\x12", b"[]", b"null", b"[" * 5000, b" " * (2 << 20)]
    for value in (None, [], {"a": 1}, "?", 1e400):
        event = json.loads(sound)
        holder = event.get("uplink_message", event)
        for key in holder.keys() & {"deviceInfo", "fPort", "data", "f_port", "frm_payload"}:
            kept, holder[key] = holder[key], value
            events.append(json.dumps(event).encode())
            holder[key] = kept
    broker.queue.extendleft((topic, event) for event in events)
    broker.deliver()
    assert counters.by_cause() == {"event": len(events) - 1, "too large": 1}
    assert frames == [("p/hall/a", frame_of(FIRST), False)]


def test_a_bridge_that_keeps_restarting_keeps_to_the_budget(euis, tmp_path):
    broker, pipeline, counters = MemoryBroker(), sensors.bundle().pipeline, Counters()
    server = SimulatedServer(broker, "chirpstack")
    for _ in range(20):
        with (
            lorawan_behind(broker, pipeline, "chirpstack", euis, 10, tmp_path, counters) as network,
            closing(network.connect(["#"], lambda *message: None)),
        ):
            server.send(OURS, shorten(frame_of(FIRST), SEED))
            broker.deliver()
    assert (counters.counts["uplinks"], counters.counts["downlinks"]) == (20, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": None}, "go together"),
        ({"network": "chirpstak"}, 'Did you mean "chirpstack"'),
        ({"downlinks": 0}, "at least 1"),
        ({"shared": True}, "Divide them by --sites"),
    ],
)
def test_a_mistake_stops_the_start(settings, message, euis, mosquitto, kafka):
    settings = {"network": "chirpstack", "euis": euis} | settings
    with pytest.raises(UserError, match=message):
        run_bridge(sensors.bundle(), mqtt=mosquitto.url, kafka=kafka.address, **settings)
