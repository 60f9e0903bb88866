"""From JSON to named fields: nested values, and arrays of named readings."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple, Self

import orjson

from thinwire.operators.errors import BadData
from thinwire.recordings.rules.times import USUAL_NAMES
from thinwire.recordings.rules.values import as_text

MAX_DEPTH = 16
MAX_FIELDS = 10_000
MAX_NAME_CHARS = 512
NESTED = frozenset({dict, list})

Fields = dict[str, Any]

_STRING_OR_NAN = re.compile(r'("(?:[^"\\]|\\.)*+"?)|([-+]?(?:nan|inf(?:inity)?))', re.I | re.S)


@dataclass(frozen=True, slots=True)
class ItemKeys:
    """The keys of an item in an array of named readings. Of each, the first that it has counts."""

    name: tuple[str, ...] = ("name", "id", "tag")
    value: tuple[str, ...] = ("value", "v", "values")
    time: tuple[str, ...] = (*USUAL_NAMES, "t")
    quality: tuple[str, ...] = ("quality", "q")
    good: tuple[str, ...] = ("true", "good", "ok", "192")
    """Any other quality marks the value as missing."""

    def timed_by(self, stated: Iterable[tuple[str, ...]]) -> Self:
        """Return these keys, after the `time` of each table that names one field."""
        return replace(self, time=(*(it[0] for it in stated if len(it) == 1), *self.time))

    def time_field(self, fields: Fields) -> str:
        """Return the name of a message's own time, which items without one share."""
        names = {name.lower(): name for name in fields}
        return next((names[key.lower()] for key in self.time if key.lower() in names), self.time[0])


class Item(NamedTuple):
    """One named reading of an array."""

    prefix: str
    """Its array's name if there are several, and its own if its value is an object."""
    fields: Fields
    time: Any
    labels: Fields


def loads(text: str) -> Any:
    """Decode JSON, and the nan and inf that programs print into it. An array keeps its digits."""
    if text[:1] == "{":
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    text = _STRING_OR_NAN.sub(lambda found: found[1] or f'"{found[2]}"', text.strip())
    try:
        return json.loads(text, parse_float=Decimal if text[:1] == "[" else None)
    except RecursionError as error:
        raise _too_deep() from error
    except (ValueError, ArithmeticError) as error:
        raise BadData("malformed", f"expected JSON, got {text[:60]!r}: {error}") from error


def _too_deep() -> BadData:
    return BadData("too deep", f"JSON is nested more than {MAX_DEPTH} levels deep")


def flatten(document: Fields, keys: ItemKeys | None = None) -> tuple[Fields, list[Item]]:
    """Return an object's values, named `outer.inner`, and apart from them its named readings."""
    if len(document) <= MAX_FIELDS and NESTED.isdisjoint(map(type, document.values())):
        return document, []
    fields: Fields = {}
    arrays: dict[str, list[Item]] = {}

    def walk(nest: Fields | list[Any], path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _too_deep()
        size = len(fields) + sum(map(len, arrays.values())) + len(nest)
        if size > MAX_FIELDS or len(path) > MAX_NAME_CHARS:
            raise BadData(
                "too large",
                f"expected at most {MAX_FIELDS} fields, with paths of {MAX_NAME_CHARS} characters",
            )
        if keys and isinstance(nest, list) and _holds_items(nest, keys):
            arrays[path] = list(_items(nest, keys))
            return
        for key, value in nest.items() if isinstance(nest, dict) else enumerate(nest):
            if type(value) in NESTED:
                walk(value, f"{path}{key}.", depth + 1)
            else:
                fields[f"{path}{key}"] = value

    walk(document, "", 1)
    return fields, [
        item._replace(prefix=path + item.prefix) if len(arrays) > 1 else item
        for path, items in arrays.items()
        for item in items
    ]


def _first(entry: Fields, keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if key in entry), None)


def _holds_items(array: list[Any], keys: ItemKeys) -> bool:
    return all(type(each) is dict for each in array) and any(
        each.keys() & keys.name and each.keys() & keys.value for each in array
    )


def _items(array: list[Fields], keys: ItemKeys) -> Iterator[Item]:
    for entry in array:
        name, value = as_text(_first(entry, keys.name)), _first(entry, keys.value)
        time = _first(entry, keys.time)
        prefix, named = (f"{name}.", value) if type(value) is dict else ("", {name: value})
        fields, quality = flatten(named)[0], _first(entry, keys.quality)
        if quality is not None and as_text(quality).lower() not in keys.good:
            fields = dict.fromkeys(fields, "unavailable")
        yield Item(prefix, fields, as_text(time) if type(time) in NESTED else time, entry)
