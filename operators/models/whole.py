"""The head of a model that runs whole in the cloud, as an ONNX graph.

Codes are decoded to features, features are prepared as columns, and the graph scores those.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.models.grid import FloatEncoder, GridEncoder
from thinwire.operators.models.networks import open_session
from thinwire.operators.models.output import Label

BLOCK_ROWS = 32

_CHUNK_VALUES = 1 << 18
_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Lookup:
    """The columns that depend only on which interval between `edges` a feature is in."""

    feature: int
    edges: Floats
    columns: Ints
    values: Floats
    """(columns, intervals + 1), beginning with those for a missing value."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """What a model does to each feature alone: scaling, filling in and encoding."""

    sources: Ints
    """The feature behind each column."""
    slopes: Floats
    intercepts: Floats
    fills: Floats
    """What each column is for a missing value. NaN where the graph deals with that."""
    lookups: tuple[Lookup, ...]

    @property
    def nothing(self) -> Floats:
        """The (columns, 1) values with every feature missing."""
        return self.apply(np.full((self.sources.max() + 1, 1), np.nan))

    def apply(self, features: Floats) -> Floats:
        """Turn (features, ticks) into (columns, ticks)."""
        values = features[self.sources]
        scaled = values * self.slopes[:, None] + self.intercepts[:, None]
        columns = np.where(np.isnan(values), self.fills[:, None], scaled)
        for lookup in self.lookups:
            own = features[lookup.feature]
            intervals = np.where(np.isnan(own), 0, lookup.edges.searchsorted(own) + 1)
            columns[lookup.columns] = lookup.values[:, intervals]
        return columns


@dataclass(frozen=True, eq=False)
class Feed:
    """One input of a graph."""

    name: str
    columns: Ints
    """The column behind each of its values, in the shape of one row."""
    kind: str
    """Its type as numpy names it, or "text"."""
    texts: tuple[tuple[str, ...], ...] = ()
    """For text, what the numbers in each of its columns stand for."""

    def take(self, columns: Floats) -> NDArray[Any]:
        """Turn (columns, rows) into the input."""
        values = columns[self.columns.ravel()]
        if self.texts:
            texts = zip(self.texts, values.astype(np.intp), strict=True)
            values = np.stack([np.array(own, object)[numbers] for own, numbers in texts])
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                values = (values if "float" in self.kind else np.rint(values)).astype(self.kind)
        return np.ascontiguousarray(values.T).reshape(columns.shape[1], *self.columns.shape)


@dataclass(frozen=True, eq=False)
class WholeGraph:
    """A graph, and how its outputs become scores: first `numbers`, then 0 or 1 for each label."""

    onnx: NDArray[np.uint8]
    feeds: tuple[Feed, ...]
    numbers: str | None
    """The name of an output."""
    label: str | None = None
    """The name of the output that is one of `labels`."""
    labels: tuple[Label, ...] = ()
    meaning: Literal["scores", "normality", "reconstruction"] = "scores"
    """A normality is taken from `offset`. A reconstruction gives its mean squared error."""
    offset: float = 0.0
    rows: int = BLOCK_ROWS
    """It always runs on so many, since the last bit of a matrix product depends on the size."""

    def run(self, columns: Floats) -> Floats:
        """Turn (columns, ticks) into (outputs, ticks)."""
        ticks = columns.shape[1]
        padded = columns[:, np.arange(ticks + -ticks % self.rows).clip(max=ticks - 1)]
        given = {feed.name: feed.take(padded) for feed in self.feeds}
        names = [name for name in (self.numbers, self.label) if name]
        blocks = [
            self.session.run(names, {name: it[row : row + self.rows] for name, it in given.items()})
            for row in range(0, ticks, self.rows)
        ]
        outputs = [
            np.concatenate([it.reshape(self.rows, -1) for it in own])[:ticks].T
            for own in zip(*blocks, strict=True)
        ]
        scores = [self._meant(outputs[0].astype(np.float64), columns)] if self.numbers else []
        if self.label:
            scores.append(np.array(self.labels, outputs[-1].dtype)[:, None] == outputs[-1])
        return np.concatenate(scores, dtype=np.float64)

    @cached_property
    def session(self) -> Any:
        """The graph in onnxruntime."""
        return open_session(self.onnx.tobytes())

    def _meant(self, numbers: Floats, columns: Floats) -> Floats:
        if self.meaning == "reconstruction":
            given = columns[np.concatenate([feed.columns.ravel() for feed in self.feeds])]
            # A running sum keeps its order whatever the number of ticks.
            return np.asarray(np.square(numbers - given).cumsum(axis=0)[-1:] / len(given))
        return self.offset - numbers if self.meaning == "normality" else numbers


@dataclass(frozen=True, eq=False)
class WholeHead:
    """A whole model over the partials of `encoders`, which are in stacking order."""

    encoders: tuple[GridEncoder | FloatEncoder, ...]
    preparation: Preparation
    graph: WholeGraph
    blank: Floats
    """(outputs, 1): the scores with every feature missing, as they were where it was made."""

    def scores(self, stacked: Partials) -> Floats:
        """Turn stacked partials into (outputs, ticks)."""
        scores = np.empty((len(self.blank), stacked.shape[1]))
        step = max(_CHUNK_VALUES // len(self.preparation.sources), BLOCK_ROWS)
        for start in range(0, stacked.shape[1], step):
            codes = np.split(stacked[:, start : start + step], self._borders)
            features = [it.decode(own) for it, own in zip(self.encoders, codes, strict=True)]
            columns = self.preparation.apply(np.concatenate(features))
            scores[:, start : start + step] = self._answers(self._checked, columns)
        return scores

    def _answers(self, graph: WholeGraph, columns: Floats) -> Floats:
        """A row that the graph has no answer for, such as an index out of range, gets `blank`."""
        try:
            scores = graph.run(columns)
        except Exception:  # onnxruntime's have no base of their own.
            if columns.shape[1] == 1:
                return self.blank
            return np.hstack([self._answers(graph, it) for it in np.array_split(columns, 2, 1)])
        return np.where(np.isnan(scores).any(axis=0), self.blank, np.nan_to_num(scores))

    @cached_property
    def _borders(self) -> Ints:
        return np.cumsum([it.width for it in self.encoders])[:-1]

    @cached_property
    def _checked(self) -> WholeGraph:
        given = self.graph.run(self.preparation.nothing)
        if not np.allclose(given, self.blank, _TOLERANCE, _TOLERANCE):
            raise UserError(
                "the bundle's graph gives other scores on this machine than where it was made. "
                "Install the same version of onnxruntime on both, or split the model here."
            )
        return self.graph
