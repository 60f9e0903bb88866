"""A step down a tree, which numba compiles for the cloud and numpy runs on a small device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Partials
from thinwire.operators.models.tree_nodes import TreeNodes

Array: TypeAlias = NDArray[Any]

LANES = 256
"""Codes are copied to a tile, in strips of this many ticks by all columns."""
LEAF = 1 << 31
"""Set in a walk's reference to a leaf."""


def walk_nodes(head: TreeNodes, code_type: np.dtype[Any]) -> tuple[Array, Array]:
    """Return a head's nodes as `descend` takes them, and their children, right and left.

    A node is its place in a strip, low, high - low, and references to the two children.
    """
    low = head.low.astype(np.int64)
    reach = np.minimum(head.high.astype(np.int64), np.iinfo(code_type).max) - low
    # The kernels test `code - low <= reach` without sign, which cannot say "never".
    children = np.column_stack([head.right, np.where(reach < 0, head.right, head.left)])
    nodes = np.empty((len(children), 5), np.uint32)
    nodes[:, 0], nodes[:, 1], nodes[:, 2] = head.column.astype(np.int64) * LANES, low, reach
    nodes[:, 3:] = references(children)
    return nodes, children


def references(children: Array) -> Array:
    return np.where(children < 0, (~children).astype(np.uint32) | LEAF, children.astype(np.uint32))


def descend(nodes: Array, tile: Array, node: Any, lane: Any) -> Any:
    """Return where a node leads the tick in a lane. Each may be one number, or an array."""
    offset = np.uint32(tile[nodes[node, 0] + lane] - nodes[node, 1])
    return nodes[node, np.uint64(3 + (offset <= nodes[node, 2]))]


@dataclass(frozen=True)
class PlainTrees:
    """A tree head's very scores without numba: all trees and ticks go down a level at a time."""

    head: TreeNodes

    def scores(self, stacked: Partials) -> NDArray[np.floating[Any]]:
        """Turn (width, ticks) codes into raw (outputs, ticks) scores."""
        head, tile = self.head, np.zeros((len(stacked), LANES), np.uint32)
        sums = head.base.astype(head.leaves.dtype)[:, None].repeat(stacked.shape[1], axis=1)
        rows = (head.outputs[:, None] + np.arange(head.leaves.shape[1])).ravel()
        for first in range(0, stacked.shape[1], LANES):
            ticks = min(LANES, stacked.shape[1] - first)
            tile[:, :ticks] = stacked[:, first : first + ticks]
            at = references(head.roots).repeat(ticks)
            walking = np.flatnonzero(at < LEAF)
            while len(walking):
                at[walking] = descend(self._nodes, tile.ravel(), at[walking], walking % ticks)
                walking = walking[at[walking] < LEAF]
            values = head.leaves[at.reshape(-1, ticks) - LEAF].swapaxes(1, 2)
            # Unlike a sum, this adds in tree order.
            np.add.at(sums[:, first : first + ticks], rows, values.reshape(-1, ticks))
        return np.asarray(sums / sums.dtype.type(head.divisor))

    @cached_property
    def _nodes(self) -> Array:
        return walk_nodes(self.head, np.dtype(np.uint32))[0]
