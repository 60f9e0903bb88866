"""The two halves of a deployed node: making frames safe on disk, and getting them confirmed."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from os import PathLike
from typing import TYPE_CHECKING, Any

from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.nodes.node_set import Recorded
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.rollout.relay import Relay, relayed_topics
from thinwire.edge.uplink.children import Children, inbound_links, outbound_links
from thinwire.edge.uplink.outbox import Frame, Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.device_steps.arrivals import Arrivals
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.header import generation_of, peek
from thinwire.runtime.counters import Counters
from thinwire.runtime.retention import revising_s
from thinwire.runtime.store import Store
from thinwire.transport.link import Endpoint, Link
from thinwire.transport.receipts import FULL
from thinwire.transport.topics import REPLIES, Topics

if TYPE_CHECKING:
    from thinwire.edge.rollout.updates import Updates

_RETRY_SAVE_S = 1.0
_TIDY_EVERY_S = 5.0


class EdgeJob:
    """A process's nodes with their outbox and their links."""

    def __init__(
        self,
        nodes: Generations,
        store: Store,
        outbox: Outbox,
        uplink: Uplink,
        counters: Counters,
        *,
        children: Children | None = None,
        updates: "Updates | None" = None,
        relays: Sequence[tuple[Relay, Link]] = (),
    ) -> None:
        self._nodes = nodes
        self._store = store
        self._outbox = outbox
        self._uplink = uplink
        self._counters = counters
        self._children = children
        self._updates = updates
        self._relays = relays
        self._topics = Topics(nodes.base.pipeline.name)
        self._max_delay_s = nodes.base.pipeline.max_delay_ns / 1e9
        self.positions: dict[str, Any] = store.get("positions") or {}
        self._has_worked: bool = store.get("has worked") or False
        self._ended = self._plays_recording = False
        self._saved_s = self._retry_s = 0.0

    def has_room(self) -> bool:
        """Whether to read on. A recording can wait, and live readings cannot."""
        return not self._plays_recording or self._outbox.size < self._outbox.limit_bytes / 2

    def is_done(self) -> bool:
        """Whether nothing more can come, and all that came is confirmed."""
        waiting = self._outbox.frames or (
            self._nodes.answer_handler and self._nodes.answer_handler.is_waiting
        )
        return self._ended and self._children is None and not waiting

    def make_frames(self, arrivals: Arrivals) -> list[Frame]:
        """Turn what arrived into frames, and store them with the state that they came from."""
        nodes, now = self._nodes, arrivals.now
        now_s = now.monotonic_ns / 1e9
        nodes.set_time(unix_s := self._uplink.unix_time(now_s))
        for item in arrivals.items:
            self._plays_recording = isinstance(item, Recorded)
            nodes.take_in(item, now)
        self.positions |= arrivals.positions
        if self._children:
            self._children.pass_to(nodes.receive)
        self._read_inbox(arrivals)
        if nodes.answer_handler:
            nodes.answer_handler.advance(now_s)
        nodes.advance(now)
        if arrivals.ended and not self._ended:
            self._ended = True
            nodes.finish_readings(now)

        fresh = self._queue(unix_s)
        if self._ended and self._children is None and nodes.finish_joins():
            fresh += self._queue(unix_s)
        since_s = now_s - self._saved_s
        if now_s >= self._retry_s and (
            self._outbox.has_unsaved
            or nodes.has_unsaved_rollout
            or (self._children and self._children.has_unsafe)
            or (since_s >= self._max_delay_s / 2 and nodes.changed)
            or (since_s >= _TIDY_EVERY_S and self._outbox.has_removed)
        ):
            self.save()
        return fresh

    def send(self, fresh: list[Frame]) -> None:
        """Publish frames and receipts, and take in receipts."""
        now_s = self._counters.alive_at = time.monotonic()
        self._uplink.send(fresh, now_s)
        if self._children:
            self._children.confirm(now_s, self._uplink.unix_time(now_s))
        for relay, target in self._relays:
            relay.pass_on(target)
        self._has_worked |= self._counters.counts["frames_confirmed"] > 0
        # A node that has worked keeps its readings through a refusal, which may well pass.
        is_last = self._ended and self._children is None
        for side in (self._uplink, self._children):
            if side and side.connection.refusal and (is_last or not self._has_worked):
                raise UserError(side.connection.refusal)

    def save(self) -> None:
        """Commit frames, state and source position together. A full disk is tried again."""
        now_s = time.monotonic()
        try:
            try:
                with self._outbox.saving():
                    self._nodes.save()
                    if self._nodes.answer_handler:
                        self._nodes.answer_handler.save()
                    self._store.expire(revising_s(self._nodes.base.pipeline), self._counters)
                    self._store.put("positions", self.positions)
                    self._store.put("has worked", self._has_worked)
            except sqlite3.OperationalError:
                if self._nodes.recorder:
                    self._nodes.recorder.give_way(self._store.path)
                self._outbox.make_room()
                raise
        except sqlite3.OperationalError as error:
            self._retry_s = now_s + _RETRY_SAVE_S
            problem = f"{self._store.path}: cannot save, so frames wait in memory: {error}"
            self._counters.problem("disk", problem)
            self._counters.warn("disk", problem)
            return
        self._saved_s = now_s
        self._counters.problem("disk", None)
        self._nodes.saved()
        if self._children:
            self._children.safe(now_s)

    def _read_inbox(self, arrivals: Arrivals) -> None:
        inbox = self._uplink.inbox
        while inbox:
            topic, payload, retained = inbox.popleft()
            if self._nodes.answer_handler and topic.endswith(REPLIES):
                self._nodes.answer_handler.hear(topic, payload)
            elif self._updates:
                self._updates.take(topic, payload, retained)
            elif payload:
                detail = "this node trusts no key. Start it with --trust"
                self._counters.set_aside("untrusted update", topic, detail)
        if self._updates:
            self._updates.step(self._uplink.connection, arrivals.now)

    def _queue(self, unix_s: float | None) -> list[Frame]:
        fresh = []
        for frames in self._nodes.take():
            topic, payloads = self._topics.link(*frames[:3]), []
            for payload in frames.payloads:
                if unix_s is None or not _is_ahead(payload, self._nodes.base.pipeline, unix_s):
                    payloads.append(payload)
                    continue
                # Sent now, it shows the cloud a wrong clock. Kept, it would pass for a right one.
                self._counters.set_aside(
                    "clock", topic, "its ticks are in the future. Set the clock"
                )
                if self._uplink.connection.unsent < FULL:
                    self._uplink.connection.publish(topic, payload)
            fresh += self._outbox.add(topic, payloads)
        self._counters.counts["frames"] += len(fresh)
        return fresh


