"""The eras of a device's ticks: which are in doubt, which were sent, and which are withdrawn.

This only keeps the books. `LiveOrder` judges the clocks.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from thinwire.operators.blocks import IN_DOUBT

MAX_WITHDRAWN_TICKS = 2**20
_SPANS_KEPT = 64
_FOR_EVER = 2**60


class Span(NamedTuple):
    """Ticks that all have one era."""

    start: int
    stop: int
    era: int = 0
    is_open: bool = False
    """Whether they are still to be sent, in that era."""

    def in_hops(self, hop_ticks: int, offset_ticks: int) -> "Span":
        """Return the span of the rows of features that end in these ticks."""
        start, stop = (-((offset_ticks - step) // hop_ticks) for step in (self.start, self.stop))
        return self._replace(start=start, stop=stop)


def tile(spans: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    """Cut ticks along disjoint, rising spans. Those in no span are open, in era 0."""
    for span in spans:
        if span.start < stop and span.stop > start:
            if span.start > start:
                yield Span(start, span.start, is_open=True)
            first, start = max(start, span.start), min(stop, span.stop)
            yield span._replace(start=first, stop=start)
    if start < stop:
        yield Span(start, stop, is_open=True)


class Eras:
    """One device's books."""

    def __init__(self) -> None:
        self._sent: list[Span] = []
        """Ticks closed before a step of the clock, disjoint and rising. Open ones are withdrawn."""
        self._doubt = (0, 0)
        """The latest ticks in doubt since that step."""
        self._withdrawn: list[Span] = []

    @property
    def doubted_since(self) -> int | None:
        """The first tick in doubt, if the doubt goes on."""
        return self._doubt[0] if self._doubt[1] == _FOR_EVER else None

    def doubt(self, since: int) -> None:
        if self.doubted_since is None:
            self._doubt = (since, _FOR_EVER)

    def trust(self, since: int) -> None:
        self._doubt = (min(self._doubt[0], since), since)

    def has_sent(self, tick: int) -> bool:
        """Whether a tick has been sent, and stands."""
        for start, stop, _, is_open in self._sent:
            if start <= tick < stop:
                return not is_open
        return False

    def has_sent_from(self, tick: int) -> bool:
        return any(it.stop > tick and not it.is_open for it in self._sent)

    def spans(self) -> list[Span]:
        """Return the ticks that are not simply to be sent in era 0."""
        if not (self._sent or self._doubt[1]):
            return []
        doubted = [it for it in tile(self._sent, *self._doubt) if it.is_open and not it.era]
        return sorted(self._sent + [it._replace(era=IN_DOUBT) for it in doubted])

    def jump(self, start: int, stop: int, but: tuple[int, int]) -> None:
        """Note that the clock has stepped, and that these ticks were sent since it last did."""
        self._doubt = (0, 0)
        for first, end in ((start, min(stop, but[0])), (max(start, but[1]), stop)):
            for span in list(tile(self._sent, first, end)):
                self._put(span._replace(is_open=False))
        while len(self._sent) > _SPANS_KEPT:
            # Forgetting a withdrawal would cost the right readings, and another span only repeats.
            self._sent.remove(min(self._sent, key=lambda it: (it.is_open, it.start)))

    def withdraw(self, start: int) -> None:
        """Open the ticks that have been sent from `start` on, each in its next era."""
        room = MAX_WITHDRAWN_TICKS
        for first, end, era, is_open in list(tile(self._sent, start, _FOR_EVER)):
            if room and not is_open:
                span = Span(first, min(end, first + room), max(era, IN_DOUBT) + 1, is_open=True)
                room -= span.stop - span.start
                self._put(span)
                self._withdrawn.append(span)

    @property
    def has_withdrawn(self) -> bool:
        return bool(self._withdrawn)

    def take_withdrawn(self) -> list[Span]:
        """Return what has been withdrawn since the last call."""
        withdrawn, self._withdrawn = self._withdrawn, []
        return withdrawn

    def inherit(self, old: "Eras") -> None:
        """Take over what the device of an earlier bundle has withdrawn, so as to outrank that."""
        self._sent = [it for it in old._sent if it.is_open]

    def state(self) -> dict[str, Any]:
        return {
            "sent": [it[:] for it in self._sent],
            "doubt": self._doubt,
            "withdrawn": [it[:] for it in self._withdrawn],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for fields in state["sent"]:
            self._put(Span(*fields))
        self._doubt = state.get("doubt", (0, 0))
        self._withdrawn = [Span(*it) for it in state.get("withdrawn", ())]

    def _put(self, span: Span) -> None:
        if span.start < span.stop:
            before = [it._replace(stop=min(it.stop, span.start)) for it in self._sent]
            after = [it._replace(start=max(it.start, span.stop)) for it in self._sent]
            self._sent = [it for it in (*before, span, *after) if it.start < it.stop]
