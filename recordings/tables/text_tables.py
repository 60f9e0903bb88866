"""Tables in text files, plain or gzipped: delimited, and JSON Lines."""

import codecs
import gzip
import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import orjson
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.columns.cells import plain_numbers
from thinwire.recordings.tables.dialect import find_dialect
from thinwire.recordings.tables.table import ROW, SAMPLE_ROWS, Table, reading

CHUNK_BYTES = 4 << 20
MAX_ROW_BYTES = 16 << 20

_HEAD_BYTES = 1 << 18
_SAMPLE_HEADS = 8
_TEXT = "Parquet, or CSV or JSON Lines in UTF-8"
_NOT_FINITE = re.compile(rb'(?<=":) ?(NaN|-?Infinity)(?=[,}])')
"""Python writes these, although JSON has no such numbers."""
_SPILL = "\0spill"


def open_text(path: Path, spec: RecordingSpec) -> Table:
    """Open a text file as whichever kind its first lines show."""
    with reading(str(path), _TEXT):
        head = next(_whole_lines(path, _SAMPLE_HEADS * _HEAD_BYTES), b"").decode()
    if not head.strip():
        raise UserError(f"{path}: the file is empty.")
    if "\0" in head[:100]:
        raise UserError(f"{path}: expected {_TEXT}, got binary data. Save it as one of those.")
    if re.match(r"\s*\[\s*[\[{]", head):
        raise UserError(f"{path}: expected one JSON object a line, got an array.")
    return JsonTable(path) if head.lstrip().startswith("{") else DelimitedTable(path, head, spec)


def _whole_lines(path: Path, block_bytes: int, quoted: bool = False) -> Iterator[bytes]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        block = file.read(block_bytes).removeprefix(codecs.BOM_UTF8)
        while block:
            lines = [block]
            size, quotes = 0, block.count(b'"') if quoted else 0
            while (not lines[-1].endswith(b"\n") or quotes % 2) and (
                line := file.readline(MAX_ROW_BYTES)
            ):
                lines.append(line)
                size, quotes = size + len(line), quotes + line.count(b'"') * quoted
                if size >= MAX_ROW_BYTES:
                    raise UserError(f"{path}: a row is over 16 MB long, or a quote is left open.")
            block = b"".join(lines)
            yield block if b"\n" in block else block.replace(b"\r", b"\n")
            block = file.read(block_bytes)


