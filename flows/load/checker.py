"""Timing each prediction that comes back, and comparing it with the bundle's own offline."""

import threading
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np
from kafka import TopicPartition, errors

from thinwire.flows.load.latency import Latencies
from thinwire.flows.load.read_back import PredictionReader
from thinwire.flows.load.schedule import Schedule
from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import extent_of

TOLERANCE = 1e-5
"""Absolute up to 1, and relative above."""
_LEAST_REST_S, _MOST_REST_S = 0.004, 0.04
_REST_SHARE = 0.1
"""A fetch costs the same for one record as for many, so they are fewer while latency is high."""


class Checker:
    """The account of one schedule's predictions. Only complete ones are timed and compared."""

    def __init__(self, schedule: Schedule, answers: PredictionReader, max_p99_s: float) -> None:
        self._schedule = schedule
        self._answers = answers
        self._max_p99_s = max_p99_s
        self._sites = {name.encode(): site for site, name in enumerate(schedule.names)}
        self._seen = np.zeros(schedule.predictions, bool)
        self.received = self.late = self.duplicated = self.wrong = self.provisional = 0
        self.latency = Latencies()
        """From when the reading was due."""
        self.added = Latencies()
        """From when the last frame that the prediction needs was due."""
        self.recent = Latencies()
        self.behind = Latencies()
        """How long the checker had gone without catching up with Kafka."""
        self.last_s = 0.0
        self.quickest_s = 0.0
        """The least added latency of the latest records."""

    def check(self, records: Iterable[Any], now_s: float) -> None:
        """Take Kafka records that arrived at the schedule's `now_s`."""
        schedule, site_of, unreadable = self._schedule, self._sites, self._answers.unreadable
        ours = [(site_of[it.key], it.key, it.value or b"") for it in records if it.key in site_of]
        if not ours:
            return
        sites, ticks, values, incomplete, revisable = self._answers.read(ours)
        played = ticks - schedule.first_tick
        known = (played >= 0) & (played < schedule.ticks)
        # A head that looks back lacks evidence at a site's first ticks, and always will.
        incomplete |= revisable & (played >= schedule.tape.bundle.look_back - 1)
        self.provisional += int(incomplete.sum())
        self.wrong += int((~known & ~incomplete).sum()) + self._answers.unreadable - unreadable
        if not (kept := known & ~incomplete).all():
            sites, ticks, values, played = sites[kept], ticks[kept], values[kept], played[kept]
        if not len(sites):
            return

        expected = schedule.tape.expected(schedule.places(sites, played), played, ticks)
        if not (close := np.abs(values - expected) <= TOLERANCE).all():
            close |= np.abs(values - expected) <= TOLERANCE * np.abs(expected)
            # JSON has only null for what is not finite.
            close |= np.isnan(values) & ~np.isfinite(expected)
            self.wrong += int((~close.all(axis=1)).sum())

        cells = np.sort(played * schedule.sites + sites)
        cells = cells[np.append(True, cells[1:] != cells[:-1]) & ~self._seen[cells]]
        self._seen[cells] = True
        self.duplicated += len(sites) - len(cells)
        reading_s, frame_s = schedule.due_s(cells % schedule.sites, cells // schedule.sites)
        self.latency.add(now_s - reading_s)
        self.recent.add(now_s - reading_s)
        self.added.add(now_s - frame_s)
        self.late += int((now_s - reading_s > self._max_p99_s).sum())
        self.last_s = now_s if len(cells) else self.last_s
        self.quickest_s = now_s - float(frame_s.max(initial=0))
        self.received += len(cells)


class Listener:
    """Reads new predictions on a thread of its own, and hands them to the current checker."""

    def __init__(self, cluster: KafkaCluster, topic: str) -> None:
        self._topic = topic
        self._current: tuple[Checker, float] | None = None
        self._failure: BaseException | None = None
        self._behind_since_s: float | None = None
        self._closed = threading.Event()
        self.lock = threading.Lock()
        """Held while a checker changes."""
        stops = extent_of(cluster, topic).stops
        self._parts = [TopicPartition(topic, number) for number in stops]
        self._consumer = cluster.consumer(auto_offset_reset="earliest")
        self._consumer.assign(self._parts)
        for part in self._parts:
            self._consumer.seek(part, stops[part.partition])
        self._thread = threading.Thread(target=self._run, name="thinwire-checker", daemon=True)
        self._thread.start()

    def serve(self, checker: Checker, began_s: float) -> None:
        """Give `checker` all that comes, timed from monotonic `began_s`."""
        with self.lock:
            self._current = (checker, began_s)

    def check_alive(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def _run(self) -> None:
        try:
            with closing(self._consumer):
                while not self._closed.is_set():
                    if fetched := self._poll():
                        time.sleep(self._hand_over(fetched))
        except BaseException as error:
            self._failure = error

    def _hand_over(self, fetched: dict[Any, list[Any]]) -> float:
        """Have records checked, and return how long to rest."""
        now_s, rest_s = time.monotonic(), _LEAST_REST_S
        since_s = self._behind_since_s or now_s
        with self.lock:
            if self._current:
                checker, began_s = self._current
                records = [it for part in fetched.values() for it in part]
                checker.check(records, now_s - began_s)
                checker.behind.add_one(time.monotonic() - since_s, len(records))
                rest_s = min(max(_REST_SHARE * checker.quickest_s, rest_s), _MOST_REST_S)
        behind = any(
            (self._consumer.highwater(part) or 0) > records[-1].offset + 1
            for part, records in fetched.items()
        )
        self._behind_since_s = since_s if behind else None
        return 0 if behind else max(now_s + rest_s - time.monotonic(), 0)

    def _poll(self) -> dict[Any, list[Any]]:
        try:
            return dict(self._consumer.poll(timeout_ms=100))
        except errors.AuthorizationError as error:
            raise UserError(f'Kafka refuses to read "{self._topic}": {error}') from error
        except errors.KafkaError:
            self._closed.wait(0.2)
            return {}
