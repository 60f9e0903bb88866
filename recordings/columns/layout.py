"""What a table's columns mean: which give the time, site and device, and which are channels."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.columns.cells import as_numbers
from thinwire.recordings.columns.local_time import settle_repeats, to_utc
from thinwire.recordings.columns.times import Clock
from thinwire.recordings.ordering.spool import Spool
from thinwire.recordings.rules.times import MAX_NS
from thinwire.recordings.rules.values import as_label, shown_decimal
from thinwire.recordings.tables.table import BROKEN, ROW, Table

DEFAULT_SITE = "default"
UNREADABLE_TIME = "unreadable time"
BROKEN_LINE = "broken line"

Counted = Counter[tuple[str, ...]]
"""How many rows each series has had, where times come from a rate."""


class Origin(NamedTuple):
    """Whose readings a row holds. Both are empty in a plain wide table."""

    device: str
    channel: str


class Chunk(NamedTuple):
    """Usable rows of a table."""

    keys: pl.DataFrame
    """`site` and `time`, and `device` and `channel` where columns give them."""
    cells: pl.DataFrame


class ReadCounts:
    """What one pass over a table left out."""

    def __init__(self) -> None:
        self.set_aside: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.zoned = self.zoneless = False


class TableLayout:
    """One table, read as rows that each have a site, a time and an origin."""

    def __init__(self, table: Table, spec: RecordingSpec, step_ns: int | None) -> None:
        self.table, self._spec = table, spec
        self.clock = None if spec.rate else Clock(table, spec, step_ns)
        named = {"site": [spec.site], "device": spec.device, "channel": [spec.channel]}
        self._keys = {
            key: [table.column(name, key) for name in names if name]
            for key, names in named.items()
            if any(names)
        }
        times = self.clock.columns if self.clock else ()
        self._key_columns = list(dict.fromkeys(chain(times, *self._keys.values())))
        self._by = [key for key in Origin._fields if key in self._keys]
        self._from_name = self._match_file_name()
        self.others = others = [name for name in table.schema if name not in self._key_columns]
        self._values = [table.column(spec.value, "value")] if spec.value else others
        self._targets = [it for it in map(table.names.find, spec.targets) if it and it in others]
        self.schema = dict(table.schema)
        """After `survey`, a column of text that is all plain numbers counts as Float64."""
        self._counted = Counted()
        """As it stood before this table."""
        self.spool = Spool()
        """The keys and cells of a text file, which is parsed only once."""
        self._kept, self._numbers = set[str](), set[str]()
        """The columns in the spool, and those of them whose spelling is lost."""

    @property
    def has_origins(self) -> bool:
        """Whether a row's cells mean different channels for different devices or names."""
        return bool({"device", "channel"} & {*self._keys, *self._from_name})

    def channels(self, origin: Origin) -> dict[str, str]:
        """Return the column of each channel in the rows of one origin."""
        prefix = f"{origin.device}_" if origin.device else ""
        columns = {
            prefix + (origin.channel or column): column
            for column in self._values
            if column not in self._targets
        }
        if not self._targets:
            return columns
        # A label belongs to the site, whichever device's file it stands in.
        columns |= {target: target for target in self._targets}
        return columns if self.has_origins else {name: name for name in self._values}

    def decimal(self, column: str, channel: str) -> str | None:
        """Return the decimal mark that a column shows, or is stated, or all the others show."""
        others = {*self._decimal_marks.values()}
        shared = others.pop() if len(others) == 1 else None
        return self._decimal_marks.get(column) or self._spec.decimal_of(channel) or shared

    def origins(self, keys: pl.DataFrame) -> list[Origin]:
        """Return the different origins of some rows, in the order in which they first come."""
        if not self._by:
            return [self._origin(())]
        return list(map(self._origin, keys[self._by].unique(maintain_order=True).iter_rows()))

    def parted(self, chunk: Chunk) -> Iterator[tuple[Origin, Chunk]]:
        """Part a chunk by origin."""
        if not self._by:
            yield self._origin(()), chunk
            return
        groups = chunk.keys.with_row_index().group_by(self._by, maintain_order=True).agg("index")
        order = groups["index"].explode()
        keys, cells, start = chunk.keys[order], chunk.cells[order], 0
        for *names, size in groups.with_columns(pl.col("index").list.len()).iter_rows():
            yield self._origin(names), Chunk(keys.slice(start, size), cells.slice(start, size))
            start += size

    def survey(self, counted: Counted, counts: ReadCounts) -> Iterator[pl.DataFrame]:
        """Yield the keys of the rows that can be placed, in the first pass over the table.

        `counted` carries rows at a rate from file to file.
        """
        self._counted = counted.copy()
        if not self.table.is_text:
            yield from (chunk.keys for chunk in self._parsed((), (), counted, counts))
            return
        columns = list(dict.fromkeys([*self._values, *self._targets]))
        self._kept, self._numbers = set(columns), self._find_numbers()
        throughout = set(self._numbers)
        commas = {name for name in self._numbers if self.decimal(name, name) == ","}
        for keys, cells in self._parsed(columns, self._numbers - commas, counted, counts):
            texts = (it for it in cells if it.name in commas and it.dtype == pl.String)
            cells = cells.with_columns(as_numbers(it, ",") for it in texts)
            self.spool.add(cells[[*columns, ROW]].hstack(keys.rename("\0{}".format)))
            throughout &= {own.name for own in cells if own.dtype.is_float()}
            yield keys
        self.schema |= dict.fromkeys(throughout, pl.Float64())

    def chunks(self, columns: Sequence[str], spelt: Collection[str]) -> Iterator[Chunk]:
        """Yield the rows that `survey` placed. Cells of the columns in `spelt` stay as written."""
        if not (self._kept and self._kept >= {*columns} and self._numbers.isdisjoint(spelt)):
            yield from self._parsed(columns, (), self._counted.copy(), ReadCounts())
            return
        keys = {f"\0{key}": key for key in ("site", "time", *self._by)}
        for rows in self.spool.frames([*dict.fromkeys(columns), ROW, *keys]):
            yield Chunk(rows[list(keys)].rename(keys), rows)

    def _origin(self, names: Sequence[str]) -> Origin:
        fixed = {"device": self._from_name.get("device", ""), "channel": ""}
        return Origin(**fixed | dict(zip(self._by, names, strict=True)))

    def _find_numbers(self) -> set[str]:
        """Return the columns of text that begin as plain numbers, whose spelling will not count."""
        if self._spec.value:  # Each channel of a long table holds its own kind of cell.
            return set()
        texts = [name for name in self._values if self.table.schema[name] == pl.String]
        declared = {*map(self.table.names.find, self._spec.text)}
        read = (as_numbers(it, self.decimal(it.name, it.name)) for it in self.table.sample(texts))
        return {it.name for it in read if it.dtype.is_float()} - declared

    def _parsed(
        self, columns: Sequence[str], numbers: Collection[str], counted: Counted, counts: ReadCounts
    ) -> Iterator[Chunk]:
        wanted = list(dict.fromkeys([*self._key_columns, *columns]))
        placed = (self._place(it, counted, counts) for it in self.table.chunks(wanted, numbers))
        return (chunk for chunk in placed if chunk.keys.height)

    def _place(self, cells: pl.DataFrame, counted: Counted, counts: ReadCounts) -> Chunk:
        keys = self._read_names(cells)
        faults = {f"no {key}": keys[key].is_null() for key in self._keys}
        if self.clock is None:
            times = self._count_rows(keys, counted)
        else:
            times, zoneless = self.clock.read(cells)
            faults = {UNREADABLE_TIME: times.is_null(), **faults}
            if times.has_nulls():
                text = self.clock.text(cells)
                is_header = (text == " ".join(self.clock.columns)).fill_null(False)
                self._refuse_new_order(cells.filter(is_header))
                faults = {
                    "repeated header": is_header,
                    "no time": (text == "").fill_null(True),
                } | faults
            counts.zoned |= (~zoneless & times.is_not_null()).any()
            if (zone := self.clock.zone) and zoneless.any():
                later = cells[ROW].replace_strict(
                    self._later, default=None, return_dtype=pl.Boolean
                )
                times = to_utc(times, zone, later).zip_with(zoneless, times)
                faults["local time that a change of clocks skips or repeats"] = times.is_null()
            else:
                counts.zoneless |= (zoneless & times.is_not_null()).any()
        keys = keys.with_columns(times.alias("time"))
        faults = {BROKEN_LINE: cells[BROKEN], **faults} if self.table.is_text else faults
        if not any(fault.any() for fault in faults.values()):
            return Chunk(keys, cells)
        usable = pl.repeat(True, cells.height, eager=True)
        for cause, fault in faults.items():
            if (lost := cells.filter(fault & usable)).height:
                counts.set_aside[cause] += lost.height
                written = self.clock.text(lost[:1])[0] if self.clock else None
                example = f"row {lost[ROW][0]}" + (f' ("{written[:40]}")' if written else "")
                counts.examples.setdefault(cause, example)
            usable &= ~fault
        return Chunk(keys.filter(usable), cells.filter(usable))

    def _refuse_new_order(self, headers: pl.DataFrame) -> None:
        for header in headers.iter_rows(named=True):
            for name, cell in header.items():
                if self.table.names.find(str(cell)) not in (None, name):
                    raise UserError(
                        f'{self.table.label}: row {header[ROW]} is a header with "{cell}" where '
                        f'the first has "{name}". Save each table as a file of its own.'
                    )

    def _read_names(self, cells: pl.DataFrame) -> pl.DataFrame:
        names = {key: _as_names(cells[columns]) for key, columns in self._keys.items()}
        if any(it.has_nulls() for it in names.values()):  # The rows of one line share its names.
            lines = pl.DataFrame(names).with_columns(cells[ROW])
            names = lines.select(pl.exclude(ROW).forward_fill().over(ROW)).to_dict()
        if "site" not in names:
            site = self._from_name.get("site", DEFAULT_SITE)
            names["site"] = pl.repeat(site, cells.height, eager=True)
        return pl.DataFrame(names)

    def _count_rows(self, keys: pl.DataFrame, counted: Counted) -> pl.Series:
        assert self._spec.rate is not None
        numbers = np.empty(keys.height, dtype=np.int64)
        # Files of the same columns follow each other; files of other columns run side by side.
        source = (self._from_name.get("device", ""), *sorted(self._values))
        for names, rows in keys.with_row_index().group_by(keys.columns):
            series = (*names, *source)
            numbers[rows["index"].to_numpy()] = counted[series] + np.arange(rows.height)
            counted[series] += rows.height
        whole_ns, part_ns = divmod(10**9 / self._spec.rate, 1)
        if int(numbers.max(initial=1)) * whole_ns >= MAX_NS:
            raise UserError(f"{self.table.label}: at recording.rate the rows span centuries.")
        return pl.Series(numbers * whole_ns + np.round(numbers * float(part_ns)).astype(np.int64))

    @cached_property
    def _later(self) -> dict[int, bool]:
        clock = self.clock
        assert clock is not None

        def local_times(cells: pl.DataFrame) -> pl.DataFrame:
            times, zoneless = clock.read(cells)
            rows = self._read_names(cells).with_columns(cells[ROW], time=times)
            return rows.filter(zoneless & times.is_not_null())

        return settle_repeats(
            map(local_times, self.table.chunks(self._key_columns)), str(clock.zone)
        )

    @cached_property
    def _decimal_marks(self) -> dict[str, str]:
        sample = self.table.sample(
            [it for it in self._values if self.table.schema[it] == pl.String]
        )
        texts = [cells for cells in sample if cells.dtype == pl.String]
        if not self._spec.decimal and not (texts and pl.concat(texts).str.contains(r"\d,\d").any()):
            return {}
        marked = (cells.filter(cells.str.contains("[.,]")) for cells in texts)
        return {cells.name: mark for cells in marked if (mark := shown_decimal(cells))}

    def _match_file_name(self) -> dict[str, str]:
        pattern, path = self._spec.files, self.table.path
        if pattern is None or "{" not in pattern:
            return {}
        holes = {
            "{site}": "(?P<site>[^/]+?)",
            "{device}": "(?P<device>[^/]+?)",
            "*": "[^/]*",
            "?": "[^/]",
        }
        parts = re.split(r"(\{site\}|\{device\}|[*?])", re.sub(r"\*+", "*", pattern))
        regex = "".join(holes.get(part, re.escape(part)) for part in parts)
        name = path.absolute().as_posix() if path else ""
        match = re.search(rf"/{regex}(?:\.[a-z]+)?(?:\.gz)?$", name, re.IGNORECASE)
        if match is None:
            raise UserError(
                f'{self.table.label}: expected a file whose name fits recording.files, "{pattern}".'
            )
        return match.groupdict()


def _as_names(columns: pl.DataFrame) -> pl.Series:
    parts = []
    for cells in columns:
        if cells.dtype.is_nested():
            raise UserError(f'column "{cells.name}": expected names, got {cells.dtype}.')
        own = cells.unique().drop_nulls()
        texts = own.to_list() if own.dtype.is_float() else own.cast(pl.String)
        names = pl.Series([as_label(it) or None for it in texts], dtype=pl.String)
        is_clean = cells.dtype == pl.String and names.equals(own)
        parts.append(cells if is_clean else cells.replace_strict(own, names, default=None))
    return reduce(lambda before, after: before + "_" + after, parts)
