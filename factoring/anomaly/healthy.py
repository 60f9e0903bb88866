"""What healthy running looks like: a Gaussian of the features, with room for those that wander.

Rows are in time order, and NaN is missing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thinwire.operators.blocks import Floats, Ints

FOLDS = 20
WANDER_SAMPLES = 10
"""A feature with this many independent samples gets as much room again as it was seen to need."""

_WANDER_POWER = 6
_RIDGES = (1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
_LEAST_VARIANCE = 0.25
"""Of a feature's own. Without it, the one fold that has a rare event would set the threshold."""


@dataclass(frozen=True)
class Gaussian:
    mean: Floats
    covariance: Floats

    @classmethod
    def of(cls, rows: Floats) -> "Gaussian":
        """Fit (rows, features) values that have been brought to unit variance."""
        known = ~np.isnan(rows)
        # Pairs that are each measured on other rows blur a close relation.
        if 2 * (complete := known.all(axis=1)).sum() > len(rows):
            rows, known = rows[complete], known[complete]
        mean = np.nansum(rows, axis=0) / known.sum(axis=0).clip(1)
        centred, counted = np.where(known, rows - mean, 0), known.astype(np.float32)
        variances, axes = np.linalg.eigh(centred.T @ centred / (counted.T @ counted - 1).clip(1))
        covariance = (axes * variances.clip(0)) @ axes.T
        return cls(mean, covariance).widened((_LEAST_VARIANCE - np.diag(covariance)).clip(0))

    def widened(self, variances: Floats) -> "Gaussian":
        return Gaussian(self.mean, self.covariance + np.diag(variances))

    @property
    def unexplained(self) -> Floats:
        """The variance of each feature, given all the others."""
        return np.asarray(1 / np.diag(np.linalg.inv(self.covariance)))


def folds(rows: Floats, span: int) -> Iterator[tuple[Gaussian, Ints]]:
    """Yield each block of rows, with the fit to those that share no reading with it."""
    span = min(span, len(rows) // 8)
    for held in np.array_split(np.arange(len(rows)), FOLDS):
        near = slice(max(held[0] - span + 1, 0), held[-1] + span)
        yield Gaussian.of(np.delete(rows, near, axis=0)), held


def room(rows: Floats, span: int) -> Floats:
    """Return the variance to add to each feature's, for what the rows are too few to show.

    A temperature that only rose during the recording will go on to values that it never had. Its
    room grows from what the other features do not explain of it, so that relations stay sharp.
    """
    ridge = np.full(rows.shape[1], _ridge(rows, span))
    samples = np.array([_independent_samples(column, span) for column in rows.T])
    wander = (WANDER_SAMPLES / samples) ** _WANDER_POWER
    return np.asarray(ridge + wander * Gaussian.of(rows).widened(ridge).unexplained)


def _ridge(rows: Floats, span: int) -> float:
    """Return the variance that, added to every feature's, makes held-out rows likeliest."""
    surprise = np.zeros(len(_RIDGES))
    for fit, held in folds(rows, span):
        centred = rows[held] - fit.mean
        if (complete := ~np.isnan(centred).any(axis=1)).any():
            centred = centred[complete]
        variances, axes = np.linalg.eigh(fit.covariance)
        squares = np.square(np.nan_to_num(centred) @ axes).mean(axis=0)
        widened = variances + np.array(_RIDGES)[:, None]
        surprise += (squares / widened + np.log(widened)).sum(axis=1)
    return _RIDGES[int(surprise.argmin())]


def _independent_samples(column: Floats, span: int) -> float:
    """Return the larger of two estimates, of which a feature that wanders has both small.

    One divides by the time for which values stay correlated, which one dip can make long. The
    other goes by how much of its spread the feature covers from one window to the next.
    """
    values = column[~np.isnan(column)]
    if len(values) <= span or values.min() == values.max():
        return np.inf
    power = np.abs(np.fft.rfft(values - values.mean(), 2 * len(values))) ** 2
    correlations = np.fft.irfft(power)[: len(values)]
    lasting = correlations[np.logical_and.accumulate(correlations > 0)].sum() / correlations[0]
    covered = np.square(values[span:] - values[:-span]).mean() / (2 * values.var())
    return float(len(values) * max(1 / (2 * lasting - 1), covered / span))
