"""Finding how far devices may move before they speak, for the pipeline's `tolerance`.

The real framers play the recording under one limit after another. Scales of influence are learnt
from some of its rows, and the limit must hold on the rows held out from those, and on all. The
model may have been fitted to every one of them, so for classes it must also hold on mixed rows.
"""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.anomaly.simulated_faults import with_drifts
from thinwire.factoring.measure import frame_sample, measure_bytes
from thinwire.factoring.sent_frames import framed_runs
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.tolerance.influence import Probe
from thinwire.factoring.tolerance.mixing import Mixture
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Ints, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.frames.framer import live_ticks, spoken_ends
from thinwire.operators.frames.trigger import Trigger
from thinwire.operators.models.live_error import LiveError, differences, error_of
from thinwire.operators.models.output import Output, add_facts, by_target

CLASS_FACTOR = 5
MOST_CLASS_LOSS = 0.1
"""No class may lose more than `CLASS_FACTOR` tolerances of its own ticks, nor more than this."""
WORTHWHILE = 1.03
"""A looser limit must save this much in messages, or the tolerance is left unspent."""

_LIMITS = 2.0 ** np.linspace(-13, 3, 127)
"""In deviations of the prediction."""
_BLOCKS = 20
_MIXED_SHARES = (0.0, 0.3)
"""A classifier's scales are learnt both ways, and the cheaper is kept. On its own rows it may be so
sure that a step seems to do nothing, while mixed rows make much of steps that rarely matter."""

_Trials: TypeAlias = list[NDArray[Any]]
"""One target's predictions on all rows, on held-out rows and, for classes, on mixed rows."""


class _Played(NamedTuple):
    messages: int
    live: list[_Trials]
    """By target."""


class _Found(NamedTuple):
    messages: float
    triggers: dict[str, Trigger]
    """Empty if only sending every change will do."""
    facts: dict[str, Any]


def calibrated_for(task: Task, bundle: Bundle) -> Bundle:
    """As `calibrated`, on a task's recording with its validation rows held out."""
    assert task.framed is not None
    return calibrated(bundle, task.framed, task.training, task.validation)


def calibrated(
    bundle: Bundle,
    table: FeatureTable,
    training: FeatureTable | None = None,
    validation: FeatureTable | None = None,
) -> Bundle:
    """Return the bundle `with_triggers`, and with its bytes measured on `table`."""
    bundle = with_triggers(bundle, table, training, validation)
    bundle.cloud.report.update(measure_bytes(bundle, table))
    return bundle


def with_triggers(
    bundle: Bundle,
    table: FeatureTable,
    training: FeatureTable | None = None,
    validation: FeatureTable | None = None,
) -> Bundle:
    """Return the bundle with the triggers that its tolerance allows, if it has one.

    Without `validation`, three tenths of the rows are held out, in blocks of time.
    """
    tolerance = bundle.pipeline.tolerance
    # A lone device that answers sends only its answer, and every change of that matters.
    if tolerance is not None and not (bundle.answering and not bundle.inputs[0].inputs):
        outputs = bundle.cloud.output.each
        tolerances = tolerance if isinstance(tolerance, tuple) else (tolerance,) * len(outputs)
        for output, own in zip(outputs, tolerances, strict=True):
            if output.classes and own >= 1:
                raise UserError(
                    f"{bundle.pipeline.origin}: tolerance: expected a share of labels below 1, "
                    f"since the model predicts classes; got {own:g}. Half a percent is 0.005."
                    + f" Each target can have its own, as in {{ {output.name} = 0.005, ... }}."
                    * bool(output.name)
                )
        sample = frame_sample(table)
        seen, held = training or table, _held_out(sample, validation)
        if bundle.cloud.output.detects:
            # Healthy rows cannot show how late an alarm would come.
            sample = with_drifts(sample, seen)
        shares = _MIXED_SHARES if any(it.classes for it in outputs) else (0.0,)
        found = (_Search(bundle, sample, seen, held, it).run(tolerances) for it in shares)
        _, triggers, facts = min(found, key=lambda it: it.messages)
        add_facts(bundle.cloud.report, facts)
        parts = {name: replace(it, trigger=triggers.get(name)) for name, it in bundle.parts.items()}
        bundle = Bundle(bundle.pipeline, parts, bundle.cloud)
    return bundle


