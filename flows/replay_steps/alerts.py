"""The alerts that a replay's predictions raise."""

from collections import Counter
from typing import Any

import polars as pl

from thinwire.flows.alert_steps.stored_pages import StoredPages, prepare_pages
from thinwire.flows.alert_steps.verdicts import judge
from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.alerts.latches import FIRING, NOT_KNOWN, Episode
from thinwire.operators.alerts.rules import Rules
from thinwire.operators.alerts.timeline import Timeline
from thinwire.runtime.store import Store

_TEXTS, _TIMES = ("site", "rule", "source", "state"), ("start", "end")


class ReplayAlerts:
    """Follows predictions as a cloud does, and keeps the episodes."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._store = Store()
        prepare_pages(self._store)
        self._timelines: dict[str, Timeline] = {}
        self._episodes: dict[tuple[str, tuple[Any, ...]], Episode] = {}

    def close(self) -> None:
        self._store.close()

    def add(self, predictions: Predictions, times_ns: range | None) -> None:
        """Take the predictions that lie in `times_ns`, or for None all."""
        touched = {}
        for site, stretch in judge(self.rules, predictions):
            if times_ns:
                start_ns, stop_ns, hop_ns = *stretch[:2], self.rules.hop_ns
                first_ns, last_ns = (
                    it + (start_ns - it) % hop_ns for it in (times_ns.start, times_ns.stop)
                )
                stretch = max(start_ns, first_ns), min(stop_ns, last_ns), *stretch[2:]
            if site not in self._timelines:
                self._timelines[site] = Timeline(self.rules, StoredPages(self._store, site))
            touched[site] = self._timelines[site]
            touched[site].add(stretch)
        with self._store.transaction():
            for site, timeline in touched.items():
                for episode, withdrawn in timeline.settle():
                    self._episodes[site, episode[:4]] = episode
                    if withdrawn:
                        del self._episodes[site, episode[:4]]

    def table(self) -> pl.DataFrame:
        """Return a row for each episode, by site and start."""
        rows = [(site, *it) for (site, _), it in self._episodes.items()]
        schema = dict.fromkeys(_TEXTS, pl.String) | dict.fromkeys(_TIMES, pl.Int64)
        table = pl.DataFrame(rows, schema, orient="row").sort("site", "start", *_TEXTS[1:])
        times = pl.col(_TIMES).cast(pl.Datetime("ns", "UTC"))
        return table.with_columns(times, pl.col("source").replace("", None))

    def onsets(self) -> Counter[str]:
        """Count each site's."""
        return Counter(site for (site, _), it in self._episodes.items() if it.state == FIRING)

    def summary(self) -> dict[str, Any]:
        """For each rule, count its onsets, those that last to the end, and its unknown spells."""
        counts = {name: {"onsets": 0, "lasting": 0, "unknown": 0} for name in self.rules.holds}
        for episode in self._episodes.values():
            own, fires = counts[episode.rule], episode.state == FIRING
            own["onsets"] += fires
            own["lasting"] += fires and episode.end_ns is None
            own["unknown"] += episode.state == NOT_KNOWN
        return {"alerts": counts}
