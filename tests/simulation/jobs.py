"""The real steps of each job, with no threads, sockets or clocks around them."""

import json
import math
import pickle
import threading
from contextlib import ExitStack, closing
from functools import partial

from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.flows.bridge import Bridge, Forwarder
from thinwire.flows.cloud_steps.bundle_log import BundleLog
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.cloud_steps.json_lines import json_lines
from thinwire.flows.cloud_steps.predict import predict
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.source import Lane
from thinwire.flows.device import device_steps
from thinwire.flows.device_steps.batch import Batch
from thinwire.flows.device_steps.commit import Commit
from thinwire.flows.device_steps.links import connect
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.retention import DEFAULT_OUTBOX_BYTES
from thinwire.runtime.store import DiskError, Store
from thinwire.transport.kafka.reader import Reader
from thinwire.transport.kafka.records import DeadLetter
from thinwire.transport.topics import Topics

SITE = "site1"
HANDOVER_TICKS = 6
FULL_DISKS = set()
"""The folders in which no transaction commits."""


class Job:
    """A machine with its own clock and disk, on which one process runs again and again."""

    def __init__(self, world, name):
        self.world, self.name, self.folder = world, name, world.folder / name
        self.bundle = world.bundles[0]
        self.clock_error_ns = self.stamp_error_ns = 0
        self.is_running = False
        self.counters = Counters(quiet=True)
        """These outlive the process, as its logs would."""
        self._stack = ExitStack()

    def clocks(self):
        return Now(self.world.now_ns + self.clock_error_ns, self.world.now_ns - self._booted_ns)

    def start(self):
        self._booted_ns, self.is_running = self.world.now_ns - 10**12, True
        self.counters.levels.clear()
        self.counters.problems.clear()
        before = set(self.world.network.links)
        self._start()
        self.links = [it for it in self.world.network.links if it not in before]

    def kill(self):
        for link in self.links:
            link.cut()
        self._stack.close()
        self.is_running = False

    def stop(self):
        """As on SIGTERM."""
        self._stop()
        self._stack.close()
        self.is_running = False

    def _open_store(self, name):
        store = Store(self.folder / name, clock=lambda: self.clocks().monotonic_ns / 1e9)
        return self._stack.enter_context(closing(store))


class Edge(Job):
    """It reads a log from the position that it stored, or else a pipe, which keeps nothing."""

    def __init__(self, world, nodes, reads_a_log):
        super().__init__(world, nodes)
        self.nodes, self.reads_a_log = list(nodes), reads_a_log
        self.written = []
        """What its sensors have produced: the true tick, and the message."""
        self.unsaved = []
        """The ticks that it has taken from a pipe since it last saved."""
        self._taken_to, self._saved_at, self._ran = 0, 0, []

    def _start(self):
        store = self._open_store("outbox.db")
        self.outbox = Outbox(store, DEFAULT_OUTBOX_BYTES, self.counters)
        parser = partial(Parser, recording=self.bundle.pipeline.recording)
        running = self.bundle, [SITE], self.nodes, store, self.counters
        generations = Generations(*running, parser, self.clocks())
        self._commit = Commit(generations, store, self.outbox)
        brokers, trust = (self.world.network,) * 2, self.world.trust
        links = connect(generations, self.outbox, brokers, trust, self._stack)
        self._steps, self._uplink = device_steps(generations, self._commit, links), links.uplink
        self._read_to = self._commit.positions.get("log", 0)
        if not self.reads_a_log:
            self.world.losable(self, [tick for tick, _ in self.written[self._taken_to :]])
            self._read_to = self._taken_to = len(self.written)
        if not self._ran or self._ran[-1][1] is not self.bundle:
            self._ran.append([self._read_to, self.bundle, math.inf])
        self._hand_over_anew()

    def _hand_over_anew(self):
        if self._saved_at < self._ran[-1][2]:
            self._ran[-1][2] = self.world.tick + HANDOVER_TICKS

    def bundles_at(self, tick):
        """The bundles that may have encoded a tick. An old one goes on until the new has begun."""
        ends = [begun for _, _, begun in self._ran[1:]]
        spans = zip(self._ran, [*ends, math.inf], strict=True)
        return [it.id for (first, it, _), end in spans if first <= tick < end]

    def step(self):
        if self.clock_error_ns or self.stamp_error_ns:
            self._hand_over_anew()
        fresh = self.written[self._read_to :] if self._commit.has_room() else []
        self._read_to = self._taken_to = self._read_to + len(fresh)
        positions = {"log": self._read_to} if fresh and self.reads_a_log else {}
        batch = Batch(self.clocks(), [message for _, message in fresh], positions)
        for step in self._steps.values():
            step(batch)
        self.unsaved += [] if self.reads_a_log else [tick for tick, _ in fresh]
        if batch.saved:
            self.unsaved, self._saved_at = [], self.world.tick

    def kill(self):
        self.world.losable(self, self.unsaved)
        self.unsaved = []
        super().kill()

    def _stop(self):
        lost = self.counters.lost.total()
        with self._commit:
            self._uplink.send((), self.clocks().monotonic_ns / 1e9, finishing=True)
        # A stop may lose only what it owns up to.
        good = [it for it in self.unsaved if not self.world.lost.get(it, set()) >= set(self.nodes)]
        if self.counters.lost.total() - lost >= len(good) and self.folder in FULL_DISKS:
            self.world.losable(self, self.unsaved)
        self.unsaved = []


