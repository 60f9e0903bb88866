"""Finding the highest rate that is held."""

import math
from collections.abc import Sequence

from thinwire.flows.load.stage import Stage

CLOSE_ENOUGH = 1.07


def highest_held(stages: Sequence[Stage]) -> Stage | None:
    return max((it for it in stages if it.held), key=lambda it: it.rate, default=None)


def next_rate(stages: Sequence[Stage], growth: float | None = None) -> float | None:
    """Raise the rate until it fails, then halve the gap. None means that the limit is found."""
    best = highest_held(stages)
    failed = [it.rate for it in stages if not it.held and (not best or it.rate > best.rate)]
    if best is None:
        return min(failed) / (growth or 2)
    if not failed:
        # Far from any limit, small steps would only use up the time.
        return best.rate * (growth or (4 if max(best.cores.values()) < 0.15 else 2))
    return None if min(failed) / best.rate < CLOSE_ENOUGH else math.sqrt(min(failed) * best.rate)
