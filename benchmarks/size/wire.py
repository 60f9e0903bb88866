"""IP bytes a prediction at one-second frames, in both directions, from interface counters.

Sites run in real time and each device has a connection of its own, so no frames share a TCP
segment. Receipts come from the real bridge. Connecting is not counted. The contenders run at
the same time, each on its own link and broker, and play the same rows.
"""

import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.baselines import tapes
from benchmarks.baselines.choice import smallest_codec
from benchmarks.network import network
from benchmarks.rates import NAME, kafka_at, options
from benchmarks.verdict import Figure, conclude
from thinwire.flows.bridge import run_bridge
from thinwire.flows.load.generator import Generator
from thinwire.flows.load.jobs import RETENTION_MS
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.tape import Tape
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

SITES = 38
"""So many, at even distances on the tape, play each of the 19 activities alike."""
USUAL_SITES = 2
BRIDGE_START_S = 2
WARM_UP_S = 2
"""Leaves out each link's first frame, which the broker acknowledges."""


def measure(tape: Tape, sites: int, kafka: str, seconds: float) -> dict[str, float]:
    """Return bytes a prediction: body, payload, wire, and the estimate of the wire."""
    schedule, stop = Schedule(tape, sites, 1, WARM_UP_S + seconds + 1, "s"), threading.Event()
    with ExitStack() as stack:
        link = stack.enter_context(network())
        url = stack.enter_context(Mosquitto(host=link.host)).url
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(stop.set)
        bridge = pool.submit(run_bridge, tape.bundle, mqtt=url, kafka=kafka, stop=stop)
        with link.inside():
            generator = Generator(
                schedule, MqttBroker.from_url(url), Topics(NAME), sites * len(tape.nodes)
            )
        stack.enter_context(closing(generator))
        time.sleep(BRIDGE_START_S)
        began_s, marks = time.monotonic(), []
        for until_s in (WARM_UP_S, WARM_UP_S + seconds):
            while (now_s := time.monotonic() - began_s) < until_s:
                generator.send(now_s)
                time.sleep(0.005)
            sizes = [generator.body_bytes, generator.payload_bytes, link.counters().bytes]
            marks.append([generator.turns, *sizes, generator.wire_bytes(tls=False)])
        stop.set()
        # Only the frames of the last moments may still be on their way.
        if bridge.result().get("frames", 0) < generator.frames - sites * len(tape.nodes) * 2:
            raise SystemExit("The bridge missed frames. Is the machine busy?")
    turns, *totals = np.diff(marks, axis=0)[0]
    kinds = ("body", "payload", "wire", "wire by estimate")
    return {kind: it / turns / tape.frame_ticks for kind, it in zip(kinds, totals, strict=True)}


def figures(kafka: str, seconds: float) -> Iterator[Figure]:
    tuned = f"tuned ({smallest_codec()})"
    contenders = {
        "usual": (tapes.usual_tape(NAME), USUAL_SITES),
        tuned: (tapes.tuned_tape(NAME, smallest_codec()), SITES),
        "mixed radix": (tapes.mixed_radix_tape(NAME), SITES),
        "interval codes under zstd": (tapes.zstd_codes_tape(NAME), SITES),
        "thinwire": (tapes.thinwire_tape(NAME), SITES),
    }
    # As the other benchmarks make it, so that they may empty it.
    cluster = KafkaCluster.from_address(kafka)
    cluster.ensure_topic(Topics(NAME).kafka_frames, retention_ms=RETENTION_MS)
    with ThreadPoolExecutor(len(contenders)) as pool:
        sizes = pool.map(lambda it: measure(*it, kafka, seconds), contenders.values())
        found = dict(zip(contenders, sizes, strict=True))
    for name, own in found.items():
        yield from (Figure(f"{name}: {kind}", size, "bytes") for kind, size in own.items())
    ours = found["thinwire"]
    error = abs(ours["wire by estimate"] / ours["wire"] - 1)
    yield Figure("error of the estimate", 100 * error, "%", at_most=10)
    yield Figure("tuned's wire over thinwire's", found[tuned]["wire"] / ours["wire"], "times", 3)


if __name__ == "__main__":
    given = options(__doc__, seconds=30).parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with kafka_at(given.kafka) as kafka:
        found = list(figures(kafka, given.seconds))
    conclude(found)
