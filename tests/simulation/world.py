"""One site and its cloud, in which a seed chooses the pipeline and all that goes wrong."""

import random
from collections import Counter, defaultdict
from contextlib import closing
from functools import cache, cached_property

import polars as pl
import xgboost
from sklearn.linear_model import Ridge

from tests.memory_kafka import MemoryLog
from tests.simulation.jobs import FULL_DISKS, HANDOVER_TICKS, SITE, BridgeJob, Cloud, Edge
from tests.simulation.network import Network
from thinwire import features, split
from thinwire.flows import rollout
from thinwire.flows.cloud_steps.bundle_log import LogEntry
from thinwire.recordings.simulator import START_NS, simulate, simulated_pipeline
from thinwire.runtime.store import Store
from thinwire.transport import offers

STEP_S = 2
STEP_NS = STEP_S * 10**9
TICKS = 36
WINDOW = 3
FIRST_TICK = START_NS // STEP_NS
ROWS = simulate(sites=1, ticks=400, channels=1, step_ns=STEP_NS)
CHANNELS = {name[0]: name for name in ROWS.columns if name[1] == "_"}
READINGS = ROWS.with_columns(pl.col(*CHANNELS.values()).gather(pl.int_range(pl.len()) // 3 * 3))[
    :TICKS
]

LAYOUTS = {
    "flat": ({}, ["a", "bc"]),
    "gateway": ({"b": "a"}, ["a", "b", "c"]),
    "chain": ({"b": "a", "c": "b"}, ["ab", "c"]),
    "one process": ({"b": "a"}, ["abc"]),
}
"""Each device's parent, and the nodes of each process."""
ON_CHANGE = {"send": "on_change", "heartbeat": "12s"}
SENDING = {"always": {}, "on_change": ON_CHANGE, "tolerance": ON_CHANGE | {"tolerance": 1.0}}
CLOCK_ERRORS_S = [30, -30, -600, 3600, -3600, 8 * 3600, -START_NS // 10**9]


@cache
def model(kind, layout, sending):
    """Return a bundle, and its source library's prediction for each tick of `READINGS`."""
    keys = {"max_delay": "4s", "wait": "3s", "receipts": "1s", **SENDING[sending]}
    if kind == "windows":
        keys["window"] = {"length": WINDOW, "hop": 1, "features": ["mean"]}
    pipeline = simulated_pipeline(step_ns=STEP_NS, target="load", **keys)
    for device, parent in LAYOUTS[layout][0].items():
        pipeline["devices"][device]["parent"] = parent
    table, played = (features(pipeline, it) for it in (ROWS, READINGS))
    fitted = Ridge() if kind == "linear" else xgboost.XGBRegressor(n_estimators=6, n_jobs=1)
    fitted.fit(table.select("^[abc]_.*$").to_pandas(), table["load"].to_numpy())
    ticks = played["time"].dt.epoch("ns") // STEP_NS - FIRST_TICK
    answers = fitted.predict(played.select("^[abc]_.*$").to_pandas())
    return split(pipeline, fitted, ROWS), dict(zip(ticks, answers.tolist(), strict=True))


class World:
    """`run` plays the readings under faults, mends everything, and lets the backlogs drain."""

    ticks = TICKS

    def __init__(self, seed, folder, key):
        self.chance = chance = random.Random(seed)
        self.folder, self._key = folder, key
        self.layout, self.sending = chance.choice([*LAYOUTS]), chance.choice([*SENDING])
        kinds = chance.sample(["trees", "linear", "windows"], 3)
        made = [model(kind, self.layout, self.sending) for kind in kinds]
        self.bundles = [bundle for bundle, _ in made]
        self.expected = {bundle.id: answers for bundle, answers in made}
        self.windowed = [
            it.id for it, kind in zip(self.bundles, kinds, strict=True) if kind == "windows"
        ]
        self.linear = [
            it.id for it, kind in zip(self.bundles, kinds, strict=True) if kind == "linear"
        ]
        self.faults, self.story = Counter(), [f"{self.layout}, {self.sending}, {kinds}"]
        self.now_ns, self.tick = START_NS, 0
        self.network = Network(chance, self.faults)
        self.frames, self.bundle_topic = MemoryLog("frames"), MemoryLog("bundles")
        self.emitted, self.dead_letters = [], []
        self.lost = defaultdict(set)
        """By tick, the devices whose readings the delivery page allows to be lost."""
        self.misplaced = set()
        """The ticks that a wrong clock gave other times' readings, which nothing could tell."""
        self.changes_by = chance.choice(["restart", "rollout", None])
        self.trust = [key.with_suffix(".pub")] if self.changes_by == "rollout" else []
        self.edges = [Edge(self, it, chance.random() < 0.6) for it in LAYOUTS[self.layout][1]]
        self.bridge, self.cloud = BridgeJob(self, "bridge"), Cloud(self, "cloud")
        self.jobs = [*self.edges, self.bridge, self.cloud]
        self._plan = defaultdict(list)
        self._busy_to = defaultdict(int)
        self._generation = 0
        self._bridge_errors = set()
        """A device that goes wrong by as much as the bridge takes that for a correction."""
        self._mistimed = set()
        """The ticks just after wrong stamps, at which a node may have left a bundle too soon."""

    def run(self):
        try:
            for job in self.jobs:
                job.start()
            kinds = [self._kill, self._stop, self._step_clock, self._fill_disk, self._cut_link]
            kinds += [self._bad_weather, self._restart_broker, self._trouble_kafka]
            kinds += [self._change_bundle] * bool(self.changes_by)
            for self.tick in range(TICKS):
                self._do_planned()
                while 2 <= self.tick < TICKS - 10 and self.chance.random() < 0.3:
                    self.chance.choice(kinds)(self.chance.randint(1, 8))
                self._sense()
                self._round(STEP_S)
            while self._plan:
                self.tick += 1
                self._do_planned()
                self._round(STEP_S)
            self._drain()
            self._run_skipped_bundles()
        finally:
            FULL_DISKS.clear()
            for job in self.jobs:
                if job.is_running:
                    job.kill()
        return self

    @cached_property
    def mixed(self):
        """The ticks at which the site's processes may have run different bundles."""
        ran = [{it for edge in self.edges for it in edge.bundles_at(tick)} for tick in range(TICKS)]
        differ = {tick for tick in range(TICKS) if len(ran[tick]) > 1} | self._mistimed
        return differ if len(self.edges) > 1 else set()

    def losable(self, edge, ticks):
        for tick in ticks:
            self.lost[tick] |= set(edge.nodes)

    def _sense(self):
        row = READINGS.row(self.tick, named=True)
        for edge in self.edges:
            error_ns = edge.stamp_error_ns
            values = {CHANNELS[node]: row[CHANNELS[node]] for node in edge.nodes}
            edge.written.append((self.tick, {"time": self.now_ns + error_ns, **values}))
            if error_ns:
                self.losable(edge, [self.tick])
                if error_ns < 0 and error_ns in self._bridge_errors:
                    self.losable(edge, range(self.tick))
                if self.trust and self._generation:
                    self._mistimed.update(range(self.tick, self.tick + 1 + HANDOVER_TICKS))
                if error_ns < 0 or edge.clock_error_ns or error_ns in self._bridge_errors:
                    self.misplaced.add(self.tick + error_ns // STEP_NS)

    def _round(self, seconds):
        for job in self.jobs[:-1]:
            if job.is_running:
                job.step()
                self.network.carry(self.now_ns / 1e9)
        if self.cloud.is_running:
            self.cloud.step(seconds)
        self.now_ns += seconds * 10**9

    def _drain(self):
        calm = 0
        for _ in range(200):
            self._round(6)
            is_calm = self.network.is_empty and not any(it.outbox.frames for it in self.edges)
            if (calm := (calm + 1) * is_calm) == 8:
                return
        raise AssertionError("the outboxes never drained")

    def _run_skipped_bundles(self):
        """Frames wait for their bundle. The operator is told so, and starts the job with it."""
        for job in [*reversed(self.edges), self.cloud]:
            for bundle in self.bundles if job.counters.levels.get("frames_waiting") else ():
                job.stop()
                job.bundle = bundle
                job.start()
                self._drain()

    def _do_planned(self):
        for action in self._plan.pop(self.tick, ()):
            action()

    def _begin(self, fault, subject, ticks, end, detail=""):
        """Note a fault and plan its end, unless the same kind of thing is already amiss."""
        if self._busy_to[subject] > self.tick:
            return False
        self._busy_to[subject] = self.tick + ticks
        self._plan[self.tick + ticks].append(end)
        self.faults[fault] += 1
        self.story.append(f"{self.tick}-{self.tick + ticks}: {fault} {detail}")
        return True

    def _start_again(self, job):
        FULL_DISKS.discard(job.folder)
        if not job.is_running:
            job.start()

    def _interrupt(self, fault, job, ticks, how):
        if (
            self._begin(fault, job, ticks, lambda: self._start_again(job), job.name)
            and job.is_running
        ):
            how()

    def _kill(self, ticks):
        job = self.chance.choice(self.jobs)
        self._interrupt("kill", job, ticks, job.kill)

    def _stop(self, ticks):
        job = self.chance.choice(self.jobs)
        self._interrupt("stop", job, ticks, job.stop)

    def _fill_disk(self, ticks):
        job = self.chance.choice([*self.edges, self.cloud])
        disk = job.folder

        def free():
            FULL_DISKS.discard(disk)
            if self._busy_to[job] <= self.tick:
                self._start_again(job)

        if self._begin("full disk", disk, ticks, free, job.name):
            FULL_DISKS.add(disk)
            if ticks > 2 and self.chance.random() < 0.3:
                self._plan[self.tick + 2].append(lambda: self._interrupt("stop", job, 2, job.stop))

    def _step_clock(self, ticks):
        """A machine's clock is wrong for a while. Its sensors may have their own, or use that."""
        job, error_s = self.chance.choice(self.jobs), self.chance.choice(CLOCK_ERRORS_S)
        where = (
            self.chance.choice(["machine", "sensors", "both"]) if job in self.edges else "machine"
        )

        def set_error(error_ns):
            job.clock_error_ns = error_ns * (where != "sensors")
            job.stamp_error_ns = error_ns * (where != "machine")

        detail = f"{job.name}, {where}, {error_s} s"
        if self._begin("clock step", (job, "clock"), ticks, lambda: set_error(0), detail):
            set_error(error_s * 10**9)
            self._bridge_errors.add(self.bridge.clock_error_ns)

    def _cut_link(self, ticks):
        job = self.chance.choice(self.jobs[:-1])
        links = job.links

        def mend():
            for link in links:
                if link in self.network.links:
                    self.network.mend(link)

        if self._begin("cut link", (job, "link"), ticks, mend, job.name):
            for link in links:
                link.cut()

    def _bad_weather(self, ticks):
        if self._begin(
            "bad weather", "weather", ticks, lambda: setattr(self.network, "trouble", 0)
        ):
            self.network.trouble = self.chance.choice([0.1, 0.4])

    def _restart_broker(self, ticks):
        if self._begin("broker restart", "broker", 1, lambda: None):
            self.network.restart()

    def _trouble_kafka(self, ticks):
        if self._begin(
            "Kafka outage", "kafka", ticks, lambda: setattr(self.frames, "is_reachable", True)
        ):
            self.frames.is_reachable = False
            if self.chance.random() < 0.3:
                self.frames.grow(1)

    def _change_bundle(self, ticks):
        if self._generation == len(self.bundles) - 1 or not self._begin(
            f"bundle change by {self.changes_by}", "bundle", ticks + 2, lambda: None
        ):
            return
        self._generation += 1
        new = self.bundles[self._generation]
        if self.changes_by == "rollout":
            self._roll_out(new)
            return
        for job in [*self.edges, self.cloud]:
            after = self.chance.randint(1, ticks) + 6 * (job is self.cloud and ticks > 4)
            self._plan[self.tick + after].append(lambda job=job: self._upgrade(job, new))

    def _upgrade(self, job, new):
        job.bundle = new
        self.story.append(f"{self.tick}: {job.name} gets bundle {self.bundles.index(new)}")
        if job.is_running:
            self.chance.choice([job.stop, job.stop, job.kill])()
            self._start_again(job)

    def _roll_out(self, new):
        with closing(Store()) as store:
            self.cloud.bundle_log(new, store).record(LogEntry(self._generation, new.id, None), new)
        shares = {node: new.to_bytes(node) for node in new.pipeline.devices}
        signer = offers.signing_key(self._key)
        with closing(self.network.connect([], print)) as link:
            for message in rollout._messages(new, self._generation, [SITE], shares, signer):
                link.publish(*message, 1, retain=True)
