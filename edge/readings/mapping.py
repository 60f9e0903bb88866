"""A site's own file, which says which topics and fields are which channels."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from thinwire.bundle.keys import Keys
from thinwire.bundle.recording_spec import RecordingSpec, parse_rate, parse_recording
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.features.channels import Channel
from thinwire.recordings.rules.json_fields import ItemKeys
from thinwire.recordings.rules.values import as_text
from thinwire.transport.topics import escape

BARE_FIELD = "value"
"""The field that a payload stands for when it is only a value."""
SITE_LEVEL = "{site}"

_LIKE_RECORDING = ("time", "time_format", "time_zone", "decimal", "missing")
_INHERITED = (*_LIKE_RECORDING, "site", "site_field", "availability")
_RULE = ("field", "scale", "offset", "missing", "values")
_SENSOR = ("topic", "where", "channel", "channels", "rate", "stamped", *_INHERITED)


@dataclass(frozen=True, slots=True)
class Rule:
    """How one field becomes one channel."""

    channel: str
    field: str
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[str, ...] = ()
    values: dict[str, str | float] = dataclasses.field(default_factory=dict)
    """What a value, as text in lower case, stands for."""


@dataclass(frozen=True, slots=True)
class Sensor:
    """The messages of one sender, and the channels in them."""

    topic: str | None = None
    """A filter. Without one, any message may be this sensor's."""
    where: tuple[tuple[str, str], ...] = ()
    """Fields or tags, and the text that each must have."""
    rules: tuple[Rule, ...] = ()
    site: str | None = None
    availability: tuple[str, ...] = ()
    spec: RecordingSpec = dataclasses.field(default_factory=RecordingSpec)
    """Its time, missing markers and the field that holds the site."""
    rate: Fraction | None = None
    """Samples a second, if its arrays are blocks of samples."""
    stamps_last: bool = False
    """Whether a block's time is that of its last sample."""


