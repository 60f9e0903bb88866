"""The Kafka topic that records every bundle and rollout of a pipeline.

Each record's key is JSON with a `version` and a `kind`. A bundle is written in numbered pieces.
An entry then says that a generation runs that bundle, and at which sites.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count, takewhile
from typing import NamedTuple

import orjson

from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.bundle.keys import format_duration
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import patiently
from thinwire.runtime.store import Store
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import reached_by_user
from thinwire.transport.kafka.topic import KafkaTopic, Topic
from thinwire.transport.kafka.writer import MAX_RECORD_BYTES
from thinwire.transport.topics import Topics

VERSION = 1
REREAD_AFTER_S = 1.0
"""Frames of an unknown generation cause a fresh look at most this often."""
REFRESH_EVERY_S = 5.0
_SITES_A_RECORD = 2000


class LogEntry(NamedTuple):
    generation: int
    bundle_id: str
    sites: Sequence[str] | None
    """None for every site."""


class BundleLog(Catalogue):
    """A catalogue that follows the topic.

    It keeps a copy in `store`, and writes that back to a topic that has lost any of it.
    """

    def __init__(
        self,
        base: Bundle,
        topic: Topic,
        store: Store,
        counters: Counters,
        stop: threading.Event,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(base)
        self._topic, self._store, self._counters, self._stop = topic, store, counters, stop
        self._monotonic = monotonic
        self.entries = [LogEntry(*it) for it in store.get("entries") or ()]
        """Each once, in the order in which they were last written."""
        self._in_topic: list[LogEntry] = []
        self._bundles = {base.id: base}
        self._offset = 0
        self._read_s = 0.0
        self._read()

    def bundle(self, bundle_id: str) -> Bundle:
        if bundle_id not in self._bundles:
            if not self.has(bundle_id):
                patiently(self._read, self._counters, self._stop)
            origin = f"bundle {bundle_id} in {self._topic.name}"
            self._bundles[bundle_id] = parse_bundle(self._content(bundle_id), origin)
        return self._bundles[bundle_id]

    def has(self, bundle_id: str) -> bool:
        return bundle_id in self._bundles or any(it.bundle_id == bundle_id for it in self.entries)

    def knows(self, generation: int) -> bool:
        return not generation or any(it.generation == generation for it in self.entries)

    def ids(self, generation: int) -> list[str]:
        if not self.knows(generation) and self._monotonic() - self._read_s > REREAD_AFTER_S:
            patiently(self._read, self._counters, self._stop)
        # A bundle may reach a device by a restart and the cloud by a rollout, or the other way.
        newest = self.entries[::-1]
        own = [it.bundle_id for it in newest if generation and it.generation == generation]
        started_first = sorted(newest, key=lambda it: it.generation > 0)
        return list(dict.fromkeys([*own, self.base.id, *(it.bundle_id for it in started_first)]))

    def refresh(self) -> None:
        if self._monotonic() - self._read_s > REFRESH_EVERY_S:
            with suppress(ConnectionError):
                self._read()

    def register(self) -> None:
        """Record that the cloud has started with the base bundle, unless that is known."""
        started = [it.bundle_id for it in self.entries if not it.generation]
        if started[-1:] != [self.base.id]:
            self.record(LogEntry(0, self.base.id, None), self.base)

    def record(self, entry: LogEntry, bundle: Bundle) -> None:
        """Write a bundle, unless it is there, and an entry for it."""
        if self.entries:
            # A bundle that can no longer be read says nothing of the pipeline's target.
            running = None
            with suppress(UserError, ImportError):
                running = _Target.of(self.bundle(self.entries[-1].bundle_id))
            if running:
                running.require(bundle)
        self._topic.append(self._records([entry], lambda _: bundle.to_bytes()))
        self._read()

    def _content(self, bundle_id: str) -> bytes:
        pieces = (self._store.get(f"bundle/{bundle_id}/{number}") for number in count())
        return b"".join(takewhile(bool, pieces))

    def _records(
        self, entries: list[LogEntry], content_of: Callable[[str], bytes]
    ) -> Iterator[tuple[bytes, bytes]]:
        def key(**fields: object) -> bytes:
            return orjson.dumps({"version": VERSION, **fields})

        written = {it.bundle_id for it in self._in_topic}
        for generation, bundle_id, sites in entries:
            content = b"" if bundle_id in written else content_of(bundle_id)
            written.add(bundle_id)
            for number, at in enumerate(range(0, len(content), MAX_RECORD_BYTES)):
                piece = content[at : at + MAX_RECORD_BYTES]
                yield key(kind="piece", bundle=bundle_id, number=number), piece
            for at in range(0, len(sites or [None]), _SITES_A_RECORD):
                some = orjson.dumps(sites and sites[at : at + _SITES_A_RECORD])
                yield key(kind="entry", bundle=bundle_id, generation=generation), some

    def _read(self) -> None:
        before = self.entries.copy()
        try:
            self._catch_up()
            if lost := [it for it in self.entries if it not in self._in_topic]:
                self._counters.warn(
                    "bundles",
                    f'"{self._topic.name}" has lost {len(lost)} of its entries. They are written '
                    "again from the cloud's own copy",
                )
                self._topic.append(self._records(lost, self._content))
                self._catch_up()
        finally:
            self._read_s = self._monotonic()
            if self.entries != before:
                self._store.put("entries", [tuple(it) for it in self.entries])
                self.changed()

    def _catch_up(self) -> None:
        topic = self._topic
        if topic.is_steady():
            stop = topic.end(0)
        else:
            _, starts, stops = topic.open()
            self._offset, stop, self._in_topic = starts[0], stops[0], []
            topic.follow({0: self._offset})
        while self._offset < stop:
            records = topic.poll().get(0, ())
            if not topic.is_steady():
                self._catch_up()
                return
            for record in records:
                self._take(record.key, record.value)
            self._offset = topic.progress(0)[0]

    def _take(self, key: bytes, value: bytes) -> None:
        try:
            fields = orjson.loads(key)
            if fields["version"] != VERSION:
                raise KeyError("version")
            if fields["kind"] == "piece":
                self._keep(f"bundle/{fields['bundle']}/", fields["number"], value)
                return
            entry = LogEntry(int(fields["generation"]), str(fields["bundle"]), orjson.loads(value))
            self.entries = [*(it for it in self.entries if it != entry), entry]
            self._in_topic.append(entry)
        except (KeyError, TypeError, ValueError):
            self._counters.set_aside(
                "record", self._topic.name, f"expected a record of version {VERSION}"
            )

    def _keep(self, prefix: str, number: int, piece: bytes) -> None:
        if self._store.get(f"{prefix}{number}") != piece:
            with self._store.transaction():
                # Files with one id may differ in what no prediction depends on, and in length.
                for name in () if number else self._store.names(prefix):
                    self._store.put(name, None)
                self._store.put(f"{prefix}{number}", piece)


class _Target(NamedTuple):
    """What a bundle predicts. Two that differ in it would overwrite each other's predictions."""

    columns: tuple[str, ...]
    horizon_ns: int
    classes: frozenset[str]

    @classmethod
    def of(cls, bundle: Bundle) -> "_Target":
        pipeline, classes = bundle.pipeline, frozenset(map(str, bundle.cloud.output.classes or ()))
        return cls(pipeline.recording.targets, pipeline.features.horizon_ns, classes)

    def require(self, bundle: Bundle) -> None:
        new = _Target.of(bundle)
        fewer, more = sorted((set(self.columns), set(new.columns)), key=len)
        # A rollout may add targets, and its rollback takes them away again.
        if new.horizon_ns == self.horizon_ns and (
            fewer <= more if fewer else new.classes == self.classes or new.classes & self.classes
        ):
            return
        raise UserError(
            f'{bundle.pipeline.origin}: the pipeline "{bundle.pipeline.name}" already predicts '
            f"{self}, and this bundle predicts {new}. Their predictions would mix, so give this "
            "one another `name` in its pipeline file."
        )

    def __str__(self) -> str:
        kind = f"one of {', '.join(sorted(self.classes)[:5])}" if self.classes else "a number"
        ahead = f" {format_duration(self.horizon_ns)} ahead" if self.horizon_ns else ""
        return (", ".join(f'"{it}"' for it in self.columns) or kind) + ahead


@contextmanager
def bundle_log_of(bundle: Bundle, kafka: str) -> Iterator[BundleLog]:
    """Open the bundle log of a bundle's pipeline for a command, which does not wait for Kafka."""
    name, counters = Topics(bundle.pipeline.name).kafka_bundles, Counters()
    topic = KafkaTopic(KafkaCluster.from_address(kafka), name, counters, kept=True)
    with closing(topic), closing(Store()) as store:
        with reached_by_user():
            bundle_log = BundleLog(bundle, topic, store, counters, threading.Event())
        yield bundle_log
