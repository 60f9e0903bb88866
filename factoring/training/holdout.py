"""Cutting a table into training, validation and test rows.

Neighbouring rows are nearly equal, so shuffling them flatters every model, and so does a block
between two others of the same label. What is held out is what a model will meet in use: later
rows, whole runs, and whole stretches of one label where there are enough. Rows whose windows reach
into another part are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, pairwise
from math import ceil

import numpy as np

from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Bools, Ints
from thinwire.operators.errors import UserError

TRAINING, VALIDATION, TEST, LEFT_OUT = 0, 1, 2, -1
HELD_SHARE = 0.15
WAYS = ("auto", "time", "site", "stretch", "blocks")
LEAST_RUNS = 10
"""With fewer sites, a single one would have to give the score."""

_MAX_CYCLES = 60
_LEAST_CLASS_SHARE = 0.03
_LEAST_TRAINING_SHARE = 0.25
_DRAWS = 20

Held = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Holdout:
    """The rows of a table in each part."""

    training: Ints
    validation: Ints
    test: Ints
    overlapping: Ints
    """Rows in no part, because their windows or targets reach into another."""
    way: str
    """One of `WAYS`, but never "auto"."""


def hold_out(
    table: FeatureTable,
    rows: Ints,
    classes: Ints | None,
    *,
    by: str = "auto",
    with_test: bool = True,
    seed: int = 0,
) -> Holdout:
    """Cut `rows` about 70/15/15, or 85/15 without a test part. `classes` has the class of each."""
    if by not in WAYS:
        raise UserError(f'holdout: expected one of {", ".join(WAYS)}, got "{by}".')
    held = (VALIDATION, TEST) if with_test else (VALIDATION,)
    cutter = _Cutter(table, rows, classes, held, np.random.default_rng(seed))
    by, parts = cutter.automatic() if by == "auto" else (by, getattr(cutter, f"by_{by}")())
    if not all((parts == part).any() for part in (TRAINING, *held)):
        raise UserError(
            f"{len(rows):,} rows with a target are too few to train on and also hold some out, "
            f"when each row depends on {span_hops(table):,}. Record for longer, or shorten the "
            "windows, lags and horizon."
        )
    training, validation, test = (rows[parts == part] for part in (TRAINING, VALIDATION, TEST))
    return Holdout(training, validation, test, rows[parts == LEFT_OUT], by)


def span_hops(table: FeatureTable) -> int:
    """Return how many hops apart two rows must be to share no reading."""
    spec = table.pipeline.features
    reach = max((feature.reach_ticks for feature in table.features.values()), default=1)
    channels = [channel for own in table.channels.values() for channel in own]
    filters = max((c.median_ticks - 1 + c.interpolate_ticks for c in channels), default=0)
    return ceil((reach + filters + spec.horizon_ns // table.pipeline.step_ns) / spec.hop_ticks)


def stretch_numbers(sites: Ints, targets: np.ndarray) -> Ints:
    """Number the stretches: the unbroken runs of rows that have one site and one target."""
    changes = (np.diff(sites) != 0) | (np.diff(targets) != 0)
    return np.concatenate([[0], changes.cumsum()])


class _Cutter:
    """The ways to cut. Each gives the part of every row."""

    def __init__(
        self,
        table: FeatureTable,
        rows: Ints,
        classes: Ints | None,
        held: Held,
        random: np.random.Generator,
    ) -> None:
        self._classes, self._held, self._random = classes, held, random
        self._sites = np.unique(table.site_index[rows], return_inverse=True)[1]
        self._ticks, self._span = table.ticks[rows], span_hops(table)
        numbers = rows if table.target is None else table.target[rows]
        self._stretches = stretch_numbers(self._sites, numbers if classes is None else classes)
        # One timeline for all sites, on which any longer gap is just too wide for a window.
        steps = np.where(np.diff(self._sites), self._span, np.diff(self._ticks))
        self._times = np.concatenate([[0], np.minimum(steps, self._span).cumsum()])

    def automatic(self) -> tuple[str, Ints]:
        """Hold out whole sites if their later rows would tell nothing about future use.

        That is so where they are runs, one after another, or where each has only one target.
        """
        firsts = np.flatnonzero(np.diff(self._sites, prepend=-1))
        begins, ends = self._ticks[firsts], np.maximum.reduceat(self._ticks, firsts)
        order = begins.argsort(kind="stable")
        are_runs = (begins[order][1:] >= ends[order][:-1]).all()
        are_stretches = self._stretches[-1] + 1 == len(firsts)
        if len(firsts) >= LEAST_RUNS and (are_runs or are_stretches):
            latest = _cycle(len(firsts), self._held, None)[order.argsort()]
            parts = self._whole(self._sites, *[latest] * int(are_runs))
            classes = self._classes
            if classes is None or np.isin(classes, classes[parts == TRAINING]).all():
                return "site", parts
        return "time", self.by_time()

    def by_time(self) -> Ints:
        """The last rows of each site."""

        def latest(rows: Ints) -> Ints:
            sites = np.split(rows, np.flatnonzero(np.diff(self._sites[rows])) + 1)
            parts = np.concatenate([_latest(self._stretches[own], self._held) for own in sites])
            # Sites of a row or two cannot be cut, so they count as one.
            return parts if parts.any() else _latest(self._stretches[rows], self._held)

        return self._with_every_class(latest(np.arange(len(self._sites))), latest)

    def by_blocks(self) -> Ints:
        """Blocks from all over the recording."""
        count = len(self._sites)
        cycles = min(max(count // (40 * self._span), 1), _MAX_CYCLES)
        sizes = np.diff(np.linspace(0, count, cycles + 1).astype(np.int64))
        parts = np.concatenate([_cycle(size, self._held, self._random) for size in sizes.tolist()])
        return self._with_every_class(parts, lambda rows: _cycle(len(rows), self._held, None))

    def by_site(self) -> Ints:
        self._require(self._sites, "sites", ", or name the site column in [recording]")
        return self._whole(self._sites)

    def by_stretch(self) -> Ints:
        self._require(self._stretches, "stretches of one target", "")
        return self._without_overlap(self._whole(self._stretches))

    def _require(self, groups: Ints, what: str, advice: str) -> None:
        if (count := groups[-1] + 1) <= len(self._held):
            raise UserError(
                f"holding out whole {what} takes at least {len(self._held) + 1}, and the recording "
                f"has {count}. Use --holdout time{advice}."
            )

    def _whole(self, groups: Ints, *preferred: Ints) -> Ints:
        """Deal out whole groups, so that as many classes as possible reach each part."""
        dealt = _cycle(groups[-1] + 1, self._held, None)
        draws = [*preferred, *(self._random.permutation(dealt) for _ in range(_DRAWS))]
        if self._classes is None:
            return draws[0][groups]
        has = np.zeros((len(dealt), self._classes.max() + 1), bool)
        has[groups, self._classes] = True

        def reach(draw: Ints) -> list[int]:
            counts = [int(has[draw == part].any(axis=0).sum()) for part in (TRAINING, *self._held)]
            return [counts[0], sum(counts)]

        return max(draws, key=reach)[groups]

    def _with_every_class(self, parts: Ints, cut: Callable[[Ints], Ints]) -> Ints:
        """Cut a class that some part misses by itself, which can in turn thin out another."""
        kept, classes = self._without_overlap(parts), self._classes
        if classes is None:
            return kept
        recut: set[int] = set()
        while thin := set(np.flatnonzero(_is_thin(kept, classes, self._held)).tolist()) - recut:
            for label in thin:
                own = np.flatnonzero(classes == label)
                parts[own] = cut(own)
            recut |= thin
            kept = self._without_overlap(parts)
        return kept

    def _without_overlap(self, parts: Ints) -> Ints:
        """Leave out each row that comes within the span after a row of another part."""
        opens = np.diff(parts, prepend=parts[:1]) != 0
        other = np.maximum.accumulate(np.where(opens, np.arange(len(parts)), 0)) - 1
        is_near = (other >= 0) & (self._times - self._times[other] < self._span)
        return np.where(is_near, LEFT_OUT, parts)


def _latest(stretches: Ints, held: Held) -> Ints:
    """Put the held parts last, cut between stretches if that leaves each part a fair share."""
    size, parts = len(stretches), _cycle(len(stretches), held, None)
    wanted, borders = parts.searchsorted(held), np.flatnonzero(np.diff(stretches)) + 1
    near = {it for at in borders.searchsorted(wanted) for it in borders[max(at - 2, 0) : at + 2]}
    choices = [
        np.array(cuts)
        for cuts in combinations(sorted(near), len(held))
        if cuts[0] >= _LEAST_TRAINING_SHARE * size
        and all(b - a >= _LEAST_CLASS_SHARE * size for a, b in pairwise([*cuts, size]))
    ]
    if not choices:
        return parts
    cuts = min(choices, key=lambda cuts: int(np.abs(cuts - wanted).sum()))
    return np.repeat([TRAINING, *held], np.diff([0, *cuts, size]))


def _cycle(size: int, held: Held, random: np.random.Generator | None) -> Ints:
    """Place one block of each held part among training rows: at random, or else at the end.

    Fixed places would fall on the same hour of every day in some recordings.
    """
    block = max(round(size * HELD_SHARE), 1) if size > len(held) else 0
    training = size - block * len(held)
    before = np.full(len(held), training)
    if random is not None:
        before = np.sort(random.integers(0, training + 1, len(held)))
    order = held if random is None else random.permutation(held)
    return np.insert(np.full(training, TRAINING), before.repeat(block), np.repeat(order, block))


def _is_thin(parts: Ints, classes: Ints, held: Held) -> Bools:
    totals = np.bincount(classes)
    counts = [np.bincount(classes[parts == p], minlength=len(totals)) for p in (TRAINING, *held)]
    thin = (np.min(counts, axis=0) < _LEAST_CLASS_SHARE * totals) | (counts[0] < totals / 2)
    return np.asarray(thin)
