"""Exported firmware behind a simulated LoRaWAN network and the real bridge, in simulated time."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from typing import Any

import bytewax.operators as op
import polars as pl
from bytewax.dataflow import Dataflow
from bytewax.testing import TestingSource

from benchmarks.firmware.boards import Board, Status
from benchmarks.firmware.network_server import SimulatedServer
from tests.transport.memory import MemoryBroker, MemoryWriter
from thinwire.bundle.bundle import Bundle
from thinwire.flows.bridge import Bridge, Forwarder
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.replay import predict_finite
from thinwire.flows.replay_steps.results import ReplayResults
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import Delivery
from thinwire.transport.lorawan.budget import DAY_S, Budget
from thinwire.transport.lorawan.messages import Message
from thinwire.transport.lorawan.network import LorawanNetwork
from thinwire.transport.lorawan.servers import SERVERS
from thinwire.transport.topics import Topics

_EUIS = count(0x70B3D57ED0000000)
IDLE_STEP_MS = 600_000


class RadioDevice:
    """One board, with a bridge of its own. Its radio may send once at each `step`."""

    def __init__(
        self,
        bundle: Bundle,
        node: str,
        board: Board,
        loss: float,
        seed: int,
        make: str = "chirpstack",
    ) -> None:
        self.board, self.counters = board, Counters(quiet=True)
        self.frames: list[bytes] = []
        """What has reached Kafka."""
        self.log: dict[str, list[tuple[float, Message]]] = defaultdict(list)
        """The time in seconds of each message on the air, `up` and `down`."""
        self.statuses: set[int] = set()
        self._eui, self._broker = f"{next(_EUIS):016x}", MemoryBroker()
        self._topics = Topics(bundle.pipeline.name)
        self.server = SimulatedServer(self._broker, make, loss, seed)
        links = {self._eui: self._topics.link("site", node)}
        self._network = LorawanNetwork(
            self._broker,
            SERVERS[make],
            links,
            self.counters,
            Budget(Store(), self.counters),
            clock=lambda: self.board.now_ms / 1000,
        )
        self._route: Any = None
        self.start_bridge()

    def start_bridge(self) -> None:
        """Start it, or lose all but its count of downlinks and start it again."""
        if self._route:
            self._route.close()
        self.writer, topics = MemoryWriter(self.frames), self._topics
        self._route = Forwarder(
            self._network, self.writer, topics, [topics.uplinks()], self.counters
        )
        self._bridge = Bridge(self._route, 0, self.counters)

    def read(self, time_ms: int, values: Any) -> None:
        """Give the board a reading, having let it idle until then."""
        if not self.board.now_ms:
            self.board.now_ms = time_ms
            self.board.set_time(time_ms)
        while self.board.now_ms + IDLE_STEP_MS < time_ms:
            self.step(IDLE_STEP_MS)
        self.board.now_ms = time_ms
        self.statuses.add(self.board.read(values))
        self.step(0)

    def step(self, later_ms: int) -> None:
        self.board.now_ms += later_ms
        if isinstance(uplink := self.board.uplink(self.server.most_bytes), Status):
            self.statuses.add(uplink)
            return
        now_s = self.board.now_ms / 1000
        downlink, arrives = self.server.send(self._eui, uplink)
        self.log["up"].append((now_s, uplink))
        if downlink:
            self.log["down"].append((now_s, downlink))
        if downlink and arrives:
            self.statuses.add(self.board.downlink(downlink))
        self._broker.deliver()
        self._bridge.step(now_s, now_s)
        self._broker.deliver()

    def drain(self, most_days: int = 5) -> bool:
        """Go on without readings until every tick has its receipt, and return whether it has."""
        self.board.flush()
        for _ in range(most_days * DAY_S // 300):
            if self.board.is_drained():
                return True
            self.step(300_000)
        return False


def final_predictions(bundle: Bundle, frames: Mapping[str, list[bytes]]) -> pl.DataFrame:
    """Return what the cloud's own steps make of each node's frames."""
    delivered = [Delivery("site", [(node, it) for it in own]) for node, own in frames.items()]
    with ReplayResults(bundle) as results:
        stream = op.input("frames", Dataflow("lorawan"), TestingSource(delivered))
        predict_finite(stream, Catalogue(bundle), results, Counters())
        return pl.concat(results.tables())
