"""The `[recording]` table: how to read recorded data."""

import re
from dataclasses import dataclass, fields
from datetime import timedelta, timezone, tzinfo
from fractions import Fraction
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from thinwire.bundle.keys import Keys, parse_duration
from thinwire.operators.errors import UserError, suggest

MAX_TARGETS = 64
TIME_UNITS_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "excel": 86_400 * 10**9}

_HERTZ = re.compile(r"\s*(\d{1,9}(?:\.\d{1,20})?)\s*(?:hz)?\s*", re.IGNORECASE)
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?")


@dataclass(frozen=True, slots=True)
class RecordingSpec:
    """What a recording cannot say for itself."""

    time: tuple[str, ...] = ()
    site: str | None = None
    targets: tuple[str, ...] = ()
    """The key `target`: one name, or a list."""
    time_format: str | None = None
    """A strftime pattern, or one of `TIME_UNITS_NS`."""
    time_zone: tuple[tuple[str, str], ...] = ()
    """Pairs of a glob of file names and a zone. The first match applies."""
    rate: Fraction | None = None
    """Rows a second, where rows have no time."""
    device: tuple[str, ...] = ()
    channel: str | None = None
    value: str | None = None
    files: str | None = None
    """A pattern of file names, in which {site} and {device} stand for those names."""
    columns: tuple[str, ...] = ()
    header: int | None = None
    """The row that names the columns, counted from 1. Zero for none."""
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: tuple[tuple[str, str], ...] = ()
    """Pairs of a channel, or "*" for all others, and its decimal mark."""
    missing: tuple[str, ...] = ()
    text: tuple[str, ...] = ()

    @property
    def target(self) -> str | None:
        """The target, if there is just one."""
        return self.targets[0] if len(self.targets) == 1 else None

    def decimal_of(self, channel: str) -> str | None:
        """Return the decimal mark that is stated for a channel."""
        marks = {name.casefold(): mark for name, mark in self.decimal}
        return marks.get(channel.casefold(), marks.get("*"))


KEYS = ["target" if it.name == "targets" else it.name for it in fields(RecordingSpec)]


def find_zone(name: str) -> tzinfo | None:
    """Return the zone that a name such as "Europe/Berlin" or "-08:00" means."""
    if offset := _OFFSET.fullmatch(name):
        size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-size if offset[1] == "-" else size)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


def parse_recording(keys: Keys) -> RecordingSpec:
    """Validate a `[recording]` table."""
    keys.allow(*KEYS)
    if "channel" in keys.values or "value" in keys.values:
        keys.require("channel", '"entity_id"')
        keys.require("value", '"state"')
    if "rate" in keys.values and "time" in keys.values:
        raise keys.error("rate", "is for rows that have no time. Leave out either time or rate.")
    time_format = keys.get("time_format", str)
    if time_format is not None and "%" not in time_format and time_format not in TIME_UNITS_NS:
        raise keys.error(
            "time_format",
            f'expected a pattern such as "%d/%m/%Y %H:%M" or one of {", ".join(TIME_UNITS_NS)}, '
            f'got "{time_format}".',
        )
    separator = keys.get("separator", str)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise keys.error("separator", f'expected one character such as ";", got {separator!r}.')
    header = 0 if keys.values.get("header") is False else keys.get("header", int)
    if header is not None and header < 0:
        raise keys.error("header", f"expected a row number from 1, or false, got {header}.")
    return RecordingSpec(
        time=keys.texts("time"),
        site=keys.get("site", str),
        targets=_parse_targets(keys),
        time_format=time_format,
        time_zone=_parse_zones(keys),
        rate=parse_rate(keys),
        device=keys.texts("device"),
        channel=keys.get("channel", str),
        value=keys.get("value", str),
        files=_parse_files(keys),
        columns=keys.texts("columns"),
        header=header,
        separator=separator,
        encoding=_parse_encoding(keys),
        sheet=keys.get("sheet", str),
        decimal=_parse_decimal(keys),
        missing=_parse_missing(keys),
        text=keys.texts("text"),
    )


def _parse_targets(keys: Keys) -> tuple[str, ...]:
    targets = keys.texts("target")
    if len(targets) > MAX_TARGETS:
        raise keys.error("target", f"expected at most {MAX_TARGETS}, got {len(targets)}.")
    if len({name.casefold() for name in targets if name}) < len(targets) > 1:
        raise keys.error("target", f"expected different names of columns, got {list(targets)}.")
    return tuple(filter(None, targets))


def _parse_zones(keys: Keys) -> tuple[tuple[str, str], ...]:
    given = keys.values.get("time_zone", {})
    zones = given if isinstance(given, dict) else {"*": given}
    for zone in map(str, zones.values()):
        if find_zone(zone) is None:
            hint = suggest(zone, available_timezones())
            raise keys.error(
                "time_zone",
                f'expected a zone such as "Europe/Berlin" or "-08:00", got "{zone}".{hint}',
            )
    return tuple(zones.items())


def _parse_encoding(keys: Keys) -> str | None:
    encoding = keys.get("encoding", str)
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise keys.error("encoding", f'expected one such as "cp1251", got "{encoding}".') from error
    return encoding


def _parse_decimal(keys: Keys) -> tuple[tuple[str, str], ...]:
    if isinstance(keys.values.get("decimal"), dict):
        marks = keys.table("decimal")
        return tuple((name, marks.choice(name, (".", ","), ".")) for name in marks.values)
    return (("*", keys.choice("decimal", (".", ","), ".")),) if "decimal" in keys.values else ()


def parse_rate(keys: Keys) -> Fraction | None:
    """Return the `rate` key, in hertz."""
    if "rate" not in keys.values:
        return None
    text = str(keys.values["rate"])
    try:
        hertz = _HERTZ.fullmatch(text)
        rate = Fraction(hertz[1]) if hertz else Fraction(10**9, parse_duration(text))
    except (UserError, ZeroDivisionError):
        rate = Fraction(0)
    if not rate:
        raise keys.error("rate", f'expected "25Hz", or a period such as "40ms", got "{text}".')
    return rate


def _parse_files(keys: Keys) -> str | None:
    pattern = keys.get("files", str)
    holes = re.findall(r"\{.*?\}", pattern or "")
    if len(set(holes) & {"{site}", "{device}"}) != len(holes):
        raise keys.error(
            "files", f'expected {{site}} and {{device}} once at most, got "{pattern}".'
        )
    for key in ("site", "device"):
        if f"{{{key}}}" in holes and key in keys.values:
            raise keys.error("files", f"the {key} already comes from a column. Leave out one.")
    return pattern


def _parse_missing(keys: Keys) -> tuple[str, ...]:
    given = keys.values.get("missing", [])
    markers = given if isinstance(given, list | tuple) else [given]
    if not all(type(marker) in (str, int, float) for marker in markers):
        raise keys.error("missing", f'expected a list such as [-200, "ERR"], got {given!r}.')
    return tuple(str(marker).strip().lower() for marker in markers)
