"""Fitting curves to a node's codes, by trying changes on the coder's own count of bits."""

from collections.abc import Sequence

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.frames import compiled_coder
from thinwire.operators.frames.coder import MEMORY
from thinwire.operators.frames.curves import model
from thinwire.operators.frames.curves.coder import KNOTS, NUMBERS, REACH, SLOTS, USUAL_ACTIVITY
from thinwire.operators.frames.curves.model import Curves

_FRAME_TICKS = 25
_MOST_TICKS = 12_000
"""Rows are learnt from as if in frames this long, and only so many of them."""
_TRIAL_ROUNDS = 4
_ROUNDS = 12
_BITS = np.log2(SLOTS / np.maximum(np.arange(SLOTS + 1), 1))
# The search moves a column's numbers, and then the rises from each knot of its curve to the next.
_LEAST = np.append(model.LEAST, np.ones(KNOTS - 1, int))
_MOST = np.append(model.MOST, np.full(KNOTS - 1, SLOTS))


def learn_curves(
    partials: Partials, alphabets: Ints, starts: Bools, edges: Sequence[Floats | None] = ()
) -> Curves:
    """As `learn_tables`. `edges` has, where known, the values that part a column's codes from 1 up.

    Signals move smoothly in their own units, so these usually make the best marks.
    """
    alphabets = np.asarray(alphabets, np.int64)
    if partials.size and (partials.max(axis=1) >= alphabets).any():
        raise ValueError("a code lies outside its column's alphabet")
    index = np.arange(partials.shape[1])
    opens = (index - np.maximum.accumulate(np.where(starts, index, 0))) % _FRAME_TICKS == 0
    kept = (opens.cumsum() - 1) % (len(index) // _MOST_TICKS + 1) == 0
    opens, shifts = opens[kept], model.shifts(alphabets)
    seen = np.ascontiguousarray(partials[:, kept], np.int64) >> shifts[:, None]

    columns, activities = [], np.full(seen.shape, USUAL_ACTIVITY)
    for index_of, (own, count) in enumerate(
        zip(seen, model.position_counts(alphabets), strict=True)
    ):
        known = edges[index_of] if edges else None
        step = 1 << shifts[index_of]
        parting = np.arange(count - 2.0) if known is None else known[2 * step - 2 :: step]
        trials = [
            _Column(own, opens, _marks(it, own, count)) for it in (parting, _ranks(own, count))
        ]
        columns.append(min(trials, key=lambda it: it.fit(activities[0], _TRIAL_ROUNDS)))
    memory = np.zeros(len(columns) * MEMORY, np.int64)
    compiled_coder.follow(_gathered(alphabets, columns).model(), seen, opens, activities, memory)
    for column, activity in zip(columns, activities, strict=True):
        column.fit(activity, _ROUNDS)
    return _gathered(alphabets, columns)


class _Column:
    """One column's numbers and curve, as the search has them so far."""

    def __init__(self, seen: Ints, opens: Bools, marks: Ints) -> None:
        self.marks, self._seen, self._opens = marks, seen, opens
        steps = np.abs(np.diff((marks[seen] + marks[seen + 1]) >> 1, prepend=0))[~opens]
        usual = int(steps.sum() / max(len(steps), 1)) + 2
        stays, zero = (steps == 0).sum() / (len(steps) + 1), (seen == 0).sum() / (len(seen) + 1)
        aside = (np.array([stays**4 / 2, stays**4, zero / 2]) * (1 - zero) * 60_000).astype(int)
        scales = [usual // 2, 3000, usual, 200, usual // 3, 16]
        self.values = np.array([0] * 6 + [*scales, *aside, SLOTS // usual] + [100] * (KNOTS - 1))
        self.values = self.values.clip(_LEAST, _MOST)
        strides = [usual // 4 + 1, 800, usual // 2 + 1, 64, usual // 4 + 1, 32, 1000, 2000, 200, 0]
        self._strides = np.array([64, 64, -16] * 2 + strides + [40] * (KNOTS - 1))

    def fit(self, activities: Ints, rounds: int) -> float:
        """Move each value in turn while that saves bits, and return the bits that are left."""
        laid_out = _gathered(np.array([len(self.marks) - 1]), [self]).model()
        memory = np.zeros(MEMORY, np.int64)

        def bits(values: Ints) -> float:
            if not model.has_room(values):
                return np.inf
            laid_out.numbers[:], laid_out.curves[:] = values[:NUMBERS], _curve(values)
            seen, opens = self._seen, self._opens
            return compiled_coder.weigh(laid_out, 0, seen, opens, activities, _BITS, memory)

        least, strides = bits(self.values), self._strides.copy()
        for _ in range(rounds):
            for at in np.flatnonzero(strides):
                for stride in (strides[at], -strides[at]):
                    tried = self.values.copy()
                    tried[at] = min(max(tried[at] + stride, _LEAST[at]), _MOST[at])
                    # A gain of under a bit in all is chance, and would starve codes not yet seen.
                    if (cost := bits(tried)) < least - 1:
                        least, self.values, strides[at] = cost, tried, int(stride * 1.5)
                        break
                else:
                    strides[at] = int(strides[at] / 2)
        return least


def _curve(values: Ints) -> Ints:
    rises = values[NUMBERS:]
    knots: Ints = np.append(0, rises.cumsum() * (SLOTS // 2 - 1) // rises.sum())
    return knots


def _gathered(alphabets: Ints, columns: list[_Column]) -> Curves:
    return Curves(
        alphabets,
        np.array([it.values[:NUMBERS] for it in columns], np.int32),
        np.concatenate([it.marks for it in columns]).astype(np.int16),
        np.array([_curve(it.values) for it in columns], np.int16),
    )


def _ranks(seen: Ints, count: int) -> Floats:
    """Return what would part the positions from 1 up, if values had a logistic distribution."""
    often = np.bincount(seen, minlength=count)[1:] + 1.0
    below = often.cumsum()[:-1] / often.sum()
    logits: Floats = np.log(below / (1 - below))
    return logits


def _marks(parting: Floats, seen: Ints, count: int) -> Ints:
    """Return the ends of every position, with the usual one near zero."""
    if count < 4:
        return np.array([-REACH // 2, -REACH // 2, 0, REACH // 2][: count + 1])
    usual = int(np.median(seen)) - 1 if len(seen) else count // 2
    inner = parting.clip(-1e30, 1e30)
    inner = inner - inner[min(max(usual, 0), count - 3)]
    widths = np.diff(inner)
    low, high = inner[0] - 2 * widths[:3].mean(), inner[-1] + 2 * widths[-3:].mean()
    ends = np.concatenate([[low, low], inner, [high]])
    marks: Ints = np.rint(ends / max(-low, high, 1e-300) * REACH).astype(np.int64)
    return marks
