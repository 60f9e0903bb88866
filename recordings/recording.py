"""Recorded data as blocks of readings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self, TypeAlias

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.blocks import Readings
from thinwire.operators.channels import Channel
from thinwire.operators.errors import UserError, suggest
from thinwire.recordings.spool import site_order

RecordingsLike: TypeAlias = str | PathLike[str] | pl.DataFrame | Sequence[Any] | Any


@dataclass(frozen=True, slots=True)
class RecordingStatistics:
    """What reading left out."""

    set_aside: dict[str, int]
    """Rows, by cause."""


class Recording:
    """One or more tables, seen as wide rows in site and time order."""

    def __init__(self, frame: pl.DataFrame, spec: RecordingSpec) -> None:
        time = frame[spec.time[0] if spec.time else "time"]
        self._times = (time.str.to_datetime() if time.dtype == pl.String else time).dt.epoch("ns")
        self._sites = (
            frame[spec.site].cast(pl.String)
            if spec.site
            else pl.repeat("default", frame.height, eager=True)
        )
        self._frame = frame
        self.columns = tuple(c for c in frame.columns if c not in (time.name, spec.site))
        self.rows = frame.height
        self.float32 = frozenset(c for c in self.columns if frame[c].dtype == pl.Float32)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def find(self, name: str) -> str | None:
        """Return the column that `name` means."""
        return next((c for c in self.columns if c.casefold() == name.casefold()), None)

    def categories(self, column: str) -> tuple[str, ...] | None:
        """Return the sorted texts of a column, or None if it holds numbers."""
        cells = self._cells(column)
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return None
        return tuple(sorted(cells.cast(pl.String).drop_nulls().unique()))

    def statistics(self) -> RecordingStatistics:
        """Return what was set aside."""
        return RecordingStatistics({})

    def blocks(self, channels: Sequence[Channel]) -> Iterator[Readings]:
        """Yield the readings of `channels`, one site a block."""
        values = np.empty((len(channels), self.rows))
        for row, channel in zip(values, channels, strict=True):
            cells = self._cells(channel.name)
            if (known := channel.categories) is not None:
                cells = cells.cast(pl.String)
                codes = cells.replace_strict(known, range(len(known)), default=len(known))
                cells = codes.set(cells.is_null(), None)
            row[:] = cells.cast(pl.Float64).to_numpy()
        names, times = tuple(channel.name for channel in channels), self._times.to_numpy()
        for site in sorted(self._sites.unique(), key=site_order):
            rows = np.flatnonzero((self._sites == site).to_numpy())
            rows = rows[np.argsort(times[rows], kind="stable")]
            yield Readings(site, times[rows], names, values.take(rows, axis=1))

    def _cells(self, name: str) -> pl.Series:
        if (column := self.find(name)) is None:
            raise UserError(f'the recording has no column "{name}".{suggest(name, self.columns)}')
        return self._frame[column]


def open_recording(
    sources: RecordingsLike, spec: RecordingSpec, step_ns: int | None = None
) -> Recording:
    """Open files or data frames as one recording."""
    frames = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, str | PathLike):
            path = str(source)
            source = (
                pl.read_parquet(path)
                if path.endswith(".parquet")
                else pl.read_csv(path, infer_schema_length=None)
            )
        frames.append(source if isinstance(source, pl.DataFrame) else pl.from_pandas(source))
    return Recording(pl.concat(frames, how="diagonal_relaxed"), spec)
