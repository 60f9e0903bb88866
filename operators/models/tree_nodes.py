"""The trees of a head as flat arrays, checked so that a kernel can trust them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Ints

MAX_NODES = 1 << 30
MAX_COLUMNS = 1 << 20


@dataclass(frozen=True, eq=False)
class TreeNodes:
    """The nodes of all trees in flat arrays.

    A tree's nodes are contiguous, trees lie in order, and children come after their parents. A
    node or leaf may have several parents. A negative child or root `c` is the leaf `~c`.
    """

    roots: NDArray[np.int32]
    column: NDArray[np.integer[Any]]
    low: NDArray[np.uint32]
    high: NDArray[np.uint32]
    """A node goes left if `low <= stacked[column] <= high`."""
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    leaves: NDArray[np.floating[Any]]
    """(leaves, values). Sums run in this type and in tree order, as in the source library."""
    outputs: NDArray[np.integer[Any]]
    """For each tree, the first of the outputs to which it adds its leaf's values."""
    base: NDArray[np.floating[Any]]
    """What each output's sum starts from."""
    divisor: float = 1

    def __post_init__(self) -> None:
        # The kernel checks no index, and a head comes from a file.
        nodes, trees = len(self.column), len(self.roots)
        for names, length, kinds in (
            (("column", "low", "high", "left", "right"), nodes, "iu"),
            (("roots", "outputs"), trees, "iu"),
            (("base",), len(self.base), "f"),
        ):
            for name in names:
                array = getattr(self, name)
                shaped = array.shape == (length,) and array.dtype.kind in kinds
                _require(shaped, f"{name} has the wrong type or length")
        _require(self.leaves.dtype in (np.float32, np.float64), "leaves are not floats")
        _require(self.leaves.ndim == 2 and self.leaves.shape[1] > 0, "leaves are not rows")
        _require(max(nodes, len(self.leaves)) <= MAX_NODES, "there are too many nodes")
        _require(np.isfinite(self.divisor) and self.divisor != 0, "the divisor is unusable")
        _require(_within(self.column, 0, MAX_COLUMNS), "a column is out of range")
        _require(_within(self.low, 0, 1 << 32) and _within(self.high, 0, 1 << 32), "not codes")
        last_output = len(self.base) - self.leaves.shape[1]
        _require(_within(self.outputs, 0, last_output + 1), "a tree adds to no output")
        for references in (self.roots, self.left, self.right):
            _require(_within(references, -len(self.leaves), nodes), "a node or leaf is not there")

        starts = self.starts
        _require(starts[0] == 0 and (np.diff(starts) > 0).all(), "trees do not lie in order")
        ends, own = starts[1:].repeat(np.diff(starts)), np.arange(nodes)
        for child in (self.left, self.right):
            onward = (child < 0) | ((own < child) & (child < ends))
            _require(onward.all(), "a child is not after its parent in the same tree")

    @cached_property
    def starts(self) -> Ints:
        """Where each tree that has nodes begins, and where the last ends."""
        return np.append(self.roots[self.roots >= 0].astype(np.int64), len(self.column))


def _within(values: NDArray[Any], least: int, limit: int) -> bool:
    return not values.size or (least <= int(values.min()) and int(values.max()) < limit)


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise ValueError(f"tree head: {fault}")
