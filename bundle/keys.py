"""Typed access to TOML tables, with messages that name the key and the fix."""

import re
import tomllib
from collections.abc import Collection, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, Self, TypeVar

from thinwire.operators.errors import UserError, suggest

T = TypeVar("T")

MAX_FILE_BYTES = 16 << 20
MAX_DURATION_NS = 3650 * 86_400 * 10**9
UNITS_NS = {
    "d": 86_400 * 10**9,
    "h": 3600 * 10**9,
    "min": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_DURATION = re.compile(r"\s*(\d{1,20}(?:\.\d{1,12})?)\s*(d|h|min|m|s|ms|us|ns)\s*", re.IGNORECASE)
_KINDS: dict[type, str] = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table",
}


def parse_duration(text: str) -> int:
    """Return the nanoseconds in a duration such as "40ms"."""
    match = _DURATION.fullmatch(text)
    if not match:
        raise UserError(f'expected a duration such as "40ms", "30s", "5min" or "1h", got "{text}".')
    unit = match[2].lower()
    duration_ns = round(Fraction(match[1]) * UNITS_NS["min" if unit == "m" else unit])
    if duration_ns > MAX_DURATION_NS:
        raise UserError(f'expected a duration of at most ten years, got "{text}".')
    return duration_ns


def format_duration(duration_ns: int) -> str:
    """Return the shortest exact spelling that `parse_duration` reads back."""
    unit = next(unit for unit, size in UNITS_NS.items() if duration_ns % size == 0)
    return f"{duration_ns // UNITS_NS[unit]}{unit}" if duration_ns else "0s"


class Keys:
    """One table of a configuration file."""

    def __init__(self, values: Mapping[str, Any], origin: str, path: str = "") -> None:
        self.values = values
        self.origin = origin
        self._path = path

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the top table of a TOML file."""
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"{path}: expected a TOML file of at most 16 MB.")
            return cls(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
        except UserError:
            raise
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: expected TOML in UTF-8: {error}.") from error

    def error(self, key: str, problem: str) -> UserError:
        """Return the error for a problem with one key."""
        return UserError(f"{self.origin}: {self._path}{key}: {problem}")

    def allow(self, *known: str) -> None:
        """Refuse any key but these."""
        for key in self.values:
            if key not in known:
                hint = suggest(key, known) or f" The keys here are {', '.join(known)}."
                raise self.error(key, f"unknown key.{hint}")

    def require(self, key: str, example: str) -> None:
        """Refuse a table that lacks `key`."""
        if key not in self.values:
            raise self.error(key, f"missing. Add it, as in {key} = {example}.")

    def get(self, key: str, kind: type[T]) -> T | None:
        """Return a value of one kind, or None if the key is not there."""
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(Decimal(value))  # Too large a one becomes infinite.
        if value is not None and type(value) is not kind:
            raise self.error(key, f"expected {_KINDS[kind]}, got {value!r}.")
        return value

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        """Return one of `choices`."""
        value = self.get(key, str)
        if value is not None and value not in choices:
            raise self.error(key, f'expected one of {", ".join(choices)}, got "{value}".')
        return value or default

    def texts(self, key: str) -> tuple[str, ...]:
        """Return a list of texts. One text counts as a list of one."""
        value = self.values.get(key, [])
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or not all(isinstance(i, str) for i in items):
            raise self.error(key, f'expected a list of texts such as ["a", "b"], got {value!r}.')
        return tuple(items)

    def duration_ns(self, key: str, default: int = 0) -> int:
        """Return a duration."""
        if key not in self.values:
            return default
        try:
            return parse_duration(str(self.values[key]))
        except UserError as error:
            raise self.error(key, str(error)) from error

    def table(self, key: str) -> "Keys":
        """Return a table, empty if the key is not there."""
        return Keys(self.get(key, dict) or {}, self.origin, f"{self._path}{key}.")
