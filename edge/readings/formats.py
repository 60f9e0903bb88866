"""From a payload's bytes to named fields. Formats are told apart by their shape."""

import json
import re
from decimal import Decimal
from typing import Any, NamedTuple

import orjson

from thinwire.edge.readings.mapping import BARE_FIELD
from thinwire.operators.errors import BadData

MAX_DEPTH = 16
MAX_FIELDS = 10_000
MAX_NAME_CHARS = 512
MAX_SERIES_CHARS = 4096

Fields = dict[str, Any]

_SENML_RELATIVE_BELOW_S = 2**28
_SENML_VERSION = 10
_SENML_VALUES = ("v", "vb", "vs", "s")
_NESTED = frozenset({dict, list})

_WORD = r"(?:[^\\ ,=]|\\.)++"
_FIELD = rf'({_WORD})=("(?:[^\\"]|\\.)*+"|[^ ,"]++)'
_TAGS = re.compile(rf",({_WORD})=({_WORD})")
_FIELDS = re.compile(_FIELD)
_LINE = re.compile(
    rf"(?P<measurement>(?:[^\\ ,]|\\.)++)(?P<tags>(?:,{_WORD}={_WORD})*+) ++"
    rf"(?P<fields>{_FIELD}(?:,{_FIELD})*+)(?: ++(?P<time>-?\d++))?"
)
_ESCAPED = re.compile(r'\\([ ,="\\])')
_INTEGER = re.compile(r"-?\d+[iu]")


class Record(NamedTuple):
    """The fields that a payload gives for one moment."""

    fields: Fields
    prefix: str = ""
    """What may stand before each field's name: a measurement, a base name or a topic's level."""
    series: str = ""
    """What tells this sender from others in the same stream."""
    time: str | Decimal | None = None
    """The time, where the format has a place for it. A Decimal is SenML's seconds."""
    tags: Fields | None = None


def decode(payload: bytes, prefix: str) -> list[Record]:
    """Return the records in a payload. `prefix` is for formats that have none of their own."""
    try:
        document = orjson.loads(payload)
    except orjson.JSONDecodeError:
        return _decode_text(payload, prefix)
    return records_of(_lenient_json(payload) if type(document) is list else document, prefix)


def records_of(document: Any, prefix: str) -> list[Record]:
    """Return the records in decoded JSON."""
    if isinstance(document, dict):
        return [Record(_flat(document), prefix)]
    if not isinstance(document, list):
        return [Record({BARE_FIELD: document}, prefix)]
    if _is_senml(document):
        return _senml(document)
    if all(isinstance(each, dict) for each in document):
        return [Record(_flat(each), prefix) for each in document]
    return [Record(_flat({BARE_FIELD: document}), prefix)]


def is_relative(senml_time_s: Decimal) -> bool:
    """Say whether a SenML time counts from now."""
    return senml_time_s < _SENML_RELATIVE_BELOW_S


def _decode_text(payload: bytes, prefix: str) -> list[Record]:
    try:
        text = payload.decode("utf-8-sig").strip("\0").strip()
    except UnicodeDecodeError as error:
        raise BadData("not text", f"expected UTF-8, got {payload[:60]!r}") from error
    if text[:1] in ("{", "[", '"'):
        return records_of(_lenient_json(text.encode()), prefix)
    if "=" not in text:
        return [Record({BARE_FIELD: text}, prefix)]
    lines = map(str.strip, text.split("\n"))
    return [_influx(line) for line in lines if line and line[0] != "#"]


def _lenient_json(payload: bytes) -> Any:
    """Slower than orjson, but it reads the NaN that Python writes, and keeps an array's digits."""
    text = payload.decode().lstrip()
    try:
        return json.loads(text, parse_float=Decimal if text[0] == "[" else None)
    except RecursionError as error:
        raise _too_deep() from error
    except (ValueError, ArithmeticError) as error:
        raise BadData("malformed", f"expected JSON, got {text[:60]!r}: {error}") from error


def _too_deep() -> BadData:
    return BadData("too deep", f"JSON is nested more than {MAX_DEPTH} levels deep")


def _flat(document: Fields) -> Fields:
    if len(document) <= MAX_FIELDS and _NESTED.isdisjoint(map(type, document.values())):
        return document
    fields: Fields = {}
    _flatten(document, "", 1, fields)
    return fields


def _flatten(nest: Fields | list[Any], path: str, depth: int, fields: Fields) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep()
    if len(fields) + len(nest) > MAX_FIELDS or len(path) > MAX_NAME_CHARS:
        raise BadData(
            "too large",
            f"expected at most {MAX_FIELDS} fields, with paths of {MAX_NAME_CHARS} characters",
        )
    for key, value in nest.items() if isinstance(nest, dict) else enumerate(nest):
        if type(value) in _NESTED:
            _flatten(value, f"{path}{key}.", depth + 1, fields)
        else:
            fields[f"{path}{key}"] = value


def _is_senml(pack: list[Any]) -> bool:
    return (
        all(isinstance(each, dict) for each in pack)
        and any("n" in each or "bn" in each for each in pack)
        and any(key in each for each in pack for key in (*_SENML_VALUES, "bv", "vd"))
    )


def _senml(pack: list[Fields]) -> list[Record]:
    """Resolve a pack as in RFC 8428: a base field applies until another replaces it."""
    base: Fields = {"bn": "", "bt": 0, "bver": _SENML_VERSION, "bv": 0, "bs": 0}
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
            if type(value) in _NESTED:
                raise ValueError("a value is an array or an object")
            if kind in ("v", "s") and value is not None and base[f"b{kind}"]:
                value = _sum(base[f"b{kind}"], value)
            time = _sum(base["bt"], entry.get("t", 0))
            if not time.is_finite():
                raise ValueError("a time is not a number")
            last = records[-1] if records else None
            if last and (last.time, last.prefix) == (time, prefix) and name not in last.fields:
                last.fields[name] = value
            else:
                records.append(Record({name: value}, prefix, prefix, time))
    except (TypeError, ValueError, ArithmeticError) as error:
        reason = error if type(error) is ValueError else "a number is not a number"
        raise BadData("malformed", f"cannot resolve SenML: {reason}") from error
    return sorted(records, key=lambda record: record.time or 0)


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
        elif _INTEGER.fullmatch(text):
            text = text[:-1]
        fields[_unescape(name)] = text
    pairs = sorted(_TAGS.findall(match["tags"]))
    series = ",".join([match["measurement"], *map("=".join, pairs)])
    tags = {_unescape(key): _unescape(value) for key, value in pairs}
    if len(series) > MAX_SERIES_CHARS:
        raise BadData("too large", f"a measurement and its tags pass {MAX_SERIES_CHARS} characters")
    prefix = f"{_unescape(match['measurement'])}."
    return Record(_flat(fields), prefix, series, match["time"], tags)
