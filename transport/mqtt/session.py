"""One MQTT connection, from CONNECT until the link ends.

Each session has a new paho client, so nothing queued or unacknowledged outlives its link, and no
topic alias does: what must arrive is resent from an outbox. Only the session's thread calls paho.
"""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from paho.mqtt.client import MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from thinwire.transport.credentials import Credentials
from thinwire.transport.link import OnMessage
from thinwire.transport.mqtt.limits import Limits
from thinwire.transport.mqtt.paho_internals import (
    CHUNK_BYTES,
    Alias,
    BufferedClient,
    BufferedSocket,
)

ANSWER_TIMEOUT_S = 30.0
CLOSE_TIMEOUT_S = 2.0
UNACKNOWLEDGED_S = 45
"""A link on which TCP has had no acknowledgement for this long is dead."""
_FILTERS_PER_PACKET = 8
"""AWS IoT Core takes no more."""
_NO_SUCH_VERSION = 0x84
_BAD_PASSWORD, _NOT_AUTHORIZED, _UNAVAILABLE, _BUSY = 0x86, 0x87, 0x88, 0x89


class Refused(Exception):
    """The broker answered, and said no."""


class OtherVersion(ConnectionError):
    """The broker does not speak the version of MQTT that was tried."""


class Request(NamedTuple):
    """What a client asks of every session."""

    subscriptions: Sequence[str]
    optional: Sequence[str]
    keepalive_s: int
    will: tuple[str, bytes] | None


