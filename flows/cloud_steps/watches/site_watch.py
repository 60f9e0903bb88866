"""Noticing that a site has gone quiet, which no prediction can show since none is made."""

import logging
from collections.abc import Callable, Iterable, Mapping

from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import SiteError, SiteNote

FORGET_AFTER_S = 7 * 86_400
"""A site that was taken out of service looks like one that died."""
_LOOK_EVERY_S = 2.0
_TELL_AGAIN_S = 3600.0
_MOST_NAMED = 20

log = logging.getLogger(__name__)


def quiet_after_s(pipeline: Pipeline) -> float:
    """How long a site may send nothing: three frames, and time to connect again."""
    return 3 * pipeline.quiet_ns / SECOND_NS + 10


class SiteWatch:
    """Follows one shard's sites by that shard's clock, which stands while the cloud is behind.

    Each frame promises another within the limit of its own bundle, which need not be the cloud's.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        counters: Counters,
        tell: Callable[[SiteNote], None],
        clock_s: float,
        live_error: Callable[[str], SiteError],
    ) -> None:
        self._live_error = live_error
        self._store, self._counters, self._tell = store, counters, tell
        self._saved: dict[str, tuple[float, int] | None] = store.get("sites") or {}
        self._quiet = {site: last for site, last in self._saved.items() if last}
        """When each was last heard, by the shard's clock and in Unix nanoseconds."""
        self._heard_s = {site: clock_s for site, last in self._saved.items() if not last}
        self._saved_limits_s: dict[str, float] = store.get("site limits") or {}
        self._limits_s = dict.fromkeys(self._saved, quiet_after_s(pipeline)) | self._saved_limits_s
        self._fresh: dict[float, set[str]] = {}
        """The sites that have sent frames since the last look, by the limit of those frames."""
        self._told: dict[str, SiteNote] = {}
        self._looked_s = self._told_s = clock_s
        self._counted = {"sites": 0, "sites_quiet": 0}
        self._count()
        self._name(list(self._quiet))

    def hear(self, sites: Iterable[str], pipeline: Pipeline) -> None:
        self._fresh.setdefault(quiet_after_s(pipeline), set()).update(sites)

    def look(self, clock_s: float, now_ns: int, waiting: Mapping[str, int]) -> None:
        """Now and then, find which sites have gone quiet or come back, and tell what is new."""
        if clock_s < self._looked_s + _LOOK_EVERY_S:
            return
        self._looked_s = clock_s
        self._take_fresh(clock_s)
        limits_s = self._limits_s
        gone = [site for site, at_s in self._heard_s.items() if clock_s - at_s > limits_s[site]]
        for site in gone:
            at_s = self._heard_s.pop(site)
            self._quiet[site] = at_s, now_ns - int((clock_s - at_s) * SECOND_NS)
        self._name(gone)
        for site, (at_s, _) in list(self._quiet.items()):
            if clock_s - at_s > FORGET_AFTER_S + limits_s[site]:
                del self._quiet[site], limits_s[site]
                log.warning("%s has been quiet for a week, and is no longer watched", site)
        self._count()
        self._tell_news(clock_s, waiting)

    def save(self) -> None:
        """Only a new, quiet or forgotten site is written. The others get their time again."""
        fresh = {site: limit_s for limit_s in sorted(self._fresh) for site in self._fresh[limit_s]}
        limits_s = fresh | self._limits_s
        sites = dict.fromkeys(limits_s) | self._quiet
        if (sites, limits_s) != (self._saved, self._saved_limits_s):
            with self._store.transaction():
                self._store.put("sites", sites)
                self._store.put("site limits", limits_s)
            self._saved, self._saved_limits_s = sites, limits_s

    def _take_fresh(self, clock_s: float) -> None:
        heard_s, limits_s = self._heard_s, self._limits_s
        for limit_s, sites in self._fresh.items():
            for site in sites:
                if self._quiet.pop(site, None):
                    log.info("%s is sending again", site)
                if site not in heard_s or clock_s + limit_s > heard_s[site] + limits_s[site]:
                    heard_s[site], limits_s[site] = clock_s, limit_s
        self._fresh.clear()

    def _tell_news(self, clock_s: float, waiting: Mapping[str, int]) -> None:
        # The topic may have been deleted meanwhile.
        if again := clock_s > self._told_s + _TELL_AGAIN_S:
            self._told_s = clock_s
        before, self._told = self._told, {}
        for site in {*self._heard_s, *self._quiet, *waiting}:
            quiet_since_ns = self._quiet.get(site, (0, None))[1]
            note = SiteNote(site, quiet_since_ns, waiting.get(site, 0), self._live_error(site))
            self._told[site] = note
            if before.pop(site, None) != note or again:
                self._tell(note)
        for site in before:
            self._tell(SiteNote(site, None, 0))

    def _name(self, sites: list[str]) -> None:
        if sites:
            more = f" and {len(sites) - _MOST_NAMED} more" if len(sites) > _MOST_NAMED else ""
            limit_s = min(self._limits_s[site] for site in sites)
            self._counters.warn(
                f"quiet {sites[0]}",
                f"{', '.join(sites[:_MOST_NAMED])}{more}: gone quiet, with no frame for over "
                f"{limit_s:.0f} s. Check the site, its link, the broker and the bridge",
            )

    def _count(self) -> None:
        levels, quiet = self._counters.levels, len(self._quiet)
        for name, count in (("sites", len(self._heard_s) + quiet), ("sites_quiet", quiet)):
            levels[name] = levels.get(name, 0) + count - self._counted[name]
            self._counted[name] = count
