"""Splits a tree model: devices send interval codes, and the head tests ranges of codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.factoring.importers.binding import BoundModel
from thinwire.factoring.importers.forest import Forest
from thinwire.factoring.splitting.assemble import Piece
from thinwire.factoring.splitting.interval_codes import share_codes, trial_values
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.trees import TreeHead

_SIGN = np.int64(-(2**63))


@dataclass(frozen=True)
class _Coding:
    """One input's codes, and the ranges of them that each of its splits tests for."""

    edges: Floats
    codes: Ints
    splits: Ints
    """One entry for each range, so a split that needs several is repeated."""
    low: Ints
    high: Ints
    flipped: Ints
    """The splits whose ranges go right."""


class CodedForest:
    """A forest whose splits are tests of codes."""

    def __init__(self, model: BoundModel, forest: Forest) -> None:
        self.model, self.forest = model, forest
        self.inputs: Ints = model.front.sources[forest.column]
        """The input that each split reads."""
        self.edge: Floats = np.full(len(forest.column), np.nan)
        """Each split's threshold as a raw value. NaN where it has no single one."""
        self.codings = self._code_inputs()
        if not self.codings:
            raise UserError("the model has no splits, so it predicts a constant. Retrain it.")
        codings = self.codings.values()
        splits = np.concatenate([coding.splits for coding in codings])
        order = np.argsort(splits, kind="stable")
        self.low = np.concatenate([coding.low for coding in codings])[order]
        self.high = np.concatenate([coding.high for coding in codings])[order]
        self.bounds = np.concatenate([[0], np.bincount(splits).cumsum()])
        """Split `s` has the ranges from `bounds[s]` up to `bounds[s + 1]`."""
        self.flipped = np.zeros(len(forest.column), bool)
        self.flipped[np.concatenate([coding.flipped for coding in codings])] = True

    def factor(
        self, owned: Mapping[str | None, Sequence[int]]
    ) -> tuple[dict[str | None, Piece], TreeHead]:
        """Return the encoders and head, given each node's inputs in stacking order."""
        pieces, stacked = {}, []
        for owner, inputs in owned.items():
            if used := [i for i in inputs if i in self.codings]:
                encoder = IntervalEncoder(
                    tuple(self.codings[i].edges for i in used),
                    tuple(self.codings[i].codes for i in used),
                )
                pieces[owner] = Piece(tuple(self.model.names[i] for i in used), encoder)
                stacked += used
        column_of = np.zeros(len(self.model.inputs), np.int64)
        column_of[stacked] = np.arange(len(stacked))
        return pieces, self._head(column_of[self.inputs])

    def _head(self, columns: Ints) -> TreeHead:
        """Make each split a chain of nodes, one for each range: a miss goes on to the next."""
        forest, counts = self.forest, np.diff(self.bounds)

        def moved(targets: Ints) -> Ints:
            return np.where(targets < 0, targets, self.bounds[targets.clip(0)])

        hit = moved(np.where(self.flipped, forest.right, forest.left))
        miss = np.arange(1, len(self.low) + 1)
        miss[self.bounds[1:] - 1] = moved(np.where(self.flipped, forest.left, forest.right))
        return TreeHead(
            roots=moved(forest.roots).astype(np.int32),
            column=columns.repeat(counts).astype(np.int32),
            low=self.low.astype(np.uint32),
            high=self.high.astype(np.uint32),
            left=hit.repeat(counts).astype(np.int32),
            right=miss.astype(np.int32),
            leaves=forest.leaves,
            outputs=forest.outputs.astype(np.int32),
            base=forest.base,
            divisor=forest.divisor,
        )

    def _code_inputs(self) -> dict[int, _Coding]:
        model, forest, front = self.model, self.forest, self.model.front
        by_column = _groups(forest.column)
        borders = {c: forest.borders(s) for c, s in by_column.items() if not front.looked_up[c]}
        raw = _raw_borders(model, borders) if front.transforms else borders
        irregular = front.looked_up[forest.column] | forest.by_set | forest.blanks
        columns_of: dict[int, list[int]] = {}
        for column, splits in by_column.items():
            columns_of.setdefault(int(front.sources[column]), []).append(column)
            if column in borders:
                plain = splits[~forest.by_set[splits]]
                self.edge[plain] = raw[column][
                    borders[column].searchsorted(forest.threshold[plain])
                ]

        edges, trials = {}, {}
        for i, columns in columns_of.items():
            found = np.unique(np.concatenate([raw.get(c, model.label_edges(i)) for c in columns]))
            edges[i] = found[found < np.inf]
            trials[i] = trial_values(edges[i])
            if front.transforms and not model.takes_infinity:
                trials[i] = trials[i].clip(-_reach(model), _reach(model))
            if not any(irregular[by_column[c]].any() for c in columns):
                trials[i] = trials[i][:1]
        values = model.columns(trials)

        codings = {}
        for i, columns in columns_of.items():
            splits = np.concatenate([by_column[c] for c in columns])
            tried = len(trials[i])
            left = np.concatenate(
                [forest.goes_left(by_column[c], values[c, :tried]) for c in columns]
            )
            if tried == 1:
                codings[i] = _code_in_order(edges[i], splits, self.edge[splits], left[:, 0])
            else:
                codings[i] = _code_by_trial(edges[i], splits, left)
        return codings


