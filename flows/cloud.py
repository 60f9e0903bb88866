"""The cloud flow: frames are decoded, joined by site and tick, and passed through the head."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow, Stream

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.keys import parse_duration
from thinwire.flows.alert_steps.outlets import AlertOutlets
from thinwire.flows.alert_steps.rules_file import RulesLike, load_rules
from thinwire.flows.alert_steps.shard import AlertShard, alert_steps
from thinwire.flows.cloud_steps.bundle_log import BundleLog
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.cloud_steps.predict import ROWS_A_TEXT, Predictions, predict
from thinwire.flows.cloud_steps.replies import require_way_back
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.source import FrameSource
from thinwire.flows.cloud_steps.state_folder import (
    SHARDS,
    cluster_settings,
    explaining_faults,
    lanes_in,
    recovery_in,
)
from thinwire.flows.cloud_steps.watches.live_watch import LiveWatch
from thinwire.flows.cloud_steps.write import Outputs, site_notes
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import STATE_FOLDER, Stopped, patiently, run_flow
from thinwire.runtime.monitor import monitor
from thinwire.runtime.sinks import DurableSink
from thinwire.runtime.store import Store
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import extent_of
from thinwire.transport.kafka.records import DeadLetter
from thinwire.transport.kafka.topic import KafkaTopic
from thinwire.transport.kafka.topic_settings import PARTITIONS, prepare_topic
from thinwire.transport.kafka.writer import KafkaWriter
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

log = logging.getLogger(__name__)


def predictions_from(
    frames: Stream[Any],
    catalogue: Catalogue,
    shards: int,
    open_shard: Callable[[Any], Shard],
    counters: Counters,
    block_rows: int = ROWS_A_TEXT,
) -> Stream[Predictions | DeadLetter]:
    """The steps between frames and predictions, for the deployed job and for replay."""
    batches = op.flat_map_batch("sort", frames, FrameChecker(catalogue, shards, counters))
    joined = op.key_rm("unkey", op.stateful_batch("join", batches, open_shard))
    return op.flat_map_batch("head", joined, partial(predict, catalogue, block_rows))


def run_cloud(
    bundle: BundleLike,
    *,
    kafka: str,
    state: str | PathLike[str] | None = None,
    wait: str | None = None,
    mqtt: str | None = None,
    output: str | PathLike[str] | None = None,
    one_per_record: bool = False,
    alerts: RulesLike | None = None,
    addresses: Sequence[str] = (),
    process: int = 0,
    metrics: str | None = None,
    stop: threading.Event | None = None,
) -> dict[str, Any]:
    """Emit predictions until `stop` is set, and return what was counted.

    `alerts` is a file of rules. For a cluster, give each process the same `addresses` and `state`,
    and its own `process`.
    """
    bundle, stop, counters = load_bundle(bundle), stop or threading.Event(), Counters()
    require_way_back(bundle, mqtt)
    rules = None if alerts is None else load_rules(alerts, bundle)
    wait_s = (bundle.pipeline.wait_ns if wait is None else parse_duration(wait)) / 1e9
    folder = Path(state or STATE_FOLDER / bundle.pipeline.name / "cloud")
    topics, cluster = Topics(bundle.pipeline.name), KafkaCluster.from_address(kafka)
    broker = MqttBroker.from_url(mqtt) if mqtt else None
    settings = cluster_settings(addresses, process)

    def open_frames() -> FrameSource:
        partitions = prepare_topic(cluster, topics.kafka_frames).partitions
        prepare_topic(cluster, topics.kafka_predictions, partitions)
        prepare_topic(cluster, topics.kafka_dead_letters)
        topic, lanes = topics.kafka_frames, lanes_in(folder) or max(partitions, PARTITIONS)
        extent, pipeline = extent_of(cluster, topic), bundle.pipeline
        return FrameSource(cluster, topic, extent, counters, stop, pipeline=pipeline, lanes=lanes)

    def open_bundle_log() -> BundleLog:
        opened = BundleLog(bundle, bundles, store, counters, stop)
        opened.register()
        return opened

    with suppress(Stopped), explaining_faults(folder), ExitStack() as stack:
        stack.enter_context(monitor("cloud", counters, metrics))
        # The store checks the folder's format version, and keeps a second copy of this process out.
        store = stack.enter_context(closing(Store(folder / f"process-{process}.db")))
        recovery = recovery_in(folder)
        source = stack.enter_context(closing(patiently(open_frames, counters, stop)))
        bundles = KafkaTopic(cluster, topics.kafka_bundles, counters, stop, kept=True)
        stack.callback(bundles.close)
        bundle_log = patiently(open_bundle_log, counters, stop)
        writer = stack.enter_context(closing(KafkaWriter(cluster, counters, stop)))
        path = Path(output) if output else None
        outputs = Outputs(
            topics, writer, counters, one_per_record=one_per_record, mqtt=broker, path=path
        )
        sink = DurableSink(stack.enter_context(closing(outputs)), process)
        tell = patiently(lambda: site_notes(cluster, topics, writer), counters, stop)

        live = LiveWatch(counters)

        def open_shard(resumed: Any) -> Shard:
            shard = Shard(
                bundle_log, wait_s, folder, resumed, counters, tell=tell, live_error=live.error_at
            )
            return stack.enter_context(closing(shard))

        flow = Dataflow("cloud")
        frames = op.input("frames", flow, source)
        results = predictions_from(frames, bundle_log, SHARDS, open_shard, counters)
        if bundle.pipeline.heartbeat_ticks:
            op.inspect("live_error", results, live)
        if rules:
            outlets = AlertOutlets(rules, topics, cluster, writer, outputs.mqtt, counters, stop)

            def open_alerts(resumed: Any) -> AlertShard:
                shard = AlertShard(rules, bundle.pipeline, wait_s, folder, outlets, resumed)
                return stack.enter_context(closing(shard))

            alert_steps(results, frames, rules, open_alerts)
        op.output("write", op.key_on("here", results, lambda _: sink.key), sink)

        log.info("predicting with bundle %s into %s", bundle.id, topics.kafka_predictions)
        run_flow(flow, recovery_config=recovery, **settings)
        writer.flush()
    return counters.summary()
