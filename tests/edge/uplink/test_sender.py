"""The real uplink and bridge, on a broker in memory and a clock that the test moves."""

import random
import struct
from contextlib import closing

import pytest

from tests.transport.memory import MemoryBroker, MemoryWriter
from thinwire.bundle.pipeline import load_pipeline
from thinwire.edge.nodes.node_set import Frames
from thinwire.edge.uplink.children import Children
from thinwire.edge.uplink.outbox import Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.bridge import Bridge, Forwarder
from thinwire.operators.frames.extension import TIMING
from thinwire.operators.frames.header import frame_id, seal
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.topics import Topics

RECEIPTS_S, PATIENCE_S = 5, 12


class Ends:
    """A device with a frame every `between_s`, and a far end whose frames are in `stored`."""

    def __init__(self, store, between_s=30, topic="p/s/a", limit_bytes=10**8, **settings):
        self.topic, self.between_s, self._settings = topic, between_s, settings
        self.broker, self.counters = MemoryBroker(), Counters()
        self.outbox = Outbox(store, limit_bytes, self.counters)
        self.now_s, self.made, self.stored = 0.0, [], []
        self.far = self.far_link = self.uplink = None
        self.start_device()

    def start_device(self):
        if self.uplink:
            self.uplink.close()
        timing = {"receipts_s": RECEIPTS_S, "keepalive_s": 90, "quiet_s": self.between_s}
        self.uplink = Uplink(
            self.broker, [self.topic], self.outbox, self.counters, **timing, **self._settings
        )

    def kill_far_end(self):
        if self.far:
            self.far_link.cut()
            self.far_link.close()
        self.far = None

    def start_bridge(self, prefix=""):
        self.kill_far_end()
        self.writer = MemoryWriter(self.stored)
        route = Forwarder(self.broker, self.writer, Topics("p"), [f"{prefix}p/+/+"], Counters())
        bridge = Bridge(route, RECEIPTS_S, Counters())
        self.far, self.far_link = lambda: bridge.step(self.now_s, 1e9), route.connection
        return self

    def start_gateway(self, keeps=lambda frame: True, can_save=lambda: True):
        self.kill_far_end()
        pipeline = load_pipeline({"name": "p", "step": "1s", "devices": {"a": {"channels": ["x"]}}})
        links = {self.topic: Frames("s", "a", "g", [])}
        children = self.children = Children(self.broker, links, pipeline, Counters())

        def receive(frames):
            self.stored += (kept := list(filter(keeps, frames.payloads)))
            return kept

        def step():
            children.pass_to(receive)
            if can_save():
                children.safe(self.now_s)
            children.confirm(self.now_s, None)

        self.far, self.far_link = step, children.connection
        return self

    def start_released_bridge(self):
        """It stores whatever comes, and lists it in a receipt of version 1."""
        self.kill_far_end()

        def arrive(topic, payload, retained):
            self.stored.append(payload)
            link.publish(f"{topic}/r", struct.pack("<BI", 1, 10**9) + frame_id(payload))

        link = self.far_link = self.broker.connect(["p/+/+"], arrive)
        self.far = lambda: None
        return self

    def make(self, flags=0, body=b"\7", **options):
        self.made.append(seal(5, 60_000_000 + len(self.made), 1, flags, 0, b"", body))
        self.uplink.send(self.outbox.add(self.topic, self.made[-1:]), self.now_s, **options)

    def wait(self, seconds, **options):
        for _ in range(seconds or 1):
            for _ in range(3 if seconds else 6):
                self.broker.deliver()
                if self.far:
                    self.far()
                self.uplink.send((), self.now_s, **options)
            self.now_s += bool(seconds)

    def play(self, frames, **options):
        for _ in range(frames):
            self.make(**options)
            self.wait(self.between_s)
        return self

    def messages(self, suffix=""):
        return [payload for topic, payload in self.broker.log if topic == self.topic + suffix]


@pytest.fixture
def store():
    with closing(Store()) as store:
        yield store


@pytest.fixture(params=["bridge", "gateway"])
def start(request, store):
    """Starts a far end of either kind, for the same `Ends` each time."""
    ends = Ends(store, topic="p/s/a" if request.param == "bridge" else "p/s/a/to/g")
    return getattr(ends, f"start_{request.param}")


