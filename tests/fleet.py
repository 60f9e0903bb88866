"""Deployed jobs in threads or processes, the links between them, and what they predict."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from queue import SimpleQueue
from urllib.parse import urlsplit

import polars as pl
import pytest
from bytewax.inputs import DynamicSource, StatelessSourcePartition

from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader


class Running:
    """A job's function, in a thread."""

    def __init__(self, job, *args, **settings):
        self._stop = threading.Event()
        pool = ThreadPoolExecutor(1)
        self.future = pool.submit(job, *args, stop=self._stop, **settings)
        pool.shutdown(wait=False)

    def stop(self):
        self._stop.set()
        return self.future.result(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Process:
    """A `thinwire` command, which can be killed and started again."""

    def __init__(self, log, *arguments, **popen):
        self.log = log
        self._command = [sys.executable, "-m", "thinwire.cli", *map(str, arguments)]
        self._popen = popen
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self._logged_before = log.tell()
            settings = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | self._popen
            self.process = subprocess.Popen(self._command, **settings)

    def has_begun(self):
        """Whether it has logged anything since it last started, and so heeds SIGTERM."""
        return self.log.stat().st_size > self._logged_before

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.kill()


class FakedClock:
    """A wall clock that a test steps, for a process that is given its `environment`."""

    NOTICED_WITHIN_S = 2

    def __init__(self, path, *, uses_kafka=False):
        if not shutil.which("faketime"):
            pytest.skip("faketime is missing. Install it: apt install faketime")
        library = subprocess.check_output(["faketime", "now", "printenv", "LD_PRELOAD"], text=True)
        self._path, self._offset_s = path.absolute(), 0
        self.environment = os.environ | {
            "LD_PRELOAD": library.strip(),
            "FAKETIME_TIMESTAMP_FILE": str(self._path),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        if uses_kafka:
            # Under faketime 0.9.10 `time.sleep` raises, and kafka-python then retries in a spin.
            (folder := self._path.with_suffix(".site")).mkdir()
            (folder / "sitecustomize.py").write_text(
                "import threading, time\ntime.sleep = lambda s: threading.Event().wait(s)\n"
            )
            self.environment["PYTHONPATH"] = str(folder)
        self.step(0)

    def step(self, seconds):
        self._offset_s += seconds
        (later := self._path.with_suffix(".later")).write_text(f"{self._offset_s:+}\n")
        later.replace(self._path)


class Feed(DynamicSource, StatelessSourcePartition):
    """A Bytewax source that a test fills as it goes. None ends it."""

    def __init__(self, *items):
        self._queue = SimpleQueue()
        self.put(*items)

    def put(self, *items):
        for item in items:
            self._queue.put(item)

    def build(self, step_id, worker_index, worker_count):
        return self

    def next_batch(self):
        batch = []
        while not self._queue.empty() and len(batch) < 500:
            if (item := self._queue.get()) is None:
                if batch:
                    self._queue.put(None)
                    break
                raise StopIteration
            batch.append(item)
        return batch

    def next_awake(self):
        return datetime.now(UTC) + timedelta(milliseconds=5) if self._queue.empty() else None


class Link:
    """A TCP relay to a broker on loopback. While cut, bytes vanish and nobody is told."""

    def __init__(self, url):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut = False
        self._open = True
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def _relay(self):
        peers, spoilt = {}, set()

        while self._open:
            for end in select.select([self._listener, *peers], [], [], 0.05)[0]:
                if end is self._listener:
                    near = end.accept()[0]
                    try:
                        far = socket.create_connection(self._target)
                        peers.update({near: far, far: near})
                    except OSError:
                        near.close()
                elif end in peers:
                    data = b""
                    with suppress(OSError):
                        data = end.recv(1 << 16)
                        if self.is_cut or end in spoilt:
                            spoilt.add(end)
                        else:
                            peers[end].sendall(data)
                    if not data:
                        self._close_pair(peers, end)
            # TCP cannot go on after a hole, so a link that lost bytes ends when it is mended.
            while spoilt and not self.is_cut:
                self._close_pair(peers, spoilt.pop())
        while peers:
            self._close_pair(peers, next(iter(peers)))

    @staticmethod
    def _close_pair(peers, end):
        if other := peers.pop(end, None):
            del peers[other]
            end.close()
            other.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open = False
        self._thread.join()
        self._listener.close()


class Topic:
    """Everything that has been written to a Kafka topic of JSON."""

    def __init__(self, reader, partitions):
        self._reader, self._partitions = reader, partitions
        self._all, self._finals, self._assumed = [], {}, set()

    def all(self):
        for partition in range(self._partitions):
            for record in self._reader.take(partition, 1 << 30):
                value = json.loads(record.value)
                for row in value if isinstance(value, list) else [value]:
                    self._all.append(row)
                    key = (row.get("site"), row.get("time"))
                    if row.get("assumed"):
                        self._assumed.add(key)
                    if row.get("revision", 0) >= self._finals.get(key, {}).get("revision", 0):
                        self._finals[key] = row
        return self._all

    def finals(self):
        """The highest revision of each tick."""
        self.all()
        return list(self._finals.values())

    def complete(self):
        return [row for row in self.finals() if not row["missing"] and not row["assumed"]]

    def table(self):
        """The finals, but for ticks that were assumed and never completed.

        The cloud assumes that a quiet site goes on, even into a gap or past its recording's end.
        """
        finals = [
            row
            for row in self.finals()
            if (row["site"], row["time"]) not in self._assumed
            or not (row["missing"] or row["assumed"])
        ]
        names = pl.List(pl.String)
        lists = dict.fromkeys(("missing", "assumed", "missing_channels"), names)
        table = pl.DataFrame(finals, schema_overrides=lists, infer_schema_length=None)
        time = pl.col("time").str.to_datetime(time_unit="ns", time_zone="UTC")
        return table.with_columns(time).sort("site", "time")


@contextmanager
def reading(kafka, topic, partitions=8):
    cluster = KafkaCluster.from_address(kafka.address)
    partitions = cluster.ensure_topic(topic, partitions=partitions)
    offsets = dict.fromkeys(range(partitions), 0)
    with closing(KafkaReader(cluster, topic, offsets, Counters())) as reader:
        yield Topic(reader, partitions)


def assert_same(final, replayed):
    """Predictions read back from JSON are those of a replay."""
    replayed = replayed.sort("site", "time")
    assert final.height == replayed.height
    assert final.cast(replayed.schema).equals(replayed)
