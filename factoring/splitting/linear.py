"""Splits a linear model into the terms that each node adds up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.importers.binding import BoundModel
from thinwire.factoring.importers.estimator import Linear
from thinwire.factoring.splitting.assemble import Piece
from thinwire.factoring.splitting.crafted_rows import one_at_a_time, single_trials
from thinwire.factoring.splitting.interval_codes import share_codes
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.linear import LARGEST, Adder, SumEncoder

_MAX_CRAFTED_VALUES = 5_000_000
_FLOAT32_ERROR = 8 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class _Lookup:
    edges: Floats
    codes: Ints
    adds: Floats
    """(outputs, codes)."""


class LinearTerms:
    """A linear model and its front, as a slope and a lookup for each input.

    Both are read off by passing a few values through the real transformers.
    """

    def __init__(self, model: BoundModel, linear: Linear) -> None:
        self._model = model
        front, centres = model.front, model.typical
        trials = {i: single_trials(model, i) for i in range(len(centres))}
        columns = model.columns(trials, narrow=False)
        at_centre = columns[:, 0]
        moved = columns - at_centre[:, None]
        self.base: Floats = linear.weights @ at_centre + linear.intercepts
        self.slopes = np.zeros((len(centres), len(self.base)))
        self.fills = np.zeros(len(centres))
        self.lookups: dict[int, _Lookup] = {}

        discrete = front.looked_up | np.isin(front.sources, model.strict)
        for i, values in trials.items():
            own = front.sources == i
            measured, looked_up = np.flatnonzero(own & ~discrete), own & discrete
            rates = moved[measured, 1] / ((values[1] - values[0]) or 1.0)
            self.slopes[i] = linear.weights[:, measured] @ rates
            if rates.any():
                first = int((rates != 0).argmax())
                self.fills[i] = moved[measured[first], 2] / rates[first]
            adds = linear.weights[:, looked_up] @ moved[looked_up, 2 : len(values)]
            # What a missing value does beyond being filled in, such as raising an indicator.
            beyond = moved[measured, 2] - rates * self.fills[i]
            beyond[np.abs(beyond) <= 1e-9 * np.abs(moved[measured, 2])] = 0
            adds[:, 0] += linear.weights[:, measured] @ beyond
            if adds.any():
                self.lookups[i] = _lookup(model.label_edges(i), adds)

    def factor(
        self, pipeline: Pipeline, owned: Mapping[str | None, Sequence[int]]
    ) -> tuple[dict[str | None, Piece], Adder, dict[str, Adder]]:
        """Return the encoders, the head and the gateways' mergers."""
        pieces: dict[str | None, Piece] = {}
        mergers: dict[str, Adder] = {}
        outputs = len(self.base)
        sums = Adder(np.eye(outputs))

        def own_rows(owner: str | None) -> list[Adder]:
            """Make an owner's encoder, and return how its partial is to be added."""
            used = [i for i in owned[owner] if self.slopes[i].any() or i in self.lookups]
            if not used:
                return []
            encoder, terms = self._encoder(used)
            summed = len(terms.weights) >= outputs
            encoder = replace(encoder, adder=terms if summed else None)
            pieces[owner] = Piece(tuple(self._model.names[i] for i in used), encoder)
            return [sums if summed else terms]

        def sent_rows(node: str) -> list[Adder]:
            below = [rows for child in pipeline.inputs(node) for rows in sent_rows(child)]
            stack = own_rows(node) + below
            if sum(len(rows.weights) for rows in stack) <= outputs:
                return stack
            mergers[node] = _stacked(stack)
            return [sums]

        top = [rows for node in pipeline.inputs(None) for rows in sent_rows(node)] + own_rows(None)
        return pieces, replace(_stacked(top), base=self.base), mergers

    def allowed(self, raw: Floats, ours: Floats, theirs: Floats) -> Floats:
        """Return how far float32, here or in the library, may move each score of some rows."""
        centres = self._model.typical[:, None]
        sizes = np.where(np.abs(raw) < LARGEST, np.abs(raw), np.abs(self.fills[:, None]))
        fixed = np.abs(self.base) + sum(np.abs(t.adds).max(axis=1) for t in self.lookups.values())
        total: Floats = np.abs(self.slopes.T) @ (sizes + np.abs(centres)) + fixed[:, None]
        return _FLOAT32_ERROR * total

    def crafted_rows(self) -> Floats:
        """Return rows with one input at a time missing, zero or in each of its categories."""
        centres = self._model.typical
        trials = [np.append(single_trials(self._model, i), 0.0) for i in range(len(centres))]
        return one_at_a_time(centres[:, None], trials, _MAX_CRAFTED_VALUES // len(centres))

    def _encoder(self, used: list[int]) -> tuple[SumEncoder, Adder]:
        measured = [i for i in used if self.slopes[i].any()]
        lookups = {i: self.lookups[i] for i in used if i in self.lookups}
        encoder = SumEncoder(
            measured=np.searchsorted(used, measured),
            centres=self._model.typical[measured],
            fills=self.fills[measured],
            coded=np.searchsorted(used, list(lookups)),
            coder=IntervalEncoder(
                tuple(lookup.edges for lookup in lookups.values()),
                tuple(lookup.codes for lookup in lookups.values()),
            ),
            adder=None,
        )
        weights = np.concatenate([self.slopes[measured], np.zeros((len(lookups), len(self.base)))])
        adds = tuple(lookup.adds for lookup in lookups.values())
        return encoder, Adder(weights, tuple(range(len(measured), len(weights))), adds)


def _lookup(edges: Floats, adds: Floats) -> _Lookup:
    """Give one code to all of `trial_values(edges)` that add the same."""
    edges, codes, firsts = share_codes(edges, adds.T + 0.0)
    return _Lookup(edges, codes, adds[:, firsts])


def _stacked(stack: Sequence[Adder]) -> Adder:
    if not stack:
        raise UserError("all of the model's weights are zero, so it predicts a constant.")
    firsts = np.cumsum([0, *(len(rows.weights) for rows in stack)]).tolist()
    return Adder(
        np.concatenate([rows.weights for rows in stack]),
        tuple(
            first + row
            for first, rows in zip(firsts, stack, strict=False)
            for row in rows.lookup_rows
        ),
        tuple(lookup for rows in stack for lookup in rows.lookups),
    )
