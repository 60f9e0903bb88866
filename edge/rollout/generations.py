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
from thinwire.edge.nodes.node_set import Frames, NodeSet, Recorded
from thinwire.edge.offload.pending_answers import PendingAnswers
from thinwire.edge.readings.parser import Parser
from thinwire.edge.readings.receive import hear
from thinwire.edge.readings.recorder import Recorder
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
    """Passes readings and frames to the node sets of the generations that they concern."""

    def __init__(
        self,
        base: Bundle,
        sites: Iterable[str],
        nodes: Sequence[str],
        store: Store,
        counters: Counters,
        make_parser: Callable[[Sequence[Channel]], Parser],
        now: Now,
        recorder: Recorder | None = None,
        answer_handler: PendingAnswers | None = None,
    ) -> None:
        self.base = base
        self.recorder = recorder
        self.answer_handler = answer_handler
        self.nodes = nodes
        self._store = store
        self._counters = counters
        self._make_parser = make_parser
        self.live: dict[str, dict[int, int]] = {
            site: store.get(f"generations/{site}") or {0: ALWAYS} for site in sites
        }
        """For each site, its generations and the first tick from which each is right."""
        self._node_sets: dict[int, NodeSet] = {}
        self._parsers: dict[int, Parser] = {}
        self._channels: dict[int, Sequence[Channel]] = {}
        self._delivered: dict[int, Delivered] = {}
        self._reached: dict[str, Reached] = {}
        self._steps: dict[str, int] = {}
        self._unsaved: dict[str, Any] = {}
        self._restarted = bool(store.names("device/"))
        self._unheeded = Counters(quiet=True)
        for site, generations in self.live.items():
            for generation in generations:
                self._node_set(generation).wake([site], now)
        self._note_running()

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

    def set_time(self, unix_s: float | None) -> None:
        """Note the time by the clock of the far end, which shows when one here is ahead."""
        for node_set in self._node_sets.values():
            node_set.unix_s = unix_s

    def take_in(self, item: Any, now: Now) -> None:
        """Take one item from the source of readings."""
        if isinstance(item, Recorded):
            site = item.readings.site
            self._counters.counts["readings"] += len(item.readings.times_ns)
            self._reached[site] = Reached(item.until, live=False)
            for generation in self.live[site]:
                self._node_sets[generation].read(item, now)
            if self.recorder:
                self.recorder.read(item.readings, item.coded_by or self._channels[self._running[0]])
            return
        # Each bundle numbers its categories in its own way, so each has its own parser.
        counters, step_ns = self._counters, self.base.pipeline.step_ns
        for generation in self._running:
            parser, node_set = self._parsers[generation], self._node_sets[generation]
            for site, time_ns, values, arrived in hear(item, parser, self.live, now, counters):
                # The lower of two stamps, since the device has not yet judged either.
                step = to_ticks(time_ns, step_ns) + 1
                self._reached[site] = Reached(min(self._steps.get(site, step), step), live=True)
                self._steps[site] = step
                if generation in self.live[site]:
                    node_set.hear(site, time_ns, values, arrived)
                if self.recorder and generation == self._running[0]:
                    self.recorder.hear(site, time_ns, values, self._channels[generation])
            counters = self._unheeded

    def receive(self, frames: Frames) -> list[bytes]:
        """Take a child's frames, and return those that it need not send again."""
        by_generation: dict[int, list[bytes]] = {}
        passed_on = self.base.pipeline.heartbeat_ticks
        for payload in frames.payloads:
            generation = 0 if passed_on else generation_of(payload)[0]
            by_generation.setdefault(generation, []).append(payload)
        kept = []
        for generation, payloads in by_generation.items():
            if generation > max(self.live[frames.site]):
                source = f"{frames.site}/{frames.node}"
                detail = f"this gateway has yet to take up generation {generation}, so they wait"
                self._counters.set_aside("generation", source, detail, len(payloads))
                continue
            # The first node set finds those of a generation that this node never had undecodable.
            node_set = self._node_set(generation if self.delivered(generation) else 0)
            node_set.receive(frames._replace(payloads=payloads))
            kept += payloads
        return kept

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
            NodeSet(bundle, self.nodes, scratch, self._unheeded)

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

    def advance(self, now: Now) -> None:
        for node_set in self._node_sets.values():
            node_set.advance(now)
        if self.recorder:
            self.recorder.advance(now.monotonic_ns)

    def finish_readings(self, now: Now) -> None:
        for node_set in self._node_sets.values():
            node_set.finish_readings(now)

    def finish_joins(self) -> bool:
        return any(node_set.finish_joins() for node_set in self._node_sets.values())

    def take(self) -> list[Frames]:
        """Return the frames that are to leave the process."""
        node_sets = self._node_sets.values()
        return [
            frames
            for node_set in node_sets
            for frames in node_set.take()
            if node_set.leaves(frames)
        ]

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
            del self._node_sets[generation], self._parsers[generation]

    def _leave(self, site: str, generation: int, tick: int) -> None:
        if self._node_sets[generation].retire(site, tick):
            del self.live[site][generation]
            self._unsaved[f"generations/{site}"] = self.live[site]
            self._note_running()
            log.info("%s: left generation %d", site, generation)

    def _note_running(self) -> None:
        self._running = sorted({it for live in self.live.values() for it in live}, reverse=True)
        self._counters.levels["generation"] = self._running[0]

    def _node_set(self, generation: int) -> NodeSet:
        if generation not in self._node_sets:
            delivered = self.delivered(generation)
            bundle = assembled(delivered.shares) if delivered else self.base
            own = bundle, self.nodes, self._store, self._counters
            node_set = NodeSet(*own, generation=generation, answer_handler=self.answer_handler)
            channels = [it for name in self.nodes for it in bundle.parts[name].channels]
            self._node_sets[generation], self._parsers[generation] = (
                node_set,
                self._make_parser(channels),
            )
            self._channels[generation] = channels
        return self._node_sets[generation]


def assembled(shares: Mapping[str, bytes]) -> Bundle:
    """Put the shares of a process's nodes together."""
    bundles = [parse_bundle(share, f"the update of {node}") for node, share in shares.items()]
    if (top := bundles[0].pipeline.offload.node) and top in shares:
        return bundles[list(shares).index(top)]
    parts = {name: part for bundle in bundles for name, part in bundle.parts.items()}
    return Bundle(bundles[0].pipeline, parts, lambda: bundles[0].cloud)
