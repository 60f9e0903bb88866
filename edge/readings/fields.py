"""Which of a sensor's fields are its time, its site and this node's channels."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.formats import Record, is_relative
from thinwire.edge.readings.mapping import BARE_FIELD, Rule, Sensor, overlay
from thinwire.edge.readings.sources import Message
from thinwire.edge.readings.times import MessageTimes
from thinwire.edge.readings.values import FieldReader
from thinwire.operators.features.channels import Channel
from thinwire.recordings.rules.times import USUAL_NAMES, epoch_ns
from thinwire.recordings.rules.values import Names, as_label, as_text, fold_name

ON_ARRIVAL = ("arrival",)
_NAMES_KEPT = 50_000
_SHOWN_CHARS = 100
_PLACE_IN_ARRAY = re.compile(r"\.\d+\.")


class FieldRoles(NamedTuple):
    """What to do with a record that has certain fields. A sensor repeats a few of these."""

    plain: list[tuple[str, str]]
    """Channels and their fields, where a float needs no further look."""
    readers: list[tuple[str, FieldReader]]
    """Every field that is a channel."""
    by_name: list[str]
    """The channels that were found by their own name, not by a rule."""
    unplaced: list[str]
    time: list[str]
    stamps: MessageTimes
    site: str | None


class Route:
    """Reads the records of one sensor."""

    def __init__(
        self,
        sensor: Sensor,
        channels: Sequence[Channel],
        mapped: set[str],
        recording: RecordingSpec,
    ) -> None:
        self.sensor = sensor
        self._spec = spec = overlay(recording, sensor.spec)
        self._times = MessageTimes(spec)
        self._other_stamps = MessageTimes(
            replace(spec, time=(), time_format=sensor.spec.time_format)
        )
        """For times that are not in the recording's column, and so not in its format."""
        own = {channel.name: channel for channel in channels}
        self._ruled: dict[str, list[FieldReader]] = {}
        for rule in sensor.rules:
            readers = self._ruled.setdefault(rule.field, [])
            if rule.channel in own:
                readers.append(FieldReader(own[rule.channel], rule, spec))
        # An item's place in its array changes from message to message, so only its name counts.
        self._placed = {
            rule.channel: rule.field for rule in sensor.rules if _PLACE_IN_ARRAY.search(rule.field)
        }
        self._named = {
            name: [FieldReader(channel, Rule(name, name), spec)]
            for name, channel in own.items()
            if name not in mapped and name not in self._ruled
        }
        ruled = [rule.channel for rule in sensor.rules if rule.channel in own]
        self.channels = ruled if sensor.rules else list(self._named)
        """Those that go missing when the sensor is offline."""
        self._known = self._named | self._ruled
        self._names = Names(self._known)
        self._layouts: dict[tuple[object, ...], FieldRoles] = {}
        self._names_kept = 0

    def claims(self, record: Record) -> bool:
        """Say whether a record has the fields or tags that mark it as this sensor's."""
        labels = record.labels
        return all(
            key in labels and as_text(labels[key]) == text for key, text in self.sensor.where
        )

    def layout(self, record: Record) -> FieldRoles:
        """Return where a record's fields go."""
        key = (record.prefix, record.kind, record.time is None, *record.fields)
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._lay_out(record)
            # Long names count as many, so that what is kept is bounded in bytes too.
            self._names_kept += len(key) + sum(len(str(name)) for name in key) // 64
            if self._names_kept > _NAMES_KEPT:
                self._layouts, self._names_kept = {}, 0
            self._layouts[key] = layout
        return layout

    def _lay_out(self, record: Record) -> FieldRoles:
        found: dict[str, tuple[int, str]] = {}
        others: dict[str, str] = {}
        placed = self._placed if record.kind == "item" else {}
        for field in record.fields:
            if match := self._find(record.prefix, placed.get(field) or str(field)):
                rank, name = match
                found[name] = min(found.get(name, (rank, field)), (rank, field))
            else:
                others[fold_name(str(field))] = field
        readers = [(field, r) for name, (_, field) in found.items() for r in self._known[name]]
        exact = {field: field for field in record.fields}
        stamp: list[str] = []
        stamps = self._times if record.kind == "item" else self._other_stamps
        if record.time is None and self._spec.time != ON_ARRIVAL:
            stated = [exact.get(name) or others.get(fold_name(name)) for name in self._spec.time]
            usual = [others[name] for name in USUAL_NAMES if name in others]
            stamp = usual[:1]
            if all(stated):
                stamp, stamps = [name for name in stated if name] or stamp, self._times
        stated_site = self._spec.site or "site"
        site = exact.get(stated_site) or others.get(fold_name(stated_site)) or others.get("site")
        spoken_for = {*stamp, site, *self._spec.targets, *(key for key, _ in self.sensor.where)}
        return FieldRoles(
            [(reader.channel, field) for field, reader in readers if reader.plain],
            readers,
            [it.channel for field, it in readers if it.channel in self._named or field in placed],
            [_full_name(record, field) for field in others.values() if field not in spoken_for],
            stamp,
            stamps,
            site,
        )

    def _find(self, prefix: str, field: str) -> tuple[int, str] | None:
        """Return the known name that a field answers to, ranked so that the exact one wins."""
        stem = prefix.rstrip("./:")
        spellings = [prefix + field, f"{stem}_{field}", field] if prefix else [field]
        if field in (BARE_FIELD, "") and stem:
            spellings.append(stem)
        for names in (self._ruled, self._named):
            for rank, name in enumerate(spellings):
                if name in names:
                    return rank, name
        for rank, name in enumerate(spellings, len(spellings)):
            if alike := self._names.find(name):
                return rank, alike
        return None

    def site(self, record: Record, layout: FieldRoles) -> str | None:
        """Return the site that a record's fields or tags name."""
        raw = record.fields[layout.site] if layout.site else None
        if raw is None and record.tags:
            raw = record.tags.get(self._spec.site or "site", record.tags.get("site"))
        return None if raw is None else as_label(raw)

    def time_ns(self, record: Record, layout: FieldRoles, message: Message) -> int | None:
        """Return a record's time, or None if it is the time of arrival."""
        raw, arrived_ns = record.time, message.arrived and message.arrived.wall_ns
        if self._spec.time == ON_ARRIVAL or (raw is None and not layout.time):
            return None
        if record.kind == "senml" and isinstance(raw, Decimal):
            if not is_relative(raw):
                return epoch_ns(raw)
            return (arrived_ns or time.time_ns()) + epoch_ns(raw, "s") if raw else None
        if raw is None:
            parts = [record.fields[name] for name in layout.time]
            raw = " ".join(map(as_text, parts)) if parts[1:] else parts[0]
        if isinstance(raw, float):
            raw = _as_written(raw, message.payload)
        stamps = layout.stamps
        if type(raw) is int and not (stamps.pattern or stamps.unit):
            return epoch_ns(raw)
        time_ns, is_local, *_ = stamps.read(str(raw))
        if not is_local:
            return time_ns
        if message.topic and layout.time == ["Time"] and not self.sensor.spec.time:
            # Tasmota's is local and does not say so, and by default knows no summer time.
            if not stamps.zones:
                return None
            if message.topic.endswith(("/SENSOR", "/STATE")) and len(stamps.zones) == 1:
                standard_ns = stamps.standard(time_ns, arrived_ns)
                return standard_ns or stamps.local(time_ns, message.topic, arrived_ns)
        sender = (
            message.topic,
            record.series,
            self.site(record, layout),
            hash(tuple(record.fields)),
        )
        return stamps.local(time_ns, sender, arrived_ns)


def _full_name(record: Record, field: str) -> str:
    if record.prefix and field in (BARE_FIELD, ""):
        return record.prefix.rstrip("./:")[-_SHOWN_CHARS:]
    return (record.prefix + field if record.series else str(field))[-_SHOWN_CHARS:]


def _as_written(number: float, payload: bytes) -> str:
    """A float64 holds today's seconds only to a quarter of a microsecond, so find its digits."""
    shortest = float.__repr__(number)
    if f"{shortest},".encode() not in payload:
        for digits in re.findall(rb":\s*+(-?\d++\.\d++)(?![eE])", payload[:4096]):
            if float(digits) == number:
                return str(digits.decode())
    return shortest
