"""Opening what the caller gave as tables."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.tables.table import Table, TypedTable, reading
from thinwire.recordings.tables.text_tables import open_text, open_workbook

_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
"""How xlsx and ods files begin, and xls."""


class PandasFrame(Protocol):
    """A pandas data frame, described without importing pandas."""

    def reset_index(self) -> Any: ...


Source: TypeAlias = str | PathLike[str] | pl.DataFrame | PandasFrame
RecordingsLike: TypeAlias = Source | Sequence[Source]


def open_tables(sources: RecordingsLike, spec: RecordingSpec) -> list[Table]:
    """Return one table for each source."""
    several = (
        sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    )
    if not several:
        raise UserError("expected at least one recording.")
    return [
        _open(source, spec, "the data frame" if len(several) == 1 else f"data frame {number}")
        for number, source in enumerate(several, 1)
    ]


def _open(source: Source, spec: RecordingSpec, label: str) -> Table:
    if isinstance(source, pl.DataFrame):
        return TypedTable(source.lazy(), label)
    if isinstance(source, str | PathLike):
        path = Path(source)
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: expected a file, got a folder or a pipe. Name the files.")
        with reading(str(path), "a recording"), path.open("rb") as file:
            mark = file.read(4)
        if mark == b"PAR1":
            return TypedTable(pl.scan_parquet(path.absolute(), glob=False), str(path), path)
        return (open_workbook if mark in _WORKBOOKS else open_text)(path, spec)
    if not hasattr(source, "reset_index"):
        raise UserError(
            f"expected a path or a polars or pandas data frame, got {type(source).__name__}."
        )
    return TypedTable(_from_pandas(source).lazy(), label)


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Convert column by column, which needs no pyarrow and lets a column hold anything."""
    is_data = any(frame.index.names) or frame.index.dtype.kind == "M"
    if is_data and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f'the data frame has two columns called "{twice}". Rename one.')
    return pl.DataFrame([_from_series(frame[name]).alias(str(name)) for name in frame.columns])


def _from_series(cells: Any) -> pl.Series:
    if getattr(cells.dtype, "tz", None) is not None:
        return _from_series(cells.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if cells.dtype.kind in "mM":
        return pl.Series(cells.dt.as_unit("us").to_numpy())
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return pl.Series(cells.to_numpy())
    is_category = cells.dtype.name == "category"
    if (cells.dtype.categories.dtype if is_category else cells.dtype).kind in "biuf":
        return pl.Series(cells.to_numpy(dtype=object, na_value=None).tolist(), strict=False)
    texts = pl.Series(list(map(str, cells.tolist())), dtype=pl.String)
    texts = texts.set(pl.Series(cells.isna().to_numpy()), None)
    return texts.cast(pl.Categorical) if is_category else texts
