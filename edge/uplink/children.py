"""The links from a gateway's children: frames in, receipts out."""

from collections import deque
from collections.abc import Callable, Collection, Iterable

from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.nodes.node_set import Frames
from thinwire.operators.frames.format import MAX_FRAME_BYTES, frame_id
from thinwire.runtime.counters import Counters
from thinwire.transport.link import Endpoint
from thinwire.transport.receipts import Receipts
from thinwire.transport.topics import Topics

MAX_WAITING = 16_384
_AT_ONCE = 256


def senders_through(pipeline: Pipeline, node: str) -> list[str]:
    """The nodes in whose names `node` sends: its own, and those whose frames it passes on."""
    if not pipeline.heartbeat_ticks:
        return [node]
    return [name for name in pipeline.devices if node in (name, *pipeline.ancestors(name))]


def outbound_links(pipeline: Pipeline, sites: Iterable[str], nodes: Collection[str]) -> set[str]:
    """The topics on which `nodes` send to gateways that run elsewhere, or to the cloud."""
    topics = Topics(pipeline.name)
    return {
        topics.link(site, sender, parent)
        for site in sites
        for node in nodes
        if (parent := pipeline.devices[node].parent) not in nodes
        for sender in senders_through(pipeline, node)
    }


def inbound_links(
    pipeline: Pipeline, sites: Iterable[str], nodes: Collection[str]
) -> dict[str, Frames]:
    """The topics on which children that run elsewhere send to `nodes`, and who is behind each."""
    topics = Topics(pipeline.name)
    return {
        topics.link(site, sender, gateway): Frames(site, sender, gateway, [])
        for site in sites
        for gateway in nodes
        for child in pipeline.children(gateway)
        if child not in nodes
        for sender in senders_through(pipeline, child)
    }


class Children:
    """Confirms a frame only once the caller has said that it is safe."""

    def __init__(
        self, broker: Endpoint, links: dict[str, Frames], pipeline: Pipeline, counters: Counters
    ) -> None:
        self._links = links
        self._counters = counters
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._unsafe: dict[str, set[bytes]] = {}
        self._receipts = Receipts(pipeline.receipts_ns / 1e9)
        self.connection = broker.connect(list(links), self._arrive, pipeline.keepalive_s)

    def close(self) -> None:
        self.connection.close()

    @property
    def has_mail(self) -> bool:
        """Whether frames wait for `pass_to`."""
        return bool(self._waiting)

    def pass_to(self, receive: Callable[[Frames], list[bytes]]) -> None:
        """Hand over the frames that have arrived. `receive` returns those that it has kept."""
        by_topic: dict[str, list[bytes]] = {}
        for _ in range(min(len(self._waiting), _AT_ONCE)):
            topic, payload = self._waiting.popleft()
            by_topic.setdefault(topic, []).append(payload)
        for topic, payloads in by_topic.items():
            self._counters.counts["frames_received"] += len(payloads)
            if kept := receive(self._links[topic]._replace(payloads=payloads)):
                self._unsafe.setdefault(topic, set()).update(map(frame_id, kept))

    def safe(self, now_s: float) -> None:
        """Note that all that was taken is on disk."""
        for topic, ids in self._unsafe.items():
            self._receipts.add(topic, ids, now_s)
        self._unsafe.clear()

    def confirm(self, now_s: float, unix_s: float | None) -> None:
        """Send the receipts that are due."""
        self._receipts.publish(self.connection, now_s, unix_s or 0)
        self._counters.problem("children", self.connection.trouble)

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if len(payload) > MAX_FRAME_BYTES:
            self._counters.set_aside(
                "too large", topic, f"a frame has at most {MAX_FRAME_BYTES} bytes"
            )
        elif len(self._waiting) >= MAX_WAITING:
            self._counters.set_aside("busy", topic, "it gets no receipt, so it will be sent again")
        elif topic in self._links:
            self._waiting.append((topic, payload))
