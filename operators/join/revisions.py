"""What a prediction says of its evidence: its rank, and the devices that it lacked."""

from functools import lru_cache

from thinwire.operators.blocks import Evidence
from thinwire.operators.frames.header import MAX_GENERATION

_MOST_SHORTFALL = 100_000
_LACKED = (Evidence.SILENT, Evidence.ABSENT)


@lru_cache(maxsize=4096)
def revision(generation: int, evidence: bytes, earlier_shortfall: int = 0) -> int:
    """Rank an answer by how little evidence it lacks, and then by its rollout generation.

    Nothing is counted, so a better answer outranks a worse one whichever process emits it, in
    whatever order and however often.
    """
    shortfall = Evidence.PRESENT * len(evidence) - sum(evidence) + earlier_shortfall
    return max(_MOST_SHORTFALL - shortfall, 0) * (MAX_GENERATION + 1) + generation


@lru_cache(maxsize=4096)
def account(devices: tuple[str, ...], evidence: bytes) -> tuple[list[str], list[str]]:
    """Return the devices that were missing, and those that were assumed."""
    known = list(zip(devices, evidence, strict=True))
    missing = [device for device, it in known if it in _LACKED]
    return missing, [device for device, it in known if it == Evidence.ASSUMED]
