"""All the steps of a device, with a real bridge beyond a broker in memory, and injected time."""

from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest

from tests import sensors
from tests.transport.memory import MemoryBroker, MemoryWriter
from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.flows.bridge import Bridge, Forwarder
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.device import device_steps
from thinwire.flows.device_steps.batch import Batch
from thinwire.flows.device_steps.commit import Commit
from thinwire.flows.device_steps.links import connect
from thinwire.flows.status import Fleet
from thinwire.operators.blocks import IN_DOUBT, Evidence
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import Delivery
from thinwire.transport.notices import is_notice
from thinwire.transport.topics import Topics

FIRST = 45_000_000_000
ROWS = sensors.rows(sites=1, ticks=1500)


class Machine:
    """One `edge` process. Its wall clock is `fast_s` ahead, and stamps its readings."""

    def __init__(self, site, node, rows):
        self.node, self.fast_s, self.counters = node, 0, Counters()
        self._readings = rows.select(sensors.channels(node)).to_dicts()
        store = site.stack.enter_context(closing(Store()))
        self.outbox = Outbox(store, 10**8, self.counters)
        parser = partial(Parser, recording=site.bundle.pipeline.recording)
        running = Generations(site.bundle, ["s"], [node], store, self.counters, parser, site.now)
        links = connect(running, self.outbox, (site.broker,) * 2, (), site.stack)
        self._steps = device_steps(running, Commit(running, store, self.outbox), links)

    def step(self, tick, true):
        now = true._replace(wall_ns=true.wall_ns + self.fast_s * 10**9)
        batch = Batch(now, [self._readings[tick] | {"time": now.wall_ns, "site": "s"}])
        for step in self._steps.values():
            step(batch)


class Site:
    """Machines, and a bridge with the right time, whose frames end in `stored`."""

    def __init__(self, stack, most_bytes=1 << 20, **keys):
        self.stack, self.bundle = stack, sensors.bundle(kind="linear", **keys)
        self.broker, self.machines, self.stored, self.tick = MemoryBroker(most_bytes), [], [], 0
        topics = Topics(self.bundle.pipeline.name)
        writer, filters = MemoryWriter(self.stored), [topics.uplinks()]
        route = Forwarder(self.broker, writer, topics, filters, Counters())
        self._bridge = Bridge(route, 0.1, Counters())

    @property
    def now(self):
        return Now((FIRST + self.tick) * sensors.STEP_NS, 10**9 + self.tick * sensors.STEP_NS)

    def add(self, node, rows=ROWS):
        self.machines.append(Machine(self, node, rows))
        return self.machines[-1]

    def run(self, ticks, *, is_cut=False):
        for _ in range(ticks):
            for machine in self.machines:
                machine.step(self.tick, self.now)
            if is_cut:
                self.broker.queue.clear()
            self.broker.deliver()
            self._bridge.step(self.now.monotonic_ns / 1e9, self.now.wall_ns / 1e9)
            self.tick += 1

    def runs(self, node):
        return self.bundle.node(node).frames.unpack([it for it in self.stored if not is_notice(it)])


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield partial(Site, stack)


def test_a_receipt_shows_a_device_that_its_own_clock_is_fast(site, caplog):
    it = site()
    it.add("a").fast_s = 60
    it.run(200)
    assert [run.era for run in it.runs("a")][-3:] == [IN_DOUBT] * 3
    assert "stamped ahead of time" in caplog.text


def test_frames_that_are_withdrawn_before_they_have_left_never_do(site):
    it = site()
    machine = it.add("a")
    it.run(100)
    machine.fast_s = 3600
    it.run(400, is_cut=True)
    machine.fast_s = 0
    it.run(400, is_cut=True)
    it.run(600)
    present = [run for run in it.runs("a") if Evidence.PRESENT in run.evidence]
    ticks = {tick - FIRST for run in present for tick in range(run.start, run.stop)}
    assert {*range(100), *range(500, 1450)} <= ticks
    assert max(ticks) < 1500


@pytest.mark.parametrize("parents", [None, sensors.STAR], ids=["a device", "a gateway"])
def test_frames_are_cut_to_the_largest_message_of_the_broker(site, parents):
    partials = []
    for most_bytes in (1 << 20, 60):
        it = site(most_bytes, parents=parents)
        for node in parents or "a":
            it.add(node)
        it.run(200)
        runs = sorted(it.runs("a"), key=lambda run: run.start)
        assert (max(map(len, it.stored)) > 60) == (most_bytes > 60)
        partials.append(np.hstack([run.partials for run in runs])[:, :150])
    assert partials[0].shape[1] == 150
    assert np.array_equal(*partials)


def test_status_shows_the_clones_that_a_gateway_hears(site):
    it = site(parents=sensors.STAR)
    gateway, *_ = map(it.add, "abc")
    it.add("b", ROWS.reverse())
    it.run(200)
    fleet = Fleet(Catalogue(it.bundle))
    fleet.add([Delivery("s", [("a", payload) for payload in 2 * it.stored], it.now.wall_ns)])
    count = gateway.counters.aside["conflict", "s/b"]
    assert count >= 5
    assert [row["conflicts"] for row in fleet.rows(it.now.wall_ns)] == [0, count, 0]
