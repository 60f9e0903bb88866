"""Bytewax sources of live messages. None of them waits, which would stall the whole flow.

A source emits `Message`s and, in place of each one that it had to drop, a `BadData`.
"""

import os
import select
import stat
import threading
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition

from thinwire.operators.errors import BadData, UserError
from thinwire.operators.live.clocks import Now
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

MAX_MESSAGE_BYTES = 1 << 20
MAX_QUEUED_MESSAGES = 50_000
MAX_QUEUED_BYTES = 16 << 20
BATCH_MESSAGES = 1000
_READ_BYTES = 1 << 16
_CHECKED_BYTES = 4096
_IDLE = timedelta(milliseconds=10)
_SNAPSHOT_FORMAT = 1


class Message(NamedTuple):
    """One line, or one MQTT message."""

    topic: str | None
    payload: bytes
    retained: bool = False
    arrived: Now | None = None


Item = Message | BadData
Position = dict[str, Any] | None


def _now() -> Now:
    return Now(time.time_ns(), time.monotonic_ns())


def too_large(what: str) -> BadData:
    """Return the refusal of a message past `MAX_MESSAGE_BYTES`."""
    return BadData("too large", f"{what} is longer than {MAX_MESSAGE_BYTES >> 20} MB")


@dataclass(frozen=True)
class LinesSource(FixedPartitionedSource[Item, Position]):
    """Lines from a file descriptor, until it ends. A regular file resumes after a restart."""

    fd: int = 0

    def list_parts(self) -> list[str]:
        return ["lines"]

    def build_part(self, step_id: str, for_part: str, resume_state: Position) -> "_Lines":
        return _Lines(self.fd, resume_state)


class _Lines(StatefulSourcePartition[Item, Position]):
    def __init__(self, fd: int, position: Position) -> None:
        self._fd = fd
        self._begun = bytearray()
        """The line whose end has not come yet."""
        self._skipping = self._ended = self._idle = False
        try:
            status = os.fstat(fd)
        except OSError as error:
            raise UserError(f"cannot read lines from descriptor {fd}: {error.strerror}.") from error
        self._inode = status.st_ino if stat.S_ISREG(status.st_mode) else None
        if position and self._inode is not None and position == self._at(position["offset"]):
            os.lseek(fd, position["offset"], os.SEEK_SET)
            self._skipping = self._is_inside_long_line(position["offset"])

    def next_batch(self) -> list[Item]:
        if self._ended:
            raise StopIteration
        # Making the descriptor non-blocking would do the same to the shell that shares it.
        self._idle = not select.select([self._fd], [], [], 0)[0]
        if self._idle:
            return []
        data = os.read(self._fd, _READ_BYTES)
        self._ended, self._idle = not data, len(data) < _READ_BYTES // 8
        *lines, rest = (data or b"\n").split(b"\n")
        batch: list[Item] = []
        self._extend(lines[0] if lines else rest, batch)
        if lines:
            lines[0] = bytes(self._begun)
            self._begun, self._skipping = bytearray(rest), False
            now = _now()
            batch += [Message(None, line, False, now) for line in lines if line.strip()]
        return batch

    def next_awake(self) -> datetime | None:
        return datetime.now(UTC) + _IDLE if self._idle else None

    def snapshot(self) -> Position:
        if self._inode is None:
            return None
        return self._at(os.lseek(self._fd, 0, os.SEEK_CUR) - len(self._begun))

    def _extend(self, piece: bytes, batch: list[Item]) -> None:
        if self._skipping:
            return
        self._begun += piece
        if len(self._begun) > MAX_MESSAGE_BYTES:
            self._begun, self._skipping = bytearray(), True
            batch.append(too_large("a line"))

    def _at(self, offset: int) -> Position:
        """A rewritten file keeps its inode, so the bytes already read are part of its identity."""
        size = min(offset, _CHECKED_BYTES)
        read = os.pread(self._fd, size, 0) + os.pread(self._fd, size, offset - size)
        return {
            "format": _SNAPSHOT_FORMAT,
            "inode": self._inode,
            "offset": offset,
            "checksum": zlib.crc32(read),
        }

    def _is_inside_long_line(self, offset: int) -> bool:
        size = MAX_MESSAGE_BYTES + 1
        return offset >= size and b"\n" not in os.pread(self._fd, size, offset - size)


@dataclass(frozen=True)
class MqttSource(FixedPartitionedSource[Item, None]):
    """The messages on some topics of a broker. It starts offline, and never ends."""

    broker: MqttBroker
    filters: Sequence[str]
    max_queued: int = MAX_QUEUED_MESSAGES

    def list_parts(self) -> list[str]:
        return ["mqtt"]

    def build_part(self, step_id: str, for_part: str, resume_state: None) -> "_Subscription":
        return _Subscription(self)


class _Subscription(StatefulSourcePartition[Item, None]):
    def __init__(self, source: MqttSource) -> None:
        if not source.filters:
            raise UserError("expected at least one MQTT topic to read, such as sensors/#.")
        self._max_queued = source.max_queued
        self._lock = threading.Lock()
        self._queue: list[Message] = []
        self._queued_bytes = self._overflowed = self._oversized = 0
        self._idle = False
        self.connection = MqttConnection(
            source.broker, subscriptions=source.filters, on_message=self._take
        )

    def _take(self, topic: str, payload: bytes, retained: bool) -> None:
        message = Message(topic, payload, retained, _now())
        with self._lock:
            if len(payload) > MAX_MESSAGE_BYTES:
                self._oversized += 1
            elif len(self._queue) >= self._max_queued or self._queued_bytes >= MAX_QUEUED_BYTES:
                self._overflowed += 1
            else:
                self._queue.append(message)
                self._queued_bytes += _size(message)

    def next_batch(self) -> list[Item]:
        with self._lock:
            messages = self._queue[:BATCH_MESSAGES]
            del self._queue[:BATCH_MESSAGES]
            self._queued_bytes -= sum(map(_size, messages))
            overflowed = min(self._overflowed, BATCH_MESSAGES)
            oversized = min(self._oversized, BATCH_MESSAGES)
            self._overflowed -= overflowed
            self._oversized -= oversized
        self._idle = len(messages) < BATCH_MESSAGES
        batch: list[Item] = [*messages]
        if overflowed:
            batch += [
                BadData("queue full", "messages came faster than they were read")
            ] * overflowed
        if oversized:
            batch += [too_large("an MQTT message")] * oversized
        return batch

    def next_awake(self) -> datetime | None:
        return datetime.now(UTC) + _IDLE if self._idle else None

    def snapshot(self) -> None:
        return None

    def close(self) -> None:
        self.connection.close()


def _size(message: Message) -> int:
    return len(message.topic or "") + len(message.payload)