class DelimitedTable(Table):
    """CSV and its kin. Every cell is text."""

    is_text = True

    def __init__(self, path: Path, head: str, spec: RecordingSpec) -> None:
        self.label, self.path = str(path), path
        self._dialect = find_dialect(head, spec, self.label)
        self.schema = dict.fromkeys(self._dialect.names, pl.String())
        # An inch mark within a cell opens no quote, so heed quotes only where cells start with one.
        self._quote = re.compile(rb'"(?<![^\n %s]")' % re.escape(self._dialect.separator.encode()))
        self._quoted = bool(self._quote.search(head.encode()))

    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> Iterator[pl.DataFrame]:
        return self._chunks(columns, set(numbers), CHUNK_BYTES)

    def sample(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._sample[list(columns)]

    @cached_property
    def _sample(self) -> pl.DataFrame:
        parts = [pl.DataFrame(schema=self.schema)]
        for chunk in islice(self._chunks(list(self.schema), set(), _HEAD_BYTES), _SAMPLE_HEADS):
            parts.append(chunk.drop(ROW))
            if sum(map(len, parts)) >= SAMPLE_ROWS:
                break
        return pl.concat(parts).head(SAMPLE_ROWS)

    def _chunks(
        self, columns: Sequence[str], numbers: set[str], size: int
    ) -> Iterator[pl.DataFrame]:
        assert self.path is not None
        skip = self._dialect.skip_lines
        row = skip + 1
        with reading(self.label, "CSV in UTF-8, with every quote closed"):
            for block in _whole_lines(self.path, size, self._quoted):
                if skip:
                    *skipped, block = block.split(b"\n", skip)
                    skip -= len(skipped)
                if block and not skip:
                    chunk, rows = self._parse(self._tidy(block), columns, numbers, row)
                    row += rows
                    yield chunk

    def _tidy(self, block: bytes) -> bytes:
        if self._dialect.separator == " ":
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
            return block.replace(b"\n ", b"\n").removeprefix(b" ")
        separator = self._dialect.separator.encode()
        return block.replace(separator + b' "', separator + b'"') if self._quoted else block

    def _parse(
        self, block: bytes, columns: Sequence[str], numbers: set[str], row: int
    ) -> tuple[pl.DataFrame, int]:
        """Return a block's rows and their count. A column that is not all numbers leaves those."""
        try:
            chunk = self._read(block, columns or list(self.schema)[:1], numbers)
        except pl.exceptions.PolarsError:
            if not numbers:
                raise
            chunk = self._read(block, columns)
            numbers.intersection_update(plain_numbers(chunk))
        rows = chunk.height
        blank = _blank(chunk)
        if blank.any():
            blank = _blank(self._read(block, list(self.schema)))
        chunk = chunk.with_columns(pl.int_range(row, row + rows).alias(ROW))
        if (spilt := chunk[ROW].filter(_is_filled(chunk[_SPILL]))).len():
            raise UserError(
                f"{self.label}: row {spilt[0]}: expected {len(self.schema)} cells, got more. "
                f'Put quotes around cells that contain "{self._dialect.separator}", or set '
                "recording.separator or recording.header."
            )
        return (chunk.filter(~blank) if blank.any() else chunk)[[*columns, ROW]], rows

    def _read(
        self, block: bytes, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> pl.DataFrame:
        wanted = {*columns, _SPILL}
        schema = {**self.schema, **dict.fromkeys(numbers, pl.Float64()), _SPILL: pl.String()}
        return pl.read_csv(
            block,
            has_header=False,
            schema=schema,
            columns=[index for index, name in enumerate(schema) if name in wanted],
            separator=self._dialect.separator,
            quote_char='"' if b'"' in block and self._quote.search(block) else None,
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
        )


def _is_filled(cells: pl.Series) -> pl.Series:
    is_text = cells.dtype == pl.String
    return cells.str.contains(r"\S").fill_null(False) if is_text else cells.is_not_null()


def _blank(chunk: pl.DataFrame) -> pl.Series:
    blank = pl.repeat(True, chunk.height, eager=True)
    for cells in chunk:
        blank &= ~_is_filled(cells)
        if not blank.any():
            break
    return blank


class JsonTable(Table):
    """One JSON object a line. A nested value is the column `outer.inner`."""

    is_text = True

    def __init__(self, path: Path) -> None:
        self.label, self.path = str(path), path
        self.schema = {}
        for chunk in self._objects():
            for name, dtype in chunk.schema.items():
                known = self.schema.setdefault(name, dtype)
                if dtype not in (known, pl.Null):
                    numbers = dtype.is_numeric() and known.is_numeric()
                    mixed = pl.Float64() if numbers else pl.String()
                    self.schema[name] = dtype if known == pl.Null else mixed
                if known.is_nested() or dtype.is_nested():
                    self.schema[name] = pl.List(pl.Null)

    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> Iterator[pl.DataFrame]:
        row = 1
        for chunk in self._objects():
            rows = pl.int_range(row, row + chunk.height, eager=True).alias(ROW)
            absent = pl.repeat(None, chunk.height, eager=True)
            # No channel reads a list, so its items may be of any kind.
            chunk = chunk.drop(name for name in chunk.columns if self.schema[name].is_nested())
            cells = [chunk.get_column(name, default=absent).alias(name) for name in columns]
            with reading(self.label, "values of one kind under each name"):
                yield pl.DataFrame([*(each.cast(self.schema[each.name]) for each in cells), rows])
            row += chunk.height

    def _objects(self) -> Iterator[pl.DataFrame]:
        assert self.path is not None
        lines = 0
        with reading(self.label, "one JSON object a line"):
            for block in filter(bytes.strip, _whole_lines(self.path, CHUNK_BYTES // 2)):
                chunk = self._parse(block, lines)
                lines += block.count(b"\n")
                while any(dtype == pl.Struct for dtype in chunk.dtypes):
                    chunk = chunk.unnest(pl.selectors.struct(), separator=".")
                yield chunk

    def _parse(self, block: bytes, lines_before: int) -> pl.DataFrame:
        if b"NaN" in block or b"Infinity" in block:
            block = _NOT_FINITE.sub(rb'"\1"', block)
        try:
            return pl.read_ndjson(io.BytesIO(block), infer_schema_length=None)
        except pl.exceptions.PolarsError:
            # Polars does not say which line it could not read.
            for number, line in enumerate(block.split(b"\n"), lines_before + 1):
                try:
                    orjson.loads(line.strip() or b"{}")
                except orjson.JSONDecodeError as error:
                    raise UserError(
                        f"{self.label}: line {number}: expected one JSON object: {error.msg}."
                    ) from error
            raise
