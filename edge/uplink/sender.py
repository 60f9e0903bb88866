"""Sending an outbox over a link until every frame in it has a receipt.

Fresh frames go at once. Backlogs follow in order, links taking turns, and only a window of them
is on its way at any time, so they cannot queue up in front of fresh frames. A broker may lose
anything, so a frame with no receipt is sent again. A link on which no receipts come at all gets
only a few probes, which spares the network and leaves the window to the others. A receipt that
comes after that still counts, or a far end that is merely slow would confirm only the probes.

Once a receipt has shown that the far end takes runs, fresh frames go in runs, and rest without a
receipt until the run is full or there is a reason to ask. Anything amiss ends the run, and its
frames join the backlog, which always goes plain.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator

from thinwire.edge.uplink.flights import Flight, Flights
from thinwire.edge.uplink.outbox import Frame, Outbox
from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import frame_id, is_extended
from thinwire.runtime.counters import Counters
from thinwire.transport.link import Endpoint
from thinwire.transport.receipts import CALL, FULL, OUT_OF_STEP, TAKES_RUNS, Receipt, read_receipt
from thinwire.transport.runs import MOST_ADDED_BYTES, Run
from thinwire.transport.topics import RECEIPTS, Topics

MAX_WINDOW = 16_384
_LINK_WINDOW = 4 * FULL
_PROBES = 4
_BYTES_A_PLACE = 512
_RETRY_HELD_S = 300.0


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
        quiet_s: float = 0.0,
        prompt: bool = False,
        also: Collection[str] = (),
    ) -> None:
        """`links` are the topics, or filters for them, on which frames are sent.

        `quiet_s` is the longest usual time between a link's frames. With `prompt`, every frame is
        to be confirmed within `receipts_s`. Messages on the filters in `also` are put in `inbox`.
        """
        self._outbox, outbox.on_drop = outbox, self._forget
        self._counters = counters
        self._receipts_s, self._quiet_s, self._prompt = receipts_s, quiet_s, prompt
        self._patience_s = 2 * receipts_s + 2
        self._window = min(max(2 * _LINK_WINDOW, 2 * len(links)), MAX_WINDOW)
        self._receipts: deque[tuple[str, bytes]] = deque(maxlen=1 << 18)
        self.inbox: deque[tuple[str, bytes, bool]] = deque(maxlen=1 << 18)
        self._links: dict[str, Flights] = {}
        self._turns: dict[str, None] = {}
        """The links that may have a backlog and room for it."""
        self._unasked: dict[str, Flights] = {}
        """The links that have sent frames since they last asked for a receipt."""
        self._given_up: dict[tuple[str, bytes], Flight] = {}
        """By topic and identity, frames whose receipt is overdue, until they are sent again."""
        self._places = 0
        self._connects = 0
        self._check_s = self._confirmed_s = self._retry_held_s = 0.0
        self._silences = 0
        self._stalled: str | None = None
        self._holding: str | None = None
        self._clock_offset_s: float | None = None
        self.on_receipt: Callable[[float, float, int, int], None] | None = None
        """Given the time, its oldest frame's age, and the bytes that it confirms and leaves."""
        self.cut: Callable[[str, bytes, int], list[bytes]] = lambda topic, frame, most: [frame]
        """Cuts a frame into frames of at most so many bytes, or raises `BadData`."""
        self._calls = {Topics(it.partition("/")[0]).calls for it in links if it.count("/") == 2}
        self.connection = broker.connect(
            [*(link + RECEIPTS for link in links), *also],
            self._arrive,
            keepalive_s,
            optional=sorted(self._calls),
        )

    def close(self) -> None:
        self.connection.close()

    @property
    def has_mail(self) -> bool:
        """Whether anything has arrived that is not yet taken in."""
        return bool(self._receipts or self.inbox)

    @property
    def is_in_runs(self) -> bool:
        """Whether frames of a run lack their receipt, which the far end would give if asked."""
        return self.connection.connected and any(it.numbered for it in self._links.values())

    def unix_time(self, now_s: float) -> float | None:
        """The time by the far end's clock at monotonic `now_s`, once a receipt has told it."""
        return None if self._clock_offset_s is None else now_s + self._clock_offset_s

    def is_flowing(self, since_s: float) -> bool:
        """Whether it is connected, and has not been without receipts since before a time."""
        if not self.connection.connected or self._confirmed_s > since_s:
            return self.connection.connected
        links = self._links.values()
        return not any(it.stalls or (it.awaited and it.progress_s < since_s) for it in links)

    def send(self, fresh: Iterable[Frame], now_s: float, *, finishing: bool = False) -> None:
        """Send `fresh` frames, and do whatever else is due. `finishing` wants receipts at once."""
        connection = self.connection
        while self._receipts:
            self._hear(*self._receipts.popleft(), now_s)
        self._report()
        if not connection.connected:
            return
        if connection.connects != self._connects:
            self._connects, self._places, self._unasked = connection.connects, 0, {}
            stalls, self._links = {it: link.stalls for it, link in self._links.items()}, {}
            for topic, count in stalls.items():
                self._link(topic).stalls = count
            self._turns = dict.fromkeys(self._outbox.topics())
        if now_s >= self._check_s:
            self._give_up_waiting(now_s)

        for frame in fresh:
            link = self._link(frame.topic)
            if link.flying < 2 * _LINK_WINDOW and connection.unsent < MAX_WINDOW:
                if link.fresh_s is not None and now_s > link.fresh_s:
                    link.pace_s = now_s - link.fresh_s
                link.fresh_s = now_s
                self._publish(link, frame, now_s, 0)
                if link.flying >= self._outbox.waiting(link.topic):
                    link.sent_to = frame.number
        self._turns.update(self._outbox.take_grown())
        while self._turns and max(self._places, connection.unsent) + FULL <= self._window:
            del self._turns[topic := next(iter(self._turns))]
            self._send_backlog(self._link(topic), now_s)
        if finishing:
            for link in [it for it in self._unasked.values() if it.flying]:
                self._ask(link, now_s)

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if topic.endswith(RECEIPTS):
            self._receipts.append((topic, payload))
        else:
            self.inbox.append((topic, payload, retained))

    def _link(self, topic: str) -> Flights:
        if (link := self._links.get(topic)) is None:
            most_bytes = self.connection.most_bytes(topic) - MOST_ADDED_BYTES
            link = self._links[topic] = Flights(topic, most_bytes)
        return link

    @property
    def _is_crowded(self) -> bool:
        """Frames that have long arrived must not be what fills the outbox."""
        return bool(self._outbox.size > self._outbox.limit_bytes // 4)

    def _send_backlog(self, link: Flights, now_s: float) -> None:
        window = _PROBES if link.stalls else _LINK_WINDOW
        if link.flying >= self._outbox.waiting(link.topic) or link.places >= window:
            return
        for frame in self._outbox.after(link.topic, link.sent_to, FULL):
            self._publish(link, frame, now_s, 1 + len(frame.payload) // _BYTES_A_PLACE)
            link.sent_to = frame.number
            self._turns[link.topic] = None
            if link.places >= window:
                return

    def _publish(self, link: Flights, frame: Frame, now_s: float, places: int) -> None:
        message, identity = frame.payload, frame_id(frame.payload)
        self._given_up.pop((link.topic, identity), None)
        if flight := link.find(identity):
            if frame not in flight.frames:
                flight.frames.append(frame)
                link.flying += 1
            return
        if len(message) > link.most_bytes and self._replace_by_pieces(link, frame):
            return
        flight = Flight([frame], now_s, places)
        if link.takes_runs and not (places or link.stalls or now_s < link.plain_until_s):
            prompt, link.in_doubt = self._prompt or link.in_doubt or self._is_crowded, False
            message = link.run.shorten(message, prompt)
            link.numbered.append(identity)
            link.resting[identity] = flight
            if prompt or not link.run.place:
                link.await_all(now_s)
        else:
            if not link.awaited:
                link.progress_s = now_s
            link.awaited[identity] = flight
        link.flying += 1
        link.places += places
        self._places += places
        self._unasked[link.topic] = link
        # A broker says that it denies a topic only at QoS 1, so each one's first frame goes so.
        self.connection.publish(frame.topic, message, int(not link.tried))
        link.tried = True
        self._counters.counts["frames_sent"] += 1
        self._counters.counts["payload_bytes_sent"] += len(frame.payload)

    def _replace_by_pieces(self, link: Flights, frame: Frame) -> bool:
        """A frame that cannot be cut stays, and the connection says that it is too large."""
        try:
            pieces = self.cut(frame.topic, frame.payload, link.most_bytes)
        except BadData as error:
            self._counters.warn(error.cause, f"{frame.topic}: {error}")
            return False
        if pieces == [frame.payload]:
            return False
        self._outbox.remove(frame)
        self._outbox.add(frame.topic, pieces)
        return True

    def _ask(self, link: Flights, now_s: float) -> None:
        """Have the far end confirm at once all that it has, if it knows how."""
        if link.takes_runs and now_s >= link.plain_until_s:
            self._unasked.pop(link.topic, None)
            link.await_all(now_s)
            self.connection.publish(link.topic, link.run.ask())

    def _land(self, link: Flights, identity: bytes) -> Flight:
        flight = link.awaited.pop(identity, None) or link.resting.pop(identity)
        link.flying -= len(flight.frames)
        link.places -= flight.places
        self._places -= flight.places
        self._turns[link.topic] = None
        return flight

    def _send_again(self, link: Flights, ids: Iterable[bytes]) -> None:
        for identity in filter(link.find, ids):
            link.sent_to = min(link.sent_to, min(self._land(link, identity).frames).number - 1)

    def _end_run(self, link: Flights) -> None:
        self._send_again(link, link.numbered)
        link.run, link.numbered = Run(), []

    def _forget(self, frame: Frame) -> None:
        """Stop waiting for a frame that the outbox has dropped."""
        self._given_up.pop((frame.topic, identity := frame_id(frame.payload)), None)
        if link := self._links.get(frame.topic):
            self._send_again(link, [identity])

    def _hear(self, topic: str, payload: bytes, now_s: float) -> None:
        try:
            receipt = read_receipt(payload)
        except BadData as error:
            self._counters.set_aside(error.cause, topic, str(error))
            return
        if topic in self._calls:
            links = [link for it, link in self._links.items() if it.count("/") == 2]
        else:
            links = [link] if (link := self._links.get(topic.removesuffix(RECEIPTS))) else []
        flags = receipt.flags or 0
        for link in links:
            if link.held and receipt.flags is not None:
                link.sent_to, link.held, self._turns[link.topic] = 0, None, None
            if flags & CALL:
                link.in_doubt = True
                if link.numbered:
                    self._ask(link, now_s)
                continue
            self._confirm(link, receipt, now_s)
            if link.takes_runs and not flags & TAKES_RUNS:
                # Two bridges of different kinds may be running, as during an upgrade.
                link.plain_until_s = now_s + 10 * self._patience_s
            link.takes_runs, link.in_doubt = bool(flags & TAKES_RUNS), False
            if flags & OUT_OF_STEP or not link.takes_runs:
                self._end_run(link)

    def _confirm(self, link: Flights, receipt: Receipt, now_s: float) -> None:
        sent_s, size = [], self._outbox.size
        for named in receipt.ranges:
            ids, passed = link.named_by(named) if receipt.version > 1 else ([named.first], [])
            self._send_again(link, passed)
            for flight in self._answered(link, ids):
                sent_s.append(flight.sent_s)
                if receipt.version == 1 and is_extended(flight.frames[0].payload):
                    # Release 0.1.0 confirms these, and then drops them.
                    link.held = min(*flight.frames, link.held or flight.frames[0])
                    continue
                for frame in flight.frames:
                    self._outbox.remove(frame)
                self._counters.counts["frames_confirmed"] += len(flight.frames)
        if not sent_s:
            return
        link.overtaken_s = max(link.overtaken_s, *sent_s)
        link.progress_s = self._confirmed_s = now_s
        link.stalls = self._silences = 0
        if receipt.unix_s:
            self._clock_offset_s = receipt.unix_s - now_s
        if self.on_receipt:
            left = self._outbox.size
            self.on_receipt(now_s, now_s - min(sent_s), size - left, left)

    def _answered(self, link: Flights, ids: Iterable[bytes]) -> Iterator[Flight]:
        for identity in ids:
            if link.find(identity):
                yield self._land(link, identity)
            elif flight := self._given_up.pop((link.topic, identity), None):
                self._turns[link.topic] = None
                yield flight

    def _give_up_waiting(self, now_s: float) -> None:
        patience_s, crowded = self._patience_s, self._is_crowded
        self._check_s = now_s + max(patience_s / 20, 1e-5 * len(self._links))
        self._stalled, self._holding, silences = None, None, 0
        if retry_held := now_s >= self._retry_held_s:
            self._retry_held_s = now_s + _RETRY_HELD_S
        for link in self._links.values():
            if link.held:
                self._holding = link.topic
                if retry_held:
                    self._publish(link, link.held, now_s, 1)
            # A loss shows when the next frame arrives, so ask if that frame is overdue.
            overdue_s = 2 * max(self._quiet_s, link.pace_s) + self._receipts_s
            if link.resting and (crowded or now_s - (link.fresh_s or 0) > overdue_s):
                self._ask(link, now_s)
            if link.awaited:
                silences = max(silences, self._time_out(link, now_s))
        # The connection itself may be dead. Try a new one after 4, 8, 16... stalls with no receipt.
        if silences > self._silences and self._confirmed_s < now_s - patience_s:
            self._silences = silences
            if silences >= 4 and silences.bit_count() == 1:
                self.connection.reconnect()

    def _time_out(self, link: Flights, now_s: float) -> int:
        """Give up on a link's overdue frames. If it has stalled again, return how often."""
        patience_s = self._patience_s
        # On a slow network, one link's frames may only be waiting behind another's.
        lenience = 1 + link.stalls // 4 + (self._confirmed_s > now_s - patience_s)
        if stalled := now_s - link.progress_s > patience_s * min(lenience, 4):
            link.progress_s, link.stalls = now_s, link.stalls + 1
        if link.stalls:
            self._stalled = link.topic
        # An old frame may still be queued. It is lost once a later one is through.
        while link.awaited:
            identity, flight = next(iter(link.awaited.items()))
            overdue = now_s - flight.sent_s > patience_s
            if not overdue or not (stalled or flight.sent_s <= link.overtaken_s):
                break
            self._send_again(link, [identity])
            if len(self._given_up) < MAX_WINDOW:
                self._given_up[link.topic, identity] = flight
            self._counters.counts["frames_unconfirmed_in_time"] += 1
        if stalled:
            self._end_run(link)
        return link.stalls if stalled else 0

    def _report(self) -> None:
        counters, problem = self._counters, self.connection.trouble
        if problem is None and self._stalled:
            problem = f"no receipts come for {self._stalled}. Is its bridge or gateway running?"
            counters.warn("receipts", problem)
        elif problem is None and self._holding:
            problem = (
                f"the bridge or gateway of {self._holding} runs thinwire 0.1.0, which drops some "
                "of these frames. They wait in the outbox until you upgrade it."
            )
            counters.warn("receipts", problem)
        counters.problem("uplink", problem)
        counters.levels["outbox_frames"] = self._outbox.frames
        counters.levels["outbox_bytes"] = self._outbox.size
