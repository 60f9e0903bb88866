"""Finding the separator, the header and the first row of data in a delimited file."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.operators.errors import UserError
from thinwire.recordings.rules.values import EMPTY, GONE, SWITCHES

HEAD_LINES = 200
MAX_COLUMNS = 50_000
_HASH = r"^#(?![,;]|(?:\d{1,5}|[A-Z/0]{3,5}[!?]?)[,;|\t])"
"""At the start of a line, unless it is a cell such as #, #3 or #N/A."""
COMMENT = re.compile(rf'{_HASH}(?!(?!\d+[-:/.]|\d{{6}})\w.*[,;|\t]"?-?\d).*', re.MULTILINE)
"""Among the rows, a name before figures is no comment either, as in "#2 pump,21.5"."""

_SEPARATORS = "\t;|,"
_FIGURES = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d|[A-Za-z]{3,9},? \d\d?,? (\w{3} )?\d{4}")
_NO_NAME = EMPTY | GONE | SWITCHES


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a delimited file is laid out."""

    separator: str
    """A space stands for any run of spaces and tabs."""
    names: tuple[str, ...]
    skip_lines: int
    titles: list[str]


def find_dialect(head: str, spec: RecordingSpec, label: str, separator: str | None) -> Dialect:
    """Work out from a file's first lines whatever `spec` does not state."""
    lines = head.split("\n")[: HEAD_LINES + (spec.header or 0)]
    try:
        separator = separator or _find_separator(lines)
        rows, ends = _split([re.sub(f"{_HASH}.*", "", it) for it in lines], separator)
        commented, _ = _split([line.removeprefix("#") for line in lines], separator)
    except csv.Error as error:
        raise UserError(f"{label}: expected CSV: {error}.") from error
    if spec.header is None:
        header, first = _find_header(rows, spec)
        if not header:  # numpy, for one, writes the names as a comment.
            header, first = _find_header(commented[:first] + rows[first:], spec)
    elif spec.header > len(rows):
        raise UserError(f"{label}: there is no row {spec.header}, which recording.header names.")
    else:
        header, first = commented[spec.header - 1] if spec.header else [], spec.header
    width = len(header) or max(map(len, rows[first:]), default=0)
    if width > MAX_COLUMNS:
        raise UserError(f"{label}: expected at most {MAX_COLUMNS:,} columns, got {width:,}.")
    used = [at for row in [header, *rows[first:]] for at in _filled(row)]
    filled = max(used, default=0) + 1
    if spec.columns and not filled <= len(spec.columns) <= width:
        raise UserError(
            f"{label}: recording.columns has {len(spec.columns)} names for {width} columns."
        )
    given = spec.columns or header[:filled] or [""] * width
    names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
    uses = Counter(names)
    return Dialect(
        separator,
        tuple(name if uses[name] == 1 else f"{name}_{at}" for at, name in enumerate(names, 1)),
        ends[first - 1] if first else 0,
        lines[: first - bool(header)],
    )


def _split(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the line on which each ends."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader([f"{line}\n" for line in lines], delimiter=separator, skipinitialspace=True)
    rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    return [row for row, _ in rows], [end for _, end in rows]


def _find_separator(lines: list[str]) -> str:
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    agreeing = {}
    for separator in filter("".join(lines).__contains__, _SEPARATORS):
        widths = Counter(len(row) for row in _split(lines, separator)[0] if len(row) > 1)
        if separator in lines[-1] or 2 * widths.total() > len(lines):
            agreeing[separator] = max(widths.values(), default=0)
    return max(agreeing, key=agreeing.__getitem__, default=" ")


def _filled(row: list[str]) -> list[int]:
    return [index for index, cell in enumerate(row) if cell]


def _names_time(row: list[str]) -> bool:
    return any(cell.lower().startswith(("time", "date")) for cell in row)


def _find_header(rows: list[list[str]], spec: RecordingSpec) -> tuple[list[str], int]:
    """Return the header, empty if there is none, and the index of the row after it."""
    stated = {name.strip().casefold() for name in spec.time}
    for index, row in enumerate(rows):
        if stated and stated <= {cell.casefold() for cell in row} and len(_filled(row)) > 1:
            return row, index + 1

    # A header has words above the columns that further down hold figures.
    used = [row for row in rows if any(row)]
    body = used[len(used) // 2 :]
    figures = Counter(at for row in body for at, cell in enumerate(row) if _FIGURES.match(cell))
    filled = Counter(at for row in body for at in _filled(row))
    numeric = {at for at in figures if 2 * figures[at] > filled[at]}
    header, first, best = list[str](), len(rows), (0, False, False, 0)
    width = max(map(len, body), default=0)
    for index, row in enumerate(rows):
        cells = [cell for at, cell in enumerate(row) if at in numeric and cell]
        named = [c for c in cells if not _FIGURES.match(c) and c.lower() not in _NO_NAME]
        if cells and not named:
            first = min(first, index)
            # A title may start with a figure too, but it leaves most of its row empty.
            # Figures about the station are wider than the readings, and an empty row follows.
            is_title = len(row) > width and not any(map(any, rows[index + 1 : index + 2]))
            if 2 * max(best[0], len(_filled(row))) > len(filled) and not is_title:
                break
            continue
        names = len(set(row) - {""})
        score = (min(names, width), _names_time(row), names <= width, len(named))
        if score > best and (numeric or best[0] < 2):
            header, after_header, best = row, index + 1, score
    if header and (2 * best[0] > len(filled) or first == len(rows)):
        return header, after_header
    return [], first
