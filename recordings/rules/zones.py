"""The zones that times are written with."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from thinwire.bundle.recording_spec import find_zone

_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "MEZ": 1,
    "MESZ": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "EST": -5,
    "EDT": -4,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
"""Abbreviations with one usual meaning. Others, such as CST and IST, need `time_zone`."""

_OFFSET = r"[+-]\d\d?(?::?\d\d)?"
_PLACE = r"[A-Z][a-z]+/[\w/+-]+"
KNOWN_ZONE = rf"(?:UTC|GMT)? ?{_OFFSET}|{'|'.join(_HOURS)}"
ZONE = rf"(?:UTC|GMT)? ?{_OFFSET}|{_PLACE}|[A-Z]{{3,5}}|Z"
_IN_PROSE = re.compile(rf"(?:(?:UTC|GMT) ?|[\s=(]){_OFFSET}\b|{_PLACE}|(?<![A-Z])[A-Z]{{3,4}}\b")


def zone_called(name: str, local: datetime, home: tzinfo | None) -> tzinfo | None:
    """Return the zone of a time that names one. `home` says what an abbreviation means there."""
    for fold in (0, 1) if home else ():
        if (moment := local.replace(tzinfo=home, fold=fold)).tzname() == name:
            return timezone(moment.utcoffset() or timedelta())
    if name.upper() in _HOURS:
        return timezone(timedelta(hours=_HOURS[name.upper()]))
    return find_zone(name)


def zone_stated(text: str) -> str | None:
    """Return a `time_zone` for the zone in a heading, such as "Date Time, GMT-08:00"."""
    for name in map(str.strip, _IN_PROSE.findall(re.sub("[=(]", " ", text))):
        if name in _HOURS:
            return f"{_HOURS[name]:+03}:00"
        if find_zone(name):
            return name
    return None


def instants_ns(local: datetime, zone: tzinfo) -> tuple[int, int]:
    """Return a local time's two instants. They rise where it repeats, and fall where skipped."""
    epoch, microsecond = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
    first, second = (local.replace(tzinfo=zone, fold=fold) - epoch for fold in (0, 1))
    return first // microsecond * 1000, second // microsecond * 1000
