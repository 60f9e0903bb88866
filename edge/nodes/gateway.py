"""One gateway, for any number of sites: its inputs' partials in, its own out."""

import math
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.offload.answerer import Answerer
from thinwire.operators.blocks import Run
from thinwire.operators.frames.framer import FramedRun, borders, run_over, stretches
from thinwire.operators.join.join import Join, Joined, silent_run, stack
from thinwire.operators.join.lacking import stack_lacking
from thinwire.operators.join.leases import Timing
from thinwire.operators.join.quiet_inputs import Pace, Preview, QuietInputs
from thinwire.runtime.join_store import DiskJoinStore


class Gateway:
    """Joins a node's own partials with its children's, and merges them or answers from them."""

    def __init__(
        self, node: Node, pipeline: Pipeline, join_store: DiskJoinStore, answerer: Answerer | None
    ) -> None:
        self._node = node
        self.answerer = answerer
        self._frame_ticks = min(pipeline.period_ticks, node.frames.max_ticks)
        self._join_store = join_store
        own = {} if node.own_silence is None else {node.name: silent_run(node.own_silence, 1)}
        silences = own | {it.name: silent_run(it.silence, len(it.devices)) for it in node.inputs}
        self.slots = {name: slot for slot, name in enumerate(silences)}
        # Each level gives up before the one above, which would otherwise answer without it.
        height = _height(node)
        share = height / (height + len(pipeline.ancestors(node.name)) + 1)
        wait_s = pipeline.wait_ns / 1e9 * share
        self.join = Join(list(silences.values()), Timing(wait_s), self._join_store)
        self._quiet, self._quiet_store = None, join_store.beside("quiet")
        if pipeline.heartbeat_ticks:
            lapse_s = (pipeline.quiet_ns + pipeline.hop_ns) / 1e9 + wait_s
            look_back = answerer.look_back if answerer else 1
            pace = Pace(pipeline.frame_ticks, pipeline.period_ticks, wait_s / 2, lapse_s, look_back)
            self._quiet = QuietInputs(list(silences.values()), pace, self._quiet_store)
        self._now = 0.0
        self._is_finishing = False

    @property
    def is_waiting(self) -> bool:
        """Whether anything that is saved has yet to be sent."""
        return self._join_store.has_due() or self._quiet_store.has_due()

    def knows_beyond(self, site: str, tick: int) -> bool:
        """Whether what is saved of a site may go past a tick."""
        return self._join_store.beyond(site, tick) or self._quiet_store.beyond(site, -1)

    def own_runs(self, framed: FramedRun) -> list[Run]:
        """Return the node's own partials as `add` takes them."""
        return framed.frames() if self._quiet else [framed.run]

    def add(self, site: str, sender: str, run: Run, now: float) -> None:
        """Take partials of a child, or the node's own."""
        (self._quiet or self.join).add(site, self.slots[sender], run, now)

    def advance(self, now: float) -> None:
        """Stop waiting for the ticks whose time is up."""
        self._now = now
        self.join.advance(now)
        if self._quiet:
            self._quiet.wake(now)

    def finish(self) -> bool:
        """Stop waiting for anything. If anything was waiting, `take`, `save` and call again."""
        self._is_finishing = bool(self._quiet and self._quiet.wake(math.inf))
        return self._is_finishing or self.join.finish()

    def take(self) -> Iterator[tuple[str, FramedRun]]:
        """Yield what is ready to be sent, with its site."""
        quiet, is_finishing, self._is_finishing = self._quiet, self._is_finishing, False
        for site, framed in self._framed_runs(self.join.take()):
            yield site, _holding(framed, quiet.holds(site)) if quiet else framed
        for ready in quiet.take(math.inf if is_finishing else self._now) if quiet else ():
            if isinstance(ready, Preview):
                joined, holds = self._previewed(ready), True
            else:
                for slot, run in ready.runs:
                    self.join.add(ready.site, slot, run, self._now)
                joined, holds = self.join.take(), ready.holds
            for site, framed in self._framed_runs(joined):
                yield site, _holding(framed, holds)

    def save(self) -> None:
        """Write the state, inside the caller's transaction. Call `saved` once that commits."""
        self._join_store.apply(self.join.changes())
        if self._quiet:
            self._quiet_store.apply(self._quiet.changes())

    def saved(self) -> None:
        self.join.forget()
        if self._quiet:
            self._quiet.forget()

    def _previewed(self, preview: Preview) -> list[Joined]:
        if self.answerer and preview.before:
            # Only the window needs these answers. The cloud has assumed its own.
            list(self.answerer.answer_joined([preview.before]))
        return [preview.joined]

    def _framed_runs(self, joined: list[Joined]) -> Iterator[tuple[str, FramedRun]]:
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


def _holding(framed: FramedRun, holds: bool) -> FramedRun:
    return framed._replace(run=framed.run._replace(holds=holds))


def _height(node: Node) -> int:
    return max((1 + _height(child) for child in node.inputs), default=0)
