"""How much a node keeps while it is cut off, and so for how long others wait for it."""

from thinwire.bundle.pipeline import Pipeline

DEFAULT_OUTBOX_BYTES = 256 * 10**6
_SMALLEST_FRAME_BYTES = 48


def revising_s(pipeline: Pipeline) -> float:
    """For how long open ticks are kept: the longest that a default outbox can take to fill."""
    frame_s = pipeline.frame_ticks * pipeline.hop_ns / 1e9
    return max(DEFAULT_OUTBOX_BYTES / _SMALLEST_FRAME_BYTES * frame_s, 30 * 86_400)
