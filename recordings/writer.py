"""Writing a table of any length as Parquet, CSV or JSON Lines."""

import os
import tempfile
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import IO, Self

import polars as pl
import polars.selectors as cs
from polars.io.plugins import register_io_source

from thinwire.operators.errors import UserError

SUFFIXES = (".parquet", ".csv", ".jsonl", ".ndjson")
MEMORY_BYTES = 2 << 20

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"


def check_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before any work is done, a path that cannot be written or is one of `inputs`."""
    if path.exists() and any(given and given.exists() and path.samefile(given) for given in inputs):
        raise UserError(f"{path} is one of the inputs. Give -o another name.")
    if path.is_dir():
        raise UserError(f"{path}: expected a file name, got a folder.")
    if not path.parent.is_dir():
        raise UserError(f"{path}: there is no folder {path.parent}. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path}: the folder {path.parent} cannot be written to.")


class TableWriter:
    """Writes frames of the same columns to one file, which appears only once it is whole.

    An Int64 column named `time` holds nanoseconds since the Unix epoch, and is written as a time.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.rows = 0
        self._suffix = self.path.suffix.lower()
        if self._suffix not in SUFFIXES:
            raise UserError(f"{path}: expected a name that ends in .parquet, .csv or .jsonl.")
        check_output(self.path)
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0.0
        self._parts: list[Path] = []
        self._part_rows = 1

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix=".thinwire-", dir=self.path.parent)
        self._draft = Path(self._folder.name) / "whole"
        return self

    def __exit__(self, fault: type[BaseException] | None, *_: object) -> None:
        with self._folder:
            if fault is None:
                self._finish()
                self._draft.replace(self.path)

    def write(self, frame: pl.DataFrame) -> None:
        """Add rows. A frame with none still gives the file its columns."""
        self.rows += frame.height
        self._held.append(frame)
        self._held_bytes += frame.estimated_size()
        if self._held_bytes > MEMORY_BYTES:
            self._flush()

    def _take(self) -> pl.DataFrame:
        frame = pl.concat(self._held) if self._held else pl.DataFrame()
        self._held, self._held_bytes = [], 0
        return with_times(frame)

    def _flush(self) -> None:
        frame = self._take()
        if self._suffix == ".parquet":
            # Polars cannot append to a Parquet file, so the parts wait on disk.
            self._parts.append(self._draft.with_name(str(len(self._parts))))
            frame.write_ipc(self._parts[-1])
            self._part_rows = max(self._part_rows, frame.height)
            return
        with self._draft.open("ab") as file:
            write_text(frame, file, self._suffix)

    def _finish(self) -> None:
        if self._suffix == ".parquet" and not self._parts:
            self._take().write_parquet(self._draft, compression="snappy")
            return
        if self._held or (not self._draft.exists() and not self._parts):
            self._flush()
        if self._parts:
            # A scan of all the parts would read far ahead of the encoder.
            parts = register_io_source(
                lambda *_: map(pl.read_ipc, map(Path.read_bytes, self._parts)),
                schema=pl.read_ipc_schema(self._parts[0]),
            )
            parts.sink_parquet(self._draft, compression="snappy", row_group_size=self._part_rows)


def with_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Turn a `time` column of nanoseconds since the Unix epoch into times."""
    if frame.schema.get("time") == pl.Int64:
        return frame.with_columns(pl.col("time").cast(pl.Datetime("ns", "UTC")))
    return frame


def write_text(frame: pl.DataFrame, file: IO[bytes], suffix: str) -> None:
    """Add rows to a CSV or JSON Lines file."""
    frame = with_times(frame).with_columns(
        cs.datetime().dt.convert_time_zone("UTC").dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
    )
    if suffix == ".csv":
        _for_spreadsheets(frame).write_csv(file, include_header=not file.tell())
    else:
        frame.write_ndjson(file)


def _for_spreadsheets(frame: pl.DataFrame) -> pl.DataFrame:
    frame = frame.with_columns(
        cs.list().cast(pl.List(pl.String)).list.join(" ").replace("", None),
        (cs.enum() | cs.categorical()).cast(pl.String),
    )
    frame = frame.with_columns(
        _as_text(frame[name]) for name in cs.expand_selector(frame, cs.string())
    )
    return frame.rename(
        dict(zip(frame.columns, _as_text(pl.Series(frame.columns, dtype=pl.String)), strict=True))
    )


def _as_text(texts: pl.Series) -> pl.Series:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    risky = texts.str.contains(_FORMULA)
    if not risky.any():
        return texts
    risky &= ~texts.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    return ("'" + texts).zip_with(risky, texts).alias(texts.name)
