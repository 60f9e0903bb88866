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
from thinwire.runtime.counters import Counters

VERSION = 1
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


class DiskError(OSError):
    """The disk is full or failing. The file is as it was at the last commit."""


class DamagedState(OSError):
    """Part of the file cannot be read."""


class StateInUse(UserError):
    """Another process holds the file."""


class _Explaining:
    """Turns SQLite's errors into one line that names the file and says what to do."""

    def __init__(self, path: Path | None) -> None:
        self._name = path or "temporary state (TMPDIR)"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, sqlite3.DatabaseError):
            return
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise self.damage(error) from error
        if code == sqlite3.SQLITE_FULL:
            raise DiskError(f"{self._name}: the disk is full. Free some space.") from error
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
            raise DiskError(
                f"{self._name}: {error}. Check that its disk is sound, writable and not full."
            ) from error

    def damage(self, error: object) -> DamagedState:
        return DamagedState(
            f"{self._name}: this state is damaged ({error}). Check its disk, move its folder "
            "away and start again."
        )


class Store:
    """The state of one process, which holds the file locked. With no path it is temporary.

    The default journal keeps its place on the disk, so that frames can still be deleted when
    the disk is full. A write-ahead log commits faster. A bad disk raises `DiskError` or
    `DamagedState`, and so do uses of `db` inside `transaction` or `with store.explaining`.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        write_ahead: bool = False,
        wait_s: float = 2.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.path = path
        self._clock = clock
        self.explaining = _Explaining(path)
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.db = sqlite3.connect(
                path or "", wait_s, isolation_level=None, check_same_thread=False
            )
        except (sqlite3.Error, OSError) as error:
            raise _unusable(path, error) from error
        try:
            with self.explaining:
                self._prepare(write_ahead)
            self._made_s: float = self._clock() - (self.get("age") or 0.0)
        except BaseException as error:
            self.db.close()
            if isinstance(error, sqlite3.Error):
                raise _unusable(path, error) from error
            raise
        self._expired_s = self.age_s

    def _prepare(self, write_ahead: bool) -> None:
        self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version not in (0, VERSION):
            raise UserError(
                f"{self.path}: this state has format version {version}, and this thinwire reads "
                f"version {VERSION}. Upgrade thinwire."
            )
        self.db.execute(f"PRAGMA journal_mode = {'WAL' if write_ahead else 'PERSIST'}")
        if self.path:
            # The system caches the file too, and a cloud has one of these for each shard.
            self.db.execute("PRAGMA cache_size = -256")
        self.db.execute(f"PRAGMA synchronous = {'FULL' if self.path else 'OFF'}")
        self.db.executescript("BEGIN EXCLUSIVE; COMMIT;" if version else _SCHEMA)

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
        with self.explaining, self.db:
            self.db.execute("BEGIN")
            yield

    def get(self, name: str) -> Any:
        """Return a named value, or None."""
        with self.explaining:
            row = self.db.execute("SELECT value FROM named WHERE name = ?", (name,)).fetchone()
        try:
            return row and pickle.loads(row[0])
        except Exception as error:  # Altered bytes can make it raise anything.
            raise self.explaining.damage(f'"{name}" cannot be read') from error

    def put(self, name: str, value: Any) -> None:
        """Name a value made of plain types and arrays. None deletes it."""
        with self.explaining:
            if value is None:
                self.db.execute("DELETE FROM named WHERE name = ?", (name,))
            else:
                self.db.execute("REPLACE INTO named VALUES (?, ?)", (name, pickle.dumps(value, 5)))

    def waiting_ticks(self) -> list[tuple[str, str, int]]:
        """For each scope and site, return how many ticks its join has yet to emit."""
        query = "SELECT scope, site, sum(stop - start) FROM shelf WHERE due NOT NULL GROUP BY 1, 2"
        with self.explaining:
            return self.db.execute(query).fetchall()

    def names(self, prefix: str) -> list[str]:
        """Return the names that start with `prefix`."""
        query = "SELECT name FROM named WHERE name >= ? AND name < ?"
        with self.explaining:
            return [name for (name,) in self.db.execute(query, (prefix, prefix + "\U0010ffff"))]


def _unusable(path: Path | None, error: Exception) -> UserError:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
        return StateInUse(
            f"{path}: another process is using this state. Stop it, or give this one its own "
            "folder with --state."
        )
    return UserError(f"{path}: cannot keep state here: {error}. Name another folder with --state.")
