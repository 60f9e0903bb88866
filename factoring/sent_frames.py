"""The frames that a bundle's nodes would send for the rows of a table."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.edge.nodes.gateway import Gateway
from thinwire.edge.offload.answerer import Answerer
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Evidence, Ints, Partials, Run
from thinwire.operators.frames.framer import FramedRun
from thinwire.operators.frames.trigger import Trigger
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store


def steady_frames(
    node: Node, partials: Partials, table: FeatureTable, bounds: Ints
) -> list[FramedRun]:
    """Return a node's frames, given the rows at which they begin and end."""
    bounds = np.union1d(bounds, np.flatnonzero(node.urgent(partials)) + 1)
    heard = [np.logical_or.reduceat(table.present[name], bounds[:-1]) for name in node.devices]
    evidence = np.where(heard, Evidence.PRESENT, Evidence.ABSENT).astype(np.uint8).T
    ticks, spans = table.ticks[bounds[:-1]].tolist(), pairwise(bounds.tolist())
    return [
        FramedRun(
            Run(tick, tick + stop - start, partials[:, start:stop], known.tobytes()),
            np.array([0, stop - start]),
        )
        for tick, (start, stop), known in zip(ticks, spans, evidence, strict=True)
    ]


def framed_runs(
    bundle: Bundle, table: FeatureTable, node: Node, own: Partials, trigger: Trigger | None
) -> Iterator[tuple[slice, list[FramedRun]]]:
    """Yield each site's rows, and what a device's framer makes of its `own` partials for them."""
    firsts = np.flatnonzero(np.diff(table.site_index, prepend=-1)).tolist()
    for first, end in pairwise([*firsts, len(table)]):
        rows, framer, features = slice(first, end), node.framer(bundle.pipeline, trigger), None
        if trigger:
            features = np.stack([table.values[it.name][rows] for it in node.part.features])
        present = table.present[node.name][rows]
        ticks, partials = table.ticks[rows], own[:, rows]
        urgent = None if node.inputs else node.urgent(partials)
        runs = framer.push(ticks, partials, present, features=features, urgent=urgent)
        yield rows, runs + framer.flush()


def frames_on_change(bundle: Bundle, table: FeatureTable, sent: Sent) -> dict[str, list[FramedRun]]:
    """Return every node's frames, for a pipeline that sends on change."""
    frames: dict[str, list[FramedRun]] = {}

    def send(node: Node) -> list[list[FramedRun]]:
        """Return a node's frames at each site."""
        inputs = [send(below) for below in node.inputs]
        if node.part.encoder:
            own = sent.own[node.name] if node.inputs else sent.by_node[node.name]
            sites = framed_runs(bundle, table, node, own, node.part.trigger)
            inputs.insert(0, [runs for _, runs in sites])
        by_site = inputs[0]
        if node.inputs:
            by_site = [_merged(bundle, node, site) for site in zip(*inputs, strict=True)]
        frames[node.name] = [run for runs in by_site for run in runs]
        return by_site

    for node in bundle.inputs:
        send(node)
    return frames


def _merged(bundle: Bundle, node: Node, inputs: Sequence[list[FramedRun]]) -> list[FramedRun]:
    with closing(Store()) as store:
        join_store, answerer = DiskJoinStore(store, node.name), None
        if node.part.answering:
            answerer = Answerer(bundle, 0, join_store.beside("history"), None, compiled=True)
        gateway = Gateway(node, bundle.pipeline, join_store, answerer)
        for sender, sent in zip(gateway.slots, inputs, strict=True):
            for run in chain.from_iterable(it.frames() for it in sent):
                gateway.add("", sender, run, 0.0)
        merged = list(gateway.take())
        while gateway.finish():
            merged += gateway.take()
    return [framed for _, framed in merged]
