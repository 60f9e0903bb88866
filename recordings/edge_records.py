"""Reading what devices kept with `edge --record`, whatever shape the pipeline's recordings have."""

import gzip
import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.edge_record_format import SITE, SUFFIX, TIME
from thinwire.recordings.tables.sources import RecordingsLike, Source
from thinwire.recordings.tables.table import reading

MAX_FILE_BYTES = 1 << 30
"""Of one file when unpacked, which is several times what a device writes."""

_log = logging.getLogger(__name__)


def with_kept(sources: RecordingsLike, spec: RecordingSpec) -> tuple[RecordingsLike, RecordingSpec]:
    """Turn devices' folders and files among `sources` into data frames, and say how to read all.

    Any other source beside them, such as one with targets, is then read as a wide table.
    """
    several = isinstance(sources, Sequence) and not isinstance(sources, str)
    others: list[Source] = []
    by_process: dict[str, dict[str, Path]] = {}
    for source in sources if several else [sources]:  # type: ignore[union-attr]
        files = _kept_files(Path(source)) if isinstance(source, str | PathLike) else []
        for path in files:
            by_process.setdefault(path.name.rsplit("-", 2)[0], {})[str(path.resolve())] = path
        others += [] if files else [source]  # type: ignore[list-item]
    if not by_process:
        return sources, spec

    time, site = spec.time[0] if len(spec.time) == 1 else "time", spec.site or "site"
    frames = []
    for paths in by_process.values():
        if pieces := [rows for path in paths.values() if (rows := _rows(path)) is not None]:
            with reading(next(iter(paths)), "readings from `edge --record`"):
                whole = pl.concat(pieces, how="diagonal_relaxed")
                times = pl.col(TIME).cast(pl.Datetime("ns", "UTC"))
                frames.append(whole.with_columns(times).rename({TIME: time, SITE: site}))
    if not frames:
        raise UserError("the devices' files hold no readings yet. Record for longer.")
    plain = replace(spec, rate=None, device=(), channel=None, value=None, decimal=())
    zones = spec.time_zone or (("*", "UTC"),)
    return [*frames, *others], replace(plain, time=(time,), site=site, files="*", time_zone=zones)


def _kept_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.name.endswith(SUFFIX) else []
    if files := sorted(path.rglob(f"*{SUFFIX}")):
        return files
    raise UserError(
        f"{path}: expected a file, or a folder with the *{SUFFIX} files of `edge --record`. "
        "Name the files."
    )


def _rows(path: Path) -> pl.DataFrame | None:
    """Return a file's whole lines. A kill or a full disk can cut its last write short."""
    text = bytearray()
    with reading(str(path), "readings from `edge --record`"), gzip.open(path) as file:
        try:
            while block := file.read1(1 << 16):
                text += block
                if len(text) > MAX_FILE_BYTES:
                    raise UserError(f"{path}: expected at most 1 GB of readings in one file.")
        except (EOFError, gzip.BadGzipFile, zlib.error):
            _log.warning("%s: cut short or damaged after %d readings", path, text.count(b"\n"))
        del text[text.rfind(b"\n") + 1 :]
        return pl.read_ndjson(bytes(text), infer_schema_length=None) if text else None
