"""From a column's cells to float64. Plain numbers are read at once, and all else by the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from thinwire.operators.blocks import Bools, Floats
from thinwire.operators.errors import BadData, UserError
from thinwire.recordings.rules import values as rules

MAX_CATEGORIES = 65_536

# "Gone" travels as a NaN with its own bits, so sorting and widening carry it at no cost.
_GONE_BITS = np.int64(0x7FF8_0000_0000_0001)
GONE = _GONE_BITS.view(np.float64)


def find_gone(values: Floats) -> Bools:
    """Return where `values` are `GONE`."""
    gone: Bools = values.view(np.int64) == _GONE_BITS
    return gone


def is_scalar(dtype: pl.DataType) -> bool:
    """Whether cells of this type can be read as numbers or categories."""
    return not (dtype.is_nested() or dtype.is_temporal() or dtype in (pl.Binary, pl.Object))


def as_numbers(texts: pl.Series, decimal: str | None = None) -> pl.Series:
    """Return a column as Float64 if no cell of it needs a rule, and otherwise as it is."""
    plain = _plain(texts, decimal) if decimal == "," else texts.cast(pl.Float64, strict=False)
    return plain if plain.null_count() == texts.null_count() else texts


def _plain(texts: pl.Series, decimal: str | None) -> pl.Series:
    """Return the numbers that need no rule, and null for the other cells."""
    if decimal == ",":
        # Swapped for a letter, a point spoils its number. polars is quickest with one byte for one.
        texts = texts.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
    plain = texts.cast(pl.Float64, strict=False)
    is_padded = plain.null_count() > texts.null_count() and texts.str.ends_with(" ").any()
    return texts.str.strip_chars().cast(pl.Float64, strict=False) if is_padded else plain


@dataclass(slots=True)
class Profile:
    """What kinds of cell a column of text holds."""

    numbers: int = 0
    others: int = 0
    texts: set[str] = field(default_factory=set)
    """Every cell that is no number and not missing, until there are too many."""

    def add(
        self, cells: pl.Series, missing: Sequence[str], decimal: str | None, declared: bool
    ) -> None:
        """Count a chunk. `declared` text keeps its numbers as texts too."""
        if len(self.texts) > MAX_CATEGORIES and self.others > self.numbers:
            return
        if not declared:
            is_typed = cells.dtype != pl.String
            plain = cells.cast(pl.Float64) if is_typed else _plain(cells, decimal)
            self.numbers += int(plain.is_not_nan().sum())
            cells = cells.filter(plain.is_null())
        for text, count in cells.drop_nulls().cast(pl.String).alias("").value_counts().iter_rows():
            word = text.strip().lower()
            is_missing = word in rules.EMPTY or word in rules.GONE or word in missing
            if not is_missing and not declared and rules.split_unit(text):
                self.numbers += count
                continue
            self.others += count * (not is_missing and word not in rules.SWITCHES)
            # Among other words, "none" is one more class.
            if not is_missing or (word == "none" and word not in missing):
                self.texts.add(rules.trimmed(text))

    def is_text(self, is_target: bool) -> bool:
        """Whether the column holds categories, rather than numbers with some junk among them."""
        # A channel's ON is 1, as it is live, but a target's classes keep their names.
        words = {text.lower() for text in self.texts} if is_target and not self.numbers else set()
        return self.others > self.numbers or bool(
            words & rules.SWITCHES and words - {"true", "false"}
        )


class CellReader:
    """Reads one channel from one column, chunk by chunk."""

    def __init__(self, where: Callable[[int], str], reader: rules.ValueReader) -> None:
        self._where, self._reader = where, reader
        self.saw_gone = False
        self.unseen = 0

    def read(self, cells: pl.Series, rows: pl.Series) -> pl.Series:
        """Return Float32 or Float64 values, with null or NaN for no reading, or `GONE`."""
        if not (is_number := cells.dtype.is_numeric()) and not is_scalar(cells.dtype):
            raise UserError(f"{self._where(rows[0])}: expected numbers or text, got {cells.dtype}.")
        if (categories := self._reader.categories) is not None:
            codes = self._by_rules(cells.cast(pl.String), rows)
            self.unseen += int((codes == len(categories)).sum())
            return pl.Series(codes)
        if is_number:
            plain = cells if cells.dtype == pl.Float32 else cells.cast(pl.Float64)
        else:
            plain = _plain(cells := cells.cast(pl.String), self._reader.decimal)
        if markers := self._reader.markers:
            listed = pl.Series([*markers], dtype=plain.dtype).implode()
            marked = plain.is_in(listed).fill_null(False).to_numpy()
            self.saw_gone |= bool(marked.any())
            plain = pl.Series(np.where(marked, GONE, plain.to_numpy())).set(plain.is_null(), None)
        if self._reader.unit != "":
            values = plain.to_numpy()
            for at in np.flatnonzero(np.isfinite(values) & (values != 0))[:1].tolist():
                try:
                    self._reader.keep_unit("", cells[at])
                except BadData as error:
                    raise UserError(f"{self._where(rows[at])}: {error}.") from error
        if plain.null_count() == cells.null_count():
            return plain
        odd = (plain.is_null() & cells.is_not_null()).arg_true()
        return plain.scatter(odd, self._by_rules(cells[odd], rows[odd]))

    def _by_rules(self, cells: pl.Series, rows: pl.Series) -> Floats:
        """Read each different text once."""
        texts, read = cells.drop_nulls().unique(maintain_order=True), []
        for text in texts:
            try:
                read.append(GONE if (value := self._reader.read(text)) is None else value)
            except BadData as error:
                row = rows.filter(cells == text)[0]
                raise UserError(f"{self._where(row)}: {error}.") from error
        values = np.array([*read, np.nan], dtype=np.float64)
        self.saw_gone |= bool(find_gone(values).any())
        places = cells.cast(pl.Enum(texts)).to_physical().cast(pl.UInt32).fill_null(len(texts))
        return np.asarray(values[places.to_numpy()])
