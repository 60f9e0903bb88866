"""From a live message's time to nanoseconds since the Unix epoch, with no float on the way."""

import re
from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from thinwire.bundle.recording_spec import TIME_UNITS_NS, RecordingSpec
from thinwire.operators.errors import BadData

_MAX_NS = 9 * 10**18
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_EXCEL_EPOCH_NS = 25_569 * TIME_UNITS_NS["excel"]
_JITTER_NS = 60 * 10**9
_SENDERS_KEPT = 4096
_NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d{1,3})?", re.ASCII)
_NANOSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ](\d\d?)[-/. ](\d\d?)(?:[T_, ]+(\d\d?)(?=\D|$))?")
_NAMED_UTC = re.compile(r" ?(?:UTC|GMT|Z)$")


def epoch_ns(number: int | Decimal, unit: str | None = None) -> int:
    """Return the nanoseconds in an epoch number, whose size gives its unit if none is stated."""
    if -_MAX_NS < number < _MAX_NS:
        if unit:
            time_ns = int(number * TIME_UNITS_NS[unit]) - (unit == "excel") * _EXCEL_EPOCH_NS
        else:
            size = abs(int(number))
            unit_ns = 10**9 if size < 1e11 else 10**6 if size < 1e14 else 1000 if size < 1e17 else 1
            time_ns = int(number * unit_ns)
        if abs(time_ns) < _MAX_NS:
            return time_ns
    raise BadData("time", "expected a time between the years 1685 and 2255")


def _since_epoch_ns(moment: datetime) -> int:
    return epoch_ns((moment - _EPOCH) // _MICROSECOND * 1000, "ns")


def _iso(text: str) -> str:
    """Respell a time that begins with the year, as in `2024/3/9 7:05 UTC`."""
    text = _NAMED_UTC.sub("+00:00", text.upper())
    if not (match := _YEAR_FIRST.match(text)):
        return text
    year, month, day, hour = match.groups()
    clock = f"T{hour:0>2}" if hour else ""
    return f"{year}-{month:0>2}-{day:0>2}{clock}{text[match.end() :]}"


class MessageTimes:
    """Reads the times of one sensor."""

    def __init__(self, spec: RecordingSpec) -> None:
        self._unit = spec.time_format if spec.time_format in TIME_UNITS_NS else None
        pattern = None if self._unit else spec.time_format
        self._pattern = pattern and re.sub(r"%[#:]+z", "%z", re.sub(r"%\.\d?f", ".%f", pattern))
        self.zones = sorted({zone for _, zone in spec.time_zone})
        self._latest: dict[Hashable, tuple[int, int]] = {}
        """Each sender's last local stamp, and how long after the one before it came."""

    def number(self, number: int | Decimal) -> int:
        """Read an epoch number."""
        if self._unit == "excel":
            milliseconds = round(Decimal(epoch_ns(number, "excel")) / 10**6)
            return self._local(_EPOCH + timedelta(milliseconds=milliseconds), None, None)
        return epoch_ns(number, self._unit)

    def text(self, text: str, sender: Hashable, arrived_ns: int | None) -> int:
        """Read a time that is written out, or an epoch number in quotes."""
        text = text.strip()
        moment = self._by_pattern(text) if self._pattern else None
        if moment is None:
            if _NUMBER.fullmatch(text):
                return self.number(Decimal(text))
            moment = self._by_shape(text)
        beyond = _NANOSECONDS.search(text) if len(text) > 26 else None
        nanoseconds = int(beyond[1].ljust(3, "0")) if beyond else 0
        if moment.tzinfo is None:
            return self._local(moment, sender, arrived_ns) + nanoseconds
        return _since_epoch_ns(moment) + nanoseconds

    def _by_pattern(self, text: str) -> datetime | None:
        try:
            return datetime.strptime(text, self._pattern or "")
        except (ValueError, re.error):
            return None

    def _by_shape(self, text: str) -> datetime:
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
        try:
            return datetime.fromisoformat(_iso(text))
        except ValueError as error:
            raise BadData(
                "time",
                f"expected an ISO 8601 time or an epoch number, got {text[:60]!r}. Set time_format "
                'in the mapping file, as in "%d/%m/%Y %H:%M", or time = "arrival"',
            ) from error

    def _local(self, moment: datetime, sender: Hashable, arrived_ns: int | None) -> int:
        if not self.zones:
            return _since_epoch_ns(moment.replace(tzinfo=UTC))
        if len(self.zones) > 1:
            raise BadData(
                "time",
                f"{moment} may be in {' or '.join(self.zones)}. Set time_zone in the mapping file",
            )
        zone = ZoneInfo(self.zones[0])
        first, second = (_since_epoch_ns(moment.replace(tzinfo=zone, fold=f)) for f in (0, 1))
        if first > second:
            raise BadData("time", f"{moment} is in the hour that {zone} skips. Check time_zone")
        latest = self._latest.get(sender)
        time_ns = first if first == second else _settle(first, second, latest, arrived_ns)
        if time_ns is None:
            raise BadData(
                "ambiguous time",
                f"{moment} comes twice in {zone}, and neither the clock nor an earlier reading "
                "shows which is meant. Have the sensor send UTC or an offset",
            )
        if len(self._latest) >= _SENDERS_KEPT:
            self._latest.clear()
        self._latest[sender] = time_ns, time_ns - latest[0] if latest else 0
        return time_ns


def _settle(
    first: int, second: int, latest: tuple[int, int] | None, arrived_ns: int | None
) -> int | None:
    """Choose between the two instants of a local time in the hour that repeats."""
    shift_ns = second - first
    for time_ns in (first, second):
        if arrived_ns is not None and abs(arrived_ns - time_ns) < shift_ns // 4:
            return time_ns
    if latest is None or not first - shift_ns <= latest[0] <= second + shift_ns:
        return None
    latest_ns, period_ns = latest
    repeats = first == latest_ns and period_ns >= shift_ns
    return second if repeats or first < latest_ns - _JITTER_NS else first
