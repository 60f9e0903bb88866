"""Several targets' models on one set of frames.

Nodes send the union of what the models need. A `View` takes from the union the partials that one
model's own nodes would have sent, so each model's mergers and head run unchanged.

A frame holds either codes or floats. Where some models need codes, the floats of the others travel
as their bits, in columns of `FLOAT_CODES` codes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.models.interfaces import (
    FLOAT_CODES,
    Encoder,
    Head,
    Merger,
    Outcome,
    floats_of,
)
from thinwire.operators.models.linear import LARGEST
from thinwire.operators.models.output import Output, Scores

MISSING_DISTANCE = 4 * LARGEST
"""What shared terms hold for a missing value, since each linear model fills in its own."""


@dataclass(frozen=True, eq=False)
class PlainView:
    """Columns that are sent as the model takes them."""

    rows: Ints
    kind: str
    """Their numpy type."""

    def take(self, stacked: Partials) -> Partials:
        own = stacked[self.rows]
        return floats_of(own) if self.kind == "float32" else own.astype(self.kind)


@dataclass(frozen=True, eq=False)
class IntervalView:
    """A model's own intervals, each of which is one or more of those that are sent."""

    rows: Ints
    lookups: tuple[Partials, ...]
    """For each row, the model's code for each code that is sent."""

    def take(self, stacked: Partials) -> Partials:
        own = np.empty((len(self.rows), stacked.shape[1]), self.lookups[0].dtype)
        for codes, row, lookup in zip(own, self.rows.tolist(), self.lookups, strict=True):
            lookup.take(stacked[row], out=codes, mode="clip")
        return own


@dataclass(frozen=True, eq=False)
class DistanceView:
    """A linear model's distances from its own centres, given those from the shared ones."""

    rows: Ints
    shifts: Floats
    fills: Floats

    def take(self, stacked: Partials) -> Partials:
        sent = floats_of(stacked[self.rows])
        is_known = sent < MISSING_DISTANCE / 2
        return np.where(is_known, sent + self.shifts[:, None], self.fills[:, None])


@dataclass(frozen=True, eq=False)
class StackedView:
    """Views one above another, and then any step that a node has left for later."""

    views: tuple["View", ...]
    merger: Merger | None = None

    def take(self, stacked: Partials) -> Partials:
        own = np.concatenate([view.take(stacked) for view in self.views])
        return self.merger.merge(own) if self.merger else own


View: TypeAlias = PlainView | IntervalView | DistanceView | StackedView


@dataclass(frozen=True, eq=False)
class SharedEncoder:
    """Encoders of different families on one device. Those that give floats come last."""

    encoders: tuple[Encoder, ...]
    takes: tuple[Ints, ...]
    """For each encoder, its features among the device's."""
    widths: tuple[int, ...]
    as_codes: bool

    @cached_property
    def alphabets(self) -> Ints | None:
        """How many codes each column has."""
        if not self.as_codes:
            return None
        return np.concatenate(list(map(code_alphabets, self.encoders, self.widths)))

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into the partials of every encoder."""
        pairs = zip(self.encoders, self.takes, strict=True)
        return _together([it.encode(features[taken]) for it, taken in pairs], self.as_codes)

    def explain(self, features: list[str]) -> list[str]:
        """Say what each column carries."""
        pairs = zip(self.encoders, self.takes, strict=True)
        return [line for it, taken in pairs for line in it.explain([features[i] for i in taken])]


@dataclass(frozen=True, eq=False)
class SharedMerger:
    """A gateway that merges for some models, and passes on what the others need."""

    passed: Ints
    merged: tuple[StackedView, ...]
    alphabets: Ints | None

    def merge(self, stacked: Partials) -> Partials:
        """Turn stacked partials into the columns that are passed on, and then the merged ones."""
        merged = [view.take(stacked) for view in self.merged]
        return _together([stacked[self.passed], *merged], self.alphabets is not None)


@dataclass(frozen=True, eq=False)
class ViewingHead:
    """One model's head, on what it needs of the union."""

    view: View
    head: Head

    def scores(self, stacked: Partials) -> NDArray[np.floating[Any]]:
        """Return the model's raw (outputs, ticks) scores."""
        return self.head.scores(self.view.take(stacked))


@dataclass(frozen=True, eq=False)
class SharedHead:
    """The heads of all targets. `SharedOutput` says which scores are whose."""

    heads: tuple[ViewingHead, ...]

    def scores(self, stacked: Partials) -> NDArray[np.floating[Any]]:
        """Return the raw scores of each head in turn."""
        return np.concatenate([head.scores(stacked) for head in self.heads])


@dataclass(frozen=True)
class SharedOutput(Output):
    """The outputs of several targets, whose raw scores are stacked in turn."""

    members: tuple[Output, ...] = ()
    widths: tuple[int, ...] = ()
    """How many raw scores each has."""
    kinds: tuple[str, ...] = ()
    """The type that each one's scores had before they were stacked, if they differ."""

    @property
    def each(self) -> tuple[Output, ...]:
        """The output of each target."""
        return self.members

    def parted(self, scores: Scores) -> list[Scores]:
        """Return each target's raw scores."""
        parts = np.split(scores, np.cumsum(self.widths)[:-1])
        kinds = self.kinds or [scores.dtype.name] * len(parts)
        return [it.astype(kind, copy=False) for it, kind in zip(parts, kinds, strict=True)]

    def outcome(self, scores: Scores) -> Outcome:
        """Turn (outputs, ticks) scores into the predictions of every target."""
        pairs = zip(self.members, self.parted(scores), strict=True)
        return Outcome.of([output.outcome(own) for output, own in pairs])

    def labels(self, prediction: NDArray[Any]) -> NDArray[Any]:
        """Return an outcome's (targets, ticks) predictions as labels and numbers."""
        pairs = zip(self.members, prediction, strict=True)
        own = [it.labels(row.astype(np.intp) if it.classes else row) for it, row in pairs]
        return np.array(own, object if any(it.classes for it in self.members) else None)


def code_alphabets(step: Encoder | Merger, width: int) -> Ints:
    """Return the alphabets of a step's partials when they travel as codes."""
    return np.full(width, FLOAT_CODES) if step.alphabets is None else step.alphabets


def _together(partials: list[Partials], as_codes: bool) -> Partials:
    if as_codes:
        partials = [it.view(np.uint32) if it.dtype == np.float32 else it for it in partials]
    return np.concatenate(partials)
