"""Rows put aside on disk, to be read back as they came or in order of site and time."""

import os
import re
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Self

import numpy as np
import polars as pl

MEMORY_BYTES = 24 << 20
"""The most that is sorted at once."""
RANGES = 24


def site_order(site: str) -> tuple[tuple[str | tuple[int, str], ...], str]:
    """Return the key that sorts sites as people count: 2 before 10."""
    parts = re.split(r"([0-9]+)", site)
    return tuple(
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part
        for index, part in enumerate(parts)
    ), site


def in_order(rows: pl.DataFrame) -> bool:
    """Whether rows are in site and time order."""
    sizes, sites = rows["site"].rle().struct.unnest()
    turns = np.flatnonzero(np.diff(rows["time"].to_numpy()) < 0) + 1
    return bool(np.isin(turns, sizes.to_numpy().cumsum()).all()) and all(
        before < after for before, after in pairwise(map(site_order, sites))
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

    def __init__(self, memory_bytes: int = MEMORY_BYTES, pieces: int = 6) -> None:
        self._memory_bytes, self._piece_bytes = memory_bytes, memory_bytes // pieces
        self._file = tempfile.TemporaryFile(prefix="thinwire-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._ends = [0]
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0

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
        keys = ["site", "time"]
        edges = pairwise(chain([pl.DataFrame()], self.frames(keys)))
        if all(in_order(pl.concat([before[-1:], rows], how="diagonal")) for before, rows in edges):
            yield from _in_whole_moments(self.frames())
        elif (size := self._ends[-1]) <= self._memory_bytes:
            rows = pl.concat(self.frames())
            yield rows.sort(_rank(rows["site"].unique()), "time", maintain_order=True)
        else:
            yield from sort(self.frames(), self.frames(keys), size, self._memory_bytes)


def sort(
    frames: Iterable[pl.DataFrame],
    keys: Iterable[pl.DataFrame],
    size_bytes: int,
    memory_bytes: int = MEMORY_BYTES,
) -> Iterator[pl.DataFrame]:
    """Deal rows into even ranges and sort each, since polars' own sort holds them all.

    `keys` are the same rows' `site` and `time`, in any order.
    """
    sites, samples = set[str](), []
    for rows in keys:
        sites.update(rows["site"].unique())
        samples.append(rows[["site", "time"]].sample(64, with_replacement=True, seed=0))
    key = _rank(sites).cast(pl.Int128) * (1 << 64) + pl.col("time")
    sample = pl.concat(samples).select(key).to_series().sort()
    count = min(3 * size_bytes // (2 * memory_bytes) + 1, RANGES)
    middles = [sample[len(sample) * at // count] for at in range(1, count)]
    # A key that is a bound has a range to itself, so that any number of equal keys ends there.
    bounds = pl.Series(sorted({*middles, *(it + 1 for it in middles)}), dtype=pl.Int128)
    parts = [Spool(memory_bytes, 2 * count) for _ in range(len(bounds) + 1)]
    for rows in frames:
        ranges = bounds.search_sorted(rows.select(key).to_series(), side="right")
        for (index,), some in rows.group_by(ranges.alias("\0range")):
            parts[index].add(some)
    for part in parts:
        with part:
            yield from part.sorted()


def _rank(sites: Iterable[str]) -> pl.Expr:
    return pl.col("site").cast(pl.Enum(sorted(sites, key=site_order))).to_physical()


def _in_whole_moments(pieces: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Cut sorted pieces anew, so that the rows of one site and time stay together."""
    last: list[pl.DataFrame] = []
    for piece in pieces:
        rows = pl.concat([*last, piece])
        whole = count_before(rows, rows["site"][-1], rows["time"][-1])
        last = [rows[whole:]]
        if whole:
            yield rows[:whole]
    yield from last
