"""What the bridge knows of one LoRaWAN device: its bundle and its safe ticks.

- A frame with a short check is believed only under a hello that no frame has contradicted.
- A tick is reported safe only once its frame is confirmed, or the device has said that it has none.
- All of it may be forgotten at any time. The device is then asked for a hello, and sends again.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import frame_id, peek
from thinwire.transport.lorawan import messages
from thinwire.transport.lorawan.messages import Hello, Message

_MOST_PENDING = 256
_MOST_EDGES = 2048


class Ledger:
    """`take` each uplink, `settle` each frame once it is safe, and then ask for a `receipt`."""

    def __init__(self) -> None:
        self.hello: Hello | None = None
        self._is_trusted = self._wants_hello = self._is_recovering = False
        self._pending: dict[bytes, tuple[int, int]] = {}
        self._edges: list[int] = []
        """Where stretches of safe ticks start and stop, in turn."""
        self._uplinks_since = 1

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

    @property
    def is_urgent(self) -> bool:
        """Whether the device's frames are refused, or were, until it has a receipt."""
        # A downlink waits for the next uplink, so only the one after can show its effect.
        return (self._wants_hello or self._is_recovering) and self._uplinks_since > 1

    def receipt(self) -> Message:
        """Return a receipt, and take it to be sent."""
        self._uplinks_since, self._is_recovering = 0, False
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
