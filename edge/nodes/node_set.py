"""The devices and gateways that one process runs for one bundle, at any number of sites."""

from collections.abc import Sequence
from typing import NamedTuple

from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.device_set import DeviceSet
from thinwire.edge.nodes.gateway import Gateway
from thinwire.edge.offload.answerer import Answerer, AnswerHandler
from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.format import FrameFormat
from thinwire.operators.frames.framer import FramedRun
from thinwire.operators.frames.header import generation_of, is_sealed, with_generation
from thinwire.operators.join.join import FAULTS
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store
from thinwire.transport.notices import Notice, write_notice

_SWEEP_EVERY_NS = 50_000_000


class Frames(NamedTuple):
    """Frames in the name of one node, on their way to the gateway `to` or to the cloud."""

    site: str
    node: str
    to: str | None
    payloads: list[bytes]


class NodeSet:
    """The `devices` and `gateways` of `nodes`, and the coding of the frames between them.

    `compiled` chooses the coder's fast form, which is too big for a device.
    """

    def __init__(
        self,
        bundle: Bundle,
        nodes: Sequence[str],
        store: Store,
        counters: Counters,
        *,
        compiled: bool = False,
        generation: int = 0,
        label: str = "0",
        answer_handler: AnswerHandler | None = None,
    ) -> None:
        self.bundle = bundle
        self.generation = generation
        self.label = label
        """Keeps its state apart from that of other node sets."""
        self._pipeline = bundle.pipeline
        self.nodes = {name: bundle.node(name) for name in nodes}
        self._store = store
        self._answerers: dict[str, Answerer] = {}
        if (top := self._pipeline.offload.node) in self.nodes and bundle.answering:
            (self.nodes[top],) = bundle.inputs
            join_store = DiskJoinStore(store, f"{self._scope(top)}/history")
            self._answerers[top] = Answerer(
                bundle, generation, join_store, answer_handler, compiled=compiled
            )
        self.counters = counters
        self._compiled = compiled
        self.channels = [it for name in nodes for it in bundle.parts[name].channels]
        self.devices = DeviceSet(
            self._pipeline, self.nodes, self._answerers, label, store, counters, self._notify
        )
        self.gateways = {
            name: Gateway(
                node,
                self._pipeline,
                DiskJoinStore(store, self._scope(name)),
                self._answerers.get(name),
            )
            for name in sorted(nodes, key=lambda it: -len(self._pipeline.ancestors(it)))
            if (node := self.nodes[name]).inputs
        }
        """Each comes before the one that it sends to."""
        self._notices: list[Frames] = []
        self._sweep_joins_ns = 0
        self._clock_s: float = store.get(f"clock/{label}") or 0.0
        """The gateways' time, which stands still while the process is down."""
        self._advanced_ns: int | None = None

    def take_notices(self) -> list[Frames]:
        """Return what the nodes have to tell `status` about channels and conflicts."""
        notices, self._notices = self._notices, []
        return notices

    def join(self, site: str, name: str, sender: str, run: Run) -> None:
        """Give the gateway `name` some partials, of a child or its own."""
        self.gateways[name].add(site, sender, run, self._clock_s)

    def advance_joins(self, now: Now) -> None:
        """Let the gateways stop waiting for the ticks whose time is up."""
        self._clock_s += (now.monotonic_ns - (self._advanced_ns or now.monotonic_ns)) / 1e9
        self._advanced_ns = now.monotonic_ns
        if now.monotonic_ns >= self._sweep_joins_ns:
            self._sweep_joins_ns = now.monotonic_ns + _SWEEP_EVERY_NS
            for gateway in self.gateways.values():
                gateway.advance(self._clock_s)

    def finish_joins(self) -> bool:
        """Stop waiting for children, because they all run here and have ended.

        Return whether any ticks were waiting. If so, merge them, save and call again.
        """
        return any(gateway.finish() for gateway in self.gateways.values())

    def parent(self, name: str) -> str | None:
        return self._pipeline.devices[name].parent

    def pack(self, site: str, name: str, partials: list[FramedRun]) -> Frames:
        """Code what the node `name` sends."""
        payloads = self.nodes[name].frames.pack_framed(partials, compiled=self._compiled)
        if self.generation:
            payloads = [with_generation(self.generation, payload) for payload in payloads]
        return Frames(site, name, self.parent(name), payloads)

    def format_of(self, name: str, payload: bytes) -> FrameFormat | None:
        """Return the format of a frame of one of these nodes or their children, if it has it."""
        for node in self.nodes.values():
            for sender in (node, *(node.inputs if self._pipeline.relays else ())):
                is_its = sender.name == name and sender.devices
                if is_its and is_sealed(generation_of(payload)[1], sender.frames.seed):
                    return sender.frames
        return None

    def can_read(self, frames: Frames, payload: bytes) -> bool:
        """Whether one of a child's frames was made with this bundle."""
        generation, bare = generation_of(payload)
        gateway = self.gateways.get(str(frames.to))
        if generation != self.generation or not gateway or frames.node not in gateway.slots:
            return False
        return is_sealed(bare, self.bundle.node(frames.node).frames.seed)

    def unpack(self, frames: Frames) -> Sequence[Run | BadData]:
        """Decode a child's frames for its gateway."""
        _, child, name, payloads = frames
        gateway = self.gateways.get(str(name))
        if gateway is None or child not in gateway.slots:
            detail = "the model needs nothing from it. Does it run another bundle?"
            return [BadData("node", detail)] * len(payloads)
        bare = [generation_of(it)[1] for it in payloads] if self.generation else payloads
        return self.bundle.node(child).frames.unpack(bare, compiled=self._compiled)

    def save(self) -> None:
        """Write the state, inside the caller's transaction. Call `saved` once that commits."""
        self.devices.save()
        for gateway in self.gateways.values():
            gateway.save()
        for answerer in self._answerers.values():
            answerer.save()
        if self.gateways:
            self._store.put(f"clock/{self.label}", self._clock_s)

    def saved(self) -> None:
        """Let go of what is now on disk, and bring the counters up to date."""
        self.devices.saved()
        for name, gateway in self.gateways.items():
            gateway.saved()
            while gateway.join.faults:
                (cause, site, slot), count = gateway.join.faults.popitem()
                child = list(gateway.slots)[slot]
                self.counters.set_aside(cause, f"{site}/{child}", FAULTS[cause], count)
                if cause == "conflict":  # Only the first frame goes on, so `status` cannot see it.
                    self._notify(site, name, Notice(child, [], count, round(self._clock_s * 1e6)))
        for answerer in self._answerers.values():
            answerer.saved()

    def _notify(self, site: str, name: str, notice: Notice) -> None:
        self._notices.append(Frames(site, name, self.parent(name), [write_notice(notice)]))

    def _scope(self, name: str) -> str:
        return f"{self.label}/{self.nodes[name].scope}"
