"""Putting lines of text together from fixed pieces and from values that are already spelt.

Spelling numbers is quick when a whole array is done at once, and building an object for each row
only to name them is not. This puts the names in afterwards, at the speed of copying.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Ints
from thinwire.operators.native.jit import jit

_COMMA = ord(",")


def join_lines(
    pieces: Sequence[bytes], plan: Ints, lists: Sequence[bytes], slots: Ints
) -> tuple[memoryview, Ints]:
    """Return the lines end to end, and where each starts and the last ends.

    `plan` is (lines, places). Each place of a line is the piece that `plan` names, and then,
    where `slots[place]` is not -1, the next value of that JSON list. Values have no commas.
    """
    texts = [*pieces, *(values[1:-1] + b"," for values in lists)]
    starts = np.array([0, *accumulate(map(len, texts))])
    sizes = np.diff(starts)
    room = sizes[plan].sum() + sizes[len(pieces) :].sum()
    joined, ends = np.empty(room, np.uint8), np.zeros(len(plan) + 1, np.int64)
    source, cursors = np.frombuffer(b"".join(texts), np.uint8), starts[len(pieces) : -1].copy()
    jit(_join_lines)(source, starts, plan, slots, cursors, joined, ends)
    return joined[: ends[-1]].data, ends


def _join_lines(
    source: NDArray[np.uint8],
    starts: Ints,
    plan: Ints,
    slots: Ints,
    cursors: Ints,
    joined: NDArray[np.uint8],
    ends: Ints,
) -> None:
    # Unsigned indices spare each byte the test for a negative one.
    at: Any = np.uint64(0)
    one = np.uint64(1)
    for line in range(plan.shape[0]):
        for place in range(plan.shape[1]):
            piece = plan[line, place]
            first, size = np.uint64(starts[piece]), np.uint64(starts[piece + 1] - starts[piece])
            for offset in range(size):
                joined[at + offset] = source[first + offset]
            at += size
            if slots[place] >= 0:
                cursor: Any = np.uint64(cursors[slots[place]])
                while source[cursor] != _COMMA:
                    joined[at] = source[cursor]
                    at += one
                    cursor += one
                cursors[slots[place]] = cursor + one
        ends[line + 1] = at
