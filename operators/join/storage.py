"""The form in which a join's segments and leases are stored."""

import marshal
from typing import Any, NamedTuple, Protocol

import numpy as np

from thinwire.operators.blocks import Run
from thinwire.operators.join.timeline import Lease, Segment

LEASES = -(2**62)
"""The `start` and `stop` of the entry that holds a site's leases."""

MARSHAL_VERSION = 4


class Entry(NamedTuple):
    """One segment, or one site's leases. A site's entries differ in `stop`."""

    site: str
    start: int
    stop: int
    due: float | None
    content: bytes | None


class Changes(NamedTuple):
    """What to remove from a store, and then add to it, for it to hold all that a join knows."""

    removed: list[Entry]
    added: list[Entry]


class JoinStore(Protocol):
    """Where a join keeps what it is not working on."""

    def touching(self, site: str, start: int, stop: int) -> list[Entry]:
        """Return the entries that overlap or adjoin the ticks."""

    def beyond(self, site: str, tick: int) -> bool:
        """Whether any entry has ticks from `tick` on."""

    def due(self, now: float) -> list[Entry]:
        """Return the earliest of the entries whose time has come."""


def store_segment(site: str, segment: Segment) -> Entry:
    start, stop = segment.start, segment.stop
    content = None
    if segment.runs is not None:
        runs = [run and flatten_run(run.between(start, stop)) for run in segment.runs]
        content = marshal.dumps(runs, MARSHAL_VERSION)
    return Entry(site, start, stop, segment.due, content)


def recall_segment(entry: Entry) -> Segment:
    runs = None
    if entry.content is not None:
        runs = [flat and build_run(*flat) for flat in marshal.loads(entry.content)]
    return Segment(entry.start, entry.stop, runs, entry.due)


def store_leases(site: str, leases: dict[int, Lease], due: float) -> Entry:
    flat = {
        slot: (it.start, it.last and flatten_run(it.last), it.since, it.opened_to, it.assumed_to)
        for slot, it in leases.items()
    }
    return Entry(site, LEASES, LEASES, due, marshal.dumps(flat, MARSHAL_VERSION))


def recall_leases(entry: Entry) -> dict[int, Lease]:
    return {
        slot: Lease(start, last and build_run(*last), *rest)
        for slot, (start, last, *rest) in marshal.loads(entry.content or b"").items()
    }


def flatten_run(run: Run) -> tuple[Any, ...]:
    partials, lacking = run.partials, run.lacking
    flat = run.start, run.stop, partials.dtype.str, len(partials), partials.tobytes(), run.evidence
    # An ordinary run has the form that the first release wrote.
    if lacking is None:
        return (*flat, run.era) if run.era else flat
    return *flat, run.era, (len(lacking), lacking.tobytes())


def build_run(
    start: int,
    stop: int,
    dtype: str,
    width: int,
    content: bytes,
    evidence: bytes,
    era: int = 0,
    lacked: tuple[int, bytes] | None = None,
) -> Run:
    partials = np.frombuffer(content, dtype).reshape(width, -1)
    lacking = np.frombuffer(lacked[1], bool).reshape(lacked[0], -1) if lacked else None
    return Run(start, stop, partials, evidence, False, era, lacking)
