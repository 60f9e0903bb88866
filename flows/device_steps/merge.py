"""The steps from partials to frames: merge at the gateways, and pack.

A child in the same process is heard through its frames, like any other. So a replay, which runs
every node, measures every link and computes exactly what a fleet would.
"""

from collections.abc import Sequence
from itertools import groupby

from thinwire.edge.nodes.node_set import Frames, NodeSet
from thinwire.edge.rollout.generations import Generations
from thinwire.flows.device_steps.batch import Batch, Merged
from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.transport.notices import is_notice


def merge(generations: Generations, batch: Batch) -> None:
    """Join each gateway's partials with its children's, and merge the ticks that are ready."""
    for node_set, frames in batch.received:
        _route(node_set, frames, batch)
    for work in batch.devices:
        node_set, site, name = work.node_set, work.device.site, work.device.name
        if name in node_set.gateways:
            for framed in work.partials:
                for run in node_set.gateways[name].own_runs(framed):
                    node_set.join(site, name, name, run)
        elif work.partials:
            _send(Merged(node_set, site, name, work.partials), batch)
    for node_set in generations.node_sets:
        node_set.advance_joins(batch.now)
        _merge_ready(node_set, batch)
    if batch.ended and not generations.has_outside_children:
        # Waiting ticks come out in lots, with a commit between one lot and the next.
        waiting = [it for it in generations.node_sets if it.finish_joins()]
        for node_set in waiting:
            _merge_ready(node_set, batch)
        batch.drained = not waiting


def pack(batch: Batch) -> None:
    """Code partials as frames."""
    batch.frames += [it.node_set.pack(it.site, it.node, it.partials) for it in batch.merged]


def _merge_ready(node_set: NodeSet, batch: Batch) -> None:
    for name, gateway in node_set.gateways.items():
        for site, own in groupby(gateway.take(), lambda it: it[0]):
            _send(Merged(node_set, site, name, [framed for _, framed in own]), batch)


def _send(merged: Merged, batch: Batch) -> None:
    node_set, site, name, partials = merged
    if node_set.parent(name) in node_set.nodes:
        _pass_on(node_set, node_set.pack(site, name, partials), batch)
    else:
        batch.merged.append(merged)


def _pass_on(node_set: NodeSet, frames: Frames, batch: Batch) -> None:
    if frames.to in node_set.nodes:
        batch.internal.append(frames)
        _receive(node_set, frames, batch)
    else:
        batch.frames.append(frames)


def _route(node_set: NodeSet, frames: Frames, batch: Batch) -> None:
    (_pass_on if frames.node in node_set.nodes else _receive)(node_set, frames, batch)


def _receive(node_set: NodeSet, frames: Frames, batch: Batch) -> None:
    site, child, name, payloads = frames
    assert name is not None
    parent = node_set.parent(name)
    if node_set.bundle.pipeline.relays:
        _pass_on(node_set, frames._replace(to=parent), batch)
        return
    unread = [payload for payload in payloads if is_notice(payload)]
    payloads = [payload for payload in payloads if not is_notice(payload)] if unread else payloads
    runs: Sequence[Run | BadData] = node_set.unpack(frames._replace(payloads=payloads))
    for payload, run in zip(payloads, runs, strict=True):
        if isinstance(run, BadData):
            # The child will be told that it is safe, so it goes on to the cloud's dead letters.
            node_set.counters.set_aside(run.cause, f"{site}/{child}", str(run))
            unread.append(payload)
        else:
            node_set.join(site, name, child, run)
    if unread:
        _pass_on(node_set, Frames(site, name, parent, unread), batch)
