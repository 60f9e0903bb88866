"""The links from a gateway's children: frames in, receipts out."""

from collections import deque
from collections.abc import Callable, Collection, Iterable

from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.nodes.node_set import Frames
from thinwire.operators.frames.format import MAX_FRAME_BYTES
from thinwire.runtime.counters import Counters
from thinwire.transport.far_end import CALL, Arrival, FarEnd
from thinwire.transport.link import Endpoint
from thinwire.transport.topics import RECEIPTS, Topics

MAX_WAITING = 16_384
_AT_ONCE = 256


def senders_through(pipeline: Pipeline, node: str) -> list[str]:
    """The nodes in whose names `node` sends: its own, and those whose frames it passes on."""
    if not pipeline.relays:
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
        counters.levels.setdefault("frames_waiting", 0)
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._unsafe: deque[tuple[Arrival, bool]] = deque(maxlen=MAX_WAITING)
        """Each frame taken since `safe`, and whether it was kept. A full disk may last for days,
        and a frame that is forgotten here only comes again."""
        self._end = FarEnd(pipeline.receipts_ns / 1e9)
        self._called_on: int | None = 0
        """The connection on which children were last called, or None after dropping a frame."""
        self.connection = broker.connect(list(links), self._arrive, pipeline.keepalive_s)

    def close(self) -> None:
        self._end.flush()
        self._end.publish(self.connection, 0, 0)
        self._call()
        self.connection.close()

    @property
    def has_mail(self) -> bool:
        """Whether frames wait for `pass_to`."""
        return bool(self._waiting)

    def pass_to(self, receive: Callable[[Frames], list[bytes]]) -> None:
        """Hand over the frames that have arrived. `receive` returns those that it has kept."""
        by_topic: dict[str, list[Arrival]] = {}
        for _ in range(min(len(self._waiting), _AT_ONCE)):
            if arrival := self._end.take(*self._waiting.popleft()):
                by_topic.setdefault(arrival.topic, []).append(arrival)
        for topic, arrivals in by_topic.items():
            self._counters.counts["frames_received"] += len(arrivals)
            kept = set(receive(self._links[topic]._replace(payloads=[it.frame for it in arrivals])))
            self._unsafe += [(it, it.frame in kept) for it in arrivals]
        # With nothing to save, nobody will call `safe`.
        if not any(is_kept for _, is_kept in self._unsafe):
            self.safe(0)

    def safe(self, now_s: float) -> None:
        """Note that all that was taken is on disk."""
        for arrival, is_kept in self._unsafe:
            self._end.settle(arrival, now_s, kept=is_kept)
        self._unsafe.clear()

    def confirm(self, now_s: float, unix_s: float | None) -> None:
        """Send the receipts that are due."""
        connection = self.connection
        self._end.publish(connection, now_s, unix_s or 0)
        if self._called_on != connection.connects and connection.connected and not self._waiting:
            self._called_on = connection.connects
            self._call()
        self._counters.problem("children", connection.trouble)

    def _call(self) -> None:
        for topic in self._links:
            self.connection.publish(topic + RECEIPTS, CALL)

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if len(payload) > MAX_FRAME_BYTES:
            self._counters.set_aside(
                "too large", topic, f"a frame has at most {MAX_FRAME_BYTES} bytes"
            )
        elif len(self._waiting) >= MAX_WAITING:
            self._called_on = None
            self._counters.set_aside("busy", topic, "it gets no receipt, so it will be sent again")
        elif topic in self._links:
            self._waiting.append((topic, payload))
