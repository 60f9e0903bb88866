"""How far the cloud's live predictions turn out to be from the final ones that revise them."""

import re
from typing import Any

import numpy as np

from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.blocks import Evidence
from thinwire.operators.models.live_error import LiveErrors
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.records import DeadLetter, SiteError

MOST_TICKS = 200_000
"""Bounds the memory. In a large fleet, the first sites to speak stand for the rest."""
_HEARTBEATS_KEPT = 2


class LiveWatch:
    """Keeps each tick's first prediction until its final one comes. It saves nothing.

    Ticks that lacked a device, or were final at once, say nothing of the tolerance, and are left
    out. `live_error` is that of the bundle that was heard of last. Each of several targets has
    levels of its own, which end in its name.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._errors: dict[str, LiveErrors] = {}
        self._site_errors: dict[str, tuple[str, LiveErrors]] = {}
        self._firsts: dict[str, dict[tuple[str, int], Any]] = {}

    def error_at(self, site: str) -> SiteError:
        """Return a site's live error to two digits, so that it is seldom news."""
        if site not in self._site_errors:
            return None
        errors = self._site_errors[site][1]
        rounded = [float(f"{it.error:.2g}") for it in errors.each]
        return dict(zip(errors.targets, rounded, strict=True)) if len(rounded) > 1 else rounded[0]

    def __call__(self, _step: str, made: Predictions | DeadLetter) -> None:
        if not isinstance(made, Predictions) or not made.bundle.pipeline.heartbeat_ticks:
            return
        bundle, pairs, end = made.bundle, [], 0
        kept = _HEARTBEATS_KEPT * bundle.pipeline.period_ticks
        keys = [(bundle.id, time_ns) for time_ns in made.times_ns.tolist()]
        answers = made.outcome.prediction.T.tolist()
        for site, known, count in zip(
            made.sites, made.evidence, made.lengths.tolist(), strict=True
        ):
            rows = range(end, end := end + count)
            if site not in self._firsts and len(self._firsts) * kept >= MOST_TICKS:
                continue
            firsts = self._firsts.setdefault(site, {})
            if min(known) >= Evidence.ABSENT:
                found = ((firsts.pop(keys[row], None), answers[row]) for row in rows)
                if own := [pair for pair in found if pair[0] is not None]:
                    if self._site_errors.get(site, (None,))[0] != bundle.id:
                        self._site_errors[site] = bundle.id, LiveErrors(bundle.cloud.output)
                    self._site_errors[site][1].add(*np.moveaxis(np.array(own), 0, -1))
                    pairs += own
                continue
            for row in rows:
                firsts.setdefault(keys[row], None if Evidence.SILENT in known else answers[row])
            while len(firsts) > kept:
                del firsts[next(iter(firsts))]
        if pairs:
            errors = self._errors.setdefault(bundle.id, LiveErrors(bundle.cloud.output))
            errors.add(*np.moveaxis(np.array(pairs), 0, -1))
            self._counters.counts["live_revised"] += len(pairs)
            for output, error in zip(bundle.cloud.output.each, errors.each, strict=True):
                name = output.name and re.sub(r"(?a)\W", "_", f"_{output.name}")
                self._counters.levels[f"live_error{name}"] = error.error or 0.0
                if recall := error.recall:
                    self._counters.levels[f"least_live_recall{name}"] = min(recall.values())
