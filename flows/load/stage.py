"""What one stretch of load at one rate showed."""

from dataclasses import dataclass, field
from typing import NamedTuple

SLACK_S = 1.0
"""By default, a rate is held while p99 latency is within this of `max_delay`."""


@dataclass(frozen=True, slots=True)
class Thresholds:
    """What a stage must keep to. No wrong prediction is ever allowed."""

    max_p99_s: float | None = None
    """By default, `slack_s` more than the time for which a device may hold a reading."""
    max_lost: int = 0
    max_duplicated: int | None = None
    """Delivery is at least once, so by default any number may be."""
    slack_s: float = SLACK_S


class Sample(NamedTuple):
    """About a second of a stage. Rates are predictions a second."""

    at_s: float
    rate: float
    sent_rate: float
    received_rate: float
    p50_s: float | None
    p99_s: float | None
    waiting: int
    """Sent, and not yet predicted."""
    wrong: int


@dataclass(frozen=True)
class Stage:
    """Counts are of predictions, and bytes are totals."""

    sites: int
    speed: float
    connections: int
    seconds: float
    rate: float
    """What was asked for."""
    predictions_per_second: float
    """What came, up to when the last of it did."""
    predictions: int
    unsent: int
    lost: int | None
    """None if the stage was ended early, because too many were late for it to be held."""
    late: int
    duplicated: int
    wrong: int
    provisional: int
    """Answers that lacked or assumed a device, and that a complete one is to revise."""
    latency_s: dict[str, float | None]
    added_latency_s: dict[str, float | None]
    max_p99_s: float
    frames: int
    frames_resent: int
    sent: int
    body_bytes: int
    payload_bytes: int
    wire_bytes: int
    """An estimate, for a connection to each node."""
    generator_lag_s: float
    checker_lag_s: float
    cores: dict[str, float]
    """The CPU that each process used, `load` being the generator and checker."""
    peak_bytes: dict[str, float]
    set_aside: dict[str, int]
    failures: list[str] = field(default_factory=list)
    limited_by: str | None = None
    """Either "generator" or "checker", if the test itself did not keep up."""
    samples: list[Sample] = field(default_factory=list)

    @property
    def held(self) -> bool:
        return not self.failures


def failures_of(stage: Stage, thresholds: Thresholds) -> list[str]:
    """Say which thresholds a stage broke."""
    failures = []
    p99_s, bound = stage.latency_s["p99"] or 0, f"{stage.max_p99_s:.3g} s"
    if stage.lost is None:
        failures.append(f"over 1% of predictions took more than {bound}")
    else:
        if stage.unsent:
            failures.append(f"{stage.unsent:,} predictions' frames were never sent")
        if stage.lost > thresholds.max_lost:
            failures.append(f"{stage.lost:,} predictions were lost")
        if stage.late > stage.predictions / 100:
            failures.append(f"p99 latency was {p99_s:.3g} s, over {bound}")
    if stage.wrong:
        failures.append(f"{stage.wrong:,} predictions were wrong")
    if thresholds.max_duplicated is not None and stage.duplicated > thresholds.max_duplicated:
        failures.append(f"{stage.duplicated:,} predictions were duplicated")
    return failures


def limit_of(stage: Stage, slack_s: float) -> str | None:
    """Name the part of the test that made up much of the latency, and of the `slack_s` allowed."""
    much_s = max(slack_s, stage.added_latency_s["p99"] or 0) / 3
    if stage.generator_lag_s > much_s:
        return "generator"
    if stage.checker_lag_s > much_s:
        return "checker"
    # Python runs one thread at a time, so frames then queue up unseen behind the uplinks.
    return "generator" if stage.cores["load"] > 0.9 and stage.failures else None
