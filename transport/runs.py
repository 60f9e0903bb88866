"""Runs: a link's frames, numbered, so that they need less header and one receipt does for all.

Outboxes and Kafka hold whole frames. A run exists only on a link, and the far end undoes it. Its
first frame goes whole, and each later one leaves out what follows from the one before: the mark
of its generation, its first tick and its length in ticks. The checksum always travels, and
receipts name restored frames, so a frame that was restored wrongly is neither used nor confirmed.
docs/formats/links.md specifies the messages.
"""

from typing import NamedTuple

from thinwire.operators.errors import BadData
from thinwire.operators.frames.varints import read_varint, varints
from thinwire.operators.frames.wire_estimate import RUN_FRAMES

_FRAME, _MARK, _SHORT, _WHOLE, _ASK = 0x40, 0x80, 0xB0, 0xF0, 0xF1
"""First bytes. Those of short frames are a frame's own, moved from `_FRAME` up to `_SHORT`."""
_PROMPT, _CHANGED, _PLACE = 0x80, 0x40, RUN_FRAMES - 1
"""The parts of the second byte."""
MOST_ADDED_BYTES = 2


class _Head(NamedTuple):
    mark: bytes
    zigzag: int
    """The first tick, as a header writes it."""
    ticks: int


def is_numbered(message: bytes) -> bool:
    """Whether a message belongs to a run."""
    return len(message) > 1 and _SHORT <= message[0] <= _ASK


def is_ask(message: bytes) -> bool:
    """Whether a message of a run carries no frame, and asks for a receipt at once."""
    return message[0] == _ASK


def is_prompt(message: bytes) -> bool:
    """Whether a frame of a run wants its receipt as soon as a plain frame would have it."""
    return message[1] >= _PROMPT


class Run:
    """Where a link's run stands. Both ends keep one, and they move in step."""

    __slots__ = ("_head", "place")

    def __init__(self) -> None:
        self.place = 0
        """The number of the next frame. At 0, a new run begins."""
        self._head: _Head | None = None

    def ask(self) -> bytes:
        return bytes([_ASK, self.place])

    def shorten(self, frame: bytes, prompt: bool) -> bytes:
        """Return the message that carries the next frame."""
        second, before = self.place | (_PROMPT if prompt else 0), self._head
        head, rest_at = _read_head(frame)
        self._advance(head)
        if head and before and head.mark == before.mark:
            first = frame[len(head.mark)] - _FRAME + _SHORT
            gap = head.zigzag - before.zigzag - 2 * before.ticks
            if not gap and head.ticks == before.ticks:
                return b"%c%c%b" % (first, second, frame[rest_at:])
            if gap >= 0:
                numbers = varints([2 * head.ticks + 1, gap] if gap else [2 * head.ticks])
                return b"%c%c%b%b" % (first, second | _CHANGED, numbers, frame[rest_at:])
        return b"%c%c%b" % (_WHOLE, second, frame)

    def restore(self, message: bytes) -> bytes:
        """Return the frame in a message, or nothing for an ask. After a loss, raise `BadData`."""
        place, before = message[1] & _PLACE, self._head
        if not place:
            self.place, self._head, before = 0, None, None
        if place != self.place or (message[0] < _WHOLE and before is None):
            raise BadData("out of step", f"expected frame {self.place} of a run, got {place}")
        if message[0] == _ASK:
            return b""
        if message[0] == _WHOLE or before is None:
            self._advance(_read_head(frame := message[2:])[0])
            return frame
        ticks, gap, at = before.ticks, 0, 2
        if message[1] & _CHANGED:
            doubled, at = read_varint(message, at, 3)
            ticks = doubled >> 1
            if doubled & 1:
                gap, at = read_varint(message, at, 7)
        head = _Head(before.mark, before.zigzag + 2 * before.ticks + gap, ticks)
        self._advance(head)
        first = message[0] - _SHORT + _FRAME
        return b"%b%c%b%b" % (head.mark, first, varints(head[1:]), message[at:])

    def _advance(self, head: _Head | None) -> None:
        self.place = (self.place + 1) % RUN_FRAMES
        self._head = head if self.place else None


def _read_head(frame: bytes) -> tuple[_Head | None, int]:
    """Return what a short header may leave out, if this is a frame, and where the rest begins."""
    at = 2 if frame and _MARK <= frame[0] < _SHORT else 0
    if len(frame) <= at or not _FRAME <= frame[at] < _MARK:
        return None, 0
    try:
        zigzag, end = read_varint(frame, at + 1, 7)
        ticks, end = read_varint(frame, end, 2)
    except BadData:
        return None, 0
    return _Head(frame[:at], zigzag, ticks), end
