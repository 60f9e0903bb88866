"""The two ways in which the tree head finds leaves, compiled with numba.

A *sweep* takes a small tree and many ticks. A tree's nodes and its *exits*, the edges that end in
a leaf, are numbered in a byte. A vector holds the place that each tick has reached, and every node
is visited once for all of them, with no branch.

A *walk* takes few ticks or a large tree. It moves many (tree, tick) pairs down a level at a time,
so that their loads overlap, and drops those that have arrived without branching on it.

Indices are unsigned wherever it counts, which spares numba's test for negative ones. The two
innermost loops are written as LLVM vectors, which it fits to any processor: numba's own keep
the places in memory and are half as fast.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numpy import uint64

from thinwire.operators.models.tree_nodes import TreeNodes
from thinwire.operators.models.tree_walk import LANES, LEAF, Array, descend, references, walk_nodes
from thinwire.operators.native.jit import jit
from thinwire.operators.native.simd import BYTE, INDEX, INT, Vectors, intrinsic, variable, zeros

BLOCK_TICKS = 1024
FEW_LANES = 64
ADD_LANES = 8
PLACES = 256
NODES_PER_TICK = 12
"""How many nodes can be swept in the time that one tick takes to walk a tree."""


class Plan(NamedTuple):
    """A `TreeHead`, laid out for one type of code."""

    trees: Array
    """(trees, 4): a reference to the root, first output, nodes to sweep or 0, exit of place 0."""
    nodes: Array
    """(nodes, 5): place in a strip, low, high - low, and a walk's references right and left."""
    steps: Array
    """The same for sweeps, with places for references. Each number but the first is repeated to
    fill its word, since spreading a word over a vector is free and spreading a byte is not."""
    exits: Array
    """The leaf of each exit."""
    exit_values: Array
    """The first value of that leaf."""
    leaves: Array


def lay_out(head: TreeNodes, code_type: np.dtype[Any]) -> Plan:
    """Prepare a head for `add_trees`."""
    nodes, children = walk_nodes(head, code_type)
    starts, edges = head.starts, children.ravel()
    exits_before = np.append(0, np.cumsum(edges < 0))
    sizes, first_exits = np.diff(starts), exits_before[2 * starts]
    exit_of_zero = first_exits[:-1] - sizes
    places = np.where(
        edges < 0,
        exits_before[:-1] - exit_of_zero.repeat(2 * sizes),
        edges - starts[:-1].repeat(2 * sizes),
    )

    steps = nodes.copy()
    steps[:, 1:3] *= 0xFFFFFFFF // np.iinfo(code_type).max
    steps[:, 3:] = places.reshape(-1, 2) * 0x01010101

    trees = np.zeros((len(head.roots), 4), np.int64)
    trees[:, 0], trees[:, 1] = references(head.roots), head.outputs
    trees[head.roots >= 0, 2] = sizes * (sizes + np.diff(first_exits) <= PLACES)
    trees[head.roots >= 0, 3] = exit_of_zero

    exits = (~edges[edges < 0]).astype(np.uint32)
    leaves = np.require(head.leaves, requirements=("C", "W"))
    return Plan(trees, nodes, steps, exits, leaves[exits, 0], leaves)


