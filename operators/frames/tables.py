"""The static probabilities with which a node's codes are range coded, and how they are learnt.

A frame's first tick codes each column's position, given the column before it. Later ticks code
the step from the column's last code, given that code, its last step and how much all columns
have moved of late. docs/formats/frames.md defines each of these.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.frames import coder
from thinwire.operators.frames.coder import LAST_SLOT, LEVELS, MOTIONS, NEIGHBOURS, STILL, UNMOVED

MAX_ALPHABET = 1 << 32
POSITION_BITS = 8

_MAX_BOUNDS = 1 << 21
"""Beyond the rows that every column needs, tables stop growing at 4 MB."""
_LEARNING_TICKS = 32
"""Rows are learnt from as if in frames this long."""
_PRIOR_WEIGHT = 40
_MIN_SAVING_BITS = 0.5
"""What a context must save on the training rows, for each token, to get a row of its own."""


@dataclass(frozen=True, eq=False)
class Tables:
    """Coding tables for the columns of one node's partials."""

    alphabets: Ints
    medium: Ints
    large: Ints
    """For each column, the least sizes of step that count as medium and as large."""
    levels: Ints
    """The least activity of each level but the lowest."""
    rows: NDArray[np.uint32]
    """For each context of each column, where its row begins in `bounds`."""
    bounds: NDArray[np.uint16]
    """Rows that give the last of 65,536 slots that each token takes. Each ends in 65,535."""

    kernels = (coder.encode, coder.decode)

    def __post_init__(self) -> None:
        # The coder checks no index, and tables come from a file.
        width = len(self.alphabets)
        for name, kind, length in (
            *((name, np.int64, width) for name in ("alphabets", "medium", "large")),
            ("levels", np.int64, LEVELS - 1),
            ("rows", np.uint32, len(self.rows)),
            ("bounds", np.uint16, len(self.bounds)),
        ):
            if (array := getattr(self, name)).dtype != kind or array.shape != (length,):
                raise ValueError(f"coding tables: expected {length} {kind.__name__} for {name}")
        if ((self.alphabets < 1) | (self.alphabets > MAX_ALPHABET)).any():
            raise ValueError(f"coding tables: expected alphabets of 1 to {MAX_ALPHABET} codes")

        ends = np.flatnonzero(self.bounds == LAST_SLOT) + 1
        lengths = np.diff(ends, prepend=0)
        length_at = np.zeros(len(self.bounds) + 1, np.uint16)
        length_at[ends - lengths] = np.minimum(lengths, LAST_SLOT)
        positions = _positions(self.alphabets)
        tokens = np.column_stack([positions, _step_tokens(self.alphabets)]).astype(np.uint16)
        contexts = np.column_stack([np.full(width, NEIGHBOURS), positions * MOTIONS * LEVELS])
        if (
            len(self.rows) != contexts.sum()
            or self.rows.max(initial=0) > len(self.bounds)
            or (length_at[self.rows] != tokens.ravel().repeat(contexts.ravel())).any()
            or ((self.bounds[1:] <= self.bounds[:-1]) & (self.bounds[:-1] != LAST_SLOT)).any()
        ):
            raise ValueError("coding tables: a context lacks a rising row with all its tokens")

    @property
    def nbytes(self) -> int:
        """The room that the tables take on a device."""
        return self.rows.nbytes + self.bounds.nbytes

    def model(self) -> coder.CodingModel:
        """Return the tables as the compiled coder takes them."""
        contexts = NEIGHBOURS + _positions(self.alphabets) * MOTIONS * LEVELS
        columns = (self.alphabets, _shifts(self.alphabets), contexts.cumsum() - contexts)
        bounds = np.pad(self.bounds, (1, coder.SPARE_BOUNDS), constant_values=LAST_SLOT)
        arrays = (*columns, self.medium, self.large, self.levels, self.rows + 1, bounds)
        return coder.CodingModel(*(np.require(array, requirements=("C", "W")) for array in arrays))


