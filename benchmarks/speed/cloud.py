"""Predictions per CPU second, from Kafka's records of frames to its records of predictions.

Each cloud runs as it is deployed, with its state on disk, but for the Kafka clients: records are
handed over from memory, either by the clock or all at once, as when catching up.
"""

import argparse
import math
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import bytewax.operators as op
from bytewax.dataflow import Dataflow

from benchmarks.baselines.choice import fastest_parts
from benchmarks.baselines.job import Ends
from benchmarks.baselines.tapes import thinwire_tape, tuned_tape, usual_tape
from benchmarks.baselines.tuned import LINGER_S, Tuned
from benchmarks.baselines.usual import run_usual
from benchmarks.verdict import Figure, conclude
from thinwire.flows.cloud import predictions_from
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.source import FrameSource
from thinwire.flows.cloud_steps.state_folder import SHARDS, recovery_in
from thinwire.flows.cloud_steps.write import Outputs
from thinwire.flows.load.checker import Checker
from thinwire.flows.load.read_back import PredictionReader
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.tape import Tape
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.sinks import DurableSink
from thinwire.transport.kafka.reader import Extent
from thinwire.transport.kafka.records import pack_record
from thinwire.transport.topics import Topics

TARGET = 2
SITES = 1000
USUAL_SITES = 100
PARTITIONS = 8
BRIDGE_ROUND_S = 0.005

Cloud = Callable[[Ends], None]


class Record(NamedTuple):
    key: bytes
    value: bytes
    offset: int = 0
    timestamp: int = 0
    due_s: float = 0.0


class Stored(FrameSource):
    """The frames topic, and its own reader. Time starts at the first read."""

    partitions = tuple(range(PARTITIONS))
    is_open = True

    def __init__(self, schedule: Schedule, paced: bool) -> None:
        offsets = dict.fromkeys(range(PARTITIONS), 0)
        super().__init__(None, "", Extent("", offsets, offsets), Counters(), threading.Event())
        self._records: list[deque[Record]] = [deque() for _ in offsets]
        self._began_s = self.began_cpu_s = 0.0
        now_ms = time.time_ns() // 10**6
        for turn in range(schedule.turns):
            site, frames = turn % schedule.sites, schedule.frames(turn)
            value = pack_record((schedule.tape.nodes[slot], payload) for slot, _, payload in frames)
            due_s = paced * BRIDGE_ROUND_S * math.ceil(schedule.turn_due_s(turn) / BRIDGE_ROUND_S)
            record = Record(schedule.names[site].encode(), value, turn, now_ms, due_s)
            self._records[site % PARTITIONS].append(record)

    def reader(self) -> Any:
        if not self._began_s:
            self._began_s, self.began_cpu_s = time.monotonic(), time.process_time()
        return self

    def take(self, partition: int, most_bytes: int) -> list[Record]:
        taken, waiting, now_s = [], self._records[partition], time.monotonic() - self._began_s
        while waiting and most_bytes > 0 and waiting[0].due_s <= now_s:
            taken.append(waiting.popleft())
            most_bytes -= len(taken[-1].value) + 300
        if not waiting and not any(self._records):
            self.stop.set()
        return taken

    def check(self) -> None:
        pass

    def is_caught_up(self, partition: int) -> bool:
        waiting = self._records[partition]
        return not waiting or waiting[0].due_s > time.monotonic() - self._began_s


class Written:
    """Stands in for the Kafka writer."""

    is_full = False

    def __init__(self, keep: bool) -> None:
        self.records: deque[Record] = deque(maxlen=None if keep else 1)

    def send(self, topic: str, key: bytes, value: bytes, token: Any = None) -> None:
        self.records.append(Record(key, value))

    def flush(self) -> None:
        pass


def run_thinwire(ends: Ends) -> None:
    """The steps of `run_cloud`."""
    bundle, catalogue, counters = ends.bundle, Catalogue(ends.bundle), Counters()
    wait_s = bundle.pipeline.wait_ns / 1e9
    with ExitStack() as stack:
        recovery = recovery_in(ends.state)
        sink = DurableSink(Outputs(Topics(bundle.pipeline.name), ends.writer, counters), 0)

        def open_shard(resumed: Any) -> Shard:
            shard = Shard(catalogue, wait_s, ends.state, resumed, counters)
            return stack.enter_context(closing(shard))

        flow = Dataflow("cloud")
        frames = op.input("frames", flow, ends.source)
        results = predictions_from(frames, catalogue, SHARDS, open_shard, counters)
        op.output("write", op.key_on("here", results, lambda _: sink.key), sink)
        run_flow(flow, recovery_config=recovery)


def per_cpu_second(cloud: Cloud, schedule: Schedule, paced: bool, check: bool = False) -> float:
    """Run a cloud over a schedule's frames. With `check`, compare every prediction afterwards."""
    source, written = Stored(schedule, paced), Written(check)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as folder:
        cloud(Ends(schedule.tape.bundle, source, written, Path(folder)))
        cpu_s = time.process_time() - source.began_cpu_s
    if check:
        checker = Checker(schedule, PredictionReader(schedule.tape.bundle), math.inf)
        checker.check(written.records, 0)
        if checker.wrong or checker.received != schedule.predictions:
            raise SystemExit(
                f"{checker.received:,} of {schedule.predictions:,} came, {checker.wrong:,} wrong."
            )
    return schedule.predictions / cpu_s


def figures(seconds: float, rounds: int, with_usual: bool) -> Iterator[Figure]:
    ours = thinwire_tape("activity")
    usual = [("usual", usual_tape("activity"), run_usual, USUAL_SITES)] if with_usual else []
    rate = round(SITES * 1e9 / ours.bundle.pipeline.hop_ns)
    # A backlog takes far less time than it took to arrive, so it is made longer.
    cases = {
        f"at {rate:,} a second": (True, round(SITES * LINGER_S), 1),
        "catching up": (False, 200, 2),
    }
    for case, (paced, batch_frames, stretch) in cases.items():
        parts = fastest_parts(batch_frames)
        floats = tuned_tape("activity", parts["codec"])
        contenders: list[tuple[str, Tape, Cloud, int]] = [
            ("thinwire", ours, run_thinwire, SITES),
            ("tuned", floats, Tuned(floats.bundle, **parts).run, SITES),
        ]
        best = {}
        for _, tape, cloud, _ in contenders + usual:
            per_cpu_second(cloud, Schedule(tape, 50, 1, 2, "s"), paced=False, check=True)
        for name, tape, cloud, sites in contenders * rounds + usual:
            schedule = Schedule(tape, sites, 1, seconds * stretch, "s")
            best[name] = max(per_cpu_second(cloud, schedule, paced), best.get(name, 0))
        labels = {"tuned": f"tuned ({', '.join(parts.values())})"}
        labels["usual"] = f"usual (only {USUAL_SITES} sites)"
        for name, value in best.items():
            yield Figure(f"{case}: {labels.get(name, name)}", value, "a CPU second")
        yield Figure(f"{case}: over tuned", best["thinwire"] / best["tuned"], "times", TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of readings in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-usual", action="store_true", help="leave out the slow baseline")
    given = parser.parse_args()
    conclude(figures(given.seconds, given.rounds, not given.no_usual))
