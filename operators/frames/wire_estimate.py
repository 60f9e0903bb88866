"""An estimate of what a link's frames cost in IP bytes, in both directions.

Each MQTT 5 packet is taken to travel in TCP segments of its own over IPv4, each acknowledged
by one that carries nothing. Connecting, resending and the link layer are not counted.
"""

import math
from dataclasses import dataclass

SEGMENT_BYTES = 52
"""IPv4 and TCP headers, with timestamps."""
SEGMENT_ROOM = 1448
TLS_RECORD_BYTES = 22
_PING_BYTES = 2


def publish_bytes(topic_bytes: int, payload_bytes: float) -> float:
    """Return the size of a PUBLISH packet at QoS 0."""
    rest = 2 + topic_bytes + 1 + payload_bytes
    return 1 + (1 if rest < 128 else 2 if rest < 16_384 else 3) + rest


@dataclass(frozen=True, slots=True)
class Traffic:
    """What crossed one link, with the mean size of each kind of packet."""

    frames: int
    frame_packet_bytes: float
    receipts: int
    receipt_packet_bytes: float
    pings: int

    def wire_bytes(self, *, tls: bool) -> int:
        extra = TLS_RECORD_BYTES if tls else 0

        def cost(packet_bytes: float) -> float:
            segments = math.ceil((packet_bytes + extra) / SEGMENT_ROOM)
            return packet_bytes + extra + SEGMENT_BYTES * (segments + math.ceil(segments / 2))

        # A ping's answer doubles as its acknowledgement.
        ping = 2 * (_PING_BYTES + extra) + 3 * SEGMENT_BYTES
        return round(
            self.frames * cost(self.frame_packet_bytes)
            + self.receipts * cost(self.receipt_packet_bytes)
            + self.pings * ping
        )
