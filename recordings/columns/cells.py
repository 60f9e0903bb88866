"""From a column's cells to float64: numbers as people write them, and text by its category."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.recordings.columns import words

MAX_CATEGORIES = 65_536

# "Gone" travels as a NaN with its own bits, so sorting and widening carry it at no cost.
_GONE_BITS = np.int64(0x7FF8_0000_0000_0001)
GONE = _GONE_BITS.view(np.float64)

_FIGURE_AND_UNIT = r"^([-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)\s*([\pL\pS%][^\s,;:]{0,11})?$"
_GROUPS = {
    ".": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$",
    ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$",
}
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
"""A thousand and more, or a little over one."""


def find_gone(values: Floats) -> Bools:
    """Return where `values` are `GONE`."""
    gone: Bools = values.view(np.int64) == _GONE_BITS
    return gone


def is_scalar(dtype: pl.DataType) -> bool:
    """Whether cells of this type can be read as numbers or categories."""
    return not (dtype.is_nested() or dtype.is_temporal() or dtype in (pl.Binary, pl.Object))


def plain_numbers(cells: pl.DataFrame) -> list[str]:
    """Return the columns in which every cell is empty, or a number as a program writes it."""
    lost = cells.cast(pl.Float64, strict=False).null_count().row(0) if cells.width else ()
    return [own.name for own, nulls in zip(cells, lost, strict=True) if nulls == own.null_count()]


def runs(cells: pl.Series) -> tuple[pl.Series, Ints]:
    """Return each run of equal cells once, and its length. Labels and names come in long ones."""
    found = cells.rle().struct
    return found["value"], found["len"].to_numpy().astype(np.int64)


def _split_unit(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    texts = texts.str.replace("\N{MINUS SIGN}", "-", literal=True)
    texts = texts.str.replace_all(r"(\d)[\s'\u2019](\d{3})", "$1$2")
    parts = texts.str.extract_groups(_FIGURE_AND_UNIT).struct
    return parts[0], parts[1]


def _with_decimal_comma(texts: pl.Series) -> pl.Series:
    return texts.cast(pl.String).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _has_comma(texts: pl.Series) -> bool:
    return texts.cast(pl.String).str.contains(",", literal=True).any()


def find_decimal_marks(sample: pl.DataFrame) -> dict[str, str]:
    """Return the decimal mark of each column, where it or the other columns show one."""
    if sample.is_empty() or not _has_comma(pl.concat(sample.get_columns())):
        return {}
    marks = {}
    for cells in sample:
        figures, _ = _split_unit(cells.str.strip_chars())
        # The last mark is the decimal one, unless it could be a thousands mark or is repeated.
        telling = figures.filter(~figures.str.contains(_EITHER))
        telling = telling.filter(~telling.str.contains(r"^[^.]*,.*,[^.]*$|^[^,]*\..*\.[^,]*$"))
        found = telling.str.extract(r"([.,])[^.,]*$").drop_nulls().mode()
        if len(found) == 1:
            marks[cells.name] = found[0]
    if len(shared := set(marks.values())) == 1:
        return dict.fromkeys(sample.columns, shared.pop())
    return marks


def _missing_words(spec: RecordingSpec) -> list[str]:
    return [*words.EMPTY, *words.GONE, *spec.missing]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


@dataclass(slots=True)
class Profile:
    """What kinds of cell a column of text holds."""

    numbers: int = 0
    switches: int = 0
    others: int = 0
    texts: set[str] = field(default_factory=set)
    """Every cell that is not a plain number, until there are too many."""

    def add(self, cells: pl.Series, spec: RecordingSpec, declared: bool) -> None:
        """Count a chunk. `declared` text keeps its numbers as texts too."""
        cells, repeats = runs(cells)
        odd = cells.is_not_null()
        if not declared:
            plain = cells.cast(pl.Float64, strict=False)
            if plain.null_count() > cells.null_count() and _has_comma(cells):
                plain = _with_decimal_comma(cells)
            self.numbers += int(repeats[~np.isnan(plain.to_numpy())].sum())
            if plain.null_count() == cells.null_count():
                return
            odd &= plain.is_null()
        counts = pl.DataFrame({"text": cells.cast(pl.String), "count": repeats}).filter(odd)
        counts = counts.group_by("text").sum().with_columns(pl.col("text").str.strip_chars())
        lower = counts["text"].str.to_lowercase()
        is_missing = lower.is_in(_missing_words(spec))
        is_switch = lower.is_in(list(words.NUMBERS))
        is_number = _split_unit(counts["text"])[0].is_not_null() & ~is_missing
        self.numbers += int(counts["count"].filter(is_number).sum())
        self.switches += int(counts["count"].filter(is_switch).sum())
        self.others += int(counts["count"].filter(~(is_missing | is_switch | is_number)).sum())
        if len(self.texts) <= MAX_CATEGORIES:
            # Among other words, "none" is one more class.
            is_class = ~is_missing | ((lower == "none") & ("none" not in spec.missing))
            self.texts.update(counts["text"].filter(is_class))

    def is_text(self, is_target: bool) -> bool:
        """Whether the column holds categories, rather than numbers with some junk among them."""
        if self.numbers:
            return self.others > self.numbers
        # A channel's ON is 1, as it is live, but a target's classes keep their names.
        named = is_target and any(text.lower() not in ("true", "false") for text in self.texts)
        return self.others > 0 or (named and self.switches > 0)


class CellReader:
    """Reads one channel from one column, chunk by chunk."""

    def __init__(
        self,
        where: Callable[[int], str],
        spec: RecordingSpec,
        categories: tuple[str, ...] | None,
        decimal: Callable[[], str | None],
    ) -> None:
        self._where, self._spec, self._decimal = where, spec, decimal
        self._markers = [value for value in map(_number, spec.missing) if value is not None]
        self._unit: str | None = None
        self._codes: dict[str | float | None, int] | None = None
        self._unseen = len(categories or ())
        if categories is not None:
            self._codes = {}
            for spell in (_number, str.strip, str):
                self._codes |= {spell(text): code for code, text in enumerate(categories)}
            self._codes.pop(None, None)
        self.saw_gone = False

    def read(self, cells: pl.Series, rows: pl.Series) -> pl.Series:
        """Return Float32 or Float64 values, with null or NaN for no reading, or `GONE`."""
        dtype = cells.dtype
        if not is_scalar(dtype):
            raise UserError(f"{self._where(rows[0])}: expected numbers or text, got {dtype}.")
        if self._codes is not None:
            return self._read_categories(cells.cast(pl.String))
        if not dtype.is_numeric() and dtype not in (pl.Boolean, pl.Null):
            cells = self._read_numbers(cells.cast(pl.String), rows)
        elif dtype != pl.Float32:
            cells = cells.cast(pl.Float64)
            self._check_bare(cells, cells, rows)
        if self._markers:
            values = cells.to_numpy()
            marked = np.isin(values, np.array(self._markers, dtype=values.dtype))
            self.saw_gone |= bool(marked.any())
            return pl.Series(np.where(marked, GONE, values))
        return cells

    def _read_categories(self, cells: pl.Series) -> pl.Series:
        cells, repeats = runs(cells)
        texts = cells.drop_nulls().unique()
        codes = np.array([*map(self._code, texts), np.nan], dtype=np.float64)
        self.saw_gone |= bool(find_gone(codes).any())
        positions = cells.cast(pl.Enum(texts)).to_physical().cast(pl.UInt32).fill_null(len(texts))
        return pl.Series(codes[positions.to_numpy()].repeat(repeats))

    def _code(self, text: str) -> float:
        assert self._codes is not None
        for spelling in (text, text.strip(), _number(text)):
            if spelling in self._codes:
                return self._codes[spelling]
        word = text.strip().lower()
        if word in words.GONE or word in self._spec.missing or _number(text) in self._markers:
            return GONE
        return np.nan if word in words.EMPTY else self._unseen

    def _read_numbers(self, cells: pl.Series, rows: pl.Series) -> pl.Series:
        decimal = self._decimal()
        if decimal == ",":
            has_point = cells.str.contains(".", literal=True).fill_null(False)
            plain = _with_decimal_comma(cells).set(has_point, None)
        else:
            plain = cells.cast(pl.Float64, strict=False)
        self._check_bare(plain, cells, rows)
        if plain.null_count() == cells.null_count():
            return plain
        odd = (plain.is_null() & cells.is_not_null()).arg_true()
        values = plain.to_numpy(writable=True)
        values[odd.to_numpy()] = self._read_odd(cells[odd].str.strip_chars(), rows[odd], decimal)
        return pl.Series(values)

    def _read_odd(self, texts: pl.Series, rows: pl.Series, decimal: str | None) -> Floats:
        lower = texts.str.to_lowercase()
        values = lower.replace_strict(words.NUMBERS, default=np.nan).to_numpy(writable=True)
        gone = lower.is_in([*words.GONE, *self._spec.missing])
        values[gone.to_numpy()] = GONE
        self.saw_gone |= gone.any()
        rest = (~lower.is_in([*_missing_words(self._spec), *words.NUMBERS])).arg_true()
        if len(rest):
            values[rest.to_numpy()] = self._read_spelled(texts[rest], rows[rest], decimal)
        return values

    def _read_spelled(self, texts: pl.Series, rows: pl.Series, decimal: str | None) -> Floats:
        figures, units = _split_unit(texts)
        either = figures.str.contains(_EITHER)
        if decimal is None and (doubt := (either & figures.str.contains(",")).arg_true()).len():
            raise UserError(
                f'{self._where(rows[doubt[0]])}: the comma in "{texts[doubt[0]]}" may mark '
                'decimals or thousands. Set recording.decimal to "," or ".".'
            )
        for mark, group in ((".", ","), (",", ".")):
            grouped = figures.str.contains(_GROUPS[mark]) & (~either | (decimal == mark))
            figures = figures.str.replace_all(group, "", literal=True).zip_with(grouped, figures)
        values = _with_decimal_comma(figures).fill_null(texts.cast(pl.Float64, strict=False))
        if (junk := values.is_null().arg_true()).len():
            raise UserError(
                f'{self._where(rows[junk[0]])}: expected a number, got "{texts[junk[0]][:40]}". '
                "If that means no reading, list it in recording.missing. If the column holds "
                "text, list the column in recording.text."
            )
        # Zero is the same in any unit, and is often written with none.
        units = units.fill_null("").set(values == 0, None)
        for first in units.arg_unique():
            if units[first] is not None:
                self._check_unit(units[first], texts[first], rows[first])
        return values.to_numpy()

    def _check_bare(self, plain: pl.Series, cells: pl.Series, rows: pl.Series) -> None:
        if self._unit != "":
            values = plain.to_numpy()
            bare = np.isfinite(values) & ~np.isin(values, [0, *self._markers])
            if bare.any():
                self._check_unit("", cells[int(bare.argmax())], rows[int(bare.argmax())])

    def _check_unit(self, unit: str, text: str, row: int) -> None:
        if self._unit not in (None, unit):
            expected = f'numbers in "{self._unit}"' if self._unit else "numbers with no unit"
            raise UserError(
                f'{self._where(row)}: expected {expected}, as in other rows, got "{text}". Convert '
                "the column to one unit or, if it holds text, list it in recording.text."
            )
        self._unit = unit
