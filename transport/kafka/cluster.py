"""A Kafka cluster's address and credentials, and clients with safe settings."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors
from kafka.admin import ConfigResource

from thinwire.operators.errors import UserError
from thinwire.runtime.lifecycle import rest
from thinwire.transport.credentials import Credentials, flag
from thinwire.transport.kafka.kafka_internals import forbid_topic_creation
from thinwire.transport.kafka.login import check_login

PREFIX = "THINWIRE_KAFKA"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
TIMEOUT_MS = 10_000
_SERVER = re.compile(
    r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):(\d{1,5})", re.ASCII
)


class TopicFacts(NamedTuple):
    topic_id: str
    """Differs between topics that had the same name."""
    partitions: int


@dataclass(frozen=True, slots=True)
class KafkaCluster:
    """Where a cluster is and how to log in. It can be pickled.

    Its methods raise `ConnectionError` if the cluster cannot be reached, which is worth a retry,
    and `UserError` if the cluster refuses us, which is not.
    """

    servers: tuple[str, ...]
    tls: bool
    mechanism: str
    credentials: Credentials

    @classmethod
    def from_address(cls, address: str) -> Self:
        """Read "host:port[,host:port...]", and the THINWIRE_KAFKA_* environment variables."""
        if "@" in address:
            raise UserError(
                "a Kafka address may not hold a user or password. "
                f"Set {PREFIX}_USERNAME and {PREFIX}_PASSWORD_FILE."
            )
        credentials = Credentials.from_environment(PREFIX)
        tls = flag(f"{PREFIX}_TLS") or credentials.has_certificates
        servers = tuple(server.strip() for server in address.split(","))
        for host, _ in map(_host_and_port, servers):
            if not tls:
                credentials.check_clear_link(host, f"Set {PREFIX}_TLS=true")
        if credentials.username and not credentials.password:
            raise UserError(f"{PREFIX}_USERNAME needs a password. Set {PREFIX}_PASSWORD_FILE.")
        mechanism = os.environ.get(f"{PREFIX}_MECHANISM", "").upper() or "PLAIN"
        if mechanism not in MECHANISMS:
            raise UserError(
                f'{PREFIX}_MECHANISM: expected one of {", ".join(MECHANISMS)}, got "{mechanism}".'
            )
        return cls(servers, tls, mechanism, credentials)

    @property
    def address(self) -> str:
        return ",".join(self.servers)

    def producer(self, **overrides: Any) -> KafkaProducer:
        """Return an idempotent producer that waits for all replicas.

        Its `flush()` returns normally after a failed send, so check every future. Its buffer has
        no limit, so bound what is in flight.
        """
        settings = {
            "acks": "all",
            "enable_idempotence": True,
            "linger_ms": 5,
            "batch_size": 1 << 18,
            "max_block_ms": TIMEOUT_MS,
        }
        return self._data_client(KafkaProducer, settings | overrides)

    def consumer(self, **overrides: Any) -> KafkaConsumer:
        """Return a consumer to `assign` and `seek`, which has no group and commits nothing.

        At an offset that Kafka no longer holds, its `poll` raises `OffsetOutOfRangeError`.
        """
        settings = {
            "group_id": None,
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "max_poll_records": 5000,
        }
        return self._data_client(KafkaConsumer, settings | overrides)

    def admin(self) -> KafkaAdminClient:
        return self._client(KafkaAdminClient, {})

    def ensure_topic(
        self,
        name: str,
        *,
        partitions: int = 8,
        retention_ms: int | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> int:
        """Create a topic unless it exists, and return how many partitions it has."""
        configs = {} if retention_ms is None else {"retention.ms": str(retention_ms)}
        configs |= settings or {}
        wanted = {name: {"num_partitions": partitions, "configs": configs}}
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        with closing(self.admin()) as admin, self._translated(name):
            while True:
                (topic,) = admin.describe_topics([name])
                error = errors.for_code(topic["error_code"])
                if error is errors.NoError and topic["partitions"]:
                    return len(topic["partitions"])
                if not error.retriable or time.monotonic() > deadline:
                    raise error
                if wanted and error is errors.UnknownTopicOrPartitionError:
                    # Another job may be creating it at this moment.
                    with suppress(errors.TopicAlreadyExistsError):
                        admin.create_topics(wanted, TIMEOUT_MS)
                    wanted = {}
                else:
                    rest(0.02)

    def describe(self, name: str) -> TopicFacts | None:
        """Return None if there is no such topic."""
        with closing(self.admin()) as admin, self._translated(name):
            (topic,) = admin.describe_topics([name])
            if (error := errors.for_code(topic["error_code"])) is errors.NoError:
                return TopicFacts(str(topic.get("topic_id")), len(topic["partitions"]))
            if error is not errors.UnknownTopicOrPartitionError:
                raise error
        return None

    def settings_of(self, name: str) -> dict[str, str]:
        """Return a topic's settings, or none if this login may not see them."""
        with closing(self.admin()) as admin, self._translated():
            found = admin.describe_configs([ConfigResource("topic", name)], config_filter="all")
        return {key: it["value"] for key, it in found["topic"][name].items() if it["value"]}

    def _data_client(self, kind: type, settings: dict[str, Any]) -> Any:
        # A topic that the broker made on demand would have its default of one partition.
        shared = {"metrics_enabled": False, "allow_auto_create_topics": False}
        client = self._client(kind, shared | settings)
        forbid_topic_creation(client)
        return client

    def _client(self, kind: type, settings: dict[str, Any]) -> Any:
        self._check_login()
        with self._translated():
            return kind(**(self._connection_settings() | settings))

    def _connection_settings(self) -> dict[str, Any]:
        sasl = "SASL_" if self.credentials.username else ""
        return {
            "bootstrap_servers": list(self.servers),
            "bootstrap_timeout_ms": TIMEOUT_MS,
            "client_id": "thinwire",
            "reconnect_backoff_max_ms": 1000,
            "security_protocol": sasl + ("SSL" if self.tls else "PLAINTEXT"),
            "ssl_context": self.credentials.tls_context() if self.tls else None,
            "sasl_mechanism": self.mechanism if sasl else None,
            "sasl_plain_username": self.credentials.username,
            "sasl_plain_password": self.credentials.password,
        }

    def _check_login(self) -> None:
        for server in self.servers:
            try:
                check_login(*_host_and_port(server), self.tls, self.mechanism, self.credentials)
                return
            except OSError as error:
                cause = error.strerror or str(error)
        raise self._unreachable(cause)

    def _unreachable(self, cause: str) -> ConnectionError:
        manner = " with TLS" if self.tls else ""
        return ConnectionError(f"Kafka at {self.address} cannot be reached{manner}: {cause}")

    @contextmanager
    def _translated(self, topic: str = "") -> Iterator[None]:
        try:
            yield
        except errors.AuthorizationError as error:
            raise UserError(
                f"access denied: Kafka at {self.address} does not let {self.credentials.user} use "
                f'or create the topic "{topic}". Have it created, and grant Read and Write on it.'
            ) from error
        except errors.KafkaError as error:
            if topic and isinstance(error, errors.BrokerResponseError) and not error.retriable:
                refusal = f'Kafka at {self.address} refused the topic "{topic}": {error}'
                raise UserError(refusal) from error
            raise self._unreachable(str(error)) from error


def _host_and_port(server: str) -> tuple[str, int]:
    match = _SERVER.fullmatch(server)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise UserError(f'expected Kafka as HOST:PORT[,HOST:PORT...], got "{server}".')
    return match[1] or match[2], int(match[3])
