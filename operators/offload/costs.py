"""A model of what an answer costs in time and power, and a simulated link and battery.

Every figure from here is an estimate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.offload.policy import Signals


class Spent(NamedTuple):
    """For each tick."""

    latency_s: Floats
    """From the last reading to the answer on the node."""
    watts: Floats
    answered: Bools
    """The cloud's answer came in time."""


@dataclass(frozen=True, slots=True)
class Costs:
    """The pipeline's `[reward]` and `[power]`, which docs/models/offloading.md explains."""

    alpha: float = 1.0
    beta: float = 0.1
    gamma: float = 0.02
    timeout_s: float = 1.0
    cpu_watts: float = 2.0
    radio_watts: float = 0.8
    joules_per_kb: float = 0.002
    shallow_s: float = 0.001
    deep_s: float = 0.002
    encode_s: float = 0.002

    def spend(
        self, deeper: Bools, offloaded: Bools, world: Signals, size_bytes: float, hop_s: float
    ) -> Spent:
        """Return what it costs to run the deep exit for some ticks, and to offload some."""
        compute_s = self.shallow_s + deeper * self.deep_s + offloaded * self.encode_s
        answer_s = world.answer_s(size_bytes)
        wait_s = offloaded * np.minimum(answer_s, self.timeout_s)
        joules = self.cpu_watts * compute_s + self.radio_watts * wait_s
        joules += offloaded * self.joules_per_kb * size_bytes / 1000
        latency_s = compute_s * (1 + world.load) + wait_s
        return Spent(latency_s, joules / hop_s, offloaded & (answer_s <= self.timeout_s))

    def penalty(self, spent: Spent, world: Signals) -> Floats:
        """Return what the reward loses to latency and power."""
        return np.asarray(self.beta * spent.latency_s + self.gamma * spent.watts * world.scarcity)


@dataclass(frozen=True, slots=True)
class Trace:
    """A link and a node over time. Each row holds from its time until the next, or for good."""

    seconds: Floats
    rows: Signals

    def row_at(self, seconds: Floats) -> Ints:
        return np.maximum(self.seconds.searchsorted(seconds, "right") - 1, 0)

    def at(self, seconds: Floats) -> Signals:
        """Return how things are."""
        rows = self.row_at(seconds)
        return Signals(*(np.broadcast_to(it, self.seconds.shape)[rows] for it in self.rows))

    def sensed(self, seconds: Floats, receipts_s: float, timeout_s: float) -> Signals:
        """Return what a node knows: the link as of its last receipt, or that this is overdue."""
        due_s = seconds // receipts_s * receipts_s
        awaited = ~self.at(due_s).up & (seconds - due_s < timeout_s)
        now, then = self.at(seconds), self.at(due_s - awaited * receipts_s)
        return then._replace(load=now.load, battery=now.battery)


STEADY = Trace(np.zeros(1), Signals())


def simulated_trace(seconds: float, random: np.random.Generator) -> Trace:
    """Return spells of about a minute, from far worse than mobile links to far better.

    One in twelve is an outage. The battery empties about every hour, and is then replaced.
    """
    count = int(seconds / 30) + 2
    starts = np.append(0, random.exponential(60, count - 1).cumsum())

    def between(low: float, high: float) -> Floats:
        return np.exp(random.uniform(np.log(low), np.log(high), count))

    rows = Signals(
        up=random.random(count) > 1 / 12,
        kbit_s=between(50, 20_000),
        round_trip_s=between(0.005, 0.6),
        load=random.exponential(0.5, count),
        battery=1 - starts / 3600 % 1,
    )
    return Trace(starts, rows)
