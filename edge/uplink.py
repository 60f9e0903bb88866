"""Sending an outbox over MQTT until every frame in it has a receipt.

Fresh frames go at once. The backlog follows in order, and only a window of it is on its way at
any time, so it cannot queue up in front of fresh ones. A broker may lose anything, so a frame
with no receipt is sent again. While no receipts come at all, only a few are, to spare the link.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from thinwire.edge.mqtt import MqttBroker, MqttConnection
from thinwire.edge.outbox import Frame, Outbox
from thinwire.edge.receipts import FULL, read_receipt
from thinwire.edge.tally import Tally
from thinwire.edge.topics import RECEIPTS
from thinwire.operators.errors import BadData
from thinwire.operators.frames import frame_id

MAX_WINDOW = 16_384
_PROBES = 4
_BYTES_A_PLACE = 512


@dataclass(slots=True)
class _Flight:
    frames: list[Frame]
    """Frames with the same bytes share an identity, and one receipt does for them all."""
    sent_s: float

    @property
    def places(self) -> int:
        return 1 + len(self.frames[0].payload) // _BYTES_A_PLACE


class Uplink:
    """One connection that serves any number of links."""

    def __init__(
        self,
        broker: MqttBroker,
        links: Collection[str],
        outbox: Outbox,
        tally: Tally,
        *,
        receipts_s: float,
        keepalive_s: int,
        also: Collection[str] = (),
    ) -> None:
        """`links` are the topics on which frames are sent. A filter stands for several.

        Messages on the filters in `also` are put in `inbox`.
        """
        self._outbox = outbox
        self._tally = tally
        self._patience_s = 2 * receipts_s + 2
        topics = sum(16 if "+" in link else 1 for link in links)
        self._window = min(FULL * max(2 * topics, 4), MAX_WINDOW)
        self._receipts: deque[tuple[str, bytes]] = deque(maxlen=MAX_WINDOW)
        self.inbox: deque[tuple[str, bytes, bool]] = deque(maxlen=1 << 18)
        self._flights: dict[tuple[str, bytes], _Flight] = {}
        self._places = 0
        self._sent_to = 0
        """Every frame up to this number is on its way or gone."""
        self._generation = 0
        self._tried: set[str] = set()
        self._progress_s = 0.0
        self._overtaken_s = 0.0
        """When the latest of the confirmed frames was sent."""
        self._stalls = 0
        self._clock_offset_s: float | None = None
        self.connection = MqttConnection(
            broker,
            subscriptions=[*(link + RECEIPTS for link in links), *also],
            on_message=self._arrive,
            keepalive_s=keepalive_s,
        )

    def close(self) -> None:
        self.connection.close()

    def unix_time(self, now_s: float) -> float | None:
        """The time by the far end's clock at monotonic `now_s`, once a receipt has told it."""
        return None if self._clock_offset_s is None else now_s + self._clock_offset_s

    def send(self, fresh: Iterable[Frame], now_s: float) -> None:
        """Send `fresh` frames, and do whatever else is due."""
        connection = self.connection
        while self._receipts:
            self._confirm(*self._receipts.popleft(), now_s)
        self._report()
        if not connection.connected:
            return
        if connection.generation != self._generation:
            self._generation = connection.generation
            self._flights.clear()
            self._tried.clear()
            self._places = self._sent_to = 0
        if not self._flights:
            self._progress_s = now_s
        self._give_up_waiting(now_s)

        for frame in fresh:
            if self._places >= 2 * self._window or connection.unsent >= 2 * self._window:
                break
            self._publish(frame, now_s)
            self._sent_to += frame.number == self._sent_to + 1
        window = _PROBES if self._stalls else self._window
        while self._sent_to < self._outbox.newest and max(self._places, connection.unsent) < window:
            backlog = self._outbox.after(self._sent_to, min(window - self._places, FULL))
            for frame in backlog:
                self._publish(frame, now_s)
            self._sent_to = backlog[-1].number if backlog else self._outbox.newest

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if topic.endswith(RECEIPTS):
            self._receipts.append((topic, payload))
        else:
            self.inbox.append((topic, payload, retained))

    def _publish(self, frame: Frame, now_s: float) -> None:
        key = (frame.topic, frame_id(frame.payload))
        if flight := self._flights.get(key):
            if frame not in flight.frames:
                flight.frames.append(frame)
            return
        flight = self._flights[key] = _Flight([frame], now_s)
        self._places += flight.places
        # A broker says that it denies a topic only at QoS 1, so each one's first frame goes so.
        self.connection.publish(frame.topic, frame.payload, int(frame.topic not in self._tried))
        self._tried.add(frame.topic)
        self._tally.counts["frames_sent"] += 1
        self._tally.counts["payload_bytes_sent"] += len(frame.payload)

    def _confirm(self, topic: str, receipt: bytes, now_s: float) -> None:
        try:
            unix_s, ids = read_receipt(receipt)
        except BadData as error:
            self._tally.set_aside(error.cause, topic, str(error))
            return
        link = topic.removesuffix(RECEIPTS)
        for identity in ids:
            if flight := self._flights.pop((link, identity), None):
                for frame in flight.frames:
                    self._outbox.remove(frame)
                self._places -= flight.places
                self._tally.counts["frames_confirmed"] += len(flight.frames)
                self._overtaken_s = max(self._overtaken_s, flight.sent_s)
                self._progress_s, self._stalls = now_s, 0
                if unix_s:
                    self._clock_offset_s = unix_s - now_s

    def _give_up_waiting(self, now_s: float) -> None:
        stalled = now_s - self._progress_s > self._patience_s * min(1 + self._stalls, 4)
        if stalled:
            self._progress_s = now_s
            self._stalls += 1
            # The link itself may be dead. Try a new one after 2, 4, 8... stalls.
            if self._stalls > 1 and self._stalls.bit_count() == 1:
                self.connection.reconnect()
        # On a slow link an old frame may still be queued. It is lost once a later one is through.
        lost = []
        for key, flight in self._flights.items():
            overdue = now_s - flight.sent_s > self._patience_s
            if not overdue or not (stalled or flight.sent_s <= self._overtaken_s):
                break
            lost.append(key)
        for key in lost:
            flight = self._flights.pop(key)
            self._places -= flight.places
            self._sent_to = min(self._sent_to, min(flight.frames).number - 1)
        self._tally.counts["frames_unconfirmed_in_time"] += len(lost)

    def _report(self) -> None:
        tally, problem = self._tally, self.connection.trouble
        if problem is None and self._stalls:
            problem = "frames are sent but no receipts come back. Is the bridge or gateway running?"
            tally.warn("receipts", problem)
        tally.problem("uplink", problem)
        tally.levels["outbox_frames"] = self._outbox.frames
        tally.levels["outbox_bytes"] = self._outbox.size
