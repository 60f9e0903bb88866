"""The predictions that a live cloud would first have made from a replay's frames.

A replay has no clock, so its cloud sees only final ticks. A live one has, at each tick, the frames
that were due by then, and takes the last that it heard of every quiet node.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.node_set import Frames
from thinwire.operators.blocks import Evidence, Ints, Partials, Run
from thinwire.operators.models.live_error import LiveErrors
from thinwire.transport.notices import is_notice

_TICKS_AT_ONCE = 16_384


@dataclass(slots=True)
class _Input:
    """What one node of one site has sent, of ticks not yet compared."""

    final: list[Run] = field(default_factory=list)
    timely: list[Run] = field(default_factory=list)
    """The ticks that came in time for their first prediction."""
    reached: int = -(2**62)


class LiveView:
    """Compares live with final predictions, for a bundle that sends on change."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._error = LiveErrors(bundle.cloud.output)
        self._sites: dict[str, list[_Input]] = {}
        self._compared_to: dict[str, int] = {}
        self._waiting_ticks = 0

    def add(self, sent: list[Frames]) -> None:
        """Take frames that leave for the cloud."""
        bundle, size = self._bundle, self._bundle.pipeline.frame_ticks
        for site, name, _, payloads in sent:
            if (slot := bundle.slots.get(name)) is None:
                continue
            own = self._sites.setdefault(site, [_Input() for _ in bundle.inputs])[slot]
            frames = [payload for payload in payloads if not is_notice(payload)]
            for run in bundle.inputs[slot].frames.unpack(frames, compiled=True):
                if not isinstance(run, Run):
                    continue
                if Evidence.ASSUMED not in run.evidence:
                    own.final += run.pieces()
                    own.reached = max(own.reached, run.stop)
                    self._waiting_ticks += run.stop - run.start
                if run.holds or run.stop % size:
                    first = max(run.start, (run.stop - 1) // size * size)
                    own.timely += run.between(first, run.stop).pieces()
        if self._waiting_ticks > _TICKS_AT_ONCE * len(bundle.inputs):
            self._waiting_ticks = 0
            for site, inputs in self._sites.items():
                self._compare(site, min(it.reached for it in inputs))

    def summary(self) -> dict[str, Any]:
        """Return `live_error` and `live_recall`, once all frames have been added."""
        for site, inputs in self._sites.items():
            self._compare(site, max(it.reached for it in inputs))
        return self._error.summary()

    def _compare(self, site: str, stop: int) -> None:
        bundle, inputs = self._bundle, self._sites[site]
        start = self._compared_to.get(site, -(2**62))
        spans = [np.arange(it.start, it.stop) for own in inputs for it in own.final]
        ticks = np.unique(np.concatenate([np.empty(0, np.int64), *spans]))
        if not len(ticks := ticks[(start <= ticks) & (ticks < stop)]):
            return
        finals, lives = [], []
        for node, own in zip(bundle.inputs, inputs, strict=True):
            known, final = _latest(own.final, ticks, node.frames.silence)
            heard, live = _latest(own.timely, ticks, node.frames.silence)
            finals.append(np.where(known == ticks, final, node.frames.silence))
            # Once a node has fallen silent, nothing is assumed of it.
            lives.append(np.where((known == ticks) & (heard <= ticks), live, finals[-1]))
            oldest = int(heard[-1]) if heard[-1] < stop else stop
            own.final = [it for it in own.final if it.stop > stop]
            own.timely = [it for it in own.timely if it.stop > oldest]
        self._compared_to[site] = stop
        self._error.add(self._predict(lives, ticks), self._predict(finals, ticks))

    def _predict(self, sent: list[Partials], ticks: Ints) -> Any:
        stacked = np.concatenate(sent)
        if self._bundle.look_back > 1:
            stacked = self._bundle.with_history(stacked, np.zeros_like(ticks), ticks)
        return self._bundle.conclude(stacked, ticks).prediction


def _latest(runs: list[Run], ticks: Ints, silence: Partials) -> tuple[Ints, Partials]:
    """Return for each tick the latest that the runs have up to it, or else one far ahead."""
    covered = np.concatenate([*(np.arange(it.start, it.stop) for it in runs), [2**62]])
    partials = np.concatenate([*(it.partials for it in runs), silence], axis=1)
    order = covered.argsort(kind="stable")
    chosen = order[covered[order].searchsorted(ticks, "right") - 1]
    return covered[chosen], partials[:, chosen]
