"""The outbox and its uplink, against a real broker with the test as the far end."""

import sqlite3
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from tests import sensors
from tests.waiting import wait_until
from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.device import device_steps
from thinwire.flows.device_steps.batch import Batch
from thinwire.flows.device_steps.commit import Commit
from thinwire.flows.device_steps.links import Links
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.join.storage import Changes, Entry
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.lifecycle import read_clocks
from thinwire.runtime.store import Store
from thinwire.transport.far_end import FarEnd
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.topics import Topics, escape, sender_of


class Ends:
    """An outbox on disk, and a far end that confirms only what the test tells it to."""

    def __init__(self, stack, mosquitto, name, folder):
        self._stack, self._path = stack, folder / "outbox.db"
        self._broker, self.topic = MqttBroker.from_url(mosquitto.url), f"{name}/s/a"
        self.received, self.counters, self.store = [], Counters(), None
        self._far = MqttConnection(
            self._broker,
            subscriptions=[self.topic],
            on_message=lambda topic, payload, retained: self.received.append(payload),
        )
        assert stack.enter_context(self._far).wait_connected(10)

    def open(self, limit_bytes=10**8):
        if self.store:
            self.store.close()
        self.store = self._stack.enter_context(closing(Store(self._path)))
        self.outbox = Outbox(self.store, limit_bytes, self.counters)
        return self

    def connect(self):
        settings = {"receipts_s": 60, "keepalive_s": 60}
        self.uplink = Uplink(self._broker, [self.topic], self.outbox, self.counters, **settings)
        assert self._stack.enter_context(closing(self.uplink)).connection.wait_connected(10)
        return self

    def add(self, numbers):
        frames = self.outbox.add(self.topic, [b"frame %d" % number for number in numbers])
        with self.outbox.saving():
            return frames

    def confirm(self, payloads):
        end = FarEnd(0, takes_runs=False)
        for payload in payloads:
            end.settle(end.take(self.topic, payload), 0)
        end.publish(self._far, 0, time.time())

    def pump_until(self, condition, later_s=0):
        wait_until(lambda: self.uplink.send((), time.monotonic() + later_s) or condition(), 60)


@pytest.fixture
def ends(mosquitto, pipeline_name, tmp_path):
    with ExitStack() as stack:
        yield Ends(stack, mosquitto, pipeline_name, tmp_path).open()


def test_70_000_frames_outlast_a_restart_and_past_the_limit_the_oldest_go(ends, caplog):
    ends.add(range(100_000, 170_000))
    size = ends.outbox.size
    assert (ends.open(size).outbox.frames, ends.outbox.size) == (70_000, size)
    ends.add(range(170_000, 170_500))
    assert ends.counters.by_cause() == {"outbox full": 500}
    assert len(caplog.records) == 1

    confirmed = 0
    ends.open(size).connect()
    while ends.outbox.frames:
        ends.uplink.send((), time.monotonic())
        ends.confirm(batch := ends.received[confirmed:])
        confirmed += len(batch)
        time.sleep(0.0005)
    assert ends.received == [b"frame %d" % number for number in range(100_500, 170_500)]


def test_a_fresh_frame_overtakes_a_backlog(ends):
    ends.add(range(5000))
    ends.connect().uplink.send((), time.monotonic())
    ends.uplink.send(ends.add([-1]), time.monotonic())
    ends.pump_until(lambda: b"frame -1" in ends.received)
    assert len(ends.received) < 600


def test_only_the_frame_without_a_receipt_is_sent_again(ends):
    ends.add(range(3))
    ends.connect().pump_until(lambda: len(ends.received) == 3)
    ends.confirm([b"frame 0", b"frame 2"])
    ends.pump_until(lambda: ends.outbox.frames == 1)
    ends.pump_until(lambda: len(ends.received) == 4, later_s=200)
    assert ends.received[3] == b"frame 1"


