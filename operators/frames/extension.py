"""The optional end of a frame's header: its era, its skipped ticks and its lacking channels.

A set of ticks is a Python integer here, with the frame's first tick in the lowest bit.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thinwire.operators.blocks import Bools
from thinwire.operators.errors import BadData
from thinwire.operators.frames.varints import read_varint, varints

LACKING, TIMING = 0x10, 0x20
"""The flags of the two fields."""
ERA_LIMIT = 1 << 26

_EVERY, _AS_BEFORE, _LENGTHS, _BITMAP = range(4)
"""The forms of a set of ticks. For skipped ticks the first means none, and the next is reserved."""


class Extension(NamedTuple):
    """What the two fields say."""

    era: int
    skipped: int
    lacking: list[tuple[int, int]]
    """Rising channels, each with the ticks that lacked it, counting only those that are carried."""
    end: int
    """Where the body begins."""


def pack_extension(era: int, skipped: Bools | None, lacking: Bools | None) -> tuple[int, bytes]:
    """Return the flags and the fields of one frame. `lacking` has only its carried ticks."""
    flags, fields = 0, b""
    form, ticks = _EVERY, b""
    if skipped is not None and 1 in (marks := skipped.tobytes()):
        form, ticks = _pack_ticks(marks)
    if era or form:
        flags, fields = TIMING, varints([era << 2 | form]) + ticks
    if lacking is not None and 1 in (marks := lacking.tobytes()):
        flags, fields = flags | LACKING, fields + _pack_lacking(marks, lacking.shape[1])
    return flags, fields


def read_extension(payload: bytes, at: int, flags: int, ticks: int) -> Extension:
    """Read the fields that begin at `at`, in a frame that spans `ticks`, or raise `BadData`."""
    era = skipped = 0
    if flags & TIMING:
        number, at = read_varint(payload, at, 4)
        era, form = number >> 2, number & 3
        if form == _AS_BEFORE:
            raise BadData("version", "the frame has a field that only a later version can read")
        if form:
            skipped, at = _read_ticks(payload, at, form, ticks)
            if skipped & (1 | 1 << ticks - 1):
                raise BadData("malformed", "a frame's first and last ticks cannot be skipped")
            ticks -= skipped.bit_count()
    lacking = []
    channel, marked, more = -1, 0, flags & LACKING
    while more:
        number, at = read_varint(payload, at, 4)
        channel, form, more = channel + 1 + (number >> 3), number >> 1 & 3, number & 1
        if form == _EVERY:
            marked = (1 << ticks) - 1
        elif form != _AS_BEFORE:
            marked, at = _read_ticks(payload, at, form, ticks)
        if not marked:
            raise BadData("malformed", "the header names a channel that no tick lacked")
        lacking.append((channel, marked))
    return Extension(era, skipped, lacking, at)


@lru_cache(maxsize=1024)
def as_bools(marked: int, ticks: int) -> Bools:
    """Return a set of ticks as an array, which is shared and so cannot be written."""
    packed = np.frombuffer(marked.to_bytes((ticks + 7) // 8, "little"), np.uint8)
    marks = np.unpackbits(packed, count=ticks, bitorder="little").view(bool)
    marks.flags.writeable = False
    return marks


def _pack_lacking(marks: bytes, ticks: int) -> bytes:
    entries, channel, before = [], -1, b""
    while (at := marks.find(1, (channel + 1) * ticks)) >= 0:
        passed, channel = at // ticks - channel - 1, at // ticks
        own = marks[channel * ticks : (channel + 1) * ticks]
        if 0 not in own:
            form, content = _EVERY, b""
        else:
            form, content = (_AS_BEFORE, b"") if own == before else _pack_ticks(own)
        more = marks.find(1, (channel + 1) * ticks) >= 0
        entries += [varints([passed << 3 | form << 1 | more]), content]
        before = own
    return b"".join(entries)


@lru_cache(maxsize=1024)
def _pack_ticks(marks: bytes) -> tuple[int, bytes]:
    """Return the shorter form of a set of ticks that is given as a byte for each."""
    marked = np.frombuffer(marks, bool)
    turns = np.flatnonzero(np.diff(marked, prepend=False)).tolist()
    lengths = varints(end - at << 1 | (end < turns[-1]) for at, end in pairwise([0, *turns]))
    bitmap = np.packbits(marked, bitorder="little").tobytes()
    return (_LENGTHS, lengths) if len(lengths) < len(bitmap) else (_BITMAP, bitmap)


def _read_ticks(payload: bytes, at: int, form: int, ticks: int) -> tuple[int, int]:
    every = (1 << ticks) - 1
    if form == _BITMAP:
        end = at + (ticks + 7) // 8
        if (marked := int.from_bytes(payload[at:end], "little")) <= every:
            return marked, end
    else:
        marked = turn = 0
        for _ in range(ticks):
            number, at = read_varint(payload, at, 2)
            turn += number >> 1
            if turn >= ticks:
                break
            marked ^= every >> turn << turn
            if not number & 1:
                return marked, at
    raise BadData("malformed", "the header marks ticks past the frame's end")
