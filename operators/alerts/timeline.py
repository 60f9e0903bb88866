"""One site's alerts, kept true to the highest revision of each tick.

Invariants:

- A tick's verdict is replaced only by one that ranks higher. So duplicates, order, batching and
  restarts do not change the episodes, and saved pages may be ahead of the predictions' source.
- Pages divide time between them. Each holds the latches with which it is entered, so a revision
  costs its own page, and the following ones for as long as it makes a difference.
- No clock is read. The caller says for how long predictions are overdue.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from thinwire.operators.alerts.latches import Episode, Latches, Stretch, follow, lasting
from thinwire.operators.alerts.rules import Rules

FOREVER_NS = 2**63 - 1
STRETCHES_A_PAGE = 8
_START, _STOP = itemgetter(0), itemgetter(1)


@dataclass(slots=True)
class Page:
    """The predictions of a span of time, and what they did to the latches."""

    start_ns: int = -FOREVER_NS
    stop_ns: int = FOREVER_NS
    before: Latches = field(default_factory=lambda: (None, {}))
    after: Latches = field(default_factory=lambda: (None, {}))
    stretches: list[Stretch] = field(default_factory=list)
    ended: list[tuple[Any, ...]] = field(default_factory=list)
    """The episodes that end in it, as plain tuples."""


class Pages(Protocol):
    """Where one site's pages are kept. It may forget the oldest, which are then not revised."""

    def reaching(self, time_ns: int) -> Page | None:
        """Return the first page that stops after a time."""

    def put(self, page: Page) -> None:
        """Keep a page, in place of any with the same stop."""

    def clear(self) -> None: ...


class Change(NamedTuple):
    """An episode that is new, has a new end, or turns out not to have happened."""

    episode: Episode
    withdrawn: bool = False


class Timeline:
    """Takes one site's stretches in any order, and says how its episodes change."""

    def __init__(self, rules: Rules, pages: Pages, lasting: Iterable[Episode] = ()) -> None:
        self._rules, self._pages = rules, pages
        self.lasting = list(lasting)
        """The episodes that had not ended at the last `settle`. Save it beside the pages."""
        self._last = pages.reaching(FOREVER_NS - 1) or Page()
        self._touched: dict[int, Page] = {}

    @property
    def has_news(self) -> bool:
        """Whether any tick has changed since the last `settle`."""
        return bool(self._touched)

    @property
    def end_ns(self) -> int | None:
        """Where the latest settled prediction ends."""
        return self._last.after[0]

    def add(self, stretch: Stretch) -> None:
        start_ns, stop_ns, revision, verdict = stretch
        while start_ns < stop_ns:
            page = self._reaching(start_ns)
            piece = max(start_ns, page.start_ns), min(stop_ns, page.stop_ns), revision, verdict
            if piece[0] < piece[1] and _overlay(page.stretches, piece):
                self._touched[page.stop_ns] = page
            start_ns = page.stop_ns

    def settle(self, overdue_ns: int = 0) -> list[Change]:
        """Bring the pages up to date, and return the changes since the last call."""
        old, new = list(self.lasting), list[Episode]()
        for stop_ns in sorted(self._touched):
            page = self._touched.get(stop_ns)
            while page:
                self._touched.pop(page.stop_ns, None)
                old += map(Episode._make, page.ended)
                after = page.after
                new += self._rewrite(page)
                if page is self._last or page.after == after:
                    break
                after, page = page.after, self._reaching(page.stop_ns)
                page.before = after
        self.lasting = lasting(self._rules, self._last.after, overdue_ns)
        return _changes(old, new + self.lasting)

    def carry_on(self, overdue_ns: int = 0) -> list[Change]:
        """Go on from pages that other rules made, and revise none of their ticks again.

        An alert whose rule still exists stays as it is, and any other ends.
        """
        end_ns, latches = self._last.after
        if end_ns is None:
            return []
        known = self._rules.holds
        kept = {it: (was[0], 0, was[2], 0) for it, was in latches.items() if it[0] in known}
        self._last = Page(end_ns, FOREVER_NS, (end_ns, kept), (end_ns, kept))
        self._pages.clear()
        self._pages.put(self._last)
        ended = [cut_short(it, end_ns + overdue_ns) for it in self.lasting if it.rule not in known]
        self.lasting = [it for it in self.lasting if it.rule in known]
        return ended + self.settle(overdue_ns)

    def _reaching(self, time_ns: int) -> Page:
        if time_ns >= self._last.start_ns:
            return self._last
        page = self._pages.reaching(time_ns)
        if page is None or page.stop_ns == FOREVER_NS:
            return self._last
        return self._touched.get(page.stop_ns, page)

    def _rewrite(self, page: Page) -> list[Episode]:
        """Follow a page anew. If it has grown long, its first stretches become pages too."""
        episodes, stretches, first = [], page.stretches, 0
        while len(stretches) - first > 2 * STRETCHES_A_PAGE:
            some = stretches[first : (first := first + STRETCHES_A_PAGE)]
            after, ended = follow(self._rules, page.before, some)
            stop_ns, plain = stretches[first][0], [it[:] for it in ended]
            self._pages.put(Page(page.start_ns, stop_ns, page.before, after, some, plain))
            page.start_ns, page.before = stop_ns, after
            episodes += ended
        del stretches[:first]
        page.after, ended = follow(self._rules, page.before, stretches)
        page.ended = [it[:] for it in ended]
        self._pages.put(page)
        return episodes + ended


def cut_short(episode: Episode, end_ns: int) -> Change:
    """End an episode that its rule no longer follows."""
    return Change(episode._replace(end_ns=max(end_ns, episode.start_ns)))


def _overlay(stretches: list[Stretch], new: Stretch) -> bool:
    """Let `new` have the ticks at which it ranks highest, and return whether there were any."""
    at_ns, stop_ns, rank = new[0], new[1], new[2:]
    first, last = (
        bisect_left(stretches, at_ns, key=_STOP),
        bisect_right(stretches, stop_ns, key=_START),
    )
    before, after = stretches[first:last], list[Stretch]()

    def keep(start_ns: int, end_ns: int, own: tuple[Any, ...]) -> None:
        if start_ns < end_ns:
            if after and after[-1][1] == start_ns and after[-1][2:] == own:
                start_ns = after.pop()[0]
            after.append((start_ns, end_ns, own[0], own[1]))

    for old in before:
        low, high = max(old[0], new[0]), min(old[1], stop_ns)
        keep(at_ns, low, rank)
        keep(old[0], low, old[2:])
        keep(low, high, max(rank, old[2:]))
        keep(high, old[1], old[2:])
        at_ns = high
    keep(at_ns, stop_ns, rank)
    stretches[first:last] = after
    return after != before


def _changes(old: list[Episode], new: list[Episode]) -> list[Change]:
    known, kept = set(old), {it[:4] for it in new}
    changes = [Change(it) for it in new if it not in known]
    changes += [Change(it, withdrawn=True) for it in old if it[:4] not in kept]
    return sorted(changes, key=lambda it: (it.episode.start_ns, it.episode[:3]))