def _is_ahead(payload: bytes, pipeline: Pipeline, unix_s: float) -> bool:
    try:
        return pipeline.is_ahead(peek(generation_of(payload)[1]).stop - 1, int(unix_s * 1e9))
    except BadData:
        return False


def connect(
    generations: Generations,
    store: Store,
    outbox: Outbox,
    brokers: tuple[Endpoint, Endpoint],
    trust: Sequence[str | PathLike[str]],
    counters: Counters,
    stack: ExitStack,
) -> EdgeJob:
    """Open the links of some nodes, to the broker above and the one below. `stack` closes them."""
    pipeline, sites, nodes = generations.base.pipeline, list(generations.live), generations.nodes
    (above, below), keepalive_s = brokers, pipeline.keepalive_s
    updates = None
    also = [Topics(pipeline.name).offers(site, nodes[0]) for site in (None, sites[0])]
    if trust:
        # Imported only here, since checking signatures takes a library that others can do without.
        from thinwire.edge.rollout.updates import Updates

        updates = stack.enter_context(closing(Updates(generations, trust, counters)))
        also = updates.filters
    if pipeline.offload.is_learnt and (top := str(pipeline.offload.node)) in nodes:
        also = [*also, *(Topics(pipeline.name).replies(site, top) for site in sites)]
    links = outbound_links(pipeline, sites, nodes) | outbox.topics()
    timing: dict[str, Any] = {"receipts_s": pipeline.receipts_ns / 1e9, "keepalive_s": keepalive_s}
    uplink = stack.enter_context(
        closing(Uplink(above, links, outbox, counters, also=also, **timing))
    )
    if generations.answer_handler:
        generations.answer_handler.watch(uplink)
    children, relays = None, []
    if inbound := inbound_links(pipeline, sites, nodes):
        children = stack.enter_context(closing(Children(below, inbound, pipeline, counters)))
        if trust and below.url != above.url:
            down, up = relayed_topics(pipeline, sites, nodes)
            for source, filters, target in ((above, down, children), (below, up, uplink)):
                relay = stack.enter_context(closing(Relay(source, filters, keepalive_s)))
                relays.append((relay, target.connection))
    return EdgeJob(
        generations,
        store,
        outbox,
        uplink,
        counters,
        children=children,
        updates=updates,
        relays=relays,
    )