def test_a_slow_sensor_gets_one_receipt_for_64_short_frames(start):
    (ends := start()).wait(0)
    ends.play(1 + 128)
    assert (ends.stored, ends.outbox.frames) == (ends.made, 0)
    assert [len(it) for it in ends.messages()] == [11, *[13, *[7] * 63] * 2]
    assert [len(it) for it in ends.messages("/r")[-3:]] == [17, 19, 19]


@pytest.mark.parametrize("flags", [0, TIMING], ids=["plain", "extended"])
def test_receipts_that_come_too_late_still_drain_a_backlog(start, flags):
    ends = start()
    far, ends.far = ends.far, None
    ends.made = [seal(5, 60_000_000 + n, 1, flags, 0, b"", b"\7") for n in range(1000)]
    ends.outbox.add(ends.topic, ends.made)
    for _ in range(5):
        ends.wait(2 * PATIENCE_S + 5)
        for _ in range(2):
            far()
    ends.wait(0)
    assert (ends.outbox.frames, set(ends.stored)) == (0, set(ends.made))
    assert len(ends.stored) < 1100


def test_a_device_that_is_finishing_gets_its_receipt_at_once(start):
    (ends := start()).wait(0)
    assert ends.play(10).outbox.frames == 9
    ends.make(finishing=True)
    ends.wait(0)
    assert (ends.stored, ends.outbox.frames) == (ends.made, 0)


def test_a_device_that_falls_silent_asks_for_its_receipt(start):
    ends = start().play(10)
    ends.wait(40)
    assert (ends.stored, ends.outbox.frames) == (ends.made, 0)


def test_a_lost_frame_is_sent_again_as_soon_as_the_next_arrives(start):
    ends = start().play(10)
    ends.make()
    ends.broker.queue.clear()
    ends.make()
    ends.wait(0)
    assert ends.stored == ends.made


def test_what_a_dead_far_end_missed_comes_as_soon_as_it_is_back(start):
    ends = start().play(10)
    ends.far_link.connected, ends.far = False, None
    ends.play(2)
    start().wait(0)
    assert set(ends.stored) == set(ends.made)


def test_a_restarted_device_sends_what_was_lost_at_once_and_is_soon_in_a_run(start):
    ends = start().play(10)
    ends.make()
    ends.broker.queue.clear()
    ends.start_device()
    ends.wait(0)
    assert (set(ends.stored), ends.outbox.frames) == (set(ends.made), 0)
    assert len(ends.play(2).messages()[-1]) == 7


@pytest.mark.parametrize("frames", [1, 10])
def test_a_bridge_that_dies_shows_in_health(store, frames):
    ends = Ends(store).start_bridge().play(frames)
    ends.kill_far_end()
    ends.wait(0)
    ends.make()
    ends.wait(2 * PATIENCE_S + 2)
    assert "no receipts come" in ends.counters.problems["uplink"]


def test_nothing_is_confirmed_before_kafka_has_it(store):
    ends = Ends(store).start_bridge().play(3)
    ends.writer.is_down = True
    ends.play(3).wait(5, finishing=True)
    assert ends.outbox.frames >= 3
    ends.writer.is_down = False
    ends.wait(0)
    assert ends.outbox.frames == 0


def test_a_frame_that_a_gateway_does_not_keep_stays_and_comes_again(store):
    ends, refused = Ends(store, topic="p/s/a/to/g"), {b"!"}
    ends.start_gateway(lambda frame: frame[-5:-4] not in refused).play(5)
    ends.play(1, body=b"!").play(3).wait(1, finishing=True)
    assert [it.payload for it in ends.outbox.after(None, 0, 9)] == [ends.made[5]]
    refused.clear()
    ends.wait(4 * PATIENCE_S)
    assert (set(ends.stored), ends.outbox.frames) == (set(ends.made), 0)


def test_a_gateway_that_cannot_save_holds_few_frames_and_gets_all_again(store, monkeypatch):
    monkeypatch.setattr("thinwire.edge.uplink.children.MAX_WAITING", 16)
    ends = Ends(store, topic="p/s/a/to/g")
    ends.start_gateway(can_save=lambda: len(ends.made) > 40).play(40)
    assert (ends.outbox.frames, len(ends.children._unsafe)) == (40, 16)
    ends.make()
    ends.wait(200)
    assert (ends.outbox.frames, set(ends.stored)) == (0, set(ends.made))


