"""Receipts: the word from the far end of a link that frames can no longer be lost.

A receipt names frames by their content, so it can never confirm others. Version 1 lists their
identities, and is all that release 0.1.0 reads or writes. Version 2 names whole ranges of a run.
docs/formats/links.md specifies both.
"""

import hashlib
import struct
from collections.abc import Iterable
from typing import NamedTuple

from thinwire.operators.errors import BadData

ID_BYTES = 6
RANGE_BYTES = 2 * ID_BYTES + 1
FULL = 64
"""This many plain frames are confirmed at once, so a backlog drains at the speed of the link."""

TAKES_RUNS, OUT_OF_STEP, CALL = 1, 2, 4
"""Flags: the far end can undo runs; it has missed part of one; it may have missed anything."""

_HEAD = struct.Struct("<BI")
_FLAGS_FOLLOW = b"\xff" * (ID_BYTES - 1)
"""Version 1 has no room for flags, so they pose as an identity, which no released device has."""
HEAD_BYTES = _HEAD.size + ID_BYTES
"""The most that a receipt has besides its frames."""


class Range(NamedTuple):
    """Frames that came one after another."""

    first: bytes
    """The identity of the first."""
    frames: int = 1
    digest: bytes = b""
    """Of all their identities, if there are several."""


class Receipt(NamedTuple):
    version: int
    unix_s: int
    """The far end's time, or 0 if it cannot vouch for its clock."""
    flags: int | None
    """None from release 0.1.0."""
    ranges: list[Range]


def range_of(ids: bytes) -> Range:
    """Name the frames whose identities are joined in `ids`."""
    if len(ids) == ID_BYTES:
        return Range(ids)
    return Range(ids[:ID_BYTES], len(ids) // ID_BYTES, hashlib.sha256(ids).digest()[:ID_BYTES])


def write_list(unix_s: float, flags: int, ids: Iterable[bytes] = ()) -> bytes:
    """Return a receipt of version 1."""
    return b"%b%b%b%c" % (_HEAD.pack(1, int(unix_s) % 2**32), b"".join(ids), _FLAGS_FOLLOW, flags)


def write_ranges(unix_s: float, flags: int, ranges: Iterable[Range]) -> bytes:
    """Return a receipt of version 2."""
    named = b"".join(b"%b%c%b" % it for it in ranges)
    return b"%b%c%b" % (_HEAD.pack(2, int(unix_s) % 2**32), flags, named)


def read_receipt(payload: bytes) -> Receipt:
    at, end = _HEAD.size, len(payload)
    version, unix_s = _HEAD.unpack_from(payload) if end >= at else (0, 0)
    if version == 1 and (end - at) % ID_BYTES == 0:
        ranges = [Range(payload[it : it + ID_BYTES]) for it in range(at, end, ID_BYTES)]
        has_flags = ranges and ranges[-1].first.startswith(_FLAGS_FOLLOW)
        return Receipt(1, unix_s, ranges.pop().first[-1] if has_flags else None, ranges)
    if version == 2 and end > at:
        flags, ranges, at = payload[at], [], at + 1
        while (count_at := at + ID_BYTES) < end and (frames := payload[count_at]):
            digest_end = count_at + 1 + (ID_BYTES if frames > 1 else 0)
            ranges.append(Range(payload[at:count_at], frames, payload[count_at + 1 : digest_end]))
            at = digest_end
        if at == end:
            return Receipt(2, unix_s, flags, ranges)
    raise BadData("receipt", "expected a receipt of version 1 or 2")
