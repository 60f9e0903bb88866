"""The node sets of one process: one for each rollout generation that is still in use.

A site runs several generations side by side from when its nodes take up a new one until all of
the site has. A gateway can go on merging late frames of a generation that has been left.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.edge.nodes.device import Reached
from thinwire.edge.nodes.node_set import Frames, NodeSet
from thinwire.edge.offload.answerer import AnswerHandler
from thinwire.edge.readings.parser import Parser
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.live_order import Now
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.frames.header import TICK_LIMIT, generation_of
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

MOST_AT_ONCE = 4
"""While a node stays away, the others run its generation and at most three of the newest."""
SHARES_KEPT = 16
ALWAYS = -TICK_LIMIT

log = logging.getLogger(__name__)


class Delivered(NamedTuple):
    """A generation's bundle, as far as this process needs it."""

    bundle_id: str
    shares: dict[str, bytes]
    needed: list[str]
    look_back: int


class Generations:
    """Which bundles a process runs at each site. With no `sites`, it runs `base` at any."""

    def __init__(
        self,
        base: Bundle,
        sites: Iterable[str],
        nodes: Sequence[str],
        store: Store,
        counters: Counters,
        make_parser: Callable[[Sequence[Channel]], Parser],
        now: Now,
        answer_handler: AnswerHandler | None = None,
        *,
        compiled: bool = False,
    ) -> None:
        self.base = base
        self._answer_handler = answer_handler
        self._compiled = compiled
        self.nodes = nodes
        children = {it for node in nodes for it in base.pipeline.children(node)}
        self.has_outside_children = bool(children - set(nodes))
        self._store = store
        self.counters = counters
        self._make_parser = make_parser
        self.live: dict[str, dict[int, int]] = {
            site: store.get(f"generations/{site}") or {0: ALWAYS} for site in sites
        }
        """For each site, its generations and the first tick from which each is right."""
        self._node_sets: dict[int, NodeSet] = {}
        self._parsers: dict[int, Parser] = {}
        self._delivered: dict[int, Delivered] = {}
        self._reached: dict[str, Reached] = {}
        self._steps: dict[str, int] = {}
        self._unsaved: dict[str, Any] = {}
        self._restarted = bool(store.names("device/"))
        for site, generations in self.live.items():
            for generation in generations:
                self._node_set(generation).wake([site], now)
        self._note_running()

    @property
    def node_sets(self) -> Iterable[NodeSet]:
        """Those that run, and those that only merge late frames."""
        return self._node_sets.values()

    @property
    def changed(self) -> bool:
        return bool(self._unsaved) or any(node_set.changed for node_set in self._node_sets.values())

    @property
    def has_unsaved_rollout(self) -> bool:
        return bool(self._unsaved)

    def delivered(self, generation: int) -> Delivered | None:
        if generation not in self._delivered and (it := self._store.get(f"bundle/{generation}")):
            self._delivered[generation] = Delivered(*it)
        return self._delivered.get(generation)

    def running(self) -> list[NodeSet]:
        """Return the node sets that take readings at any site, the newest first."""
        return [self._node_set(generation) for generation in self._running]

    def runs(self, site: str, node_set: NodeSet) -> bool:
        """Whether a site's readings go to `node_set`."""
        return not self.live or node_set.generation in self.live[site]

    def parser(self, node_set: NodeSet) -> Parser:
        if node_set.generation not in self._parsers:
            self._parsers[node_set.generation] = self._make_parser(node_set.channels)
        return self._parsers[node_set.generation]

    def note_recorded(self, site: str, until: int) -> None:
        """Note how far a site's recording has come, which is where a new generation would begin."""
        self._reached[site] = Reached(until, live=False)

    def note_heard(self, site: str, time_ns: int, node_set: NodeSet) -> None:
        """The same for a live reading."""
        if node_set.generation == max(self.live[site]):
            # The lower of two stamps, since the device has not yet judged either.
            step = to_ticks(time_ns, self.base.pipeline.step_ns) + 1
            self._reached[site] = Reached(min(self._steps.get(site, step), step), live=True)
            self._steps[site] = step

    def assign(self, frames: Frames) -> list[tuple[NodeSet, Frames]]:
        """Find the node sets for a child's frames. It must send the others again."""
        by_generation: dict[int, list[bytes]] = {}
        passed_on = self.base.pipeline.heartbeat_ticks
        for payload in frames.payloads:
            generation = 0 if passed_on else generation_of(payload)[0]
            by_generation.setdefault(generation, []).append(payload)
        assigned = []
        for generation, payloads in by_generation.items():
            if generation > max(self.live[frames.site]):
                source = f"{frames.site}/{frames.node}"
                detail = f"this gateway has yet to take up generation {generation}, so they wait"
                self.counters.set_aside("generation", source, detail, len(payloads))
                continue
            # The first node set finds those of a generation that this node never had undecodable.
            node_set = self._node_set(generation if self.delivered(generation) else 0)
            assigned.append((node_set, frames._replace(payloads=payloads)))
        return assigned

    def can_adopt(self, site: str) -> bool:
        """After a restart, how far a site's readings have come shows only with the next one."""
        running = self._node_sets[max(self.live[site])]
        return not self._restarted or site in self._reached or running.is_live(site)

    def check(self, delivered: Delivered) -> None:
        """Raise whatever would stop these nodes from running a bundle."""
        bundle = assembled(delivered.shares)
        for name in self.nodes:
            if (node := bundle.node(name)).devices:
                node.frames.unpack([])
        with closing(Store()) as scratch:
            NodeSet(bundle, self.nodes, scratch, Counters(quiet=True))

    def adopt(self, site: str, generation: int, delivered: Delivered, now: Now) -> None:
        """Run a new generation at a site, beside those that it has."""
        if self.delivered(generation) is None:
            self._delivered[generation] = delivered
            self._unsaved[f"bundle/{generation}"] = delivered[:]
        live, reached = self.live[site], self._reached.get(site)
        if reached is None:
            # With no reading since the start, only values that are held can be going on.
            step = to_ticks(now.wall_ns, self.base.pipeline.step_ns) + 1
            reached = Reached(step, live=True) if self._node_sets[max(live)].is_live(site) else None
        node_set = self._node_set(generation)
        begins = reached and node_set.succeed(self._node_sets[max(live)], site, reached, now)
        live[generation] = ALWAYS if begins is None else begins + delivered.look_back - 1
        for surplus in sorted(live)[1 : 1 - MOST_AT_ONCE]:
            self._leave(site, surplus, ALWAYS)
        self._unsaved[f"generations/{site}"] = live
        self._note_running()
        log.info("%s: took up bundle %s, generation %d", site, delivered.bundle_id, generation)

    def leave_before(self, site: str, generation: int, tick: int) -> None:
        """Stop a site's earlier generations, once they have covered every tick before `tick`."""
        for earlier in [it for it in self.live[site] if it < generation]:
            self._leave(site, earlier, tick)

    def save(self) -> None:
        """As `NodeSet.save`."""
        for node_set in self._node_sets.values():
            node_set.save()
        for name, value in self._unsaved.items():
            self._store.put(name, value)
        if self._unsaved:
            stored = sorted(int(name.split("/")[1]) for name in self._store.names("bundle/"))
            for generation in set(stored[:-SHARES_KEPT]) - set(self._running):
                self._store.put(f"bundle/{generation}", None)

    def saved(self) -> None:
        self._unsaved.clear()
        for node_set in self._node_sets.values():
            node_set.saved()
        # Only a gateway has any use for a generation that it has left, and for few of them.
        left = sorted(self._node_sets.keys() - set(self._running), reverse=True)
        for generation in left[MOST_AT_ONCE:]:
            del self._node_sets[generation]
            self._parsers.pop(generation, None)

    def _leave(self, site: str, generation: int, tick: int) -> None:
        if self._node_sets[generation].retire(site, tick):
            del self.live[site][generation]
            self._unsaved[f"generations/{site}"] = self.live[site]
            self._note_running()
            log.info("%s: left generation %d", site, generation)

    def _note_running(self) -> None:
        running = {it for live in self.live.values() for it in live} or {0}
        self._running = sorted(running, reverse=True)
        self.counters.levels["generation"] = self._running[0]

    def _node_set(self, generation: int) -> NodeSet:
        if generation not in self._node_sets:
            delivered = self.delivered(generation)
            bundle = assembled(delivered.shares) if delivered else self.base
            self._node_sets[generation] = NodeSet(
                bundle,
                self.nodes,
                self._store,
                self.counters,
                compiled=self._compiled,
                generation=generation,
                answer_handler=self._answer_handler,
            )
        return self._node_sets[generation]


def assembled(shares: Mapping[str, bytes]) -> Bundle:
    """Put the shares of a process's nodes together."""
    bundles = [parse_bundle(share, f"the update of {node}") for node, share in shares.items()]
    if (top := bundles[0].pipeline.offload.node) and top in shares:
        return bundles[list(shares).index(top)]
    parts = {name: part for bundle in bundles for name, part in bundle.parts.items()}
    return Bundle(bundles[0].pipeline, parts, lambda: bundles[0].cloud)
