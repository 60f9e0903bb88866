"""A Kafka cluster's address and credentials, and clients with safe settings."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from thinwire.edge.credentials import Credentials, flag
from thinwire.operators.errors import UserError

PREFIX = "THINWIRE_KAFKA"
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
TIMEOUT_MS = 10_000
_SERVER = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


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
        for server in servers:
            match = _SERVER.fullmatch(server)
            if not match or not 0 < int(match[3]) < 1 << 16:
                raise UserError(f'expected Kafka as HOST:PORT[,HOST:PORT...], got "{address}".')
            if not tls:
                credentials.check_clear_link(match[1] or match[2], f"Set {PREFIX}_TLS=true")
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

    def ensure_topic(
        self, name: str, *, partitions: int = 8, retention_ms: int | None = None
    ) -> int:
        """Create a topic unless it exists, and return how many partitions it has."""
        configs = {} if retention_ms is None else {"retention.ms": str(retention_ms)}
        wanted = {name: {"num_partitions": partitions, "configs": configs}}
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        with closing(self._client(KafkaAdminClient, {})) as admin, self._translated(name):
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
                    time.sleep(0.02)

    def _data_client(self, kind: type, settings: dict[str, Any]) -> Any:
        # A topic that the broker made on demand would have its default of one partition.
        shared = {"metrics_enabled": False, "allow_auto_create_topics": False}
        return self._client(kind, shared | settings)

    def _client(self, kind: type, settings: dict[str, Any]) -> Any:
        connection = self._connection_settings()
        with self._translated():
            self._knock(connection)
            return kind(**(connection | {"bootstrap_timeout_ms": TIMEOUT_MS} | settings))

    def _connection_settings(self) -> dict[str, Any]:
        sasl = "SASL_" if self.credentials.username else ""
        return {
            "bootstrap_servers": list(self.servers),
            "client_id": "thinwire",
            "reconnect_backoff_max_ms": 1000,
            "security_protocol": sasl + ("SSL" if self.tls else "PLAINTEXT"),
            "ssl_context": self.credentials.tls_context() if self.tls else None,
            "sasl_mechanism": self.mechanism if sasl else None,
            "sasl_plain_username": self.credentials.username,
            "sasl_plain_password": self.credentials.password,
        }

    def _knock(self, connection: dict[str, Any]) -> None:
        """Log in to one server, or raise the reason why not.

        The library's clients retry every failure, a wrong password too, and report a timeout.
        """
        network = NetworkSelector()
        manager = KafkaConnectionManager(network, **connection)

        async def log_in() -> None:
            failures = []
            for server in manager.cluster.bootstrap_brokers():
                try:
                    await manager.get_connection(
                        server.node_id, TIMEOUT_MS, refresh_metadata_on_err=False
                    )
                    return
                except errors.KafkaError as error:
                    failures.append(error)
            raise max(failures, key=lambda error: self._refusal(error) is not None)

        with closing(network), closing(manager):
            manager.run(log_in)

    @contextmanager
    def _translated(self, topic: str = "") -> Iterator[None]:
        try:
            yield
        except errors.KafkaError as error:
            if refusal := self._refusal(error, topic):
                raise UserError(refusal) from error
            raise ConnectionError(f"Kafka at {self.address} cannot be reached: {error}") from error

    def _refusal(self, error: BaseException, topic: str = "") -> str | None:
        broker = f"Kafka at {self.address}"
        if isinstance(error, errors.SaslAuthenticationFailedError):
            return self.credentials.login_refusal(broker)
        if isinstance(error, errors.UnsupportedSaslMechanismError):
            return (
                f"{broker} does not take passwords by {self.mechanism}. "
                f"Set {PREFIX}_MECHANISM to the one it does, of {', '.join(MECHANISMS)}."
            )
        if isinstance(error, errors.IllegalSaslStateError):
            return f"{broker} takes no password on this port. Unset {PREFIX}_USERNAME."
        if isinstance(error, errors.AuthorizationError):
            return (
                f"access denied: {broker} does not let {self.credentials.user} use or create the "
                f'topic "{topic}". Have it created, and grant Describe, Read and Write on it.'
            )
        if topic and isinstance(error, errors.BrokerResponseError) and not error.retriable:
            return f'{broker} refused the topic "{topic}": {error}'
        for cause in (error.__context__, *error.args):
            if isinstance(cause, OSError) and (text := self.credentials.tls_refusal(cause, broker)):
                return text
        return None
