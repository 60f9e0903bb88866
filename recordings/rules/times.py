"""From a time, as it is written, to nanoseconds since the Unix epoch, with no float on the way."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple

from thinwire.bundle.recording_spec import TIME_UNITS_NS
from thinwire.operators.errors import BadData
from thinwire.recordings.rules.zones import KNOWN_ZONE, ZONE, instants_ns, zone_called

MAX_NS = 9 * 10**18
EXCEL_EPOCH_DAYS = 25_569
USUAL_NAMES = ("time", "timestamp", "ts", "datetime", "_time", "@timestamp")
EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = EPOCH.replace(tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

# A group's name is the strftime directive that reads it. Those of a, b and c are in doubt.
_YEAR = r"(?:(?P<Y>\d{4})|(?P<y>\d\d))"
DOUBTFUL_DATE = r"(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<c>\d{4}|\d\d)"
_DATES = (
    r"(?P<Y>\d{4})[-/. ](?P<m>\d\d?)[-/. ](?P<d>\d\d?)",
    rf"{DOUBTFUL_DATE}(?!\d)",
    rf"(?P<d>\d\d?)[-./ ]+(?P<B>[a-z]{{3,9}})[-,/ ]+{_YEAR}(?!\d)",
    rf"(?P<B>[a-z]{{3,9}}) +(?P<d>\d\d?),? {_YEAR}(?!\d)",
    r"(?P<Y>(?:19|20)\d\d)(?P<m>[01]\d)(?P<d>[0-3]\d)",
)
# One digit needs a mark on both sides: 130 is not 13:00. Nor is 10-05 an hour and its zone.
_PART = r"\d\d|(?<!\d)\d(?!\d)"
_CLOCK = (
    rf"(?:[T_, ]*(?P<H>{_PART})(?:[:. ]?(?P<M>{_PART})"
    rf"(?:[:. ]?(?P<S>{_PART})(?:[.,](?P<f>\d+))?)?)?"
    rf"(?:\s?(?P<p>[ap]m))?)?(?:(?(M)|(?!-)) ?(?P<Z>{ZONE}))?"
)
_SHAPES = [re.compile(rf"(?:(?P<A>[a-z]{{3,9}}),? )?{day}{_CLOCK}", re.I) for day in _DATES]
_ALIASES = {
    r"%\+": "%FT%T%.f%Z",
    "%F": "%Y-%m-%d",
    "%D": "%m/%d/%y",
    "%T": "%R:%S",
    "%R": "%H:%M",
    "%e": "%d",
    "%[-_]": "%",
    r"%\.\d?f": ".%f",
    r"%\df": "%f",
    rf"%[#:]*z|(?:(?<=%[MSfp])|(?<= ))(?! )(?:{KNOWN_ZONE})$": "%Z",
}
"""Other spellings of strftime's directives, and what they stand for."""
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d*)?(?:[eE][-+]?\d{1,3})?", re.ASCII)
_BEYOND_MICROSECONDS = re.compile(r"(?<=\d\d[.,]\d{6})\d+")
_HOUR_24 = re.compile(r"(?<=[ T_])24(?=(?:[:. ]?00){0,2}(?:\.0+)?(?:$| ?[A-Z+-]))")

DateParts = tuple[str, ...]
"""The groups of `DOUBTFUL_DATE`."""


class Moment(NamedTuple):
    """One time that was read."""

    time_ns: int
    is_local: bool
    """It names no zone, so `time_ns` is only what its clock showed."""
    pattern: str = ""
    """The strftime pattern that read it, with %Z for `zone`."""
    zone: str = ""


def unit_by_size(number: float | Decimal) -> str:
    """Return the unit of an epoch number that nothing else is known of."""
    size = abs(float(number))
    return "s" if size < 10**11 else "ms" if size < 10**14 else "us" if size < 10**17 else "ns"


