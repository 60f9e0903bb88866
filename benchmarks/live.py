"""Deployed jobs as processes on local brokers, fed with readings at real time."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import orjson
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.infra.servers.kafka import Kafka
from thinwire.infra.servers.mosquitto import Mosquitto

Job = subprocess.Popen[bytes]


@contextmanager
def deployment(bundle: Bundle) -> Iterator[Callable[..., Job]]:
    """Start the brokers, and yield a function that starts a command with the bundle on them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mosquitto, kafka = stack.enter_context(Mosquitto()), stack.enter_context(Kafka())
        bundle.save(folder / "bundle")
        brokers = {"THINWIRE_MQTT": mosquitto.url, "THINWIRE_KAFKA": kafka.address}

        def start(command: str, *options: str) -> Job:
            job = subprocess.Popen(
                [sys.executable, "-m", "thinwire.cli", command, "bundle", *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder,
                env=os.environ | brokers | {"THINWIRE_JSON": "1"},
                bufsize=0,
            )
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        yield start


def summary_of(job: Job) -> dict:
    """Stop a job, and return what it counted."""
    job.terminate()
    return orjson.loads(job.communicate(timeout=30)[0])


def feed(
    jobs: list[tuple[Job, pl.DataFrame]], sites: list[str], step_ns: int, seconds: float
) -> None:
    """Write each job a line for each site and tick as it falls due, going round its rows."""
    rows = [(job, frame.to_dicts()) for job, frame in jobs]
    first = time.time_ns() // step_ns + 1
    for tick in range(first, first + int(seconds * 1e9) // step_ns):
        time.sleep(max(tick * step_ns - time.time_ns(), 0) / 1e9)
        for job, readings in rows:
            lines = [
                readings[(tick + 997 * place) % len(readings)]
                | {"time": tick * step_ns, "site": site}
                for place, site in enumerate(sites)
            ]
            job.stdin.write(b"".join(orjson.dumps(line) + b"\n" for line in lines))


def cpu_s(job: Job) -> float:
    fields = Path(f"/proc/{job.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mb(job: Job, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{job.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6
