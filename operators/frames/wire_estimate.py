"""An estimate of what a link's frames cost in IP bytes, in both directions.

Each MQTT 5 packet is taken to travel in TCP segments of its own over IPv4, each acknowledged
by one that carries nothing. Frames go in runs, under a topic alias. Connecting, resending and the
link layer are not counted. Frames that go together, as around a short gap, cost less than this.
"""

import math
from dataclasses import dataclass

SEGMENT_BYTES = 52
"""IPv4 and TCP headers, with timestamps."""
SEGMENT_ROOM = 1448
TLS_RECORD_BYTES = 22
MONTH_S = 30 * 86_400
RUN_FRAMES = 64
"""So many frames share a receipt, and all but the first of them have a short header."""
_PING_BYTES = 2
_ALIAS_BYTES = 3
_RECEIPT_BYTES = 19
_USUAL_TOPIC_BYTES = 24
_TODAY_S = 1.8e9


def publish_bytes(topic_bytes: int, payload_bytes: float) -> float:
    """Return the size of a PUBLISH packet at QoS 0."""
    rest = 2 + topic_bytes + 1 + payload_bytes
    return 1 + (1 if rest < 128 else 2 if rest < 16_384 else 3) + rest


@dataclass(frozen=True, slots=True)
class Traffic:
    """What crossed one link, with the mean size of each kind of packet."""

    frames: int
    frame_packet_bytes: float
    receipts: float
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

    def megabytes_a_month(self, seconds: float) -> float:
        """Return what it comes to with TLS, if it took so long."""
        return self.wire_bytes(tls=True) / seconds * MONTH_S / 1e6


def steady_traffic(
    frames: int,
    payload_bytes: float,
    seconds: float,
    *,
    hop_s: float,
    keepalive_s: float,
    on_change: bool = False,
    receipts_s: float | None = None,
    tick: int | None = None,
    topic_bytes: int = _USUAL_TOPIC_BYTES,
) -> Traffic:
    """Return what crosses a link for `frames` that cover `seconds` and are stored as so many bytes.

    `tick` is any of their ticks, by default today's. `receipts_s` is only for a node that wants
    each receipt within that time, as one that learns when to offload does.
    """
    if not frames:
        return Traffic(0, 0, 0, 0, 0)
    between_s = seconds / frames
    ticks = round(between_s / hop_s)
    left_out = _varint_bytes(2 * abs(int(_TODAY_S / hop_s) if tick is None else tick))
    left_out += _varint_bytes(ticks) - (_varint_bytes(2 * ticks) if on_change else 0)
    # A short header gains a byte for its number, and a run's first frame gains two.
    saved = ((RUN_FRAMES - 1) * (left_out - 1) - 2) / RUN_FRAMES
    each = RUN_FRAMES
    if receipts_s:
        each = min(max(math.ceil(receipts_s / between_s - 1e-6), 1), each)
    return Traffic(
        frames,
        publish_bytes(_ALIAS_BYTES, payload_bytes / frames - saved),
        frames / each,
        publish_bytes(topic_bytes + len("/r"), _RECEIPT_BYTES),
        frames * int(between_s // keepalive_s),
    )


def _varint_bytes(number: int) -> int:
    return max(-(-number.bit_length() // 7), 1)
