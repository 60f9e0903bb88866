"""Finding how far devices may move before they speak, for the pipeline's `tolerance`.

The real framers play the recording under one limit after another. Scales of influence are learnt
from some of its rows, and the limit must hold on the rows held out from those, and on all.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import frame_sample, measure_bytes
from thinwire.factoring.sent_frames import framed_runs
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.tolerance.influence import Probe
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Partials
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


class _Played(NamedTuple):
    messages: int
    live: NDArray[Any]
    """(targets, rows)."""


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
    """Return the bundle with its devices' triggers, and with its bytes measured on `table`.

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
        search = _Search(bundle, sample, training or table, _held_out(sample, validation))
        triggers, facts = search.run(tolerances)
        add_facts(bundle.cloud.report, facts)
        parts = {name: replace(it, trigger=triggers.get(name)) for name, it in bundle.parts.items()}
        bundle = Bundle(bundle.pipeline, parts, bundle.cloud)
    bundle.cloud.report.update(measure_bytes(bundle, table))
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
        self, bundle: Bundle, table: FeatureTable, seen: FeatureTable, held: Bools
    ) -> None:
        self._bundle, self._table, self._held = bundle, table, held
        self._output, self._sent = bundle.cloud.output, Sent(bundle, table)
        probe = Probe(bundle, table, self._sent, np.flatnonzero(~held | held.all()))
        self._influence = {device: probe.influence(device, seen) for device in bundle.devices}
        self._final = self._predict(self._sent.stacked())

    def run(self, tolerances: tuple[float, ...]) -> tuple[dict[str, Trigger], dict[str, Any]]:
        """Return the triggers, or none if only sending every change will do, and a report."""
        play, steps = cache(self._play), range(len(_LIMITS))
        loosest = bisect_left(steps, True, key=lambda it: not self._holds(play(it), tolerances)) - 1
        chosen, live = None, self._final
        if loosest >= 0 and all(tolerances):
            enough = WORTHWHILE * play(loosest).messages
            chosen = bisect_left(steps[:loosest], True, key=lambda it: play(it).messages <= enough)
            chosen = chosen if self._holds(play(chosen), tolerances) else loosest
            live = play(chosen).live
        facts = list(map(self._found, self._output.each, live, self._final, tolerances))
        return {} if chosen is None else self._triggers(chosen), by_target(self._output, facts)

    def _found(
        self, output: Output, live: NDArray[Any], final: NDArray[Any], tolerance: float
    ) -> dict[str, Any]:
        held, every = LiveError(output), LiveError(output)
        held.add(live[self._held], final[self._held])
        every.add(live, final)
        errors = {"live_error": held.error, "live_recall": every.recall | held.recall}
        return {"tolerance": {"tolerance": tolerance, "rows": held.ticks, **errors}}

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
        return _Played(messages, self._predict(self._sent.given(held)))

    def _predict(self, stacked: Partials) -> NDArray[Any]:
        bundle, table = self._bundle, self._table
        windows = bundle.with_history(stacked, table.site_index, table.ticks)
        return np.atleast_2d(bundle.predict(windows, table.ticks).prediction)

    def _holds(self, played: _Played, tolerances: tuple[float, ...]) -> bool:
        return all(map(self._is_within, self._output.each, played.live, self._final, tolerances))

    def _is_within(
        self, output: Output, lives: NDArray[Any], finals: NDArray[Any], tolerance: float
    ) -> bool:
        least_recall = 1 - min(CLASS_FACTOR * tolerance, max(MOST_CLASS_LOSS, tolerance))
        for rows in (self._held, slice(None)):
            live, final = lives[rows], finals[rows]
            # Neighbouring ticks err together, so the margin comes from how long blocks differ.
            errors = differences(output, live, final)
            blocks = [it.mean() for it in np.array_split(errors, min(_BLOCKS, len(errors)))]
            bound = errors.mean() + np.std(blocks) / max(len(blocks) - 1, 1) ** 0.5
            found = LiveError(output)
            found.add(live, final)
            if not error_of(output, bound) <= tolerance:
                return False
            if min(found.recall.values(), default=1) < least_recall:
                return False
        return True
