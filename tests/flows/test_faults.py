"""Real processes under kill -9, cut links, steps of their clocks and changes of bundle.

THINWIRE_FAULTS sets how many faults a run has, and THINWIRE_FAULT_SEED their order and timing.
"""

import os
import random
import signal
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import polars as pl
import pytest

from benchmarks import workload
from tests import sensors
from tests.fleet import FakedClock, Link, Process, assert_same, reading
from tests.waiting import wait_until
from thinwire.factoring.split import split
from thinwire.flows.replay import replay
from thinwire.flows.rollout import rollout
from thinwire.infra.servers.server import free_port
from thinwire.transport.offers import make_key

pytestmark = pytest.mark.faults

KILLED = ["device", "gateway", "mosquitto", "aedes", "bridge", "kafka", "cloud"]
CHANGES = ["upgrade", "rollout"]
KINDS = [*KILLED, "link", "kafka link", *CHANGES]
FAULTS = int(os.environ.get("THINWIRE_FAULTS", len(KINDS)))
SECONDS_A_FAULT = 3
TICKS_A_FAULT = 250
HOUR_S = 3600


class Workload(NamedTuple):
    """Its first device is a gateway, and `children` send to it."""

    pipeline: dict[str, Any]
    model: Any
    training: pl.DataFrame
    rows: pl.DataFrame
    children: tuple[str, ...]


def simulated(**keys):
    pipeline = sensors.simulated_pipeline(target="load", **keys)
    training = sensors.rows(ticks=3000)
    rows = sensors.rows(sites=3, ticks=TICKS_A_FAULT * FAULTS, seed=1)
    if "tolerance" in keys:
        training, rows = sensors.slow(training), sensors.slow(rows)
    return Workload(pipeline, sensors.model("trees"), training, rows, ("b",))


def every_tick():
    """Three sites of the reference workload, or simulated ones where its data is missing."""
    if not os.environ.get("THINWIRE_DATA"):
        return simulated()
    training, rows = workload.reference_rows()
    early = pl.int_range(pl.len()).over("subject") < TICKS_A_FAULT * FAULTS
    rows = rows.filter(early, pl.col("subject") <= 3)
    model, arms = workload.reference_model(), ("right_arm", "left_arm")
    return Workload(workload.reference_pipeline(), model, training.gather_every(16), rows, arms)


def on_change():
    return simulated(send="on_change", heartbeat="4s", tolerance=0.5)


def site_options(sites):
    return [part for site in sites for part in ("--site", site)]