def learn_tables(partials: Partials, alphabets: Ints, starts: Bools) -> Tables:
    """Learn tables from (width, ticks) codes. Codes that never occur stay codable.

    `starts` marks the ticks that do not follow the one before.
    """
    alphabets = np.asarray(alphabets, np.int64)
    width, ticks = partials.shape
    if ticks and (partials.max(axis=1) >= alphabets).any():
        raise ValueError("a code lies outside its column's alphabet")
    index = np.arange(ticks)
    since_start = index - np.maximum.accumulate(np.where(starts, index, 0))
    follows = np.flatnonzero(since_start)

    edges = np.empty((2, width), np.int64)
    motions = np.full((width, ticks), STILL, np.int8)
    for column, codes in enumerate(partials):
        steps = _steps(codes, follows, alphabets[column])
        sizes = np.abs(steps)
        medium, large = edges[:, column] = _edges(sizes[sizes > 0], (0.55, 0.65))
        motions[column, follows] += np.sign(steps) * (1 + (sizes >= medium) + (sizes >= large))

    age = since_start % _LEARNING_TICKS
    stirred = np.abs(motions - STILL).sum(axis=0) * coder.ACTIVITY_SCALE // max(width, 1)
    activity = np.zeros(ticks, np.int64)
    for now in range(1, _LEARNING_TICKS):
        at = np.flatnonzero(age == now)
        activity[at] = (activity[at - 1] * 3 >> 2) + stirred[at]
    levels = _edges(activity[age > 0], (1 / 4, 1 / 3, 1 / 2))
    level = np.searchsorted(levels, activity[follows - 1], "right")
    settled = age[follows - 1] > 0

    rows, bounds, used = [np.empty(0, np.int64)], [np.empty(0, np.uint16)], 0
    for column, shift in enumerate(_shifts(alphabets)):
        codes, alphabet = partials[column].astype(np.int64), alphabets[column]
        before = partials[column - 1].astype(np.int64) * (NEIGHBOURS - 1) // alphabets[column - 1]
        first = _count((NEIGHBOURS, _positions(alphabet)), before, codes >> shift)
        if not column:
            first[0], first[1:] = first.sum(axis=0), 0

        position, token = codes[follows - 1] >> shift, _token(_steps(codes, follows, alphabet))
        # A wide column has many tokens, and most of its positions never occur.
        occurs = np.bincount(position, minlength=_positions(alphabet)) > 0
        position = (occurs.cumsum() - 1)[position]
        shape = (int(occurs.sum()), MOTIONS, LEVELS, _step_tokens(alphabet))
        seen = (position, motions[column, follows - 1], level, token)
        later = _count(shape, *(values[settled] for values in seen))
        # Any tick may turn out to be the second of a frame.
        later[:, UNMOVED, 0] = _count((shape[0], shape[-1]), position, token)

        room = _MAX_BOUNDS // width
        kinds = _first_rows(first, room // 4), _step_rows(later, occurs, room * 3 // 4)
        for chances, choice in kinds:
            rows.append(used + choice * chances.shape[1])
            bounds.append(_bounds(chances).ravel())
            used += chances.size
    flat_rows = np.concatenate(rows).astype(np.uint32)
    return Tables(alphabets, edges[0], edges[1], levels, flat_rows, np.concatenate(bounds))


def _bit_length(numbers: Any) -> Any:
    return np.frexp(numbers)[1].astype(np.int64)


def _shifts(alphabets: Any) -> Any:
    return np.maximum(_bit_length(alphabets - 1) - POSITION_BITS, 0)


def _positions(alphabets: Any) -> Any:
    return ((alphabets - 1) >> _shifts(alphabets)) + 1


def _token(steps: Any) -> Any:
    sizes = np.abs(steps)
    bits = _bit_length(sizes // coder.EXACT_SIZES)
    return 2 * (8 * bits + (sizes >> bits)) - (steps > 0)


def _step_tokens(alphabets: Any) -> Any:
    return np.maximum(_token(alphabets // 2), _token(-((alphabets - 1) // 2))) + 1


def _steps(codes: NDArray[Any], follows: Ints, alphabet: int) -> Ints:
    """Return the shortest way round the alphabet to each following code."""
    steps: Ints = codes[follows].astype(np.int64) - codes[follows - 1]
    steps[2 * steps <= -alphabet] += alphabet
    steps[2 * steps > alphabet] -= alphabet
    return steps


def _edges(values: Ints, shares: tuple[float, ...]) -> Ints:
    """Return rising edges, each above the given share of the values that the last one left."""
    edges = [1]
    for share in shares:
        edges.append(int(np.quantile(values, share)) + 1 if len(values) else edges[-1] + 1)
        values = values[values >= edges[-1]]
    return np.array(edges[1:], np.int64)


def _count(shape: tuple[int, ...], *indices: NDArray[Any]) -> Floats:
    cells = np.ravel_multi_index(indices, shape)
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape).astype(np.float64)


def _blend(counts: Floats, prior: Floats, weight: float = _PRIOR_WEIGHT) -> Floats:
    blended = counts + weight * prior / prior.sum(axis=-1, keepdims=True)
    chances: Floats = blended / blended.sum(axis=-1, keepdims=True)
    return chances


def _first_rows(counts: Floats, room: int) -> tuple[Floats, Ints]:
    """Return the rows for a first tick, and the row of each context."""
    # Neighbouring ticks are alike, so they are worth far fewer independent ones.
    counts = counts / 8
    overall = _blend(counts.sum(axis=0), np.ones(counts.shape[1]), counts.shape[1] / 2)
    return _choose(counts, _blend(counts, overall), overall[None], np.zeros(len(counts), int), room)


def _step_rows(counts: Floats, occurs: Bools, room: int) -> tuple[Floats, Ints]:
    """As `_first_rows`, for counts by (position that `occurs`, motion, level, token)."""
    positions, tokens = len(occurs), counts.shape[-1]
    overall = _blend(counts[:, UNMOVED, 0].sum(axis=0), 1 / np.arange(1, tokens + 1), 4)
    by_motion = _blend(counts.sum(axis=(0, 2), keepdims=True), overall)
    by_level = _blend(counts.sum(axis=0, keepdims=True), by_motion)
    # A rare context borrows from its position: which steps land on wide intervals from there.
    expected = (counts.sum(axis=3, keepdims=True) * by_level).sum(axis=(1, 2), keepdims=True)
    pull = (counts.sum(axis=(1, 2), keepdims=True) + 3) / (expected + 3)
    own = _blend(counts, by_level * pull, 2 * _PRIOR_WEIGHT)
    fallback = np.tile(np.arange(MOTIONS * LEVELS), positions)
    counts, own, by_level = (rows.reshape(-1, tokens) for rows in (counts, own, by_level))
    chances, chosen = _choose(counts, own, by_level, fallback[: len(counts)], room)
    fallback.reshape(positions, -1)[occurs] = chosen.reshape(-1, MOTIONS * LEVELS)
    return chances, fallback


def _choose(
    counts: Floats, own: Floats, shared: Floats, fallback: Ints, room: int
) -> tuple[Floats, Ints]:
    """Give their `own` row to the contexts that gain most by it, and the rest a `shared` one."""
    tokens = counts.shape[1]
    saving = (counts * np.log2(own / shared[fallback])).sum(axis=1)
    best = np.argsort(-saving, kind="stable")[: room // tokens]
    best = np.sort(best[saving[best] > _MIN_SAVING_BITS * tokens])
    choice = fallback.copy()
    choice[best] = len(shared) + np.arange(len(best))
    return np.concatenate([shared, own[best]]), choice


def _bounds(chances: Floats) -> NDArray[np.uint16]:
    """Share out the slots, at least one to each token."""
    tokens = chances.shape[1]
    spare = np.rint(chances.cumsum(axis=1) * (LAST_SLOT + 1 - tokens))
    bounds: NDArray[np.uint16] = (spare + np.arange(tokens)).astype(np.uint16)
    return bounds
