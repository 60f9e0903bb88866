"""What goes over the radio: hellos, frames with short headers, and receipts that name ticks.

docs/formats/lorawan.md specifies them. The port of a message says what it is.
"""

from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import (
    CHECKSUM_BYTES,
    REPEAT,
    TICK_LIMIT,
    extension_at,
    pack_evidence,
    peek,
    seal,
)
from thinwire.operators.frames.varints import read_varint, varints

FRAME_PORTS = range(64, 192)
HELLO_PORTS = RECEIPT_PORTS = range(192, 194)
TIGHT_BYTES, ROOMY_BYTES = 11, 51
"""The longest receipt for a device that says that it has little room, and for any other."""

_GAP, _LONG = 0x08, 0x40
"""In a frame's port. The other bits are the flags of a whole frame."""
_FLAGS = 0x3F & ~_GAP


class Message(NamedTuple):
    port: int
    payload: bytes


class Hello(NamedTuple):
    """A device's word on which bundle it runs, and on where its outbox begins."""

    seed: int
    tick: int
    turn: int = 0
    """Changes when the device's ticks have gone back, so that old receipts count no more."""
    is_tight: bool = False


def is_long(port: int) -> bool:
    """Whether a frame's check is long enough to show by itself which bundle made it."""
    return bool(port - FRAME_PORTS.start & _LONG)


def write_hello(hello: Hello) -> Message:
    numbers = varints([hello.tick]) + (bytes([hello.turn]) if hello.turn else b"")
    return Message(HELLO_PORTS[hello.is_tight], hello.seed.to_bytes(4, "little") + numbers)


def read_hello(message: Message) -> Hello:
    port, payload = message
    tick, at = read_varint(payload, 4, 7)
    if len(payload) > at + 1 or tick >= TICK_LIMIT:
        raise BadData("malformed", "expected a hello of a seed, a tick and a turn")
    seed, turn = int.from_bytes(payload[:4], "little"), int.from_bytes(payload[at:])
    return Hello(seed, tick, turn, port == HELLO_PORTS[1])


def shorten(frame: bytes, seed: int, *, long: bool = False, gap: int = 0) -> Message:
    """Return the uplink for a device's whole frame, which follows `gap` ticks without readings."""
    start, stop, _, flags, repeats, evidence = peek(frame)
    is_steady = 0 < repeats == stop - start - 1
    if is_steady:
        flags, repeats = flags & ~REPEAT, 0
    flags = flags & _FLAGS | (REPEAT if evidence else 0) | (_GAP if gap else 0)
    port = FRAME_PORTS[flags | (_LONG if long else 0)]
    count = 2 * (stop - start - 1) + (is_steady or evidence is not None)
    rest = varints([count, *filter(None, [gap, repeats])])
    rest += pack_evidence(evidence) if evidence else b""
    rest += frame[extension_at(frame) : -CHECKSUM_BYTES]
    tick_bytes, check_bytes = _sizes(port)
    check = _check(seed, start, port, rest)[:check_bytes]
    return Message(port, _tick(start)[:tick_bytes] + check + rest)


def restore(message: Message, hello: Hello) -> tuple[bytes, int]:
    """Return the whole frame in an uplink and the gap before it, given its device's last hello."""
    port, payload = message
    tick_bytes, check_bytes = _sizes(port)
    check, rest = payload[tick_bytes:][:check_bytes], payload[tick_bytes + check_bytes :]
    number, at = read_varint(rest, 0, 2)
    span = 1 << 8 * tick_bytes
    least = hello.tick - span // 4
    start = least + (int.from_bytes(payload[:tick_bytes], "little") - least) % span
    if check != _check(hello.seed, start, port, rest)[:check_bytes]:
        raise BadData("checksum", "the frame was made with another bundle than the last hello")

    flags, ticks, repeats, gap, evidence = FRAME_PORTS.index(port), number // 2 + 1, 0, 0, b""
    if flags & _GAP:
        gap, at = read_varint(rest, at, 3)
    if flags & REPEAT and number & 1:
        evidence, at = rest[at : at + 1], at + 1
    elif flags & REPEAT:
        repeats, at = read_varint(rest, at, 2)
    elif number & 1:
        repeats = ticks - 1
    flags &= _FLAGS & ~REPEAT
    return seal(hello.seed, start, ticks, flags, repeats, evidence, rest[at:]), gap


def write_receipt(hello: Hello | None, lengths: Iterable[int], wants_hello: bool) -> Message:
    """Say how many ticks from the hello's on are safe, how many then are not, and so on."""
    port = RECEIPT_PORTS[wants_hello]
    if hello is None:
        return Message(port, b"\0")
    rest, room = b"", (TIGHT_BYTES if hello.is_tight else ROOMY_BYTES) - 4
    for length in lengths:
        if len(longer := rest + varints([length])) > room:
            break
        rest = longer
    check = _check(hello.seed ^ hello.turn, hello.tick, port, rest)
    return Message(port, _tick(hello.tick)[:2] + check[:2] + rest)


def _sizes(port: int) -> tuple[int, int]:
    """Return the bytes of a frame's tick and of its check."""
    return (3, 3) if is_long(port) else (2, 1)


def _tick(tick: int) -> bytes:
    return tick.to_bytes(8, "little", signed=True)


def _check(seed: int, tick: int, port: int, rest: bytes) -> bytes:
    return crc32(b"%b%c%b" % (_tick(tick), port, rest), seed).to_bytes(4, "little")
