"""The body of a frame of one tick, in a fraction of the time that `coder` takes to set itself up.

It gives the bytes that `coder.encode` gives. Python's integers have no top, so the whole body
stays one number, and there is nothing to carry.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from thinwire.operators.frames.coder import LAST_SLOT, MAX_DIGIT, NARROW, NEIGHBOURS, CodingModel

_FIRST = NEIGHBOURS - 1
"""The context of a column with none before it."""
_MOST_KEPT = 1024
"""Where a tick can take no more values than this, the body of each is worked out once."""


class OneTickCoder:
    """Codes one tick of every column. `limit` is its size in mixed radix, as `coder` takes it."""

    def __init__(self, model: CodingModel, limit: int) -> None:
        self._alphabets, self._bounds = model.alphabets, model.bounds
        rows = [list(model.rows[origin : origin + NEIGHBOURS]) for origin in model.origins]
        self._columns = list(zip(rows, model.alphabets, model.shifts, strict=True))
        self._mixed_bytes = (limit + 65535) >> 16
        self.encode: Callable[[bytes | tuple[int, ...]], tuple[bytes, bool]] = self._encode
        """Returns the shortest body, and whether it is in mixed radix."""
        if prod(model.alphabets) <= _MOST_KEPT:
            self.encode = cache(self._encode)

    @staticmethod
    def serves(model: CodingModel) -> bool:
        """Whether every code is a single digit in mixed radix."""
        return bool(max(model.alphabets, default=1) <= MAX_DIGIT)

    def _encode(self, codes: Sequence[int]) -> tuple[bytes, bool]:
        bounds, low, span, bits, context = self._bounds, 0, 1 << 32, 32, _FIRST
        for code, (rows, alphabet, shift) in zip(codes, self._columns):  # noqa: B905
            if code >= alphabet:
                raise ValueError("a code lies outside its column's alphabet")
            slot = rows[context] + (code >> shift)
            bottom = bounds[slot - 1] + 1 & LAST_SLOT
            span >>= 16
            low += span * bottom
            span *= bounds[slot] + 1 - bottom
            while span < NARROW:
                low, span, bits = low << 8, span << 8, bits + 8
            if shift:
                rest = code & (1 << shift) - 1
                span //= min(1 << shift, alphabet - code + rest)
                low += span * rest
                if span < NARROW:
                    low, span, bits = low << 8, span << 8, bits + 8
            context = code * _FIRST // alphabet
        body = _finish(low, span, bits)
        if len(body) > self._mixed_bytes and len(mixed := self._mixed(codes)) < len(body):
            return mixed, True
        return body, False

    def _mixed(self, codes: Sequence[int]) -> bytes:
        low, span, bits = 0, 1 << 32, 32
        for code, alphabet in zip(codes, self._alphabets):  # noqa: B905
            span //= alphabet
            low += span * code
            while span < NARROW:
                low, span, bits = low << 8, span << 8, bits + 8
        return _finish(low, span, bits)


def _finish(low: int, span: int, bits: int) -> bytes:
    """Return the roundest number in the interval, without the zeros at its end."""
    roundest = low + span - 1 >> 32 << 32
    if roundest < low:
        roundest = low + NARROW - 1 >> 24 << 24
    return roundest.to_bytes(bits >> 3).rstrip(b"\0")
