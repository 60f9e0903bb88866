"""From one field's value to the number that training would have seen."""

import math
import re
from collections.abc import Sequence

from thinwire.edge.readings.mapping import Rule, as_text
from thinwire.operators.errors import BadData
from thinwire.operators.features.channels import Channel
from thinwire.recordings.columns import words

_FIGURE_AND_UNIT = re.compile(
    r"([-+]?\d++(?:[.,]\d++)?+(?:[eE][-+]?\d++)?+)\s*+([^\d\s.,:;/+_-][^\s,;:]{0,11})?"
)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _number(text: str) -> float | None:
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None


class ValueReader:
    """Reads one channel from one field."""

    def __init__(self, channel: Channel, rule: Rule, missing: Sequence[str]) -> None:
        self.channel = channel.name
        self._rule = rule
        self._gone: set[str | float | None] = {*words.GONE, *missing, *rule.missing}
        self._gone |= set(map(_number, (*missing, *rule.missing)))
        self._gone.discard(None)
        self._meanings: dict[str | float | None, str | float] = {
            spell(text): meaning
            for spell in (_number, str)
            for text, meaning in rule.values.items()
        }
        self._meanings.pop(None, None)
        self._categories = categories = channel.categories
        self._codes: dict[str | float | None, float] = {}
        for spell in (_number, str.strip, str):
            self._codes |= {spell(text): float(code) for code, text in enumerate(categories or ())}
        self._codes.pop(None, None)
        self._unit: str | None = None
        self._is_numeric = categories is None and not rule.values
        self.plain = categories is None and rule == Rule(rule.channel, rule.field) and not missing
        """A float in the field is already the channel's value."""

    def read(self, raw: object) -> float | None:
        """Return the value: NaN if there was no reading, and None if the sensor has none."""
        if raw is None:
            return math.nan
        if self._is_numeric and (type(raw) is float or (type(raw) is int and abs(raw) < 1e308)):
            return None if raw in self._gone else self._convert(raw)
        return self._read_text(as_text(raw))

    def _convert(self, number: float) -> float:
        return number * self._rule.scale + self._rule.offset

    def _read_text(self, text: str) -> float | None:
        word, number = text.strip().lower(), _number(text)
        meaning = self._meanings.get(word, self._meanings.get(number))
        if meaning is not None:
            return self._codes[meaning] if isinstance(meaning, str) else meaning
        for spelling in (text, text.strip(), number):
            if spelling in self._codes:
                return self._codes[spelling]
        if word in self._gone or number in self._gone:
            return None
        if word in words.EMPTY:
            return math.nan
        if self._categories is not None:
            return self._nearest_code(word, self._categories)
        if word in words.NUMBERS:
            return self._convert(words.NUMBERS[word])
        number = self._spelled(text.strip()) if number is None else number
        return None if number in self._gone else self._convert(number)

    def _nearest_code(self, word: str, categories: tuple[str, ...]) -> float:
        """Python writes True where JSON has true. Any other spelling is unseen, as in a replay."""
        spellings = (word.title(), word.upper(), word) if word in ("true", "false") else ()
        return next((self._codes[s] for s in spellings if s in self._codes), float(len(categories)))

    def _spelled(self, text: str) -> float:
        match = _FIGURE_AND_UNIT.fullmatch(text.replace("\N{MINUS SIGN}", "-"))
        if match is None or (match[2] or "")[:1] in ("x", "X"):
            raise self._junk(
                text, "a number", "List it under missing or values in the mapping file"
            )
        figure, unit = match.groups()
        if _THOUSANDS_OR_DECIMALS.fullmatch(figure):
            raise self._junk(text, "a decimal point", "This comma may mark decimals or thousands")
        self._unit = self._unit or unit
        if unit and unit != self._unit:
            raise self._junk(text, f'"{self._unit}", as before', "Have the sensor keep to one unit")
        return float(figure.replace(",", "."))

    def _junk(self, text: str, expected: str, advice: str) -> BadData:
        return BadData(
            "not a number", f"{self.channel}: expected {expected}, got {text[:40]!r}. {advice}"
        )
