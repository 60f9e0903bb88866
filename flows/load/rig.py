"""Running stages of load against one pipeline's topics."""

import gc
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from thinwire.flows.load.checker import Checker, Listener
from thinwire.flows.load.generator import Generator
from thinwire.flows.load.jobs import Job
from thinwire.flows.load.latency import Latencies
from thinwire.flows.load.read_back import PredictionReader
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.stage import Sample, Stage, Thresholds, failures_of, limit_of
from thinwire.flows.load.tape import Tape
from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

START_WITHIN_S = 120.0
LONGEST_DRAIN_S = 120.0
_ROUND_S = 0.004
_SAMPLE_S = 1.0
_YOUNG_OBJECTS = 10_000
_PROBE_SITES = 24
"""Enough to reach most partitions."""

Watcher = Callable[[Sample], None]


class Rig:
    """Plays a tape on its bundle's topics, and checks what the cloud makes of it."""

    def __init__(
        self,
        tape: Tape,
        *,
        mqtt: str,
        kafka: str,
        jobs: Sequence[Job] = (),
        connections: int | None = None,
        prefix: str = "",
    ) -> None:
        self.tape = tape
        self._broker = MqttBroker.from_url(mqtt)
        self._topics = Topics(tape.bundle.pipeline.name)
        self._jobs = jobs
        self._connections = connections
        self._prefix = prefix
        self._answers = PredictionReader(tape.bundle)
        tape.warm()
        self._listener = Listener(KafkaCluster.from_address(kafka), self._topics.kafka_predictions)
        self.close = self._listener.close

    def schedule(
        self, sites: int | None, rate: float | None, seconds: float, prefix: str | None = None
    ) -> Schedule:
        """Plan a stage under new names."""
        prefix = f"{self._prefix}{secrets.token_hex(3)}-" if prefix is None else prefix
        return plan(self.tape, sites, rate, seconds, prefix)

    def settle(self, within_s: float = START_WITHIN_S) -> None:
        """Wait until the jobs are up and have no backlog."""
        if not self.settles(within_s):
            raise UserError(
                f'no prediction came on "{self._topics.kafka_predictions}" in {within_s:.0f} s. '
                "Are the bridge and cloud running, with this bundle and these brokers?"
            )

    def settles(self, within_s: float) -> bool:
        """Whether, within so long, a few sites' frames come to be predicted promptly."""
        deadline_s, patience_s = time.monotonic() + within_s, 0.5
        while time.monotonic() < deadline_s:
            probe = self.schedule(_PROBE_SITES, _PROBE_SITES * self.tape.frame_ticks / 0.1, 0.1)
            if not self.run(probe, drain_s=patience_s, connections=1).lost:
                return True
            patience_s *= 1.1
        return False

    def run(
        self,
        schedule: Schedule,
        thresholds: Thresholds = Thresholds(),  # noqa: B008
        *,
        watch: Watcher | None = None,
        give_up: bool = False,
        drain_s: float | None = None,
        connections: int | None = None,
    ) -> Stage:
        """Run a stage. With `give_up`, it ends as soon as its p99 latency cannot be held.

        After the last frame it waits until no prediction has come for `drain_s`, which by
        default leaves time for a lost frame to be sent again.
        """
        pipeline = self.tape.bundle.pipeline
        if drain_s is None:
            drain_s = min((3 * pipeline.receipts_ns + pipeline.wait_ns) / 1e9 + 4, 30)
        max_p99_s = thresholds.max_p99_s or schedule.hold_s + thresholds.slack_s
        checker = Checker(schedule, self._answers, max_p99_s)
        lines = connections or self._connections
        with closing(Generator(schedule, self._broker, self._topics, lines)) as generator:
            run = _Run(schedule, generator, checker, self._listener, self._jobs, max_p99_s)
            with _collecting_by_hand():
                stage = run.play(watch, give_up, drain_s, self._broker.tls)
        stage = replace(stage, failures=failures_of(stage, thresholds))
        return replace(stage, limited_by=limit_of(stage, max(max_p99_s - schedule.hold_s, 0.1)))


