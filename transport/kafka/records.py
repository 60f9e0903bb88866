"""Frames as Kafka records. docs/formats/kafka.md specifies the format."""

import base64
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import orjson

from thinwire.operators.errors import BadData, UserError
from thinwire.runtime.counters import Counters
from thinwire.transport.topics import escape, sender_of

MAGIC = b"\xffTW\x01"
"""Starts a record of several frames. Its last byte is the format's version."""
_LENGTHS = struct.Struct("<BI")
_MOST_KEPT_BYTES = 300_000


class Delivery(NamedTuple):
    """Frames of one site, each with its node."""

    site: str
    frames: list[tuple[str, bytes]]
    arrived_ns: int | None = None
    """Kafka's stamp on their record."""


class DeadLetter(NamedTuple):
    """Bytes that could not be used, and why."""

    site: str | None
    node: str | None
    cause: str
    detail: str
    payload: bytes

    def note(self, counters: Counters) -> None:
        counters.set_aside(
            self.cause, f"{self.site}/{self.node}" if self.site else "kafka", self.detail
        )

    def to_json(self) -> bytes:
        payload = base64.b64encode(self.payload[:_MOST_KEPT_BYTES]).decode()
        return orjson.dumps(self._asdict() | {"payload": payload})


class CaughtUp(NamedTuple):
    """One of so many lanes of partitions has had nothing more to give for a further `seconds`."""

    lane: int
    lanes: int
    seconds: float


SiteError: TypeAlias = float | dict[str, float] | None
"""A site's live error, by target if there are several."""


class SiteNote(NamedTuple):
    """What the cloud knows of a site that its recent frames cannot show."""

    site: str
    quiet_since_ns: int | None
    frames_waiting: int
    live_error: SiteError = None

    def to_json(self) -> bytes:
        return orjson.dumps({"version": 1, **self._asdict()})


def read_site_note(value: bytes) -> SiteNote | None:
    """Return None for anything but a note of this version."""
    try:
        fields = orjson.loads(value)
        site, since_ns, waiting = (fields[name] for name in SiteNote._fields[:3])
        note = SiteNote(str(site), None if since_ns is None else int(since_ns), int(waiting))
        if isinstance(error := fields.get("live_error"), dict):
            note = note._replace(live_error={name: float(it) for name, it in error.items()})
        elif error is not None:
            note = note._replace(live_error=float(error))
        return note if fields["version"] == 1 else None
    except (KeyError, TypeError, ValueError):
        return None


def pack_record(frames: Iterable[tuple[str, bytes]]) -> bytes:
    """Return the value of a record that holds frames of one site."""
    pieces = [MAGIC]
    for node, payload in frames:
        pieces += (_LENGTHS.pack(len(node), len(payload)), node.encode(), payload)
    return b"".join(pieces)


def read_record(record: Any) -> Delivery | DeadLetter:
    """Read a record of our bridge's, or one frame that a broker's own bridge forwarded."""
    key, value = (record.key or b"").decode(errors="replace"), record.value or b""
    arrived_ns = record.timestamp * 10**6 if record.timestamp > 0 else None
    try:
        if value.startswith(MAGIC):
            return Delivery(_site(key), _frames(value), arrived_ns)
        topic = dict(record.headers).get("topic")
        site, node = sender_of(key if topic is None else topic.decode(errors="replace"))
        return Delivery(site, [(node, value)], arrived_ns)
    except BadData as error:
        where = f"partition {record.partition}, offset {record.offset}"
        return DeadLetter(None, None, "record", f"{where}: {error}", value)


def _site(key: str) -> str:
    try:
        escape(key)
    except UserError as error:
        raise BadData("record", str(error)) from error
    return key


def _frames(value: bytes) -> list[tuple[str, bytes]]:
    frames = []
    at, end = len(MAGIC), len(value)
    while at + _LENGTHS.size <= end:
        node_bytes, frame_bytes = _LENGTHS.unpack_from(value, at)
        node_at = at + _LENGTHS.size
        frame_at = node_at + node_bytes
        at = frame_at + frame_bytes
        frames.append((value[node_at:frame_at].decode("ascii", "replace"), value[frame_at:at]))
    if at != end:
        raise BadData("record", "the record is cut short")
    return frames
