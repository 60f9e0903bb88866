"""IP bytes in both directions, from interface counters: of the reference workload at one-second
frames, and of a slow sensor whose frames hold one tick in one byte.

Sites run in real time and each device has a connection of its own, so no frames share a TCP
segment. Receipts come from the real bridge. Connecting is not counted. The contenders run at
the same time, each on its own link and broker, and play the same rows. Each is measured for one
whole run of frames, and so pays for its receipt. That takes the slow sensor seven minutes.
"""

import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import polars as pl
from sklearn.tree import DecisionTreeRegressor

from benchmarks.baselines import tapes
from benchmarks.baselines.choice import smallest_codec
from benchmarks.network import network
from benchmarks.rates import NAME, kafka_at, options
from benchmarks.verdict import Figure, conclude
from thinwire.factoring.split import split
from thinwire.flows.bridge import run_bridge
from thinwire.flows.load.generator import Generator
from thinwire.flows.load.jobs import RETENTION_MS
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.tape import Body, Tape
from thinwire.flows.replay_steps.via_brokers import require_connected
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.operators.frames.header import MIXED_RADIX
from thinwire.operators.frames.wire_estimate import RUN_FRAMES
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

SITES = 38
"""So many, at even distances on the tape, play each of the 19 activities alike."""
USUAL_SITES = 2
SLOW_SITES = 4
SLOW_STEP_S = 6
WARM_UP_S = 3
"""With one more frame's time, leaves out each link's first frame, which is answered at once."""


class SlowTape(Tape):
    """A simulated sensor, with the default pipeline but for its step."""

    def __init__(self) -> None:
        values = np.random.default_rng(0).normal(size=200)
        rows = pl.DataFrame({"time": np.arange(200) * SLOW_STEP_S + 1_800_000_000, "level": values})
        model = DecisionTreeRegressor(max_depth=7).fit(rows.select("level").to_pandas(), values)
        devices = {"sensor": {"channels": ["level"]}}
        pipeline = {"name": "slow-sensor", "step": f"{SLOW_STEP_S}s", "devices": devices}
        pipeline["recording"] = {"time": "time"}
        super().__init__(split(pipeline, model, rows), {"level": values})

    def encode(self, slot: int) -> list[Body]:
        return [Body(1, MIXED_RADIX, 0, bytes([period])) for period in range(self.periods)]


def measure(tape: Tape, sites: int, kafka: str, seconds: float) -> dict[str, float]:
    """Return bytes a prediction: body, payload, wire, and the estimate of the wire."""
    period_s = tape.frame_ticks * tape.bundle.pipeline.hop_ns / 1e9
    warm_s, topics = WARM_UP_S + period_s, Topics(tape.bundle.pipeline.name)
    schedule = Schedule(tape, sites, 1, warm_s + seconds + period_s + WARM_UP_S, "s")
    stop, bridging = threading.Event(), threading.Event()
    with ExitStack() as stack:
        link = stack.enter_context(network())
        url = stack.enter_context(Mosquitto(host=link.host)).url
        broker = MqttBroker.from_url(url)
        listener = broker.connect([topics.calls], lambda *_: bridging.set())
        require_connected(stack.enter_context(listener))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(stop.set)
        bridge = pool.submit(run_bridge, tape.bundle, mqtt=url, kafka=kafka, stop=stop)
        if not bridging.wait(120):
            raise SystemExit("The bridge did not start.")
        with link.inside():
            generator = Generator(schedule, broker, topics, sites * len(tape.nodes))
        stack.enter_context(closing(generator))
        began_s, marks = time.monotonic(), []
        for until_s in (warm_s, warm_s + seconds):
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
    with ThreadPoolExecutor(len(contenders) + 1) as pool:
        slow = pool.submit(measure, SlowTape(), SLOW_SITES, kafka, RUN_FRAMES * SLOW_STEP_S)
        sizes = pool.map(lambda it: measure(*it, kafka, seconds), contenders.values())
        found = dict(zip(contenders, sizes, strict=True))
    for name, own in found.items():
        yield from (Figure(f"{name}: {kind}", size, "bytes") for kind, size in own.items())
    ours = found["thinwire"]
    for name, own, most in (("a prediction", ours, 41), ("a one-byte frame", slow.result(), 130)):
        yield Figure(f"the wire of {name}", own["wire"], "bytes", at_most=most)
        error = abs(own["wire by estimate"] / own["wire"] - 1)
        yield Figure(f"error of the estimate for {name}", 100 * error, "%", at_most=5)
    yield Figure("tuned's wire over thinwire's", found[tuned]["wire"] / ours["wire"], "times", 3)


if __name__ == "__main__":
    given = options(__doc__, seconds=RUN_FRAMES).parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with kafka_at(given.kafka) as kafka:
        found = list(figures(kafka, given.seconds))
    conclude(found)
