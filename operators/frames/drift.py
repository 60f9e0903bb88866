"""Drift, seen without raw data: frames that outgrow what their coding tables expect.

Tables make the codes that were common in training short, so data unlike the training data costs
more. So does a vigorous activity, and only time tells the two apart. Each node of each site
therefore runs up a debt while its frames are too large, and pays it off while they are not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thinwire.operators.frames.header import Header

TOLERATED = 1.25
"""Frames up to this many times their expected size are no sign of drift."""
PATIENCE_S = 3600
PATIENCE_FRAMES = 1800
"""Slow sensors follow the day, so they get this many frames if that is longer."""
LEAST_REPLAY_SHARE = 0.5
"""A recording is judged if, over all its sites, it lasts this share of the patience."""


@dataclass(frozen=True, slots=True)
class Expected:
    """One node's frames, as they were on the training rows."""

    frame_ticks: int
    body_bytes: float
    """Of a full frame."""
    patience_frames: float

    @classmethod
    def of(cls, report: Mapping[str, Any], node: str, hop_ns: int) -> "Expected | None":
        """Read a bundle's report. None means that the node's frames have no room to grow."""
        if (link := report.get("nodes", {}).get(node)) is None:
            return None
        body, ceiling = link.get("steady_body", link["bytes"]["body"]), link["bytes"]["mixed_radix"]
        if ceiling is None or not 0 < TOLERATED * body < ceiling:
            return None
        ticks = report["frame_ticks"]
        return cls(ticks, body * ticks, max(PATIENCE_S * 1e9 / (ticks * hop_ns), PATIENCE_FRAMES))

    def judge(self, frames: int, ticks: int, body_bytes: int) -> tuple[float, bool | None]:
        """Return a whole recording's size against the expected, and whether a refresh is due.

        A short frame is allowed as much as a full one, since a frame's first tick costs most.
        None means that the recording is too short to tell.
        """
        full = max(frames, ticks / self.frame_ticks)
        ratio = body_bytes / (full * self.body_bytes)
        if ratio > TOLERATED and full < LEAST_REPLAY_SHARE * self.patience_frames:
            return ratio, None
        return ratio, ratio > TOLERATED


class Growth:
    """Follows the frames of one node at one site, made with one bundle."""

    __slots__ = ("_debt", "_expected", "_frames", "_size", "is_due")

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._frames = self._size = self._debt = 0.0
        self.is_due = False

    @property
    def ratio(self) -> float | None:
        """The size of recent frames against the expected."""
        return self._size / self._frames if self._frames else None

    @property
    def is_suspect(self) -> bool:
        """Whether frames have been too large for long enough to be worth a longer look."""
        return self._debt > self._expected.patience_frames / 12

    def add(self, header: Header, frame_bytes: int, stands_for: int = 1) -> None:
        """Count a frame. One that is sent on change counts as all the frames that it spans."""
        expected = self._expected
        frames = (header.stop - header.start) / expected.frame_ticks
        if frames < 1:
            return
        size = (frame_bytes - header.header_bytes) / expected.body_bytes
        patience = expected.patience_frames
        kept = max(1 - stands_for * frames / patience, 0)
        self._frames = kept * self._frames + stands_for * frames
        self._size = kept * self._size + stands_for * size
        # No frame adds more than its own length, so no burst can use up the patience.
        owed = stands_for * min(size - TOLERATED * frames, frames)
        self._debt = min(max(self._debt + owed, 0), patience)
        self.is_due = self._debt >= (patience / 2 if self.is_due else patience)
