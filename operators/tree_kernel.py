"""The two ways in which the tree head finds leaves, written for numba.

A *sweep* takes a small tree and many ticks. It keeps one byte a tick for the place reached, and
visits each node once for all ticks with no branch, which compiles to vector instructions.

A *walk* takes few ticks or a large tree. It moves many (tree, tick) pairs down a level at a time,
so that their loads overlap, and drops those that have arrived without branching on it.

Indices are unsigned wherever it counts, which spares numba's test for negative ones.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import uint8, uint64
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

BLOCK_TICKS = 1024
LANES = 32
"""A sweep pads its ticks to a multiple of this, to leave no scalar remainder."""
MIN_SWEEP_TICKS = 12
WALKERS = 1024
LEAF = 1 << 31
"""Set in a walk's reference to a leaf."""


class Plan(NamedTuple):
    """A `TreeHead`, laid out for one type of code."""

    trees: Array
    """(trees, 4): root as a walk's reference, first output, nodes to sweep or 0, first exit."""
    nodes: Array
    """(nodes, 5): column, low, high, and a walk's references to the right and the left."""
    ranges: Array
    """(nodes, 2): low and high in the type of the codes."""
    places: Array
    """(nodes, 2): where a sweep goes right and left. A tree's nodes come first, then its exits."""
    exits: Array
    """The leaf of each edge that ends in one."""
    exit_values: Array
    """The first value of that leaf."""
    leaves: Array


def add_trees(plan: Plan, stacked: Array, sums: Array) -> None:
    """Add every tree's leaf to `sums`, in tree order.

    `sums` is (outputs, ticks) for leaves of one value, and (ticks, outputs) for wider ones.
    """
    trees, nodes, ranges, places, exits, exit_values, leaves = plan
    width, total = stacked.shape
    narrow = leaves.shape[1] == 1
    # An odd number of cache lines to a column keeps the columns from evicting each other.
    pitch = (min(total, BLOCK_TICKS) + 63) // 64 * 64 | 64
    tile = np.empty(width * pitch, stacked.dtype)
    place = np.empty(pitch, uint8)
    walkers = np.empty((WALKERS, 3), np.uint32)
    found = np.empty(WALKERS, np.uint32)

    for begin in range(0, total, BLOCK_TICKS):
        ticks = min(BLOCK_TICKS, total - begin)
        for column in range(width):
            for tick in range(ticks):
                tile[uint64(column * pitch + tick)] = stacked[column, uint64(begin + tick)]
        tree = 0
        while tree < len(trees):
            root, output, size = trees[tree, 0], trees[tree, 1], trees[tree, 2]
            group = 1
            if size and ticks >= MIN_SWEEP_TICKS:
                sweep(nodes, ranges, places, root, size, tile, pitch, ticks, place)
                first_exit = trees[tree, 3] - size
                if narrow:
                    for tick in range(ticks):
                        value = exit_values[uint64(first_exit + place[uint64(tick)])]
                        sums[uint64(output), uint64(begin + tick)] += value
                    tree += 1
                    continue
                for tick in range(ticks):
                    found[uint64(tick)] = exits[uint64(first_exit + place[uint64(tick)])]
            else:
                group = min(WALKERS // ticks, len(trees) - tree)
                walk(trees, nodes, tree, group, tile, pitch, ticks, walkers, found)
            for member in range(group):
                output = trees[uint64(tree + member), 1]
                for tick in range(ticks):
                    leaf, at = found[uint64(member * ticks + tick)], uint64(begin + tick)
                    if narrow:
                        sums[uint64(output), at] += leaves[leaf, 0]
                    else:
                        for part in range(leaves.shape[1]):
                            sums[at, uint64(output + part)] += leaves[leaf, uint64(part)]
            tree += group


def sweep(
    nodes: Array,
    ranges: Array,
    places: Array,
    root: int,
    size: int,
    tile: Array,
    pitch: int,
    ticks: int,
    place: Array,
) -> None:
    """Leave in `place` the exit by which each tick leaves one tree."""
    padded = uint64((ticks + LANES - 1) // LANES * LANES)
    for tick in range(padded):
        place[tick] = 0
    for local in range(size):
        node, here = uint64(root + local), uint8(local)
        low, high, right, left = ranges[node, 0], ranges[node, 1], places[node, 0], places[node, 1]
        column = uint64(nodes[node, 0] * pitch)
        for tick in range(padded):
            code, now = tile[column + tick], place[tick]
            onward = left if (low <= code) & (code <= high) else right
            place[tick] = onward if now == here else now


def walk(
    trees: Array,
    nodes: Array,
    first: int,
    group: int,
    tile: Array,
    pitch: int,
    ticks: int,
    walkers: Array,
    found: Array,
) -> None:
    """Leave in `found` the leaf of each tick in each of a group of trees."""
    walking = 0
    for member in range(group):
        root = trees[uint64(first + member), 0]
        for tick in range(ticks):
            pair, to = member * ticks + tick, uint64(walking)
            found[uint64(pair)] = root & (LEAF - 1)
            walkers[to, 0], walkers[to, 1], walkers[to, 2] = root, tick, pair
            walking += root < LEAF
    while walking:
        kept = 0
        for walker in range(walking):
            at, to = uint64(walker), uint64(kept)
            node, its_tick, its_pair = walkers[at, 0], walkers[at, 1], walkers[at, 2]
            code = tile[uint64(nodes[node, 0] * pitch + its_tick)]
            onward = nodes[node, uint64(3 + ((nodes[node, 1] <= code) & (code <= nodes[node, 2])))]
            found[its_pair] = onward & (LEAF - 1)
            walkers[to, 0], walkers[to, 1], walkers[to, 2] = onward, its_tick, its_pair
            kept += onward < LEAF
        walking = kept


CALLEES = (sweep, walk)
