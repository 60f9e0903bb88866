"""Opening a store that may be damaged, with what is left of it."""

import os
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from thinwire.runtime.counters import Counters
from thinwire.runtime.store import DamagedState, Store

_TABLES = {"named": "name", "frames": "topic", "shelf": "scope"}
"""Each with a column that has an index, which may tell how many rows there were."""
_LAST_ROW = 2**63 - 1
_TRIES_A_STRIDE = 256


def open_mended(path: Path, counters: Counters, *, is_damaged: bool = False) -> Store:
    """Check a store and open it. A damaged one is kept aside, and what can be read of it is used.

    This is for state that has no other copy. State that can be made again is better made again.
    """
    fresh, aside = (path.with_name(f"{path.name}.{it}") for it in ("mending", "damaged"))
    if fresh.exists() and not path.exists():  # The process died between the two renames below.
        os.replace(fresh, path)
    with suppress(DamagedState):
        store = Store(path)
        if not is_damaged and _is_sound(store.db):
            return store
        store.close()
    for stale in path.parent.glob(f"{fresh.name}*"):
        stale.unlink()
    with closing(Store(fresh)) as store, closing(sqlite3.connect(path)) as damaged:
        # Without this, SQLite reads nothing of a file that was cut short.
        with suppress(sqlite3.DatabaseError):
            damaged.execute("PRAGMA writable_schema = ON")
        with store.transaction():
            lost = _copy_readable(damaged, store.db)
    for journal in (f"{path}-journal", f"{fresh}-journal"):
        Path(journal).unlink(missing_ok=True)
    os.replace(path, aside)
    os.replace(fresh, path)
    detail = f"it is kept as {aside.name}, and what could be read is in use. Check the disk"
    if lost:
        counters.lose("damaged", str(path), detail, sum(lost.values()))
    else:
        counters.warn("damaged", f"{path}: it was damaged, with nothing lost; {detail}")
    return Store(path)


def _is_sound(db: sqlite3.Connection) -> bool:
    """Whether every page and every named value can be read."""
    try:
        if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            return False
        with closing(db.execute("SELECT * FROM named")) as rows:
            return all(_makes_sense("named", row) for row in rows)
    except sqlite3.DatabaseError:
        return False


def _copy_readable(damaged: sqlite3.Connection, fresh: sqlite3.Connection) -> dict[str, int]:
    """Copy the rows that can be read. Return, for each table that lost any, at least how many."""
    lost = {}
    for table, indexed in _TABLES.items():
        copied, is_whole = 0, True
        for row in _rows(damaged, table):
            if row is None or not _makes_sense(table, row):
                is_whole = False
            else:
                places = ", ".join("?" * len(row))
                fresh.execute(f"INSERT OR IGNORE INTO {table} VALUES ({places})", row)
                copied += 1
        if not is_whole:
            lost[table] = 1
            with suppress(sqlite3.DatabaseError):
                (had,) = damaged.execute(f"SELECT count({indexed}) FROM {table}").fetchone()
                lost[table] = max(had - copied, 1)
    return lost


def _rows(db: sqlite3.Connection, table: str) -> Iterator[tuple[Any, ...] | None]:
    """Yield a table's rows, and None wherever it cannot be read."""
    # One at a time, since a cursor that meets a bad page drops the row before it too.
    query = f"SELECT rowid, * FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    start = failures = 0
    while start < _LAST_ROW:
        try:
            row = db.execute(query, (start,)).fetchone()
        except sqlite3.DatabaseError:
            yield None
            start, failures = start + (1 << failures // _TRIES_A_STRIDE), failures + 1
            continue
        if row is None:
            return
        start, failures = max(row[0], start) + 1, 0
        yield row[1:]


def _makes_sense(table: str, row: tuple[Any, ...]) -> bool:
    if table == "named":
        try:
            pickle.loads(row[1])
        except Exception:  # Altered bytes can make it raise anything.
            return False
    return table != "frames" or (isinstance(row[1], str) and isinstance(row[2], bytes))
