"""The cloud's first step: frames are checked, and addressed to the shard of their site.

Their bodies stay coded until the head needs them, so that they are small to pass between
processes and can be decoded for many sites at once.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked
from thinwire.flows.cloud_steps.waiting import can_wait, last_credible_tick, require_credible
from thinwire.flows.cloud_steps.watches.drift_watch import DriftWatch
from thinwire.operators.errors import BadData
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import read_clocks
from thinwire.transport.kafka.records import CaughtUp, DeadLetter, Delivery
from thinwire.transport.notices import is_notice


class ShardBatch(NamedTuple):
    """What a batch holds for one shard. Bytewax does not tell a logic its key, so this does."""

    shard: str
    frames: list[Checked]
    caught_up: list[CaughtUp]
    dead: list[DeadLetter]
    early: list[DeadLetter]
    """Frames that may be of use later, each as the dead letter that it would otherwise be."""


@lru_cache(maxsize=1 << 16)
def shard_of(site: str, shards: int) -> str:
    return str(crc32(site.encode()) % shards)


class FrameChecker:
    """Checks each frame against the bundle that it names."""

    def __init__(
        self,
        catalogue: Catalogue,
        shards: int,
        counters: Counters,
        clocks: Callable[[], Now] = read_clocks,
    ) -> None:
        self._clocks = clocks
        self._catalogue = catalogue
        self._shards = shards
        self._counters = counters
        self._drift = DriftWatch(catalogue, counters)

    def __call__(
        self, batch: list[Delivery | DeadLetter | CaughtUp]
    ) -> list[tuple[str, ShardBatch]]:
        by_shard: dict[str, list[Checked]] = {}
        caught_up: list[CaughtUp] = []
        dead: list[DeadLetter] = []
        now_ns = self._clocks().wall_ns
        for item in batch:
            if isinstance(item, Delivery):
                frames = by_shard.setdefault(shard_of(item.site, self._shards), [])
                self._check(item, now_ns, frames, dead)
            elif isinstance(item, CaughtUp):
                caught_up.append(item)
            else:
                dead.append(item)
        checked = [frame for frames in by_shard.values() for frame in frames]
        self._counters.counts["frames"] += len(checked)
        self._drift.add(checked)
        if caught_up:
            self._catalogue.refresh()
        names = list(map(str, range(self._shards))) if caught_up or dead else by_shard
        batches = {it: ShardBatch(it, by_shard.get(it, []), caught_up, [], []) for it in names}
        for letter in dead:
            if letter.site and can_wait(letter.cause, letter.payload):
                batches[shard_of(letter.site, self._shards)].early.append(letter)
            else:
                batches["0"].dead.append(letter)
        return list(batches.items())

    def _check(
        self, delivery: Delivery, now_ns: int, frames: list[Checked], dead: list[DeadLetter]
    ) -> None:
        site, payloads, arrived_ns = delivery
        check, pipeline = self._catalogue.check, self._catalogue.base.pipeline
        age_s = max(now_ns - arrived_ns, 0) / 1e9 if arrived_ns else 0.0
        last_stop = last_credible_tick(pipeline, arrived_ns, now_ns) + 1
        for node, payload in payloads:
            try:
                frame = check(site, node, payload, age_s)
                if frame[4][1] > last_stop:
                    require_credible(self._catalogue, frame, arrived_ns, now_ns)
                frames.append(frame)
            except BadData as error:
                if not is_notice(payload):
                    dead.append(DeadLetter(site, node, error.cause, str(error), payload))
