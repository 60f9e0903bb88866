"""The first pass over a recording, which looks at times and names and refuses what is unclear."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.columns.layout import (
    BROKEN_LINE,
    UNREADABLE_TIME,
    Counted,
    Origin,
    ReadCounts,
    TableLayout,
)
from thinwire.recordings.ordering.spool import in_order
from thinwire.recordings.rules.zones import ZONE_LABEL

MAX_ORIGINS = 50_000
SKETCH_SIZE = 1024


class OverlappingFiles(UserError):
    """Files hold the same columns for the same times, and nothing says how they differ."""


class Survey:
    """The size, order and origins of a recording's rows."""

    def __init__(
        self, layouts: Sequence[TableLayout], spec: RecordingSpec, step_ns: int | None
    ) -> None:
        self.rows = 0
        self.in_order = True
        self.set_aside: Counter[str] = Counter()
        self.origins: list[dict[Origin, None]] = []
        """For each table."""
        self._last = pl.DataFrame(schema={"site": pl.String, "time": pl.Int64})
        self._counted = Counted()
        self._moment_ns = step_ns
        self._compare = len(layouts) > 1 and spec.files is None
        self._sketches: dict[frozenset[str], tuple[str, set[int]]] = {}
        all_counts = [self._read(layout) for layout in layouts]
        if not self.rows:
            raise UserError(f"{layouts[0].table.label}: expected rows of readings, got none.")
        zoneless = [
            each for each, counts in zip(layouts, all_counts, strict=True) if counts.zoneless
        ]
        self.is_zoneless = bool(zoneless)
        if zoneless and any(counts.zoned for counts in all_counts):
            raise UserError(
                f"{zoneless[0].table.label}: some times have no zone, while others in the "
                'recording do. Set recording.time_zone, as in time_zone = "Europe/Berlin" or "UTC".'
            )

    def _read(self, layout: TableLayout) -> ReadCounts:
        counts, rows, sketch = ReadCounts(), 0, set[int]()
        origins: dict[Origin, None] = {}
        for placed in layout.survey(self._counted, counts):
            rows += placed.height
            origins |= dict.fromkeys(layout.origins(placed))
            if len(origins) > MAX_ORIGINS:
                raise UserError(
                    f"{layout.table.label}: expected at most {MAX_ORIGINS:,} different names in "
                    "the columns that recording.device and recording.channel name."
                )
            keys = placed[["site", "time"]]
            self.in_order = self.in_order and in_order(pl.concat([self._last, keys]))
            self._last = keys[-1:]
            if self._compare:
                sketch = _smallest(sketch | self._sketch(placed))
        self.rows += rows
        self.origins.append(origins)
        self._report(layout, counts, rows)
        if sketch:
            self._refuse_overlap(layout, sketch)
        return counts

    def _report(self, layout: TableLayout, counts: ReadCounts, rows: int) -> None:
        # A row of units, a repeated header or a footer is no reason to stop. More than that is.
        if counts.set_aside[UNREADABLE_TIME] > (max(3, rows // 100) if rows else 0):
            assert layout.clock is not None
            raise UserError(
                f"{layout.clock.where}: cannot read the time in "
                f"{counts.examples[UNREADABLE_TIME]}. "
                'Set recording.time_format, as in time_format = "%d/%m/%Y %H:%M:%S", or name all '
                'the columns of the time, as in time = ["Date", "Time"]. With no dates at all, '
                "give recording.rate instead."
            )
        if counts.set_aside[BROKEN_LINE] > max(min(3, rows // 10), rows // 100):
            raise UserError(
                f"{layout.table.label}: {counts.examples[BROKEN_LINE].partition(' (')[0]}: "
                + layout.table.broken
            )
        for name in filter(ZONE_LABEL.search, layout.others if counts.zoneless else ()):
            layout.table.remark(
                f'the times count as UTC, whatever "{name}" says. Set recording.time_zone, or '
                'add that column to recording.time if it holds zones such as "+02:00".'
            )
        self.set_aside += counts.set_aside
        for cause, example in counts.examples.items():
            layout.table.remark(f"{cause}: {counts.set_aside[cause]} set aside, first {example}.")

    def _sketch(self, keys: pl.DataFrame) -> set[int]:
        """Return an even sample of the moments that the rows cover: those with the least hashes."""
        if self._moment_ns is None:
            gaps = np.diff(np.unique(keys["time"].to_numpy()))
            self._moment_ns = int(np.median(gaps)) if len(gaps) else 1
        moments = keys.with_columns(pl.col("time") // self._moment_ns).hash_rows()
        return set(moments.unique().bottom_k(SKETCH_SIZE))

    def _refuse_overlap(self, layout: TableLayout, sketch: set[int]) -> None:
        columns = frozenset(name.casefold() for name in layout.channels(Origin("", "")))
        label, earlier = self._sketches.get(columns, (layout.table.label, set()))
        sample = _smallest(earlier | sketch)
        shared = len(sample & earlier & sketch)
        if shared > 1 and 2 * shared > min(len(sample & earlier), len(sample & sketch)):
            raise OverlappingFiles(
                f"{layout.table.label} has the same columns and times as an earlier recording, "
                f"such as {label}. Say what tells them apart: recording.device or recording.site "
                'for a column, or recording.files = "{device}" or "{site}" for the file name. '
                'If they are overlapping parts of one recording, set files = "*".'
            )
        self._sketches[columns] = label, sample


def _smallest(hashes: set[int]) -> set[int]:
    return set(sorted(hashes)[:SKETCH_SIZE])