class Deployment:
    """A process for each node, and one more, `whole`, that runs all the nodes of the last site.

    The gateway's children reach it over Aedes, and all else goes over Mosquitto. The bundles have
    one model with different coding tables, so their frames differ and their predictions do not.
    """

    def __init__(self, stack, work, servers, folder):
        self.stack, self.folder, self.servers, self.work = stack, folder, servers, work
        pipeline = work.pipeline | {"receipts": "500ms"}
        self.gateway, *self.devices = nodes = list(pipeline["devices"])
        for child in work.children:
            pipeline["devices"][child]["parent"] = self.gateway
        self.bundles = [split(pipeline, work.model, work.training[99 * n :]) for n in range(3)]
        # This also compiles the kernels, which would hold up the cloud while the recording plays.
        self.replayed = replay(self.bundles[0], work.rows).predictions
        self.file, self.recording = folder / "bundle", folder / "rows.parquet"
        self.bundles[0].save(self.file)
        self.bundles[0].save(folder / "upgraded")
        work.rows.write_parquet(self.recording)
        self.site_column = pipeline["recording"]["site"]
        *self.sites, last = work.rows[self.site_column].unique().sort().cast(pl.String)
        self.upgrades = self.rollouts = 0

        self.jobs, self.clocks, self.links = {}, {}, {}
        kafka = ("--kafka", servers["kafka"].address)
        self._start("bridge", "bridge", self.file, *kafka, "--mqtt", self._link("bridge"))
        self._start("cloud", "cloud", folder / "upgraded", *kafka, "--state", folder / "cloud")
        topic = f"{pipeline['name']}.predictions"
        self.predictions = stack.enter_context(reading(servers["kafka"], topic))
        wait_until(self.jobs["cloud"].has_begun, 120)
        trust = ("--trust", make_key(folder / "key"))
        for node in nodes:
            local = ("--local-mqtt", servers["aedes"].url) if node == self.gateway else ()
            self._edge(node, self.file, "--node", node, *site_options(self.sites), *trust, *local)
        every = [part for node in nodes for part in ("--node", node)]
        self._edge("whole", folder / "upgraded", *every, "--site", last)

    def fault(self, kind, chance):
        down_s = chance.uniform(0, SECONDS_A_FAULT / 2)
        if kind == "link":
            link = chance.choice(list(self.links.values()))
            link.is_cut = True
            time.sleep(down_s)
            link.is_cut = False
        elif kind == "kafka link":
            # Clients go straight to the address that Kafka announces, so it is frozen instead.
            os.kill(self.servers["kafka"].pid, signal.SIGSTOP)
            time.sleep(down_s)
            os.kill(self.servers["kafka"].pid, signal.SIGCONT)
        elif kind == "upgrade":
            self._upgrade(chance.sample(["whole", "cloud"], 2), down_s)
        elif kind == "rollout":
            self.rollouts += 1
            brokers = {
                "mqtt": self.servers["mosquitto"].url,
                "kafka": self.servers["kafka"].address,
            }
            offered = self.bundles[2 * (self.rollouts % 2)]
            rollout(offered, key=self.folder / "key", sites=self.sites, **brokers)
        else:
            name = {"device": chance.choice(self.devices), "gateway": self.gateway}.get(kind, kind)
            victim = (self.jobs | self.servers)[name]
            victim.kill()
            time.sleep(down_s)
            victim.start()

    def step_clocks(self, seconds):
        for clock in self.clocks.values():
            clock.step(seconds)
        time.sleep(FakedClock.NOTICED_WITHIN_S)

    def complete_at_first_site(self):
        return sum(row["site"] == self.sites[0] for row in self.predictions.complete())

    def _upgrade(self, names, between_s):
        self.upgrades += 1
        self.bundles[self.upgrades % 2].save(self.folder / "upgraded")
        for name in names:
            self.jobs[name].kill()
            self.jobs[name].start()
            time.sleep(between_s)

    def _link(self, name):
        server = self.servers["aedes" if name in self.work.children else "mosquitto"]
        self.links[name] = self.stack.enter_context(Link(server.url))
        return self.links[name].url

    def _edge(self, name, *arguments):
        recorded_s = self.work.rows.height / (len(self.sites) + 1) * sensors.STEP_NS / 1e9
        speed = recorded_s / (FAULTS * SECONDS_A_FAULT + 10)
        source = ("--source", self.recording, "--speed", speed, "--state", self.folder / name)
        self._start(name, "edge", *arguments, *source, "--mqtt", self._link(name))

    def _start(self, name, *arguments):
        clock = FakedClock(self.folder / f"{name}.clock", uses_kafka="--kafka" in arguments)
        self.clocks[name] = clock
        job = Process(self.folder / f"{name}.log", *arguments, env=clock.environment)
        self.jobs[name] = self.stack.enter_context(job)


