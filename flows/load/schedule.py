"""When each simulated site's readings and frames are due. Nothing that happens changes it."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire.flows.load.tape import Tape
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.errors import UserError

MAX_LINKS = 1_000_000
MAX_PREDICTIONS = 500_000_000
MAX_SECONDS = 86_400


@dataclass(frozen=True)
class Schedule:
    """Sites take turns, evenly spread over the period, to send the frames that have filled.

    Times are in seconds from the first turn. A frame is due with its last reading.
    """

    tape: Tape
    sites: int
    speed: float
    """How fast the sites' clocks run, as a multiple of real time."""
    seconds: float
    prefix: str
    """Starts each site's name, so that no other run's predictions are taken for these."""

    def __post_init__(self) -> None:
        if self.sites * len(self.tape.nodes) > MAX_LINKS:
            raise UserError(
                f"expected at most {MAX_LINKS:,} sending nodes, got {self.sites:,} sites of "
                f"{len(self.tape.nodes)}. Give fewer --sites; a --rate then speeds them up."
            )
        if not self.periods:
            raise UserError(
                f"--duration: a frame takes {self.period_s:,.6g} s to fill, which is longer than "
                f"{self.seconds:,.6g} s. Run for longer, or give both --sites and a higher --rate "
                "to speed up the sites' clocks."
            )
        if self.predictions > MAX_PREDICTIONS or self.seconds > MAX_SECONDS:
            raise UserError(
                f"expected at most {MAX_PREDICTIONS:,} predictions and one day, got "
                f"{self.predictions:,} in {self.seconds:,.0f} s. Lower --rate or --duration."
            )

    @cached_property
    def tick_s(self) -> float:
        return self.tape.bundle.pipeline.hop_ns / 1e9 / self.speed

    @cached_property
    def period_s(self) -> float:
        return self.tick_s * self.tape.frame_ticks

    @cached_property
    def periods(self) -> int:
        return math.floor(self.seconds / self.period_s + 1e-6)

    @property
    def turns(self) -> int:
        return self.sites * self.periods

    @property
    def ticks(self) -> int:
        """How many each site plays."""
        return self.periods * self.tape.frame_ticks

    @property
    def predictions(self) -> int:
        return self.sites * self.ticks

    @property
    def rate(self) -> float:
        """Predictions a second."""
        return self.sites / self.tick_s

    @property
    def hold_s(self) -> float:
        """How long a device may keep a reading: `max_delay` or, on change, `heartbeat`."""
        pipeline = self.tape.bundle.pipeline
        hold_ns = max(pipeline.max_delay_ns, self.tape.heartbeat_ticks * pipeline.hop_ns)
        return hold_ns / 1e9 / self.speed

    @cached_property
    def first_tick(self) -> int:
        """Fast clocks start in the past, since the cloud sets aside ticks from the future."""
        pipeline, size = self.tape.bundle.pipeline, self.tape.frame_ticks
        gained = math.ceil(self.ticks * max(1 - 1 / self.speed, 0))
        first = ((pipeline.tick_at(time.time_ns()) - gained) // size - 1) * size
        if first < 0:
            raise UserError("the sites would play more than the time since 1970. Add --sites.")
        return first

    @cached_property
    def names(self) -> list[str]:
        return [f"{self.prefix}{site}" for site in range(self.sites)]

    @cached_property
    def origins(self) -> Ints:
        """The period of the tape at which each site begins, spread evenly and out of order."""
        spread = np.arange(self.sites) * self.tape.periods // self.sites
        return np.random.default_rng(0).permutation(spread)

    def frames(self, turn: int) -> list[tuple[int, int, bytes]]:
        """Return the node, the length of the body and the payload of each frame of a turn."""
        tape, (period, site) = self.tape, divmod(turn, self.sites)
        place = (int(self.origins[site]) + period) % tape.periods
        played, last = (period + 1) * tape.frame_ticks, period + 1 == self.periods
        return [
            (slot, len(body.content), tape.wrap(slot, self.first_tick + played, body))
            for slot in range(len(tape.nodes))
            if (body := tape.body(slot, place, played, last))
        ]

    def turns_due(self, now_s: float) -> int:
        return min(max(math.floor(now_s / self.period_s * self.sites) + 1, 0), self.turns)

    def turn_due_s(self, turn: int) -> float:
        return turn * self.period_s / self.sites

    def places(self, sites: Ints, played: Ints) -> Ints:
        """Where on the tape some ticks are."""
        return (self.origins[sites] * self.tape.frame_ticks + played) % self.tape.ticks

    def due_s(self, sites: Ints, played: Ints) -> tuple[Floats, Floats]:
        """When some ticks' readings were due, and when the last frame that they need was."""
        size, phase_s = self.tape.frame_ticks, sites * (self.period_s / self.sites)
        waits = self.tape.waits[self.places(sites, played) // size]
        period = np.minimum(played // size + waits, self.periods - 1)
        return phase_s + (played + 1 - size) * self.tick_s, phase_s + period * self.period_s
