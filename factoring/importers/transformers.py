"""Follows each feature through the scikit-learn transformers in front of an estimator.

Only the routing is worked out here. Values always pass through the real transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import Pipeline

from thinwire.factoring.importers import sklearn_internals as internals
from thinwire.factoring.importers.estimator import (
    Front,
    Input,
    NoExactSplit,
    Values,
    numbered,
    untrained,
)
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label

_SCALERS = (
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
)
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)


@dataclass(frozen=True)
class Column:
    """Where one column of a transformer's output comes from."""

    source: int
    looked_up: bool = False
    rescaled: bool = False


def flatten(step: Any) -> list[Any]:
    """Return the steps of a pipeline that do something, those of nested pipelines included."""
    if isinstance(step, Pipeline):
        return [inner for _, outer in step.steps for inner in flatten(outer)]
    if isinstance(step, FrozenEstimator):
        return flatten(step.estimator)
    idle = isinstance(step, preprocessing.FunctionTransformer) and step.func is None
    return [] if idle or step is None or step == "passthrough" else [step]


def needed_inputs(first: Any) -> list[int]:
    """Return the inputs that a first step reads. One that picks by name needs no others."""
    if not (isinstance(first, ColumnTransformer) and hasattr(first, "feature_names_in_")):
        return list(range(first.n_features_in_))
    kept = [name for name, inner, _ in first.transformers_ if inner != "drop"]
    return sorted({int(i) for name in kept for i in internals.columns_given_to(first, name)})


def front_of(
    steps: Sequence[Any], after: Any, inputs: Sequence[Input]
) -> tuple[Front, "Routing", list[Column]]:
    """Return the front that some transformers make for the step `after` them."""
    routing, first = Routing(inputs), [*steps, after][0]
    if not hasattr(first, "n_features_in_"):
        raise untrained(first)
    needed = needed_inputs(first)
    # A column that the first step drops is never looked at, so any other can hold its place.
    columns = [routing.start[0]] * first.n_features_in_
    for place, column in zip(needed, routing.start, strict=True):
        columns[place] = column
    for step in steps:
        columns = routing.through(step, columns)
    names = getattr(first, "feature_names_in_", np.arange(len(inputs)))[needed]

    def frame(values: Values) -> Any:
        # Transformers choose columns by name and keep each one's type, which takes a data frame.
        import pandas as pd

        series = {}
        for i, (name, column) in enumerate(zip(names, values, strict=True)):
            if labels := inputs[i].labels:
                column = numbered(column, labels)
            elif i in routing.none_is_missing and column.dtype == object:
                column = np.where(pd.isna(column), np.array(None), column)
            series[name] = pd.Series(column, dtype=column.dtype)
        return pd.DataFrame(series)

    def feed(values: Values) -> Any:
        rows = frame(values)
        for step in steps:
            rows = step.transform(rows)
        return rows

    front = Front(feed, as_columns, *origins(columns), routing.labels, bool(steps), frame)
    return front, routing, columns


def origins(columns: Sequence[Column]) -> tuple[Ints, Bools]:
    """Return the `sources` and `looked_up` of a front."""
    sources = np.array([column.source for column in columns], np.int64)
    return sources, np.array([column.looked_up for column in columns], bool)


def as_columns(rows: Any) -> Floats:
    """Turn what a transformer gives into (columns, rows)."""
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, np.float64).T


class Routing:
    """Traces columns, and notes on the way what the transformers know."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self.labels: dict[int, list[Label]] = {
            i: list(given.labels) for i, given in enumerate(inputs) if given.labels
        }
        self.start = [Column(i, looked_up=i in self.labels) for i in range(len(inputs))]
        self.none_is_missing: set[int] = set()
        """The inputs that were trained with None, rather than NaN, for missing text."""
        self.sparse = False
        """Whether the last output is a sparse matrix."""
        self.clips = False

    def through(self, step: Any, columns: list[Column]) -> list[Column]:
        """Return the columns that a transformer or pipeline makes of these."""
        for one in flatten(step):
            columns = self._through_one(one, columns)
        return columns

    def _through_one(self, step: Any, columns: list[Column]) -> list[Column]:
        if isinstance(step, _SCALERS):
            self.clips |= getattr(step, "clip", False)
            return [replace(column, rescaled=True) for column in columns]
        if isinstance(step, SimpleImputer | MissingIndicator):
            return self._impute(step, columns)
        if isinstance(step, _ENCODERS):
            return self._encode(step, columns)
        if isinstance(step, SelectorMixin):
            return [columns[i] for i in step.get_support(indices=True)]
        if isinstance(step, ColumnTransformer):
            return self._side_by_side(step, columns)
        raise NoExactSplit(
            f"the step {type(step).__name__} does more than scale, impute, encode or select "
            "single columns."
        )

    def _side_by_side(self, step: Any, columns: list[Column]) -> list[Column]:
        if any(weight <= 0 for weight in (step.transformer_weights or {}).values()):
            raise NoExactSplit("some transformer_weights are not positive.")
        joined = []
        for name, inner, _ in step.transformers_:
            chosen = [columns[i] for i in internals.columns_given_to(step, name)]
            if chosen and inner != "drop":
                weighted = name in (step.transformer_weights or {})
                made = self.through(inner, chosen)
                joined += [replace(one, rescaled=one.rescaled or weighted) for one in made]
        self.sparse = step.sparse_output_
        return joined

    def _impute(self, step: Any, columns: list[Column]) -> list[Column]:
        marker = step.missing_values
        if marker is None:
            self.none_is_missing |= {column.source for column in columns}
        elif isinstance(marker, str | int | float | np.number) and not _is_missing(marker):
            raise UserError(
                f"{type(step).__name__} takes {marker!r} for missing, so it could not fill in for "
                f'a silent device. Declare missing = ["{marker}"] under [recording], and retrain '
                "on the table that `thinwire features` then writes."
            )
        kept, indicator = [], step
        if isinstance(step, SimpleImputer):
            fills = zip(columns, step.statistics_, strict=True)
            kept = [column for column, fill in fills if not _is_missing(fill)]
            indicator = step.indicator_
        flagged = [] if indicator is None else [columns[i] for i in indicator.features_]
        return kept + [
            Column(one.source, one.looked_up or self._is_text(one), rescaled=True)
            for one in flagged
        ]

    def _encode(self, step: Any, columns: list[Column]) -> list[Column]:
        for column, known in zip(columns, step.categories_, strict=True):
            if column.looked_up:
                continue
            if column.rescaled:
                raise UserError(
                    f'{type(step).__name__} takes "{self._inputs[column.source].name}" after it '
                    "was rescaled, so its categories are not values of the data. Encode it first."
                )
            labels = known.tolist()
            own = self.labels.setdefault(column.source, [])
            own += [label for label in labels if not _is_missing(label)]
            if None in labels and sum(map(_is_missing, labels)) == 1:
                self.none_is_missing.add(column.source)
        widths = [1] * len(columns)
        if isinstance(step, preprocessing.OneHotEncoder):
            widths, self.sparse = internals.one_hot_widths(step), step.sparse_output
        elif getattr(step, "target_type_", None) == "multiclass":
            widths = [len(step.classes_)] * len(columns)
        return [
            Column(column.source, looked_up=True)
            for column, width in zip(columns, widths, strict=True)
            for _ in range(width)
        ]

    def _is_text(self, column: Column) -> bool:
        return self._inputs[column.source].categories is not None


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))