def plan(
    tape: Tape, sites: int | None, rate: float | None, seconds: float, prefix: str = ""
) -> Schedule:
    """Sites alone run in real time, a rate alone takes enough of them, and both set a speed."""
    hop_s = tape.bundle.pipeline.hop_ns / 1e9
    if sites is None:
        sites, rate = max(round((rate or 0) * hop_s), 1), None
    return Schedule(tape, sites, 1.0 if rate is None else rate * hop_s / sites, seconds, prefix)


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """The collector would keep scanning unconfirmed frames, in pauses that pass for latency."""
    was_enabled = gc.isenabled()
    gc.collect(1)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Run:
    """One stage, from its first frame to its last prediction."""

    def __init__(
        self,
        schedule: Schedule,
        generator: Generator,
        checker: Checker,
        listener: Listener,
        jobs: Sequence[Job],
        max_p99_s: float,
    ) -> None:
        self._schedule, self._generator, self._checker = schedule, generator, checker
        self._listener, self._jobs, self._max_p99_s = listener, jobs, max_p99_s
        self._samples: list[Sample] = []
        self._sampled = (0.0, 0, 0)

    def play(self, watch: Watcher | None, give_up: bool, drain_s: float, tls: bool) -> Stage:
        schedule, checker = self._schedule, self._checker
        planned_s = schedule.periods * schedule.period_s
        cpu_before, began_s = self._cpu_seconds(), time.monotonic()
        self._listener.serve(checker, began_s)
        now_s, hopeless = 0.0, False
        while checker.received < schedule.predictions and not hopeless:
            behind = self._generator.send(now_s)
            if gc.get_count()[0] > _YOUNG_OBJECTS:
                gc.collect(0)
            time.sleep(0 if behind else _ROUND_S)
            now_s = time.monotonic() - began_s
            if now_s >= self._sampled[0] + _SAMPLE_S:
                self._sample(now_s, watch)
            if now_s > min(max(planned_s, checker.last_s) + drain_s, planned_s + LONGEST_DRAIN_S):
                break
            hopeless = give_up and self._overdue(now_s) > schedule.predictions / 100
        self._check_alive()
        cores = {name: (it - cpu_before[name]) / now_s for name, it in self._cpu_seconds().items()}
        with self._listener.lock:
            return self._stage(
                min(now_s, planned_s) if hopeless else planned_s, hopeless, cores, tls
            )

    @property
    def _sent(self) -> int:
        return self._generator.turns * self._schedule.tape.frame_ticks

    def _overdue(self, now_s: float) -> int:
        """At least so many predictions are late, whether or not they have come."""
        schedule, checker = self._schedule, self._checker
        due = schedule.turns_due(now_s - self._max_p99_s) * schedule.tape.frame_ticks
        return checker.late + max(due - checker.received, 0)

    def _check_alive(self) -> None:
        self._listener.check_alive()
        for job in self._jobs:
            if job.pid is None:
                raise job.failure("has stopped")

    def _cpu_seconds(self) -> dict[str, float]:
        jobs = {job.name: usage[0] for job in self._jobs if (usage := job.usage())}
        return {"load": time.process_time(), **jobs}

    def _sample(self, now_s: float, watch: Watcher | None) -> None:
        self._check_alive()
        checker, (then_s, sent, received) = self._checker, self._sampled
        recent, checker.recent = checker.recent, Latencies()
        self._sampled = (now_s, self._sent, checker.received)
        sample = Sample(
            now_s,
            self._schedule.rate,
            (self._sent - sent) / (now_s - then_s),
            (checker.received - received) / (now_s - then_s),
            recent.quantile(0.5),
            recent.quantile(0.99),
            self._sent - checker.received,
            checker.wrong,
        )
        self._samples.append(sample)
        if watch:
            watch(sample)

    def _stage(self, seconds: float, hopeless: bool, cores: dict[str, float], tls: bool) -> Stage:
        schedule, generator, checker = self._schedule, self._generator, self._checker
        # The usual time on the way delays the last prediction, but does not lower the rate.
        transit_s = checker.added.quantile(0.01) or 0
        return Stage(
            sites=schedule.sites,
            speed=schedule.speed,
            connections=generator.connections,
            seconds=seconds,
            rate=schedule.rate,
            predictions_per_second=checker.received / max(checker.last_s - transit_s, seconds),
            predictions=checker.received,
            unsent=schedule.predictions - self._sent,
            lost=None if hopeless else self._sent - checker.received,
            late=checker.late,
            duplicated=checker.duplicated,
            wrong=checker.wrong,
            provisional=checker.provisional,
            latency_s=checker.latency.summary(),
            added_latency_s=checker.added.summary(),
            max_p99_s=self._max_p99_s,
            frames=generator.frames,
            frames_resent=max(generator.counters.counts["frames_sent"] - generator.frames, 0),
            sent=self._sent,
            body_bytes=generator.body_bytes,
            payload_bytes=generator.payload_bytes,
            wire_bytes=generator.wire_bytes(tls=tls),
            generator_lag_s=generator.lag.quantile(0.99) or 0,
            checker_lag_s=checker.behind.quantile(0.99) or 0,
            cores=cores,
            peak_bytes={job.name: usage[1] for job in self._jobs if (usage := job.usage())},
            set_aside=generator.counters.by_cause(),
            samples=self._samples,
        )
