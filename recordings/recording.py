"""Recorded data as blocks of readings.

A `table` gives cells, its `layout` gives each row a site, a time and an origin, and `cells` turns
text into numbers. Rows that are already wide and in order go straight out; all others pass through
`sort` and `widen`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.columns.cells import (
    MAX_CATEGORIES,
    CellReader,
    Profile,
    find_gone,
    is_scalar,
)
from thinwire.recordings.columns.layout import Chunk, Origin, TableLayout
from thinwire.recordings.columns.times import settle_date_order
from thinwire.recordings.edge_records import with_kept
from thinwire.recordings.ordering.spool import sort
from thinwire.recordings.ordering.survey import Survey
from thinwire.recordings.ordering.to_blocks import (
    refusing_overwrites,
    slotted,
    stack,
    stretches,
    widen,
)
from thinwire.recordings.rules.times import USUAL_NAMES
from thinwire.recordings.rules.values import Names, ValueReader, fold
from thinwire.recordings.tables.sources import RecordingsLike, open_tables
from thinwire.recordings.tables.table import ROW, Table, hint

__all__ = ["Recording", "RecordingStatistics", "RecordingsLike", "open_recording"]


@dataclass(frozen=True, slots=True)
class RecordingStatistics:
    """What reading left out."""

    set_aside: dict[str, int]
    """Rows by cause, and readings of a category that their channel does not know."""


class _Feed(NamedTuple):
    """The rows of one origin in one table."""

    group: int
    """The same for all feeds of the same channels."""
    columns: dict[str, str]
    """The table's column for each channel."""


def open_recording(
    sources: RecordingsLike, spec: RecordingSpec, step_ns: int | None = None
) -> "Recording":
    """Open files, data frames or the folders of `edge --record` as one recording.

    `step_ns` helps to tell the unit of times.
    """
    sources, spec = with_kept(sources, spec)
    return Recording(open_tables(sources, spec), spec, step_ns)


