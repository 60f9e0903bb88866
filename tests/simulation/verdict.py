"""What docs/delivery.md promises of a run, checked against the source library's predictions."""

import math
from collections import defaultdict
from datetime import datetime

from tests.simulation.world import CHANNELS, FIRST_TICK, STEP_S, TICKS, WINDOW
from thinwire.operators.frames.header import generation_of, is_sealed


def broken_promises(world):
    """Yield a line for each tick whose final prediction is wrong, absent or hides a loss."""
    by_tick = defaultdict(list)
    for row in world.emitted:
        seconds = datetime.fromisoformat(row["time"]).timestamp()
        by_tick[round(seconds / STEP_S) - FIRST_TICK].append(row)
    spoilt = world.lost.keys() | world.misplaced
    for tick in range(WINDOW - 1, TICKS):
        best = max((row["revision"] for row in by_tick[tick]), default=None)
        finals = [row for row in by_tick[tick] if row["revision"] == best]
        in_window = spoilt & set(range(tick - WINDOW + 1, tick))
        if not finals and tick not in spoilt and not in_window:
            yield f"tick {tick} has no prediction"
        for row in finals:
            if tick in world.misplaced or (in_window and row["bundle"] in world.windowed):
                continue
            if fault := _fault(world, tick, row):
                yield f"tick {tick} {fault}: {row}"
    for letter in world.dead_letters:
        # A message of one run that comes late, into another, is restored as a frame of no bundle.
        seeds = (it.node(letter.node).frames.seed for it in world.bundles)
        if any(is_sealed(generation_of(letter.payload)[1], seed) for seed in seeds):
            yield f"a sound frame is a dead letter: {letter}"
    for job in (world.bridge, world.cloud):
        if job.counters.lost:
            yield f"the {job.name} says that it lost {dict(job.counters.lost)}"
    for edge in world.edges:
        if edge.counters.lost and not any(set(edge.nodes) <= it for it in world.lost.values()):
            yield f"{edge.name} says that it lost {dict(edge.counters.lost)}, and did not"
    if "conflict" in world.cloud.counters.by_cause() and not (spoilt or world.mixed):
        yield "the cloud saw a conflict where there was none"


def _fault(world, tick, row):
    lacking = {*row["missing"], *(it for it in CHANNELS if CHANNELS[it] in row["missing_channels"])}
    if row["assumed"]:
        return None if tick in world.lost or tick in world.mixed else "still assumes a device"
    if not lacking:
        exact = world.expected[row["bundle"]][tick]
        is_tree = row["bundle"] not in world.linear
        is_exact = math.isclose(row["prediction"], exact, rel_tol=1e-7 if is_tree else 1e-5)
        return None if is_exact else f"is complete, but should be {exact}"
    # A gateway may have sent its own readings before it lost them. Then others' cannot join them.
    if tick in world.mixed or len(lacking) <= len(world.lost.get(tick, ())):
        return None
    return "lacks what was never lost"
