"""Rows put aside on disk, to be read back as they came or in order of site and time."""

import os
import re
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import polars as pl
from polars.io.plugins import register_io_source

PIECE_BYTES = 4 << 20


def site_order(site: str) -> tuple[tuple[str | tuple[int, str], ...], str]:
    """Return the key that sorts sites as people count: 2 before 10."""
    parts = re.split(r"([0-9]+)", site)
    return tuple(
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part
        for index, part in enumerate(parts)
    ), site


def in_order(rows: pl.DataFrame) -> bool:
    """Whether rows are in site and time order."""
    stretches = rows["site"].rle().struct
    turns = (rows["time"].diff() < 0).arg_true()
    return turns.is_in(stretches["len"].cum_sum().implode()).all() and all(
        before < after for before, after in pairwise(map(site_order, stretches["value"]))
    )


def count_before(rows: pl.DataFrame, site: str, time: int) -> int:
    """Return how many of some sorted rows come before a site and time."""
    sites, times = rows["site"], rows["time"]
    return bisect_left(
        range(rows.height),
        (site_order(site), time),
        key=lambda row: (site_order(sites[row]), times[row]),
    )


class Spool:
    """Keeps frames in a nameless temporary file, which goes when the spool is closed or dropped."""

    def __init__(self, piece_bytes: int = PIECE_BYTES) -> None:
        self._piece_bytes = piece_bytes
        self._file = tempfile.TemporaryFile(prefix="thinwire-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._ends = [0]
        self._held: list[pl.DataFrame] = []
        self._held_bytes = self._piece_rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, frame: pl.DataFrame) -> None:
        """Take some rows."""
        if self._held and (
            self._held_bytes > self._piece_bytes or frame.schema != self._held[0].schema
        ):
            piece, self._held, self._held_bytes = pl.concat(self._held), [], 0
            piece.write_ipc_stream(self._file, compat_level=pl.CompatLevel.newest())
            self._ends.append(self._file.seek(0, os.SEEK_END))
            self._piece_rows = max(self._piece_rows, piece.height)
        if frame.height:
            self._held.append(frame)
            # A text takes 16 bytes besides its letters, which the estimate leaves out.
            texts = frame.height * frame.dtypes.count(pl.String())
            self._held_bytes += int(frame.estimated_size()) + 16 * texts

    def frames(self, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield the rows so far as they came, or some of their columns."""
        for start, end in pairwise(self._ends):
            stored = os.pread(self._file.fileno(), end - start, start)
            yield pl.read_ipc_stream(stored, columns=columns)
        if self._held:
            yield pl.concat(self._held)[columns or self._held[0].columns]

    def sorted(self) -> Iterator[pl.DataFrame]:
        """Yield the rows by their text `site` and Int64 `time`, and otherwise as they came.

        Rows of one site and time are never parted.
        """
        sites: set[str] = set()
        ordered, last = True, list[pl.DataFrame]()
        for keys in self.frames(["site", "time"]):
            sites.update(keys["site"].rle().struct["value"].unique())
            ordered, last = ordered and in_order(pl.concat([*last, keys])), [keys[-1:]]
        names = pl.Series("site", sorted(sites, key=site_order), pl.String)
        rank = pl.col("site").cast(pl.Enum(names)).to_physical()
        if len(self._ends) == 1:
            yield from (rows.sort(rank, "time", maintain_order=True) for rows in self.frames())
            return
        last = []
        for piece in self.frames() if ordered else self._sort_on_disk(names, rank):
            rows = pl.concat([*last, piece])
            whole = count_before(rows, rows["site"][-1], rows["time"][-1])
            last = [rows[whole:]]
            if whole:
                yield rows[:whole]
        yield from last

    def _sort_on_disk(self, names: pl.Series, rank: pl.Expr) -> Iterator[pl.DataFrame]:
        import duckdb  # It takes longer to import than most recordings take to read.

        schema = next(self.frames()).schema

        # The other columns go by number, so that no user's name stands in a query.
        numbered = {it: f"c{at}" for at, it in enumerate(schema) if it not in ("site", "time")}

        def keyed(*_: object) -> Iterator[pl.DataFrame]:
            for number, rows in enumerate(self.frames()):
                came = pl.int_range(pl.len()) + (number << 32)
                yield rows.with_columns(rank).rename(numbered).with_columns(came=came)

        source = register_io_source(keyed, schema=next(keyed()).schema).collect_batches()
        limit = f"{48 + len(schema) // 3}MB"
        with (
            tempfile.TemporaryDirectory(prefix="thinwire-") as folder,
            duckdb.connect(
                config={"memory_limit": limit, "temp_directory": folder, "threads": 1}
            ) as db,
        ):
            query = db.from_arrow(source).order("site, time, came").select("* EXCLUDE came")
            for rows in pl.scan_arrow_c_stream(query).collect_batches(chunk_size=self._piece_rows):
                yield pl.DataFrame(rows.with_columns(names[rows["site"]]).get_columns(), schema)
