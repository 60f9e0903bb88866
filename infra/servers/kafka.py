"""Real Apache Kafka as a child process: one node that is both broker and controller."""

import base64
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path

from thinwire.infra.servers.kafka_jars import fetch_jars, find_java
from thinwire.infra.servers.server import LOOPBACK, Server, free_port

# No JMX port is opened unless one is asked for. The quick compiler alone halves the start, and
# Kafka's work on bytes (checksums, copies) is done by intrinsics either way.
_JAVA_OPTIONS = (
    "-Xms128m",
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
)

# A record is acknowledged once the kernel has it, so it survives `kill -9` but not a power cut.
_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "log.cleaner.dedupe.buffer.size": str(8 << 20),
    # After a kill, the new process cannot register until the old one's session has run out.
    "broker.session.timeout.ms": "4000",
    "broker.heartbeat.interval.ms": "250",
}


class Kafka(Server):
    """A broker on loopback, or on `host`. Its controller is always on loopback.

    `listeners` adds a HOST:PORT for each of its security protocols, such as SASL_SSL. `settings`
    are added to the broker's properties.
    """

    def __init__(
        self,
        folder: Path | None = None,
        *,
        host: str = LOOPBACK,
        port: int | None = None,
        listeners: Mapping[str, str] | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self._java = [find_java(), *_JAVA_OPTIONS, "-cp", f"{fetch_jars()}/*"]
        super().__init__(folder, host, port)
        self._listeners = {"PLAINTEXT": self.address, **(listeners or {})}
        self._settings = dict(settings or {})

    @property
    def address(self) -> str:
        """What to give as `--kafka`."""
        return f"{self.host}:{self.port}"

    def _prepare(self) -> list[str]:
        controller = f"{LOOPBACK}:{free_port()}"
        addresses = self._listeners | {"CONTROLLER": controller}
        listeners = ",".join(f"{name}://{address}" for name, address in addresses.items())
        data = self.folder / "data"
        settings = _SETTINGS | {
            "log.dirs": str(data),
            "controller.quorum.voters": f"1@{controller}",
            "listeners": listeners,
            "advertised.listeners": listeners,
            "listener.security.protocol.map": ",".join(
                [*(f"{name}:{name}" for name in self._listeners), "CONTROLLER:PLAINTEXT"]
            ),
            **self._settings,
        }
        config = self.folder / "server.properties"
        config.write_text("".join(f"{key}={_escape(value)}\n" for key, value in settings.items()))
        if not (data / "meta.properties").exists():
            self._format(config)
        return [*self._java, "kafka.Kafka", str(config)]

    def _format(self, config: Path) -> None:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        tool = [
            "kafka.tools.StorageTool",
            "format",
            f"--cluster-id={cluster_id}",
            "-c",
            str(config),
        ]
        with self.log.open("ab") as log:
            if subprocess.run([*self._java, *tool], stdout=log, stderr=log).returncode:
                raise self.failure("could not format its folder")


def _escape(value: str) -> str:
    """Spell a value for a Java properties file, which is not UTF-8."""
    units = memoryview(value.encode("utf-16")[2:]).cast("H")
    return "".join(chr(u) if 32 <= u < 127 and u != ord("\\") else f"\\u{u:04x}" for u in units)
