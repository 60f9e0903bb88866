"""What the uplink, a gateway's children and the bridge need of a network.

A link carries messages, each a topic and some bytes, and promises nothing: a message may be lost,
late or repeated. Outboxes and receipts make up for that. `mqtt/` holds the link that is deployed.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

OnMessage = Callable[[str, bytes, bool], None]
"""Takes a topic, a payload and whether the message was retained. Any thread may call it."""


class Link(Protocol):
    """A connection that starts offline and mends itself. Only `wait_connected` ever waits."""

    @property
    def connected(self) -> bool: ...

    @property
    def connects(self) -> int:
        """How many times it has connected. What was on its way before the latest may be lost."""

    @property
    def unsent(self) -> int:
        """How many published messages wait in memory. The caller keeps this bounded."""

    @property
    def refusal(self) -> str | None:
        """What the other side has refused, and what to do."""

    @property
    def trouble(self) -> str | None:
        """Why it carries nothing, if that is so."""

    @property
    def endpoint(self) -> "Endpoint":
        """Where it leads."""

    def most_bytes(self, topic: str) -> int:
        """The largest payload that it carries on `topic`, as of the latest connection."""

    def wait_connected(self, timeout_s: float) -> bool: ...

    def publish(self, topic: str, payload: bytes, qos: int = 0, retain: bool = False) -> bool:
        """Queue a message, or return False if offline.

        With `qos` 1 a refusal is reported. With `retain`, later subscribers get the message too.
        """

    def reconnect(self) -> None:
        """Drop a connection that looks dead, and make a new one."""

    def close(self) -> None: ...


class Endpoint(Protocol):
    """Something that links can be made to, such as a broker."""

    @property
    def url(self) -> str: ...

    def connect(
        self,
        subscriptions: Sequence[str],
        on_message: OnMessage,
        keepalive_s: int = 60,
        *,
        optional: Sequence[str] = (),
        will: tuple[str, bytes] | None = None,
    ) -> Link:
        """Make a link that hears the topics which match `subscriptions`, MQTT's filters.

        It also hears those in `optional`, where that is allowed. `will` is a message for the
        endpoint to publish, if it can, when a connection ends without being closed.
        """
