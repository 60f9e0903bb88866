"""`offload` for real: a device behind a link shaped by `tc`, Mosquitto, bridge, Kafka and cloud."""

import secrets
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl
from bytewax.inputs import DynamicSource, StatelessSourcePartition

from benchmarks.network import network
from benchmarks.workload import reference_channels, reference_rows
from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.device import run_edge
from thinwire.infra.servers.kafka import Kafka
from thinwire.infra.servers.mosquitto import Mosquitto

KBIT_S = 200
SPEED = 5
ROWS_AN_ACTIVITY = 150
WARM_UP_WINDOWS = 15
_FIRST_NS = 1_700_000_000 * 10**9
_START_S = 120


@dataclass(frozen=True)
class Measured:
    """Means for a window."""

    mean_ms: float
    offloaded: float
    fell_back: float
    wire_bytes: float


class _Sensor(DynamicSource[Any], StatelessSourcePartition[Any]):
    """Gives rows at a steady pace, and notes when."""

    def __init__(self, rows: list[dict[str, Any]], every_s: float) -> None:
        self._rows, self._every_s = rows, every_s
        self.given_s: list[float] = []

    def build(self, step_id: str, worker_index: int, worker_count: int) -> "_Sensor":
        return self

    def next_batch(self) -> list[Any]:
        given, now_s = len(self.given_s), time.monotonic()
        if given == len(self._rows):
            raise StopIteration
        if given and now_s < self.given_s[-1] + self._every_s:
            return []
        self.given_s.append(now_s)
        return [self._rows[given]]

    def next_awake(self) -> datetime:
        return datetime.now(UTC) + timedelta(milliseconds=5)


def over_real_link(bundle: Bundle, always: bool) -> Measured:
    """Play some seconds of every activity, with the bundle's policy or one that always offloads."""
    bundle = _renamed(_always_offloading(bundle) if always else bundle)
    step_ns = bundle.pipeline.step_ns
    rows = reference_rows()[1].filter(subject=1)
    rows = rows.filter(pl.int_range(pl.len()).over("activity") < ROWS_AN_ACTIVITY)
    stamped = rows.select(*reference_channels(), time=_FIRST_NS + pl.int_range(pl.len()) * step_ns)
    sensor, heard = _Sensor(stamped.to_dicts(), step_ns / 1e9 / SPEED), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        link, kafka = stack.enter_context(network(KBIT_S)), stack.enter_context(Kafka())
        broker = stack.enter_context(Mosquitto(host=link.host))
        pool, stop = stack.enter_context(ThreadPoolExecutor(2)), threading.Event()
        stack.callback(stop.set)
        brokers: dict[str, Any] = {"mqtt": broker.url, "kafka": kafka.address, "stop": stop}
        jobs = [
            pool.submit(run_bridge, bundle, **brokers),
            pool.submit(run_cloud, bundle, state=folder, output=folder / "out.jsonl", **brokers),
        ]

        def run(site: str, source: _Sensor, answers: Any = None) -> None:
            own: dict[str, Any] = {"sites": [site], "nodes": ["body"], "state": folder / site}
            with link.inside():
                run_edge(bundle, source=source, mqtt=broker.url, answers=answers, **own)

        # The cloud loads its kernels on its first frame, which is not what is being measured.
        run("warm", _Sensor(stamped[:100].to_dicts(), 0))
        deadline_s = time.monotonic() + _START_S
        while not ((out := folder / "out.jsonl").exists() and out.stat().st_size):
            if time.monotonic() > deadline_s or any(job.done() for job in jobs):
                raise SystemExit("The cloud made no prediction.")
            time.sleep(0.1)
        before = link.counters()
        run("1", sensor, lambda line: heard.append((time.monotonic(), line)))
        used = link.counters() - before

    waits, counted = [], heard[WARM_UP_WINDOWS:]
    for at_s, line in counted:
        last = (round(line["time"].timestamp()) * 10**9 - _FIRST_NS) // step_ns
        waits.append(at_s - sensor.given_s[min(last, len(sensor.given_s) - 1)])
    fell_back = fmean(line["fallback"] for _, line in counted)
    answered = fmean(line["made_at"] == "cloud" for _, line in counted)
    return Measured(1000 * fmean(waits), answered + fell_back, fell_back, used.bytes / len(heard))


def _always_offloading(bundle: Bundle) -> Bundle:
    part = bundle.parts["body"]
    exits = part.answering.exits
    policy = replace(exits.policy, weights=np.ones_like(exits.policy.weights))
    answering = replace(part.answering, exits=replace(exits, policy=policy))
    return Bundle(bundle.pipeline, {"body": replace(part, answering=answering)}, bundle.cloud)


def _renamed(bundle: Bundle) -> Bundle:
    pipeline = load_pipeline({**bundle.pipeline.source, "name": f"o{secrets.token_hex(3)}"})
    return Bundle(pipeline, bundle.parts, bundle.cloud)
