"""Writing records to Kafka, and knowing which of them it has."""

import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from kafka import errors

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import Stopped, patiently
from thinwire.transport.kafka.cluster import KafkaCluster

MAX_PENDING_BYTES = 32 << 20
MAX_RECORD_BYTES = 500_000
SLOW_AFTER_S = 10.0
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
    """Keeps each record until Kafka confirms it, and sends it again after a failure."""

    def __init__(self, cluster: KafkaCluster, counters: Counters, stop: threading.Event) -> None:
        self._cluster = cluster
        self._counters = counters
        self._stop = stop
        self._producer = patiently(cluster.producer, counters, stop)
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
        slow = waiting and time.monotonic() - waiting[0].sent_s > SLOW_AFTER_S
        problem = f"Kafka at {self._cluster.address} does not confirm records" if slow else None
        self._counters.problem("kafka writes", problem)
        if problem or failure:
            self._counters.warn(
                "kafka", problem or f"sending to Kafka failed, and is retried: {failure}"
            )
        if failure:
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

    def _sent(self, record: _Pending) -> _Pending:
        try:
            future = self._producer.send(record.topic, record.value, record.key)
        except errors.KafkaTimeoutError:
            future = None
        return record._replace(future=future, sent_s=record.sent_s or time.monotonic())

    def _start_again(self) -> None:
        """A failure can leave an idempotent producer unusable, so take a new one."""
        self.close()
        if self._stop.wait(0.5):
            raise Stopped
        self._producer = patiently(self._cluster.producer, self._counters, self._stop)
        self._pending = [self._sent(record) for record in self._pending]
