"""Smaller tree and linear models: fewer features, and for trees fewer bins in each.

A tree model is trained on the numbers of bins, so that whatever its library, it can split nowhere
else. Its encoders are then rewritten to take the values themselves.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle, Part
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.boosting import Boosting
from thinwire.factoring.training_task import Task, Trained
from thinwire.factoring.tuning.features import (
    mostly_headers,
    narrowed,
    sent_features,
    worth_keeping,
)
from thinwire.operators.blocks import Floats
from thinwire.operators.models.intervals import IntervalEncoder

SCOUT_ROWS = 10_000
BINS = (128, 64, 32, 16, 11, 8, 6, 4, 3, 2)
"""The mean number of bins a feature. Those with more gain get more."""


@dataclass(frozen=True, slots=True)
class Selection:
    """What a model may use."""

    features: frozenset[str]
    bins: int | None = None


class FeatureSpace:
    """Models of fewer and fewer features."""

    def __init__(
        self, task: Task, train: Callable[[Task], Bundle], untuned: Bundle, size: str = "wire"
    ) -> None:
        self._task, self._train, self._untuned, self._size = task, train, untuned, size
        self._sampled = task.sampled(SCOUT_ROWS)
        self.has_scouts = self._sampled is not task

    def start(self) -> Selection | None:
        return Selection(sent_features(self._untuned)) if self.has_scouts else None

    def steps(
        self, settings: Selection | None, bundle: Bundle, share: float
    ) -> Iterator[Selection]:
        kept = worth_keeping(self._task, bundle, share, self._size)
        if kept != sent_features(bundle):
            yield Selection(kept, settings.bins if settings else None)

    def fit(self, settings: Selection, scout: bool) -> Bundle:
        edges = self._edges(settings)

        def selected(task: Task) -> Task:
            training, validation = (
                _binned(narrowed(table, settings.features), edges)
                for table in (task.training, task.validation)
            )
            return replace(task, training=training, validation=validation)

        fitted = self._train(selected(self._sampled if scout else self._task))
        bundle = _for_raw_values(fitted, edges, self._task.training)
        if not isinstance(fitted, Trained):
            return bundle
        again = fitted.again
        return Trained(bundle, lambda to: _for_raw_values(again(selected(to)), edges, to.training))

    def describe(self, settings: Selection) -> dict[str, Any]:
        return {"bins": settings.bins} if settings.bins else {}

    def _edges(self, settings: Selection) -> dict[str, Floats]:
        return {}


class TreeSpace(FeatureSpace):
    """Models of fewer and fewer features and bins."""

    def start(self) -> Selection:
        codes = np.mean(np.concatenate([_alphabets(p) for p in self._untuned.parts.values()]))
        if mostly_headers(self._untuned, self._size):
            # Fine bins cost next to nothing then, and let fewer devices do the work.
            codes = max(codes, 64)
        bins = min(BINS, key=lambda bins: abs(np.log(bins / codes)))
        return Selection(sent_features(self._untuned), bins)

    def steps(
        self, settings: Selection | None, bundle: Bundle, share: float
    ) -> Iterator[Selection]:
        settings = settings or self.start()
        yield from super().steps(settings, bundle, share)
        if settings.bins and settings.bins > BINS[-1] and not mostly_headers(bundle, self._size):
            yield Selection(sent_features(bundle), BINS[BINS.index(settings.bins) + 1])

    def _edges(self, settings: Selection) -> dict[str, Floats]:
        """Share out the bins in proportion to each feature's candidates, and evenly among those."""
        if settings.bins is None:
            return {}
        found = {name: own for name, own in self._candidates.items() if name in settings.features}
        share = (settings.bins - 1) * len(found) / max(sum(map(len, found.values())), 1)
        edges = {}
        for name, own in found.items():
            count = min(max(round(share * len(own)), 1), len(own))
            edges[name] = own[((np.arange(count) + 0.5) / max(count, 1) * len(own)).astype(int)]
        return edges

    @cached_property
    def _candidates(self) -> dict[str, Floats]:
        """For each numeric feature of a device, edges that lie densest where splits gain most."""
        table, boosting = self._sampled.training, Boosting(self._sampled)
        names = list(table.values)
        thresholds = boosting.best_edges(boosting.fit().booster, BINS[0] * len(names))
        # XGBoost rounds a value to float32 and sends it right if it then equals the threshold.
        return {
            names[column]: np.nextafter(own, np.float32(-np.inf)).astype(np.float64)
            for column, own in thresholds.items()
            if table.owners[names[column]] is not None
        }


def _alphabets(part: Part) -> Any:
    return part.encoder.alphabets if part.encoder else []


def _binned(table: FeatureTable, edges: Mapping[str, Floats]) -> FeatureTable:
    values = dict(table.values)
    for name, own in edges.items():
        values[name] = np.where(np.isnan(values[name]), np.nan, own.searchsorted(values[name]))
    return replace(table, values=values)


def _for_raw_values(fitted: Bundle, edges: Mapping[str, Floats], table: FeatureTable) -> Bundle:
    """Undo `_binned` in a bundle's encoders, and learn its coding tables from all of `table`."""
    cloud, pieces = fitted.cloud, {}
    parts: list[tuple[str | None, Part]] = [*fitted.parts.items(), (None, cloud.calendar)]
    for owner, part in parts:
        names, encoder = tuple(feature.name for feature in part.features), part.encoder
        if isinstance(encoder, IntervalEncoder):
            columns = map(_column, map(edges.get, names), encoder.edges, encoder.codes)
            encoder = IntervalEncoder(*zip(*columns, strict=True))
        if encoder:
            pieces[owner] = Piece(names, encoder)
    mergers = {name: part.merger for name, part in fitted.parts.items() if part.merger}
    bundle = assemble(table, pieces, cloud.head, cloud.output, cloud.report["model"], mergers)
    bundle.cloud.report["checked"] = cloud.report["checked"]
    return bundle


def _column(bin_edges: Floats | None, edges: Floats, codes: Any) -> tuple[Floats, Any]:
    """Compose the step from values to bins with that from bins to codes."""
    if bin_edges is None:
        return edges, codes
    by_bin = codes[edges.searchsorted(np.arange(len(bin_edges) + 1))]
    changes = np.diff(by_bin) != 0
    return bin_edges[changes], by_bin[[*changes, True]]
