"""The node sets of one process: one for each rollout generation that is still in use.

A site runs several generations side by side from when its nodes take up a new one until all of
the site has. A gateway can go on merging late frames of a generation that has been left.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.edge.nodes.device import Reached
from thinwire.edge.nodes.device_set import Recorded, stored_sites
from thinwire.edge.nodes.node_set import Frames, NodeSet
from thinwire.edge.offload.answerer import AnswerHandler
from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.restarts import Restarts, Shares
from thinwire.edge.rollout.waiting_frames import WaitingFrames
from thinwire.operators.errors import BadData
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.frames.header import TICK_LIMIT, generation_of, peek
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.notices import is_notice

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
        sites: Sequence[str],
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
        self.has_outside_children = bool(sites and children - set(nodes))
        self._store = store
        self.counters = counters
        self._make_parser = make_parser
        self._node_sets: dict[int, NodeSet] = {}
        self._parsers: dict[str, Parser] = {}
        self._delivered: dict[int, Delivered] = {}
        self._reached: dict[str, Reached] = {}
        self._steps: dict[str, int] = {}
        self._unsaved: dict[str, Any] = {}
        self._restarted = bool(store.names("device/"))
        self._waiting = WaitingFrames(store, counters)
        self._restarts = Restarts(base, nodes, store, counters, self._former)
        stored = self._stored_generations()
        self.live: dict[str, dict[int, int]] = {it: stored.get(it, {0: ALWAYS}) for it in sites}
        """For each site, its generations and the first tick from which each is right."""
        for site, generations in self.live.items():
            for generation in generations:
                self._node_set(generation).devices.wake([site], now)
        self._resume_merging()
        self.sites_left = self._close_other_sites(stored, now)
        """Those that are no longer served, but whose last frames have yet to be made."""
        if self._restarts.formers:
            self._restarts.start(self._node_set(0), self.live, now)
        self._note_running()

    @property
    def formers(self) -> list[NodeSet]:
        """The node sets from before a restart with another bundle, the newest first."""
        return [former.node_set for former in self._restarts.formers]

    @property
    def node_sets(self) -> Iterable[NodeSet]:
        """Those that run, and those that only merge late frames."""
        return [*self._node_sets.values(), *self.formers]

    @property
    def changed(self) -> bool:
        return self.must_save or any(node_set.devices.changed for node_set in self.node_sets)

    @property
    def must_save(self) -> bool:
        """Whether something has changed that should not wait for the next frame."""
        return bool(self._unsaved or self._restarts.unsaved or self._waiting.unsaved)

    @property
    def has_unsaved_rollout(self) -> bool:
        return bool(self._unsaved)

    def delivered(self, generation: int) -> Delivered | None:
        name = f"bundle/{generation}"
        is_stored = generation not in self._delivered and name not in self._unsaved
        if is_stored and (it := self._store.get(name)):
            self._delivered[generation] = Delivered(*it)
        return self._delivered.get(generation)

    def running(self) -> list[NodeSet]:
        """Return the node sets that take readings at any site, the newest first."""
        reading = [former.node_set for former in self._restarts.formers if former.ends]
        return [self._node_set(generation) for generation in self._running] + reading

    def runs(self, site: str, node_set: NodeSet) -> bool:
        """Whether a site's readings go to `node_set`."""
        for former in self._restarts.formers:
            if former.node_set is node_set:
                return site in former.ends
        return not self.live or node_set.generation in self.live[site]

    def parser(self, node_set: NodeSet) -> Parser:
        if node_set.label not in self._parsers:
            self._parsers[node_set.label] = self._make_parser(node_set.channels)
        return self._parsers[node_set.label]

    def note_recorded(self, recorded: Recorded, now: Now) -> None:
        """Note how far a site's recording has come, which is where a new bundle would begin."""
        site = recorded.readings.site
        self._reached[site] = Reached(recorded.until, live=False)
        if self._restarts.formers:
            step = recorded.first_step(self.base.pipeline.step_ns)
            self._restarts.note_recorded(self._node_set(0), site, step, now)

    def note_heard(self, site: str, time_ns: int, node_set: NodeSet) -> None:
        """The same for a live reading."""
        if node_set is self._node_sets[max(self.live[site])]:
            # The lower of two stamps, since the device has not yet judged either.
            step = to_ticks(time_ns, self.base.pipeline.step_ns) + 1
            self._reached[site] = Reached(min(self._steps.get(site, step), step), live=True)
            self._steps[site] = step

    def assign(self, frames: Frames, assigned: list[tuple[NodeSet, Frames]]) -> list[bytes]:
        """Add a child's frames to `assigned`, and return those that it need not send again."""
        by_node_set: dict[NodeSet, list[bytes]] = {}
        kept, unknown = [], []
        for payload in frames.payloads:
            generation = 0 if self.base.pipeline.relays else generation_of(payload)[0]
            if generation > max(self.live[frames.site]):
                detail = f"this gateway has yet to take up generation {generation}, so they wait"
                self.counters.set_aside("generation", f"{frames.site}/{frames.node}", detail)
            elif takers := self._takers(frames, generation, payload):
                kept.append(payload)
                for node_set in takers:
                    by_node_set.setdefault(node_set, []).append(payload)
            else:
                unknown.append(payload)
        assigned += [(it, frames._replace(payloads=own)) for it, own in by_node_set.items()]
        return kept + (self._waiting.keep(frames._replace(payloads=unknown)) if unknown else [])

    def resume(self, assigned: list[tuple[NodeSet, Frames]]) -> None:
        """Go on with what a restart left: retire former devices, and retry frames that wait."""

        def take(frames: Frames) -> bool:
            (payload,) = frames.payloads
            takers = self._takers(frames, generation_of(payload)[0], payload)
            takers = takers if frames.site in self.live and frames.to in self.nodes else []
            assigned.extend((node_set, frames) for node_set in takers)
            return bool(takers)

        if self._restarts.formers:
            self._restarts.advance(self._node_set(0))
        self._waiting.retry(take)

    def can_adopt(self, site: str) -> bool:
        """After a restart, how far a site's readings have come shows only with the next one."""
        running = self._node_sets[max(self.live[site])]
        return not self._restarted or site in self._reached or running.devices.is_live(site)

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
        old, new = self._node_sets[max(live)].devices, self._node_set(generation).devices
        if reached is None and old.is_live(site):
            # With no reading since the start, only values that are held can be going on.
            reached = old.heard_to(site, now)
        begins = reached and new.succeed(old, site, reached, now)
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
        for node_set in self.node_sets:
            node_set.save()
        for name, value in (self._unsaved | self._restarts.unsaved | self._waiting.unsaved).items():
            self._store.put(name, value)
        if self._unsaved:
            stored = sorted(int(name.split("/")[1]) for name in self._store.names("bundle/"))
            for generation in set(stored[:-SHARES_KEPT]) - set(self._running):
                self._store.put(f"bundle/{generation}", None)

    def saved(self) -> None:
        self._unsaved.clear()
        self._waiting.unsaved.clear()
        for node_set in self.node_sets:
            node_set.saved()
        self._restarts.saved()
        # Only a gateway has any use for a generation that it has left, and for few of them.
        left = sorted(self._node_sets.keys() - set(self._running), reverse=True)
        for generation in left[MOST_AT_ONCE:]:
            self._parsers.pop(self._node_sets.pop(generation).label, None)

    def _takers(self, frames: Frames, generation: int, payload: bytes) -> list[NodeSet]:
        """Return the node sets for one frame of a child. With none, it is of an unknown bundle."""
        current = self._node_set(generation if generation and self.delivered(generation) else 0)
        if self.base.pipeline.relays or is_notice(payload):
            return [current]
        takers = [current] if current.can_read(frames, payload) else []
        if takers and not self._restarts.formers:
            return takers
        try:
            start = peek(generation_of(payload)[1]).start
        except BadData:
            return [current]
        for former in self._restarts.formers:
            # A child that is the same in two bundles serves both, while the former has any use.
            old, site = former.node_set, frames.site
            if old.can_read(frames, payload) and (
                not takers
                or site in former.ends
                or old.gateways[str(frames.to)].knows_beyond(site, start)
            ):
                takers.append(old)
        return takers

    def _stored_generations(self) -> dict[str, dict[int, int]]:
        """Return what each site ran. Rollouts that were delivered for other nodes are given up."""
        names = self._store.names("generations/")
        stored = {name.partition("/")[2]: self._store.get(name) for name in names}
        delivered = {it: self.delivered(it) for live in stored.values() for it in live if it}
        if all(it and it.shares.keys() == set(self.nodes) for it in delivered.values()):
            return stored
        self._restarts.drop_rollouts({number: it.shares for number, it in delivered.items() if it})
        self._unsaved |= dict.fromkeys([*names, *self._store.names("bundle/")])
        self._delivered.clear()
        return {}

    def _resume_merging(self) -> None:
        """Bring back the generations that have been left, if their gateways still hold ticks."""
        for label in {scope.partition("/")[0] for scope, _, _ in self._store.waiting_ticks()}:
            generation = int(label.partition(".")[0])
            is_known = not generation or self.delivered(generation)
            if is_known and label == self._restarts.label(generation):
                self._node_set(generation)

    def _close_other_sites(self, stored: dict[str, dict[int, int]], now: Now) -> set[str]:
        waiting = {site for _, site, _ in self._store.waiting_ticks()}
        left = waiting | {site for former in self._restarts.formers for site in former.ends}
        for generation in {0, *(it for live in stored.values() for it in live)}:
            for site in stored_sites(self._store, self._restarts.label(generation)) | waiting:
                if site not in self.live and generation in stored.get(site, [0]):
                    self._node_set(generation).devices.wake([site], now)
                    self._node_set(generation).devices.dismiss(site)
                    left.add(site)
        return left - self.live.keys()

    def _former(self, shares: Shares, generation: int, label: str) -> NodeSet:
        return self._make(assembled(shares), list(shares), generation, label)

    def _leave(self, site: str, generation: int, tick: int) -> None:
        if self._node_sets[generation].devices.retire(site, tick):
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
            label = self._restarts.label(generation)
            self._node_sets[generation] = self._make(bundle, self.nodes, generation, label)
        return self._node_sets[generation]

    def _make(self, bundle: Bundle, nodes: Sequence[str], generation: int, label: str) -> NodeSet:
        return NodeSet(
            bundle,
            nodes,
            self._store,
            self.counters,
            compiled=self._compiled,
            generation=generation,
            label=label,
            answer_handler=self._answer_handler,
        )


def assembled(shares: Shares) -> Bundle:
    """Put the shares of a process's nodes together."""
    bundles = [parse_bundle(share, f"the update of {node}") for node, share in shares.items()]
    if (top := bundles[0].pipeline.offload.node) and top in shares:
        return bundles[list(shares).index(top)]
    parts = {name: part for bundle in bundles for name, part in bundle.parts.items()}
    return Bundle(bundles[0].pipeline, parts, lambda: bundles[0].cloud)