def _add_trees(plan: Plan, stacked: Array, sums: Array) -> None:
    """Add every tree's leaf to `sums`, in tree order.

    `sums` is (outputs, ticks) for leaves of one value, and (ticks, outputs) for wider ones.
    """
    trees, nodes, steps, exits, exit_values, leaves = plan
    width, total = stacked.shape
    narrow = leaves.shape[1] == 1
    strips = (min(total, BLOCK_TICKS) + LANES - 1) // LANES
    tile = np.empty(strips * width * LANES + 64, stacked.dtype)
    # Skip to the start of a cache line, since a vector across two costs twice as much.
    tile = tile[(64 - np.int64(tile.ctypes.data) % 64) // tile.itemsize :]
    reached = np.empty(BLOCK_TICKS, np.uint8)
    walkers = np.empty((BLOCK_TICKS, 3), np.uint32)
    found = np.empty(BLOCK_TICKS, np.uint32)

    for begin in range(0, total, BLOCK_TICKS):
        ticks = min(BLOCK_TICKS, total - begin)
        for first in range(0, ticks, LANES):
            for column in range(width):
                for lane in range(min(LANES, ticks - first)):
                    code = stacked[column, uint64(begin + first + lane)]
                    tile[uint64(first * width + column * LANES + lane)] = code
        tree = 0
        while tree < len(trees):
            root, output, size = trees[tree, 0], uint64(trees[tree, 1]), trees[tree, 2]
            group = 1
            if 0 < size <= (ticks - 1) * NODES_PER_TICK:
                first, zero = 0, trees[tree, 3]
                while first < ticks:
                    strip = (first & -LANES) * width + (first & (LANES - 1))
                    if ticks - first > 2 * FEW_LANES:
                        _sweep(steps, root, size, tile, strip, reached, first)
                        first += LANES
                    else:
                        _sweep_few(steps, root, size, tile, strip, reached, first)
                        first += FEW_LANES
                if narrow:
                    whole, row = ticks & -ADD_LANES, trees[tree, 1] * total + begin
                    for tick in range(0, whole, ADD_LANES):
                        _add_exits(exit_values, zero, reached, tick, sums, row + tick)
                    for tick in range(whole, ticks):
                        value = exit_values[uint64(zero + reached[uint64(tick)])]
                        sums[output, uint64(begin + tick)] += value
                    tree += 1
                    continue
                for tick in range(ticks):
                    found[uint64(tick)] = exits[uint64(zero + reached[uint64(tick)])]
            else:
                group = min(BLOCK_TICKS // ticks, len(trees) - tree)
                _walk(trees, nodes, tree, group, tile, width, ticks, walkers, found)
            for member in range(group):
                output = uint64(trees[uint64(tree + member), 1])
                for tick in range(ticks):
                    leaf, at = found[uint64(member * ticks + tick)], uint64(begin + tick)
                    if narrow:
                        sums[output, at] += leaves[leaf, 0]
                    else:
                        for part in range(leaves.shape[1]):
                            sums[at, output + uint64(part)] += leaves[leaf, uint64(part)]
            tree += group


def _walk(
    trees: Array,
    nodes: Array,
    first: int,
    group: int,
    tile: Array,
    width: int,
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
            walkers[to, 0], walkers[to, 2] = root, pair
            walkers[to, 1] = (tick & -LANES) * width + (tick & (LANES - 1))
            walking += root < LEAF
    while walking:
        kept = 0
        for walker in range(walking):
            at, to = uint64(walker), uint64(kept)
            node, lane, its_pair = walkers[at, 0], walkers[at, 1], walkers[at, 2]
            onward = descend(nodes, tile, node, lane)
            found[its_pair] = onward & (LEAF - 1)
            walkers[to, 0], walkers[to, 1], walkers[to, 2] = onward, lane, its_pair
            kept += onward < LEAF
        walking = kept


def _sweeper(lanes: int) -> Any:
    """Return an intrinsic that writes the exits of `lanes` ticks to `reached`, from `first` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # Taking wide vectors in parts, one after the other, keeps their masks in registers.
        vectors = Vectors(context, builder, signature, values, FEW_LANES)
        steps, root, size, tile, strip, reached, first = vectors.arguments
        parts = [
            (INDEX(lane), variable(builder, zeros(BYTE, FEW_LANES)))
            for lane in range(0, lanes, FEW_LANES)
        ]
        with cgutils.for_range(builder, size) as loop:
            step = builder.mul(builder.add(root, loop.index), INDEX(5))
            column, *words = (vectors.item(steps, step, INDEX(field)) for field in range(5))
            low, reach = (vectors.spread(word, tile.type.pointee) for word in words[:2])
            right, left = (vectors.spread(word, BYTE) for word in words[2:])
            visited = vectors.spread(builder.trunc(loop.index, BYTE), BYTE)
            for lane, place in parts:
                codes = builder.load(vectors.pointer(tile, strip, column, lane), align=1)
                inside = builder.icmp_unsigned("<=", builder.sub(codes, low), reach)
                onward, now = builder.select(inside, left, right), builder.load(place)
                here = builder.icmp_unsigned("==", now, visited)
                builder.store(builder.select(here, onward, now), place)
        for lane, place in parts:
            builder.store(builder.load(place), vectors.pointer(reached, first, lane), align=1)

    return intrinsic(
        lambda _, steps, root, size, tile, strip, reached, first: (
            types.void(steps, INT, INT, tile, INT, reached, INT),
            generate,
        )
    )


def _generate_add(context: Any, builder: Any, signature: Any, values: Any) -> None:
    """Do `sums[at:] += exit_values[zero + reached[tick:]]` for ADD_LANES ticks."""
    vectors = Vectors(context, builder, signature, values, ADD_LANES)
    exit_values, zero, reached, tick, sums, at = vectors.arguments
    added = zeros(sums.type.pointee, ADD_LANES)
    for lane in map(INDEX, range(ADD_LANES)):
        value = vectors.item(exit_values, zero, vectors.item(reached, tick, lane))
        added = builder.insert_element(added, value, lane)
    target = vectors.pointer(sums, at)
    builder.store(builder.fadd(builder.load(target, align=1), added), target, align=1)


_sweep, _sweep_few = _sweeper(LANES), _sweeper(FEW_LANES)
_add_exits = intrinsic(
    lambda _, exit_values, zero, reached, tick, sums, at: (
        types.void(exit_values, INT, reached, INT, sums, INT),
        _generate_add,
    )
)
add_trees = jit(_add_trees, _walk, descend)
