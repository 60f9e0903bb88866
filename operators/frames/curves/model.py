"""What a bundle holds for a node that is coded with curves."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Ints
from thinwire.operators.frames.curves import coder
from thinwire.operators.frames.curves.coder import KNOTS, NUMBERS, REACH, SLOTS, STAY, ZERO
from thinwire.operators.frames.tables import MAX_ALPHABET

POSITION_BITS = 10
MOST_SET_ASIDE = SLOTS - (1 << POSITION_BITS)
"""What position 0 and the last position may take together, so that every position has a slot."""
LEAST = np.array([-1024] * 6 + [0] * 10)
MOST = np.array([1024] * 6 + [32_767] * 3 + [4096, 32_767, 4096] + [MOST_SET_ASIDE] * 3 + [32_767])
"""The range of each of a column's numbers, within which the coder needs only 32 bits."""


@dataclass(frozen=True, eq=False)
class Curves:
    """Stands in for `Tables` in a few bytes a code. docs/formats/frames.md defines the arrays."""

    alphabets: Ints
    numbers: NDArray[np.int32]
    """(width, NUMBERS)."""
    marks: NDArray[np.int16]
    """Column after column, the ends of the positions: one more than there are of those."""
    curves: NDArray[np.int16]
    """(width, KNOTS). Each rises from 0."""

    kernels = (coder.encode_curves, coder.decode_curves)

    def __post_init__(self) -> None:
        # The coder checks no index, and curves come from a file.
        width = len(self.alphabets)
        if self.alphabets.dtype != np.int64 or not _within(self.alphabets, 1, MAX_ALPHABET):
            raise ValueError(f"coding curves: expected alphabets of 1 to {MAX_ALPHABET} codes")
        ends = (position_counts(self.alphabets) + 1).cumsum()
        for name, kind, shape in (
            ("alphabets", np.int64, (width,)),
            ("numbers", np.int32, (width, NUMBERS)),
            ("marks", np.int16, (ends.max(initial=0),)),
            ("curves", np.int16, (width, KNOTS)),
        ):
            if (array := getattr(self, name)).dtype != kind or array.shape != shape:
                raise ValueError(f"coding curves: expected {shape} {kind.__name__} for {name}")
        rows = [*np.split(self.marks, ends[:-1]), *self.curves]
        if not (
            _within(self.numbers, LEAST, MOST)
            and has_room(self.numbers)
            and _within(self.marks, -REACH, REACH)
            and not self.curves[:, 0].any()
            and all((row[1:] >= row[:-1]).all() for row in rows)
        ):
            raise ValueError("coding curves: a number is out of range, or a row does not rise")

    @property
    def nbytes(self) -> int:
        """The room that the model takes on a device."""
        return self.numbers.nbytes + self.marks.nbytes + self.curves.nbytes

    def model(self) -> coder.CurveModel:
        """Return the curves as the compiled coder takes them. The arrays are new."""
        marks = position_counts(self.alphabets) + 1
        columns = (self.alphabets, shifts(self.alphabets), marks.cumsum() - marks)
        arrays = (*columns, self.numbers, self.marks, self.curves)
        return coder.CurveModel(*(array.ravel().astype(np.int64) for array in arrays))


def shifts(alphabets: Ints) -> Ints:
    """Return for each column how many low bits of a code are no part of its position."""
    bits: Ints = np.maximum(np.frexp(alphabets - 1)[1].astype(np.int64) - POSITION_BITS, 0)
    return bits


def position_counts(alphabets: Ints) -> Ints:
    """Return how many positions each column has."""
    return ((alphabets - 1) >> shifts(alphabets)) + 1


def has_room(numbers: NDArray[Any]) -> bool:
    """Whether the slots that one column's numbers set aside, or each of many's, leave enough."""
    return bool((numbers[..., STAY:ZERO] + numbers[..., ZERO, None] <= MOST_SET_ASIDE).all())


def _within(array: NDArray[Any], least: Any, most: Any) -> bool:
    return bool(((array >= least) & (array <= most)).all())
