"""What a join knows of one site, as disjoint stretches of ticks."""

from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter

from thinwire.operators.blocks import Run

_STOP = attrgetter("stop")


@dataclass(slots=True)
class Segment:
    """Ticks that all have the same evidence."""

    start: int
    stop: int
    runs: list[Run | None] | None
    """For each input, a run that covers the segment. None once the segment is closed."""
    due: float | None = None
    """When to emit it, if it holds anything that has not been emitted."""


@dataclass(slots=True)
class Lease:
    """An input's promise that it would have spoken by now, had its last partial changed."""

    start: int
    """The first tick that the input has not vouched for."""
    last: Run | None
    """Its last tick, or None if it said that nothing should be assumed."""
    since: float
    """When it spoke."""
    opened_to: int
    assumed_to: int


@dataclass(slots=True)
class Timeline:
    """The part of a site's history that is in memory."""

    inputs: int
    segments: list[Segment] = field(default_factory=list)
    leases: dict[int, Lease] = field(default_factory=dict)

    def insert(self, segment: Segment) -> None:
        """Add a segment that overlaps no other."""
        self.segments.insert(bisect_right(self.segments, segment.start, key=_STOP), segment)

    def cover(self, start: int, stop: int) -> list[Segment]:
        """Return segments that tile the ticks exactly, splitting old ones and filling gaps.

        Closed segments are never split, so the first and last may reach further.
        """
        segments = self.segments
        index = bisect_right(segments, start, key=_STOP)
        tiles = []
        while start < stop:
            segment = segments[index] if index < len(segments) else None
            if segment is None or segment.start > start:
                end = stop if segment is None else min(stop, segment.start)
                segment = Segment(start, end, [None] * self.inputs)
                segments.insert(index, segment)
            elif segment.runs is not None:
                if segment.start < start:
                    before = Segment(segment.start, start, segment.runs.copy(), segment.due)
                    segments.insert(index, before)
                    segment.start = start
                    index += 1
                if segment.stop > stop:
                    after = Segment(stop, segment.stop, segment.runs.copy(), segment.due)
                    segments.insert(index + 1, after)
                    segment.stop = stop
            tiles.append(segment)
            start = segment.stop
            index += 1
        return tiles

    def reopen(self, closed: Segment, start: int, stop: int) -> None:
        """Make some ticks of a closed segment as if nothing had been heard of them."""
        index = bisect_right(self.segments, closed.start, key=_STOP)
        rest = [Segment(closed.start, start, None), Segment(stop, closed.stop, None)]
        self.segments[index : index + 1] = [it for it in rest if it.start < it.stop]

    def compact(self) -> None:
        """Drop the segments that hold nothing, and make closed neighbours one."""
        kept: list[Segment] = []
        for segment in self.segments:
            if segment.runs is not None:
                if segment.due is not None or any(segment.runs):
                    kept.append(segment)
            elif kept and kept[-1].runs is None and kept[-1].stop == segment.start:
                kept[-1].stop = segment.stop
            else:
                kept.append(segment)
        self.segments = kept
