"""A replay's frames on their way through real brokers, or back out of Kafka."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow, Stream

from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.node_set import Frames
from thinwire.edge.uplink.outbox import Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.bridge import Forwarder, carry
from thinwire.flows.cloud_steps.source import FrameSource
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.format import peek
from thinwire.operators.frames.header import generation_of
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.retention import DEFAULT_OUTBOX_BYTES
from thinwire.runtime.sinks import CallSink
from thinwire.runtime.store import Store
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import Extent, extent_of, reached_by_user
from thinwire.transport.kafka.records import Delivery
from thinwire.transport.kafka.writer import KafkaWriter
from thinwire.transport.link import Link
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

RETENTION_MS = 86_400_000
GIVE_UP_AFTER_S = 60.0
_RECEIPTS_S = 0.05
_MOST_UNCONFIRMED = 5000
_ALL_TIME_NS = 2**63 - 1


def through_brokers(
    frames: Stream[Frames], bundle: Bundle, mqtt: str, kafka: str, counters: Counters
) -> Stream[Any]:
    """Run a flow's frames over MQTT and a bridge into Kafka, and return a flow that reads them.

    The topics are not the deployed jobs', and sites go under names that only this run uses.
    """
    topics = Topics(f"{bundle.pipeline.name}-replay")
    broker, cluster = MqttBroker.from_url(mqtt), KafkaCluster.from_address(kafka)
    with reached_by_user():
        cluster.ensure_topic(topics.kafka_frames, retention_ms=RETENTION_MS)
        before = extent_of(cluster, topics.kafka_frames)
    run, stop = secrets.token_hex(4), threading.Event()
    aliases: dict[str, str] = {}
    with ExitStack() as stack:
        writer = KafkaWriter(cluster, Counters(), stop)
        bridge = Forwarder(broker, writer, topics, [topics.uplinks()], Counters())
        require_connected(stack.enter_context(closing(bridge)).connection)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(stop.set)
        carrying = pool.submit(carry, bridge, _RECEIPTS_S, Counters(), stop)
        outbox = Outbox(stack.enter_context(closing(Store())), DEFAULT_OUTBOX_BYTES, counters)
        uplink = Uplink(
            broker, [topics.uplinks()], outbox, counters, receipts_s=_RECEIPTS_S, keepalive_s=60
        )
        require_connected(stack.enter_context(closing(uplink)).connection)

        def drain(down_to: int) -> None:
            left, since_s = outbox.frames, time.monotonic()
            uplink.send((), since_s)
            while outbox.frames > down_to or outbox.size > outbox.limit_bytes / 2:
                time.sleep(0.002)
                uplink.send((), now_s := time.monotonic(), finishing=not down_to)
                if carrying.done():
                    carrying.result()
                if refusal := uplink.connection.refusal or bridge.connection.refusal:
                    raise UserError(refusal)
                if outbox.frames < left:
                    left, since_s = outbox.frames, now_s
                elif now_s - since_s > GIVE_UP_AFTER_S:
                    raise ConnectionError(f"no frame got through {mqtt} and {kafka} for a minute.")

        def send(frames: Frames) -> None:
            alias = aliases.setdefault(frames.site, f"{run}{len(aliases)}")
            outbox.add(topics.link(alias, frames.node), frames.payloads)
            drain(_MOST_UNCONFIRMED)

        op.output("uplink", frames, CallSink(send))
        run_flow(frames.flow())
        drain(0)

    sites = {alias: site for site, alias in aliases.items()}
    extent = extent_of(cluster, topics.kafka_frames)._replace(starts=before.stops)

    def ours(item: Any) -> Delivery | None:
        # Recorded times say nothing about a device's clock, so the time of arrival is dropped.
        if isinstance(item, Delivery) and item.site in sites:
            return Delivery(sites[item.site], item.frames)
        return None

    return op.filter_map("ours", _read(bundle, cluster, topics, extent, counters), ours)


def stored_frames(
    bundle: Bundle,
    kafka: str,
    since: datetime | None,
    until: datetime | None,
    measure: Callable[[Frames], None],
    counters: Counters,
) -> tuple[Stream[Any], range]:
    """Return a flow of the deployed pipeline's frames that bear on some times, and those times."""
    pipeline, cluster = bundle.pipeline, KafkaCluster.from_address(kafka)
    times_ns = range(_to_ns(since, -_ALL_TIME_NS), _to_ns(until, _ALL_TIME_NS))
    if not times_ns:
        raise UserError(f"--since: expected a time before --until, got {since}.")
    topics, horizon_ns = Topics(pipeline.name), pipeline.features.horizon_ns
    earliest_ns = times_ns[0] - horizon_ns - (bundle.cloud.look_back - 1) * pipeline.hop_ns
    first, last = pipeline.tick_at(earliest_ns), pipeline.tick_at(times_ns[-1] - horizon_ns)
    # A frame can arrive any time after its ticks, but is refused if it comes long before them.
    arrived_ns = earliest_ns - pipeline.max_ahead_ns if since else None
    with reached_by_user():
        extent = extent_of(cluster, topics.kafka_frames, arrived_ns)
    senders = {node.name for node in bundle.inputs}

    def wanted(item: Any) -> Any:
        if not isinstance(item, Delivery):
            return item
        kept = []
        for node, payload in item.frames:
            try:
                header = peek(frame := generation_of(payload)[1])
            except BadData:
                kept.append((node, payload))
                continue
            if header.start <= last and header.stop > first:
                kept.append((node, payload))
                if node in senders:
                    measure(Frames(item.site, node, None, [frame]))
        return item._replace(frames=kept)

    return op.map("wanted", _read(bundle, cluster, topics, extent, counters), wanted), times_ns


def require_connected(connection: Link) -> None:
    """Refuse to go on without the broker."""
    if not connection.wait_connected(5):
        advice = "" if connection.refusal else ". Check --mqtt, or start one with `thinwire up`."
        raise UserError(f"{connection.trouble}{advice}")


def _read(
    bundle: Bundle, cluster: KafkaCluster, topics: Topics, extent: Extent, counters: Counters
) -> Stream[Any]:
    stop = threading.Event()
    source = FrameSource(
        cluster, topics.kafka_frames, extent, counters, stop, bounded=True, pipeline=bundle.pipeline
    )
    return op.input("frames", Dataflow("from_kafka"), source)


def _to_ns(moment: datetime | None, default: int) -> int:
    if moment is None:
        return default
    since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since_epoch // timedelta(microseconds=1) * 1000
