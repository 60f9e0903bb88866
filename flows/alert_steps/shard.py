"""The cloud's alerts for a share of the sites.

Each snapshot saves what the epoch's predictions changed to the shard's own file, and only then
tells anyone. So the file is never behind Bytewax's recovery, nor behind what has been told. It
needs no undoing, since the predictions that come again after a restart change nothing in it.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import bytewax.operators as op
from bytewax.dataflow import Stream
from bytewax.operators import StatefulBatchLogic

from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.flows.alert_steps.outlets import AlertOutlets
from thinwire.flows.alert_steps.stored_pages import StoredPages, prepare_pages
from thinwire.flows.alert_steps.verdicts import judge
from thinwire.flows.cloud_steps.caught_up_clock import CaughtUpClock
from thinwire.flows.cloud_steps.check import shard_of
from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.flows.cloud_steps.state_folder import SHARDS
from thinwire.flows.cloud_steps.watches.site_watch import quiet_after_s
from thinwire.operators.alerts.latches import Episode, Stretch
from thinwire.operators.alerts.rules import Rules, Subject
from thinwire.operators.alerts.timeline import Change, Timeline, cut_short
from thinwire.operators.errors import UserError
from thinwire.runtime.retention import revising_s
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import CaughtUp

VERSION = 1


class Judged(NamedTuple):
    """What a batch holds for one shard."""

    shard: str
    stretches: list[tuple[str, Stretch, float]]
    """Each with its site, and for how long the bundle that made it lets a site send nothing."""
    caught_up: list[CaughtUp]


def alert_steps(
    results: Stream[Any],
    frames: Stream[Any],
    rules: Rules,
    open_shard: Callable[[Any], "AlertShard"],
) -> None:
    """Add the steps from predictions to alerts. `frames` tell when the cloud is caught up."""

    def by_shard(batch: list[Any]) -> list[tuple[str, Judged]]:
        idle = [it for it in batch if isinstance(it, CaughtUp)]
        stretches: dict[str, list[tuple[str, Stretch, float]]] = {
            str(shard): [] for shard in range(SHARDS if idle else 0)
        }
        for predictions in (it for it in batch if isinstance(it, Predictions)):
            quiet_s = quiet_after_s(predictions.bundle.pipeline)
            for site, stretch in judge(rules, predictions):
                stretches.setdefault(shard_of(site, SHARDS), []).append((site, stretch, quiet_s))
        return [(shard, Judged(shard, own, idle)) for shard, own in stretches.items()]

    judged = op.flat_map_batch("judge", op.merge("with_time", results, frames), by_shard)
    op.stateful_batch("alerts", judged, open_shard)


@dataclass(slots=True)
class _Site:
    timeline: Timeline
    heard_s: float
    """When a prediction last brought news, by the caught-up clock."""
    quiet_s: float = 0.0
    subjects: set[Subject] = field(default_factory=set)
    """Those whose state has been told."""
    is_saved: bool = False


class AlertShard(StatefulBatchLogic[Judged, None, dict[str, Any]]):
    """Follows its sites' predictions, and tells `outlets` once an epoch what has changed."""

    def __init__(
        self,
        rules: Rules,
        pipeline: Pipeline,
        wait_s: float,
        folder: Path,
        outlets: AlertOutlets,
        resumed: dict[str, Any] | None,
    ) -> None:
        self._rules, self._folder, self._outlets = rules, folder, outlets
        self._wait_s = wait_s
        self._keep_ns = round(revising_s(pipeline) * SECOND_NS)
        self._clock = CaughtUpClock()
        self._sites: dict[str, _Site] = {}
        self._untold: list[bytes] = []
        self._cleanup = ExitStack()
        self._name: str | None = None
        if resumed:
            self._open(resumed["name"], is_new=False)

    def close(self) -> None:
        self._cleanup.close()

    def on_batch(self, values: list[Judged]) -> tuple[Iterable[None], bool]:
        if self._name is None:
            self._open(values[0].shard, is_new=True)
        for _, stretches, caught_up in values:
            for idle in caught_up:
                self._clock.count(idle)
            for name, stretch, quiet_s in stretches:
                if (site := self._sites.get(name)) is None:
                    site = self._sites[name] = _Site(self._timeline(name), self._clock.now_s)
                site.timeline.add(stretch)
                if quiet_s != site.quiet_s:
                    site.quiet_s, site.is_saved = quiet_s, False
        return (), self.RETAIN

    def snapshot(self) -> dict[str, Any]:
        changed = []
        with self._store.transaction():
            for name, site in self._sites.items():
                if has_news := site.timeline.has_news:
                    site.is_saved &= not self._overdue_ns(site)
                    site.heard_s = self._clock.now_s
                overdue_ns = self._overdue_ns(site)
                changes = site.timeline.settle(overdue_ns) if has_news or overdue_ns else []
                if changes or not site.is_saved:
                    self._save(name, site, changes)
                    changed.append(name)
            if self._untold:
                self._store.put("untold", self._untold)
        self._tell(changed)
        return {"version": VERSION, "name": self._name}

    def _overdue_ns(self, site: _Site) -> int:
        silent_s = self._clock.now_s - site.heard_s
        return round(silent_s * SECOND_NS) if silent_s > site.quiet_s + self._wait_s else 0

    def _timeline(self, name: str, lasting: Iterable[Episode] = ()) -> Timeline:
        return Timeline(self._rules, StoredPages(self._store, name, self._keep_ns), lasting)

    def _save(self, name: str, site: _Site, changes: list[Change]) -> None:
        site.subjects.update(self._rules.standing, (it.episode[:2] for it in changes))
        saved = {
            "lasting": [it[:] for it in site.timeline.lasting],
            "overdue_ns": self._overdue_ns(site),
            "quiet_s": site.quiet_s,
            "subjects": sorted(site.subjects),
        }
        self._store.put(f"site/{name}", saved)
        site.is_saved = True
        self._untold += [self._outlets.record(name, it) for it in changes]

    def _tell(self, names: Iterable[str]) -> None:
        if self._untold:
            self._outlets.write(self._untold)
            self._untold = []
            self._store.put("untold", None)
        for name in names:
            site = self._sites[name]
            self._outlets.show(name, site.subjects, site.timeline.lasting)
        self._outlets.publish()

    def _open(self, name: str, *, is_new: bool) -> None:
        path, rules = self._folder / f"alerts-{name}.db", self._rules
        store = self._store = self._cleanup.enter_context(closing(Store(path, write_ahead=True)))
        self._name = name
        if (meaning := store.get("rules")) is None and not is_new:
            raise UserError(
                f"{path}: this file is not the one that the recovery state was saved with. "
                "Restore the state folder as a whole, or move it aside to start again from Kafka."
            )
        prepare_pages(store)
        self._untold = self._outlets.unwritten(store.get("untold") or [])
        with store.transaction():
            for key in store.names("site/"):
                self._resume(key.removeprefix("site/"), store.get(key), meaning != rules.meaning)
            store.put("rules", rules.meaning)
            store.put("untold", self._untold or None)
        self._tell(self._sites)

    def _resume(self, name: str, saved: dict[str, Any], has_new_rules: bool) -> None:
        overdue_ns, is_retired = saved["overdue_ns"], name in self._rules.retired
        timeline = self._timeline(name, map(Episode._make, saved["lasting"]))
        site = _Site(timeline, -overdue_ns / SECOND_NS, saved["quiet_s"], set(saved["subjects"]))
        if is_retired:
            end_ns = (timeline.end_ns or 0) + overdue_ns
            self._save(name, site, [cut_short(it, end_ns) for it in timeline.lasting])
            self._store.put(f"site/{name}", None)
            StoredPages(self._store, name).clear()
        elif has_new_rules:
            self._save(name, site, timeline.carry_on(overdue_ns))
        gone = {it for it in site.subjects if is_retired or it[0] not in self._rules.holds}
        self._outlets.remove(name, gone)
        site.subjects -= gone
        if not is_retired:
            self._sites[name] = site