def _held_out(table: FeatureTable, validation: FeatureTable | None) -> Bools:
    if validation is not None:
        own, theirs = (it.ticks * len(it.sites) + it.site_index for it in (table, validation))
        if (held := np.isin(own, theirs)).any():
            return held
    held = np.isin((np.arange(len(table)) + 0.5) * 30 // len(table) % 10, (2, 5, 9))
    return held if held.any() else ~held


class _Search:
    def __init__(
        self,
        bundle: Bundle,
        table: FeatureTable,
        seen: FeatureTable,
        held: Bools,
        mixed_share: float,
    ) -> None:
        self._bundle, self._table, self._held = bundle, table, held
        self._output, self._sent = bundle.cloud.output, Sent(bundle, table)
        probe = Probe(bundle, table, self._sent, np.flatnonzero(~held | held.all()), mixed_share)
        self._influence = {device: probe.influence(device, seen) for device in bundle.devices}
        self._mixture = Mixture(self._sent.own, len(table))
        self._final = self._trials(self._sent.own)

    def run(self, tolerances: tuple[float, ...]) -> _Found:
        play, steps = cache(self._play), range(len(_LIMITS))
        loosest = bisect_left(steps, True, key=lambda it: not self._holds(play(it), tolerances)) - 1
        chosen, live = None, self._final
        if loosest >= 0 and all(tolerances):
            enough = WORTHWHILE * play(loosest).messages
            chosen = bisect_left(steps[:loosest], True, key=lambda it: play(it).messages <= enough)
            chosen = chosen if self._holds(play(chosen), tolerances) else loosest
            live = play(chosen).live
        facts = list(map(_facts, self._output.each, live, self._final, tolerances))
        if chosen is None:
            return _Found(math.inf, {}, by_target(self._output, facts))
        return _Found(play(chosen).messages, self._triggers(chosen), by_target(self._output, facts))

    def _triggers(self, step: int) -> dict[str, Trigger]:
        return {name: it.trigger(_LIMITS[step]) for name, it in self._influence.items()}

    def _play(self, step: int) -> _Played:
        table, frame_ticks = self._table, self._bundle.pipeline.frame_ticks
        messages, held = 0, {}
        for device, trigger in self._triggers(step).items():
            node, own, sources = self._bundle.node(device), self._sent.own[device], []
            for rows, runs in framed_runs(self._bundle, table, node, own, trigger):
                messages += sum(len(it.bounds) - 1 for it in runs)
                ticks = table.ticks[rows]
                live = live_ticks(ticks, spoken_ends(runs, frame_ticks), frame_ticks)
                sources.append(rows.start + ticks.searchsorted(live))
            held[device] = own[:, np.concatenate(sources)]
        return _Played(messages, self._trials(held))

    def _trials(self, own: dict[str, Partials]) -> list[_Trials]:
        table, outputs = self._table, self._output.each
        every = mixed = self._predict(own, slice(None), table.site_index, table.ticks)
        if any(it.classes for it in outputs):
            rows = self._mixture.rows
            one_site, in_turn = np.zeros_like(rows), np.arange(len(rows))
            mixed = self._predict(self._mixture.of(own), rows, one_site, in_turn)
        return [
            [whole, whole[self._held], *([unfamiliar] if output.classes else [])]
            for output, whole, unfamiliar in zip(outputs, every, mixed, strict=True)
        ]

    def _predict(
        self, own: dict[str, Partials], rows: Ints | slice, sites: Ints, order: Ints
    ) -> NDArray[Any]:
        windows = self._bundle.with_history(self._sent.given(own, rows), sites, order)
        return np.atleast_2d(self._bundle.predict(windows, self._table.ticks[rows]).prediction)

    def _holds(self, played: _Played, tolerances: tuple[float, ...]) -> bool:
        return all(map(_is_within, self._output.each, played.live, self._final, tolerances))


def _is_within(output: Output, lives: _Trials, finals: _Trials, tolerance: float) -> bool:
    least_recall = 1 - min(CLASS_FACTOR * tolerance, max(MOST_CLASS_LOSS, tolerance))
    for live, final in zip(lives, finals, strict=True):
        # Neighbouring ticks err together, so the margin comes from how long blocks differ.
        errors = differences(output, live, final)
        blocks = [it.mean() for it in np.array_split(errors, min(_BLOCKS, len(errors)))]
        bound = errors.mean() + np.std(blocks) / max(len(blocks) - 1, 1) ** 0.5
        if not error_of(output, bound) <= tolerance:
            return False
        if min(_compared(output, live, final).recall.values(), default=1) < least_recall:
            return False
    return True


def _facts(output: Output, lives: _Trials, finals: _Trials, tolerance: float) -> dict[str, Any]:
    every, *_, hardest = (_compared(output, *it) for it in zip(lives, finals, strict=True))
    errors = {"live_error": hardest.error, "live_recall": every.recall | hardest.recall}
    return {"tolerance": {"tolerance": tolerance, "rows": hardest.ticks, **errors}}


def _compared(output: Output, live: NDArray[Any], final: NDArray[Any]) -> LiveError:
    error = LiveError(output)
    error.add(live, final)
    return error
