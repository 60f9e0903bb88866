"""Live messages on their way to a node: parsed, given a site and a time, or counted."""

from collections.abc import Collection, Iterator
from typing import Any

from thinwire.edge.readings.parser import Parser
from thinwire.operators.errors import BadData
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters

Heard = tuple[str, int, dict[str, float | None], Now]
"""A site, a time, values by channel, and when they arrived."""


def hear(
    item: Any, parser: Parser, sites: Collection[str], now: Now, counters: Counters
) -> Iterator[Heard]:
    """Yield the readings in one item from a source. One with no time is stamped on arrival."""
    source = getattr(item, "topic", None) or "readings"
    try:
        if isinstance(item, BadData):
            raise item
        readings = parser.parse(item)
    except BadData as error:
        # A message that found the queue full may well have been sound.
        note = counters.lose if error.cause == "queue full" else counters.set_aside
        note(error.cause, source, str(error))
        readings = []
    while parser.set_aside:
        cause, count = parser.set_aside.popitem()
        counters.set_aside(cause, source, parser.examples.get(cause, ""), count)
    arrived: Now = getattr(item, "arrived", None) or now
    for site, time_ns, values in readings:
        if site is None and len(sites) == 1:
            (site,) = sites
        if site is None or site not in sites:
            counters.set_aside(
                "site", source, f"expected a site that this process serves, got {site!r}"
            )
        else:
            counters.counts["readings"] += 1
            yield site, arrived.wall_ns if time_ns is None else time_ns, values, arrived
