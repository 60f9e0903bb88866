"""Cutting a table into training, validation and test rows.

Neighbouring rows are nearly equal, so shuffling them flatters every model. The parts are blocks
of time, or whole sites, and rows whose windows reach into another part are left out.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Bools, Ints
from thinwire.operators.errors import UserError

TRAINING, VALIDATION, TEST, LEFT_OUT = 0, 1, 2, -1
HELD_SHARE = 0.15
WAYS = ("time", "site")

_MAX_CYCLES = 60
_LEAST_CLASS_SHARE = 0.03


@dataclass(frozen=True, slots=True)
class Holdout:
    """The rows of a table in each part."""

    training: Ints
    validation: Ints
    test: Ints
    overlapping: int
    """Rows left out because their windows or targets reach into another part."""


def hold_out(
    table: FeatureTable,
    rows: Ints,
    classes: Ints | None,
    *,
    by: str = "time",
    with_test: bool = True,
    seed: int = 0,
) -> Holdout:
    """Cut `rows` 70/15/15, or 85/15 without a test part. `classes` has the class of each."""
    held = (VALIDATION, TEST) if with_test else (VALIDATION,)
    random = np.random.default_rng(seed)
    if by == "site":
        parts = _by_site(table.site_index[rows], classes, held, random)
    elif by == "time":
        parts = _by_time(table, rows, classes, held, random)
    else:
        raise UserError(f'holdout: expected {" or ".join(WAYS)}, got "{by}".')
    if not all((parts == part).any() for part in (TRAINING, *held)):
        raise UserError(
            f"{len(rows):,} rows with a target are too few to train on and also hold some out, "
            f"when each row depends on {span_hops(table):,}. Record for longer, or shorten the "
            "windows, lags and horizon."
        )
    training, validation, test = (rows[parts == part] for part in (TRAINING, VALIDATION, TEST))
    return Holdout(training, validation, test, int((parts == LEFT_OUT).sum()))


def span_hops(table: FeatureTable) -> int:
    """Return how many hops apart two rows must be to share no reading."""
    spec = table.pipeline.features
    reach = max((feature.reach_ticks for feature in table.features.values()), default=1)
    channels = [channel for own in table.channels.values() for channel in own]
    filters = max((c.median_ticks - 1 + c.interpolate_ticks for c in channels), default=0)
    return ceil((reach + filters + spec.horizon_ns // table.pipeline.step_ns) / spec.hop_ticks)


def _by_time(
    table: FeatureTable,
    rows: Ints,
    classes: Ints | None,
    held: tuple[int, ...],
    random: np.random.Generator,
) -> Ints:
    span = span_hops(table)
    # One timeline for all sites, on which any longer gap is just too wide for a window.
    steps = np.where(np.diff(table.site_index[rows]), span, np.diff(table.ticks[rows]))
    times = np.concatenate([[0], np.minimum(steps, span).cumsum()])

    cycles = min(max(len(rows) // (40 * span), 1), _MAX_CYCLES)
    sizes = np.diff(np.linspace(0, len(rows), cycles + 1).astype(np.int64))
    parts = np.concatenate([_cycle(size, held, random) for size in sizes.tolist()])
    kept = _without_overlap(parts, times, span)
    if classes is None:
        return kept

    # A class that the blocks miss is cut in time by itself, which can in turn thin out another.
    recut: set[int] = set()
    while thin := set(np.flatnonzero(_is_thin(kept, classes, held)).tolist()) - recut:
        for label in thin:
            own = classes == label
            parts[own] = _cycle(int(own.sum()), held, None)
        recut |= thin
        kept = _without_overlap(parts, times, span)
    return kept


def _cycle(size: int, held: tuple[int, ...], random: np.random.Generator | None) -> Ints:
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


def _without_overlap(parts: Ints, times: Ints, span: int) -> Ints:
    """Leave out each row that comes within `span` after a row of another part."""
    opens = np.diff(parts, prepend=parts[:1]) != 0
    other = np.maximum.accumulate(np.where(opens, np.arange(len(parts)), 0)) - 1
    return np.where((other >= 0) & (times - times[other] < span), LEFT_OUT, parts)


def _is_thin(parts: Ints, classes: Ints, held: tuple[int, ...]) -> Bools:
    totals = np.bincount(classes)
    counts = [np.bincount(classes[parts == p], minlength=len(totals)) for p in (TRAINING, *held)]
    thin = (np.min(counts, axis=0) < _LEAST_CLASS_SHARE * totals) | (counts[0] < totals / 2)
    return np.asarray(thin)


def _by_site(
    sites: Ints, classes: Ints | None, held: tuple[int, ...], random: np.random.Generator
) -> Ints:
    distinct, index = np.unique(sites, return_inverse=True)
    if len(distinct) <= len(held):
        raise UserError(
            f"holding out whole sites takes at least {len(held) + 1}, and the recording has "
            f"{len(distinct)}. Use --holdout time, or name the site column in [recording]."
        )
    draws = [random.permutation(_cycle(len(distinct), held, None)) for _ in range(20)]
    if classes is None:
        return draws[0][index]
    has = np.zeros((len(distinct), classes.max() + 1), bool)
    has[index, classes] = True

    def reach(draw: Ints) -> list[int]:
        counts = [int(has[draw == part].any(axis=0).sum()) for part in (TRAINING, *held)]
        return [counts[0], sum(counts)]

    return max(draws, key=reach)[index]
