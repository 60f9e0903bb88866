"""The cloud's first step: frames to runs of partials, addressed to the shard of their site."""

import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from thinwire.bundle.keys import format_duration
from thinwire.bundle.pipeline import SECOND_NS
from thinwire.edge.notices import is_notice
from thinwire.edge.tally import Tally
from thinwire.flows.catalogue import Catalogue, Edition
from thinwire.flows.drift_watch import DriftWatch
from thinwire.flows.records import DeadLetter, Delivery, Pulse
from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData


class Heard(NamedTuple):
    """A run from the input at `slot` of an edition's bundle."""

    site: str
    edition: Edition
    slot: int
    run: Run
    age_s: float


class Parcel(NamedTuple):
    """What a batch holds for one shard. Bytewax does not tell a logic its key, so this does."""

    shard: str
    items: list[Heard | Pulse]


ForShard = tuple[str, Parcel]


@lru_cache(maxsize=1 << 16)
def shard_of(site: str, shards: int) -> str:
    return str(crc32(site.encode()) % shards)


class Decoder:
    """Decodes a batch node by node, so that its cost does not depend on the number of sites."""

    def __init__(self, catalogue: Catalogue, shards: int, tally: Tally) -> None:
        self._catalogue = catalogue
        self._shards = shards
        self._tally = tally
        self._drift = DriftWatch(catalogue, tally)

    def __call__(self, batch: list[Delivery | DeadLetter | Pulse]) -> list[ForShard | DeadLetter]:
        by_node: dict[str, tuple[list[Delivery], list[bytes]]] = {}
        pulses: list[Heard | Pulse] = []
        dead: list[DeadLetter] = []
        for item in batch:
            if isinstance(item, Delivery):
                for node, payload in item.frames:
                    deliveries, payloads = by_node.setdefault(node, ([], []))
                    deliveries.append(item)
                    payloads.append(payload)
            elif isinstance(item, Pulse):
                pulses.append(item)
            else:
                dead.append(item)

        by_shard: dict[str, list[Heard | Pulse]] = {}
        for node, (deliveries, payloads) in by_node.items():
            self._tally.counts["frames"] += len(payloads)
            for heard in self._decode(node, deliveries, payloads):
                if isinstance(heard, Heard):
                    by_shard.setdefault(shard_of(heard.site, self._shards), []).append(heard)
                else:
                    dead.append(heard)
        for shard in map(str, range(self._shards) if pulses else ()):
            by_shard.setdefault(shard, []).extend(pulses)
        for letter in dead:
            source = f"{letter.site}/{letter.node}" if letter.site else "kafka"
            self._tally.set_aside(letter.cause, source, letter.detail)
        return [*((shard, Parcel(shard, items)) for shard, items in by_shard.items()), *dead]

    def _decode(
        self, node: str, deliveries: list[Delivery], payloads: list[bytes]
    ) -> Iterator[Heard | DeadLetter]:
        pipeline, now_ns = self._catalogue.base.pipeline, time.time_ns()
        results = self._catalogue.decode(node, payloads)
        self._drift.add(node, deliveries, payloads, results)
        for (site, _, arrived_ns), payload, it in zip(deliveries, payloads, results, strict=True):
            if isinstance(it, BadData):
                if not is_notice(payload):
                    yield DeadLetter(site, node, it.cause, str(it), payload)
            elif arrived_ns is None:
                yield Heard(site, *it, 0.0)
            elif pipeline.is_ahead(it[2].stop - 1, arrived_ns):
                ahead_s = (it[2].stop * pipeline.hop_ns - arrived_ns) // SECOND_NS
                detail = (
                    f"its ticks are {ahead_s} s in the future, and `max_ahead` is "
                    f"{format_duration(pipeline.max_ahead_ns)}. Set the device's clock"
                )
                yield DeadLetter(site, node, "clock", detail, payload)
            else:
                yield Heard(site, *it, max(now_ns - arrived_ns, 0) / 1e9)
