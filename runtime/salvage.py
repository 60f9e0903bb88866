"""Reading what is left of a damaged SQLite file."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

_TABLES = {"named": "name", "frames": "topic", "shelf": "scope"}
"""Each with a column that has an index, which may tell how many rows there were."""
_LAST_ROW = 2**63 - 1
_TRIES_A_STRIDE = 256


def is_sound(db: sqlite3.Connection) -> bool:
    """Whether every page and every named value can be read."""
    try:
        if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            return False
        with closing(db.execute("SELECT * FROM named")) as rows:
            return all(_makes_sense("named", row) for row in rows)
    except sqlite3.DatabaseError:
        return False


def copy_readable(damaged: sqlite3.Connection, fresh: sqlite3.Connection) -> dict[str, int]:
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
