"""How long a device waits for readings, and how far their stamps may stray."""

from dataclasses import dataclass

MIN_TOLERANCE_NS = 10 * 10**9
MAX_WAITING_ROWS = 200_000
MAX_GAP_TICKS = 100_000
"""A longer gap is taken for a step of the clock, so that no hold runs through it."""
MAX_VOUCHED_NS = 600 * 10**9
"""A device that was off for longer does not say that its sensors stayed as they were."""


@dataclass(frozen=True, slots=True)
class Patience:
    """What the pipeline and a device's channels ask of its judgement of time."""

    step_ns: int
    lateness_ns: int
    frame_steps: int = 1
    held: frozenset[int] = frozenset()
    """The channels that keep their values."""
    look_ahead_ticks: int = 1
    """How many later ticks a tick's value can depend on."""
    holds_for_ever: bool = False

    @property
    def tolerance_ns(self) -> int:
        """Clocks that differ by no more than this agree."""
        return max(MIN_TOLERANCE_NS, 3 * self.step_ns, 2 * self.lateness_ns)

    @property
    def longest_off_ns(self) -> int:
        """The longest restart that held values run through."""
        if self.holds_for_ever:
            return max(MAX_VOUCHED_NS, self.tolerance_ns)
        return MAX_GAP_TICKS * self.step_ns
