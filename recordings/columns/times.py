"""From a table's time columns to nanoseconds since the Unix epoch."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import TIME_UNITS_NS, RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.tables.table import Table

MAX_SPELLINGS = 32
"""How many ways of writing a time are tried on one chunk."""

_MAX_NS = 9 * 10**18
_EXCEL_EPOCH_DAYS = 25_569
_EPOCH_SECONDS = (6e8, 4.2e9)
"""From 1989 to 2103: the numbers whose size gives their unit."""

_NAME = re.compile(
    r"(?:^|[^a-z])(?:time|timestamp|datetime|date|ts|t|epoch|millis|micros|seconds|elapsed)"
    r"(?:[^a-z]|$)|^last_(?:changed|updated)"
)
_WHOLE_NAMES = ("timestamp", "time", "datetime", "_time", "ts", "last_changed")
_UNIT_NAMES = {"ms": "ms|millis.*", "us": "us|micros.*", "ns": "ns|nanos.*", "s": "s|sec.*"}
_CALENDAR = ("year", "month", "day", "hour", "minute", "second")

# A group's name is the strftime directive that reads it.
_YEAR = r"(?:(?P<Y>\d{4})|(?P<y>\d\d))(?!\d)"
_NUMERIC_DATE = rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}"
_DATES = (
    r"(?P<Y>\d{4})[-/. ](?P<m>\d\d?)[-/. ](?P<d>\d\d?)",
    _NUMERIC_DATE,
    rf"(?P<d>\d\d?)\.(?P<m>\d\d?)\.{_YEAR}",
    rf"(?P<d>\d\d?)[-./ ]+(?P<B>[a-z]{{3,9}})[-,/ ]+{_YEAR}",
    rf"(?P<B>[a-z]{{3,9}}) +(?P<d>\d\d?),? {_YEAR}",
    r"(?P<Y>(?:19|20)\d\d)(?P<m>[01]\d)(?P<d>[0-3]\d)",
)
_CLOCK = (
    r"(?:[T_, ]*(?P<H>\d\d?)(?:[:. ]?(?P<M>\d\d?)(?:[:. ]?(?P<S>\d\d?)(?P<f>\.\d+)?)?)?"
    r"(?: ?(?P<p>[ap]m))?)?(?: ?(?P<z>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?))?"
)
_SPELLINGS = [re.compile(rf"(?:(?P<A>[a-z]{{3,9}}),? )?{date}{_CLOCK}", re.I) for date in _DATES]
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.IGNORECASE)


def find_time_columns(table: Table) -> tuple[str, ...]:
    """Return the columns that hold the time, going by their cells and then by their names."""
    kinds = {name: kind for name, kind in table.schema.items() if not kind.is_numeric()}
    sample = table.sample([name for name, kind in kinds.items() if _is_timelike(kind)]).head(50)
    dates: list[str] = []
    clocks: list[str] = []
    whole: list[str] = []
    for cells in sample:
        if cells.cast(pl.String).cast(pl.Float64, strict=False).null_count() == cells.null_count():
            continue
        texts = [text for text in _as_text([cells]).drop_nulls() if not text.isdigit()]
        matches = [match for match in map(_match, texts) if match]
        if 2 * len(matches) > len(texts):
            timed = any(
                match["H"] and match["H"].strip("0") + (match["M"] or "").strip("0")
                for match in matches
            )
            (whole if timed else dates).append(cells.name)
        elif 2 * sum(bool(_TIME_OF_DAY.fullmatch(text)) for text in texts) > len(texts):
            clocks.append(cells.name)
    if dates and clocks and not whole:
        return dates[0], clocks[0]
    usual = [name for name in map(table.names.find, _WHOLE_NAMES) if name]
    if whole or dates:
        chosen = min(whole or dates, key=lambda name: name not in usual)
        hour = table.names.find("hour") if not whole and chosen not in usual else None
        return (chosen, hour) if hour else (chosen,)
    calendar = [table.names.find(part) for part in _CALENDAR]
    if (count := [*calendar, None].index(None)) >= 3:
        return tuple(filter(None, calendar[:count]))
    named = usual or [name for name in table.schema if _NAME.search(name.lower())]
    # A bare "T" is as often a temperature, so a doubtful name must stand first.
    if named and (usual or named[0] == next(iter(table.schema))):
        return (named[0],)
    raise UserError(
        f"{table.label}: found no column of times. Name it in recording.time, as in "
        f'time = "{next(iter(table.schema), "timestamp")}", or, if the rows have no times, '
        'give recording.rate, as in rate = "25Hz".'
    )


def _is_timelike(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Datetime, pl.Date, pl.Time)


def _match(text: str) -> re.Match[str] | None:
    return next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)


def _as_text(columns: Iterable[pl.Series]) -> pl.Series:
    joined = None
    for cells in columns:
        text = cells.dt.to_string("%T%.f") if cells.dtype == pl.Time else cells.cast(pl.String)
        text = text.str.strip_suffix(".0") if cells.dtype.is_float() else text.str.strip_chars()
        # A date from pandas or a spreadsheet comes with a midnight that the next column replaces.
        joined = text if joined is None else joined.str.replace(r" 00:00[:.0]*$", "") + " " + text
    assert joined is not None
    return joined


def settle_day_first(clocks: Sequence["Clock"]) -> None:
    """Decide for dates such as 03/04/2024 which part is the day, from any row that shows it."""
    doubtful = [clock for clock in clocks if clock.has_numeric_dates]
    example = None
    for clock in doubtful:
        for texts in clock.texts():
            parts = texts.str.extract_groups(_NUMERIC_DATE.removesuffix(r"(?!\d)")).struct
            first, second = (parts[name].cast(pl.Int32) for name in ("first", "second"))
            # In 17/12/22, 17/12/23, 17/12/24 the year may well come first.
            year_first = parts["y"].drop_nulls().n_unique() > first.drop_nulls().n_unique()
            if (year_first or (first != second).any()) and example is None:
                example = clock, texts.filter(year_first | (first != second)).drop_nulls()[0]
            if year_first:
                break
            days = int((first > 12).sum()), int((second > 12).sum())
            if any(days):
                for each in doubtful:
                    each.day_first = days[0] > days[1]
                return
    if example:
        clock, text = example
        raise UserError(
            f'{clock.where}: no row settles which part of "{text}" is the day. Set '
            f'recording.time_format to "{_pattern(text, True)}" or "{_pattern(text, False)}".'
        )


def _quick_pattern(text: str, day_first: bool) -> str | None:
    """Return a pattern of fixed width if there is one, which polars reads several times faster."""
    pattern, match = _pattern(text, day_first), _match(text)
    if pattern is None or match is None:
        return None
    if (digits := len(match["f"] or ".") - 1) in (3, 6, 9):
        pattern = pattern.replace("%.f", f".%{digits}f")
    return pattern.replace("%#z", match["z"]) if match["z"] in ("Z", "+00:00") else pattern


def _pattern(text: str, day_first: bool) -> str | None:
    """Return the strftime pattern that reads `text`."""
    if (match := _match(text)) is None:
        return None
    directives = {"first": "d", "second": "m"} if day_first else {"first": "m", "second": "d"}
    directives |= {"f": ".f", "z": "#z", "H": "I" if match["p"] else "H"}
    found = [name for name, part in match.groupdict().items() if part]
    for name in sorted(found, key=match.start, reverse=True):
        directive = directives.get(name, name)
        if name in "AB" and len(match[name]) == 3:
            directive = name.lower()
        text = f"{text[: match.start(name)]}%{directive}{text[match.end(name) :]}"
    return text


class Clock:
    """Reads the times of one table."""

    def __init__(self, table: Table, spec: RecordingSpec, step_ns: int | None) -> None:
        self._table = table
        named = tuple(table.column(name, "time") for name in spec.time)
        self.columns = named or find_time_columns(table)
        self.where = f'{table.label}: column "{" + ".join(self.columns)}"'
        self.day_first = True
        self.unit: str | None = None
        self.has_numeric_dates = False
        self._format = spec.time_format
        dtype = table.schema[self.columns[0]]
        if dtype.is_nested():
            raise UserError(f"{self.where}: expected times, got {dtype}.")
        self._typed = len(self.columns) == 1 and dtype in (pl.Datetime, pl.Date, pl.Duration)
        if self._typed:
            return
        if self._format in TIME_UNITS_NS:
            self.unit = self._format
        elif self._format is None:
            texts = _as_text(table.sample(self.columns)).drop_nulls()
            self.has_numeric_dates = any(
                re.search(rf"(?<![\d/-]){_NUMERIC_DATE}", text) for text in texts[:20]
            )
            numbers = texts.str.replace(",", ".").cast(pl.Float64, strict=False)
            numbers = numbers.filter(numbers.is_finite())
            if 2 * len(numbers) > len(texts) and not all(map(_match, texts)):
                self.unit = self._find_unit(numbers, step_ns)

    def texts(self) -> Iterator[pl.Series]:
        """Yield every time as it is written."""
        return map(self.text, self._table.chunks(self.columns))

    def text(self, chunk: pl.DataFrame) -> pl.Series:
        """Return a chunk's times as they are written."""
        return _as_text(chunk[name] for name in self.columns)

    def read(self, chunk: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        """Return nanoseconds, null where unreadable, and whether each is a time with no zone."""
        cells = chunk[self.columns[0]]
        if self._typed:
            zoneless = cells.dtype != pl.Duration and not getattr(cells.dtype, "time_zone", None)
            return _nanoseconds(cells), pl.repeat(zoneless, len(cells), eager=True)
        if self.unit:
            zoneless = self.unit == "excel"
            return self._read_numbers(cells, self.unit), pl.repeat(zoneless, len(cells), eager=True)
        texts = self.text(chunk)
        if self._format:
            return self._read_text(texts, self._format), pl.repeat(
                _is_zoneless(self._format), len(cells), eager=True
            )
        return self._read_any(texts)

    def _find_unit(self, numbers: pl.Series, step_ns: int | None) -> str:
        values = numbers.to_numpy()
        size = float(np.median(values))
        for unit, pattern in _UNIT_NAMES.items():
            if re.search(rf"(?<![a-z])({pattern})(?![a-z])", self.columns[0].lower()):
                return unit
        for unit in _UNIT_NAMES:
            if _EPOCH_SECONDS[0] <= size * TIME_UNITS_NS[unit] / 1e9 <= _EPOCH_SECONDS[1]:
                return unit
        gaps = np.diff(np.unique(values))
        may_be_excel = 30_000 < size < 70_000 and values.min() > 30_000
        if step_ns and len(gaps):
            for unit, unit_ns in TIME_UNITS_NS.items():
                fits = 1 / 30 < np.median(gaps) * unit_ns / step_ns < 30
                if fits and (unit != "excel" or may_be_excel):
                    return unit
        elif not may_be_excel and (step_ns or (values % 1).any()):
            return "s"
        raise UserError(
            f"{self.where}: cannot tell the unit of times such as {values[-1]:.15g}. Set "
            f"recording.time_format to one of {', '.join(TIME_UNITS_NS)}."
        )

    def _read_numbers(self, cells: pl.Series, unit: str) -> pl.Series:
        unit_ns = TIME_UNITS_NS[unit]
        if not cells.dtype.is_numeric():
            cells = cells.cast(pl.String).str.strip_chars().str.replace(",", ".", literal=True)
        real = cells.cast(pl.Float64, strict=False)
        real = real.set(~(real.abs() * unit_ns < _MAX_NS).fill_null(False), None)
        whole = cells.cast(pl.Int64, strict=False).fill_null(real.cast(pl.Int64))
        # A float64 holds today's seconds to a microsecond, and a spreadsheet's days to less.
        grain_ns = {"s": 10**3, "ms": 10**3, "excel": 10**6}.get(unit, 1)
        part = ((real - real.cast(pl.Int64)) * (unit_ns // grain_ns)).round().cast(pl.Int64)
        return (whole - (_EXCEL_EPOCH_DAYS if unit == "excel" else 0)) * unit_ns + part * grain_ns

    def _read_text(self, texts: pl.Series, pattern: str) -> pl.Series:
        if re.search("%[HI]", pattern) and "%M" not in pattern:
            texts, pattern = texts + " 00", pattern + " %M"
        try:
            times = texts.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
        except pl.exceptions.PolarsError as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f'recording.time_format: cannot use "{pattern}": {reason}') from error
        return _nanoseconds(times)

    def _read_any(self, texts: pl.Series) -> tuple[pl.Series, pl.Series]:
        if texts.str.contains(",|GMT|UTC").any():
            texts = texts.str.replace(r"(:\d\d),(\d)", "$1.$2").str.replace("(GMT|UTC)$", "Z")
        times = pl.repeat(None, len(texts), dtype=pl.Int64, eager=True)
        zoneless = np.zeros(len(texts), dtype=bool)
        left = texts.is_not_null().arg_true()
        tried: set[str | None] = {None}
        while len(left) and len(tried) <= MAX_SPELLINGS:
            patterns = (_quick_pattern(text, self.day_first) for text in texts[left[:100]])
            if (pattern := next((each for each in patterns if each not in tried), None)) is None:
                break
            tried.add(pattern)
            read = self._read_text(texts[left], pattern)
            times = read if len(left) == len(texts) else times.scatter(left, read)
            zoneless[left.to_numpy()] = _is_zoneless(pattern)
            left = left.filter(read.is_null())
        return times, pl.Series(zoneless)


def _is_zoneless(pattern: str) -> bool:
    return not re.search(r"%[#:]*z|%[s+]|(Z|\+00:00)$", pattern)


def _nanoseconds(times: pl.Series) -> pl.Series:
    unit = getattr(times.dtype, "time_unit", None)
    unit_ns = TIME_UNITS_NS[unit or "excel"]
    counts = times.to_physical().cast(pl.Int64)
    beyond = (counts.abs() > _MAX_NS // unit_ns).fill_null(False)
    return (counts.set(beyond, None) if beyond.any() else counts) * unit_ns
