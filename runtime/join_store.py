"""What a join is not working on, kept in a job's store."""

from contextlib import closing

from thinwire.operators.join.storage import Changes, Entry
from thinwire.runtime.store import Store

DUE_AT_ONCE = 10_000
_ENTRIES = "SELECT site, start, stop, due, content FROM shelf WHERE scope = ?"


class DiskJoinStore:
    """One join's share of a store. `scope` changes whenever the meaning of its partials does."""

    def __init__(self, store: Store, scope: str) -> None:
        self._store = store
        self._db, self._explaining = store.db, store.explaining
        self.scope = scope

    def beside(self, name: str) -> "DiskJoinStore":
        """Return a share for what belongs with this join, but is not part of it."""
        return DiskJoinStore(self._store, f"{self.scope}/{name}")

    def touching(self, site: str, start: int, stop: int) -> list[Entry]:
        entries = []
        query = f"{_ENTRIES} AND site = ? AND stop >= ? ORDER BY stop"
        # Entries are disjoint, so the first that starts too late ends the search.
        with self._explaining, closing(self._db.execute(query, (self.scope, site, start))) as rows:
            for row in rows:
                if row[1] > stop:
                    break
                entries.append(Entry(*row))
        return entries

    def beyond(self, site: str, tick: int) -> bool:
        query = f"{_ENTRIES} AND site = ? AND stop > ? LIMIT 1"
        with self._explaining:
            return self._db.execute(query, (self.scope, site, tick)).fetchone() is not None

    def due(self, now: float) -> list[Entry]:
        query = f"{_ENTRIES} AND due <= ? ORDER BY due LIMIT {DUE_AT_ONCE}"
        with self._explaining:
            return [Entry(*row) for row in self._db.execute(query, (self.scope, now))]

    def has_due(self) -> bool:
        """Whether anything will fall due."""
        query = f"{_ENTRIES} AND due IS NOT NULL LIMIT 1"
        with self._explaining:
            return self._db.execute(query, (self.scope,)).fetchone() is not None

    def apply(self, changes: Changes) -> None:
        """Write a join's changes, inside the caller's transaction."""
        age_s = self._store.age_s
        self._db.executemany(
            "DELETE FROM shelf WHERE scope = ? AND site = ? AND stop = ?",
            [(self.scope, site, stop) for site, _, stop, _, _ in changes.removed],
        )
        self._db.executemany(
            "INSERT INTO shelf VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(age_s, self.scope, *entry) for entry in changes.added],
        )
