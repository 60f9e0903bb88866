"""One file or data frame, as chunks of cells that are not yet interpreted."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from zlib import error as ZlibError

import polars as pl

from thinwire.operators.errors import UserError, suggest
from thinwire.recordings.rules.values import Names

ROW = "\0row"
"""The column of row numbers, as a spreadsheet would show them."""
BROKEN = "\0broken"
"""In a table of text, the column that marks lines with too many cells, or that are no JSON."""

CHUNK_BYTES = 16_000_000
CHUNK_ROWS = 1 << 17
SAMPLE_ROWS = 2000

_log = logging.getLogger(__name__)


def hint(name: str, choices: Sequence[str]) -> str:
    """Return a sentence with the column nearest to `name`, or else the first few."""
    listed = ", ".join(f'"{choice}"' for choice in choices[:8]) + ", ..." * (len(choices) > 8)
    return suggest(name, choices) or f" There are {listed or 'no other columns'}."


@contextmanager
def reading(label: str, expected: str) -> Iterator[None]:
    """Report a file that cannot be read as the user's mistake."""
    try:
        yield
    except (pl.exceptions.PolarsError, OSError, EOFError, UnicodeError, ZlibError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition("\n")[0]
        raise UserError(f"{label}: expected {expected}: {reason[:200]}.") from error


class Table(ABC):
    """Rows that can be read any number of times, a bounded chunk at a time."""

    is_text = False
    """Whether every pass has to parse all of it again."""
    broken = "expected one JSON object a line."
    """What to say of too many broken lines."""
    titles: Sequence[str] = ()
    """The lines above the rows."""

    def __init__(self, label: str, path: Path | None) -> None:
        self.label, self.path = label, path
        self.schema: dict[str, pl.DataType] = {}
        self.remarks: list[str] = []

    def remark(self, text: str) -> None:
        """Tell the user, once, of something that may have been misread."""
        if (text := f"{self.label}: {text}") not in self.remarks:
            self.remarks.append(text)
            _log.warning("%s", text)

    @abstractmethod
    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` and `ROW`.

        A column of text in `numbers` may come as Float64, in chunks where it holds nothing else.
        """

    def sample(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return the first rows."""
        empty = pl.DataFrame(schema={name: self.schema[name] for name in columns})
        return next(self.chunks(columns), empty).head(SAMPLE_ROWS).select(columns)

    @cached_property
    def names(self) -> Names:
        """The columns."""
        return Names(self.schema)

    def column(self, name: str, key: str) -> str:
        """Return the column that a `[recording]` key names."""
        if (found := self.names.find(name)) is None:
            raise UserError(
                f'{self.label}: there is no column "{name}", which recording.{key} names.'
                + hint(name, list(self.schema))
            )
        return found


class TypedTable(Table):
    """A Parquet file or a data frame."""

    def __init__(self, frame: pl.LazyFrame, label: str, path: Path | None = None) -> None:
        super().__init__(label, path)
        self._frame = frame
        with reading(label, "a whole Parquet file"):
            self.schema = dict(frame.collect_schema())
            self._rows = frame.select(pl.len()).collect().item()

    def chunks(
        self, columns: Sequence[str], numbers: Collection[str] = ()
    ) -> Iterator[pl.DataFrame]:
        # Slices hold less memory than polars' own batches, which read far ahead.
        row_bytes = 8 + sum(4 if self.schema[name] == pl.Float32 else 8 for name in columns)
        size = min(CHUNK_BYTES // row_bytes + 1, CHUNK_ROWS)
        for start in range(0, self._rows, size):
            yield self._slice(columns, start, min(start + size, self._rows))

    def sample(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._slice(columns, 0, min(SAMPLE_ROWS, self._rows)).drop(ROW)

    def _slice(self, columns: Sequence[str], start: int, stop: int) -> pl.DataFrame:
        wanted = self._frame.slice(start, stop - start).select(pl.selectors.by_name(columns))
        with reading(self.label, "a whole Parquet file"):
            cells = wanted.collect(engine="in-memory").get_columns()
        return pl.DataFrame([*cells, pl.int_range(start + 1, stop + 1, eager=True).alias(ROW)])
