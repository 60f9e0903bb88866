"""The cloud's join for a node that answers: its frames wait for nothing."""

from itertools import pairwise

import numpy as np

from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.join.join import Join, Joined
from thinwire.operators.offload.answers import shortfall_of

_GUESS_SHORTFALL = 30_000
"""A guess must rank below a heard answer, however little that one had to look back on."""


class AnswerJoin(Join):
    """A join of one input, which has already waited for its devices.

    An answer that may yet be revised is emitted as it comes, and `revision` ranks it. Only final
    ones are remembered, so that no duplicate of theirs, and nothing worse, follows them.
    """

    def take(self) -> list[Joined]:
        return [_ranked(it) if Evidence.ASSUMED in it.evidence else it for it in super().take()]

    def add(self, site: str, slot: int, run: Run, now: float, age_s: float = 0.0) -> None:
        if run.skipped is not None:
            super().add(site, slot, run, now, age_s)
            return
        shortfalls = run.partials[0]
        heard = min(run.evidence) >= Evidence.ABSENT
        if heard and not shortfalls.any():
            super().add(site, slot, run, now, age_s)
            return
        if self._timing.lease_ticks:
            self._renew(site, slot, run, now, age_s)
        breaks = np.flatnonzero(np.diff(shortfalls)) + 1
        for first, end in pairwise([0, *breaks.tolist(), len(shortfalls)]):
            part = run.between(run.start + first, run.start + end)._replace(holds=run.holds)
            if heard and not shortfalls[first]:
                super().add(site, slot, part, now, age_s)
            elif run.era or not self.is_complete(site, part.start, part.stop):
                shortfall = shortfall_of(int(shortfalls[first]))
                self._ready.append(Joined(site, *part[:2], [part], shortfall))


def _ranked(guess: Joined) -> Joined:
    is_preview = Evidence.PRESENT in guess.evidence
    return guess._replace(shortfall=guess.shortfall + _GUESS_SHORTFALL * (1 if is_preview else 2))
