"""The signed offers and shares of every rollout, kept in Kafka so that a bridge can repeat them.

A broker that restarts forgets its retained messages, and only `rollout` has the key to sign new
ones. So it also writes them to the bundles topic. There they pose as the pieces of a bundle that
no entry names, which every release of the cloud passes over.
"""

import logging
import secrets
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import orjson

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import rest
from thinwire.transport import pieces
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.topic import KafkaTopic, Topic
from thinwire.transport.kafka.writer import MAX_RECORD_BYTES
from thinwire.transport.link import Link
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.topics import Topics

_KEY = {"version": 1, "kind": "piece", "bundle": "offers", "number": 0}
_LENGTHS = struct.Struct("<HI")
_GIVE_UP_AFTER_S = 120.0
_LOOK_EVERY_S = 0.2
_RETRY_S = 5.0

log = logging.getLogger(__name__)


def record_offers(topic: Topic, messages: Mapping[str, bytes]) -> None:
    """Write a rollout's retained messages. An empty one clears its topic, as in MQTT."""
    content = b"".join(
        _LENGTHS.pack(len(name), len(payload)) + name.encode() + payload
        for name, payload in messages.items()
    )
    key = _KEY | {"batch": secrets.token_hex(8), "bytes": len(content)}
    topic.append(
        (orjson.dumps(key | {"at": at}), content[at : at + MAX_RECORD_BYTES])
        for at in range(0, len(content), MAX_RECORD_BYTES)
    )


def recorded_offers(topic: Topic) -> dict[str, bytes]:
    """Return the messages that a broker would hold if it had never forgotten any."""
    _, starts, stops = topic.open()
    topic.follow({0: (offset := starts[0])})
    kept: dict[str, bytes] = {}
    batches: dict[str, bytearray] = {}
    while offset < stops[0]:
        for record in topic.poll().get(0, ()):
            with suppress(KeyError, TypeError, ValueError, struct.error):
                key = orjson.loads(record.key)
                content = batches.setdefault(key["batch"], bytearray())
                # Kafka may hold a record twice. A batch counts only once it is whole.
                if key["at"] == len(content):
                    content += record.value
                    if len(content) == key["bytes"]:
                        kept |= _unpack(bytes(batches.pop(key["batch"])))
                        kept = {name: payload for name, payload in kept.items() if payload}
        if not topic.is_steady():
            raise ConnectionError(f'"{topic.name}" changed while it was read')
        offset = topic.progress(0)[0]
    return kept


def _unpack(content: bytes) -> Iterator[tuple[str, bytes]]:
    at = 0
    while at < len(content):
        name_bytes, payload_bytes = _LENGTHS.unpack_from(content, at)
        name_at = at + _LENGTHS.size
        at = (payload_at := name_at + name_bytes) + payload_bytes
        yield content[name_at:payload_at].decode(), content[payload_at:at]


def require_retaining(connection: MqttConnection) -> None:
    if not connection.limits.retains:
        raise UserError(
            f"{connection.broker.url} keeps no retained messages, which a rollout needs. Turn them "
            "on, or start the nodes again with the new bundle."
        )


def retain(messages: Iterable[tuple[str, bytes]], connection: MqttConnection) -> None:
    """Have the broker keep each message, and wait until it has said so."""
    require_retaining(connection)
    connects, deadline_s = connection.connects, time.monotonic() + _GIVE_UP_AFTER_S
    for topic, payload in messages:
        for piece in pieces.cut(topic, payload, connection):
            connection.publish(*piece, 1, retain=True)
    while connection.unacknowledged and not connection.refusal and time.monotonic() < deadline_s:
        rest(0.01)
    if connection.refusal:
        raise UserError(connection.refusal)
    if connection.unacknowledged or not connection.connected or connection.connects != connects:
        raise ConnectionError(f"{connection.broker.url} did not take the whole rollout")


@contextmanager
def offering_again(
    link: Link, broker: MqttBroker, cluster: KafkaCluster, topics: Topics, counters: Counters
) -> Iterator[None]:
    """Meanwhile, repeat every rollout each time that `link` connects to `broker`."""
    stop = threading.Event()

    def watch() -> None:
        offered_on = 0
        while not stop.wait(_LOOK_EVERY_S):
            if link.connected and (connects := link.connects) != offered_on:
                try:
                    _offer_again(broker, cluster, topics, counters)
                    offered_on = connects
                except ConnectionError as error:
                    counters.warn("rollouts", f"rollouts are not yet offered again: {error}")
                    stop.wait(_RETRY_S)

    threading.Thread(target=watch, name="thinwire-offers", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _offer_again(
    broker: MqttBroker, cluster: KafkaCluster, topics: Topics, counters: Counters
) -> None:
    offered: dict[str, bytes] = {}
    kept: dict[str, bytes] = {}
    try:
        if cluster.describe(topics.kafka_bundles) is None:
            return
        with closing(KafkaTopic(cluster, topics.kafka_bundles, Counters())) as topic:
            # A rollout that was made meanwhile may just have been overwritten, so look again.
            while (kept := recorded_offers(topic)) != offered:
                with MqttConnection(broker) as connection:
                    if not connection.wait_connected(_RETRY_S) and not connection.refusal:
                        raise ConnectionError(connection.trouble)
                    retain((it for it in kept.items() if offered.get(it[0]) != it[1]), connection)
                log.info("offered the recorded rollouts again")
                offered = kept
        counters.problem("rollouts", None)
    except UserError as error:
        problem = f"rollouts will not outlast a restart of the broker: {error}"
        counters.warn("rollouts", problem)
        # A fleet that has had no rollout need not let its bridge read the bundles topic.
        counters.problem("rollouts", problem if kept else None)
