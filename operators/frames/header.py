"""What surrounds a frame's body (docs/formats/frames.md). Reading it needs no tables."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias
from zlib import crc32

from thinwire.operators.errors import BadData
from thinwire.operators.frames.extension import LACKING, TIMING, read_extension
from thinwire.operators.frames.varints import read_varint, varints

MAX_TICKS = 4096
TICK_LIMIT = 1 << 48
"""Ticks lie from minus this up to it."""
CHECKSUM_BYTES = 4
MAX_EVIDENCE_BYTES = 1025
"""Enough for a gateway that speaks for every device that a pipeline may have."""

MIXED_RADIX, HOLDS, REPEAT, EVIDENCE = 1, 2, 4, 8

EXTENDED = LACKING | TIMING
SKIPS = 0x40
_ERA_SHIFT = 7
"""Above the six flags of the first byte, a header's `flags` say whether it skips, and its era."""

_PARTIALS = 0x40
"""The two highest bits of the first byte: version 1."""
_GENERATION = 0x80
MARKED = bytes([_GENERATION])
"""A payload that sorts before this has no mark of a generation."""
MAX_GENERATION = 9999
_SHORTEST = 3 + CHECKSUM_BYTES
_MOST_SEEN = 1 << 16
_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes followed by their own CRC-32."""


class Header(NamedTuple):
    """What a frame says of itself."""

    start: int
    stop: int
    header_bytes: int
    """All that is not body, the checksum at the end included."""
    flags: int
    repeats: int
    """How many ticks after the first equal it and are left out of the body."""
    evidence: bytes | None
    """None if every device is present."""

    @property
    def era(self) -> int:
        return era_of(self.flags)


Fields: TypeAlias = tuple[int, int, int, int, int, bytes | None]
"""A `Header` as a plain tuple, which costs far less to make and to collect."""


def era_of(flags: int) -> int:
    """Return the era in a header's `flags`."""
    return flags >> _ERA_SHIFT


def is_extended(payload: bytes) -> bool:
    """Whether a frame has an era, skipped ticks or lacking channels. Version 0.1.0 refuses it."""
    frame = generation_of(payload)[1]
    return bool(frame) and frame[0] & 0xC0 == _PARTIALS and frame[0] & EXTENDED > 0


def frame_id(payload: bytes) -> bytes:
    """Return the name by which a receipt confirms a frame."""
    return hashlib.sha256(payload).digest()[:6]


def with_generation(generation: int, frame: bytes) -> bytes:
    """Mark a frame with the rollout whose bundle made it. Generation 0 needs no mark."""
    return (_GENERATION << 8 | generation).to_bytes(2) + frame if generation else frame


def generation_of(payload: bytes) -> tuple[int, bytes]:
    """Return a payload's generation, and the frame without its mark."""
    if len(payload) > 2 and payload[0] & 0xC0 == _GENERATION:
        return (payload[0] & 0x3F) << 8 | payload[1], payload[2:]
    return 0, payload


def seal(
    seed: int, start: int, ticks: int, flags: int, repeats: int, evidence: bytes, body: bytes
) -> bytes:
    """Return a whole frame. `evidence` is empty, or comes from `pack_evidence`.

    The fields of `pack_extension` go in front of `body`.
    """
    first = _PARTIALS | flags | (REPEAT if repeats else 0) | (EVIDENCE if evidence else 0)
    zigzag = start << 1 if start >= 0 else ~start << 1 | 1
    high = zigzag >> 7
    second = zigzag & 127 | 128 if high else zigzag
    content = b"%c%c%b%b%b" % (first, second, _numbers(high, ticks, repeats), evidence, body)
    return content + crc32(content, seed).to_bytes(CHECKSUM_BYTES, "little")


@lru_cache(maxsize=256)
def _numbers(high: int, ticks: int, repeats: int) -> bytes:
    """Return a header's numbers after the lowest byte of its start. Neighbours share them."""
    return varints([high] * bool(high) + [ticks] + [repeats] * bool(repeats))


def is_sealed(payload: bytes, seed: int) -> bool:
    """Whether a frame's checksum holds."""
    return crc32(payload, seed) == _RESIDUE


