"""What the bridge knows of one LoRaWAN device: its bundle, its safe ticks and its downlinks.

- A frame with a short check is believed only under a hello that no frame has contradicted.
- A tick is reported safe only once its frame is confirmed, or the device has said that it has none.
- All of it may be forgotten at any time. The device is then asked for a hello, and sends again.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from itertools import pairwise
from math import inf

from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import frame_id, peek
from thinwire.transport.lorawan import messages
from thinwire.transport.lorawan.messages import Hello, Message

DAY_S = 86_400
DOWNLINKS_A_DAY = 10
_MOST_PENDING = 256
_MOST_EDGES = 2048


def routine_downlinks(a_day: int) -> int:
    """Return how many of a day's downlinks go at even intervals. The rest are for recovery."""
    return a_day - min(a_day // 4, 2)


class Ledger:
    """`take` each uplink, `settle` each frame once it is safe, and then ask for a `receipt`."""

    def __init__(self, downlinks_a_day: int = DOWNLINKS_A_DAY) -> None:
        self.hello: Hello | None = None
        self._is_trusted = self._wants_hello = self._is_recovering = False
        self._pending: dict[bytes, tuple[int, int]] = {}
        self._edges: list[int] = []
        """Where stretches of safe ticks start and stop, in turn."""
        routine = routine_downlinks(downlinks_a_day)
        self._interval_s, self._sent_s = DAY_S / routine, -inf
        self._early_s = deque([-inf] * (downlinks_a_day - routine))
        self._uplinks_since = 0

    def take(self, message: Message) -> bytes | None:
        """Return the whole frame in an uplink, or None for a hello. Raises `BadData`."""
        self._uplinks_since += 1
        if message.port in messages.HELLO_PORTS:
            self._greet(messages.read_hello(message))
            return None
        is_long = messages.is_long(message.port)
        try:
            if self.hello is None or not (self._is_trusted or is_long):
                raise BadData("no hello", "the device is asked for its bundle, and to send again")
            frame, gap = messages.restore(message, self.hello)
        except BadData:
            self._is_trusted, self._wants_hello = False, True
            raise
        header = peek(frame)
        self._pending[frame_id(frame)] = header.start - gap, header.stop
        if len(self._pending) > _MOST_PENDING:
            del self._pending[next(iter(self._pending))]
        return frame

    def settle(self, identity: bytes) -> None:
        """Note that a frame is safe."""
        if span := self._pending.pop(identity, None):
            start, stop = span
            first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[first:last] = [start] * (1 - first % 2) + [stop] * (1 - last % 2)
            del self._edges[_MOST_EDGES:]

    def receipt(self, now_s: float) -> Message | None:
        """Return a receipt if the budget has one for now, and count it as sent."""
        if now_s - self._sent_s < self._interval_s:
            # A downlink waits for the next uplink, so only the one after can show its effect.
            is_urgent = (self._wants_hello or self._is_recovering) and self._uplinks_since > 1
            if not (is_urgent and self._early_s and now_s - self._early_s[0] >= DAY_S):
                return None
            self._early_s.popleft()
            self._early_s.append(now_s)
        self._sent_s, self._uplinks_since, self._is_recovering = now_s, 0, False
        return messages.write_receipt(self.hello, self._lengths(), self._wants_hello)

    def _greet(self, hello: Hello) -> None:
        before, base = self.hello, hello.tick
        if before and (
            (before.seed, before.turn) != (hello.seed, hello.turn) or base < before.tick
        ):
            self._pending, self._edges = {}, []
        passed = bisect_right(self._edges, base)
        self._edges[:passed] = [base] * (passed % 2)
        # What was refused meanwhile shows as a hole once a later frame is safe.
        self._is_recovering |= self._wants_hello
        self.hello, self._is_trusted, self._wants_hello = hello, True, False

    def _lengths(self) -> list[int]:
        if self.hello is None:
            return []
        base = self.hello.tick
        passed = bisect_right(self._edges, base)
        edges = [base] * (2 - passed % 2) + self._edges[passed:]
        return [stop - start for start, stop in pairwise(edges)]
