"""The receiving end of links, in a bridge or a gateway: messages in, frames and receipts out.

A plain frame is confirmed within the pipeline's `receipts`, as a device of any release expects. A
run is confirmed when it is full, when its device asks, or when part of it is found missing. A
link's first frame is confirmed at once, which tells its device what this end can do.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import frame_id, is_extended
from thinwire.transport import receipts, runs
from thinwire.transport.link import Link
from thinwire.transport.topics import RECEIPTS

MAX_LINKS = 1 << 20
"""Past this the oldest link is forgotten, which costs its device a resend."""
_MOST_NAMED = 1024
_MAX_UNSENT = 100_000


@dataclass(slots=True)
class Arrival:
    """A frame that has come, and is not safe yet."""

    topic: str
    frame: bytes
    serial: int = 0
    """Zero for a plain frame. Neighbours in a run, and no others, differ by one."""
    prompt: bool = True
    at_once: bool = False


@dataclass(slots=True)
class _Link:
    run: runs.Run = field(default_factory=runs.Run)
    serial: int = 0
    safe_serial: int = 0
    latest: Arrival | None = None
    """The latest arrival, until it is settled."""
    greeted: bool = False
    """Whether a plain frame has been confirmed at once since the latest run."""
    answer_flags: int | None = None
    """Set if a receipt is owed even with no frame in it."""
    listed: list[bytes] = field(default_factory=list)
    """The identities for a receipt of version 1."""
    ranges: list[bytes] = field(default_factory=list)
    """Joined identities, for one of version 2."""


class FarEnd:
    """`take` each message, `settle` each frame once it is safe, and `publish` now and then.

    Only an end that sees all of a link's messages, before anything stores them, `takes_runs`.
    """

    def __init__(self, receipts_s: float, *, takes_runs: bool = True) -> None:
        self.receipts_s = receipts_s
        self._flags = receipts.TAKES_RUNS if takes_runs else 0
        self._links: dict[str, _Link] = {}
        self._due_s: dict[str, float] = {}
        self._due_now: dict[str, None] = {}
        self._tried_on = 0

    def take(self, topic: str, message: bytes) -> Arrival | None:
        """Return the whole frame that a message carries, if any."""
        link = self._link(topic)
        if not runs.is_numbered(message):
            link.latest = Arrival(topic, message, at_once=not link.greeted)
            link.greeted = True
            return link.latest
        link.greeted, frame = False, None
        if self._flags:
            try:
                frame = link.run.restore(message)
            except BadData:
                link.run = runs.Run()
        if frame is None or runs.is_ask(message):
            self._answer(topic, link, receipts.OUT_OF_STEP if frame is None else 0)
            return None
        link.serial += 2 if link.run.place == 1 else 1
        is_last = not link.run.place
        link.latest = Arrival(topic, frame, link.serial, runs.is_prompt(message), is_last)
        return link.latest

    def settle(self, arrival: Arrival, now_s: float, *, kept: bool = True) -> None:
        """Note that a frame is safe, or that it was not kept and must come again."""
        topic, link = arrival.topic, self._link(arrival.topic)
        if link.latest is arrival:
            link.latest = None
        if not kept:
            if arrival.serial or link.answer_flags is not None:
                self._answer(topic, link, receipts.OUT_OF_STEP if arrival.serial else 0)
            return
        identity = frame_id(arrival.frame)
        if not arrival.serial:
            # Only a device that reads version 2 makes extended frames.
            (link.ranges if is_extended(arrival.frame) else link.listed).append(identity)
        elif link.ranges and arrival.serial == link.safe_serial + 1:
            link.ranges[-1] += identity
        else:
            link.ranges.append(identity)
        link.safe_serial = arrival.serial
        if arrival.at_once or len(link.listed) + len(link.ranges) >= receipts.FULL:
            self._due_now[topic] = None
        elif arrival.prompt and topic not in self._due_s:
            self._due_s[topic] = now_s + self.receipts_s

    def flush(self) -> None:
        """Make every receipt due, before stopping."""
        self._due_now.update(
            (it, None) for it, own in self._links.items() if own.listed or own.ranges
        )

    def publish(self, connection: Link, now_s: float, unix_s: float) -> int:
        """Send the receipts that are due, and return how many. Lost ones cost only a resend."""
        topics, self._due_now, sent = self._due_now, {}, 0
        for topic, due_s in self._due_s.items():
            if due_s > now_s:
                break
            topics[topic] = None
        for topic in topics:
            self._due_s.pop(topic, None)
            room = connection.most_bytes(back := topic + RECEIPTS)
            for payload in self._write(self._link(topic), unix_s, room):
                if connection.unsent < _MAX_UNSENT:
                    # A broker reports a denial only at QoS 1.
                    first = self._tried_on != connection.connects
                    sent += connection.publish(back, payload, int(first))
                    self._tried_on = connection.connects
        return sent

    def _link(self, topic: str) -> _Link:
        if (link := self._links.get(topic)) is None:
            if len(self._links) >= MAX_LINKS:
                del self._links[next(iter(self._links))]
            link = self._links[topic] = _Link()
        return link

    def _answer(self, topic: str, link: _Link, flags: int) -> None:
        """Send a receipt as soon as all that has come on a link is settled."""
        link.answer_flags = (link.answer_flags or 0) | flags
        if link.latest:
            link.latest.at_once = True
        else:
            self._due_now[topic] = None

    def _write(self, link: _Link, unix_s: float, room: int) -> Iterator[bytes]:
        most = max(min((room - receipts.HEAD_BYTES) // receipts.RANGE_BYTES, _MOST_NAMED), 1)
        listed, ranges, answer_flags = link.listed, link.ranges, link.answer_flags
        link.listed, link.ranges, link.answer_flags = [], [], None
        for at in range(0, len(listed), most):
            yield receipts.write_list(unix_s, self._flags, listed[at : at + most])
        for at in range(0, len(ranges) or answer_flags is not None, most):
            flags = self._flags | (answer_flags or 0 if at + most >= len(ranges) else 0)
            yield receipts.write_ranges(
                unix_s, flags, map(receipts.range_of, ranges[at : at + most])
            )


CALL = receipts.write_list(0, receipts.CALL)
"""What a far end tells its devices when it may have missed frames: it has connected, stopped or
been too busy. Each that is in a run then asks for its receipt."""