class Session:
    """`publish`, `finish` and `drop` may be called from any thread, and the rest from one."""

    def __init__(
        self,
        link: socket.socket,
        url: str,
        credentials: Credentials,
        on_message: OnMessage,
        on_denial: Callable[[str, bool], None],
        version_5: bool,
    ) -> None:
        """`on_denial` is told why a message was refused, and whether the reason may soon pass."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_S * 1000)
        self._version_5 = version_5
        self.limits = Limits()
        self.was_answered = False
        """Whether the broker has accepted this version of MQTT."""
        self._url = url
        self._credentials = credentials
        self._on_message = on_message
        self._on_denial = on_denial
        self._socket = BufferedSocket(link)
        self._client = BufferedClient(self._socket, version_5)
        self._client.max_inflight_messages = 0
        self._client.on_connect = self._connected
        self._client.on_subscribe = self._subscribed
        self._client.on_message = self._received
        self._client.on_disconnect = self._disconnected
        self._queue: deque[tuple[str, bytes, int, bool]] = deque()
        self._buffered = 0
        self._aliases: dict[str, Alias] = {}
        self._optional: Sequence[str] = ()
        self._unacknowledged: dict[int, str] = {}
        self._subscribing: dict[int | None, Sequence[str]] = {}
        self._asleep = self._finishing = self._dropped = False
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._alarm, select.POLLIN)

    @property
    def unsent(self) -> int:
        """How many messages have not been written to the network yet."""
        return len(self._queue) + self._buffered

    @property
    def unacknowledged(self) -> int:
        """How many messages are unsent, or were sent at QoS 1 and have had no answer."""
        return self.unsent + len(self._unacknowledged)

    def publish(self, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        """Queue a message."""
        self._queue.append((topic, payload, qos, retain))
        if self._asleep:
            self._wake()

    def finish(self) -> None:
        """Make `serve` send what is queued and say goodbye."""
        self._finishing = True
        self._wake()

    def drop(self) -> None:
        """End the session at once."""
        self._dropped = True
        self._wake()

    def open(self, host: str, request: Request) -> None:
        """Log in and subscribe."""
        client, wanted = self._client, [*request.subscriptions, *request.optional]
        self._optional = request.optional
        if self._credentials.username:
            client.username_pw_set(self._credentials.username, self._credentials.password)
        if request.will:
            client.will_set(*request.will)
        client.connect(host, keepalive=request.keepalive_s)
        self._run_until(lambda: self.was_answered, ANSWER_TIMEOUT_S)
        for start in range(0, len(wanted), _FILTERS_PER_PACKET):
            filters = wanted[start : start + _FILTERS_PER_PACKET]
            _, packet_id = client.subscribe([(topic, 0) for topic in filters])
            self._subscribing[packet_id] = filters
        self._run_until(lambda: not self._subscribing, ANSWER_TIMEOUT_S + len(wanted) / 100)

    def serve(self) -> None:
        """Carry messages until `finish` is called. A link that ends raises OSError."""
        while not self._finishing:
            self._step()
        self._run_until(lambda: not self.unsent and not self._unacknowledged, CLOSE_TIMEOUT_S)
        self._client.disconnect()
        self._socket.flush()
        # Closing a socket with unread data resets it, and the broker would lose our last bytes.
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        with suppress(ConnectionError):
            while time.monotonic() < deadline:
                self._wait(0.1)

    def close(self) -> None:
        """Free the session's own sockets."""
        self._alarm.close()
        self._bell.close()

    def _wake(self) -> None:
        self._asleep = False
        with suppress(OSError):
            self._bell.send(b"\0")

    def _run_until(self, done: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not done():
            if time.monotonic() > deadline:
                raise TimeoutError("the broker does not answer")
            self._step()

    def _step(self) -> None:
        self._asleep = True
        self._wait(0 if self._can_send() else 1)
        self._asleep = False
        if self._dropped:
            raise ConnectionAbortedError("the link looked dead")
        if self._socket.pending():
            self._read()
        if not self._client.keep_alive():
            raise TimeoutError("the broker does not answer pings")
        while self._can_send():
            self._buffered += 1
            self._send(*self._queue.popleft())
        try:
            self._socket.flush()
        except OSError:
            # A broker that rejects our certificate hangs up, but its reason can still be read.
            self._socket.fill()
            raise
        if not self._socket.outgoing:
            self._buffered = 0

    def _send(self, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        """Write a message within the broker's limits, past which it would hang up."""
        limits, spelt = self.limits, ""
        if len(payload) > limits.most_bytes(topic):
            self._on_denial(
                f"too large: {self._url} takes packets of up to {limits.packet_bytes:,} bytes, and "
                f"a message on {topic} has {len(payload):,}. Raise the broker's limit.",
                False,
            )
            return
        if (alias := self._aliases.get(topic)) is None:
            spelt = topic
            if not retain and len(self._aliases) < limits.aliases:
                alias = self._aliases[topic] = Alias(len(self._aliases) + 1)
        qos = min(qos, limits.qos)
        packet_id = self._client.publish(spelt, payload, qos, retain and limits.retains, alias).mid
        if qos:
            self._unacknowledged[packet_id] = topic

    def _can_send(self) -> bool:
        if not self._queue or len(self._socket.outgoing) >= CHUNK_BYTES:
            return False
        return not self._queue[0][2] or len(self._unacknowledged) < self.limits.window

    def _wait(self, timeout_s: float) -> None:
        writing = select.POLLOUT if self._socket.outgoing else 0
        self._poll.register(self._socket, select.POLLIN | writing)
        for descriptor, events in self._poll.poll(timeout_s * 1000):
            if descriptor == self._alarm.fileno():
                self._alarm.recv(4096)
            elif events != select.POLLOUT:
                self._socket.fill()

    def _read(self) -> None:
        # With this callback set, paho builds two objects for each message that it sends at QoS 0.
        self._client.on_publish = self._acknowledged
        while self._socket.pending():
            if self._client.loop_read() or self._client.socket() is None:
                raise ConnectionResetError("the broker ended the session")
        self._client.on_publish = None

    def _connected(self, _: Any, __: Any, ___: Any, reason: ReasonCode, properties: Any) -> None:
        if reason.value == _NO_SUCH_VERSION:
            raise OtherVersion("the broker does not speak this version of MQTT")
        self.was_answered = True
        if reason.value in (_BAD_PASSWORD, _NOT_AUTHORIZED):
            raise Refused(self._credentials.login_refusal(self._url))
        if reason.value in (_UNAVAILABLE, _BUSY):
            raise ConnectionRefusedError(str(reason))
        if reason.is_failure:
            raise Refused(f"connection refused: {self._url} answered: {reason}.")
        if self._version_5:
            self.limits = Limits.announced(properties)

    def _disconnected(self, _: Any, __: Any, flags: Any, reason: ReasonCode, ___: Any) -> None:
        if flags.is_disconnect_packet_from_server and reason.is_failure:
            raise ConnectionResetError(f"the broker ended the session: {reason}")

    def _subscribed(
        self, _: Any, __: Any, packet_id: int, reasons: list[ReasonCode], ___: Any
    ) -> None:
        for topic, reason in zip(self._subscribing.pop(packet_id, ()), reasons, strict=False):
            if reason.is_failure and topic not in self._optional:
                raise Refused(self._denial("subscription", "read", topic, reason))

    def _acknowledged(self, _: Any, __: Any, packet_id: int, reason: ReasonCode, ___: Any) -> None:
        topic = self._unacknowledged.pop(packet_id, "")
        if reason.value == _NOT_AUTHORIZED:
            self._on_denial(self._denial("publish", "publish on", topic, reason), False)
        elif reason.is_failure:
            self._on_denial(
                f"publish failed: {self._url} answered a message on {topic} with: {reason}. "
                "Check the broker's quotas and its log.",
                True,
            )

    def _received(self, _: Any, __: Any, message: MQTTMessage) -> None:
        self._on_message(message.topic, bytes(message.payload), bool(message.retain))

    def _denial(self, what: str, verb: str, topic: str, reason: ReasonCode) -> str:
        return (
            f"{what} denied: {self._url} does not let {self._credentials.user} {verb} {topic} "
            f"({reason}). Use the credentials issued for this site and node, or change the "
            "broker's access rules."
        )
