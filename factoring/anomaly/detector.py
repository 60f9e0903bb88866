"""From healthy rows to a bundle: each feature's intervals, the head and its threshold."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.anomaly.healthy import Gaussian, folds, room
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.holdout import span_hops
from thinwire.factoring.training_task import Task, Trained
from thinwire.operators.blocks import Floats, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.features.spec import Feature
from thinwire.operators.models.distance import MAX_COLUMNS, DistanceHead
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.output import Output

FALSE_ALARMS = 0.01
WIDTH = 0.5
"""Of an interval, in deviations of what other features leave unexplained. It adds 2% variance."""
SPREADS = ("std", "var", "peak_to_peak", "band")
"""Features that are judged by their logarithm, so that a fall to nothing is a long way."""

_SPREAD_FLOOR = 0.15
"""As a share of its mean. A coarse sensor is now and then flat for a whole window by chance."""
_LEAST_DEVIATION = 1e-5
"""As a share of a feature's size, for one that never moved. It is well above float32's rounding."""
_EVEN_DEVIATIONS = 5
_MOST_EVEN_INTERVALS = 1000
_TAIL = 1.4 ** np.arange(1, 15)
"""The widths of the ever wider intervals beyond the even ones, in even ones."""
_MOST_VALUES = 2_000_000
_LEAST_DISTANCE, _LEAST_THRESHOLD = 0.1, 1.0


@dataclass(frozen=True)
class _Scale:
    """Takes a feature to where it has no mean and unit variance, and back."""

    floor: float | None = None
    """What is added before the logarithm, if one is taken."""
    centre: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, feature: Feature, values: Floats) -> "_Scale | None":
        """Return None for a feature that can tell nothing."""
        if len(values := values[np.isfinite(values)]) < 2:
            return None
        floor = None
        if feature.kind in SPREADS and values.min() >= 0:
            if not (floor := _SPREAD_FLOOR * float(values.mean())):
                return None
            values = cls(floor).standard(values)
        centre = float(values.mean())
        return cls(floor, centre, max(float(values.std()), _LEAST_DEVIATION * (abs(centre) or 1)))

    def standard(self, values: Floats) -> Floats:
        values = np.where(np.isinf(values), np.nan, values)
        values = values if self.floor is None else np.log(values + self.floor)
        return (values - self.centre) / self.deviation

    def intervals(self, edges: Floats) -> tuple[Floats, Floats]:
        """Return standard edges in the feature's units, and the middle of each interval."""
        levels = (np.append(2 * edges[0] - edges[1], edges) + np.append(edges, 0)) / 2
        levels[-1] = 1.5 * edges[-1] - 0.5 * edges[-2]
        edges = edges * self.deviation + self.centre
        if self.floor is None:
            return edges, levels
        edges = np.exp(edges[edges < np.log(1e30)]) - self.floor
        first = int((edges <= 0).sum())
        return edges[first:], levels[first : len(edges) + 1]


def train_detector(task: Task, false_alarms: float = FALSE_ALARMS, width: float = WIDTH) -> Bundle:
    """Return a detector that finds `false_alarms` of held-out healthy rows strange."""
    if not 0 < false_alarms < 0.5:
        raise UserError(
            f"--false-alarms: expected a share of rows above 0 and below 0.5, got {false_alarms:g}."
            " One in a hundred is 0.01."
        )

    def fit(task: Task) -> Bundle:
        bundle = _fit(replace(task.training, target=None), false_alarms, width)
        bundle.cloud.report["detector"] = {"false_alarms": false_alarms, "width": width}
        return bundle

    return Trained(fit(task), fit)


