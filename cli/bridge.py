"""`thinwire bridge`."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli import jobs
from thinwire.cli.console import PATH, option, thinwire_command


@thinwire_command
@jobs.bundle_argument
@option("--mqtt", required=True, metavar="URL", help="The broker that devices send to.")
@jobs.kafka_option
@jobs.site_options("Carry only this site.")
@option("--shared", is_flag=True, help="Divide the frames with other bridges started so.")
@option("--receipts-only", is_flag=True, help="Confirm what the broker's own bridge put in Kafka.")
@option(
    "--network",
    type=click.Choice(["chirpstack", "things-stack"], case_sensitive=False),
    help="The LoRaWAN server whose MQTT integration --mqtt is.",
)
@option("--euis", type=PATH, help="LoRaWAN: a CSV file with the columns eui, site and node.")
@option("--downlinks", type=int, default=10, help="LoRaWAN: the most for one device in a day.")
@option(
    "--state",
    type=PATH,
    help="LoRaWAN: the folder that counts downlinks.  [default: under ./thinwire-state]",
)
@option("--partitions", type=click.IntRange(1), default=8, help="For a new frames topic.")
@jobs.metrics_option
def command(bundle: Path, site: tuple[str, ...], sites: Path | None, **settings: Any) -> None:
    """Carry frames from MQTT to Kafka, and confirm them to devices once Kafka has them."""
    from thinwire.flows.bridge import run_bridge
    from thinwire.runtime.lifecycle import stopping_on_signals

    with stopping_on_signals() as stop:
        jobs.report(run_bridge(bundle, sites=jobs.sites_of(site, sites), stop=stop, **settings))
