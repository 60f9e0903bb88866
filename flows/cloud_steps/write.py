"""Where a deployed cloud writes: Kafka, and on request MQTT and a file."""

import csv
import logging
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import polars as pl

from thinwire.flows.cloud_steps.json_lines import json_lines
from thinwire.flows.cloud_steps.predict import Predictions, to_table
from thinwire.flows.cloud_steps.replies import replies
from thinwire.operators.errors import UserError
from thinwire.operators.join.revisions import account
from thinwire.recordings.writer import write_text
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.records import DeadLetter, SiteNote
from thinwire.transport.kafka.topic_settings import prepare_topic
from thinwire.transport.kafka.writer import MAX_RECORD_BYTES, KafkaWriter
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.topics import Topics

MAX_UNSENT_MESSAGES = 100_000
_TAIL_BYTES = 1 << 20
_CSV_START, _JSON_START = b"site,time,prediction,", b'{"site":'
_SEVERAL_TARGETS = re.compile(rb"site,time,.*,revision,bundle,made_at,")

log = logging.getLogger(__name__)


def site_notes(
    cluster: KafkaCluster, topics: Topics, kafka: KafkaWriter
) -> Callable[[SiteNote], None]:
    """Return what writes notes for `status`. Predictions do not depend on the right to do so."""
    try:
        prepare_topic(cluster, topics.kafka_sites)
    except UserError as error:
        log.warning("%s Until then, `status` sees only the sites of its look-back", error)
        return lambda note: None
    return lambda note: kafka.send(topics.kafka_sites, note.site.encode(), note.to_json())


class Outputs:
    """Writes predictions and dead letters. Kafka and the file get each at least once."""

    def __init__(
        self,
        topics: Topics,
        kafka: KafkaWriter,
        counters: Counters,
        *,
        one_per_record: bool = False,
        mqtt: MqttBroker | None = None,
        path: Path | None = None,
    ) -> None:
        self._topics = topics
        self._kafka = kafka
        self._counters = counters
        self._one_per_record = one_per_record
        with ExitStack() as stack:
            self._file = path and stack.enter_context(closing(GrowingFile(path)))
            self.mqtt = stack.enter_context(MqttConnection(mqtt)) if mqtt else None
            if self.mqtt and not self.mqtt.wait_connected(5) and self.mqtt.refusal:
                raise UserError(self.mqtt.refusal)
            self.close = stack.pop_all().close

    def write(self, item: Predictions | DeadLetter) -> None:
        if self._kafka.is_full:
            self._kafka.flush()
        if isinstance(item, DeadLetter):
            item.note(self._counters)
            key = item.site.encode() if item.site else None
            self._kafka.send(self._topics.kafka_dead_letters, key, item.to_json())
            return
        self._count(item)
        if self.mqtt:
            for topic, reply in replies(item):
                self._publish(self.mqtt, topic, [reply])
        text, borders = json_lines(item)
        ends, first = borders.tolist(), 0
        stretches = zip(item.sites, item.lengths.tolist(), strict=True)
        for site, alike in groupby(stretches, itemgetter(0)):
            own = ends[first : (first := first + sum(length for _, length in alike)) + 1]
            for value in _lines(text, own) if self._one_per_record else _arrays(text, own):
                self._kafka.send(self._topics.kafka_predictions, site.encode(), value)
            if self.mqtt:
                self._publish(self.mqtt, self._topics.predictions(site), _lines(text, own))
        if self._file:
            self._file.write(item, _lines(text, ends))

    def flush(self) -> None:
        self._kafka.flush()
        if self._file:
            self._file.flush()

    def _count(self, predictions: Predictions) -> None:
        counts = self._counters.counts
        counts["predictions"] += len(predictions)
        lacking = predictions.lacking
        rows = 0 if lacking is None else int(lacking.any(axis=0).sum())
        counts["predictions_with_missing_channels"] += rows
        for evidence in set(predictions.evidence):
            missing, assumed = account(predictions.bundle.devices, evidence)
            rows = 0
            if missing or assumed:
                rows = int(
                    predictions.lengths[[it == evidence for it in predictions.evidence]].sum()
                )
            counts["predictions_with_missing"] += rows * bool(missing)
            counts["predictions_with_assumed"] += rows * bool(assumed)

    def _publish(self, connection: MqttConnection, topic: str, lines: Iterable[bytes]) -> None:
        self._counters.problem("mqtt", connection.trouble)
        for line in lines:
            if connection.unsent >= MAX_UNSENT_MESSAGES or not connection.publish(topic, line, 1):
                self._counters.set_aside("mqtt", "output", "not published. Kafka still has it")


def _lines(text: memoryview, borders: list[int]) -> Iterator[bytes]:
    return (bytes(text[start + 1 : end]) for start, end in pairwise(borders))


def _arrays(text: memoryview, borders: list[int]) -> Iterator[bytes]:
    first = 0
    while first < len(borders) - 1:
        last = max(bisect_right(borders, borders[first] + MAX_RECORD_BYTES) - 1, first + 1)
        yield b"".join((b"[", text[borders[first] + 1 : borders[last]], b"]"))
        first = last


class GrowingFile:
    """A CSV or JSON Lines file that is only ever added to."""

    def __init__(self, path: Path) -> None:
        self._path, self._suffix = path, path.suffix.lower()
        if self._suffix not in (".jsonl", ".ndjson", ".csv"):
            raise UserError(
                f"{path}: expected a name that ends in .jsonl or .csv, which can be added to. "
                "For Parquet, use `thinwire replay --from-kafka`."
            )
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from error
        self._file.seek(0)
        first = _CSV_START if self._suffix == ".csv" else _JSON_START
        line = self._file.readline(_TAIL_BYTES)
        if not first.startswith(line[: len(first)]) and not _SEVERAL_TARGETS.match(line):
            self._file.close()
            raise UserError(f"{path} exists and holds no predictions. Give them another name.")
        self._file.seek(0, os.SEEK_END)
        # A kill may have cut the last line short. Recovery writes it again.
        start = self._file.seek(max(self._file.tell() - _TAIL_BYTES, 0))
        self._file.truncate(start + self._file.read().rfind(b"\n") + 1)

    def write(self, predictions: Predictions, lines: Iterable[bytes]) -> None:
        with self._explained():
            self._write(predictions, lines)

    def flush(self) -> None:
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        # Only the rest of a write that has failed, and been reported, can be left to fail.
        with suppress(OSError):
            self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"{self._path}: cannot add predictions: {error.strerror or error}. Make room, or "
                "give -o another file, and start again. Nothing is lost."
            ) from error

    def _write(self, predictions: Predictions, lines: Iterable[bytes]) -> None:
        if self._suffix == ".csv":
            table = to_table(predictions)
            # A later bundle may have other classes, but a CSV file keeps its first header.
            self._file.seek(0)
            if header := next(csv.reader([self._file.readline().decode()])):
                for output in predictions.bundle.cloud.output.each:
                    if output.column() not in header:
                        raise OSError(f'its header has no column "{output.column()}"')
                blank = pl.repeat(None, table.height, dtype=pl.String, eager=True)
                table = pl.DataFrame({it: table.get_column(it, default=blank) for it in header})
            self._file.seek(0, os.SEEK_END)
            write_text(table, self._file, self._suffix)
        else:
            self._file.write(b"\n".join([*lines, b""]))
        self._file.flush()
