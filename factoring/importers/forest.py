"""Tree models in a form that no library owns."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError

_MOST_DEPTH = 20_000


@dataclass(frozen=True)
class Tree:
    """One tree as its library numbers it. Node 0 is the root, and a leaf has `left < 0`."""

    column: NDArray[Any]
    threshold: NDArray[Any]
    """A value goes left if it is at most this, after any rounding by `Rules.float32`."""
    missing_left: NDArray[Any]
    left: NDArray[Any]
    right: NDArray[Any]
    values: NDArray[Any]
    """(nodes, width), in the type that the library adds them up in."""
    output: int = 0
    sets: dict[int, Ints] = field(default_factory=dict)
    """For nodes that split by category, the categories that go left."""
    blanks: NDArray[Any] | None = None
    """Which nodes take values within `Rules.blank` for missing."""


@dataclass(frozen=True)
class Rules:
    """How a library reads a value before it compares it."""

    float32: bool = False
    blank: tuple[float, float] = (np.nan, np.nan)
    """A closed range of float64 values."""
    lowest_category: float = 0.0
    """From here up, a value's whole part is its category."""


class Forest:
    """The splits of all trees in flat arrays, laid out as `TreeHead` wants them.

    Every numeric split is `value <= threshold` on the float64 value, whatever the library
    rounds to. A negative root or child `c` is leaf `~c`.
    """

    def __init__(
        self,
        trees: Sequence[Tree],
        columns: int,
        base: Callable[[], NDArray[Any]],
        rules: Rules,
        divisor: float = 1.0,
    ) -> None:
        """`base` is called last, since a library may crash on trees that prove damaged."""
        self.columns, self.rules, self.divisor = columns, rules, divisor
        self.outputs = np.array([tree.output for tree in trees], np.int64)
        sizes = np.array([len(tree.left) for tree in trees])
        firsts = sizes.cumsum() - sizes

        def joined(name: str, kind: type) -> NDArray[Any]:
            return np.concatenate([getattr(tree, name) for tree in trees]).astype(kind)

        children = np.stack([joined("left", np.int64), joined("right", np.int64)])
        is_leaf = children[0] < 0
        if ((children < 0) | (children >= sizes.repeat(sizes)))[:, ~is_leaf].any():
            raise UserError("the model is damaged: a split leads out of its tree.")
        children += firsts.repeat(sizes)
        splits = _reachable_splits(firsts, children, is_leaf)

        self.leaves, leaf_of = _distinct(np.concatenate([t.values[t.left < 0] for t in trees]))
        place = np.full(len(is_leaf), -1)
        place[is_leaf], place[splits] = ~leaf_of, np.arange(len(splits))
        self.roots: Ints = place[firsts]
        self.left: Ints = place[children[0, splits]]
        self.right: Ints = place[children[1, splits]]
        self.column: Ints = joined("column", np.int64)[splits]
        if ((self.column < 0) | (self.column >= columns)).any():
            raise UserError("the model is damaged: a split uses a feature that it does not have.")
        self.missing_left: Bools = joined("missing_left", np.bool_)[splits]
        self.threshold = self._unrounded(joined("threshold", np.float64)[splits])
        blanks = [np.zeros(len(t.left), bool) if t.blanks is None else t.blanks for t in trees]
        self.blanks: Bools = np.concatenate(blanks)[splits]
        self.sets = {
            int(place[first + node]): members
            for first, tree in zip(firsts, trees, strict=True)
            for node, members in tree.sets.items()
            if place[first + node] >= 0
        }
        self.base = base().astype(self.leaves.dtype)

    @cached_property
    def by_set(self) -> Bools:
        """Which splits go by category."""
        return np.isin(np.arange(len(self.column)), list(self.sets))

    def borders(self, splits: Ints) -> Floats:
        """Return the values of a column just after which one of these splits may change sides."""
        found = [self.threshold[splits[~self.by_set[splits]]]]
        if self.blanks[splits].any():
            low, high = self.rules.blank
            found.append(np.array([np.nextafter(low, -np.inf), high]))
        if sets := [self.sets[split] for split in splits[self.by_set[splits]].tolist()]:
            members = np.unique(np.concatenate(sets)).astype(np.float64)
            starts = np.where(members == 0, self.rules.lowest_category, members)
            found.append(self._unrounded(np.nextafter([*starts, *members + 1], -np.inf)))
        return np.unique(np.concatenate(found))

    def goes_left(self, splits: Ints, values: Floats) -> Bools:
        """Return (splits, values): where each value of a column goes at each of its splits."""
        left = values <= self.threshold[splits, None]
        if self.by_set[splits].any():
            with np.errstate(over="ignore"):
                read = values.astype(np.float32) if self.rules.float32 else values
            categories = np.where(read >= self.rules.lowest_category, np.trunc(read), -1)
            for row in np.flatnonzero(self.by_set[splits]):
                left[row] = (categories == self.sets[int(splits[row])][:, None]).any(axis=0)
        low, high = self.rules.blank
        blank = self.blanks[splits, None] & (low <= values) & (values <= high)
        return np.where(np.isnan(values) | blank, self.missing_left[splits, None], left)

    def _unrounded(self, thresholds: Floats) -> Floats:
        return largest_rounding_within(thresholds) if self.rules.float32 else thresholds


