"""Which of two runs or answers for a tick is the better, and what an answer lacked.

A run's `era` is 0 in the ordinary case. It is `IN_DOUBT` if its device's stamps were ahead of
time, so that it may yet be withdrawn. Each era above that counts one correction.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from thinwire.operators.blocks import IN_DOUBT, Evidence, Run
from thinwire.operators.frames.header import MAX_GENERATION

_MOST_SHORTFALL = 100_000
_A_CORRECTION = 10**10
_LACKED = (Evidence.SILENT, Evidence.ABSENT)


def corrections(era: int) -> int:
    """Return how many times ticks of this era have been sent anew."""
    return era and era - IN_DOUBT


def joint_era(eras: Iterable[int]) -> int:
    """Return the era of something made of runs. It rises whenever one of them is corrected."""
    raised = [era for era in eras if era]
    return IN_DOUBT + sum(map(corrections, raised)) if raised else 0


def rank(run: Run) -> tuple[int, int, bytes]:
    """Of one input's runs for a tick, the highest in rank counts."""
    return corrections(run.era), sum(run.evidence), run.evidence


def conflict(one: Run, other: Run, start: int, stop: int) -> bool:
    """Whether two runs for the same ticks cannot both have come from one node."""
    if corrections(one.era) != corrections(other.era):
        return False
    if one.evidence != other.evidence:
        pairs = zip(one.evidence, other.evidence, strict=True)
        return any(a != b and min(a, b) >= Evidence.ABSENT for a, b in pairs)
    if Evidence.PRESENT not in one.evidence or Evidence.ASSUMED in one.evidence:
        return False
    mine, theirs = one.between(start, stop).partials, other.between(start, stop).partials
    if mine.dtype.kind != "f":
        return bool((mine != theirs).any())
    # The rounding of a sum may depend on how many ticks were computed together.
    return not np.allclose(mine, theirs, rtol=1e-5, atol=1e-6, equal_nan=True)


@lru_cache(maxsize=4096)
def revision(generation: int, evidence: bytes, earlier_shortfall: int = 0, era: int = 0) -> int:
    """Rank an answer by its corrections, then by the evidence it lacks, then by its generation.

    Nothing is counted, so a better answer outranks a worse one whichever process emits it, in
    whatever order and however often.
    """
    shortfall = Evidence.PRESENT * len(evidence) - sum(evidence) + earlier_shortfall
    ordinary = max(_MOST_SHORTFALL - shortfall, 0) * (MAX_GENERATION + 1) + generation
    return corrections(era) * _A_CORRECTION + ordinary


@lru_cache(maxsize=4096)
def account(devices: tuple[str, ...], evidence: bytes) -> tuple[list[str], list[str]]:
    """Return the devices that were missing, and those that were assumed."""
    known = list(zip(devices, evidence, strict=True))
    missing = [device for device, it in known if it in _LACKED]
    return missing, [device for device, it in known if it == Evidence.ASSUMED]
