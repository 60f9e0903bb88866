"""Runs a model whole in the cloud: devices send the features that it uses, without loss."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np

from thinwire.factoring.importers.binding import BoundModel
from thinwire.factoring.importers.estimator import Whole, complaint
from thinwire.factoring.splitting.assemble import Piece
from thinwire.factoring.splitting.crafted_rows import one_at_a_time, single_trials
from thinwire.factoring.splitting.resolution import cheapest_grid, encoder_of, text_grid
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.grid import FloatEncoder, GridEncoder
from thinwire.operators.models.output import Output, Scores
from thinwire.operators.models.whole import Lookup, Preparation, WholeGraph, WholeHead

MOST_ROWS = 5000
"""Neighbours and kernels are slow, so no more rows of each kind are checked."""
TOLERANCE = 1e-4
"""Of the scores' spread, or of a score's distance from their middle. An offset earns no more."""
FLOAT32_ROUNDING = 1e-6
"""Of the score itself, since most graphs compute in float32."""
MOST_BORDERLINE = 0.01
"""The share of rows that may differ because the library's own answer is about to jump there."""

_CHANCE_SPREAD = 0.5
_NUDGE = 1e-4
"""In deviations of each feature."""
_NUDGES = 32
_GAPS = (np.nan,) * 4

_Encoders: TypeAlias = list[GridEncoder | FloatEncoder]


