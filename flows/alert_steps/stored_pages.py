"""The pages of sites' timelines, in a store."""

import pickle

from thinwire.operators.alerts.timeline import FOREVER_NS, Page
from thinwire.runtime.store import Store

_TABLE = """
CREATE TABLE IF NOT EXISTS alert_pages (
    site TEXT, stop INTEGER, content BLOB NOT NULL, PRIMARY KEY (site, stop)
) WITHOUT ROWID
"""


def prepare_pages(store: Store) -> None:
    with store.explaining:
        store.db.execute(_TABLE)


class StoredPages:
    """One site's `Pages`. Those more than `keep_ns` behind a new one are forgotten."""

    def __init__(self, store: Store, site: str, keep_ns: int | None = None) -> None:
        self._store, self._site, self._keep_ns = store, site, keep_ns

    def reaching(self, time_ns: int) -> Page | None:
        query = "SELECT content FROM alert_pages WHERE site = ? AND stop > ? ORDER BY stop LIMIT 1"
        with self._store.explaining:
            row = self._store.db.execute(query, (self._site, time_ns)).fetchone()
        return row and Page(*pickle.loads(row[0]))

    def put(self, page: Page) -> None:
        fields = page.start_ns, page.stop_ns, page.before, page.after, page.stretches, page.ended
        row = self._site, page.stop_ns, pickle.dumps(fields, 5)
        self._store.db.execute("REPLACE INTO alert_pages VALUES (?, ?, ?)", row)
        if self._keep_ns and page.stop_ns < FOREVER_NS:
            self._forget(max(page.stop_ns - self._keep_ns, -FOREVER_NS))

    def clear(self) -> None:
        self._forget(FOREVER_NS)

    def _forget(self, until_ns: int) -> None:
        query = "DELETE FROM alert_pages WHERE site = ? AND stop <= ?"
        self._store.db.execute(query, (self._site, until_ns))
