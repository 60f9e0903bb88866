"""Sending an outbox over a link until every frame in it has a receipt.

Fresh frames go at once. Backlogs follow in order, links taking turns, and only a window of them
is on its way at any time, so they cannot queue up in front of fresh frames. A broker may lose
anything, so a frame with no receipt is sent again. A link on which no receipts come at all gets
only a few probes, which spares the network and leaves the window to the others.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from thinwire.edge.uplink.outbox import Frame, Outbox
from thinwire.operators.errors import BadData
from thinwire.operators.frames.format import frame_id
from thinwire.runtime.counters import Counters
from thinwire.transport.link import Endpoint
from thinwire.transport.receipts import FULL, read_receipt
from thinwire.transport.topics import RECEIPTS

MAX_WINDOW = 16_384
_LINK_WINDOW = 4 * FULL
_PROBES = 4
_BYTES_A_PLACE = 512


@dataclass(slots=True)
class _Flight:
    frames: list[Frame]
    """Frames with the same bytes share an identity, and one receipt does for them all."""
    sent_s: float
    places: int
    """What it takes of the window: nothing, if it was fresh."""


@dataclass(slots=True)
class _Link:
    topic: str
    flights: dict[bytes, _Flight] = field(default_factory=dict)
    flying: int = 0
    places: int = 0
    sent_to: int = 0
    """Every frame up to this number is on its way or gone."""
    progress_s: float = 0.0
    overtaken_s: float = 0.0
    """When the latest of the confirmed frames was sent."""
    stalls: int = 0
    tried: bool = False


class Uplink:
    """One connection that serves any number of links."""

    def __init__(
        self,
        broker: Endpoint,
        links: Collection[str],
        outbox: Outbox,
        counters: Counters,
        *,
        receipts_s: float,
        keepalive_s: int,
        also: Collection[str] = (),
    ) -> None:
        """`links` are the topics, or filters for them, on which frames are sent.

        Messages on the filters in `also` are put in `inbox`.
        """
        self._outbox, outbox.on_drop = outbox, self._forget
        self._counters = counters
        self._patience_s = 2 * receipts_s + 2
        self._window = min(max(2 * _LINK_WINDOW, 2 * len(links)), MAX_WINDOW)
        self._receipts: deque[tuple[str, bytes]] = deque(maxlen=1 << 18)
        self.inbox: deque[tuple[str, bytes, bool]] = deque(maxlen=1 << 18)
        self._links: dict[str, _Link] = {}
        self._turns: dict[str, None] = {}
        """The links that may have a backlog and room for it."""
        self._places = 0
        self._connects = 0
        self._check_s = self._confirmed_s = 0.0
        self._silences = 0
        self._stalled: str | None = None
        self._clock_offset_s: float | None = None
        self.on_receipt: Callable[[float, float, int, int], None] | None = None
        """Given the time, its oldest frame's age, and the bytes that it confirms and leaves."""
        self.connection = broker.connect(
            [*(link + RECEIPTS for link in links), *also], self._arrive, keepalive_s
        )

    def close(self) -> None:
        self.connection.close()

    @property
    def has_mail(self) -> bool:
        """Whether anything has arrived that is not yet taken in."""
        return bool(self._receipts or self.inbox)

    def unix_time(self, now_s: float) -> float | None:
        """The time by the far end's clock at monotonic `now_s`, once a receipt has told it."""
        return None if self._clock_offset_s is None else now_s + self._clock_offset_s

    def is_flowing(self, since_s: float) -> bool:
        """Whether it is connected, and has not been without receipts since before a time."""
        if not self.connection.connected or self._confirmed_s > since_s:
            return self.connection.connected
        links = self._links.values()
        return not any(it.stalls or (it.flights and it.progress_s < since_s) for it in links)

    def send(self, fresh: Iterable[Frame], now_s: float) -> None:
        """Send `fresh` frames, and do whatever else is due."""
        connection = self.connection
        while self._receipts:
            self._confirm(*self._receipts.popleft(), now_s)
        self._report()
        if not connection.connected:
            return
        if connection.connects != self._connects:
            self._connects, self._places = connection.connects, 0
            self._links = {it: _Link(it, stalls=link.stalls) for it, link in self._links.items()}
            self._turns = dict.fromkeys(self._outbox.topics())
        if now_s >= self._check_s:
            self._give_up_waiting(now_s)

        for frame in fresh:
            link = self._link(frame.topic)
            if link.flying < 2 * _LINK_WINDOW and connection.unsent < MAX_WINDOW:
                self._publish(link, frame, now_s, 0)
                if link.flying >= self._outbox.waiting(link.topic):
                    link.sent_to = frame.number
        self._turns.update(self._outbox.take_grown())
        while self._turns and max(self._places, connection.unsent) + FULL <= self._window:
            del self._turns[topic := next(iter(self._turns))]
            self._send_backlog(self._link(topic), now_s)

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if topic.endswith(RECEIPTS):
            self._receipts.append((topic, payload))
        else:
            self.inbox.append((topic, payload, retained))

    def _link(self, topic: str) -> _Link:
        return self._links.get(topic) or self._links.setdefault(topic, _Link(topic))

    def _send_backlog(self, link: _Link, now_s: float) -> None:
        window = _PROBES if link.stalls else _LINK_WINDOW
        if link.flying >= self._outbox.waiting(link.topic) or link.places >= window:
            return
        for frame in self._outbox.after(link.topic, link.sent_to, FULL):
            self._publish(link, frame, now_s, 1 + len(frame.payload) // _BYTES_A_PLACE)
            link.sent_to = frame.number
            self._turns[link.topic] = None
            if link.places >= window:
                return

    def _publish(self, link: _Link, frame: Frame, now_s: float, places: int) -> None:
        identity = frame_id(frame.payload)
        if flight := link.flights.get(identity):
            if frame not in flight.frames:
                flight.frames.append(frame)
                link.flying += 1
            return
        if not link.flights:
            link.progress_s = now_s
        link.flights[identity] = _Flight([frame], now_s, places)
        link.flying += 1
        link.places += places
        self._places += places
        # A broker says that it denies a topic only at QoS 1, so each one's first frame goes so.
        self.connection.publish(frame.topic, frame.payload, int(not link.tried))
        link.tried = True
        self._counters.counts["frames_sent"] += 1
        self._counters.counts["payload_bytes_sent"] += len(frame.payload)

    def _land(self, link: _Link, identity: bytes) -> _Flight:
        flight = link.flights.pop(identity)
        link.flying -= len(flight.frames)
        link.places -= flight.places
        self._places -= flight.places
        self._turns[link.topic] = None
        return flight

    def _forget(self, frame: Frame) -> None:
        """Stop waiting for a frame that the outbox has dropped."""
        link, identity = self._links.get(frame.topic), frame_id(frame.payload)
        if link and identity in link.flights:
            link.sent_to = min(link.sent_to, min(self._land(link, identity).frames).number - 1)

    def _confirm(self, topic: str, receipt: bytes, now_s: float) -> None:
        try:
            unix_s, ids = read_receipt(receipt)
        except BadData as error:
            self._counters.set_aside(error.cause, topic, str(error))
            return
        link = self._links.get(topic.removesuffix(RECEIPTS))
        sent_s, size = [], self._outbox.size
        for identity in ids:
            if link and identity in link.flights:
                flight = self._land(link, identity)
                sent_s.append(flight.sent_s)
                for frame in flight.frames:
                    self._outbox.remove(frame)
                self._counters.counts["frames_confirmed"] += len(flight.frames)
                link.overtaken_s = max(link.overtaken_s, flight.sent_s)
                link.progress_s = self._confirmed_s = now_s
                link.stalls = self._silences = 0
                if unix_s:
                    self._clock_offset_s = unix_s - now_s
        if sent_s and self.on_receipt:
            left = self._outbox.size
            self.on_receipt(now_s, now_s - min(sent_s), size - left, left)

    def _give_up_waiting(self, now_s: float) -> None:
        patience_s = self._patience_s
        self._check_s = now_s + max(patience_s / 20, 1e-5 * len(self._links))
        self._stalled, silences = None, 0
        for link in self._links.values():
            if not link.flights:
                continue
            # On a slow network, one link's frames may only be waiting behind another's.
            lenience = 1 + link.stalls // 4 + (self._confirmed_s > now_s - patience_s)
            stalled = now_s - link.progress_s > patience_s * min(lenience, 4)
            if stalled:
                link.progress_s, link.stalls = now_s, link.stalls + 1
                silences = max(silences, link.stalls)
            if link.stalls:
                self._stalled = link.topic
            # An old frame may still be queued. It is lost once a later one is through.
            while link.flights:
                identity, flight = next(iter(link.flights.items()))
                overdue = now_s - flight.sent_s > patience_s
                if not overdue or not (stalled or flight.sent_s <= link.overtaken_s):
                    break
                link.sent_to = min(link.sent_to, min(self._land(link, identity).frames).number - 1)
                self._counters.counts["frames_unconfirmed_in_time"] += 1
        # The connection itself may be dead. Try a new one after 4, 8, 16... stalls with no receipt.
        if silences > self._silences and self._confirmed_s < now_s - patience_s:
            self._silences = silences
            if silences >= 4 and silences.bit_count() == 1:
                self.connection.reconnect()

    def _report(self) -> None:
        counters, problem = self._counters, self.connection.trouble
        if problem is None and self._stalled:
            problem = f"no receipts come for {self._stalled}. Is its bridge or gateway running?"
            counters.warn("receipts", problem)
        counters.problem("uplink", problem)
        counters.levels["outbox_frames"] = self._outbox.frames
        counters.levels["outbox_bytes"] = self._outbox.size