def test_a_link_without_receipts_does_not_hold_up_the_backlog_of_another(ends):
    ends.outbox.add(f"{ends.topic}x", [b"stuck %d" % number for number in range(3000)])
    ends.add(range(3000))
    ends.connect()
    confirmed = 0
    while confirmed < 3000:
        ends.pump_until(lambda: len(ends.received) > confirmed)  # noqa: B023
        ends.confirm(batch := ends.received[confirmed:])
        confirmed += len(batch)
    ends.pump_until(lambda: ends.outbox.frames == 3000)
    ends.pump_until(
        lambda: f"{ends.topic}x" in ends.counters.problems.get("uplink", ""), later_s=999
    )


def test_frames_dropped_on_their_way_strand_no_others(ends):
    ends.add(range(1000, 1300))
    ends.open(ends.outbox.size).connect().pump_until(lambda: len(ends.received) == 256)
    ends.uplink.send(ends.add(range(1300, 1500)), time.monotonic())
    ends.pump_until(lambda: ends.confirm(ends.received) or not ends.outbox.frames)
    assert {b"frame %d" % number for number in range(1200, 1500)} <= set(ends.received)
    assert ends.outbox.after(None, 0, 1) == []


def test_open_ticks_expire_from_the_store_and_are_counted():
    with closing(Store()) as store:
        join_store, counters = DiskJoinStore(store, "scope"), Counters()
        join_store.apply(
            Changes([], [Entry("old", 0, 5, None, b"open"), Entry("old", 5, 9, None, None)])
        )
        time.sleep(0.3)
        join_store.apply(Changes([], [Entry("new", 0, 5, None, b"open")]))
        store.expire(0.29, counters)
        assert [len(join_store.touching(site, 0, 9)) for site in ("old", "new")] == [0, 1]
        assert counters.aside == {("expired", "old"): 1}


def test_receipts_from_before_a_wipe_delete_no_new_frame(ends):
    ends.add(range(10, 20))
    ends.connect().pump_until(lambda: len(ends.received) == 10)
    ends.confirm([b"frame %d" % number for number in range(11)])
    ends.pump_until(lambda: ends.outbox.frames < 10)
    assert [it.payload for it in ends.outbox.after(None, 0, 99)] == ends.received[1:]


def test_a_full_disk_is_survived_and_loses_nothing(ends, pipeline_name):
    bundle, rows = sensors.bundle(pipeline_name, kind="linear"), sensors.rows(sites=1, ticks=5000)
    parser = partial(Parser, recording=bundle.pipeline.recording)
    generations = Generations(
        bundle, ["s"], ["a"], ends.store, ends.counters, parser, read_clocks()
    )
    commit = Commit(generations, ends.store, ends.outbox)
    ends.store.db.execute("PRAGMA max_page_count = 1")
    readings = [it | {"site": "s"} for it in sensors.messages(rows, "a")]
    batch = Batch(read_clocks(), readings, ended=True)
    for step in device_steps(generations, commit, Links(ends.connect().uplink)).values():
        step(batch)
    assert "disk is full" in ends.counters.problems["disk"]
    wait_until(lambda: len(ends.received) == 200)
    ends.confirm(ends.received[:50])
    ends.pump_until(lambda: ends.outbox.frames == 150)

    ends.store.db.execute("PRAGMA max_page_count = 100000")
    assert commit.save()
    assert "disk" not in ends.counters.problems
    assert [it.payload for it in ends.open().outbox.after(None, 0, 999)] == ends.received[50:]


def test_state_of_a_later_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="format version 99"):
        Store(tmp_path / "state.db")


@pytest.mark.parametrize("site", ["a/b", "#", "+", "..", "../../etc", "$SYS", "küche 1", "%2F"])
def test_a_site_name_stays_one_level_of_a_topic_and_one_name_in_a_folder(site, tmp_path):
    topic = Topics("p").link(site, "n")
    assert topic.count("/") == 2
    assert not set(topic) & set("#+$")
    assert sender_of(topic) == (site, "n")
    assert (tmp_path / escape(site)).resolve().parent == tmp_path


@pytest.mark.parametrize("topic", ["p/%61/n", "p//n", "p/a", "p/a/n#", "p/%00/n"])
def test_a_topic_that_no_device_would_use_is_refused(topic):
    with pytest.raises(BadData):
        sender_of(topic)
