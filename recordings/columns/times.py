"""A table's time columns. The rules find each spelling, and polars reads it in bulk."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import TIME_UNITS_NS, RecordingSpec, find_zone
from thinwire.operators.errors import BadData, UserError
from thinwire.recordings.rules import times as rules
from thinwire.recordings.rules.zones import ZONE, ZONE_LABEL, zone_in_titles, zone_stated
from thinwire.recordings.tables.table import Table

_EPOCH_SECONDS = (6e8, 4.2e9)
"""From 1989 to 2103: the numbers whose size gives their unit."""
_NAME = re.compile(
    r"(?:^|[^a-z])(?:time|timestamp|datetime|date|ts|t|epoch|millis|micros|seconds|elapsed)"
    r"(?:[^a-z]|$)|^last_(?:changed|updated)"
)
_WHOLE_NAMES = ("timestamp", "time", "datetime", "_time", "ts", "last_changed")
_UNIT_NAMES = {"ms": "ms|millis.*", "us": "us|micros.*", "ns": "ns|nanos.*", "s": "s|sec.*"}
_CALENDAR = ("year", "month", "day", "hour", "minute", "second")
_TIME_OF_DAY = re.compile(r"\d\d?(:\d\d(:\d\d([.,]\d+)?)?|\.[0-5]\d\.[0-5]\d)( ?[ap]m)?", re.I)


def find_time_columns(table: Table) -> tuple[str, ...]:
    """Return the columns that hold the time, going by their cells and then by their names."""
    kinds = (pl.String, pl.Datetime, pl.Date, pl.Time)
    sample = table.sample([name for name, kind in table.schema.items() if kind in kinds]).head(50)
    timed: dict[str, bool] = {}
    clocks, zones, zoned = [], [], []
    for cells in sample:
        texts = [text for text in as_text([cells]).drop_nulls() if not text.isdigit()]
        if 2 * sum(bool(_TIME_OF_DAY.fullmatch(text)) for text in texts) > len(texts):
            clocks.append(cells.name)
        if 2 * len(shapes := list(filter(None, map(_shape, texts)))) > len(texts):
            timed[cells.name] = any(re.search(r"[ T]0?[1-9]\d?:|:0?[1-9]", it) for it in texts)
            timed[cells.name] &= any("%M" in pattern for pattern, _ in shapes)
            zoned += [cells.name] * any(zone for _, zone in shapes)
        elif ZONE_LABEL.search(cells.name) and any(re.fullmatch(ZONE, it) for it in texts):
            zones.append(cells.name)
    whole = [name for name in timed if timed[name]]
    dates = [name for name in timed if name not in clocks] or list(timed)
    if dates and not whole and (clock := next((it for it in clocks if it != dates[0]), None)):
        return dates[0], clock, *zones[:1]
    usual = [name for name in map(table.names.find, _WHOLE_NAMES) if name]
    if whole or dates:
        chosen = min(whole or dates, key=lambda name: name not in usual)
        hour = table.names.find("hour") if not whole and chosen not in usual else None
        is_local = chosen in whole and chosen not in zoned and not zone_stated(chosen, "UTC")
        return (chosen, hour) if hour else (chosen, *zones[:is_local])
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


_shape = partial(rules.pattern_of, order="dmy")


def as_text(columns: Iterable[pl.Series]) -> pl.Series:
    """Return times as they are written, with the cells of several columns joined by a space."""
    joined = None
    for cells in columns:
        text = cells.dt.to_string("%T%.f") if cells.dtype == pl.Time else cells.cast(pl.String)
        text = text.str.strip_suffix(".0") if cells.dtype.is_float() else text.str.strip_chars()
        # A date from pandas or a spreadsheet comes with a midnight that the next column replaces.
        if joined is not None and text.str.contains(r"^\d").any():
            joined = joined.str.replace(r" 00:00[:.0]*$", "")
        joined = text if joined is None else joined + " " + text
    assert joined is not None
    return joined


def settle_date_order(clocks: Sequence["Clock"]) -> None:
    """Decide for dates such as 03/04/2024 which part is the day, from any rows that show it."""
    doubtful = [clock for clock in clocks if clock.doubtful]
    dates: set[rules.DateParts] = set()
    for clock in doubtful:
        enough = 1 if "." in clock.doubtful[:3] else 13  # No one puts the month first with dots.
        for chunk in clock.table.chunks(clock.columns):
            found = clock.text(chunk).str.extract_groups(rf"^\D*{rules.DOUBTFUL_DATE}")
            dates.update(found.struct.unnest().drop_nulls().unique().iter_rows())
            if len(dates) >= enough and len(rules.date_orders(dates)) == 1:
                break
    for clock in doubtful:
        orders = rules.date_orders(dates)
        shown = ["dmy", "mdy", "ymd"][: 2 + ("ymd" in orders)] if orders[1:] else orders
        patterns = [(rules.pattern_of(clock.doubtful, order) or "?")[0] for order in shown]
        if orders[1:]:
            choices = '" or "'.join(patterns)
            raise UserError(
                f'{clock.where}: no row settles which part of "{clock.doubtful}" is the day. '
                f'Set recording.time_format to "{choices}".'
            )
        clock.format = patterns[0]


class Clock:
    """Reads the times of one table."""

    def __init__(self, table: Table, spec: RecordingSpec, step_ns: int | None) -> None:
        self.table = table
        named = tuple(table.column(name, "time") for name in spec.time)
        self.columns = named or find_time_columns(table)
        self.where = f'{table.label}: column "{" + ".join(self.columns)}"'
        self.format = spec.time_format
        self.is_plain = False
        """Whether a device would find `format` from any one time, as an epoch number's unit."""
        self.doubtful = ""
        """A time whose day and month only the other rows can tell apart."""
        name = table.path.name if table.path else ""
        given = next((zone for glob, zone in spec.time_zone if fnmatch(name, glob)), None)
        try:
            stated = zone_stated(" ".join(self.columns), given)
            self.zone = stated or zone_in_titles(table.titles, given) or given
        except BadData as error:
            raise UserError(
                f'{table.label}: {error}. Set recording.time_zone, as in "Europe/Berlin".'
            ) from error
        if (dtype := table.schema[self.columns[0]]).is_nested():
            raise UserError(f"{self.where}: expected times, got {dtype}.")
        self._typed = len(self.columns) == 1 and dtype in (pl.Datetime, pl.Date, pl.Duration)
        if self._typed or self.format:
            return
        texts = self.text(table.sample(self.columns)).drop_nulls()
        numbers = texts.str.replace(",", ".").cast(pl.Float64, strict=False)
        if 2 * len(numbers := numbers.filter(numbers.is_finite())) > len(texts):
            shapes = [*map(_shape, texts[:50])]
            self.format = (
                shapes[0][0] if shapes[0] and all(shapes) else self._unit(numbers, step_ns)
            )
        doubtful = (text for text in texts[:20] if re.match(rf"\D*{rules.DOUBTFUL_DATE}", text))
        self.doubtful = next(filter(_shape, doubtful), "")

    def text(self, chunk: pl.DataFrame) -> pl.Series:
        """Return a chunk's times as they are written."""
        return as_text(chunk[name] for name in self.columns)

    def read(self, chunk: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        """Return nanoseconds, null where unreadable, and whether each is a time with no zone."""
        cells = chunk[self.columns[0]]
        reader = rules.TimeReader(self.format, find_zone(self.zone or "UTC"))
        if self._typed:
            times = _nanoseconds(cells)
            is_local = cells.dtype != pl.Duration and not getattr(cells.dtype, "time_zone", None)
        elif reader.unit:
            times, is_local = _read_numbers(cells, reader.unit), reader.unit == "excel"
        else:
            times, is_local = pl.repeat(None, len(cells), dtype=pl.Int64, eager=True), False
        local = pl.repeat(is_local, len(cells), eager=True)
        if self._typed or not times.has_nulls():
            return times, local
        return _read_texts(self.text(chunk), reader, times, local)

    def _unit(self, numbers: pl.Series, step_ns: int | None) -> str:
        values = numbers.to_numpy()
        size = float(np.median(values))
        for unit, pattern in _UNIT_NAMES.items():
            if re.search(rf"(?<![a-z])({pattern})(?![a-z])", self.columns[0].lower()):
                return unit
        unit = rules.unit_by_size(size)
        if _EPOCH_SECONDS[0] <= size * TIME_UNITS_NS[unit] / 1e9 <= _EPOCH_SECONDS[1]:
            self.is_plain = True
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


def _read_numbers(cells: pl.Series, unit: str) -> pl.Series:
    unit_ns = TIME_UNITS_NS[unit]
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String).str.strip_chars().str.replace(",", ".", literal=True)
    real = cells.cast(pl.Float64, strict=False)
    real = real.set(~(real.abs() * unit_ns < rules.MAX_NS).fill_null(False), None)
    whole = cells.cast(pl.Int64, strict=False).fill_null(real.cast(pl.Int64))
    # A float64 holds today's seconds to a microsecond, and a spreadsheet's days to less.
    grain_ns = {"s": 10**3, "ms": 10**3, "excel": 10**6}.get(unit, 1)
    part = ((real - real.cast(pl.Int64)) * (unit_ns // grain_ns)).round().cast(pl.Int64)
    return (whole - rules.EXCEL_EPOCH_DAYS * (unit == "excel")) * unit_ns + part * grain_ns


def _read_texts(
    texts: pl.Series, reader: rules.TimeReader, times: pl.Series, local: pl.Series
) -> tuple[pl.Series, pl.Series]:
    """Fill in the times that are null, a spelling at a time and then one by one."""
    left, tried = (times.is_null() & texts.is_not_null()).arg_true(), set()
    for _ in range(32):
        spelt = ((text, it) for text in texts[left[:100]] if (it := reader.spelling(text)))
        fresh = ((it, _for_polars(it, text), text) for text, it in spelt if "/" not in it.zone)
        if not (found := next((each for each in fresh if each[1] not in tried), None)):
            break
        moment, pattern, text = found
        tried.add(pattern)
        with suppress(pl.exceptions.PolarsError):
            # What the rules make of the first text, less what polars does, is the zone's offset.
            shift_ns = moment.time_ns - (_strptime(pl.Series([text]), pattern)[0] or 1)
            if shift_ns % 60_000_000_000 == 0 and (moment.zone or not shift_ns):
                read = _strptime(texts if len(left) == len(texts) else texts[left], pattern)
                times, local = (
                    times.scatter(left, read + shift_ns),
                    local.scatter(left, moment.is_local),
                )
                left = left.filter(read.is_null())
    moments = {}
    for failed, text in enumerate(texts[left].unique(maintain_order=True)):
        with suppress(BadData):
            moments[text] = reader.read(text)
        if failed - len(moments) > 2000:  # The file will be refused.
            break
    if not moments:
        return times, local
    ns, is_local = zip(*(moments.get(text, (None, False))[:2] for text in texts[left]), strict=True)
    return times.scatter(left, pl.Series(ns, dtype=pl.Int64)), local.scatter(left, is_local)


def _for_polars(moment: rules.Moment, text: str) -> str:
    """Give a fraction its width where polars knows it, which reads several times faster."""
    digits = len(re.findall(r"[.,](\d+)", f".0 {text}")[-1])
    fraction = f"%{digits}f" if digits in (3, 6, 9) else "%.f"
    pattern = re.sub(".%f" if fraction == "%.f" else "%f", fraction, moment.pattern)
    return pattern.replace("%Z", moment.zone)


def _strptime(texts: pl.Series, pattern: str) -> pl.Series:
    if re.search("%[HI]", pattern) and "%M" not in pattern:
        texts, pattern = texts + " 00", pattern + " %M"
    return _nanoseconds(texts.str.to_datetime(pattern, time_unit="us", strict=False, cache=False))


def _nanoseconds(times: pl.Series) -> pl.Series:
    unit_ns = TIME_UNITS_NS[getattr(times.dtype, "time_unit", "excel")]
    counts = times.to_physical().cast(pl.Int64)
    limit = rules.MAX_NS // unit_ns
    return counts.set((counts > limit) | (counts < -limit), None) * unit_ns
