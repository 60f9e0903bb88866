"""The interfaces behind which model families differ.

A device turns features into partials with an `Encoder`. A gateway stacks its own partials on
its children's and passes them through a `Merger`. The cloud stacks what the top nodes send and
passes that through a `Head`. A silent device is stood in for by what its encoder gives for
features that are all missing, so neither mergers nor heads need to know who was heard.

Implementations are frozen dataclasses of arrays and plain values, which is how a bundle stores
them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints, Partials

FLOAT_CODES = 1 << 32
"""The alphabet of a column that holds the bits of a float32, among columns of codes."""


class Encoder(Protocol):
    """The part of a model that runs on a device."""

    @property
    def alphabets(self) -> Ints | None:
        """How many codes each column of a partial has, or None if partials are float32."""

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (width, ticks). A tick's result depends on it alone."""

    def explain(self, features: list[str]) -> list[str]:
        """Say for each column of a partial what it carries, given the features' names."""


class Merger(Protocol):
    """The part of a model that runs on a gateway, if it does more than stack partials."""

    @property
    def alphabets(self) -> Ints | None:
        """As `Encoder.alphabets`."""

    def merge(self, stacked: Partials) -> Partials:
        """Turn the stacked partials of a gateway's inputs into the gateway's own."""


class Head(Protocol):
    """The part of a model that runs in the cloud."""

    def scores(self, stacked: Partials) -> NDArray[np.floating[Any]]:
        """Turn the stacked partials of the cloud's inputs into raw (outputs, ticks) scores."""


def code_type(alphabets: Ints | None) -> np.dtype[Any]:
    """Return the type of partials that have these alphabets."""
    if alphabets is None:
        return np.dtype(np.float32)
    return np.min_scalar_type(int(alphabets.max(initial=1)) - 1)


def floats_of(partials: Partials) -> Partials:
    """Return partials that are floats, or are their bits, as floats."""
    return partials if partials.dtype.kind == "f" else partials.astype(np.uint32).view(np.float32)


class Place(IntEnum):
    """Where a prediction was made."""

    CLOUD = 0
    NODE = 1
    SHALLOW = 2
    DEEP = 3


MADE_AT = tuple(place.name.lower() for place in Place)


@dataclass(frozen=True, slots=True)
class Outcome:
    """Predictions for a block of ticks."""

    prediction: NDArray[Any]
    """A number for a regressor; for a classifier, an index into its classes."""
    probabilities: NDArray[np.floating[Any]] | None
    """(classes, ticks), if the model gives them."""
    places: Ints | None = None
    """Each tick's `Place`. None where the head made them all."""
    score: NDArray[np.floating[Any]] | None = None
    """From a detector, how strange each tick is."""
    members: tuple["Outcome", ...] = ()
    """With several targets, the outcome of each. `prediction` is then (targets, ticks)."""
    contributors: Ints | None = None
    """(places, ticks): indices into `Output.devices`, of those that add most to `score`, or -1."""

    @classmethod
    def of(cls, each: Sequence["Outcome"]) -> "Outcome":
        """Return the outcome of one target or several."""
        if len(each) == 1:
            return each[0]
        prediction = np.array([it.prediction for it in each], np.float64)
        return cls(prediction, None, each[0].places, members=tuple(each))

    @property
    def each(self) -> tuple["Outcome", ...]:
        """The outcome of each target."""
        return self.members or (self,)

    @property
    def figures(self) -> NDArray[np.floating[Any]] | None:
        """(figures, ticks): what stands beside a label, as `Output.figure_names` names it."""
        return self.probabilities if self.score is None else self.score[None]
