"""Rows made to test a model: one input at a time, or on both sides of a forest's splits."""

from collections.abc import Sequence

import numpy as np

from thinwire.factoring.importers.binding import BoundModel
from thinwire.factoring.measure import spread
from thinwire.factoring.splitting.interval_codes import trial_values
from thinwire.factoring.splitting.trees import CodedForest
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.models.linear import LARGEST

_ROWS_A_SPLIT = 8
_MAX_SPLITS = 20_000
_MAX_TRIALS = 24


def single_trials(model: BoundModel, i: int) -> Floats:
    """Return an input's centre, a value away from it, a missing value and each category."""
    centre, edges = model.typical[i], model.label_edges(i)
    if len(edges):
        away = edges[-1] if edges[-1] != centre else edges[min(1, len(edges) - 1)]
    else:
        values = model.inputs[i].values
        away = centre + max(np.abs(values[np.abs(values) < LARGEST]).max(initial=0), 1.0)
    return np.concatenate([[centre, away], trial_values(edges)])


def one_at_a_time(bases: Floats, trials: Sequence[Floats], most_rows: int) -> Floats:
    """Return (inputs, rows) of `bases`, each with one input set to one of its trials."""
    inputs = np.arange(len(trials)).repeat([len(values) for values in trials])
    chosen = spread(len(inputs), most_rows)
    rows = bases[:, np.random.default_rng(0).integers(bases.shape[1], size=len(chosen))]
    rows[inputs[chosen], np.arange(len(chosen))] = np.concatenate(trials)[chosen]
    return rows


def craft(coded: CodedForest, data: Floats, most_rows: int) -> tuple[Floats, int, int]:
    """Return (inputs, rows), how many distinct thresholds there are, and how many the rows test.

    Each row starts as a row of `data`, and is changed only as far as its path requires.
    """
    chosen, thresholds = _choose(coded, min(most_rows // _ROWS_A_SPLIT, _MAX_SPLITS))
    bases = data[:, np.random.default_rng(0).integers(data.shape[1], size=len(chosen))]
    paths = _Paths(coded)
    trials, reached = [], 0
    for place, split in enumerate(chosen.tolist()):
        reached += paths.lead_to(split, bases[:, place])
        trials.append(_trials(coded, split, place))
    counts = [len(values) for values in trials]
    rows = bases.repeat(counts, axis=1)
    rows[coded.inputs[chosen].repeat(counts), np.arange(rows.shape[1])] = np.concatenate(trials)
    return rows, thresholds, reached


def _choose(coded: CodedForest, most: int) -> tuple[Ints, int]:
    """Return a split for each distinct threshold, or for a sample of them."""
    forest = coded.forest
    # No two sets of categories count as the same.
    limits = np.where(forest.by_set, np.arange(len(forest.column)), forest.threshold)
    firsts = np.unique(
        2 * forest.column + forest.by_set + 1j * limits.clip(-1e308, 1e308), return_index=True
    )[1]
    return firsts[spread(len(firsts), max(most, 1))], len(firsts)


def _trials(coded: CodedForest, split: int, turn: int) -> Floats:
    """Return the values to try at a split."""
    i, edge = int(coded.inputs[split]), coded.edge[split]
    special = [np.nan, (0.0, np.inf, -np.inf)[turn % 3]]
    if not np.isfinite(edge):
        edges = coded.codings[i].edges
        values = trial_values(edges)
        if i in coded.model.categories:
            values = np.append(np.arange(len(coded.model.categories[i]) + 1.0), np.nan)
        else:
            values = np.concatenate([values, np.nextafter(edges, np.inf), edges.round(), special])
        return np.roll(values, -turn * _MAX_TRIALS)[:_MAX_TRIALS]
    with np.errstate(over="ignore"):
        narrow = np.float32(edge)
        ends = np.array([-np.inf, np.inf])
        near = [*np.nextafter(edge, ends), *np.nextafter(narrow, ends.astype(np.float32))]
    return np.array([edge, narrow, *near, *special], np.float64)


class _Paths:
    """Works out which codes lead to a split. A set of codes is the bits of an integer."""

    def __init__(self, coded: CodedForest) -> None:
        forest = coded.forest
        self._coded = coded
        parents = np.full(len(forest.left), -1)
        for children in (forest.left, forest.right):
            parents[children[children >= 0]] = np.flatnonzero(children >= 0)
        hits = np.where(coded.flipped, forest.right, forest.left)
        # A memoryview gives plain integers, several times faster than an array gives its own.
        arrays = (parents, hits, coded.inputs, coded.bounds, coded.low, coded.high)
        self._views = [np.ascontiguousarray(array, np.int64).data for array in arrays]
        self._values = {}
        for i, coding in coded.codings.items():
            codes = np.concatenate([[0], coding.codes])
            self._values[i] = trial_values(coding.edges)[np.unique(codes, return_index=True)[1]]

    def lead_to(self, split: int, row: Floats) -> bool:
        """Change `row` so that it reaches a split. Return whether any row can."""
        parents, hits, inputs, bounds, low, high = self._views
        allowed: dict[int, int] = {}
        while (parent := parents[split]) >= 0:
            inside, i = 0, inputs[parent]
            for k in range(bounds[parent], bounds[parent + 1]):
                inside |= (2 << high[k]) - (1 << low[k])
            codes = allowed[i] if i in allowed else (1 << len(self._values[i])) - 1
            allowed[i] = codes & inside if hits[parent] == split else codes ^ (codes & inside)
            split = parent
        for i, codes in allowed.items():
            coding = self._coded.codings[i]
            own = 0 if np.isnan(row[i]) else int(coding.codes[coding.edges.searchsorted(row[i])])
            if codes and not codes >> own & 1:
                row[i] = self._values[i][codes.bit_length() - 1]
        return all(allowed.values())
