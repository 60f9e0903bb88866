"""One gateway, for any number of sites: its inputs' partials in, its own out."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.offload.answerer import Answerer
from thinwire.operators.frames.framer import FramedRun, borders, run_over, stretches
from thinwire.operators.join.join import Join, Joined, silent_run, stack
from thinwire.operators.join.lacking import stack_lacking
from thinwire.operators.join.leases import Timing
from thinwire.runtime.store import DiskJoinStore


class Gateway:
    """Joins a node's own partials with its children's, and merges them or answers from them."""

    def __init__(
        self, node: Node, pipeline: Pipeline, join_store: DiskJoinStore, answerer: Answerer | None
    ) -> None:
        self._node = node
        self.answerer = answerer
        self._frame_ticks = min(pipeline.frame_ticks, node.frames.max_ticks)
        self.join_store = join_store
        own = {} if node.own_silence is None else {node.name: silent_run(node.own_silence, 1)}
        silences = own | {it.name: silent_run(it.silence, len(it.devices)) for it in node.inputs}
        self.slots = {name: slot for slot, name in enumerate(silences)}
        # Each level gives up before the one above, which would otherwise answer without it.
        height = _height(node)
        share = height / (height + len(pipeline.ancestors(node.name)) + 1)
        self.join = Join(
            list(silences.values()), Timing(pipeline.wait_ns / 1e9 * share), self.join_store
        )

    def framed_runs(self, joined: list[Joined]) -> Iterator[tuple[str, FramedRun]]:
        """Merge joined ticks, and yield them by site in as few frames as their evidence allows."""
        if self.answerer:
            joined = list(self.answerer.answer_joined(joined))
        joined = sorted(joined, key=lambda it: (it.site, it.start))
        for (site, evidence, era), group in groupby(
            joined, lambda it: (it.site, it.evidence, it.era)
        ):
            ticks, stacked = stack(alike := list(group))
            merged = stacked if self.answerer else self._node.merge(stacked)
            lacking = stack_lacking(alike, self._node.channel_counts)
            for span in stretches(ticks, np.ones(len(ticks), bool), self._frame_ticks):
                lacked = None if lacking is None else lacking[:, span]
                run = run_over(ticks[span], merged[:, span], evidence, lacked)._replace(era=era)
                start, stop = run.start, run.stop
                bounds = np.array([start, *borders(start, stop - 1, self._frame_ticks), stop])
                yield site, FramedRun(run, bounds - start)


def _height(node: Node) -> int:
    return max((1 + _height(child) for child in node.inputs), default=0)
