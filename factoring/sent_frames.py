"""The frames that a bundle's nodes would send for the rows of a table."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Evidence, Ints, Partials, Run
from thinwire.operators.frames.framer import FramedRun
from thinwire.operators.frames.trigger import Trigger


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
        runs = framer.push(table.ticks[rows], own[:, rows], present, features=features)
        yield rows, runs + framer.flush()


def frames_on_change(bundle: Bundle, table: FeatureTable, sent: Sent) -> dict[str, list[FramedRun]]:
    """Return every node's frames, for a pipeline that sends on change."""
    frames = {}
    for node in bundle.inputs:
        sites = framed_runs(bundle, table, node, sent.by_node[node.name], node.part.trigger)
        frames[node.name] = [run for _, runs in sites for run in runs]
    return frames
