"""The zones that times are written with."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import chain

from thinwire.bundle.recording_spec import find_zone
from thinwire.operators.errors import BadData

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
ZONE_LABEL = re.compile(r"time.?zone|(?<![a-z])tz(?![a-z])|^zone$|(?:utc|gmt).?offset", re.I)
_IN_PROSE = re.compile(
    rf"(?:(?:UTC|GMT) ?|(?<=[\s=(])){_OFFSET}\b|{_PLACE}"
    rf"|(?<![A-Za-z])(?:{'|'.join(it for it in _HOURS if it != 'Z')}|[A-Z][SD]T|utc)"
    r"(?![A-Za-z]|.?(?i:offset))"
)
_WINDOWS_LABEL = re.compile(rf"\((?:UTC|GMT){_OFFSET}\) [A-Z][a-z]")
"""As in "(UTC+01:00) Amsterdam, Berlin", which is the offset in winter only."""


def zone_called(name: str, local: datetime, home: tzinfo | None) -> tzinfo | None:
    """Return the zone of a time that names one. `home` says what an abbreviation means there."""
    for fold in (0, 1) if home else ():
        if (moment := local.replace(tzinfo=home, fold=fold)).tzname() == name:
            return timezone(moment.utcoffset() or timedelta())
    if name.upper() in _HOURS:
        return timezone(timedelta(hours=_HOURS[name.upper()]))
    return find_zone(name)


def zone_stated(heading: str, given: str | None) -> str | None:
    """Return the zone in a heading, such as "Date Time, GMT-08:00". `given` is `time_zone`."""
    names: list[str] = [name.replace("utc", "UTC") for name in _IN_PROSE.findall(heading)]
    if place := next((name for name in names if "/" in name and find_zone(name)), None):
        return place
    names = [name for name in names if "/" not in name]
    fixed = [f"{_HOURS[name]:+03}:00" if name in _HOURS else name for name in names]
    zones = {None if name.isalpha() else find_zone(name) for name in fixed}
    if None in zones or len(zones) > 1 or _WINDOWS_LABEL.search(heading):
        if given is None:
            raise BadData("time", f'"{heading[:80]}" names no single zone')
        return given
    # People write "CET" above a year of Berlin's times, summer included.
    home = find_zone(given or "UTC")
    usual = {datetime(2025, month, 1, tzinfo=home).tzname() for month in (1, 7)} - {"UTC", "GMT"}
    return given if usual & {*names} else next(iter(fixed), None)


def zone_in_titles(titles: Sequence[str], given: str | None) -> str | None:
    """Return the zone that follows a label such as "Time zone:", or a place in any line."""
    labelled = (line[at.start() :] for line in titles if (at := ZONE_LABEL.search(line)))
    places = (name for line in titles for name in re.findall(_PLACE, line))
    return next(filter(None, (zone_stated(it, given) for it in chain(labelled, places))), None)


def instants_ns(local: datetime, zone: tzinfo) -> tuple[int, int]:
    """Return a local time's two instants. They rise where it repeats, and fall where skipped."""
    epoch, microsecond = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
    first, second = (local.replace(tzinfo=zone, fold=fold) - epoch for fold in (0, 1))
    return first // microsecond * 1000, second // microsecond * 1000