@pytest.mark.parametrize("make_work", [every_tick, on_change])
def test_no_prediction_is_lost_or_changed_whatever_is_killed_stepped_or_upgraded(
    make_work, new_mosquitto, new_aedes, new_kafka, tmp_path
):
    chance = random.Random(int(os.environ.get("THINWIRE_FAULT_SEED", "0")))
    plan = [kind for _ in range(FAULTS) for kind in chance.sample(KINDS, len(KINDS))][:FAULTS]
    # A bundle shows in predictions only if it comes while the recording still plays.
    plan[: len(KINDS)] = sorted(plan[: len(KINDS)], key=lambda kind: kind not in CHANGES)
    work = make_work()

    with ExitStack() as stack:
        builders = {"mosquitto": new_mosquitto, "aedes": new_aedes, "kafka": new_kafka}
        servers = {name: stack.enter_context(build()) for name, build in builders.items()}
        it = Deployment(stack, work, servers, tmp_path)
        wait_until(lambda: time.sleep(0.2) or it.complete_at_first_site(), 240)
        # A restart would hide a job that waits for its wall clock, so this comes before any.
        it.step_clocks(-HOUR_S)
        before = it.complete_at_first_site()
        wait_until(lambda: time.sleep(0.1) or it.complete_at_first_site() > before, 60)

        for kind in plan:
            chance.choice(list(it.clocks.values())).step(chance.randint(-3 * HOUR_S, 3 * HOUR_S))
            time.sleep(chance.uniform(0, SECONDS_A_FAULT / 2))
            it.fault(kind, chance)
            it.predictions.all()
            for name, job in it.jobs.items():
                assert job.process.poll() in (None, 0), f"{name}: {job.log.read_text()[-3000:]}"

        ticks = work.rows.height
        wait_until(lambda: time.sleep(0.5) or len(it.predictions.complete()) == ticks, 240)
        final = it.predictions.table()
        assert_same(final.drop("bundle", "revision"), it.replayed.drop("bundle", "revision"))
        wait_until(lambda: all(job.has_begun() for job in it.jobs.values()), 120)
        it.step_clocks(-HOUR_S)
        for name in (it.gateway, "bridge", "cloud"):
            assert it.jobs[name].stop() == 0
            assert "without waiting any longer" not in it.jobs[name].log.read_text()
        used = dict(final["bundle"].value_counts().rows())
        assert len(used) == 1 + len({*plan} & {*CHANGES})
        print(f"{FAULTS} faults, {len(it.predictions.all()):,} records, ticks by bundle: {used}")


def test_one_cloud_process_killed_before_a_revision_and_then_two_give_the_same_predictions(
    mosquitto, kafka, pipeline_name, tmp_path
):
    rows = sensors.rows(sites=24, ticks=100, seed=4)
    sites = rows["site"].unique()
    bundle, recording = tmp_path / "bundle", tmp_path / "rows.parquet"
    sensors.bundle(pipeline_name, kind="linear", wait="200ms").save(bundle)
    rows.write_parquet(recording)

    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(Process(tmp_path / f"{arguments[0]}.log", *arguments))

        def send(*nodes):
            named = [part for node in nodes for part in ("--node", node)]
            edge = start(
                *("edge", bundle, *named, *site_options(sites), "--source", recording),
                *("--speed", "inf", "--mqtt", mosquitto.url, "--state", tmp_path / nodes[0]),
            )
            assert edge.process.wait(90) == 0, edge.log.read_text()

        cloud = ("cloud", bundle, "--kafka", kafka.address, "--state", tmp_path / "cloud")
        start("bridge", bundle, "--mqtt", mosquitto.url, "--kafka", kafka.address)
        predictions = stack.enter_context(reading(kafka, f"{pipeline_name}.predictions"))
        alone = start(*cloud)
        send("a", "b")
        wait_until(lambda: sum(it["missing"] == ["c"] for it in predictions.finals()) == 2400, 60)
        alone.kill()

        addresses = f"{free_port()},{free_port()}"
        outputs = [tmp_path / f"{process}.jsonl" for process in range(2)]
        pair = [
            start(*cloud, "--addresses", addresses, "--process", process, "-o", output)
            for process, output in enumerate(outputs)
        ]
        send("c")
        wait_until(lambda: len(predictions.complete()) == rows.height, 60)
        assert_same(predictions.table(), replay(bundle, rows).predictions)
        for job in pair:
            job.process.terminate()
        assert [job.process.wait(30) for job in pair] == [0, 0]
        assert all(output.stat().st_size for output in outputs)
