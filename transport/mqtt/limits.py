"""What a broker announces that it can take, and MQTT's own packet sizes."""

from dataclasses import dataclass
from typing import Any, Self

_LARGEST_PACKET = (1 << 28) - 1
_PUBLISH_BYTES = 13
"""The most that a PUBLISH adds to its topic and payload: type, lengths, packet id and alias."""
_USUAL_WINDOW = 20
"""MQTT 3.1.1 announces no window, and this is what its clients usually keep to."""


@dataclass(frozen=True, slots=True)
class Limits:
    packet_bytes: int = _LARGEST_PACKET
    qos: int = 1
    retains: bool = True
    aliases: int = 0
    window: int = _USUAL_WINDOW
    """How many messages at QoS 1 may be unacknowledged."""

    @classmethod
    def announced(cls, connack: Any) -> Self:
        """Read the properties of an MQTT 5 CONNACK."""
        return cls(
            getattr(connack, "MaximumPacketSize", _LARGEST_PACKET),
            getattr(connack, "MaximumQoS", 1),
            bool(getattr(connack, "RetainAvailable", True)),
            getattr(connack, "TopicAliasMaximum", 0),
            getattr(connack, "ReceiveMaximum", 65_535),
        )

    def most_bytes(self, topic: str) -> int:
        """The largest payload that fits a packet on `topic`."""
        return self.packet_bytes - _PUBLISH_BYTES - len(topic.encode())
