"""The bytes on each link of a replay, beside what the baselines would have sent."""

from dataclasses import dataclass, replace
from typing import Any

from thinwire.bundle.bundle import Bundle, Node
from thinwire.edge.nodes.node_set import Frames
from thinwire.operators.frames.format import mixed_radix_bytes
from thinwire.operators.frames.header import Peeker, skipped_ticks
from thinwire.operators.frames.wire_estimate import Traffic, publish_bytes, steady_traffic
from thinwire.transport.notices import is_notice
from thinwire.transport.replies import reply_bytes
from thinwire.transport.topics import REPLIES, Topics

TOTALS = (
    *("frames", "body_bytes", "payload_bytes", "wire_bytes"),
    *("float32_bytes", "float32_wire_bytes", "mixed_radix_bytes"),
)


@dataclass(slots=True)
class _Link:
    """All that one node sends, for every site."""

    frames: int = 0
    ticks: int = 0
    header_bytes: int = 0
    payload_bytes: int = 0
    topic_bytes: int = 0
    pings: int = 0
    tick: int = 0
    """The start of the latest frame."""


class Links:
    """Counts frames as they pass."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._pipeline = bundle.pipeline
        self._topics = Topics(bundle.pipeline.name)
        self._peeker = Peeker()
        self._links: dict[tuple[str, str | None], _Link] = {}
        self.replies = 0
        """How many the cloud sent back to a node that offloads."""

    def count(self, frames: Frames) -> list[tuple[int, int, int]]:
        """Return the first tick, the stop and the size of each."""
        spans = []
        link = self._links.setdefault((frames.node, frames.to), _Link())
        topic, hop_ns = self._topics.link(*frames[:3]), self._pipeline.hop_ns
        keepalive_ns = self._pipeline.keepalive_s * 10**9
        payloads = [payload for payload in frames.payloads if not is_notice(payload)]
        devices = len(self._bundle.node(frames.node).devices)
        for payload, header in zip(payloads, self._peeker.headers(payloads), strict=True):
            start, stop, header_bytes, _, _, evidence = header
            # A preview's ticks come again, once they are final.
            if not evidence or len(evidence) <= devices:
                link.ticks += stop - start - skipped_ticks(payload, header)
            link.header_bytes += header_bytes
            link.pings += (stop - start) * hop_ns // keepalive_ns
            link.tick = start
            spans.append((start, stop, len(payload)))
        link.frames += len(payloads)
        link.payload_bytes += sum(map(len, payloads))
        link.topic_bytes += len(topic) * len(payloads)
        return spans

    def summary(self) -> dict[str, Any]:
        """Return the totals of the links that reach the cloud, and under `links` each one's own."""
        order = list(self._pipeline.devices)
        links = [
            self._figures(node, to, link)
            for (node, to), link in sorted(
                self._links.items(), key=lambda it: order.index(it[0][0])
            )
            if link.frames
        ]
        top = [link for link in links if link["to"] is None]
        return {name: sum(link[name] for link in top) for name in TOTALS} | {"links": links}

    def _figures(self, name: str, to: str | None, link: _Link) -> dict[str, Any]:
        node, pipeline = self._bundle.node(name), self._pipeline
        parts = [self._bundle.parts[device] for device in node.devices]
        float32_bytes = 4 * sum(len(part.features) for part in parts) * link.ticks
        on_change = pipeline.heartbeat_ticks > 0
        ours = self._traffic(name, link, link.frames, link.payload_bytes, on_change)
        ours = replace(ours, pings=link.pings)
        back = self._replies(link, self.replies if to is None else 0)
        # Floats always change, so the baseline sends every frame even where we send on change.
        frames = max(link.frames, link.ticks // pipeline.frame_ticks)
        header_bytes = link.header_bytes * frames // link.frames
        floats = self._traffic(name, link, frames, header_bytes + float32_bytes, False)
        seconds = link.ticks * pipeline.hop_ns / 1e9
        return {
            "node": name,
            "to": to,
            "frames": link.frames,
            "ticks": link.ticks,
            "body_bytes": link.payload_bytes - link.header_bytes,
            "payload_bytes": link.payload_bytes,
            "wire_bytes": ours.wire_bytes(tls=False) + back.wire_bytes(tls=False),
            "float32_bytes": float32_bytes,
            "float32_wire_bytes": floats.wire_bytes(tls=False),
            "mixed_radix_bytes": _mixed_radix(node) * link.ticks,
            "megabytes_a_month": sum(it.megabytes_a_month(seconds) for it in (ours, back)),
        }

    def _replies(self, link: _Link, count: int) -> Traffic:
        size = reply_bytes(len(self._bundle.cloud.output.classes or ()))
        packet = publish_bytes(link.topic_bytes // link.frames + len(REPLIES), size)
        return Traffic(0, 0, count, packet, 0)

    def _traffic(
        self, node: str, link: _Link, frames: int, payload_bytes: int, on_change: bool
    ) -> Traffic:
        pipeline = self._pipeline
        is_prompt = pipeline.offload.is_learnt and node == pipeline.offload.node
        return steady_traffic(
            frames,
            payload_bytes,
            link.ticks * pipeline.hop_ns / 1e9,
            hop_s=pipeline.hop_ns / 1e9,
            keepalive_s=pipeline.keepalive_s,
            on_change=on_change,
            receipts_s=pipeline.receipts_ns / 1e9 if is_prompt else None,
            tick=link.tick,
            topic_bytes=link.topic_bytes // link.frames,
        )


def _mixed_radix(node: Node) -> int:
    """The bytes of one tick as a single number, or as it is for sums."""
    return node.silence.nbytes if node.alphabets is None else mixed_radix_bytes(node.alphabets)
