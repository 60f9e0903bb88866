"""The bridge: frames from MQTT into Kafka, and receipts back once Kafka has them.

It stores no frame and opens none. Whatever it drops or loses has no receipt, and comes again.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.pipeline import NAME, Pipeline
from thinwire.flows.offer_log import offering_again
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.format import MAX_FRAME_BYTES
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import STATE_FOLDER, Stopped, patiently, seldom_collecting
from thinwire.runtime.monitor import monitor
from thinwire.runtime.store import Store
from thinwire.transport.far_end import CALL, Arrival, FarEnd
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader, extent_of
from thinwire.transport.kafka.records import Delivery, pack_record, read_record
from thinwire.transport.kafka.topic_settings import prepare_topic
from thinwire.transport.kafka.writer import MAX_RECORD_BYTES, KafkaWriter
from thinwire.transport.link import Endpoint
from thinwire.transport.lorawan.budget import DOWNLINKS_A_DAY, Budget
from thinwire.transport.lorawan.euis import read_euis
from thinwire.transport.lorawan.network import LorawanNetwork
from thinwire.transport.lorawan.servers import server_named
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics, sender_of

MAX_WAITING_BYTES = 32 << 20
FRAMES_A_RECORD = 256
_BYTES_A_FRAME = 200
_ROUND_S = 0.005

log = logging.getLogger(__name__)


def run_bridge(
    bundle: BundleLike,
    *,
    mqtt: str,
    kafka: str,
    sites: Sequence[str] = (),
    shared: bool = False,
    receipts_only: bool = False,
    network: str | None = None,
    euis: str | PathLike[str] | None = None,
    downlinks: int = DOWNLINKS_A_DAY,
    state: str | PathLike[str] | None = None,
    partitions: int = 8,
    metrics: str | None = None,
    stop: threading.Event | None = None,
) -> dict[str, Any]:
    """Carry the frames of `sites`, or of all, until `stop` is set. Return what was counted.

    Bridges that are `shared` divide the frames among themselves. With `receipts_only`, something
    else fills the Kafka topic, and this confirms what it finds there. It also offers rollouts again
    to a broker that may have forgotten them.

    With a `network`, `mqtt` is the integration of that LoRaWAN server, the file `euis` names its
    devices, and each gets at most `downlinks` a day, which are counted in the folder `state`.
    """
    pipeline, stop, counters = load_bundle(bundle).pipeline, stop or threading.Event(), Counters()
    broker, cluster = MqttBroker.from_url(mqtt), KafkaCluster.from_address(kafka)
    topics = Topics(pipeline.name)
    if receipts_only and shared:
        raise UserError("--shared divides MQTT's frames, which --receipts-only does not read.")
    if (network or euis) and (shared or receipts_only):
        raise UserError("a LoRaWAN device needs one bridge of its own. Divide them by --sites.")
    filters = [topics.uplinks(site) for site in sites] or [topics.uplinks()]
    if shared:
        filters = [f"$share/thinwire/{it}" for it in filters]
    with suppress(Stopped), ExitStack() as stack:
        source: Endpoint = broker
        if network or euis:
            folder = Path(state or STATE_FOLDER / pipeline.name / "bridge")
            radio = lorawan_behind(broker, pipeline, network, euis, downlinks, folder, counters)
            source = stack.enter_context(radio)
        stack.enter_context(monitor("bridge", counters, metrics))
        patiently(lambda: prepare_topic(cluster, topics.kafka_frames, partitions), counters, stop)
        route = (
            Confirmer(broker, cluster, topics, sites, counters, stop)
            if receipts_only
            else Forwarder(source, KafkaWriter(cluster, counters, stop), topics, filters, counters)
        )
        stack.enter_context(closing(route))
        if source is broker:
            stack.enter_context(offering_again(route.connection, broker, cluster, topics, counters))
        log.info("bridging %s to %s at %s", broker.url, topics.kafka_frames, cluster.address)
        stack.enter_context(seldom_collecting())
        carry(route, pipeline.receipts_ns / 1e9, counters, stop)
    return counters.summary()


@contextmanager
def lorawan_behind(
    broker: Endpoint,
    pipeline: Pipeline,
    network: str | None,
    euis: str | PathLike[str] | None,
    downlinks: int,
    folder: Path,
    counters: Counters,
) -> Iterator[LorawanNetwork]:
    """Give the LoRaWAN network whose server publishes on `broker`."""
    if network is None or euis is None:
        raise UserError("--network and --euis go together. Give both, or neither.")
    if downlinks < 1:
        raise UserError(f"--downlinks: expected at least 1 a day, got {downlinks}.")
    senders, topics = read_euis(Path(euis), pipeline.devices), Topics(pipeline.name)
    links = {eui: topics.link(*sender) for eui, sender in senders.items()}
    server = server_named(network)
    with closing(Store(folder / "downlinks.db")) as store:
        yield LorawanNetwork(broker, server, links, counters, Budget(store, counters, downlinks))


def carry(route: "Route", receipts_s: float, counters: Counters, stop: threading.Event) -> None:
    """Run a bridge by the real clocks, until `stop` is set."""
    bridge, stopping = Bridge(route, receipts_s, counters), False
    while not stopping:
        stopping = stop.wait(_ROUND_S)
        counters.alive_at = time.monotonic()
        bridge.step(counters.alive_at, time.time(), stopping)


class RecordWriter(Protocol):
    """What a bridge needs of Kafka. `KafkaWriter` says what each call means."""

    @property
    def is_full(self) -> bool: ...

    def send(self, topic: str, key: bytes | None, value: bytes, token: Any = None) -> None: ...

    def confirmed(self) -> list[Any]: ...

    def wait(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Bridge:
    """Sends receipts for what a route finds safe. It has no thread and reads no clock."""

    def __init__(self, route: "Route", receipts_s: float, counters: Counters) -> None:
        self._route = route
        self._end = FarEnd(receipts_s, takes_runs=route.takes_runs)
        self._counters = counters
        self._called_on = 0

    def step(self, now_s: float, unix_s: float, stopping: bool = False) -> None:
        """Do what is due at monotonic `now_s`. When `stopping`, every receipt is due."""
        counters, route, connection = self._counters, self._route, self._route.connection
        for arrival in route.safe(self._end, stopping):
            self._end.settle(arrival, now_s)
            counters.counts["frames"] += 1
            counters.counts["payload_bytes"] += len(arrival.frame)
        if stopping:
            self._end.flush()
        counters.counts["receipts"] += self._end.publish(connection, now_s, unix_s)
        is_new = connection.connected and connection.connects != self._called_on
        if is_new or stopping or route.has_recovered():
            self._called_on = connection.connects
            connection.publish(route.topics.calls, CALL)
        counters.problem("mqtt", connection.trouble)
        if connection.refusal and not connection.connects:
            raise UserError(connection.refusal)


class Forwarder:
    """Takes frames from MQTT to Kafka, a record for each site and round."""

    def __init__(
        self,
        broker: Endpoint,
        writer: RecordWriter,
        topics: Topics,
        filters: Sequence[str],
        counters: Counters,
    ) -> None:
        self.topics = topics
        self._topic = topics.kafka_frames
        # Bridges that share a subscription each see only part of a run.
        self.takes_runs = not any(it.startswith("$share/") for it in filters)
        self._has_dropped = False
        self._counters = counters
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._added_bytes = self._taken_bytes = 0
        self._writer = writer
        self.connection = broker.connect(filters, self._arrive, will=(topics.calls, CALL))

    def close(self) -> None:
        self.connection.close()
        self._writer.close()

    def has_recovered(self) -> bool:
        """True once, when Kafka has caught up after frames were dropped."""
        if not self._has_dropped or self._waiting or self._writer.is_full:
            return False
        self._has_dropped = False
        return True

    def safe(self, end: FarEnd, stopping: bool) -> Iterator[Arrival]:
        """Forward what has arrived, and yield the frames that Kafka has confirmed."""
        if not self._writer.is_full:
            self._forward(end)
        if stopping:
            self._writer.wait(2)
        for frames in self._writer.confirmed():
            yield from (arrival for _, arrival in frames)

    def _arrive(self, topic: str, payload: bytes, retained: bool) -> None:
        if len(payload) > MAX_FRAME_BYTES:
            self._counters.set_aside(
                "too large", topic, f"a frame has at most {MAX_FRAME_BYTES} bytes"
            )
        elif self._added_bytes - self._taken_bytes > MAX_WAITING_BYTES:
            self._has_dropped = True
            self._counters.set_aside(
                "busy", "kafka", "frames get no receipt, so they will come again"
            )
        else:
            self._added_bytes += len(payload) + _BYTES_A_FRAME
            self._waiting.append((topic, payload))

    def _forward(self, end: FarEnd) -> None:
        by_site: dict[str, list[tuple[str, Arrival]]] = {}
        sizes: dict[str, int] = {}
        for _ in range(len(self._waiting)):
            topic, payload = self._waiting.popleft()
            self._taken_bytes += len(payload) + _BYTES_A_FRAME
            try:
                site, node = sender_of(topic)
            except BadData as error:
                self._counters.set_aside(error.cause, "mqtt", str(error))
                continue
            if (arrival := end.take(topic, payload)) is None:
                continue
            frames = by_site.setdefault(site, [])
            frames.append((node, arrival))
            sizes[site] = sizes.get(site, 0) + len(payload)
            if len(frames) == FRAMES_A_RECORD or sizes[site] > MAX_RECORD_BYTES:
                self._send(site, by_site.pop(site))
                del sizes[site]
        for site, frames in by_site.items():
            self._send(site, frames)

    def _send(self, site: str, frames: list[tuple[str, Arrival]]) -> None:
        value = pack_record([(node, arrival.frame) for node, arrival in frames])
        self._writer.send(self._topic, site.encode(), value, frames)


class Confirmer:
    """Finds the frames that a broker's own bridge has put in Kafka."""

    takes_runs = False

    def __init__(
        self,
        broker: Endpoint,
        cluster: KafkaCluster,
        topics: Topics,
        sites: Sequence[str],
        counters: Counters,
        stop: threading.Event,
    ) -> None:
        self.topics = topics
        self._sites = set(sites)
        self._counters = counters
        # Frames from before this start have no receipt, so devices will send them again.
        topic = topics.kafka_frames
        offsets = patiently(lambda: extent_of(cluster, topic).stops, counters, stop)
        self._reader = KafkaReader(cluster, topic, offsets, counters, kept=True)
        self.connection = broker.connect((), lambda topic, payload, retained: None)

    def close(self) -> None:
        self.connection.close()
        self._reader.close()

    def has_recovered(self) -> bool:
        return False

    def safe(self, end: FarEnd, stopping: bool) -> Iterator[Arrival]:
        """Yield the frames that have appeared in Kafka."""
        for partition in self._reader.partitions:
            for record in map(read_record, self._reader.take(partition, 1 << 20)):
                if not isinstance(record, Delivery):
                    self._counters.set_aside(record.cause, "kafka", record.detail)
                elif not self._sites or record.site in self._sites:
                    for node, payload in record.frames:
                        topic = self.topics.link(record.site, node)
                        if NAME.fullmatch(node) and (arrival := end.take(topic, payload)):
                            yield arrival


Route = Forwarder | Confirmer
