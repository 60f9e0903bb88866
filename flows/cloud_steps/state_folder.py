"""The cloud's state folder, and its place in a cluster."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bytewax.recovery import RecoveryConfig, init_db_dir

from thinwire.operators.errors import UserError
from thinwire.runtime.store import Store

SHARDS = 16
"""Sites are divided among this many joins, which is also the most processes that can help."""

_ADDRESS = re.compile(r"(?:([^\s,]+):)?(\d{1,5})")


@contextmanager
def recovery_in(folder: Path, process: int) -> Iterator[RecoveryConfig]:
    """Yield Bytewax's recovery settings, making the folder's contents on first use."""
    # The store checks the folder's format version, and keeps a second copy of this process out.
    with closing(Store(folder / f"process-{process}.db")):
        recovery = folder / "recovery"
        if not recovery.exists():
            # Made aside and moved in whole, since other processes may be starting too.
            with tempfile.TemporaryDirectory(dir=folder) as scratch, suppress(OSError):
                (draft := Path(scratch) / "recovery").mkdir()
                init_db_dir(draft, 1)  # type: ignore[no-untyped-call]
                draft.rename(recovery)
        yield RecoveryConfig(recovery)  # type: ignore[no-untyped-call]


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
