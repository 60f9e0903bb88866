"""A job's state on disk: one SQLite file with named values and what its joins have stored."""

import pickle
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from thinwire.operators.errors import UserError
from thinwire.operators.join.storage import Changes, Entry
from thinwire.runtime.counters import Counters

VERSION = 1
DUE_AT_ONCE = 10_000
_EXPIRE_EVERY_S = 600.0

# The table "shelf" holds the entries of joins.
_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS named (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS frames (id INTEGER PRIMARY KEY, topic TEXT, payload BLOB);
CREATE INDEX IF NOT EXISTS frames_by_topic ON frames (topic);
CREATE TABLE IF NOT EXISTS shelf (
    age REAL, scope TEXT, site TEXT, start INTEGER, stop INTEGER, due REAL, content BLOB
);
CREATE UNIQUE INDEX IF NOT EXISTS shelf_by_tick ON shelf (scope, site, stop);
CREATE INDEX IF NOT EXISTS shelf_by_due ON shelf (scope, due) WHERE due IS NOT NULL;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ENTRIES = "SELECT site, start, stop, due, content FROM shelf WHERE scope = ?"


class Store:
    """The state of one process, which holds the file locked. With no path it is temporary.

    The default journal keeps its place on the disk, so that frames can still be deleted when
    the disk is full. A write-ahead log commits faster.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        write_ahead: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.path = path
        self._clock = clock
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.db = sqlite3.connect(path or "", 2, isolation_level=None, check_same_thread=False)
            self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = self.db.execute("PRAGMA user_version").fetchone()
            if version not in (0, VERSION):
                self.db.close()
                raise UserError(
                    f"{path}: this state has format version {version}, and this thinwire reads "
                    f"version {VERSION}. Upgrade thinwire."
                )
            self.db.execute(f"PRAGMA journal_mode = {'WAL' if write_ahead else 'PERSIST'}")
            if path:
                # The system caches the file too, and a cloud has one of these for each shard.
                self.db.execute("PRAGMA cache_size = -256")
            self.db.execute(f"PRAGMA synchronous = {'FULL' if path else 'OFF'}")
            self.db.executescript("BEGIN EXCLUSIVE; COMMIT;" if version else _SCHEMA)
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise UserError(
                    f"{path}: another process is using this state. Stop it, or give this one "
                    "its own folder with --state."
                ) from error
            raise UserError(
                f"{path}: cannot keep state here: {error}. Name another folder with --state."
            ) from error
        self._made_s: float = self._clock() - (self.get("age") or 0.0)
        self._expired_s = self.age_s

    @property
    def age_s(self) -> float:
        """For how long jobs have run on this state. No wall clock can move it."""
        return self._clock() - self._made_s

    def expire(self, keep_s: float, counters: Counters) -> None:
        """Now and then, inside a transaction, drop joins' entries older than `keep_s`."""
        if (age_s := self.age_s) < self._expired_s + min(_EXPIRE_EVERY_S, keep_s):
            return
        self._expired_s = age_s
        self.put("age", age_s)
        # Rows are numbered in the order of their writing, so only the first few need a look.
        with closing(self.db.execute("SELECT rowid, age FROM shelf ORDER BY rowid")) as rows:
            old = [it for it, _ in takewhile(lambda row: row[1] < age_s - keep_s, rows)]
        if old:
            query = "SELECT site, count(content) FROM shelf WHERE rowid <= ? GROUP BY site"
            for site, count in self.db.execute(query, old[-1:]).fetchall():
                if count:
                    counters.set_aside(
                        "expired", site, "its ticks will no longer be revised", count
                    )
            self.db.execute("DELETE FROM shelf WHERE rowid <= ?", old[-1:])

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the writes inside all happen, or none of them."""
        self.db.execute("BEGIN")
        with self.db:
            yield

    def get(self, name: str) -> Any:
        """Return a named value, or None."""
        row = self.db.execute("SELECT value FROM named WHERE name = ?", (name,)).fetchone()
        return row and pickle.loads(row[0])

    def put(self, name: str, value: Any) -> None:
        """Name a value made of plain types and arrays. None deletes it."""
        if value is None:
            self.db.execute("DELETE FROM named WHERE name = ?", (name,))
        else:
            self.db.execute("REPLACE INTO named VALUES (?, ?)", (name, pickle.dumps(value, 5)))

    def names(self, prefix: str) -> list[str]:
        """Return the names that start with `prefix`."""
        query = "SELECT name FROM named WHERE name >= ? AND name < ?"
        return [name for (name,) in self.db.execute(query, (prefix, prefix + "\U0010ffff"))]


class DiskJoinStore:
    """One join's share of a store. `scope` changes whenever the meaning of its partials does."""

    def __init__(self, store: Store, scope: str) -> None:
        self._store = store
        self._db = store.db
        self.scope = scope

    def touching(self, site: str, start: int, stop: int) -> list[Entry]:
        entries = []
        query = f"{_ENTRIES} AND site = ? AND stop >= ? ORDER BY stop"
        # Entries are disjoint, so the first that starts too late ends the search.
        with closing(self._db.execute(query, (self.scope, site, start))) as rows:
            for row in rows:
                if row[1] > stop:
                    break
                entries.append(Entry(*row))
        return entries

    def beyond(self, site: str, tick: int) -> bool:
        query = f"{_ENTRIES} AND site = ? AND stop > ? LIMIT 1"
        return self._db.execute(query, (self.scope, site, tick)).fetchone() is not None

    def due(self, now: float) -> list[Entry]:
        query = f"{_ENTRIES} AND due <= ? ORDER BY due LIMIT {DUE_AT_ONCE}"
        return [Entry(*row) for row in self._db.execute(query, (self.scope, now))]

    def has_due(self) -> bool:
        """Whether anything will fall due."""
        query = f"{_ENTRIES} AND due IS NOT NULL LIMIT 1"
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