def test_a_range_confirms_no_frames_but_its_own(store):
    """A wiped device sends the same ticks again, and one of them has another body."""
    before = Ends(store).start_bridge().play(65)
    with closing(Store()) as other:
        ends = Ends(other).start_bridge().play(1)
        ends.writer.is_down = True
        for number in range(64):
            ends.make(body=b"\1" if number == 30 else b"\7")
        ends.broker.queue.append((f"{ends.topic}/r", before.messages("/r")[-1]))
        ends.wait(0)
        assert ends.outbox.frames == 64


@pytest.mark.parametrize("kind", ["released", "shared"])
def test_a_far_end_that_takes_no_runs_gets_plain_frames_even_after_one_that_did(store, kind):
    ends = Ends(store)
    start = ends.start_released_bridge
    if kind == "shared":
        start = lambda: ends.start_bridge("$share/thinwire/")  # noqa: E731
    assert start().play(5).messages() == ends.stored == ends.made
    ends.start_bridge().play(5)
    assert len(ends.messages()[-1]) == 7
    start().play(5)
    assert (ends.messages()[-4:], ends.outbox.frames) == (ends.made[-4:], 0)
    assert set(ends.stored) >= set(ends.made)


def test_a_frame_that_a_released_bridge_would_drop_waits_for_the_upgrade(store):
    ends = Ends(store, between_s=1).start_released_bridge()
    for _ in range(300):
        ends.play(1, flags=TIMING).play(1)
    assert [it.payload for it in ends.outbox.after(None, 0, 999)] == ends.made[::2]
    assert "0.1.0" in ends.counters.problems["uplink"]
    assert len(ends.messages()) < 610
    ends.stored.clear()
    ends.start_bridge().wait(RECEIPTS_S + 2)
    assert (ends.stored, ends.outbox.frames) == (ends.made[::2], 0)
    assert "uplink" not in ends.counters.problems


def test_a_prompt_device_has_short_frames_and_each_receipt_in_time(store):
    ends = Ends(store, between_s=RECEIPTS_S + 1, prompt=True).start_bridge()
    assert [ends.play(1).outbox.frames for _ in range(5)] == [0] * 5
    assert len(ends.messages()[-1]) == 7


def test_frames_that_have_arrived_never_overflow_a_small_outbox(store):
    ends = Ends(store, limit_bytes=500).start_bridge().play(100)
    assert (ends.stored, ends.counters.by_cause()) == (ends.made, {})


def test_a_frame_too_large_for_the_link_is_replaced_by_its_pieces(store):
    ends = Ends(store)
    ends.broker.most_bytes = 40
    ends.uplink.cut = lambda topic, frame, most: [frame[:most], b"\0" + frame[most:]]
    ends.start_bridge().play(1, body=bytes(50))
    assert (ends.stored[0] + ends.stored[1][1:], ends.outbox.frames) == (ends.made[0], 0)


@pytest.mark.parametrize("seed", range(20))
def test_no_mix_of_faults_loses_a_frame(start, seed):
    ends, chance, late = start(), random.Random(seed), []
    queue = ends.broker.queue
    faults = [
        queue.clear,
        queue.reverse,
        lambda: queue.extend(list(queue)),
        lambda: late.extend(queue) or queue.clear(),
        lambda: queue.extend(late[-chance.randint(1, 70) :]),
        lambda: queue.extend(ends.broker.log[-chance.randint(1, 200) :][:2]),
        ends.start_device,
        ends.kill_far_end,
        start,
        start,
        lambda: ends.uplink.connection.reconnect(),
    ]
    for _ in range(150):
        for _ in range(chance.choice([1, 1, 1, 3, 40])):
            ends.make(chance.choice([0, 1, TIMING]), chance.randbytes(chance.randrange(3)))
        if chance.random() < 0.2:
            chance.choice(faults)()
        ends.wait(chance.choice([0, 0, 1, 4]))
    waiting = {it.payload for it in ends.outbox.after(None, 0, 10**5)}
    assert waiting | set(ends.stored) >= set(ends.made)
    start().wait(70)
    assert set(ends.stored) >= set(ends.made)
    assert ends.outbox.frames == 0
