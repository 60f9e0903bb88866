"""Real processes under kill -9 and cut links, on the reference workload.

THINWIRE_FAULTS sets how many faults a run has, and THINWIRE_FAULT_SEED their order and timing.
"""

import os
import random
import signal
import time
from contextlib import ExitStack

import pytest

from benchmarks import workload
from tests import sensors
from tests.fleet import Link, Process, assert_same, reading
from tests.waiting import wait_until
from thinwire.factoring.split import split
from thinwire.flows.replay import replay
from thinwire.infra.servers.server import free_port

pytestmark = pytest.mark.faults

KINDS = ["device", "gateway", "mosquitto", "bridge", "kafka", "cloud", "link", "kafka link"]
FAULTS = int(os.environ.get("THINWIRE_FAULTS", len(KINDS)))
SECONDS_A_FAULT = 4
RECORDED_S = 475


def site_options(rows, column):
    return [part for site in rows[column].unique() for part in ("--site", site)]


def test_no_prediction_is_lost_or_changed_whatever_is_killed(
    data_dir, new_mosquitto, new_kafka, tmp_path
):
    training, rows = workload.reference_rows()
    pipeline = workload.reference_pipeline() | {"receipts": "500ms"}
    for arm in ("right_arm", "left_arm"):
        pipeline["devices"][arm]["parent"] = "torso"
    bundle, recording = tmp_path / "bundle", tmp_path / "rows.parquet"
    split(pipeline, workload.reference_model(), training.gather_every(4)).save(bundle)
    rows.write_parquet(recording)
    chance = random.Random(int(os.environ.get("THINWIRE_FAULT_SEED", "0")))
    plan = [kind for _ in range(FAULTS) for kind in chance.sample(KINDS, len(KINDS))][:FAULTS]

    with ExitStack() as stack:
        mosquitto, kafka = stack.enter_context(new_mosquitto()), stack.enter_context(new_kafka())
        links = {
            name: stack.enter_context(Link(mosquitto.url)) for name in (*workload.DEVICES, "b")
        }

        def start(name, *arguments):
            return stack.enter_context(Process(tmp_path / f"{name}.log", *arguments))

        served = (bundle, "--kafka", kafka.address)
        jobs = {
            "bridge": start("bridge", "bridge", *served, "--mqtt", links["b"].url),
            "cloud": start("cloud", "cloud", *served, "--state", tmp_path / "cloud"),
        }
        predictions = stack.enter_context(reading(kafka, "activity.predictions"))
        speed = RECORDED_S / (FAULTS * SECONDS_A_FAULT + 5)
        for node in workload.DEVICES:
            jobs[node] = start(
                *(node, "edge", bundle, "--node", node, *site_options(rows, "subject")),
                *("--source", recording, "--speed", speed),
                *("--mqtt", links[node].url, "--state", tmp_path / node),
            )
        wait_until(predictions.complete, 120)

        for kind in plan:
            time.sleep(chance.uniform(0, SECONDS_A_FAULT / 2))
            down_s = chance.uniform(0, SECONDS_A_FAULT / 2)
            if kind == "link":
                link = chance.choice(list(links.values()))
                link.is_cut = True
                time.sleep(down_s)
                link.is_cut = False
            elif kind == "kafka link":
                # Clients go straight to the address that Kafka announces, so it is frozen instead.
                os.kill(kafka.pid, signal.SIGSTOP)
                time.sleep(down_s)
                os.kill(kafka.pid, signal.SIGCONT)
            else:
                device = chance.choice(workload.DEVICES[1:])
                victims = jobs | {"mosquitto": mosquitto, "kafka": kafka}
                victim = victims[{"device": device, "gateway": "torso"}.get(kind, kind)]
                victim.kill()
                time.sleep(down_s)
                victim.start()
            predictions.all()
            for name, job in jobs.items():
                assert job.process.poll() in (None, 0), f"{name}: {job.log.read_text()[-3000:]}"

        wait_until(lambda: time.sleep(0.5) or len(predictions.complete()) == rows.height, 240)
        assert_same(predictions.table(), replay(bundle, rows).predictions)
        assert [jobs[name].stop() for name in ("torso", "bridge", "cloud")] == [0, 0, 0]
        print(f"{FAULTS} faults, {len(predictions.all()):,} records for {rows.height:,} ticks")


def test_one_cloud_process_killed_before_a_revision_and_then_two_give_the_same_predictions(
    mosquitto, kafka, pipeline_name, tmp_path
):
    rows = sensors.rows(sites=24, ticks=100, seed=4)
    bundle, recording = tmp_path / "bundle", tmp_path / "rows.parquet"
    sensors.bundle(pipeline_name, kind="linear", wait="200ms").save(bundle)
    rows.write_parquet(recording)

    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(Process(tmp_path / f"{arguments[0]}.log", *arguments))

        def send(*nodes):
            named = [part for node in nodes for part in ("--node", node)]
            edge = start(
                *("edge", bundle, *named, *site_options(rows, "site"), "--source", recording),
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