class WholeModel:
    """A model whose graph takes columns that are each made of one feature."""

    def __init__(self, model: BoundModel, whole: Whole, data: Floats) -> None:
        self._model, self._whole = model, whole
        self._data = np.where(np.isinf(data), np.nan, data)
        self._theirs = model.scores(self._data)
        if not np.isfinite(self._theirs).all():
            raise UserError("the model's answer is not a finite number for some rows of the data.")
        output = model.estimator.output
        scales = map(_scale, output.each, output.parted(self._theirs))
        self._middles, self._spreads = np.concatenate(list(scales), axis=1)
        self._labelled = sorted(model.categories.keys() | model.front.labels.keys())
        self.borderline = 0
        """How many of the rows given to `allowed` needed the nudges."""

    def factor(
        self, owned: Mapping[str | None, Sequence[int]], as_floats: bool = False
    ) -> tuple[dict[str | None, Piece], WholeHead]:
        """Return the first encoders and head that match the library, or else the closest.

        A teacher takes its features `as_floats`, which need no coding tables.
        """
        sources, names = set(self._model.front.sources.tolist()), self._model.names
        used = {owner: [i for i in own if i in sources] for owner, own in owned.items()}
        used = {owner: own for owner, own in used.items() if own}
        groups, tried = list(used.values()), []
        preparation = self._preparation(stacked := list(chain(*groups)))
        # Converters often ignore what a model does with NaN, which matters only if it met any.
        if not self._bears_gaps(preparation, stacked):
            self._model.fill_unless_met()
            preparation = self._preparation(stacked)
        for encoders in self._floats(groups) if as_floats else self._grids(groups):
            pairs = zip(encoders, groups, strict=True)
            sent = np.concatenate([encoder.encode(self._data[own]) for encoder, own in pairs])
            for graph in self._whole.graphs:
                head = WholeHead(tuple(encoders), preparation, graph, _blank(graph, preparation))
                tried.append((len(self._wrong(head.scores(sent), self._theirs)), head))
                if not tried[-1][0]:
                    break
            if not tried[-1][0]:
                break
        _, head = min(tried, key=lambda it: it[0])
        return {
            owner: Piece(tuple(names[i] for i in own), encoder)
            for (owner, own), encoder in zip(used.items(), head.encoders, strict=True)
        }, head

    def allowed(self, rows: Floats, ours: Floats, theirs: Floats) -> Floats:
        """Return how far each score may be from the library's.

        Rounding can tip a label or a neighbour. So on a few rows a score may be anything that the
        library gives when the features are nudged.
        """
        allowed, wrong = self._rounding(theirs), self._wrong(ours, theirs)
        if 0 < len(wrong) <= max(MOST_BORDERLINE * rows.shape[1], 1):
            nudged = rows[:, wrong].repeat(_NUDGES, axis=1)
            signs = np.random.default_rng(0).choice([-_NUDGE, _NUDGE], nudged.shape)
            scores = self._model.scores(nudged + signs * self._deviations()[:, None])
            moves = scores.reshape(len(theirs), len(wrong), _NUDGES) - theirs[:, wrong, None]
            allowed[:, wrong] += np.abs(moves).max(axis=2)
            self.borderline += len(wrong)
        return allowed

    def crafted_rows(self) -> Floats:
        """Return rows of the data with one input missing, or in each of its categories."""
        model = self._model
        trials = [np.append(_GAPS, model.every_category(i)) for i in range(len(model.names))]
        return one_at_a_time(self._data, trials, MOST_ROWS)

    def _bears_gaps(self, preparation: Preparation, stacked: list[int]) -> bool:
        """Whether the graphs treat missing values as the library does."""
        rows = np.hstack([self.crafted_rows(), np.full((len(self._data), 1), np.nan)])
        if not np.isnan(columns := preparation.apply(rows[stacked])).any():
            return True
        try:
            ours = self._whole.graphs[0].run(columns)
        except Exception:  # onnxruntime's have no base of their own.
            return False
        return not len(self._wrong(ours, self._model.scores(rows)))

    def _rounding(self, theirs: Floats) -> Floats:
        reach = np.maximum(np.abs(theirs - self._middles), self._spreads)
        return np.asarray(TOLERANCE * reach + FLOAT32_ROUNDING * np.abs(theirs))

    def _wrong(self, ours: Floats, theirs: Floats) -> Ints:
        return np.flatnonzero(~(np.abs(ours - theirs) <= self._rounding(theirs)).all(axis=0))

    def _deviations(self) -> Floats:
        model = self._model
        distances = np.nan_to_num(self._data - model.typical[:, None])
        deviations: Floats = np.sqrt(np.square(distances).mean(axis=1))
        deviations[self._labelled] = 0
        return deviations

    def _floats(self, groups: list[list[int]]) -> Iterator[_Encoders]:
        centres = self._model.typical.copy()
        centres[self._labelled] = 0
        yield [FloatEncoder(centres[own]) for own in groups]

    def _grids(self, groups: list[list[int]]) -> Iterator[_Encoders]:
        """Yield encoders that keep float64 where it costs next to nothing, and then everywhere."""
        model, cheap, exact = self._model, {}, {}
        for i in chain(*groups):
            given = model.inputs[i]
            if i in model.categories:
                cheap[i] = exact[i] = text_grid(len(model.categories[i]))
                continue
            double = self._whole.reads_doubles and not given.float32
            cheap[i] = exact[i] = cheapest_grid(given.values, double)
            if double and not exact[i].points:
                cheap[i] = cheapest_grid(given.values, False)
        for grids in [cheap] if exact == cheap else [cheap, exact]:
            yield [encoder_of([grids[i] for i in own]) for own in groups]

    def _preparation(self, stacked: list[int]) -> Preparation:
        """Read the front off by passing a few values through the real transformers."""
        model, front = self._model, self._model.front
        trials = {i: single_trials(model, i) for i in stacked}
        columns = model.columns(trials, narrow=False)
        centres, aways = np.array([trials[i][:2] for i in front.sources.tolist()]).T
        slopes = (columns[:, 1] - columns[:, 0]) / np.where(aways == centres, 1, aways - centres)
        discrete = front.looked_up | np.isin(front.sources, model.strict)
        lookups = []
        for place, i in enumerate(stacked):
            if len(own := np.flatnonzero(discrete & (front.sources == i))):
                values = columns[own, 2 : len(trials[i])]
                lookups.append(Lookup(place, model.label_edges(i), own, values))
        places = np.zeros(len(model.names), np.int64)
        places[stacked] = np.arange(len(stacked))
        intercepts = columns[:, 0] - slopes * centres
        return Preparation(places[front.sources], slopes, intercepts, columns[:, 2], tuple(lookups))


def _scale(output: Output, scores: Scores) -> Floats:
    """Return the (2, outputs, 1) middle and spread of one target's scores.

    They come from the quartiles of the distinct values, which neither a few wild scores nor many
    equal ones can sway. Probabilities have a scale of their own.
    """
    low, middle, high = np.quantile(np.unique(scores), [0.25, 0.5, 0.75])
    are_chances = output.classes and not output.detects and 0 <= scores.min() <= scores.max() <= 1
    scale = (0.0, _CHANCE_SPREAD) if are_chances else (middle, high - low)
    return np.tile(np.reshape(scale, (2, 1, 1)), (1, len(scores), 1))


def _blank(graph: WholeGraph, preparation: Preparation) -> Floats:
    try:
        if np.isfinite(scores := graph.run(preparation.nothing)).all():
            return scores
        fault = "its scores are not numbers"
    except Exception as error:  # onnxruntime's have no base of their own.
        fault = complaint(error)
    raise UserError(
        f"the model's graph has no answer for missing values ({fault}), so it could not bear a "
        "silent device. Begin its Pipeline with a SimpleImputer."
    )
