"""Finding the highest rate that is held."""

import math
import time
from collections.abc import Sequence

from thinwire.flows.load.rig import Rig, Watcher, plan
from thinwire.flows.load.stage import Stage, Thresholds
from thinwire.operators.errors import UserError

CLOSE_ENOUGH = 1.07
STAGES = 10
"""A stage gets one of so many shares of the time."""


def run_ramp(
    rig: Rig,
    sites: int | None,
    start: float,
    seconds: float,
    thresholds: Thresholds,
    watch: Watcher | None,
) -> list[Stage]:
    """Run stages until the limit is found or the time is up, each once the last has cleared."""
    stages: list[Stage] = []
    deadline_s = time.monotonic() + seconds
    rate: float | None = start
    while rate:
        try:
            period_s = plan(rig.tape, sites, rate, seconds).period_s
        except UserError:
            # The ramp has gone past what one test may ask for.
            break
        schedule = rig.schedule(sites, rate, math.ceil(seconds / STAGES / period_s) * period_s)
        if stages:
            spare_s = deadline_s - time.monotonic() - schedule.seconds
            # Whole sites in real time cannot make every rate.
            if spare_s < 0 or schedule.rate in [it.rate for it in stages]:
                break
            if not stages[-1].held and not rig.settles(spare_s):
                break
        stages.append(rig.run(schedule, thresholds, watch=watch, give_up=True))
        rate = None if stages[-1].wrong else next_rate(stages)
    return stages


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
