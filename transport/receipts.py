"""Receipts: the word from the far end of a link that frames can no longer be lost.

A receipt is a version byte, the sender's Unix time in seconds (32 bits, little-endian, zero
if it cannot vouch for its clock), and the identities of frames.
"""

import struct
from collections.abc import Iterable, Iterator

from thinwire.operators.errors import BadData
from thinwire.transport.link import Link
from thinwire.transport.topics import RECEIPTS

VERSION = 1
ID_BYTES = 6
FULL = 64
"""This many identities are sent at once, so that a backlog drains at the speed of the link."""

_HEAD = struct.Struct("<BI")
_MOST = 1024
_MAX_UNSENT = 100_000


def read_receipt(payload: bytes) -> tuple[int, list[bytes]]:
    """Return a receipt's time in seconds and its identities."""
    if len(payload) < _HEAD.size or payload[0] != VERSION or (len(payload) - _HEAD.size) % ID_BYTES:
        raise BadData("receipt", f"expected a receipt of version {VERSION}")
    starts = range(_HEAD.size, len(payload), ID_BYTES)
    return _HEAD.unpack_from(payload)[1], [payload[at : at + ID_BYTES] for at in starts]


def receipt_bytes(frames: float) -> float:
    """Return the length of a receipt for so many frames."""
    return _HEAD.size + ID_BYTES * frames


class Receipts:
    """Gathers identities for each link, for `interval_s` or until there are many."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._waiting: dict[str, tuple[float, list[bytes]]] = {}
        self._full: set[str] = set()
        self._tried_on = 0

    def add(self, topic: str, ids: Iterable[bytes], now_s: float) -> None:
        """Note frames that came on `topic` and are now safe."""
        _, waiting = self._waiting.setdefault(topic, (now_s + self._interval_s, []))
        waiting.extend(ids)
        if len(waiting) >= FULL:
            self._full.add(topic)

    def publish(self, connection: Link, now_s: float, unix_s: float) -> int:
        """Send the receipts that are due, and return how many. Lost ones cost only a resend."""
        sent = 0
        for topic, payload in self.due(now_s, unix_s):
            if connection.unsent < _MAX_UNSENT:
                # A broker reports a denial only at QoS 1.
                first = self._tried_on != connection.connects
                sent += connection.publish(topic, payload, int(first))
                self._tried_on = connection.connects
        return sent

    def due(self, now_s: float, unix_s: float) -> Iterator[tuple[str, bytes]]:
        """Yield the topic and payload of each receipt whose time has come."""
        topics, self._full = self._full, set()
        for topic, (due_s, _) in self._waiting.items():
            if due_s > now_s:
                break
            topics.add(topic)
        head = _HEAD.pack(VERSION, int(unix_s) % 2**32)
        for topic in topics:
            _, ids = self._waiting.pop(topic)
            for first in range(0, len(ids), _MOST):
                yield topic + RECEIPTS, head + b"".join(ids[first : first + _MOST])