def side_by_side(forests: Sequence[Forest]) -> Forest:
    """Return one forest of several that are alike, each with columns and outputs of its own."""

    def firsts(sizes: list[int]) -> list[int]:
        return list(accumulate(sizes[:-1], initial=0))

    joined = copy(forests[0])
    splits, leaves = (firsts([len(getattr(it, n)) for it in forests]) for n in ("left", "leaves"))
    for name in ("roots", "left", "right"):
        own = zip((getattr(it, name) for it in forests), splits, leaves, strict=True)
        moved = [np.where(to < 0, to - leaf, to + split) for to, split, leaf in own]
        setattr(joined, name, np.concatenate(moved))
    for name in ("leaves", "base", "missing_left", "threshold", "blanks"):
        setattr(joined, name, np.concatenate([getattr(it, name) for it in forests]))
    columns, outputs = (
        firsts([it.columns for it in forests]),
        firsts([len(it.base) for it in forests]),
    )
    joined.column = np.concatenate([it.column + n for it, n in zip(forests, columns, strict=True)])
    joined.outputs = np.concatenate(
        [it.outputs + n for it, n in zip(forests, outputs, strict=True)]
    )
    joined.columns = sum(it.columns for it in forests)
    pairs = zip(forests, splits, strict=True)
    joined.sets = {first + split: own for it, first in pairs for split, own in it.sets.items()}
    return joined


def bitset_members(words: NDArray[Any]) -> Ints:
    """Return the places of the set bits in 32-bit words, lowest first."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def largest_rounding_within(limits: Floats) -> Floats:
    """Return for each limit the largest float64 that is at most the limit once made float32."""
    infinity = np.float32(np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        below = limits.astype(np.float32)
        below = np.where(below > limits, np.nextafter(below, -infinity), below)
        # Rounding treats infinity as the next power of two.
        ends = np.stack([below, np.nextafter(below, infinity)]).astype(np.float64)
        middle = ends.clip(-(2.0**128), 2.0**128).mean(axis=0)
        edges = np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)
    return np.where(limits == np.inf, np.inf, edges)


def _reachable_splits(roots: Ints, children: Ints, is_leaf: Bools) -> Ints:
    """Return the splits that a root leads to, tree by tree and level by level.

    A split that several others lead to comes after them all.
    """
    levels: list[Ints] = []
    level, largest = roots, np.diff(roots, append=len(is_leaf)).max()
    while len(level):
        level = level[~is_leaf[level]]
        levels.append(level := level[np.sort(np.unique(level, return_index=True)[1])])
        if len(levels) > min(largest, _MOST_DEPTH):
            raise UserError("the model is damaged: a tree leads back into itself.")
        level = children[:, level].T.ravel()
    backwards = np.concatenate(levels)[::-1]
    splits = backwards[np.sort(np.unique(backwards, return_index=True)[1])][::-1]
    return splits[np.argsort(roots.searchsorted(splits, side="right"), kind="stable")]


def _distinct(leaves: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Store equal rows of class shares once: most leaves of a grown forest are pure."""
    if leaves.shape[1] > 1:
        keys = (leaves * np.random.default_rng(0).random(leaves.shape[1])).sum(axis=1)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        if np.array_equal(leaves[firsts][inverse], leaves):
            return leaves[firsts], inverse
    return leaves, np.arange(len(leaves))
