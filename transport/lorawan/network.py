"""A LoRaWAN network as an `Endpoint`, so that the bridge sees it as it does a broker.

Uplinks come out as whole frames on their link's topic. The receipts that are published in answer
go into each device's ledger, from which a few a day reach the radio.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paho.mqtt.matcher import MQTTMatcher

from thinwire.operators.errors import BadData
from thinwire.runtime.counters import Counters
from thinwire.transport.link import Endpoint, OnMessage
from thinwire.transport.lorawan.budget import Budget
from thinwire.transport.lorawan.ledger import Ledger
from thinwire.transport.lorawan.messages import FRAME_PORTS, HELLO_PORTS, Message
from thinwire.transport.lorawan.servers import Server
from thinwire.transport.receipts import read_receipt
from thinwire.transport.topics import RECEIPTS


@dataclass(frozen=True)
class LorawanNetwork:
    """A network server, reached through the broker of its MQTT integration."""

    broker: Endpoint
    server: Server
    topics: Mapping[str, str]
    """The topic of each EUI's link."""
    counters: Counters
    budget: Budget
    clock: Callable[[], float] = time.time

    @property
    def url(self) -> str:
        return self.broker.url

    def connect(
        self,
        subscriptions: Sequence[str],
        on_message: OnMessage,
        keepalive_s: int = 60,
        *,
        optional: Sequence[str] = (),
        will: tuple[str, bytes] | None = None,
    ) -> "LorawanLink":
        """Make a link. It leaves no will, since nothing can be sent to every device at once."""
        return LorawanLink(self, [*subscriptions, *optional], on_message, keepalive_s)


@dataclass(slots=True)
class _Device:
    eui: str
    ledger: Ledger
    is_wanted: bool
    uplink_topic: str = ""


class LorawanLink:
    """A `Link` that carries frames one way and receipts the other, and drops all else."""

    def __init__(
        self,
        network: LorawanNetwork,
        filters: Sequence[str],
        on_message: OnMessage,
        keepalive_s: int,
    ) -> None:
        self.endpoint = network
        self._filters: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        for wanted in filters:
            self._filters[wanted] = True
        self._on_message = on_message
        self._devices: dict[str, _Device] = {}
        self._lock = threading.Lock()
        # The first uplink may come before `connect` has returned.
        with self._lock:
            uplinks = network.server.devices + network.server.up
            self._mqtt = network.broker.connect([uplinks], self._hear, keepalive_s)

    @property
    def connected(self) -> bool:
        return self._mqtt.connected

    @property
    def connects(self) -> int:
        return self._mqtt.connects

    @property
    def unsent(self) -> int:
        return self._mqtt.unsent

    @property
    def refusal(self) -> str | None:
        return self._mqtt.refusal

    @property
    def trouble(self) -> str | None:
        return self._mqtt.trouble

    def most_bytes(self, topic: str) -> int:
        """A receipt of any length fits, since it goes no further than the ledger."""
        return 1 << 16

    def wait_connected(self, timeout_s: float) -> bool:
        return self._mqtt.wait_connected(timeout_s)

    def publish(self, topic: str, payload: bytes, qos: int = 0, retain: bool = False) -> bool:
        with self._lock:
            if not (device := self._devices.get(topic.removesuffix(RECEIPTS))):
                return False
            for frames in read_receipt(payload).ranges:
                device.ledger.settle(frames.first)
            self._answer(device)
            return True

    def reconnect(self) -> None:
        self._mqtt.reconnect()

    def close(self) -> None:
        self._mqtt.close()

    def _hear(self, uplink_topic: str, event: bytes, retained: bool) -> None:
        network, source = self.endpoint, "lorawan"
        try:
            if retained:
                raise BadData("retained", "an event that the broker kept may be of any age")
            eui, message = network.server.read_uplink(event)
            if (topic := network.topics.get(eui)) is None:
                raise BadData("unknown device", f"--euis does not list {eui[:32]!r}")
            source = topic
            with self._lock:
                frame = self._take(self._device(eui, topic), uplink_topic, message)
        except BadData as error:
            network.counters.set_aside(error.cause, source, str(error))
        else:
            if frame:
                self._on_message(topic, frame, False)

    def _device(self, eui: str, topic: str) -> _Device:
        if topic not in self._devices:
            is_wanted = any(self._filters.iter_match(topic))
            self._devices[topic] = _Device(eui, Ledger(), is_wanted)
        return self._devices[topic]

    def _take(self, device: _Device, uplink_topic: str, message: Message) -> bytes | None:
        # An uplink on port 0 holds only the network's own commands.
        if not device.is_wanted or not message.port:
            return None
        if message.port not in FRAME_PORTS and message.port not in HELLO_PORTS:
            raise BadData("foreign", f"port {message.port} is not one of thinwire's")
        self.endpoint.counters.counts["uplinks"] += 1
        device.uplink_topic, frame = uplink_topic, None
        try:
            return (frame := device.ledger.take(message))
        finally:
            # A frame is answered once it is safe, so that the receipt covers it.
            if frame is None:
                self._answer(device)

    def _answer(self, device: _Device) -> None:
        network, now_s, is_urgent = self.endpoint, self.endpoint.clock(), device.ledger.is_urgent
        if self.connected and network.budget.spend(device.eui, now_s, is_urgent=is_urgent):
            receipt = device.ledger.receipt()
            downlink = network.server.write_downlink(device.uplink_topic, device.eui, receipt)
            network.counters.counts["downlinks"] += self._mqtt.publish(*downlink)
