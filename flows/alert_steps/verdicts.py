"""A block of predictions, as the stretches of it that the rules cannot tell apart."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.alerts.latches import Stretch
from thinwire.operators.alerts.rules import UNKNOWN, Rules, Verdict
from thinwire.operators.join.revisions import account


def judge(rules: Rules, predictions: Predictions) -> Iterator[tuple[str, Stretch]]:
    """Yield each stretch with its site."""
    bundle, times_ns = predictions.bundle, predictions.times_ns
    if not len(times_ns):
        return
    marks, hop_ns = _marks(rules, predictions), bundle.pipeline.hop_ns
    lists, which = predictions.missing_channels()
    joined = np.repeat(np.arange(len(predictions.lengths)), predictions.lengths)
    differs = np.diff(np.vstack([marks, which, joined])).any(axis=0) | (np.diff(times_ns) != hop_ns)
    firsts = np.flatnonzero(np.concatenate([[True], differs]))
    stops_ns = times_ns[np.append(firsts[1:], len(times_ns)) - 1] + hop_ns

    @cache
    def verdict(own: bytes, evidence: bytes, channels: int) -> Verdict:
        missing, lacking = account(bundle.devices, evidence)[0], lists[channels]
        pairs = zip(rules.own, own, strict=True)
        own = bytes(UNKNOWN if rule.lacks(missing, lacking) else mark for rule, mark in pairs)
        return own, tuple(missing), tuple(lacking)

    revisions = predictions.revisions.tolist()
    columns = (times_ns[firsts], stops_ns, joined[firsts], marks.T[firsts], which[firsts])
    for start_ns, stop_ns, at, own, channels in zip(*(it.tolist() for it in columns), strict=True):
        if (site := predictions.sites[at]) not in rules.retired:
            judged = verdict(bytes(own), predictions.evidence[at], channels)
            yield site, (start_ns, stop_ns, revisions[at], judged)


def _marks(rules: Rules, predictions: Predictions) -> NDArray[np.uint8]:
    """Return (rules, rows). A bundle that was rolled out later may lack a rule's column."""
    columns: dict[str, tuple[NDArray[Any], Any]] = {}
    outputs = predictions.bundle.cloud.output.each
    for output, own in zip(outputs, predictions.outcome.each, strict=True):
        columns[output.column()] = own.prediction, output.classes
        if own.figures is not None:
            for name, figures in zip(output.figure_names, own.figures, strict=True):
                columns[name] = figures, None
    marks = np.full((len(rules.own), len(predictions)), UNKNOWN, np.uint8)
    for row, rule in zip(marks, rules.own, strict=True):
        if rule.column in columns:
            row[:] = rule.test.marks(*columns[rule.column])
        if predictions.unseen is not None:
            needed = [rule.lacks((), (it,)) for it in predictions.bundle.channels]
            row[predictions.unseen[needed].any(axis=0)] = UNKNOWN
    return marks