class Recording:
    """One or more tables, seen as wide rows in site and time order."""

    def __init__(self, tables: Sequence[Table], spec: RecordingSpec, step_ns: int | None) -> None:
        self._spec = spec
        self.layouts = [TableLayout(table, spec, step_ns) for table in tables]
        settle_date_order([layout.clock for layout in self.layouts if layout.clock])
        self._survey = Survey(self.layouts, spec, step_ns)
        self.label = tables[0].label + " and the other recordings" * (len(tables) > 1)
        self.devices: dict[str, str] = {}
        """The device of each channel, where a column or a file name gives it."""
        self._dtypes: dict[str, set[pl.DataType]] = {}
        self._groups: dict[frozenset[str], int] = {}
        self._feeds = list(map(self._name_feeds, self.layouts, self._survey.origins))
        self.columns = tuple(self._dtypes)
        """Every column but those that give the time, site, device or channel."""
        self.float32 = frozenset(
            name for name, dtypes in self._dtypes.items() if dtypes == {pl.Float32()}
        )
        self.is_zoneless = self._survey.is_zoneless
        """Whether times with no zone were taken as UTC."""
        self._names = Names(self.columns)
        self._unseen: dict[str, int] = {}
        self._remark = tables[0].remark

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for layout in self.layouts:
            layout.spool.close()

    @cached_property
    def rows(self) -> int:
        """How many wide rows `blocks` yields."""
        if len(self._groups) == 1:
            return self._survey.rows
        return sum(len(block.times_ns) for block in self.blocks(()))

    def statistics(self) -> RecordingStatistics:
        """Return what was set aside."""
        unseen = Counter({"unseen category": sum(self._unseen.values())})
        return RecordingStatistics(dict(self._survey.set_aside + unseen))

    def worked_out(self) -> dict[str, Any]:
        """Return the `[recording]` keys that the rows settled, and that one message could not."""
        keys: dict[str, Any] = {}
        if clocks := [layout.clock for layout in self.layouts if layout.clock]:
            found: dict[str, set[Any]] = {
                "time": {
                    it.columns
                    for it in clocks
                    if it.columns[0].lower() not in USUAL_NAMES or it.columns[1:]
                },
                "time_format": {None if it.is_plain else it.format for it in clocks},
                "time_zone": {None if it.zone == "+00:00" else it.zone for it in clocks},
            }
            unstated = (key for key in found if not getattr(self._spec, key))
            keys = {
                key: value
                for key in unstated
                if len(found[key]) == 1 and (value := found[key].pop())
            }
        marks = {
            name: mark
            for layout, feeds in zip(self.layouts, self._feeds, strict=True)
            for feed in feeds.values()
            for name, source in feed.columns.items()
            if (mark := layout.decimal(source, name))
        }
        if any(mark != self._spec.decimal_of(name) for name, mark in marks.items()):
            keys["decimal"] = marks if len({*marks.values()}) > 1 else marks.popitem()[1]
        return keys

    def find(self, name: str) -> str | None:
        """Return the column that `name` means, whatever its letter case and surrounding space."""
        return self._names.find(name)

    def require(self, name: str) -> str:
        """Return the column that `name` means, or refuse it with the nearest."""
        if (column := self.find(name)) is None:
            raise UserError(f'{self.label}: there is no column "{name}".{hint(name, self.columns)}')
        return column

    def is_readable(self, column: str) -> bool:
        """Whether a column holds numbers or categories, rather than times, lists or free text."""
        if column not in self._dtypes or not all(map(is_scalar, self._dtypes[column])):
            return False
        profile = self._profiles[column] if self._may_be_text(column) else Profile()
        return len(profile.texts) <= MAX_CATEGORIES or not profile.is_text(False)

    def categories(self, column: str) -> tuple[str, ...] | None:
        """Return the sorted texts of a column, or None if it holds numbers."""
        column = self.require(column)
        if not self._may_be_text(column):
            return None
        profile = self._profiles[column]
        is_target = column in map(self.find, self._spec.targets)
        if column not in self._declared_text and not profile.is_text(is_target):
            return None
        if profile.numbers and column not in self._declared_text:
            words = sorted(profile.texts)[:5]
            self._remark(
                f'column "{column}" is read as categories, although {profile.numbers:,} cells '
                f"are numbers. If its words mean no reading, set recording.missing = {words}. "
                "If not, list it in recording.text."
            )
            profile = self._profile({column}, {column})[column]
        if len(profile.texts) > MAX_CATEGORIES:
            raise UserError(
                f'{self.label}: column "{column}": expected at most {MAX_CATEGORIES:,} different '
                "texts. Leave it out of the devices' channels."
            )
        texts = tuple(sorted(profile.texts))
        spellings = Counter(map(fold, texts))
        if alike := [text for text in texts if spellings[fold(text)] > 1][:6]:
            self._remark(
                f'column "{column}": {alike} differ only in case or spacing, and stay apart.'
            )
        return texts

    def new_categories(self, channel: Channel) -> tuple[str, ...]:
        """Return the texts of a column that its channel does not know in any case or spacing."""
        known = set(map(fold, channel.categories or ()))
        return tuple(it for it in self.categories(channel.name) or () if fold(it) not in known)

    def blocks(self, channels: Sequence[Channel], repeats: bool = False) -> Iterator[Readings]:
        """Yield the readings of `channels`, one site a block, in site and time order.

        Without `repeats`, it is an error if many readings would replace another of the same time.
        """
        blocks = self._blocks(channels, [self.require(channel.name) for channel in channels])
        return blocks if repeats else refusing_overwrites(blocks, channels, self.label)

    def _blocks(self, channels: Sequence[Channel], columns: list[str]) -> Iterator[Readings]:
        names = tuple(channel.name for channel in channels)
        held = [[at for at, it in enumerate(columns) if it in group] for group in self._groups]
        places = np.full((max(map(len, held)), len(held)), -1)
        for group, indices in enumerate(held):
            places[: len(indices), group] = indices
        readers: dict[tuple[str, int], CellReader] = {}

        def read(layout: TableLayout, feed: _Feed, chunk: Chunk) -> pl.DataFrame:
            slots, label, rows = [], layout.table.label, chunk.cells[ROW]
            for index in held[feed.group]:
                source = feed.columns[name := columns[index]]
                if (label, index) not in readers:
                    decimal = layout.decimal(source, name)
                    rules = ValueReader(channels[index].categories, self._spec.missing, decimal)
                    readers[label, index] = CellReader(partial(_where, label, source, name), rules)
                slots.append(readers[label, index].read(chunk.cells[source], rows))
            return slotted(chunk.keys, feed.group, slots, len(places))

        texts = {columns[at] for at, it in enumerate(channels) if it.categories is not None}
        chunks = self._chunks(set(columns), texts)
        frames: Iterator[pl.DataFrame]
        if self._survey.in_order and len(held) == 1 and max(map(len, self._feeds)) == 1:
            frames = (read(layout, *part) for layout, (part,) in chunks)
        else:
            fed = ([read(layout, *part) for part in parts] for layout, parts in chunks)
            joined = (pl.concat(it, how="vertical_relaxed") for it in fed)
            mixed = (it.cast({pl.Float32: pl.Float64}) for it in joined)
            keys = (chunk.keys for layout in self.layouts for chunk in layout.chunks((), ()))
            frames = sort(mixed, keys, self._survey.rows * (8 * len(places) + 28))
        for stretch in chain.from_iterable(map(stretches, frames)):
            any_gone = any(reader.saw_gone for reader in readers.values())
            for times, values in (
                stack(stretch) if len(held) == 1 else widen(stretch, places, names)
            ):
                gone = find_gone(values) if any_gone else None
                if gone is not None:
                    values[gone] = np.nan
                yield Readings(stretch.site, times, names, values, gone if np.any(gone) else None)
        for (label, index), reader in readers.items():
            if reader.unseen:
                self._unseen[f"{label} {names[index]}"] = reader.unseen
                self._remark(
                    f'{reader.unseen:,} readings of "{names[index]}" are of unseen categories.'
                )

    def _chunks(
        self, columns: set[str], spelt: set[str]
    ) -> Iterator[tuple[TableLayout, list[tuple[_Feed, Chunk]]]]:
        """Yield the cells of `columns` by feed. Numbers in `spelt` stay as they were written."""
        for layout, feeds in zip(self.layouts, self._feeds, strict=True):
            pairs = [pair for feed in feeds.values() for pair in feed.columns.items()]
            sources = [source for name, source in pairs if name in columns]
            for whole in layout.chunks(sources, {it for name, it in pairs if name in spelt}):
                parts = dict(layout.parted(whole))
                if not parts.keys() <= feeds.keys():
                    raise UserError(f"{layout.table.label} changed while it was being read.")
                yield layout, [(feeds[origin], chunk) for origin, chunk in parts.items()]

    def _name_feeds(self, layout: TableLayout, origins: Collection[Origin]) -> dict[Origin, _Feed]:
        feeds, earlier = {}, Names(self._dtypes)
        for origin in origins:
            given, columns = layout.channels(origin), {}
            for name, source in given.items():
                known = earlier.find(name)
                name = name if known is None or known in given else known
                columns[name] = source
                self._dtypes.setdefault(name, set()).add(layout.schema[source])
                if origin.device:
                    self.devices[name] = origin.device
            group = self._groups.setdefault(frozenset(columns), len(self._groups))
            feeds[origin] = _Feed(group, columns)
        return feeds

    def _may_be_text(self, column: str) -> bool:
        return column in self._declared_text or pl.String() in self._dtypes[column]

    @cached_property
    def _declared_text(self) -> set[str]:
        return {*filter(None, map(self.find, self._spec.text))} | {
            name
            for name, dtypes in self._dtypes.items()
            if any(dtype in (pl.Categorical, pl.Enum) for dtype in dtypes)
        }

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        return self._profile(set(filter(self._may_be_text, self.columns)), self._declared_text)

    def _profile(self, columns: set[str], declared: set[str]) -> dict[str, Profile]:
        profiles: dict[str, Profile] = defaultdict(Profile)
        for layout, parts in self._chunks(columns, declared):
            for feed, chunk in parts:
                for name in columns & feed.columns.keys():
                    cells = chunk.cells[source := feed.columns[name]]
                    decimal = layout.decimal(source, name)
                    profiles[name].add(cells, self._spec.missing, decimal, name in declared)
        return profiles


def _where(label: str, column: str, channel: str, row: int) -> str:
    return f'{label}: row {row}, column "{column}"' + f' ("{channel}")' * (channel != column)
