"""Which of a sensor's fields are its time, its site and this node's channels."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.formats import Fields, Record, is_relative
from thinwire.edge.readings.mapping import BARE_FIELD, Rule, Sensor, as_text, overlay
from thinwire.edge.readings.sources import Message
from thinwire.edge.readings.times import MessageTimes, epoch_ns
from thinwire.edge.readings.values import ValueReader
from thinwire.operators.features.channels import Channel

ON_ARRIVAL = ("arrival",)
TIME_FIELDS = ("time", "timestamp", "ts", "datetime", "_time", "@timestamp")
_NAMES_KEPT = 50_000
_SHOWN_CHARS = 100
_ZONELESS = re.compile(r"[-\d]{10}T[:.\d]+")


class FieldRoles(NamedTuple):
    """What to do with a record that has certain fields. A sensor repeats a few of these."""

    plain: list[tuple[str, str]]
    """Channels and their fields, where a float needs no further look."""
    readers: list[tuple[str, ValueReader]]
    """Every field that is a channel."""
    by_name: list[str]
    """The channels that were found by their own name, not by a rule."""
    unplaced: list[str]
    time: list[str]
    stamps: MessageTimes
    site: str | None


def _fold(name: str) -> str:
    return name.strip().casefold()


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
        self._other_stamps = MessageTimes(replace(spec, time_format=sensor.spec.time_format))
        """For times that are not in the recording's column, and so not in its format."""
        own = {channel.name: channel for channel in channels}
        self._ruled: dict[str, list[ValueReader]] = {}
        for rule in sensor.rules:
            readers = self._ruled.setdefault(rule.field, [])
            if rule.channel in own:
                readers.append(ValueReader(own[rule.channel], rule, spec.missing))
        self._named = {
            name: [ValueReader(channel, Rule(name, name), spec.missing)]
            for name, channel in own.items()
            if name not in mapped and name not in self._ruled
        }
        ruled = [rule.channel for rule in sensor.rules if rule.channel in own]
        self.channels = ruled if sensor.rules else list(self._named)
        """Those that go missing when the sensor is offline."""
        self._known = self._named | self._ruled
        self._folded: dict[str, list[str]] = {}
        for name in self._known:
            self._folded.setdefault(_fold(name), []).append(name)
        self._layouts: dict[tuple[object, ...], FieldRoles] = {}
        self._names_kept = 0

    def claims(self, record: Record) -> bool:
        """Say whether a record has the fields or tags that mark it as this sensor's."""
        labels = record.fields | record.tags if record.tags else record.fields
        return all(
            key in labels and as_text(labels[key]) == text for key, text in self.sensor.where
        )

    def layout(self, record: Record) -> FieldRoles:
        """Return where a record's fields go."""
        key = (record.prefix, record.time is None, *record.fields)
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
        for field in record.fields:
            if match := self._find(record.prefix, str(field)):
                rank, name = match
                found[name] = min(found.get(name, (rank, field)), (rank, field))
            else:
                others[_fold(str(field))] = field
        readers = [(field, r) for name, (_, field) in found.items() for r in self._known[name]]
        exact = {field: field for field in record.fields}
        stamp: list[str] = []
        stamps = self._other_stamps
        if record.time is None and self._spec.time != ON_ARRIVAL:
            stated = [exact.get(name) or others.get(_fold(name)) for name in self._spec.time]
            usual = [others[name] for name in TIME_FIELDS if name in others]
            stamp = usual[:1]
            if all(stated):
                stamp, stamps = [name for name in stated if name] or stamp, self._times
        stated_site = self._spec.site or "site"
        site = exact.get(stated_site) or others.get(_fold(stated_site)) or others.get("site")
        spoken_for = {*stamp, site, self._spec.target, *(key for key, _ in self.sensor.where)}
        return FieldRoles(
            [(reader.channel, field) for field, reader in readers if reader.plain],
            readers,
            [name for name in found if name in self._named],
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
            if len(alike := self._folded.get(_fold(name), [])) == 1:
                return rank, alike[0]
        return None

    def site(self, record: Record, layout: FieldRoles) -> str | None:
        """Return the site that a record's fields or tags name."""
        raw = record.fields[layout.site] if layout.site else None
        if raw is None and record.tags:
            raw = record.tags.get(self._spec.site or "site", record.tags.get("site"))
        if raw is None:
            return None
        return raw.strip() if type(raw) is str else as_text(raw).removesuffix(".0")

    def time_ns(self, record: Record, layout: FieldRoles, message: Message) -> int | None:
        """Return a record's time, or None if it is the time of arrival."""
        raw: object = record.time
        if raw is None:
            if not layout.time:
                return None
            raw = _stamp(record.fields, layout.time, message.payload)
        elif self._spec.time == ON_ARRIVAL:
            return None
        elif isinstance(raw, Decimal):
            return _senml_time_ns(raw, message)
        if type(raw) is int or (type(raw) is Decimal and raw.is_finite()):
            return layout.stamps.number(raw)
        text = str(raw)
        if message.topic and layout.time == ["Time"] and self._is_tasmotas_wall_clock(text):
            return None
        sender = (
            message.topic,
            record.series,
            self.site(record, layout),
            hash(tuple(record.fields)),
        )
        return layout.stamps.text(text, sender, message.arrived and message.arrived.wall_ns)

    def _is_tasmotas_wall_clock(self, text: str) -> bool:
        """Its `Time` is local and does not say so. Read as UTC, it would be hours off."""
        unstated = not self._times.zones and not self.sensor.spec.time
        return unstated and _ZONELESS.fullmatch(text) is not None


def _full_name(record: Record, field: str) -> str:
    if record.prefix and field in (BARE_FIELD, ""):
        return record.prefix.rstrip("./:")[-_SHOWN_CHARS:]
    return (record.prefix + field if record.series else str(field))[-_SHOWN_CHARS:]


def _stamp(fields: Fields, names: list[str], payload: bytes) -> object:
    if len(names) > 1:
        parts = [as_text(fields[name]) for name in names]
        if len(parts) == 2:
            return " ".join(parts)
        clock = [part.zfill(2) for part in [*parts[3:], "0", "0", "0"][:3]]
        return f"{'-'.join(parts[:3])} {':'.join(clock)}"
    raw = fields[names[0]]
    if not isinstance(raw, float):
        return raw
    # A float64 holds today's seconds only to a quarter of a microsecond, so unless the payload
    # has the float's own spelling, the digits are read again.
    shortest = float.__repr__(raw)
    if f"{shortest},".encode() not in payload:
        key = re.escape(names[0].rpartition(".")[2].encode())
        for digits in re.findall(key + rb'"\s*+:\s*+(-?\d++\.\d++)(?![eE])', payload):
            if float(digits) == raw:
                return Decimal(digits.decode())
    return Decimal(shortest)


def _senml_time_ns(seconds: Decimal, message: Message) -> int | None:
    if not is_relative(seconds):
        return epoch_ns(seconds)
    if not seconds:
        return None
    now_ns = message.arrived.wall_ns if message.arrived else time.time_ns()
    return now_ns + epoch_ns(seconds, "s")