def _fit(table: FeatureTable, false_alarms: float, width: float) -> Bundle:
    scales = _scales(table)
    every = -(-len(table) * len(scales) // _MOST_VALUES)
    values = np.array([table.values[name][::every] for name in scales])
    rows = np.array([it.standard(own) for it, own in zip(scales.values(), values, strict=True)]).T
    span = -(-span_hops(table) // every)
    added = room(rows, span)
    widths = width * np.sqrt(Gaussian.of(rows).widened(added).unexplained)
    each = zip(scales.values(), rows.T, widths, strict=True)
    edges, middles = zip(*(it.intervals(_edges(own, at)) for it, own, at in each), strict=True)

    def encoder(columns: list[int]) -> IntervalEncoder:
        codes = tuple(np.arange(len(middles[it])) + 1 for it in columns)
        return IntervalEncoder(tuple(edges[it] for it in columns), codes)

    names = list(scales)
    devices = list(dict.fromkeys(str(table.owners[name]) for name in names))
    owners = np.array([devices.index(str(table.owners[name])) for name in names])
    pieces: dict[str | None, Piece] = {}
    for index, device in enumerate(devices):
        own = np.flatnonzero(owners == index).tolist()
        pieces[device] = Piece(tuple(names[it] for it in own), encoder(own))
    codes = encoder(list(range(len(names)))).encode(np.where(np.isinf(values), np.nan, values))
    head = _head(codes, middles, added + widths**2 / 12, span, false_alarms)
    output = replace(Output.detector(1.0), devices=tuple(devices))
    description = f"Anomaly detector on {len(names):,} feature{'s' * (len(names) > 1)}"
    return assemble(table, pieces, replace(head, owners=owners), output, description)


def _scales(table: FeatureTable) -> dict[str, _Scale]:
    """Return the scale of each feature that is watched, in stacking order."""
    places = {device: place for place, device in enumerate(table.pipeline.stacking_order())}
    names = [it for it in table.values if table.owners[it] and it not in table.categories]
    names.sort(key=lambda name: places[str(table.owners[name])])
    scales = {
        it: scale for it in names if (scale := _Scale.of(table.features[it], table.values[it]))
    }
    if not 0 < len(scales) <= MAX_COLUMNS:
        raise UserError(
            f"{table.pipeline.origin}: an anomaly detector takes 1 to {MAX_COLUMNS:,} features "
            f"that are numbers, and the devices have {len(scales):,}. Change their channels, or "
            "the features in [window]."
        )
    return scales


def _edges(values: Floats, width: float) -> Floats:
    """Return even intervals to well beyond the healthy values, and then ever wider ones."""
    low, high = np.nanmin(np.append(values, 0)), np.nanmax(np.append(values, 0))
    low, high = min(low - 1, -_EVEN_DEVIATIONS), max(high + 1, _EVEN_DEVIATIONS)
    width = max(width, (high - low) / _MOST_EVEN_INTERVALS)
    # The mean is in the middle of an interval, so a feature that never moves has a steady code.
    even = np.arange(np.floor(low / width), np.ceil(high / width)) + 0.5
    tail = _TAIL.cumsum()
    return width * np.concatenate([even[0] - tail[::-1], even, even[-1] + tail])


def _head(
    codes: Partials, middles: tuple[Floats, ...], added: Floats, span: int, false_alarms: float
) -> DistanceHead:
    """Fit the values as the cloud will see them, and take the threshold from held-out blocks."""
    levels = [np.append(np.nan, own) for own in middles]
    rows = np.array([own[sent] for own, sent in zip(levels, codes, strict=True)]).T

    def head(fit: Gaussian) -> DistanceHead:
        centred = (np.nan_to_num(own - mean) for own, mean in zip(levels, fit.mean, strict=True))
        return DistanceHead(
            tuple(centred), fit.widened(added).covariance, np.zeros(len(codes), int)
        )

    distances = [head(fit).scores(codes[:, held])[0] for fit, held in folds(rows, span)]
    threshold = _threshold(np.concatenate(distances), span, false_alarms)
    return replace(head(Gaussian.of(rows)), threshold=threshold)


def _threshold(distances: Floats, span: int, false_alarms: float) -> float:
    """Return the distance that `false_alarms` of the rows exceed.

    Where only a window or two would, their quantile is mostly chance, so it gives way to that of a
    log-normal distribution.
    """
    logs = np.log(distances.clip(_LEAST_DISTANCE))
    fitted = logs.mean() + logs.std() * NormalDist().inv_cdf(1 - false_alarms)
    doubt = 1 / (1 + (false_alarms * len(logs) / span) ** 2)
    found = doubt * fitted + (1 - doubt) * np.quantile(logs, 1 - false_alarms)
    return max(float(np.exp(found)), _LEAST_THRESHOLD)
