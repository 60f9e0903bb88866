"""Frames put aside in a nameless temporary file, to be read back any number of times."""

import os
import tempfile
import weakref
from typing import IO, NamedTuple

import polars as pl


class Ticket(NamedTuple):
    """Where one frame lies."""

    offset: int
    size: int


class Stash:
    """Opens its file on first use, and gives the disk back when it is closed or dropped."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def put(self, frame: pl.DataFrame) -> Ticket:
        """Store a frame."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="thinwire-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(frame.write_ipc_stream(None).getbuffer())
        self._file.flush()
        return Ticket(offset, self._file.tell() - offset)

    def get(self, ticket: Ticket, columns: list[str] | None = None) -> pl.DataFrame:
        """Return a stored frame, or some of its columns."""
        assert self._file is not None
        stored = os.pread(self._file.fileno(), ticket.size, ticket.offset)
        return pl.read_ipc_stream(stored, columns=columns)

    def close(self) -> None:
        """Forget every frame."""
        if self._file is not None:
            self._file.close()
            self._file = None
