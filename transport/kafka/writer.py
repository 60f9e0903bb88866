"""Writing records to Kafka, and knowing which of them it has."""

import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from kafka import errors

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import Stopped, patiently
from thinwire.transport.kafka.cluster import KafkaCluster, TopicFacts
from thinwire.transport.kafka.topic_settings import PARTITIONS, prepare_topic

MAX_PENDING_BYTES = 32 << 20
MAX_RECORD_BYTES = 500_000
SLOW_AFTER_S = 10.0
_SUSPECT_AFTER_S = 3.0
_BYTES_A_RECORD = 1000
"""What the client keeps for a record, besides its value."""
_HOPELESS = (errors.AuthorizationError, errors.MessageSizeTooLargeError, errors.InvalidTopicError)


class _Pending(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes
    token: Any
    future: Any = None
    sent_s: float = 0.0


class KafkaWriter:
    """Keeps each record until Kafka confirms it, and sends it again after a failure.

    A topic that has been deleted is made again.
    """

    def __init__(self, cluster: KafkaCluster, counters: Counters, stop: threading.Event) -> None:
        self._cluster = cluster
        self._counters = counters
        # An alert on the rise of a metric needs to have seen it at 0.
        counters.counts.setdefault("kafka_resets", 0)
        self._stop = stop
        self._producer = patiently(self._new_producer, counters, stop)
        self._is_stalled = False
        self._topics: dict[str, TopicFacts] = {}
        self._checked_s = 0.0
        self._pending: list[_Pending] = []
        self._pending_bytes = 0

    @property
    def is_idle(self) -> bool:
        return not self._pending

    @property
    def is_full(self) -> bool:
        """The client's own buffer has no limit, so callers stop sending while this is true."""
        return self._pending_bytes >= MAX_PENDING_BYTES

    def send(self, topic: str, key: bytes | None, value: bytes, token: Any = None) -> None:
        if topic not in self._topics:
            self._topics[topic] = patiently(lambda: self._found(topic), self._counters, self._stop)
        self._pending_bytes += len(value) + _BYTES_A_RECORD
        self._pending.append(self._sent(_Pending(topic, key, value, token)))

    def confirmed(self) -> list[Any]:
        """Return the tokens of the records that Kafka has confirmed since the last call."""
        tokens, waiting, failure = [], [], None
        for record in self._pending:
            future = record.future
            if future is not None and future.succeeded():
                tokens.append(record.token)
                self._pending_bytes -= len(record.value) + _BYTES_A_RECORD
                continue
            waiting.append(record)
            if future is None or future.failed():
                failure = future.exception if future else "no metadata"
                if isinstance(failure, _HOPELESS):
                    raise UserError(f'Kafka refuses records for "{record.topic}": {failure}')
        self._pending = waiting
        now_s = time.monotonic()
        since_s = waiting[0].sent_s if waiting else now_s
        slow = now_s - since_s > SLOW_AFTER_S
        problem = f"Kafka at {self._cluster.address} does not confirm records" if slow else None
        self._counters.problem("kafka writes", problem)
        if problem or failure:
            self._counters.warn(
                "kafka", problem or f"sending to Kafka failed, and is retried: {failure}"
            )
        # The client retries for minutes with a topic that has gone, or has been replaced.
        is_suspect = now_s - max(since_s, self._checked_s) > _SUSPECT_AFTER_S
        if ((failure or is_suspect) and self._renew_topics()) or failure:
            self._start_again()
        return tokens

    def wait(self, seconds: float) -> None:
        """Give Kafka up to so long to answer for every record."""
        with suppress(errors.KafkaTimeoutError):
            self._producer.flush(seconds)

    def flush(self) -> None:
        """Wait until Kafka has every record."""
        while True:
            self.confirmed()
            if self.is_idle:
                return
            if self._stop.is_set() and "kafka writes" in self._counters.problems:
                raise Stopped
            self.wait(1)

    def close(self) -> None:
        self._producer.close(timeout=0)

    def _new_producer(self) -> Any:
        return self._cluster.producer(max_block_ms=int(_SUSPECT_AFTER_S * 1000))

    def _found(self, topic: str, partitions: int = PARTITIONS) -> TopicFacts:
        return self._cluster.describe(topic) or prepare_topic(self._cluster, topic, partitions)

    def _sent(self, record: _Pending) -> _Pending:
        future = None
        # Each send to a topic that the client cannot find would wait for as long again.
        if not self._is_stalled:
            try:
                future = self._producer.send(record.topic, record.value, record.key)
            except errors.KafkaTimeoutError:
                self._is_stalled = True
        return record._replace(future=future, sent_s=record.sent_s or time.monotonic())

    def _renew_topics(self) -> bool:
        """Make the topics that have gone, and return whether any is not the one that it was."""
        before = self._topics.copy()
        with suppress(ConnectionError):
            for topic, (topic_id, partitions) in before.items():
                if (facts := self._cluster.describe(topic)) and facts.topic_id == topic_id:
                    continue
                self._topics[topic] = prepare_topic(self._cluster, topic, partitions)
                self._counters.counts["kafka_resets"] += 1
                self._counters.warn(
                    topic,
                    f'the Kafka topic "{topic}" was deleted, with all that it held. Writing goes '
                    "on in a new one",
                )
        self._checked_s = time.monotonic()
        return self._topics != before

    def _start_again(self) -> None:
        """A failure can leave an idempotent producer unusable, so take a new one."""
        self.close()
        if self._stop.wait(0.5):
            raise Stopped
        self._producer = patiently(self._new_producer, self._counters, self._stop)
        self._is_stalled = False
        self._pending = [self._sent(record) for record in self._pending]
