"""The cloud's state folder, and its place in a cluster."""

import pickle
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bytewax.recovery import RecoveryConfig, init_db_dir

from thinwire.operators.errors import UserError
from thinwire.runtime.lifecycle import Stopped
from thinwire.runtime.store import DamagedState, DiskError

SHARDS = 16
"""Sites are divided among this many joins, which is also the most processes that can help."""

_ADDRESS = re.compile(r"(?:([^\s,]+):)?(\d{1,5})")
_RECOVERY = "recovery/part-0.sqlite3"
_LEAST_FREE_BYTES = 1 << 20


def recovery_in(folder: Path) -> RecoveryConfig:
    """Return Bytewax's recovery settings, making its files on first use."""
    recovery = folder / "recovery"
    if not recovery.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Made aside and moved in whole, since other processes may be starting too.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (draft := Path(scratch) / "recovery").mkdir()
            init_db_dir(draft, 1)  # type: ignore[no-untyped-call]
            with suppress(OSError):
                draft.rename(recovery)
    return RecoveryConfig(recovery)  # type: ignore[no-untyped-call]


def lanes_in(folder: Path) -> int:
    """Return how many parts the source had when this state was saved, or 0 for new state."""
    query = "SELECT max(state_key + 1) FROM snaps WHERE step_id = 'cloud.frames'"
    with closing(_existing(folder / _RECOVERY)) as db:
        return db.execute(query).fetchone()[0] or 0


@contextmanager
def explaining_faults(folder: Path) -> Iterator[None]:
    """Turn a failure into one line, if the folder's disk is full or a file in it is damaged.

    Bytewax's panics do not say which it is, so this looks for itself. Nothing is salvaged: with
    part of a file gone, the saved offsets would skip frames that Kafka can give again.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit, Stopped, UserError):
        raise
    except BaseException as error:
        causes = list(_causes(error))
        if isinstance(error, OSError) and not isinstance(error, DamagedState):
            raise
        if _is_full(folder) or any("database or disk is full" in str(it) for it in causes):
            raise DiskError(
                f"{folder}: the disk is full. Make room, and start again. Nothing is lost while "
                "Kafka keeps the frames."
            ) from error
        is_garbled = any(
            isinstance(it, pickle.UnpicklingError | DamagedState) or "marshal data" in str(it)
            for it in causes
        )
        if damaged := _damaged(folder) or (is_garbled and folder):
            raise DamagedState(
                f"{damaged}: the state is damaged. Move the folder {folder} aside and start again. "
                "The cloud then predicts anew from all the frames that Kafka holds."
            ) from error
        if any("SqliteFailure" in str(it) or isinstance(it, sqlite3.Error) for it in causes):
            raise DiskError(
                f"{folder}: the state cannot be saved. Check that its disk is local, sound, "
                "writable and not full, and start again."
            ) from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    # An error that `run_flow` let out from under Bytewax's is among its own causes.
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _existing(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", 2, uri=True)


def _is_full(folder: Path) -> bool:
    return folder.exists() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def _damaged(folder: Path) -> Path | None:
    tables = dict.fromkeys(folder.glob("*.db"), "named")
    if (folder / _RECOVERY).parent.exists():
        tables[folder / _RECOVERY] = "snaps"
    for path, table in tables.items():
        try:
            with closing(_existing(path)) as db:
                db.execute(f"SELECT 1 FROM {table} LIMIT 1")
                if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    return path
        except sqlite3.Error as error:
            # Another process of the cluster has it open, or the fault is one of rights.
            is_sound = error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_READONLY"))
            if not is_sound and not (error.sqlite_errorname == "SQLITE_CANTOPEN" and path.exists()):
                return path
    return None


def cluster_settings(addresses: Sequence[str], process: int) -> dict[str, Any]:
    """Return Bytewax's cluster settings. A bare port is on loopback."""
    if not 0 <= process < max(len(addresses), 1):
        raise UserError(
            f"--process: expected the place of this process among the {len(addresses)} "
            f"--addresses, counting from 0, got {process}."
        )
    full = []
    for address in addresses:
        if not (match := _ADDRESS.fullmatch(address.strip())) or int(match[2]) >= 1 << 16:
            raise UserError(f'--addresses: expected [HOST:]PORT for each process, got "{address}".')
        full.append(f"{match[1] or '127.0.0.1'}:{match[2]}")
    return {"addresses": full, "process_id": process} if len(full) > 1 else {}
