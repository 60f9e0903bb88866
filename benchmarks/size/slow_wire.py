"""Checks the wire estimate of benchmark `slow` against interface counters, on the Smart* data.

Each device is a real `edge` with a connection of its own, behind a real broker, bridge and Kafka.
The first of the measured rows play fast, but not so fast that frames share an acknowledgement.
What it costs to connect and finish is measured on one row, and taken off.

These rows have no gaps. Around a short gap a device sends two frames at nearly the same moment.
They often share a segment, which the estimate does not allow for, so there it is too high.
"""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.network import Network, network
from benchmarks.rates import kafka_at, options
from benchmarks.size.slow import prepare
from benchmarks.verdict import Figure, conclude
from thinwire import Bundle, replay
from thinwire.flows.bridge import run_bridge
from thinwire.flows.device import run_edge
from thinwire.flows.replay_steps.via_brokers import require_connected
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

TICKS = 600
TICK_S = 0.2


def counted(bundle: Bundle, rows: pl.DataFrame, link: Network, url: str) -> int:
    """Return the IP bytes that the devices take to deliver some rows."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(bundle.devices)) as pool:
        rows.write_parquet(source := Path(folder, "rows.parquet"))

        speed = bundle.pipeline.hop_ns / 1e9 / TICK_S

        def play(node: str) -> None:
            settings: dict[str, Any] = {"mqtt": url, "speed": speed, "state": Path(folder, node)}
            with link.inside():
                run_edge(bundle, sites=["default"], nodes=[node], source=str(source), **settings)

        before = link.counters()
        list(pool.map(play, bundle.devices))
        return (link.counters() - before).bytes


def figures(kafka: str) -> Iterator[Figure]:
    case = prepare("smartstar")
    bundle, rows = case.on_change, case.later[:TICKS]
    summary = replay(bundle, rows).summary
    stop, bridging = threading.Event(), threading.Event()
    with ExitStack() as stack:
        link = stack.enter_context(network())
        url = stack.enter_context(Mosquitto(host=link.host)).url
        calls = [Topics(bundle.pipeline.name).calls]
        listener = MqttBroker.from_url(url).connect(calls, lambda *_: bridging.set())
        require_connected(stack.enter_context(listener))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(stop.set)
        bridge = pool.submit(run_bridge, bundle, mqtt=url, kafka=kafka, stop=stop)
        if not bridging.wait(120):
            raise SystemExit("The bridge did not start.")
        fixed, whole = (counted(bundle, some, link, url) for some in (rows[:1], rows))
    estimate, count, unit = summary["wire_bytes"], summary["predictions"], "bytes a prediction"
    yield Figure("frames in the replay", summary["frames"])
    yield Figure("frames at the bridge, with the lone row's", bridge.result()["frames"])
    yield Figure("connecting and finishing", fixed, "bytes")
    yield Figure("wire", (whole - fixed) / count, unit)
    yield Figure("wire by estimate", estimate / count, unit)
    error = abs(estimate / (whole - fixed) - 1)
    yield Figure("error of the estimate", 100 * error, "%", at_most=10)


if __name__ == "__main__":
    with kafka_at(options(__doc__).parse_args().kafka) as address:
        found = list(figures(address))
    conclude(found)
