"""The times of live messages. A local time is settled by the clock and by the sensor's last."""

from collections.abc import Hashable
from contextlib import suppress
from datetime import timedelta

from thinwire.bundle.recording_spec import RecordingSpec, find_zone
from thinwire.operators.errors import BadData
from thinwire.recordings.rules.times import EPOCH, TimeReader, epoch_ns
from thinwire.recordings.rules.zones import instants_ns, zone_stated

_JITTER_NS = 60 * 10**9
_SENDERS_KEPT = 4096


class MessageTimes(TimeReader):
    """Reads the times of one sensor."""

    def __init__(self, spec: RecordingSpec) -> None:
        self.zones = sorted({zone for _, zone in spec.time_zone})
        with suppress(BadData):  # The name of the time's field may state a zone, as a heading does.
            given = self.zones[0] if len(self.zones) == 1 else None
            self.zones = [it] if (it := zone_stated(" ".join(spec.time), given)) else self.zones
        super().__init__(spec.time_format, find_zone(self.zones[0]) if self.zones else None)
        self._latest: dict[Hashable, tuple[int, int]] = {}
        """Each sender's last local stamp, and how long after the one before it came."""

    def standard(self, local_ns: int, arrived_ns: int | None) -> int | None:
        """Read a local time as if there were no summer time, unless its arrival rules that out."""
        local = (EPOCH + timedelta(microseconds=local_ns // 1000)).replace(tzinfo=self.home)
        offset = (local.utcoffset() or timedelta()) - (local.dst() or timedelta())
        time_ns = local_ns - int(offset.total_seconds()) * 10**9
        return time_ns if arrived_ns is None or arrived_ns > time_ns - 30 * _JITTER_NS else None

    def local(self, local_ns: int, sender: Hashable, arrived_ns: int | None) -> int:
        """Return the instant of a time that names no zone."""
        if self.home is None:
            return local_ns
        microseconds, more_ns = divmod(local_ns, 1000)
        moment, zone = EPOCH + timedelta(microseconds=microseconds), " or ".join(self.zones)
        if len(self.zones) > 1:
            raise BadData("time", f"{moment} may be in {zone}. Set time_zone in the mapping file")
        first, second = (epoch_ns(it + more_ns, "ns") for it in instants_ns(moment, self.home))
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
