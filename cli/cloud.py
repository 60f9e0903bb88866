"""`thinwire cloud`."""

from pathlib import Path
from typing import Any

from thinwire.cli import jobs
from thinwire.cli.console import PATH, option, thinwire_command


@thinwire_command
@jobs.bundle_argument
@jobs.kafka_option
@jobs.state_option
@option("--wait", metavar="DURATION", help="How long a tick waits for a silent device.")
@option("-o", "--output", type=PATH, help="Also add predictions to this .jsonl or .csv file.")
@option("--to-mqtt", "mqtt", metavar="URL", help="Also publish predictions and alerts there.")
@option("--one-per-record", is_flag=True, help="Write each prediction as a record of its own.")
@option("--alerts", type=PATH, metavar="RULES.toml", help="Raise alerts by these rules.")
@option("--addresses", metavar="[HOST:]PORT,...", help="Every process of a cluster, in order.")
@option("--process", default=0, help="This process's place among --addresses.")
@jobs.metrics_option
def command(bundle: Path, addresses: str | None, **settings: Any) -> None:
    """Join frames from Kafka by site and tick, and write predictions to Kafka."""
    from thinwire.flows.cloud import run_cloud
    from thinwire.runtime.lifecycle import stopping_on_signals

    peers = addresses.split(",") if addresses else []
    with stopping_on_signals() as stop:
        jobs.report(run_cloud(bundle, addresses=peers, stop=stop, **settings))