def pack_evidence(evidence: bytes) -> bytes:
    """Return two bits for each device, and then zeros, which no evidence in a frame is."""
    fours = (evidence[at : at + 4] for at in range(0, len(evidence) + 1, 4))
    return bytes(sum(known << 2 * place for place, known in enumerate(four)) for four in fours)


def peek(payload: bytes) -> Header:
    """Read a frame's header without testing its checksum, or raise `BadData`."""
    return Header._make(read_header(payload, None))


class Peeker:
    """Reads many headers. Nodes cut frames at the same ticks, so most have been seen before."""

    def __init__(self) -> None:
        self._seen: dict[bytes, Fields] = {}

    def headers(self, payloads: Iterable[bytes]) -> Iterator[Fields]:
        """As `peek` for each, of frames that are known to be whole."""
        seen, length = self._seen, 0
        for payload in payloads:
            # No header begins with another, so a wrong guess at the length finds nothing.
            if (header := seen.get(payload[:length])) is None:
                if len(seen) >= _MOST_SEEN:
                    seen.clear()
                header = read_header(payload, None)
                length = header[2] - CHECKSUM_BYTES
                seen[payload[:length]] = header
            yield header


def extension_at(payload: bytes) -> int:
    """Return where the fields of `read_extension` begin in a sound frame."""
    at = 1
    for _ in range(3 if payload[0] & REPEAT else 2):
        while payload[at] > 127:
            at += 1
        at += 1
    return _evidence(payload, at)[1] if payload[0] & EVIDENCE else at


def skipped_ticks(payload: bytes, header: Fields) -> int:
    """Return how many ticks a sound frame skips."""
    start, stop, _, flags, _, _ = header
    if not flags & SKIPS:
        return 0
    return read_extension(payload, extension_at(payload), flags, stop - start).skipped.bit_count()


def read_header(payload: bytes, seed: int | None, channels: int | None = None) -> Fields:
    """Return the fields of a `Header`, having tested the checksum if there is a `seed`."""
    if len(payload) < _SHORTEST:
        raise BadData("malformed", f"a frame has at least {_SHORTEST} bytes, not {len(payload)}")
    flags = payload[0] ^ _PARTIALS
    if flags > 63:
        raise BadData("version", f"expected version 1 of frame, got {payload[0] >> 6}")
    if seed is not None and not is_sealed(payload, seed):
        raise BadData("checksum", "the frame is damaged, or was made with another bundle")

    zigzag, at = read_varint(payload, 1, 7)
    if at < len(payload) and payload[at] < 128:
        ticks, at = payload[at], at + 1
    else:
        ticks, at = read_varint(payload, at, 2)
    repeats, at = read_varint(payload, at, 2) if flags & REPEAT else (0, at)
    evidence, at = _evidence(payload, at) if flags & EVIDENCE else (None, at)
    start = ~(zigzag >> 1) if zigzag & 1 else zigzag >> 1
    if not repeats < ticks <= MAX_TICKS or start + ticks > TICK_LIMIT:
        raise BadData("malformed", f"no frame has {ticks} ticks from {start}, {repeats} repeated")
    if flags & EXTENDED:
        era, skipped, lacking, at = read_extension(payload, at, flags, ticks)
        flags |= era << _ERA_SHIFT | (SKIPS if skipped else 0)
        if repeats >= ticks - skipped.bit_count():
            raise BadData("malformed", f"the frame carries too few ticks to repeat {repeats}")
        if lacking and channels is not None and lacking[-1][0] >= channels:
            raise BadData("malformed", f"expected one of {channels} channels to be lacking")
    if at + CHECKSUM_BYTES > len(payload):
        raise BadData("malformed", "the frame ends inside its header")
    return start, start + ticks, at + CHECKSUM_BYTES, flags, repeats, evidence


def _evidence(payload: bytes, at: int) -> tuple[bytes, int]:
    evidence = bytearray()
    for byte in payload[at : at + MAX_EVIDENCE_BYTES]:
        at += 1
        evidence += bytes((byte & 3, byte >> 2 & 3, byte >> 4 & 3, byte >> 6))
        if byte < 64:
            known = bytes(evidence).rstrip(b"\0")
            if known and 0 not in known:
                return known, at
            break
    raise BadData("malformed", "the header's evidence has a gap, or does not end")
