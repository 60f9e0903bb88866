"""Tables in text, plain or gzipped: delimited, and JSON Lines. A workbook is read as delimited."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

import charset_normalizer
import polars as pl
from python_calamine import CalamineError, load_workbook

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import BadData, UserError
from thinwire.recordings.columns.cells import as_numbers
from thinwire.recordings.ordering.spool import Spool
from thinwire.recordings.rules.json_fields import Fields, ItemKeys, flatten, loads
from thinwire.recordings.rules.values import as_cell
from thinwire.recordings.tables.dialect import COMMENT, MAX_COLUMNS, find_dialect
from thinwire.recordings.tables.table import BROKEN, ROW, SAMPLE_ROWS, Table, reading

CHUNK_BYTES = 4 << 20
MAX_ROW_BYTES = 16 << 20

_HEAD_BYTES = 1 << 18
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The first that fits counts. Left to choose, the library takes a degree sign for Chinese."""
_TEXT = "Parquet, a workbook, or text in UTF-8, UTF-16, Windows-1252 or recording.encoding"
_JSON_COMMENT = re.compile(r"^[ \t]*(?:#|//|```).*", re.MULTILINE)
_WIDEST_FIRST = (pl.String(), pl.Float64(), pl.Int64())

Opener: TypeAlias = Callable[[], IO[str]]