def epoch_ns(number: int | Decimal, unit: str | None = None) -> int:
    """Return the nanoseconds in an epoch number."""
    if -MAX_NS < number < MAX_NS:
        unit_ns = TIME_UNITS_NS[unit or unit_by_size(number)]
        if unit == "excel":  # A spreadsheet's days hold no more than milliseconds.
            time_ns = round((number - EXCEL_EPOCH_DAYS) * (unit_ns // 10**6)) * 10**6
        else:
            time_ns = int(number * unit_ns)
        if abs(time_ns) < MAX_NS:
            return time_ns
    raise BadData("time", "expected a time between the years 1685 and 2255")


def date_orders(dates: Collection[DateParts]) -> list[str]:
    """Return the orders of day, month and year that fit dates such as 03/04/24 and differ."""
    firsts, marks, _, lasts = map(set, zip(*dates, strict=True))
    orders = ["dmy"] if marks == {"."} else ["dmy", "mdy"]
    # In 25/06/17, 25/06/18 the part that changes less may well be the year.
    if {*map(len, firsts | lasts)} == {2} and len(lasts) >= len(firsts) + (marks == {"."}):
        orders.append("ymd")
    read = {order: tuple(_day(parts, order) for parts in dates) for order in orders}
    fewest = min(days.count(None) for days in read.values())
    fitting = {days: order for order, days in reversed(read.items()) if days.count(None) == fewest}
    return sorted(fitting.values())


def _day(parts: DateParts, order: str) -> date | None:
    named = dict(zip(order, map(int, (parts[0], *parts[2:])), strict=True))
    try:
        return date(named["y"] + 2000 * (named["y"] < 100), named["m"], named["d"])
    except ValueError:
        return None


def pattern_of(text: str, order: str | None) -> tuple[str, str] | None:
    """Return the strftime pattern of a time in a known shape, and the zone that it names."""
    if not (match := next(filter(None, (shape.fullmatch(text) for shape in _SHAPES)), None)):
        return None
    directives = {"H": "I" if match["p"] else "H"}
    if "a" in match.groupdict():
        orders = [order] if order else date_orders([match.group("a", "mark", "b", "c")])
        if len(orders) > 1:
            return None
        for name, part in zip("abc", orders[0], strict=True):
            directives[name] = "Y" if part == "y" and len(match[name]) == 4 else part
    found = [name for name, part in match.groupdict().items() if part and name != "mark"]
    for name in sorted(found, key=match.start, reverse=True):
        directive = directives.get(name, name)
        if name in "AB" and len(match[name]) == 3:
            directive = name.lower()
        text = f"{text[: match.start(name)]}%{directive}{text[match.end(name) :]}"
    return text, match["Z"] or ""


class TimeReader:
    """Reads times by a `time_format` where it fits them, and otherwise by their shape."""

    def __init__(self, time_format: str | None, home: tzinfo | None = None) -> None:
        time_format = "s" if time_format == "%s" else time_format
        self.unit = time_format if time_format in TIME_UNITS_NS else None
        self.pattern = "" if self.unit else time_format or ""
        for alias, meaning in _ALIASES.items():
            self.pattern = re.sub(alias, meaning, self.pattern)
        order = "".join(re.findall("%([dmyY])", self.pattern))
        order = order[:2] + order[2:].lower()
        self._order = order if order in ("dmy", "mdy", "ymd") else None
        self.home = home

    def number(self, number: int | Decimal) -> Moment:
        """Read an epoch number."""
        return Moment(epoch_ns(number, self.unit), self.unit == "excel")

    def read(self, text: str) -> Moment:
        """Read a time that is written out, or an epoch number in quotes."""
        text = text.strip()
        beyond = _BEYOND_MICROSECONDS.search(text) if len(text) > 22 else None
        more_ns = int(beyond[0][:3].ljust(3, "0")) if beyond else 0
        if not self.pattern and text[13:14] == ":":
            with suppress(ValueError):  # What most sensors send, at a tenth of the cost.
                moment = datetime.fromisoformat(text)
                since = moment - (_EPOCH_UTC if moment.tzinfo else EPOCH)
                return Moment(epoch_ns(since // _MICROSECOND, "us") + more_ns, not moment.tzinfo)
        is_number = _NUMBER.fullmatch(text)
        if (self.pattern or not is_number) and (found := self.spelling(text)):
            return found._replace(time_ns=found.time_ns + more_ns)
        if is_number:
            return self.number(Decimal(text.replace(",", ".")))
        if found := self.spelling(_HOUR_24.sub("00", text, 1)):
            return Moment(found.time_ns + 86_400 * 10**9, found.is_local)
        raise BadData(
            "time",
            f"expected a time that can be read in only one way, got {text[:60]!r}. Set time_zone, "
            'or time_format as in "%d/%m/%Y %H:%M", or time = "arrival" in the mapping file',
        )

    def spelling(self, text: str) -> Moment | None:
        """Return a time, to the microsecond, with the pattern that reads it if there is one."""
        text = _BEYOND_MICROSECONDS.sub("", text)
        for pattern, name in self._patterns(text) if len(text) < 100 else ():
            with suppress(ValueError, OverflowError, re.error):
                local = datetime.strptime(text, pattern.replace("%Z", name))
                if zone := zone_called(name, local, self.home) if name else UTC:
                    first, second = instants_ns(local, zone)
                    if first == second:
                        return Moment(epoch_ns(first, "ns"), not name, pattern, name)
        return None

    def _patterns(self, text: str) -> Iterator[tuple[str, str]]:
        if self.pattern:
            names = re.findall(f"(?=({ZONE}))", text) if "%Z" in self.pattern else [""]
            yield from ((self.pattern, name) for name in names)
        if shape := pattern_of(text, self._order):
            yield shape
