"""A load test, from a bundle and the addresses of two brokers to a verdict."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.keys import parse_duration
from thinwire.flows.load.generator import MAX_CONNECTIONS
from thinwire.flows.load.jobs import own_jobs, renamed
from thinwire.flows.load.ramp import highest_held, run_ramp
from thinwire.flows.load.readings import recorded_features, simulated_features
from thinwire.flows.load.rig import START_WITHIN_S, Rig, Watcher, plan
from thinwire.flows.load.stage import Stage, Thresholds
from thinwire.flows.load.tape import Tape
from thinwire.flows.replay_steps.via_brokers import require_connected
from thinwire.operators.errors import UserError
from thinwire.recordings.recording import RecordingsLike
from thinwire.transport.kafka.reader import reached_by_user
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

DEFAULT_SITES = 10
RAMP_START_FRAMES = 250
"""A second."""
DEPLOYED_WITHIN_S = 20.0


@dataclass(frozen=True)
class Load:
    """What a load test showed."""

    name: str
    """Of the pipeline whose topics carried it."""
    simulated: bool
    ramp: bool
    stages: list[Stage]
    failures: list[str]
    """The thresholds that were broken."""

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def stage(self) -> Stage:
        """The stage that the verdict is about: a ramp's highest that was held, or its lowest."""
        return highest_held(self.stages) or min(self.stages, key=lambda it: it.rate)

    @property
    def limit(self) -> Stage | None:
        """A ramp's lowest stage that was not held, above any that was."""
        failed = [it for it in self.stages if not it.held and it.rate >= self.stage.rate]
        return min(failed, key=lambda it: it.rate, default=None) if self.ramp else None

    @property
    def limited_by(self) -> str | None:
        """Either "generator" or "checker", if the figures are the test's own limit."""
        return (self.limit or self.stage).limited_by

    @property
    def summary(self) -> dict[str, Any]:
        """The figures of `stage`, the verdict, and every stage, as plain values."""
        stages = [
            asdict(it) | {"held": it.held, "samples": [row._asdict() for row in it.samples]}
            for it in self.stages
        ]
        chosen = {**stages[self.stages.index(self.stage)]}
        del chosen["samples"]
        verdict = {"passed": self.passed, "failures": self.failures, "limited_by": self.limited_by}
        return chosen | verdict | {"name": self.name, "simulated": self.simulated, "stages": stages}


def load_test(
    bundle: BundleLike,
    recordings: RecordingsLike | None = None,
    *,
    mqtt: str,
    kafka: str,
    sites: int | None = None,
    rate: float | None = None,
    ramp: bool = False,
    duration: str = "60s",
    deployed: bool = False,
    connections: int | None = None,
    max_p99: str | None = None,
    max_lost: int = 0,
    max_duplicated: int | None = None,
    min_rate: float | None = None,
    watch: Watcher | None = None,
) -> Load:
    """Play simulated sites through the brokers, and time and check every prediction.

    `rate` is in predictions a second. A `ramp` starts from it, and looks for the highest that is
    held. The test runs a bridge and a cloud of its own as NAME-load, unless it is to use the
    `deployed` ones, whose output then holds its sites. `watch` is called about once a second.
    """
    for option, value in {"sites": sites, "rate": rate, "connections": connections}.items():
        if value is not None and not 1e-6 < value < 1e12:
            raise UserError(f"--{option}: expected a number above 0, got {value}.")
    if connections and connections > MAX_CONNECTIONS:
        raise UserError(
            f"--connections: expected at most {MAX_CONNECTIONS:,}, got {connections:,}."
        )
    seconds = _seconds("--duration", duration)
    thresholds = Thresholds(
        _seconds("--max-p99", max_p99) if max_p99 else None, max_lost, max_duplicated
    )
    bundle = load_bundle(bundle)
    if not deployed:
        bundle = renamed(bundle, f"{bundle.pipeline.name}-load")
    simulated = recordings is None
    tape = Tape(
        bundle,
        simulated_features(bundle) if recordings is None else recorded_features(bundle, recordings),
    )
    if ramp:
        rate = rate or RAMP_START_FRAMES * tape.frame_ticks / len(tape.nodes)
    elif sites is None and rate is None:
        sites = DEFAULT_SITES
    # Refuse what cannot be run before anything is started.
    plan(tape, sites, rate, seconds)
    with MqttConnection(MqttBroker.from_url(mqtt)) as connection:
        require_connected(connection)

    with ExitStack() as stack:
        with reached_by_user():
            jobs = [] if deployed else stack.enter_context(own_jobs(bundle, mqtt, kafka))
            prefix = "load-" if deployed else ""
            rig = Rig(
                tape, mqtt=mqtt, kafka=kafka, jobs=jobs, connections=connections, prefix=prefix
            )
        stack.enter_context(closing(rig)).settle(DEPLOYED_WITHIN_S if deployed else START_WITHIN_S)
        if ramp and rate:
            stages = run_ramp(rig, sites, rate, seconds, thresholds, watch)
        else:
            stages = [rig.run(rig.schedule(sites, rate, seconds), thresholds, watch=watch)]

    load = Load(bundle.pipeline.name, simulated, ramp, stages, [])
    load.failures.extend(load.stage.failures)
    if wrong := sum(it.wrong for it in stages if it is not load.stage):
        load.failures.append(f"{wrong:,} predictions were wrong at other rates")
    if min_rate and load.stage.held and load.stage.rate < min_rate:
        load.failures.append(f"the rate held, {load.stage.rate:,.0f}, is under {min_rate:,.0f}")
    return load


def _seconds(option: str, duration: str) -> float:
    try:
        if seconds := parse_duration(duration) / 1e9:
            return seconds
    except UserError as error:
        raise UserError(f"{option}: {error}") from error
    raise UserError(f'{option}: expected more than nothing, got "{duration}".')