def open_text(path: Path, spec: RecordingSpec) -> Table:
    """Open a text file as whichever kind its first lines show."""
    open_file: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(str(path), _TEXT):
        with open_file(path, "rb") as file:
            start = file.read(_HEAD_BYTES)
        if len(start) == _HEAD_BYTES:  # The last character may be cut in two.
            start = start[: len(start.rstrip(bytes(range(128, 256)))) // 2 * 2]
        fits = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS, threshold=1)
        encoding = spec.encoding or min(
            (it.encoding for it in fits), key=_ENCODINGS.index, default="utf_8"
        )
        opener = partial(open_file, path, "rt", encoding=encoding)
        head = next(_whole_lines(path, opener, _HEAD_BYTES), "")
    if "\0" in head[:100]:
        raise UserError(f"{path}: expected {_TEXT}, got binary data. Save it as one of those.")
    first = _JSON_COMMENT.sub("", head).lstrip()
    if re.match(r"\[\s*[\[{]", first):
        raise UserError(f"{path}: expected one JSON object a line, got an array.")
    if first.startswith("{"):
        table: Table = JsonTable(path, _whole_lines(path, opener, CHUNK_BYTES // 4), spec)
    else:
        table = DelimitedTable(path, opener, spec)
    if encoding == "cp1252" and not spec.encoding:
        table.remark('read as Windows-1252. Set recording.encoding to "cp1252", or to its own.')
    return table


def open_workbook(path: Path, spec: RecordingSpec) -> Table:
    """Open the sheet that `spec` names, or else the longest."""
    try:
        book = load_workbook(io.BytesIO(path.read_bytes()))
        sheets = [
            book.get_sheet_by_name(it, load_merged_cells=False)
            for it in filter(None, [spec.sheet] if spec.sheet else book.sheet_names)
        ]
        sheet, text = max(sheets, key=lambda each: each.height), io.StringIO()
        rows = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise UserError(
            f"{path}: expected a workbook with a sheet of readings: {error}."
        ) from error
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(as_cell, it) for it in rows)
    table = DelimitedTable(path, partial(io.StringIO, text.getvalue()), spec, "\t")
    if sum(each.height > 1 for each in sheets) > 1:
        table.remark(f'only the sheet "{sheet.name}" is read. Name another in recording.sheet.')
    return table


def _whole_lines(path: Path, opener: Opener, size: int, quoted: bool = False) -> Iterator[str]:
    """Yield blocks for polars to parse. Its own scan would map the whole file into memory."""
    with reading(str(path), _TEXT), opener() as file:
        block = file.read(size).removeprefix("\ufeff")
        while block:
            lines = [block, file.readline(MAX_ROW_BYTES)]
            quotes, more = sum(it.count('"') for it in lines if quoted), len(lines[1])
            while quotes % 2 and lines[-1] and more < MAX_ROW_BYTES:
                lines.append(file.readline(MAX_ROW_BYTES))
                quotes, more = quotes + lines[-1].count('"'), more + len(lines[-1])
            if more >= MAX_ROW_BYTES:
                raise UserError(f"{path}: a row is over 16 MB long, or a quote is left open.")
            yield "".join(lines)
            block = file.read(size)


class DelimitedTable(Table):
    """CSV and its kin. Every cell is text."""

    is_text = True

    def __init__(
        self, path: Path, opener: Opener, spec: RecordingSpec, separator: str | None = None
    ) -> None:
        super().__init__(str(path), path)
        self._blocks = partial(_whole_lines, path, opener)
        if not (head := next(self._blocks(8 * _HEAD_BYTES), "")).strip():
            raise UserError(f"{path}: the file is empty.")
        self._dialect = find_dialect(head, spec, self.label, separator or spec.separator)
        self.schema = dict.fromkeys(self._dialect.names, pl.String())
        self.titles = self._dialect.titles
        self.broken = (
            f"expected {len(self.schema)} cells, got more. Put quotes around cells that contain "
            f'"{self._dialect.separator}", or set recording.separator or recording.header.'
        )
        # An inch mark within a cell opens no quote, so heed quotes only where cells start with one.
        self._quote = re.compile(f'"(?<![^\\n {re.escape(self._dialect.separator)}]")')
        self._quoted = bool(self._quote.search(head))

    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = (), size: int = 0
    ) -> Iterator[pl.DataFrame]:
        skip, numbers = self._dialect.skip_lines, set(numbers)
        row, block = skip + 1, ""
        for block in self._blocks(size or CHUNK_BYTES, self._quoted):
            if skip:
                *skipped, block = block.split("\n", skip)
                skip -= len(skipped)
            if block and not skip:
                with reading(self.label, "CSV with every quote closed"):
                    chunk, rows = self._parse(self._tidy(block), columns, numbers, row)
                row += rows
                yield chunk
        if not block.endswith("\n") and (last := block.rpartition("\n")[2].strip()):
            self.remark(f'the last line has no line end, so it may be cut short: "{last[-60:]}".')

    def sample(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._sample[list(columns)]

    @cached_property
    def _sample(self) -> pl.DataFrame:
        rows = pl.DataFrame(schema=self.schema)
        for chunk in self.chunks(list(self.schema), (), _HEAD_BYTES):
            rows = pl.concat([rows, chunk.filter(~chunk[BROKEN]).drop(ROW, BROKEN)])
            if rows.height >= SAMPLE_ROWS or rows.estimated_size() > 8 * _HEAD_BYTES:
                break
        return rows.head(SAMPLE_ROWS)

    def _tidy(self, block: str) -> str:
        separator = self._dialect.separator
        block = COMMENT.sub("", block) if "#" in block else block
        if separator == " ":
            block = block.replace("\t", " ")
            while "  " in block:
                block = block.replace("  ", " ")
            return block.replace("\n ", "\n").removeprefix(" ")
        return block.replace(separator + ' "', separator + '"') if self._quoted else block

    def _parse(
        self, block: str, columns: Sequence[str], numbers: set[str], row: int
    ) -> tuple[pl.DataFrame, int]:
        """Return a block's rows and their count. A column that is not all numbers leaves those."""
        try:
            chunk = self._read(block, columns or list(self.schema)[:1], numbers)
        except pl.exceptions.PolarsError:
            chunk = self._read(block, columns)
            numbers -= {it.name for it in chunk if as_numbers(it).dtype == pl.String}
        if (blank := _blank(chunk)).any():
            blank = _blank(self._read(block, list(self.schema)))
        rows = pl.int_range(row, row + chunk.height).alias(ROW)
        whole = chunk.with_columns(rows, _is_filled(chunk[BROKEN]))[[*columns, ROW, BROKEN]]
        return whole.filter(~blank) if blank.any() else whole, chunk.height

    def _read(
        self, block: str, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> pl.DataFrame:
        wanted = {*columns, BROKEN}
        schema = {**self.schema, **dict.fromkeys(numbers, pl.Float64()), BROKEN: pl.String()}
        return pl.read_csv(
            block.encode(),
            has_header=False,
            schema=schema,
            columns=[index for index, name in enumerate(schema) if name in wanted],
            separator=self._dialect.separator,
            quote_char='"' if '"' in block and self._quote.search(block) else None,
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
        if not (blank := blank & ~_is_filled(cells)).any():
            break
    return blank


class JsonTable(Table):
    """One JSON object a line, with its fields named as a device names them."""

    is_text = True

    def __init__(self, path: Path, blocks: Iterable[str], spec: RecordingSpec) -> None:
        super().__init__(str(path), path)
        self._spool, first = Spool(), 1
        self._keys = ItemKeys().timed_by([spec.time])
        for block in blocks:
            lines = block.removesuffix("\n").split("\n")
            self._spool.add(self._frame(lines, first))
            first += len(lines)

    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> Iterator[pl.DataFrame]:
        for chunk in self._spool.frames():
            absent = (
                pl.lit(None, self.schema[it]).alias(it) for it in {*columns} - {*chunk.columns}
            )
            yield chunk.with_columns(absent)[[*columns, ROW, BROKEN]]

    def _frame(self, lines: list[str], first: int) -> pl.DataFrame:
        numbered = [
            (number, fields)
            for number, line in enumerate(lines, first)
            if line.strip() and not _JSON_COMMENT.match(line)
            for fields in self._rows(line)
        ]
        rows = [fields or {} for _, fields in numbered]
        names = dict.fromkeys(chain.from_iterable(rows))
        if len(names.keys() | self.schema.keys()) > MAX_COLUMNS:
            raise UserError(f"{self.label}: expected at most {MAX_COLUMNS:,} different fields.")
        columns = [_series(name, [fields.get(name) for fields in rows]) for name in names]
        for cells in columns:
            kinds = [self.schema.get(cells.name), cells.dtype]
            self.schema[cells.name] = next(kind for kind in _WIDEST_FIRST if kind in kinds)
        places = [(number, fields is None) for number, fields in numbered]
        return pl.DataFrame(places, {ROW: pl.Int64, BROKEN: pl.Boolean}, orient="row").hstack(
            columns
        )

    def _rows(self, line: str) -> Sequence[Fields | None]:
        """Return a line's fields, with a row for each time of its named readings."""
        try:
            if type(document := loads(line)) is not dict:
                return [None]
            fields, items = flatten(document, self._keys)
        except BadData:
            return [None]
        if not items:
            return [fields]
        key = self._keys.time_field(fields)
        first = fields.get(key, items[0].time)
        rows = {(first, 0): fields | {key: first}}
        seen = Counter[tuple[Any, ...]]()
        for item in items:
            time = fields.get(key) if item.time is None else item.time
            named = {item.prefix + name: value for name, value in item.fields.items()}
            # A name that comes twice for one time makes two rows, as it makes two live readings.
            rows.setdefault((time, seen[time, *named]), {key: time}).update(named)
            seen[time, *named] += 1
        return list(rows.values())


def _series(name: str, values: list[Any]) -> pl.Series:
    if (kinds := set(map(type, values)) - {type(None)}) <= {int, float}:
        with suppress(TypeError, OverflowError):  # A whole number may pass 64 bits.
            return pl.Series(name, values, pl.Float64 if float in kinds else pl.Int64)
    texts = values if kinds == {str} else [it if it is None else as_cell(it) for it in values]
    return pl.Series(name, texts, pl.String)