class BridgeJob(Job):
    """It is its own Kafka writer, which confirms a round after it has written."""

    is_full = False

    def _start(self):
        self._unwritten, self._unconfirmed = [], []
        topics = Topics(self.bundle.pipeline.name)
        route = Forwarder(self.world.network, self, topics, [topics.uplinks()], self.counters)
        self._bridge = Bridge(route, self.bundle.pipeline.receipts_ns / 1e9, self.counters)
        self._stack.callback(route.close)

    def step(self, stopping=False):
        now = self.clocks()
        self._bridge.step(now.monotonic_ns / 1e9, now.wall_ns / 1e9, stopping)

    def _stop(self):
        self.step(stopping=True)

    def send(self, topic, key, value, token=None):
        self._unwritten.append((key, value, self.clocks().wall_ns // 10**6, token))

    def confirmed(self):
        frames = self.world.frames
        if not frames.is_reachable:
            return []
        confirmed, self._unconfirmed = self._unconfirmed, [it[-1] for it in self._unwritten]
        for key, value, time_ms, _ in self._unwritten:
            frames.add(key, value, len(frames.partitions) - 1, max(time_ms, 1))
        self._unwritten = []
        return confirmed

    def wait(self, seconds):
        pass

    def close(self):
        pass


class Cloud(Job):
    """What it emits is out at once, and it resumes from the last epoch that was committed."""

    _committed = pickle.dumps((None, None))
    is_caught_up = False

    def bundle_log(self, base, store):
        topic, counters = self.world.bundle_topic.connect(), Counters(quiet=True)
        clock = lambda: self.clocks().monotonic_ns / 1e9  # noqa: E731
        return BundleLog(base, topic, store, counters, threading.Event(), clock)

    def _start(self):
        lane, shard = pickle.loads(self._committed)
        self._snapshot, wait_s = self._committed, self.bundle.pipeline.wait_ns / 1e9
        self._log = self.bundle_log(self.bundle, self._open_store("process.db"))
        self._log.register()
        self._lane = Lane(0, 1)
        self._reader = Reader(self.world.frames.connect(), self._lane.resume(lane), self.counters)
        self._check = FrameChecker(self._log, 1, self.counters, self.clocks)
        self._shard = Shard(
            self._log, wait_s, self.folder, shard, self.counters, clocks=self.clocks
        )
        self._stack.callback(self._shard.close)
        self._has_state = shard is not None

    def step(self, seconds):
        try:
            self._step(seconds)
        except DiskError:
            self.kill()

    def _step(self, seconds):
        """Its clock for waiting runs at most 0.4 s a batch, so a longer time takes several."""
        self._committed = self._snapshot
        self._reader.fetch()
        now_s, fetched = self.clocks().monotonic_ns / 1e9, []
        for share in (0.5, 1):
            fetched += self._lane.read(self._reader, now_s - (1 - share) * seconds)
        if batches := [batch for _, batch in self._check(fetched)]:
            self._has_state = True
            for made in predict(self._log, 500, list(self._shard.on_batch(batches)[0])):
                if isinstance(made, DeadLetter):
                    self.world.dead_letters.append(made)
                else:
                    self.world.emitted += json.loads(b"[%b]" % json_lines(made)[0][1:])
        if self._has_state:
            lane = self._lane.snapshot(self._reader.positions)
            self._snapshot = pickle.dumps((lane, self._shard.snapshot()))

    def _stop(self):
        self._committed = self._snapshot
