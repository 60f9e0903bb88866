"""The steps at both ends of the device flow, which receive from its links and send on them."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING

from thinwire.edge.nodes.node_set import Frames
from thinwire.edge.offload.pending_answers import PendingAnswers
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.rollout.relay import Relay, relayed_topics
from thinwire.edge.uplink.children import Children, inbound_links, outbound_links
from thinwire.edge.uplink.outbox import Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.device_steps.batch import Batch
from thinwire.operators.errors import UserError
from thinwire.operators.frames.budget import recut
from thinwire.runtime.lifecycle import rest
from thinwire.transport.link import Endpoint, Link
from thinwire.transport.topics import REPLIES, Topics, sender_of

if TYPE_CHECKING:
    from thinwire.edge.rollout.updates import Updates

_LAST_RECEIPTS_S = 1.0


@dataclass(frozen=True)
class Links:
    """All that a process's nodes say and hear."""

    uplink: Uplink
    children: Children | None = None
    updates: "Updates | None" = None
    relays: Sequence[tuple[Relay, Link]] = ()

    def has_mail(self) -> bool:
        """Whether anything has arrived that the steps have yet to take in."""
        return self.uplink.has_mail or bool(self.children and self.children.has_mail)


def receive(
    links: Links, generations: Generations, answers: PendingAnswers | None, batch: Batch
) -> None:
    """Take in the far end's time, children's frames, the cloud's replies, and rollouts."""

    def accept(frames: Frames) -> list[bytes]:
        batch.owes_receipts = True
        return generations.assign(frames, batch.received)

    if unix_s := links.uplink.unix_time(batch.now.monotonic_ns / 1e9):
        for node_set in generations.node_sets:
            node_set.devices.tell_time(int(unix_s * 1e9), batch.now)
    if links.children:
        links.children.pass_to(accept)
    inbox = links.uplink.inbox
    while inbox:
        topic, payload, retained = inbox.popleft()
        if answers and topic.endswith(REPLIES):
            answers.hear(topic, payload)
        elif links.updates:
            links.updates.take(topic, payload, retained)
        elif payload:
            detail = "this node trusts no key. Start it with --trust"
            generations.counters.set_aside("untrusted update", topic, detail)
    if links.updates:
        links.updates.step(links.uplink.connection, batch.now)
    if answers:
        answers.advance(batch.now.monotonic_ns / 1e9)


def send(links: Links, has_worked: Callable[[], bool], batch: Batch) -> None:
    """Publish frames and receipts, and take in receipts."""
    now_s = batch.now.monotonic_ns / 1e9
    links.uplink.send(batch.queued, now_s, finishing=batch.drained)
    if links.children:
        if batch.saved:
            links.children.safe(now_s)
        links.children.confirm(now_s, links.uplink.unix_time(now_s))
    for relay, target in links.relays:
        relay.pass_on(target)
    # A node that has worked keeps its readings through a refusal, which may well pass.
    for side in (links.uplink, links.children):
        if side and side.connection.refusal and (batch.drained or not has_worked()):
            raise UserError(side.connection.refusal)


def take_last_receipts(uplink: Uplink) -> None:
    """Before stopping, spare the next start from sending again what has long arrived."""
    deadline_s = time.monotonic() + _LAST_RECEIPTS_S
    while uplink.is_in_runs and (now_s := time.monotonic()) < deadline_s:
        uplink.send((), now_s, finishing=True)
        rest(0.005)


def connect(
    generations: Generations,
    outbox: Outbox,
    brokers: tuple[Endpoint, Endpoint],
    trust: Sequence[str | PathLike[str]],
    stack: ExitStack,
) -> Links:
    """Open the links of some nodes, to the broker above and the one below. `stack` closes them."""
    pipeline, sites, nodes = generations.base.pipeline, list(generations.live), generations.nodes
    (above, below), keepalive_s = brokers, pipeline.keepalive_s
    counters, updates = generations.counters, None
    also = [Topics(pipeline.name).offers(site, nodes[0]) for site in (None, sites[0])]
    if trust:
        # Imported only here, since checking signatures takes a library that others can do without.
        from thinwire.edge.rollout.updates import Updates

        updates = stack.enter_context(closing(Updates(generations, trust, counters)))
        also = updates.filters
    top = str(pipeline.offload.node)
    if learns := pipeline.offload.is_learnt and top in nodes:
        also = [*also, *(Topics(pipeline.name).replies(site, top) for site in sites)]
    sending = [*sites, *generations.sites_left]
    links = outbound_links(pipeline, sending, nodes) | outbox.topics()
    inbound = inbound_links(pipeline, sites, nodes)
    for former in generations.formers:
        links |= outbound_links(former.bundle.pipeline, sending, former.nodes)
        # A child that has since been given another parent may hold frames for this one.
        inbound |= inbound_links(former.bundle.pipeline, sites, former.nodes.keys() & set(nodes))
    uplink = Uplink(
        above,
        links,
        outbox,
        counters,
        receipts_s=pipeline.receipts_ns / 1e9,
        keepalive_s=keepalive_s,
        quiet_s=pipeline.quiet_ns / 1e9,
        # An offload policy judges the link by its receipts.
        prompt=learns,
        also=also,
    )
    stack.callback(uplink.close)
    uplink.cut = partial(_cut, generations)
    children, relays = None, []
    if inbound:
        children = stack.enter_context(closing(Children(below, inbound, pipeline, counters)))
        if trust and below.url != above.url:
            down, up = relayed_topics(pipeline, sites, nodes)
            for source, filters, target in ((above, down, children), (below, up, uplink)):
                relay = stack.enter_context(closing(Relay(source, filters, keepalive_s)))
                relays.append((relay, target.connection))
    return Links(uplink, children, updates, relays)


def _cut(generations: Generations, topic: str, payload: bytes, most_bytes: int) -> list[bytes]:
    """Cut a frame to fit a link. One whose bundle is no longer at hand stays whole."""
    _, name = sender_of(topic)
    for node_set in generations.node_sets:
        if frames := node_set.format_of(name, payload):
            return recut(frames, payload, most_bytes)
    return [payload]
