"""Mosquitto and Kafka together, as `thinwire up` runs them."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

from thinwire.infra.servers.kafka import Kafka
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.infra.servers.server import LOOPBACK, port_is_free
from thinwire.operators.errors import UserError


@dataclass(frozen=True, slots=True)
class Brokers:
    """Both servers, running."""

    mosquitto: Mosquitto
    kafka: Kafka

    def watch(self) -> NoReturn:
        """Wait until one of them dies, and say which."""
        while True:
            for server in (self.mosquitto, self.kafka):
                if server.pid is None:
                    raise ChildProcessError(str(server.failure("has stopped")))
            time.sleep(0.5)


@contextmanager
def local_brokers(
    folder: Path | None = None, mqtt_port: int | None = None, kafka_port: int | None = None
) -> Iterator[Brokers]:
    """Run both on loopback. A `folder` keeps the topics, and the ports while those stay free."""
    with ExitStack() as stack:
        record = stack.enter_context(_claim(folder)) if folder else None
        last_mqtt, last_kafka = _last_ports(record) if record else (None, None)
        mosquitto = Mosquitto(folder and folder / "mosquitto", port=mqtt_port or last_mqtt)
        stack.enter_context(mosquitto)
        kafka = Kafka(folder and folder / "kafka", port=kafka_port or last_kafka)
        stack.enter_context(kafka)
        if record:
            record.truncate(0)
            print(mosquitto.port, kafka.port, file=record, flush=True)
        yield Brokers(mosquitto, kafka)


@contextmanager
def _claim(folder: Path) -> Iterator[TextIO]:
    """Open and lock the file that records a folder's ports."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        record = (folder / "ports").open("a+")
    except OSError as error:
        raise UserError(f"{folder}: expected a folder to write in: {error.strerror}.") from error
    with record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{folder}: brokers are already running there.") from None
        yield record


def _last_ports(record: TextIO) -> tuple[int | None, int | None]:
    record.seek(0)
    try:
        mqtt, kafka = (
            p if port_is_free(LOOPBACK, p) else None for p in map(int, record.read().split())
        )
    except (ValueError, OverflowError):
        return None, None
    return mqtt, kafka
