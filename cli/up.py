"""`thinwire up`."""

import signal
from contextlib import suppress
from pathlib import Path

import click

from thinwire.cli.console import PATH, option, result, thinwire_command

PORT = click.IntRange(1, 65_535)


@thinwire_command
@option("--dir", "folder", type=PATH, help="Keep Kafka's topics, the ports and the logs here.")
@option("--mqtt-port", type=PORT, help="Mosquitto's port. A free one by default.")
@option("--kafka-port", type=PORT, help="Kafka's port. A free one by default.")
def command(folder: Path | None, mqtt_port: int | None, kafka_port: int | None) -> None:
    """Run Mosquitto and Apache Kafka on loopback, until Ctrl-C.

    They ask for no password, so any user of this machine can reach them. Without --dir, nothing
    is kept.
    """
    from thinwire.infra.servers.brokers import local_brokers

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), local_brokers(folder, mqtt_port, kafka_port) as brokers:
        url, address = brokers.mosquitto.url, brokers.kafka.address
        result(
            {"mqtt": url, "kafka": address},
            f"Ready, until Ctrl-C. In another terminal:\n"
            f"  export THINWIRE_MQTT={url} THINWIRE_KAFKA={address}",
        )
        brokers.watch()
