"""From live messages, as sensors really send them, to readings of a node's channels."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.availability import Presence, Values, is_online
from thinwire.edge.readings.fields import FieldRoles, Route
from thinwire.edge.readings.formats import Record, decode, records_of
from thinwire.edge.readings.mapping import BARE_FIELD, SITE_LEVEL, Mapping, covers, site_in
from thinwire.edge.readings.sources import MAX_MESSAGE_BYTES, Message, too_large
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.recordings.rules.values import as_label
from thinwire.transport.topics import escape

MAX_UNPLACED = 200
MAX_TOPIC_CHARS = 1024
_MAX_REMEMBERED = 100_000
_TOPICS_KEPT = 4096
_NO_MESSAGE = Message(None, b"")
_SAMPLE = re.compile(r"(.*?)\.([0-9]{1,5})(\..*)?", re.DOTALL)


class Reading(NamedTuple):
    """What one sensor said at one moment."""

    site: str | None
    time_ns: int | None
    """None is the time of arrival."""
    values: Values
    """By channel. NaN is no reading. None is a sensor that has no value, which ends a hold."""


class _Topic(NamedTuple):
    prefix: str
    routes: list[Route]
    watchers: list[tuple[Route, str]]
    """The sensors whose availability this topic gives, each with the filter that says so."""


class Parser:
    """Reads the messages of any number of sensors and sites."""

    def __init__(
        self,
        channels: Sequence[Channel],
        recording: RecordingSpec,
        mapping: Mapping | None = None,
    ) -> None:
        mapping = mapping or Mapping()
        mapped = {rule.channel for sensor in mapping.sensors for rule in sensor.rules}
        self._routes = [Route(sensor, channels, mapped, recording) for sensor in mapping.sensors]
        self._default = Route(mapping.default, channels, mapped, recording)
        self._recording = recording
        stated = [sensor.spec.time for sensor in (*mapping.sensors, mapping.default)]
        self._items = mapping.items.timed_by([*stated, recording.time])
        self._lasting = frozenset(c.name for c in channels if c.hold_ticks >= UNTIL_CHANGE)
        self._presences: dict[Route, dict[str | None, Presence]] = {}
        self._senders: dict[tuple[str | None, str], str] = {}
        self._topic = lru_cache(_TOPICS_KEPT)(self._look_up)
        self.set_aside: Counter[str] = Counter()
        """Values and messages that were skipped while the rest was kept, by cause."""
        self.examples: dict[str, str] = {}
        """The latest explanation for each cause."""
        self.unplaced: Counter[str] = Counter()
        """The first names that were no channel's, and how often each came."""

    def parse(self, item: Message | str | bytes | dict[str, Any] | list[Any]) -> list[Reading]:
        """Return the readings in a message, or raise `BadData` if none of it can be used."""
        if isinstance(item, str):
            item = item.encode(errors="replace")
        if isinstance(item, bytes):
            item = Message(None, item)
        if not isinstance(item, Message):
            return self._read_all(records_of(item, "", self._items), self._topic(None), _NO_MESSAGE)
        if len(item.payload) > MAX_MESSAGE_BYTES:
            raise too_large("a message")
        topic = self._topic(item.topic)
        if item.topic and topic.watchers:
            return self._announce(item.topic, item.payload, topic.watchers)
        if item.topic is None and not item.payload.strip():
            return []
        return self._read_all(decode(item.payload, topic.prefix, self._items), topic, item)

    def _look_up(self, topic: str | None) -> _Topic:
        if topic is None:
            return _Topic("", [route for route in self._routes if not route.sensor.topic], [])
        if len(topic) > MAX_TOPIC_CHARS:
            raise BadData("too large", f"a topic is longer than {MAX_TOPIC_CHARS} characters")
        return _Topic(
            topic.removesuffix("/state").rpartition("/")[2] + ".",
            [route for route in self._routes if covers(route.sensor.topic or "#", topic)],
            [
                (route, pattern)
                for route in (*self._routes, self._default)
                for pattern in route.sensor.availability
                if covers(pattern, topic)
            ],
        )

    def _read_all(self, records: list[Record], topic: _Topic, message: Message) -> list[Reading]:
        readings: list[Reading] = []
        for record in records:
            try:
                self._read(record, topic, message, readings)
            except BadData as error:
                if len(records) == 1 and not readings:
                    raise
                self._skip(error.cause, str(error))
        return readings

    def _read(self, record: Record, topic: _Topic, message: Message, into: list[Reading]) -> None:
        if self._recording.channel in record.fields and not topic.routes:
            record = self._widen(record)
        if self._recording.device and all(it in record.labels for it in self._recording.device):
            device = "_".join(as_label(record.labels[it]) for it in self._recording.device)
            record = record._replace(prefix=f"{device}.")
        claimed = topic.routes and [route for route in topic.routes if route.claims(record)]
        unplaced: list[str] | None = None
        placed = False
        for route in claimed or (self._default,):
            names: list[str] = []
            for sample, layout, time_ns in self._samples(route, record, message):
                if layout.readers:
                    placed = True
                    into += self._reading(route, layout, sample, time_ns, message, unplaced is None)
                names = layout.unplaced
            unplaced = names if unplaced is None else sorted({*unplaced} & {*names})
        if not placed and not record.prefix and list(record.fields) == [BARE_FIELD]:
            got = str(record.fields[BARE_FIELD])[:60]
            raise BadData("malformed", f"expected JSON or InfluxDB line protocol, got {got!r}")
        for name in (unplaced or ())[:MAX_UNPLACED]:
            if name in self.unplaced or len(self.unplaced) < MAX_UNPLACED:
                self.unplaced[name] += 1
        if not placed and (record.tags or record.kind != "item"):
            names = [name[:40] for name in (unplaced or ())[:5]]
            self._skip("no known channel", f"{message.topic or 'a line'} has only {names}")

    def _samples(
        self, route: Route, record: Record, message: Message
    ) -> Iterator[tuple[Record, FieldRoles, int | None]]:
        """Yield a record with its time, and then each sample of its arrays if they are blocks."""
        samples: dict[int, dict[str, Any]] = defaultdict(dict)
        if rate := route.sensor.rate:
            single = {}
            for name, value in record.fields.items():
                if match := _SAMPLE.fullmatch(name):
                    samples[int(match[2])][match[1] + (match[3] or "")] = value
                else:
                    single[name] = value
            record = record._replace(fields=single)
        layout = route.layout(record)
        is_timed = (layout.readers or samples) and not message.retained
        time_ns = route.time_ns(record, layout, message) if is_timed else None
        yield record, layout, time_ns
        if rate and samples:
            stamped = max(samples) if time_ns is None or route.sensor.stamps_last else 0
            if time_ns is None:
                time_ns = message.arrived.wall_ns if message.arrived else time.time_ns()
            for index, fields in sorted(samples.items()):
                sample = record._replace(fields=fields, tags=dict(record.labels))
                yield (
                    sample,
                    route.layout(sample),
                    time_ns + round((index - stamped) * 10**9 / rate),
                )

    def _widen(self, record: Record) -> Record:
        """Make a row of a long table, such as entity_id and state, a field of that name."""
        fields = record.fields.copy()
        name = as_label(fields.pop(self._recording.channel or ""))
        fields[name] = fields.pop(self._recording.value or "", None)
        return record._replace(fields=fields)

    def _reading(
        self,
        route: Route,
        layout: FieldRoles,
        record: Record,
        time_ns: int | None,
        message: Message,
        is_first: bool,
    ) -> list[Reading]:
        site = site_in(route.sensor.topic, message.topic) or route.sensor.site
        if (site := site or route.site(record, layout)) is not None:
            _check_site(site)
        values = self._values(layout, record)
        if not is_first:
            values = {name: value for name, value in values.items() if name in route.channels}
        if layout.by_name and (message.topic or record.series):
            self._keep_to_one_sender(site, layout, f"{message.topic or ''} {record.series}", values)
        online = True
        if route.sensor.availability:
            online = self._presence(route, site).report(values, message.retained)
        if layout.by_name and route is not self._default and self._default.sensor.availability:
            self._presence(self._default, site).report(values, message.retained)
        if message.retained:
            # What the broker kept is of unknown age, which only a state that lasts can bear.
            kept = {c: v for c, v in values.items() if online and (v is None or c in self._lasting)}
            if len(kept) < len(values):
                self._skip("retained", f"{message.topic}: the broker's copy is no fresh reading")
            values = kept if online else dict.fromkeys(values)
        return [Reading(site, time_ns, values)] if values else []

    def _values(self, layout: FieldRoles, record: Record) -> Values:
        fields, unit = record.fields, record.kind == "senml" and record.labels["u"]
        values: Values = {
            channel: raw for channel, field in layout.plain if type(raw := fields[field]) is float
        }
        for field, reader in layout.readers if unit or len(values) < len(layout.readers) else ():
            try:
                if unit:
                    values.pop(reader.channel, None)
                    reader.keep_unit(unit, f"{fields[field]} {unit}")
                if reader.channel not in values:
                    value = values[reader.channel] = reader.read_field(fields[field])
                    if reader.categories and value == len(reader.categories):
                        self._skip("unseen category", f"{reader.channel}: {fields[field]!r:.60}")
            except BadData as error:
                self._skip(error.cause, f"{reader.channel}: {error}")
        return values

    def _keep_to_one_sender(
        self, site: str | None, layout: FieldRoles, sender: str, values: Values
    ) -> None:
        """Two rooms that both say "temperature" must not take turns in one channel."""
        sender = sender.strip()[:300]
        if len(self._senders) > _MAX_REMEMBERED:
            self._senders.clear()
        for channel in layout.by_name:
            first = self._senders.setdefault((site, channel), sender)
            if first != sender:
                values.pop(channel, None)
                self._skip(
                    "two senders",
                    f'"{channel}" comes from both {first!r} and {sender!r}, and only the first is '
                    "used. Say which one is meant in a mapping file",
                )

    def _announce(
        self, topic: str, payload: bytes, watchers: list[tuple[Route, str]]
    ) -> list[Reading]:
        online = is_online(topic, payload)
        readings: list[Reading] = []
        for route, pattern in watchers if online is not None else ():
            site = site_in(pattern, topic) or route.sensor.site
            if site and route.sensor.site not in (None, site):
                continue
            sites = [site and _check_site(site)]
            if site is None:
                # The messages name the sites, so the news is for all that have been heard from.
                sites += filter(None, self._presences.get(route, ()))
            needs_site = len(sites) > 1 or SITE_LEVEL in (route.sensor.topic or "")
            for each in sites:
                values = self._presence(route, each).announce(topic, bool(online))
                if values and (each or not needs_site):
                    readings.append(Reading(each, None, values))
        return readings

    def _presence(self, route: Route, site: str | None) -> Presence:
        by_site = self._presences.setdefault(route, {})
        if site not in by_site:
            if len(by_site) * len(self._presences) >= _MAX_REMEMBERED:
                del by_site[next(iter(by_site))]
            by_site[site] = Presence(route.channels, self._lasting, by_site.get(None))
        return by_site[site]

    def _skip(self, cause: str, example: str) -> None:
        self.set_aside[cause] += 1
        self.examples[cause] = example


@lru_cache(_TOPICS_KEPT)
def _check_site(site: str) -> str:
    try:
        escape(site)
    except UserError as error:
        raise BadData("site", str(error).rstrip(".")) from error
    return site
