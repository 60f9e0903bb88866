"""The head of an anomaly detector: how far a tick is from healthy running, and because of whom.

The distance is Mahalanobis's. A missing column is marginalised: the tick is judged by the
distribution of the others alone, so a loss can never add to the distance.

Levels and weights are rounded to so few bits that every sum of their products is exact. The order
in which a matrix product adds them, which varies with the batch, then changes nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.models.intervals import MISSING_CODE

MAX_COLUMNS = 1024
MOST_CONTRIBUTORS = 3
LEAST_SHARE = 0.25
"""A device is named if it adds at least this share of what the first adds."""

_LEVEL_UNIT, _LARGEST_LEVEL, _WEIGHT_UNIT = 2.0**-6, 2.0**16, 2.0**-20
_KEPT_WEIGHTS = 1 << 22
_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class DistanceHead:
    """Scores interval codes. Its first raw score is the distance, in thresholds.

    The others are the indices of the devices without which the distance would fall most, or -1.
    """

    levels: tuple[Floats, ...]
    """For each column, how far from the healthy mean each of its codes stands."""
    covariance: Floats
    owners: Ints
    """The index of each column's device. They do not fall."""
    threshold: float = 1.0

    def scores(self, stacked: Partials) -> Floats:
        """Turn (columns, ticks) codes into (1 + `MOST_CONTRIBUTORS`, ticks) raw scores."""
        scores = np.full((1 + MOST_CONTRIBUTORS, stacked.shape[1]), -1.0)
        scores[0] = 0
        levels, firsts = self._lookup
        for known, ticks in _by_pattern(stacked != MISSING_CODE):
            weights, devices, bounds = self._weights(known.tobytes())
            values = levels.take(stacked[:, ticks][known] + firsts[known, None])
            whole, own = np.split(np.square(weights @ values), 2)
            scores[0, ticks] = np.sqrt(_total(whole)) / self.threshold
            added = np.array([_total(own[first:last]) for first, last in bounds])
            least, each = LEAST_SHARE * added.max(axis=0), np.arange(len(ticks))
            for place in range(1, 1 + min(MOST_CONTRIBUTORS, len(devices))):
                most = added.argmax(axis=0)
                scores[place, ticks] = np.where(added[most, each] > least, devices[most], -1)
                added[most, each] = 0
        return scores

    @cached_property
    def _units(self) -> Floats:
        """Each column's deviation given all the others. In these units no weight is above one."""
        return np.asarray(np.diag(np.linalg.inv(self.covariance)) ** -0.5)

    @cached_property
    def _lookup(self) -> tuple[Floats, Ints]:
        sizes = np.array([len(own) for own in self.levels])
        levels = np.concatenate(self.levels) / self._units.repeat(sizes)
        levels = _rounded(levels.clip(-_LARGEST_LEVEL, _LARGEST_LEVEL), _LEVEL_UNIT)
        return levels, sizes.cumsum() - sizes

    @cached_property
    def _weights(self) -> Callable[[bytes], tuple[Floats, Ints, list[tuple[int, int]]]]:
        covariance, all_owners = self.covariance / np.outer(self._units, self._units), self.owners

        @lru_cache(maxsize=min(_KEPT_WEIGHTS // covariance.size, 4096))
        def weights(pattern: bytes) -> tuple[Floats, Ints, list[tuple[int, int]]]:
            """Return rows whose squares add up to the squared distance, and then to the part of
            it that would go with each device; those devices; and the bounds of their rows."""
            known = np.frombuffer(pattern, bool)
            whitening = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(known, known)]))
            precision = whitening.T @ whitening
            devices, firsts = np.unique(all_owners[known], return_index=True)
            bounds = list(pairwise([*firsts.tolist(), len(precision)]))
            own = [
                np.linalg.solve(np.linalg.cholesky(precision[a:b, a:b]), precision[a:b])
                for a, b in bounds
            ]
            return _rounded(np.concatenate([whitening, *own]), _WEIGHT_UNIT), devices, bounds

        return weights


def _by_pattern(known: Bools) -> Iterator[tuple[Bools, Ints]]:
    """Yield each set of known columns with its ticks, a few at a time. Empty ticks are left out."""
    complete = known.all(axis=0)
    groups = [np.flatnonzero(complete)]
    if len(rest := np.flatnonzero(~complete & known.any(axis=0))):
        packed = np.packbits(known[:, rest], axis=0)
        order = np.lexsort(packed)
        changes = np.flatnonzero(np.diff(packed[:, order]).any(axis=0)) + 1
        groups += np.split(rest[order], changes)
    most = _CHUNK_VALUES // len(known)
    for ticks in groups:
        for first in range(0, len(ticks), most):
            yield known[:, ticks[0]], ticks[first : first + most]


def _total(rows: Floats) -> Floats:
    # numpy adds up a lone column in another order, so the last bit would depend on batching.
    return np.asarray(rows.cumsum(axis=0)[-1] if rows.shape[1] == 1 else rows.sum(axis=0))


def _rounded(values: Floats, unit: float) -> Floats:
    return np.asarray((values / unit).round() * unit)
