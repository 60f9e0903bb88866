"""An external sort by site and time.

Rows gather in memory. When there are too many they are sorted into a run, which goes to a
nameless temporary file in small pieces. Reading takes the pieces of all runs in the order of their
first rows: whatever sorts before the next unread piece is final. Runs that do not overlap are
therefore only read back, and overlapping runs cost one piece of memory each.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from thinwire.operators.blocks import Ints
from thinwire.recordings.ordering.stash import Stash, Ticket

MEMORY_BYTES = 16 << 20
PIECES_A_RUN = 32
"""Also the most runs that are merged at once, so that a piece of each fits in memory."""

_RUN = "\0run"


def site_order(site: str) -> tuple[tuple[str | tuple[int, str], ...], str]:
    """Return the key that sorts sites as people count: 2 before 10."""
    parts = re.split(r"([0-9]+)", site)
    return tuple(
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part
        for index, part in enumerate(parts)
    ), site


class _Piece(NamedTuple):
    site: str
    time: int
    ticket: Ticket


class Spool:
    """Takes frames with a text `site` and an Int64 `time`, and gives their rows back in order."""

    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        self._memory_bytes = memory_bytes
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0
        self._runs: list[list[_Piece]] = []
        self._stash = Stash()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Forget every row and give back the disk."""
        self._held, self._runs = [], []
        self._stash.close()

    def add(self, frame: pl.DataFrame) -> None:
        """Take some rows. Every frame has the same columns."""
        if frame.is_empty():
            return
        self._held.append(frame)
        self._held_bytes += _size(frame)
        if self._held_bytes > self._memory_bytes:
            self._spill()

    def sorted(self) -> Iterator[pl.DataFrame]:
        """Yield every row so far, in site and time order and otherwise as they came.

        Rows of one site and time are never parted.
        """
        if not self._runs:
            if self._held:
                self._held = [_sort(pl.concat(self._held))]
                yield self._held[0]
            return
        self._spill()
        while len(self._runs) > PIECES_A_RUN:
            self._runs = [
                self._store(self._merge(self._runs[start : start + PIECES_A_RUN]))
                for start in range(0, len(self._runs), PIECES_A_RUN)
            ]
        yield from self._merge(self._runs)

    def _spill(self) -> None:
        if not self._held:
            return
        frame = pl.concat(self._held)
        self._held, self._held_bytes = [], 0
        frame = _sort(frame)
        self._runs.append(self._store([frame]))

    def _store(self, frames: Iterable[pl.DataFrame]) -> list[_Piece]:
        pieces = []
        for frame in frames:
            rows = max(frame.height * self._memory_bytes // PIECES_A_RUN // _size(frame), 1)
            for piece in frame.iter_slices(rows):
                pieces.append(_Piece(piece["site"][0], piece["time"][0], self._stash.put(piece)))
        return pieces

    def _merge(self, runs: list[list[_Piece]]) -> Iterator[pl.DataFrame]:
        queue = [(run, piece) for run, pieces in enumerate(runs) for piece in pieces]
        queue.sort(key=lambda entry: (site_order(entry[1].site), entry[1].time))
        loaded: list[pl.DataFrame] = []
        loaded_bytes = 0
        for run, piece in queue:
            if loaded_bytes > self._memory_bytes // 2:
                rows = _sort(pl.concat(loaded), _RUN)
                final = count_before(rows, piece.site, piece.time)
                loaded, loaded_bytes = [rows[final:]], 0
                if final:
                    yield rows[:final].drop(_RUN)
            frame = self._stash.get(piece.ticket)
            loaded.append(frame.with_columns(pl.lit(run, pl.UInt8).alias(_RUN)))
            loaded_bytes += piece.ticket.size
        yield _sort(pl.concat(loaded), _RUN).drop(_RUN)


def _size(frame: pl.DataFrame) -> int:
    # A text takes 16 bytes besides its letters, which the estimate leaves out.
    return int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())


def in_order(frame: pl.DataFrame) -> bool:
    """Whether rows are in site and time order."""
    return _rising(_keys(frame))


def _sort(frame: pl.DataFrame, *ties: str) -> pl.DataFrame:
    keys = _keys(frame, *ties)
    return frame if _rising(keys) else frame[np.lexsort(keys[::-1])]


def _keys(frame: pl.DataFrame, *ties: str) -> list[Ints]:
    stretches = frame["site"].rle().struct
    sites = sorted(stretches["value"].unique(), key=site_order)
    ranks = stretches["value"].cast(pl.Enum(sites)).to_physical().to_numpy()
    others = (frame[name].to_numpy() for name in ("time", *ties))
    return [np.repeat(ranks, stretches["len"].to_numpy()), *others]


def _rising(keys: list[Ints]) -> bool:
    rising = np.ones(len(keys[0]) - 1, dtype=bool)
    for key in reversed(keys):
        rising = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & rising)
    return bool(rising.all())


def count_before(rows: pl.DataFrame, site: str, time: int) -> int:
    sites, times = rows["site"], rows["time"]
    return bisect_left(
        range(rows.height),
        (site_order(site), time),
        key=lambda row: (site_order(sites[row]), times[row]),
    )
