"""Running thinwire and the baselines end to end on real brokers, to find the rates they hold."""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from benchmarks.baselines.choice import fastest_parts
from benchmarks.baselines.tapes import thinwire_tape, tuned_tape, usual_tape
from benchmarks.network import Network
from benchmarks.verdict import Figure
from thinwire.flows.load.jobs import own_jobs
from thinwire.flows.load.ramp import highest_held, next_rate
from thinwire.flows.load.report import span
from thinwire.flows.load.rig import Rig
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.stage import Stage, Thresholds
from thinwire.infra.servers.kafka import Kafka

NAME = "activity"
HELD_S = 60
PROBE_S = 4
PROBES = 6
PROBE_SLACK_S = 0.5
"""Less than a held rate's, since a backlog has less time to grow."""
CONFIRMATIONS = 4
BUSY_BATCH_FRAMES = 80


def options(description: str, seconds: float = HELD_S) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=seconds, help="less for a rough figure")
    parser.add_argument("--kafka", metavar="HOST:PORT", help="a scratch Kafka that is running")
    return parser


@contextmanager
def kafka_at(address: str | None) -> Iterator[str]:
    with nullcontext() if address else Kafka() as own:
        yield address or own.address


@contextmanager
def running(contender: str, mqtt: str, kafka: str, codec: str | None = None) -> Iterator[Rig]:
    """Run "thinwire", "tuned" or "usual" behind our bridge, and yield what puts load on it."""
    if contender == "thinwire":
        tape, cloud = thinwire_tape(NAME), ["thinwire.cli", "cloud"]
    elif contender == "usual":
        tape, cloud = usual_tape(NAME), ["benchmarks.baselines.usual"]
    else:
        parts = fastest_parts(BUSY_BATCH_FRAMES) | ({"codec": codec} if codec else {})
        tape = tuned_tape(NAME, parts["codec"])
        cloud = ["benchmarks.baselines.tuned", *(f"--{key}={it}" for key, it in parts.items())]
    with (
        own_jobs(tape.bundle, mqtt, kafka, cloud) as jobs,
        closing(Rig(tape, mqtt=mqtt, kafka=kafka, jobs=jobs)) as rig,
    ):
        rig.settle()
        yield rig


def at_rate(rig: Rig, rate: float, seconds: float) -> Schedule:
    """Plan enough sites for a rate in real time. Clocks slow down only by the last one's share."""
    sites = math.ceil(rate * rig.tape.bundle.pipeline.hop_ns / 1e9 - 1e-9)
    period_s = rig.tape.frame_ticks * sites / rate
    return rig.schedule(sites, rate, math.ceil(seconds / period_s - 0.01) * period_s)


def tell(label: str, stage: Stage) -> Stage:
    """Print a stage in one line, and stop at a wrong prediction."""
    cores = ", ".join(f"{name} {share:.2f}" for name, share in stage.cores.items())
    limit = f", limited by the {stage.limited_by}" if stage.limited_by else ""
    print(
        f"{label}: {stage.rate:,.0f} a second for {stage.seconds:.0f} s "
        f"{'held' if stage.held else 'not held'}{limit}; "
        f"p99 {span(stage.added_latency_s['p99'])} after the frame; cores: {cores}",
        flush=True,
    )
    if stage.wrong:
        raise SystemExit(f"{label}: {stage.wrong:,} predictions were wrong.")
    return stage


def probed_rate(
    label: str, rig: Rig, start: float, seconds: float, link: Network | None = None
) -> float:
    """Return about the highest rate that is held, from a few short stages."""
    if start * PROBE_S > rig.tape.ticks:
        # The checker parses each answer once, which would all fall on the first probe.
        rig.run(rig.schedule(rig.tape.periods, rig.tape.ticks / 2, 2))
    probes: list[Stage] = []
    rate: float | None = start
    while rate and len(probes) < (PROBES if highest_held(probes) else 2 * PROBES):
        schedule = at_rate(rig, rate, min(PROBE_S, seconds))
        strict = Thresholds(max_p99_s=schedule.period_s + PROBE_SLACK_S)
        probes.append(_stage(f"{label}, probe", rig, schedule, strict, link))
        rate = next_rate(probes, growth=1.5)
    # The limit lies between the last two, and a rate just over it is soon found out.
    return rate or getattr(highest_held(probes), "rate", start)


def highest_rate(
    label: str, rig: Rig, start: float, seconds: float, link: Network | None = None
) -> float:
    """Return the highest rate that was held for `seconds`, over `link` if there is one."""
    rate = probed_rate(label, rig, start, seconds, link)
    for attempt in range(1, CONFIRMATIONS + 1):
        stage = _stage(label, rig, at_rate(rig, rate, seconds), Thresholds(), link)
        if stage.held:
            return rate
        # How fast the backlog grew tells how far over the limit it was.
        excess = (stage.added_latency_s["p99"] or math.inf) / stage.seconds
        rate *= 1 - min(excess, 0.2) - 0.015 * attempt**2
    raise SystemExit(f"{label}: no rate was held for {seconds:g} s. Is the machine busy?")


def rate_figures(rates: dict[str, float], targets: dict[str, float]) -> Iterator[Figure]:
    """Yield each rate, and thinwire's over each baseline's."""
    yield from (Figure(name, rate, "predictions a second") for name, rate in rates.items())
    for name, target in targets.items():
        if name in rates and "thinwire" in rates:
            yield Figure(f"over {name}", rates["thinwire"] / rates[name], "times", target)


def _stage(
    label: str, rig: Rig, schedule: Schedule, thresholds: Thresholds, link: Network | None
) -> Stage:
    place: AbstractContextManager[None] = link.inside() if link else nullcontext()
    with place:
        stage = tell(label, rig.run(schedule, thresholds, give_up=True))
    if link:
        _wait_until_quiet(link)
    if not stage.held:
        rig.settle()
    return stage


def _wait_until_quiet(link: Network) -> None:
    """Closed sockets go on sending what they hold."""
    for _ in range(100):
        before = link.counters()
        time.sleep(0.2)
        if link.counters() == before:
            return