@dataclass(frozen=True, slots=True)
class Mapping:
    """Every sensor of a file, and the settings for messages that none of them claims."""

    sensors: tuple[Sensor, ...] = ()
    default: Sensor = dataclasses.field(default_factory=Sensor)
    items: ItemKeys = dataclasses.field(default_factory=ItemKeys)

    @property
    def filters(self) -> tuple[str, ...]:
        """The MQTT topics to subscribe to. One that another covers would deliver twice."""
        topics = (t for s in (*self.sensors, self.default) for t in (*s.availability, s.topic) if t)
        filters = dict.fromkeys(topic.replace(SITE_LEVEL, "+") for topic in topics)
        wild = [each for each in filters if "+" in each or "#" in each]
        return tuple(f for f in filters if not any(w != f and covers(w, f) for w in wild))

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites that the file names."""
        return tuple(dict.fromkeys(s.site for s in (*self.sensors, self.default) if s.site))


def covers(pattern: str, topic: str) -> bool:
    """Say whether the filter `pattern` takes in a topic, or all that a narrower filter does."""
    wanted, levels = pattern.split("/"), topic.split("/")
    if wanted[-1] == "#":
        wanted.pop()
        levels = levels[: len(wanted)]
    return len(wanted) == len(levels) and all(
        want == level or (want in ("+", SITE_LEVEL) and level != "#")
        for want, level in zip(wanted, levels, strict=True)
    )


def site_in(pattern: str | None, topic: str | None) -> str | None:
    """Return the level of `topic` at which the filter that it matched says {site}."""
    if topic is None or pattern is None or SITE_LEVEL not in pattern:
        return None
    return topic.split("/")[pattern.split("/").index(SITE_LEVEL)]


def load_mapping(path: Path | str, channels: Iterable[Channel | str]) -> Mapping:
    """Read a mapping file. `channels` are the whole pipeline's, not only one node's."""
    known = [Channel(each) if isinstance(each, str) else each for each in channels]
    by_name = {channel.name: channel for channel in known}
    top = Keys.read(Path(path))
    top.allow("sensors", "items", *_INHERITED)
    default, tables = _settings(top, Sensor()), top.table("sensors")
    sensors, readers = [], dict[tuple[str | None, str], str]()
    for name in tables.values:
        sensor = _sensor(tables.table(name), default, by_name)
        sensors.append(sensor)
        if sensor.site is None and (SITE_LEVEL in (sensor.topic or "") or sensor.spec.site):
            continue
        for rule in sensor.rules:
            first = readers.setdefault((sensor.site, rule.channel), name)
            if first != name:
                raise tables.error(
                    name,
                    f'"{rule.channel}" already comes from sensors.{first}. Give it to one sensor, '
                    "or give each sensor its site.",
                )
    return Mapping(tuple(sensors), default, _item_keys(top.table("items")))


def _item_keys(keys: Keys) -> ItemKeys:
    keys.allow(*(field.name for field in dataclasses.fields(ItemKeys)))
    given = {key: keys.texts(key) for key in keys.values if key != "good"}
    if (good := keys.values.get("good")) is not None:
        given["good"] = tuple(
            as_text(it).lower() for it in (good if type(good) is list else [good])
        )
    return ItemKeys(**given)


def overlay(base: RecordingSpec, top: RecordingSpec) -> RecordingSpec:
    """Return `base`, with whatever `top` says about live messages put in its place."""
    return replace(
        base,
        time=top.time or base.time,
        time_format=top.time_format or (None if top.time else base.time_format),
        time_zone=top.time_zone or base.time_zone,
        site=top.site or base.site,
        decimal=top.decimal or base.decimal,
        missing=base.missing + top.missing,
    )


def _like_recording(keys: Keys) -> RecordingSpec:
    keys.get("time_zone", str)
    shared = copy(keys)
    shared.values = {key: keys.values[key] for key in _LIKE_RECORDING if key in keys.values}
    return parse_recording(shared)


def _settings(keys: Keys, outer: Sensor) -> Sensor:
    site = keys.values.get("site")
    site = str(site) if type(site) is int else keys.get("site", str)
    if site is not None:
        try:
            escape(site)
        except UserError as error:
            raise keys.error("site", str(error)) from error
    spec = replace(_like_recording(keys), site=keys.get("site_field", str))
    availability = tuple(_topic(keys, "availability", t) for t in keys.texts("availability"))
    return Sensor(
        site=site or (None if spec.site else outer.site),
        availability=outer.availability + availability,
        spec=overlay(outer.spec, spec),
    )


def _sensor(keys: Keys, default: Sensor, channels: dict[str, Channel]) -> Sensor:
    if "channel" in keys.values and "channels" not in keys.values:
        keys.allow(*_SENSOR, *_RULE)
        name = keys.get("channel", str) or ""
        rules = [_rule(keys, _channel(keys, "channel", name, channels), BARE_FIELD)]
    else:
        keys.allow(*(key for key in _SENSOR if key != "channel"))
        keys.require("channels", '{ kitchen_temp = "temperature" }')
        table = keys.table("channels")
        rules = [_listed_rule(table, name, channels) for name in table.values]
    topic = keys.get("topic", str)
    where = keys.table("where")
    for key, value in where.values.items():
        if type(value) not in (str, int, bool):
            raise where.error(key, f"expected text or a whole number, got {value!r}.")
    sensor = replace(
        _settings(keys, default),
        topic=None if topic is None else _topic(keys, "topic", topic),
        where=tuple((key, as_text(value)) for key, value in where.values.items()),
        rules=tuple(rules),
        rate=parse_rate(keys),
        stamps_last=keys.choice("stamped", ("first", "last"), "first") == "last",
    )
    if SITE_LEVEL not in (topic or ""):
        return sensor
    if "site" in keys.values:
        raise keys.error("site", f"the site already comes from {SITE_LEVEL} in the topic.")
    return replace(sensor, site=None)


def _topic(keys: Keys, key: str, topic: str) -> str:
    *levels, last = topic.split("/")
    named = [level for level in levels + [last] * (last != "#") if level not in ("+", SITE_LEVEL)]
    odd = any(mark in level for level in named for mark in ("+", "#", "\0", SITE_LEVEL))
    if odd or not topic or topic.count(SITE_LEVEL) > 1:
        raise keys.error(
            key,
            f"expected an MQTT topic in which +, a last # and one {SITE_LEVEL} are whole levels, "
            f"got {topic[:200]!r}.",
        )
    return topic


def _channel(keys: Keys, key: str, name: str, channels: dict[str, Channel]) -> Channel:
    if name not in channels:
        raise keys.error(key, f'the pipeline has no channel "{name}".{_hint(name, channels)}')
    return channels[name]


def _hint(name: str, names: Collection[str]) -> str:
    return suggest(name, names) or f" It has {', '.join(list(names)[:8])}."


def _listed_rule(table: Keys, name: str, channels: dict[str, Channel]) -> Rule:
    channel = _channel(table, name, name, channels)
    if not isinstance(table.values[name], dict):
        return Rule(name, _field(table, name, name))
    keys = table.table(name)
    keys.allow(*_RULE)
    return _rule(keys, channel, name)


def _field(keys: Keys, key: str, default: str) -> str:
    if keys.get(key, str) == "":
        raise keys.error(key, f'expected the name of a field, or "{BARE_FIELD}" for a bare value.')
    return keys.get(key, str) or default


def _rule(keys: Keys, channel: Channel, default_field: str) -> Rule:
    scale, offset = keys.get("scale", float), keys.get("offset", float)
    for key, number in (("scale", scale), ("offset", offset)):
        if number is not None and channel.categories is not None:
            raise keys.error(key, f'"{channel.name}" holds text. Translate it with values.')
        if number is not None and not math.isfinite(number):
            raise keys.error(key, f"expected a finite number, got {number}.")
    if scale == 0:
        raise keys.error("scale", "expected a number other than 0, which would erase the readings.")
    table, values = keys.table("values"), dict[str, str | float]()
    for text, meaning in table.values.items():
        if channel.categories is None:
            meaning = float(meaning) if isinstance(meaning, bool) else table.get(text, float)
        elif (meaning := as_text(meaning)) not in channel.categories:
            hint = _hint(meaning, channel.categories)
            raise table.error(text, f'"{channel.name}" has no category "{meaning}".{hint}')
        values[text.strip().lower()] = meaning
    source = _field(keys, "field", default_field)
    missing = _like_recording(keys).missing
    return Rule(channel.name, source, scale or 1.0, offset or 0.0, missing, values)
