"""The channels that joined ticks lacked. A node's channels are stacked as its partials are."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, compress

import numpy as np

from thinwire.operators.blocks import Bools, Ints
from thinwire.operators.join.join import Joined


def stack_lacking(joined: Sequence[Joined], counts: Iterable[int]) -> Bools | None:
    """Return the (channels, ticks) that go with `stack`, or None if no channel was lacking.

    `counts` has each input's number of channels. A stretch may have one run for all inputs.
    """
    *firsts, channels = accumulate(counts, initial=0)
    lacking, at = None, 0
    for _, start, stop, runs, _ in joined:
        for first, run in zip(firsts, runs, strict=False):
            if (own := run.lacking) is None:
                continue
            if lacking is None:
                lacking = np.zeros((channels, sum(it.stop - it.start for it in joined)), bool)
            if own.shape[1] > 1:
                own = own[:, start - run.start : stop - run.start]
            lacking[first : first + len(own), at : at + stop - start] = own
        at += stop - start
    return lacking


def name_lacking(channels: Sequence[str], lacking: Bools) -> tuple[list[list[str]], Ints]:
    """Return the distinct lists of lacking channels, and which of them each tick has."""
    which, examples = np.zeros(lacking.shape[1], np.int64), np.zeros(1, np.int64)
    for eight in np.packbits(lacking[lacking.any(axis=1)], axis=0):
        _, examples, which = np.unique(which << 8 | eight, return_index=True, return_inverse=True)
    return [list(compress(channels, marks)) for marks in lacking[:, examples].T.tolist()], which
