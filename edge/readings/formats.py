"""From a payload's bytes to named fields. Formats are told apart by their shape."""

import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from decimal import Decimal
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import orjson

from thinwire.edge.readings.mapping import BARE_FIELD
from thinwire.operators.errors import BadData
from thinwire.recordings.rules.json_fields import (
    MAX_NAME_CHARS,
    NESTED,
    Fields,
    ItemKeys,
    flatten,
    loads,
)
from thinwire.recordings.rules.values import plain_number

MAX_SERIES_CHARS = 4096

_SENML_RELATIVE_BELOW_S = 2**28
_SENML_VERSION = 10
_SENML_VALUES = ("v", "vb", "vs", "s")

_WORD = r"(?:[^\\ ,=]|\\.)++"
_FIELD = rf'({_WORD})=("(?:[^\\"]|\\.)*+"|[^ ,"]++)'
_TAGS = re.compile(rf",({_WORD})=({_WORD})")
_FIELDS = re.compile(_FIELD)
_LINE = re.compile(
    rf"(?P<measurement>(?:[^\\ ,]|\\.)++)(?P<tags>(?:,{_WORD}={_WORD})*+) ++"
    rf"(?P<fields>{_FIELD}(?:,{_FIELD})*+)(?: ++(?P<time>-?\d++))?"
)
_ESCAPED = re.compile(r'\\([ ,="\\])')


class Record(NamedTuple):
    """The fields that a payload gives for one moment."""

    fields: Fields
    prefix: str = ""
    """What may stand before each field's name: a measurement, a base name or a topic's level."""
    series: str = ""
    """What tells this sender from others in the same stream."""
    time: object = None
    """The time, where the format has a place for it."""
    tags: MutableMapping[str, Any] | None = None
    kind: Literal["", "senml", "item"] = ""

    @property
    def labels(self) -> Mapping[str, Any]:
        """Its tags and its fields."""
        return ChainMap(self.tags, self.fields) if self.tags else self.fields


def decode(payload: bytes, prefix: str, keys: ItemKeys) -> list[Record]:
    """Return the records in a payload. `prefix` is for formats that have none of their own."""
    with suppress(orjson.JSONDecodeError):
        if type(document := orjson.loads(payload)) is not list:
            return records_of(document, prefix, keys)
    try:
        text = payload.decode("utf-8-sig").strip("\0").strip()
    except UnicodeDecodeError as error:
        raise BadData("not text", f"expected UTF-8, got {payload[:60]!r}") from error
    if text[:1] in ("{", "[", '"'):
        return records_of(loads(text), prefix, keys)
    if "=" not in text and not text.startswith("# "):
        return [Record({BARE_FIELD: text}, prefix)]
    lines = map(str.strip, text.split("\n"))
    return [_influx(line) for line in lines if line and line[0] != "#"]


def records_of(document: Any, prefix: str, keys: ItemKeys) -> list[Record]:
    """Return the records in decoded JSON."""
    if isinstance(document, list):
        if _is_senml(document):
            return _senml(document)
        if all(isinstance(each, dict) for each in document):
            return [record for each in document for record in records_of(each, prefix, keys)]
    fields, items = flatten(
        document if isinstance(document, dict) else {BARE_FIELD: document}, keys
    )
    if not items:
        return [Record(fields, prefix)]
    # A message's own fields label its items, and give the time of those that have none.
    time = fields.get(keys.time_field(fields))
    records = [Record(fields, prefix, kind="item")]
    for item in items:
        own, labels = time if item.time is None else item.time, ChainMap(fields, item.labels)
        records.append(Record(item.fields, item.prefix or prefix, item.prefix, own, labels, "item"))
    return records


def is_relative(senml_time_s: Decimal) -> bool:
    """Say whether a SenML time counts from now."""
    return senml_time_s < _SENML_RELATIVE_BELOW_S


def _is_senml(pack: list[Any]) -> bool:
    return (
        all(isinstance(each, dict) for each in pack)
        and any("n" in each or "bn" in each for each in pack)
        and any(key in each for each in pack for key in (*_SENML_VALUES, "bv", "vd"))
    )


def _senml(pack: list[Fields]) -> list[Record]:
    """Resolve a pack as in RFC 8428: a base field applies until another replaces it."""
    base: Fields = {"bn": "", "bt": 0, "bver": _SENML_VERSION, "bv": 0, "bs": 0, "bu": ""}
    records: list[Record] = []
    try:
        for entry in pack:
            base.update((key, entry[key]) for key in base.keys() & entry.keys())
            prefix, name = base["bn"], entry.get("n", "")
            if type(prefix) is not str or type(name) is not str or len(prefix) > MAX_NAME_CHARS:
                raise ValueError(f"a name is not text of at most {MAX_NAME_CHARS} characters")
            if base["bver"] > _SENML_VERSION or any(key.endswith("_") for key in entry):
                raise ValueError("it needs a later version or an extension")
            kind = next((key for key in (*_SENML_VALUES, "vd") if key in entry), None)
            if kind is None and "n" not in entry:
                continue
            value = entry.get(kind or "v", base["bv"] or None)
            if type(value) in NESTED:
                raise ValueError("a value is an array or an object")
            if kind in ("v", "s") and value is not None and base[f"b{kind}"]:
                value = _sum(base[f"b{kind}"], value)
            time = _sum(base["bt"], entry.get("t", 0))
            if not time.is_finite():
                raise ValueError("a time is not a number")
            tags = {"u": str(entry.get("u", base["bu"]))}
            record = Record({name: value}, prefix, prefix, time, tags, "senml")
            if records and records[-1][1:] == record[1:] and name not in records[-1].fields:
                records[-1].fields[name] = value
            else:
                records.append(record)
    except (TypeError, ValueError, ArithmeticError) as error:
        reason = error if type(error) is ValueError else "a number is not a number"
        raise BadData("malformed", f"cannot resolve SenML: {reason}") from error
    return sorted(records, key=attrgetter("time"))


def _sum(base: object, number: object) -> Decimal:
    """Through text, so that a float counts as it is written and not as it is stored."""
    return Decimal(str(base)) + Decimal(str(number))


def _unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", text) if "\\" in text else text


def _influx(line: str) -> Record:
    match = _LINE.fullmatch(line)
    if match is None:
        raise BadData("malformed", f"expected JSON or InfluxDB line protocol, got {line[:60]!r}")
    fields: Fields = {}
    for name, text in _FIELDS.findall(match["fields"]):
        if text[0] == '"':
            text = _unescape(text[1:-1])
        elif text in ("t", "T", "f", "F"):
            text = text in "tT"
        elif (number := plain_number(text.rstrip("iu"))) is not None:
            text = number
        fields[_unescape(name)] = text
    pairs = sorted(_TAGS.findall(match["tags"]))
    series = ",".join([match["measurement"], *map("=".join, pairs)])
    tags = {_unescape(key): _unescape(value) for key, value in pairs}
    if len(series) > MAX_SERIES_CHARS:
        raise BadData("too large", f"a measurement and its tags pass {MAX_SERIES_CHARS} characters")
    prefix = f"{_unescape(match['measurement'])}."
    return Record(flatten(fields)[0], prefix, series, match["time"], tags)
