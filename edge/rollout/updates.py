"""A node's side of a rollout.

A node takes up a generation once it has a trusted offer and the share that the offer names, and
its gateways have taken it up. It then tells its site which generations it runs, and from which
tick. When one is run by all, the earlier ones are left, each node waiting until it has passed
that tick. So every tick is complete in some generation, whoever is down or offline meanwhile.
"""

from collections import deque
from collections.abc import Sequence
from os import PathLike

import orjson

from thinwire.edge.rollout.generations import ALWAYS, Delivered, Generations
from thinwire.operators.errors import BadData
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.transport import offers, pieces
from thinwire.transport.link import Link
from thinwire.transport.offers import Offer
from thinwire.transport.topics import Topics

VERSION = 1
_LOOK_EVERY_NS = 100_000_000
_Holdings = dict[int, int]


class Updates:
    """Follows the offers to the nodes of `generations`."""

    def __init__(
        self, generations: Generations, trust: Sequence[str | PathLike[str]], counters: Counters
    ) -> None:
        self._generations = generations
        self._keys = [offers.trusted_key(path) for path in trust]
        self._counters = counters
        self._pipeline = pipeline = generations.base.pipeline
        self._topics = topics = Topics(pipeline.name)
        sites, nodes = list(generations.live), generations.nodes
        self._addressees = {topics.offers(s, n): (s, n) for s in [None, *sites] for n in nodes}
        self._speakers = {topics.holdings(s, n): (s, n) for s in sites for n in pipeline.devices}
        self.filters = [*self._addressees, *(topics.holdings(site, "+") for site in sites)]
        self._offers: dict[tuple[str | None, str], Offer] = {}
        self._holdings: dict[tuple[str, str], _Holdings] = {}
        self._refused: set[int] = set()
        self._shares: dict[str, bytes] = {}
        self._fetched: deque[tuple[str, bytes]] = deque(maxlen=4 * pieces.MAX_PIECES)
        self._fetching: dict[str, str] = {}
        """The digest that is expected on each topic."""
        self._arrived: dict[str, bytes] = {}
        self._pieces_on: dict[str, list[str]] = {}
        self._subscribed: list[str] = []
        self._fetcher: Link | None = None
        self._told: dict[str, tuple[int, _Holdings]] = {}
        self._look_ns = 0

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()

    def take(self, topic: str, payload: bytes, retained: bool) -> None:
        """Take a message on one of `filters`."""
        try:
            if payload and topic in self._addressees:
                self._take_offer(*self._addressees[topic], payload, retained)
            elif payload and topic in self._speakers:
                self._holdings[self._speakers[topic]] = _read_holdings(payload)
        except BadData as error:
            self._counters.set_aside(error.cause, topic, str(error))

    def step(self, connection: Link, now: Now) -> None:
        """Take up, announce and leave generations, as far as can be done now."""
        if now.monotonic_ns < self._look_ns:
            return
        generations = self._generations
        self._look_ns = now.monotonic_ns + max(_LOOK_EVERY_NS, 100_000 * len(generations.live))
        news = dict(self._fetched.popleft() for _ in range(len(self._fetched)))
        self._arrived |= news
        for topic in self._fetching.keys() & map(pieces.whole_of, news):
            self._take_share(topic)
        wanted: dict[str, str] = {}
        can_tell = connection.connected and not generations.has_unsaved_rollout
        for site, live in generations.live.items():
            if can_tell and max(live) and self._told.get(site) != (connection.connects, live):
                self._told[site] = (connection.connects, live.copy())
                holdings = write_holdings(live)
                for node in generations.nodes:
                    connection.publish(self._topics.holdings(site, node), holdings, 1, retain=True)
            if self._offers:
                wanted |= self._take_up(site, now)
            if len(live) > 1:
                self._leave(site)
        self._fetch(wanted, connection)

    def _fetch(self, wanted: dict[str, str], connection: Link) -> None:
        """Shares are large, so they are subscribed to only while they are wanted."""
        topics = [it for topic in wanted for it in self._pieces_on.get(topic, [topic])]
        if wanted == self._fetching and topics == self._subscribed:
            return
        self.close()
        self._fetching, self._subscribed, self._fetcher = wanted, topics, None
        if wanted:
            self._fetcher = connection.endpoint.connect(
                topics, lambda topic, payload, _: self._fetched.append((topic, payload))
            )
        else:
            self._shares, self._arrived, self._pieces_on = {}, {}, {}

    def _take_offer(self, site: str | None, node: str, payload: bytes, retained: bool) -> None:
        offer = offers.verify(payload, self._keys)
        if offer[:3] != (self._pipeline.name, site, node):
            raise BadData("misdirected update", "it was signed for another pipeline, site or node")
        known = self._offers.get((site, node))
        if known is None or offer.generation >= known.generation:
            self._offers[site, node] = offer
        elif not retained:
            raise BadData(
                "replayed update", f"its generation, {offer.generation}, is not the newest"
            )

    def _take_share(self, topic: str) -> None:
        try:
            share, self._pieces_on[topic] = pieces.join(topic, self._arrived)
            if share and (digest := offers.digest_of(share)) == self._fetching[topic]:
                self._shares[digest] = share
            elif share:
                raise BadData("altered update", "it is not what the offer was signed for")
        except BadData as error:
            self._counters.set_aside(error.cause, topic, str(error))

    def _take_up(self, site: str, now: Now) -> dict[str, str]:
        """Adopt the site's newest offers if all is ready, and return the shares that they need."""
        generations, nodes = self._generations, self._generations.nodes
        made = [it for node in nodes for to in (site, None) if (it := self._offers.get((to, node)))]
        generation = max((offer.generation for offer in made), default=0)
        newest = {offer.node: offer for offer in made if offer.generation == generation}
        if generation <= max(generations.live[site]) or len(newest) < len(nodes):
            return {}
        if generation in self._refused:
            return {}
        first, wanted = next(iter(newest.values())), {}
        if (delivered := generations.delivered(generation)) is None:
            wanted = {self._topics.part(node, generation): it.digest for node, it in newest.items()}
            if not self._shares.keys() >= set(wanted.values()):
                return wanted
            shares = {node: self._shares[offer.digest] for node, offer in newest.items()}
            delivered = Delivered(first.bundle_id, shares, first.needed, first.look_back)
        gateways = {it for node in nodes for it in self._pipeline.ancestors(node)} - set(nodes)
        if any(generation not in self._runs(site, it) for it in gateways & set(first.needed)):
            return wanted
        if not generations.can_adopt(site):
            return wanted
        try:
            if wanted:
                generations.check(delivered)
        except Exception as error:
            # The offer is retained, so a node that died of it would do so again at every start.
            self._refused.add(generation)
            detail = f"generation {generation} cannot run here: {error}"
            self._counters.set_aside("unusable update", site, detail)
            return {}
        generations.adopt(site, generation, delivered, now)
        return {}

    def _leave(self, site: str) -> None:
        for generation in sorted(self._generations.live[site], reverse=True)[:-1]:
            delivered = self._generations.delivered(generation)
            assert delivered is not None
            # This node's own word counts only once the broker has sent it back.
            runs = [self._runs(site, node) for node in delivered.needed]
            if all(generation in it for it in runs):
                tick = max(it[generation] for it in runs)
                self._generations.leave_before(site, generation, tick)
                return

    def _runs(self, site: str, node: str) -> _Holdings:
        return self._holdings.get((site, node), {0: ALWAYS})


def write_holdings(runs: _Holdings) -> bytes:
    """Return the message that says which generations a node runs, each from which tick."""
    return orjson.dumps({"version": VERSION, "runs": list(runs.items())})


def _read_holdings(payload: bytes) -> _Holdings:
    try:
        return {int(generation): int(tick) for generation, tick in orjson.loads(payload)["runs"]}
    except (ValueError, KeyError, TypeError) as error:
        raise BadData("malformed", "expected the generations that a node runs") from error
