"""The Kafka topic that records every bundle and rollout of a pipeline.

Each record's key is JSON with a `version` and a `kind`. A bundle is written in numbered pieces.
An entry then says that a generation runs that bundle, and at which sites.
"""

import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import orjson

from thinwire.bundle.bundle import Bundle, parse_bundle
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import Stopped, patiently
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader, extent_of, reached_by_user
from thinwire.transport.kafka.writer import MAX_RECORD_BYTES, KafkaWriter
from thinwire.transport.topics import Topics

VERSION = 1
REREAD_AFTER_S = 1.0
"""Frames of an unknown generation cause a fresh look at most this often."""
_PATIENCE_S = 5.0
_BASES_TRIED = 3
_SITES_A_RECORD = 2000


class LogEntry(NamedTuple):
    generation: int
    bundle_id: str
    sites: Sequence[str] | None
    """None for every site."""


class BundleLog(Catalogue):
    """A catalogue that reads the topic again whenever it meets something new."""

    def __init__(
        self, base: Bundle, cluster: KafkaCluster, counters: Counters, stop: threading.Event
    ) -> None:
        super().__init__(base)
        self._cluster, self._counters, self._stop = cluster, counters, stop
        self._topic = Topics(base.pipeline.name).kafka_bundles
        self.entries: list[LogEntry] = []
        self._ids: dict[int, list[str]] = {}
        self._bundles = {base.id: base}
        self._offset = 0
        self._read_s = 0.0
        # Most bundles are never needed again, so their pieces wait on disk.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._pieces: dict[str, dict[int, tuple[int, int]]] = {}
        cluster.ensure_topic(self._topic, partitions=1, retention_ms=-1)
        self._read()

    def close(self) -> None:
        self._file.close()

    def bundle(self, bundle_id: str) -> Bundle:
        if bundle_id not in self._bundles:
            if not any(entry.bundle_id == bundle_id for entry in self.entries):
                patiently(self._read, self._counters, self._stop)
            content = bytearray()
            for _, (offset, size) in sorted(self._pieces.get(bundle_id, {}).items()):
                self._file.seek(offset)
                content += self._file.read(size)
            origin = f"bundle {bundle_id} in {self._topic}"
            self._bundles[bundle_id] = parse_bundle(bytes(content), origin)
        return self._bundles[bundle_id]

    def has(self, bundle_id: str) -> bool:
        return bundle_id in self._bundles or bundle_id in self._pieces

    def ids(self, generation: int) -> list[str]:
        if not generation:
            # Devices that were started with an earlier bundle may still hold frames of it.
            return list(dict.fromkeys([self.base.id, *self._ids.get(0, ())]))[:_BASES_TRIED]
        if generation not in self._ids and time.monotonic() - self._read_s > REREAD_AFTER_S:
            patiently(self._read, self._counters, self._stop)
        return self._ids.get(generation, [])[:1]

    def register(self) -> None:
        """Record that the cloud has started with the base bundle, unless that is known."""
        if self._ids.get(0, [None])[0] != self.base.id:
            self.record(LogEntry(0, self.base.id, None), self.base)

    def record(self, entry: LogEntry, bundle: Bundle) -> None:
        """Write a bundle, unless it is there, and an entry for it."""
        with closing(KafkaWriter(self._cluster, self._counters, self._stop)) as writer:

            def send(value: bytes, **key: object) -> None:
                writer.send(self._topic, orjson.dumps({"version": VERSION, **key}), value)

            if not any(it.bundle_id == entry.bundle_id for it in self.entries):
                content = bundle.to_bytes()
                for number, at in enumerate(range(0, len(content), MAX_RECORD_BYTES)):
                    piece = content[at : at + MAX_RECORD_BYTES]
                    send(piece, kind="piece", bundle=entry.bundle_id, number=number)
                    writer.flush()
            for at in range(0, len(entry.sites or [None]), _SITES_A_RECORD):
                sites = entry.sites and entry.sites[at : at + _SITES_A_RECORD]
                fields = {"bundle": entry.bundle_id, "generation": entry.generation}
                send(orjson.dumps(sites), kind="entry", **fields)
            writer.flush()
        self._read()

    def _read(self) -> None:
        self._read_s = time.monotonic()
        _, starts, stops = extent_of(self._cluster, self._topic)
        if not starts[0] <= self._offset <= stops[0]:
            self._offset = starts[0]
        if self._offset == stops[0]:
            return
        offsets = {0: self._offset}
        with closing(KafkaReader(self._cluster, self._topic, offsets, Counters())) as reader:
            while not reader.has_reached(0, stops[0]):
                for record in reader.take(0, 1 << 30):
                    self._take(record.key, record.value)
                    self._offset = record.offset + 1
                time.sleep(0.002)
                if self._stop.is_set() and time.monotonic() - self._read_s > _PATIENCE_S:
                    raise Stopped

    def _take(self, key: bytes, value: bytes) -> None:
        try:
            fields = orjson.loads(key)
            if fields["version"] != VERSION:
                raise KeyError("version")
            bundle_id = fields["bundle"]
            if fields["kind"] == "piece":
                place = (self._file.seek(0, 2), self._file.write(value))
                self._pieces.setdefault(bundle_id, {})[fields["number"]] = place
            else:
                self.entries.append(LogEntry(fields["generation"], bundle_id, orjson.loads(value)))
                self._ids.setdefault(fields["generation"], []).insert(0, bundle_id)
        except (orjson.JSONDecodeError, KeyError, TypeError):
            self._counters.set_aside(
                "record", self._topic, f"expected a record of version {VERSION}"
            )


def bundle_log_of(bundle: Bundle, kafka: str) -> closing[BundleLog]:
    """Open the bundle log of a bundle's pipeline for a command, which does not wait for Kafka."""
    with reached_by_user():
        return closing(
            BundleLog(bundle, KafkaCluster.from_address(kafka), Counters(), threading.Event())
        )
