"""The node that sees its whole site, answering for it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Bools, Evidence, Ints, Partials, Rows, Run
from thinwire.operators.join.history import History
from thinwire.operators.join.join import Joined, stack
from thinwire.operators.join.lacking import stack_lacking
from thinwire.operators.models.interfaces import Head, Outcome
from thinwire.operators.models.shared import SharedHead
from thinwire.operators.models.tree_walk import PlainTrees
from thinwire.operators.models.trees import TreeHead
from thinwire.operators.offload.policy import Signals
from thinwire.runtime.join_store import DiskJoinStore

_EVIDENCE = {True: bytes([Evidence.PRESENT]), False: bytes([Evidence.ABSENT])}


class Answered(NamedTuple):
    """Stretches of one site's ticks, with the node's own best answer for each."""

    bundle: Bundle
    generation: int
    joined: list[Joined]
    ticks: Ints
    outcome: Outcome
    offloaded: Bools
    """Where the cloud was asked, and the node's answer is only to fall back on."""


class AnswerHandler(Protocol):
    """Where a node learns its signals and hands in its answers."""

    def signals(self, site: str, ticks: Ints) -> Signals:
        """Return what the node knows at some ticks."""

    def take(self, answered: Answered) -> None:
        """Take answers, the moment that they are made."""


class Answerer:
    """Turns what the top node would have encoded or merged into the codes of its answers."""

    def __init__(
        self,
        bundle: Bundle,
        generation: int,
        join_store: DiskJoinStore,
        answer_handler: AnswerHandler | None,
        *,
        compiled: bool,
    ) -> None:
        assert bundle.answering is not None
        (self.node,) = bundle.inputs
        self._bundle = model = bundle
        self._generation = generation
        self._join_store = join_store
        self._answer_handler = answer_handler
        self._exits = bundle.answering.exits
        self._history = None
        self.look_back = 1 if self._exits else bundle.cloud.look_back
        """How many joined ticks an answer depends on."""
        if self._exits:
            self._exits.shallow.check()
            self._exits.deep.check()
        else:
            cloud = bundle.cloud
            if not compiled:
                plain = replace(cloud, head=_uncompiled(cloud.head))
                model = Bundle(bundle.pipeline, bundle.parts, plain)
            if cloud.look_back > 1:
                devices, counts = len(self.node.devices), self.node.channel_counts
                silence = self.node.silence
                self._history = History(silence, devices, cloud.look_back, join_store, counts)
        encoder = bundle.answer_encoder()
        assert encoder is not None
        self._encoder = replace(encoder, predict=model.predict)

    def answer_rows(self, site: str, rows: Rows) -> tuple[Rows, Bools]:
        """Answer a lone device's features. Return codes, and which ticks were offloaded."""
        ticks, present = rows.ticks, rows.present
        breaks = np.flatnonzero((np.diff(ticks) != 1) | (present[1:] != present[:-1])) + 1
        joined = []
        for first, end in pairwise([0, *breaks.tolist(), len(ticks)]):
            start, stop = int(ticks[first]), int(ticks[end - 1]) + 1
            run = Run(start, stop, rows.values[:, first:end], _EVIDENCE[bool(present[first])])
            if rows.lacking is not None:
                run = run._replace(lacking=rows.lacking[:, first:end])
            joined.append(Joined(site, start, stop, [run]))
        joined = self._answer(joined)
        ticks, codes = stack(joined)
        present = np.repeat([it.evidence == _EVIDENCE[True] for it in joined], _lengths(joined))
        lacking = stack_lacking(joined, self.node.channel_counts)
        return Rows(ticks, codes, present, lacking), self.node.urgent(codes)

    def answer_joined(self, joined: list[Joined]) -> Iterator[Joined]:
        """Answer what a gateway has joined."""
        for _, own in groupby(sorted(joined, key=lambda it: it.site), lambda it: it.site):
            yield from self._answer(list(own))

    def save(self) -> None:
        """As `NodeSet.save`."""
        if self._history:
            self._join_store.apply(self._history.changes())

    def saved(self) -> None:
        if self._history:
            self._history.forget()

    def _answer(self, joined: list[Joined]) -> list[Joined]:
        ticks, given = stack(joined)
        prepared = self._encoder.prepare(given)
        if self._history:
            joined = self._windows(self._history, self._holding(joined, prepared))
            ticks, prepared = stack(joined)
        handler = self._answer_handler
        signals = handler.signals(joined[0].site, ticks) if handler and self._exits else Signals()
        shortfalls = np.repeat([it.shortfall for it in joined], _lengths(joined))
        codes, outcome, offloaded = self._encoder.encode(prepared, ticks, signals, shortfalls)
        if handler:
            handler.take(
                Answered(self._bundle, self._generation, joined, ticks, outcome, offloaded)
            )
        return self._holding(joined, codes)

    def _windows(self, history: History, joined: list[Joined]) -> list[Joined]:
        windows = history.windows(joined)
        if self.node.inputs:
            return windows
        # A lone device revises nothing, and its frames say only present or absent.
        last, kept = joined[-1].stop, []
        for site, start, stop, (run,), _ in windows:
            if start < (stop := min(stop, last)):
                evidence = _EVIDENCE[run.evidence == _EVIDENCE[True]]
                run = run.between(start, stop)._replace(evidence=evidence)
                kept.append(Joined(site, start, stop, [run]))
        return kept

    def _holding(self, joined: list[Joined], partials: Partials) -> list[Joined]:
        """Return the same stretches, each as one run of its share of `partials`."""
        shares, held = np.split(partials, np.cumsum(_lengths(joined))[:-1], axis=1), []
        for it, share in zip(joined, shares, strict=True):
            lacking = stack_lacking([it], self.node.channel_counts)
            run = Run(it.start, it.stop, share, it.evidence, era=it.era, lacking=lacking)
            held.append(it._replace(runs=[run]))
        return held


def _uncompiled(head: Head) -> Head:
    if isinstance(head, SharedHead):
        return SharedHead(tuple(replace(it, head=_uncompiled(it.head)) for it in head.heads))
    return PlainTrees(head) if isinstance(head, TreeHead) else head


def _lengths(joined: list[Joined]) -> list[int]:
    return [it.stop - it.start for it in joined]
