"""Early exits, and the policy that chooses between them and the cloud.

A tick goes through up to two decisions: after the shallow exit, whether to run the deep one, and
after that, whether to offload. Each goes on if the reward that it expects to gain is above zero.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.models.interfaces import Outcome, Place
from thinwire.operators.models.networks import Graph, Singles
from thinwire.operators.models.output import Output

Level: TypeAlias = Any
"""One number, or one for each tick."""

LEAST_BATTERY = 0.1
_DOUBT_KNOTS = np.array([0, 0.15, 0.35])
"""Slight doubt is seldom put right by going on, so the gain may bend at these."""


class Signals(NamedTuple):
    """What a node knows of its link and of itself. The defaults stand until it has measured."""

    up: Level = True
    kbit_s: Level = 1000.0
    round_trip_s: Level = 0.06
    """From sending a small frame to having the cloud's answer."""
    backlog_bytes: Level = 0.0
    load: Level = 0.0
    """Other work for each core: 1 halves the node's speed."""
    battery: Level = 1.0
    """The share that is left. Mains power is 1."""

    def answer_s(self, size_bytes: float) -> Level:
        """How long an offloaded tick takes to be answered. It is infinite with the link down."""
        sending_s = (self.backlog_bytes + size_bytes) / (125 * np.maximum(self.kbit_s, 1e-9))
        return np.where(self.up, self.round_trip_s + sending_s, np.inf)

    @property
    def scarcity(self) -> Level:
        """How many times its usual weight power has, as the battery empties."""
        return 1 / np.maximum(self.battery, LEAST_BATTERY)


@dataclass(frozen=True)
class Policy:
    """Linear estimates of what going on gains, after the shallow exit and after the deep one."""

    weights: Floats
    """(2, terms), for the terms of `gains` and then those of `costs`."""
    offload_bytes: float
    """What an offloaded tick and its answer put on the link."""
    timeout_s: float

    def gains(self, confidence: Floats) -> Floats:
        """The terms that predict a better answer. None is left when there is no doubt."""
        return np.asarray(np.maximum(1 - confidence - _DOUBT_KNOTS[:, None], 0))

    def costs(self, confidence: Floats, signals: Signals) -> Floats:
        """The terms that predict latency and power."""
        spent = (np.ones_like(confidence), self._wait_s(signals), signals.load)
        terms = [*spent, *(term * signals.scarcity for term in spent)]
        return np.stack(np.broadcast_arrays(*terms))

    def goes_on(self, stage: int, confidence: Floats, signals: Signals) -> Bools:
        """Whether to go past the shallow exit, for stage 0, or past the deep one."""
        terms = np.concatenate([self.gains(confidence), self.costs(confidence, signals)])
        pays = (self.weights[stage, :, None] * terms).cumsum(axis=0)[-1] > 0
        return np.asarray(pays & (self._wait_s(signals) < self.timeout_s) if stage else pays)

    def _wait_s(self, signals: Signals) -> Level:
        return np.minimum(signals.answer_s(self.offload_bytes), self.timeout_s)


@dataclass(frozen=True)
class Exits:
    """A node's own two answers. Their scores are divided by `temperatures` to be calibrated."""

    shallow: Graph
    deep: Graph
    temperatures: tuple[float, float]
    output: Output
    policy: Policy

    def chances(self, stage: int, inputs: Singles) -> Floats:
        """Return the (classes, ticks) probabilities of the shallow exit, or of the deep one."""
        scores = (self.deep if stage else self.shallow).run(inputs).astype(np.float64)
        chances = self.output.outcome(scores / self.temperatures[stage]).probabilities
        return np.asarray(chances)

    def decide(self, inputs: Singles, signals: Signals) -> tuple[Outcome, Bools]:
        """Return the node's best answers, and the ticks to offload."""
        chances = self.chances(0, inputs)
        deeper = self.policy.goes_on(0, chances.max(axis=0), signals)
        offloaded = deeper
        if deeper.any():
            chances[:, deeper] = self.chances(1, inputs[..., deeper])
            offloaded = deeper & self.policy.goes_on(1, chances.max(axis=0), signals)
        places: Ints = np.where(deeper, Place.DEEP, Place.SHALLOW)
        return Outcome(chances.argmax(axis=0), chances, places), offloaded
