"""From a value, as a sensor or a person wrote it, to the number that a model sees."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import islice

from thinwire.operators.errors import BadData

EMPTY = frozenset({"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "none", "null", "\\n"})
"""There was no reading. A held value carries on."""
GONE = frozenset({"unavailable", "unknown", "offline"})
"""The sensor said that it has no value, which ends a hold."""
TRUE = frozenset({"on", "true", "yes", "open"})
FALSE = frozenset({"off", "false", "no", "closed"})
SWITCHES = TRUE | FALSE

_UNIT = r"(?!x)(?:[^\W\d_]|[%$]|[^\0-\x7f])[^\s,;:]{0,11}"
_FIGURE_AND_UNIT = re.compile(rf"([-+]?[.,]?[0-9][0-9.,]*+(?:[eE][-+]?[0-9]++)?+)\s*+({_UNIT})?")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*+(?:(?!\1)[.,]\d*+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""A thousand and more, or a little over one."""


def as_text(value: object) -> str:
    """Spell a typed value as JSON does, without quotes."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_cell(value: object) -> str:
    """Spell a typed value among texts. With an exponent, a number is safe from any decimal mark."""
    if isinstance(value, float | Decimal) and re.fullmatch(r"-?\d+\.\d+", text := str(value)):
        return text.removesuffix(".0") if text.endswith(".0") else f"{text}e0"
    return as_text(value)


def plain_number(text: str) -> float | None:
    """Return a number that is written as a program writes it."""
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None


def split_unit(text: str) -> tuple[str, str] | None:
    """Return the figure and the unit of a number as people write it."""
    text = _SPACED_THOUSANDS.sub("", text.strip().replace("\N{MINUS SIGN}", "-"))
    match = _FIGURE_AND_UNIT.fullmatch(text)
    return (match[1], match[2] or "") if match else None


def shown_decimal(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of some numbers: their last mark, unless it may group thousands."""
    figures = (parts[0] for parts in map(split_unit, texts) if parts)
    telling = (it for it in figures if "e" not in it and not _EITHER.fullmatch(it))
    marks = (re.sub("[^.,]", "", figure) for figure in telling)
    votes = Counter(islice((it[-1] for it in marks if it and it.count(it[-1]) == 1), 50))
    return None if votes["."] == votes[","] else votes.most_common()[0][0]


def trimmed(text: str) -> str:
    """Trim a name, and join its letters to their accents, which macOS stores apart."""
    return unicodedata.normalize("NFC", text.strip())


def as_label(value: object) -> str:
    """Return the name of a site, a device or a channel. That of 3.0 is "3", and NaN has none."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return trimmed(as_text(value))


def fold_name(name: str) -> str:
    """Return what the spellings of one column or field have in common."""
    return trimmed(name).casefold()


def fold(text: str) -> str:
    """Return what stays of a category without its letter case and spacing."""
    return fold_name("".join(text.split()))


class Names:
    """Finds a name whatever its letter case and surrounding space, where only one fits."""

    def __init__(self, names: Iterable[str]) -> None:
        self._alike = defaultdict(list)
        for name in names:
            self._alike[fold_name(name)].append(name)

    def find(self, name: str) -> str | None:
        """Return the known spelling of `name`."""
        alike = self._alike.get(fold_name(name), [])
        if name in alike:
            return name
        return alike[0] if len(alike) == 1 else None


class ValueReader:
    """Reads the values of one channel."""

    def __init__(
        self, categories: Sequence[str] | None, missing: Sequence[str], decimal: str | None
    ) -> None:
        self.categories, self.decimal = categories, decimal
        self.markers = {number for number in map(plain_number, missing) if number is not None}
        self.unit: str | None = None
        self._gone = {*GONE, *missing}
        self._codes: dict[str | float | None, float] = {}
        self._folded = {fold(text): float(code) for code, text in enumerate(categories or ())}
        for spell in (plain_number, trimmed, str):
            self._codes |= {spell(text): float(code) for code, text in enumerate(categories or ())}
        self._codes.pop(None, None)

    def read(self, text: str) -> float | None:
        """Return the value: NaN if there was no reading, and None if the sensor has none."""
        word = text.strip().lower()
        if word in self._gone and text not in self._codes:
            return None
        if self.categories is not None:
            return self._code(text, word, len(self.categories))
        if word in EMPTY:
            return math.nan
        if word in SWITCHES:
            return float(word in TRUE)
        number = None if self.decimal == "," and "." in word else plain_number(word)
        if number is None:
            number, unit = self._spelled(text.strip())
            # Zero is the same in any unit, and is often written with none.
            if unit and number and number not in self.markers:
                self.keep_unit(unit, text)
        return None if number in self.markers else number

    def keep_unit(self, unit: str, text: object) -> None:
        """Refuse a value whose unit is not the first one's."""
        if self.unit not in (None, unit):
            expected = f'numbers in "{self.unit}"' if self.unit else "numbers with no unit"
            raise BadData(
                "not a number",
                f'expected {expected}, as before, got "{text}". Keep to one unit or, if the '
                "channel holds text, list it in recording.text",
            )
        self.unit = unit

    def _code(self, text: str, word: str, unseen: int) -> float | None:
        number = plain_number(text)
        for spelling in (text, trimmed(text), number):
            if spelling in self._codes:
                return self._codes[spelling]
        if number in self.markers:
            return None
        return self._folded.get(fold(text), math.nan if word in EMPTY else float(unseen))

    def _spelled(self, text: str) -> tuple[float, str]:
        figure, unit = split_unit(text) or ("", "")
        if grouped := _GROUPED.fullmatch(figure):
            either = _EITHER.fullmatch(figure)
            if either and self.decimal is None and grouped[1] == ",":
                raise BadData(
                    "not a number",
                    f'the comma in "{text}" may mark decimals or thousands. Set recording.decimal '
                    'to "," or "."',
                )
            if not either or grouped[1] != (self.decimal or "."):
                figure = figure.replace(grouped[1], "")
        if (number := plain_number(figure.replace(",", "."))) is None:
            raise BadData(
                "not a number",
                f'expected a number, got "{text[:40]}". If that means no reading, list it in '
                "recording.missing. If the channel holds text, list it in recording.text",
            )
        return number, unit