def _code_in_order(edges: Floats, splits: Ints, thresholds: Floats, missing_left: Bools) -> _Coding:
    """Code an input that is only compared with thresholds: each split is one range from below."""
    codes = np.arange(1, len(edges) + 2)
    low, high = np.where(missing_left, 0, 1), codes[edges.searchsorted(thresholds)]
    return _Coding(edges, codes, splits, low, high, splits[:0])


def _code_by_trial(edges: Floats, splits: Ints, left: Bools) -> _Coding:
    """Code any input, from where each of `trial_values(edges)` goes at each split."""
    edges, codes, firsts = share_codes(edges, np.packbits(left, axis=0).T)
    inside = left[:, firsts]
    # Where both ends go left, the other side has one range fewer. No side may be empty.
    flip = np.where(inside[:, 0] & inside[:, -1], ~inside.all(axis=1), ~inside.any(axis=1))
    steps = np.diff((inside ^ flip[:, None]).astype(np.int8), prepend=0, append=0)
    rows, low = np.nonzero(steps > 0)
    high = np.nonzero(steps < 0)[1] - 1
    return _Coding(edges, codes, splits[rows], low, high, splits[flip])


def _groups(keys: Ints) -> dict[int, Ints]:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def _reach(model: BoundModel) -> float:
    """A value beyond every threshold that does not yet overflow in a scaler."""
    return max(1e24, 1e6 * float(np.abs(model.typical).max()))


def _raw_borders(model: BoundModel, borders: Mapping[int, Floats]) -> dict[int, Floats]:
    """Find for each border of a column the largest raw value that stays within it.

    Inverting a scaler by algebra is off by a rounding or two. Bisecting on the bits of the raw
    value, through the real transformers, is exact.
    """
    if not borders:
        return {}
    sources = model.front.sources
    places, filled = {}, dict.fromkeys(sources[list(borders)].tolist(), 0)
    for column, limits in borders.items():
        i = int(sources[column])
        places[column] = slice(filled[i], filled[i] + len(limits))
        filled[i] += len(limits)
    row_of = {i: row for row, i in enumerate(filled)}
    shape = (len(filled), max(filled.values()))

    def within(ranks: Ints) -> Bools:
        values = model.columns(dict(zip(filled, _from_rank(ranks), strict=True)))
        result = np.zeros(shape, bool)
        for column, place in places.items():
            result[row_of[int(sources[column])], place] = values[column, place] <= borders[column]
        return result

    top = np.float64(_reach(model)).view(np.int64)
    low, high = np.full(shape, -top), np.full(shape, top)
    never, always = ~within(low), within(high)
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        inside = within(middle)
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    found = np.select([never, always], [-np.inf, np.inf], _from_rank(low))
    # LightGBM sets missing values apart with a threshold of 1e300, which only infinity passes.
    return {
        column: np.where(
            borders[column] > _reach(model),
            borders[column],
            found[row_of[int(sources[column])], place],
        )
        for column, place in places.items()
    }


def _from_rank(ranks: Ints) -> Floats:
    """Return the floats that lie so many representable steps from zero."""
    return np.where(ranks < 0, -ranks | _SIGN, ranks).view(np.float64)
