"""Processes of the released commit beside today's, on real brokers."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests import sensors
from tests.fleet import Process, reading
from tests.waiting import wait_until

ROWS = sensors.rows(sites=2, ticks=1500, seed=2)


class Site:
    """`a` is the gateway of `b`. Each job runs the released commit or today's, as it is told."""

    def __init__(self, stack, name, mosquitto, kafka, folder, released):
        self._stack, self._folder, self._released = stack, folder, released
        self._mqtt, self._kafka = ("--mqtt", mosquitto.url), ("--kafka", kafka.address)
        ROWS.write_parquet(folder / "rows.parquet")
        sensors.rows().write_parquet(folder / "train.parquet")
        sensors.model("trees").save_model(folder / "model.json")
        devices = "".join(f'[devices.{it}]\nchannels = ["{it}_*"]\n' for it in "acb")
        (folder / "thinwire.toml").write_text(
            f'name = "{name}"\nstep = "40ms"\nwait = "1s"\nreceipts = "100ms"\n'
            f'[recording]\ntime = "time"\nsite = "site"\n{devices}parent = "a"\n'
        )
        split = [
            "split",
            "thinwire.toml",
            "model.json",
            "--data",
            "train.parquet",
            "-o",
            "m.bundle",
        ]
        command = [sys.executable, "-m", "thinwire.cli", *split]
        subprocess.run(command, cwd=folder, env=released, check=True)
        self.predictions = stack.enter_context(reading(kafka, f"{name}.predictions"))

    def start(self, job, *, old, speed=0):
        sites = ("--site", "site1", "--site", "site2")
        arguments = {
            "bridge": ("bridge", "m.bundle", *self._mqtt, *self._kafka),
            "cloud": ("cloud", "m.bundle", *self._kafka),
        }.get(job) or (
            *("edge", "m.bundle", "--node", job, *sites, *self._mqtt),
            *("--source", "rows.parquet", "--speed", speed or 1000),
        )
        settings = {"cwd": self._folder, "env": self._released if old else None}
        return self._stack.enter_context(
            Process(self._folder / f"{job}.log", *arguments, **settings)
        )

    def assert_ends_exact(self):
        wait_until(lambda: len(self.predictions.complete()) == ROWS.height, 90)
        found = self.predictions.table()["prediction"].to_numpy().astype(np.float32)
        np.testing.assert_array_equal(found, sensors.expected(ROWS))


@pytest.fixture
def site(pipeline_name, mosquitto, kafka, tmp_path, released):
    with ExitStack() as stack:
        yield Site(stack, pipeline_name, mosquitto, kafka, tmp_path, released)


def test_the_released_commit_is_what_these_processes_run(released, tmp_path):
    command = [sys.executable, "-c", "import thinwire.flows.device as it; print(it.__file__)"]
    found = subprocess.check_output(command, env=released, cwd=tmp_path, text=True)
    assert found.startswith(released["PYTHONPATH"])


@pytest.mark.parametrize("upgraded", ["a", "b"], ids=["a new gateway", "a new child"])
def test_released_devices_work_with_todays_bridge_and_cloud(site, upgraded):
    site.start("bridge", old=False)
    site.start("cloud", old=False)
    devices = {node: site.start(node, old=node != upgraded) for node in "abc"}
    site.assert_ends_exact()
    # A device ends only once it has understood a receipt for every frame.
    assert [devices[node].process.wait(30) for node in "bc"] == [0, 0]


def test_todays_devices_work_with_a_released_bridge_and_gateway(site):
    jobs = {job: site.start(job, old=job in ("bridge", "a")) for job in ("bridge", "cloud", *"abc")}
    site.assert_ends_exact()
    assert [jobs[node].process.wait(30) for node in "bc"] == [0, 0]


def test_todays_jobs_finish_what_released_ones_began(site):
    speeds = {"bridge": 0, "cloud": 0, "a": 1, "b": 1.5, "c": 0.5}
    jobs = [site.start(job, old=True, speed=speed) for job, speed in speeds.items()]
    wait_until(site.predictions.complete, 90)
    assert [job.stop() for job in jobs] == [0] * len(jobs)
    assert len(site.predictions.complete()) < ROWS.height
    for job in speeds:
        site.start(job, old=False)
    site.assert_ends_exact()
    # Reading Kafka again from its start would end exact too.
    assert "from its start" not in jobs[1].log.read_text()
