"""Rollout messages between a gateway's two brokers, for children that reach only the local one."""

from collections import deque
from collections.abc import Collection, Iterable

from thinwire.bundle.pipeline import Pipeline
from thinwire.transport.link import Endpoint, Link
from thinwire.transport.pieces import cut
from thinwire.transport.topics import Topics


class Relay:
    """Keeps the retained messages on some topics of one broker retained on another."""

    def __init__(self, source: Endpoint, filters: list[str], keepalive_s: int) -> None:
        self._arrived: deque[tuple[str, bytes]] = deque(maxlen=1 << 16)
        self._kept: dict[str, bytes] = {}
        self._connects = 0
        self._connection = source.connect(
            filters, lambda topic, payload, _: self._arrived.append((topic, payload)), keepalive_s
        )

    def close(self) -> None:
        self._connection.close()

    def pass_on(self, target: Link) -> None:
        """Publish what is new, and all of it again on a new connection."""
        if not target.connected:
            return
        news = {} if target.connects == self._connects else self._kept.copy()
        self._connects = target.connects
        while self._arrived:
            topic, payload = self._arrived.popleft()
            if self._kept.get(topic, b"") != payload:
                news[topic] = self._kept[topic] = payload
        for topic, payload in news.items():
            for piece in cut(topic, payload, target):
                target.publish(*piece, 1, retain=True)


def relayed_topics(
    pipeline: Pipeline, sites: Iterable[str], nodes: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the filters to pass down to the nodes below `nodes`, and those to pass up."""
    topics, sites = Topics(pipeline.name), list(sites)
    above = {name: set(pipeline.ancestors(name)) for name in pipeline.devices}
    below = [name for name in above if name not in nodes and above[name] & set(nodes)]
    down = [topics.offers(site, node) for site in [None, *sites] for node in below]
    down += [topics.part(node, "+") for node in below]
    down += [topics.holdings(site, node) for site in sites for node in above if node not in below]
    return down, [topics.holdings(site, node) for site in sites for node in below]
