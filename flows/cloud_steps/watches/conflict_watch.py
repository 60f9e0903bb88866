"""Finds frames that contradict an earlier one, for a reader of Kafka that has no join."""

from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked, ModelVersion
from thinwire.operators.blocks import Run
from thinwire.operators.join.lately_closed import LatelyClosed
from thinwire.operators.join.revisions import conflict

_REMEMBERED_BYTES = 64 * 10**6
_FRAME_BYTES = 200


class ConflictWatch:
    """Only frames that overlap others, and differ from them, are decoded."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._frames: LatelyClosed[bytes] = LatelyClosed(_REMEMBERED_BYTES)
        self._stops: dict[tuple[str, ModelVersion, int], int] = {}

    def conflicts(self, frame: Checked) -> bool:
        """Take a frame, and return whether it contradicts one that came lately."""
        site, version, slot, payload, (start, stop, *_), _ = frame
        link, reached = f"{site}/{version}/{slot}", self._stops.get(frame[:3], start)
        self._stops[frame[:3]] = max(reached, stop)
        overlapping = self._frames.overlapping(link, start, stop) if start < reached else []
        earlier = [content for _, _, content in overlapping]
        if payload in earlier:
            return False
        self._frames.add(link, start, stop, payload, len(payload) + _FRAME_BYTES)
        if not earlier:
            return False
        frames = self._catalogue.bundle(version[1]).inputs[slot].frames
        new, *others = (
            run.pieces() if isinstance(run, Run) else []
            for run in frames.unpack([payload, *earlier])
        )
        return any(
            conflict(one, other, first, end)
            for one in new
            for pieces in others
            for other in pieces
            if (first := max(one.start, other.start)) < (end := min(one.stop, other.stop))
        )
