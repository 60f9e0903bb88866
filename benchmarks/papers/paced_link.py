"""One run of `paper`: a site's frames at a set pace, through a shaped link and Mosquitto.

The sender is a process of its own, so that its CPU time is that of the devices alone.
"""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.network import Network, network
from thinwire.bundle.bundle import Bundle, Node, parse_bundle
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.operators.blocks import Evidence, Floats, Run
from thinwire.operators.frames.header import seal
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.topics import Topics

SITE = "1"
LONGEST_S = 30.0
"""A frame that has not arrived so long after the start counts as lost."""
_CONNECT_S = 10.0
_LAST_ACK_S = 0.05
_PRESENT = bytes([Evidence.PRESENT])


@dataclass(frozen=True)
class Offer:
    """What is to be sent."""

    bundle: bytes
    as_float32: bool
    """Whether to send the readings themselves, rather than the bundle's partials."""
    readings: dict[str, Floats]
    """By device, (channels, ticks): the features of its encoder, or all for float32."""
    rate: int
    frame_ticks: int
    first_tick: int

    @property
    def starts(self) -> range:
        return range(0, next(iter(self.readings.values())).shape[1], self.frame_ticks)


@dataclass(frozen=True)
class Carried:
    """What was measured. Totals are over the whole run."""

    latencies_s: Floats
    """For each batch: from when its last tick was due until its last frame arrived."""
    compute_s: float
    """The mean time from when a batch was due until its frames were made."""
    cpu_s: float
    up_bytes: int
    wire_bytes: int
    spoilt: int
    """Frames that did not arrive, or not as they should."""


@contextmanager
def carrier() -> Iterator[Callable[[Offer, int], Carried]]:
    """Start the sender, and yield a function that runs an offer over a link of some kbit/s."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_sender, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield lambda offer, kbit_s: _carry(ours, offer, kbit_s)
    finally:
        process.kill()
        process.join()


def _carry(sender: Connection, offer: Offer, kbit_s: int) -> Carried:
    bundle = parse_bundle(offer.bundle, "the offer")
    topics, complete = Topics(bundle.pipeline.name), threading.Event()
    heard: dict[str, list[tuple[float, bytes]]] = {
        topics.link(SITE, device): [] for device in offer.readings
    }

    def hear(topic: str, payload: bytes, _: bool) -> None:
        heard[topic].append((time.monotonic(), payload))
        if all(len(own) >= batches for own in heard.values()):
            complete.set()

    # A new link each time, so that no run inherits another's backlog or TCP state.
    batches = len(offer.starts)
    with (
        network(kbit_s) as link,
        Mosquitto(host=link.host) as broker,
        _connected(broker.url, subscriptions=[topics.uplinks()], on_message=hear),
    ):
        sender.send((offer, link, broker.url))
        due_s = sender.recv()
        complete.wait(due_s[0] + LONGEST_S - time.monotonic())
        time.sleep(_LAST_ACK_S)
        sender.send("stop")
        compute_s, cpu_s, used = sender.recv()

    arrived_s, spoilt = np.full((len(heard), batches), due_s[0] + LONGEST_S), 0
    for device, own, times_s in zip(offer.readings, heard.values(), arrived_s, strict=True):
        times_s[: len(own)] = [at_s for at_s, _ in own]
        spoilt += batches - _count_right(bundle, offer, device, [frame for _, frame in own])
    latencies_s = arrived_s.max(axis=0) - due_s
    return Carried(latencies_s, compute_s, cpu_s, used.up_bytes, used.bytes, spoilt)


def _count_right(bundle: Bundle, offer: Offer, device: str, frames: list[bytes]) -> int:
    values, pairs = offer.readings[device], zip(frames, offer.starts, strict=False)
    if offer.as_float32:
        return sum(_floats(values[:, at : at + offer.frame_ticks]) in frame for frame, at in pairs)
    node = bundle.node(device)
    expected = node.merge(node.part.encoder.encode(values))
    return sum(
        isinstance(run, Run)
        and run.start == offer.first_tick + at
        and bool((run.partials == expected[:, at : at + offer.frame_ticks]).all())
        for run, at in zip(node.frames.unpack(frames), offer.starts, strict=False)
    )


def _sender(parent: Connection) -> None:
    while True:
        _send(parent, *parent.recv())


def _send(parent: Connection, offer: Offer, link: Network, url: str) -> None:
    bundle = parse_bundle(offer.bundle, "the offer")
    topics, make = Topics(bundle.pipeline.name), _float_frame if offer.as_float32 else _coded_frame
    devices = [(topics.link(SITE, it), bundle.node(it), own) for it, own in offer.readings.items()]

    def frames(at: int) -> list[tuple[str, bytes]]:
        return [
            (topic, make(node, offer.first_tick + at, values[:, at : at + offer.frame_ticks]))
            for topic, node, values in devices
        ]

    frames(0)  # Tables and graphs load on first use.
    with link.inside():
        connection = _connected(url)
    with connection:
        time.sleep(_LAST_ACK_S)
        before, cpu_s, late_s = link.counters(), time.process_time(), 0.0
        due_s = time.monotonic() + np.array(offer.starts) / offer.rate
        for at, when_s in zip(offer.starts, due_s.tolist(), strict=True):
            time.sleep(max(when_s - time.monotonic(), 0))
            made = frames(at)
            late_s += time.monotonic() - when_s
            for topic, frame in made:
                connection.publish(topic, frame)
        parent.send(due_s)
        parent.recv()
        parent.send((late_s / len(due_s), time.process_time() - cpu_s, link.counters() - before))


def _coded_frame(node: Node, tick: int, values: Floats) -> bytes:
    partials = node.merge(node.part.encoder.encode(values))
    return node.frames.pack([Run(tick, tick + values.shape[1], partials, _PRESENT)])[0]


def _float_frame(_: Node, tick: int, values: Floats) -> bytes:
    """The same header as ours, and none of the work that plain floats do not need."""
    return seal(0, tick, values.shape[1], 0, 0, b"", _floats(values))


def _floats(values: Floats) -> bytes:
    return values.T.astype("<f4").tobytes()


def _connected(url: str, **listening: object) -> MqttConnection:
    connection = MqttConnection(MqttBroker.from_url(url), **listening)
    if not connection.wait_connected(_CONNECT_S):
        connection.close()
        raise SystemExit(f"Cannot connect to the benchmark's own broker: {connection.trouble}")
    return connection
