"""Numbers in a header: seven bits a byte, lowest first, and the top bit set in all but the last."""

from collections.abc import Iterable

from thinwire.operators.errors import BadData


def varints(numbers: Iterable[int]) -> bytes:
    """Return numbers, none negative, one after another."""
    written = bytearray()
    for number in numbers:
        while number > 127:
            written.append(number & 127 | 128)
            number >>= 7
        written.append(number)
    return bytes(written)


def read_varint(payload: bytes, at: int, longest: int) -> tuple[int, int]:
    """Return the number that begins at `at`, and where it ends."""
    number = shift = 0
    for byte in payload[at : at + longest]:
        at += 1
        if byte < 128:
            return number | byte << shift, at
        number |= (byte - 128) << shift
        shift += 7
    raise BadData("malformed", "a number in the header does not end")
