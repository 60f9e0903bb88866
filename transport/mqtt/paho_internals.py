"""A buffered socket for paho, and rarer pings, by private names. Check before raising the cap.

By itself paho makes a system call for each message that it sends and four for each that it
receives. Every call gives up the interpreter lock, and beside a busy thread it takes 5 ms to get
it back. With buffers a burst costs one call, and frames sent together share one TCP segment and
one TLS record.
"""

import io
import socket
import ssl
import time
import uuid
from typing import Any

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.properties import Properties

CHUNK_BYTES = 1 << 18
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class BufferedSocket:
    """Stands between paho and a socket. Only `fill` and `flush` touch the network."""

    def __init__(self, raw: socket.socket) -> None:
        raw.setblocking(False)
        self._raw = raw
        self._incoming = io.BytesIO()
        self._incoming_bytes = 0
        self.outgoing = bytearray()
        self.sent_s = time.monotonic()

    def fill(self) -> None:
        """Read what has arrived. Call it only when paho has taken all of the last read."""
        try:
            # This is more than a TLS record, so nothing decrypted stays hidden from `poll`.
            data = self._raw.recv(CHUNK_BYTES)
        except _WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError("the broker closed the connection")
        self._incoming = io.BytesIO(data)
        self._incoming_bytes = len(data)

    def flush(self) -> None:
        """Write as much as the network takes."""
        try:
            while self.outgoing:
                del self.outgoing[: self._raw.send(self.outgoing)]
        except _WOULD_BLOCK:
            pass

    def pending(self) -> int:
        return self._incoming_bytes - self._incoming.tell()

    def recv(self, size: int) -> bytes:
        if data := self._incoming.read(size):
            return data
        raise BlockingIOError

    def send(self, data: bytes) -> int:
        self.outgoing += data
        self.sent_s = time.monotonic()
        return len(data)

    def fileno(self) -> int:
        return self._raw.fileno()

    def setblocking(self, flag: bool) -> None:
        """Nothing here blocks."""

    def close(self) -> None:
        """The socket's owner closes it, once the last bytes are out."""


class Alias(Properties):
    """The properties of a message with a topic alias. paho's own are slow to pack."""

    def __init__(self, number: int) -> None:
        self.__dict__["_packed"] = b"\x03\x23" + number.to_bytes(2)

    def pack(self) -> Any:
        return self.__dict__["_packed"]


class BufferedClient(Client):
    """A paho client for the life of one connected socket."""

    def __init__(self, buffered: BufferedSocket, version_5: bool) -> None:
        # 23 letters and digits is the longest identifier that every broker must accept.
        client_id = f"tw{uuid.uuid4().hex[:21]}"
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=MQTTv5 if version_5 else MQTTv311,
            reconnect_on_failure=False,
        )
        self._buffered = buffered

    def keep_alive(self) -> bool:
        """Ping if nothing has been sent for the keepalive. Return False if a ping had no answer.

        By itself paho pings however much it sends, which MQTT does not ask for. On a slow sensor's
        link the pings would cost more than the frames.
        """
        if not self._ping_t:
            self._last_bytes_received = self._last_msg_out = self._buffered.sent_s
        return not self.loop_misc()

    def _create_socket(self) -> Any:
        return self._buffered
