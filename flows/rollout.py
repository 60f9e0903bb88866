"""Changing the model on a running fleet."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from os import PathLike
from typing import Any

from thinwire.bundle.bundle import Bundle, BundleLike, load_bundle
from thinwire.bundle.keys import format_duration
from thinwire.flows.cloud_steps.bundle_log import REREAD_AFTER_S, BundleLog, LogEntry, bundle_log_of
from thinwire.flows.offer_log import record_offers, recorded_offers, require_retaining, retain
from thinwire.flows.replay_steps.via_brokers import require_connected
from thinwire.operators.errors import UserError
from thinwire.operators.frames.header import MAX_GENERATION
from thinwire.runtime.counters import Counters
from thinwire.transport import offers
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.topic import KafkaTopic
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.offers import Offer
from thinwire.transport.pieces import cut
from thinwire.transport.topics import Topics, escape


def rollout(
    bundle: BundleLike,
    *,
    key: str | PathLike[str],
    mqtt: str,
    kafka: str,
    sites: Sequence[str] | None,
    back: bool = False,
) -> dict[str, Any]:
    """Offer a bundle to `sites`, or with None to every site, and return what was offered.

    With `back`, `bundle` only names the pipeline, and what is offered is the bundle that every
    site had before the latest rollout. Offering the latest bundle again widens or repeats it.
    """
    bundle, signer, broker = load_bundle(bundle), offers.signing_key(key), MqttBroker.from_url(mqtt)
    if isinstance(sites, str) or (sites is not None and not [escape(site) for site in sites]):
        raise UserError("expected a list of sites, or None for every site.")
    with bundle_log_of(bundle, kafka) as bundle_log, MqttConnection(broker) as connection:
        require_connected(connection)
        require_retaining(connection)
        latest = _latest(bundle_log)
        if back:
            bundle = bundle_log.bundle(_before(latest, bundle_log).bundle_id)
        _check_fits(bundle, bundle_log.bundle(latest.bundle_id))
        shares = {node: bundle.to_bytes(node) for node in bundle.pipeline.devices}
        topics, cluster = Topics(bundle.pipeline.name), KafkaCluster.from_address(kafka)
        with closing(KafkaTopic(cluster, topics.kafka_bundles, Counters())) as topic:
            kept = recorded_offers(topic)
        # Files with one id may differ in when they send, and nodes take a generation only once.
        is_same = all(
            kept.get(topics.part(node, latest.generation), share) == share
            for node, share in shares.items()
        )
        again = latest.generation > 0 and latest.bundle_id == bundle.id and is_same and not back
        generation = latest.generation + (not again)
        if generation > MAX_GENERATION:
            raise UserError(f"expected at most {MAX_GENERATION} rollouts. Rename the pipeline.")
        bundle_log.record(LogEntry(generation, bundle.id, sites and list(sites)), bundle)
        # The cloud looks at the bundle log again only so often, and must know before a frame comes.
        time.sleep(0 if again else 1.2 * REREAD_AFTER_S)

        messages = dict(_messages(bundle, generation, sites, shares, signer))
        if sites is None:
            older = range(max(generation - 64, 1), generation)
            for part in (topics.part(node, it) for it in older for node in shares):
                messages |= {it: b"" for it, _ in cut(part, kept.get(part, b""), connection)}
        with closing(KafkaTopic(cluster, topics.kafka_bundles, Counters())) as topic:
            record_offers(topic, messages)
        try:
            retain(messages.items(), connection)
        except ConnectionError as error:
            raise ConnectionError(f"{error}. Run it again.") from error
    return {
        "bundle": bundle.id,
        "generation": generation,
        "sites": sites,
        "share_bytes": {node: len(share) for node, share in shares.items()},
    }


def _latest(bundle_log: BundleLog) -> LogEntry:
    if not bundle_log.entries:
        raise UserError(
            f'Kafka knows no cloud job of the pipeline "{bundle_log.base.pipeline.name}", so '
            "there is nothing to roll out to. Check the name, and start `thinwire cloud` first."
        )
    return max(reversed(bundle_log.entries), key=lambda entry: entry.generation)


def _before(latest: LogEntry, bundle_log: BundleLog) -> LogEntry:
    earlier = [
        it for it in bundle_log.entries if it.generation < latest.generation and not it.sites
    ]
    if not earlier:
        raise UserError("--back: there has been no rollout to go back from.")
    before = max(reversed(earlier), key=lambda entry: entry.generation)
    if before.bundle_id == latest.bundle_id:
        raise UserError(
            "--back: the latest rollout left the model as it was, and Kafka keeps one file for "
            "each model. Roll out the old file instead."
        )
    return before


def _check_fits(new: Bundle, running: Bundle) -> None:
    """Ticks, topics and access rules must mean the same to both."""

    def shape(bundle: Bundle) -> dict[str, Any]:
        pipeline = bundle.pipeline
        links = sorted(f"{name} > {it.parent or 'cloud'}" for name, it in pipeline.devices.items())
        return {
            "step": format_duration(pipeline.step_ns),
            "hop": format_duration(pipeline.hop_ns),
            "offset": f"{pipeline.features.offset_ticks} steps",
            "devices": ", ".join(links),
            "send": "on_change" if pipeline.heartbeat_ticks else "always",
            "gateways": "passing frames on" if pipeline.relays else "merging frames",
            # Only a fleet that was started for it has the way back that "learnt" needs.
            "offload": "learnt" if pipeline.offload.is_learnt else "always or never",
        }

    for (name, now), then in zip(shape(running).items(), shape(new).values(), strict=True):
        if now != then:
            raise UserError(
                f"{new.pipeline.origin}: a rollout cannot change the {name}, from {now} to {then}. "
                "Deploy this as a pipeline of another name."
            )


def _messages(
    bundle: Bundle,
    generation: int,
    sites: Sequence[str] | None,
    shares: dict[str, bytes],
    signer: Any,
) -> Iterator[tuple[str, bytes]]:
    pipeline, topics = bundle.pipeline, Topics(bundle.pipeline.name)
    needed = sorted({it for name in bundle.devices for it in (name, *pipeline.ancestors(name))})
    addressed: Sequence[str | None] = [None] if sites is None else sites
    for node, share in shares.items():
        yield topics.part(node, generation), share
        facts = (generation, bundle.id, offers.digest_of(share), needed, bundle.cloud.look_back)
        for site in addressed:
            offer = Offer(pipeline.name, site, node, *facts)
            yield topics.offers(site, node), offers.sign(offer, signer)
