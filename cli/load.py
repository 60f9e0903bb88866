"""`thinwire load`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from thinwire.cli import jobs
from thinwire.cli.console import PATH, option, result, table, thinwire_command
from thinwire.operators.errors import UserError

_LIVE_ROWS = 8
_LIVE_COLUMNS = ("second", "due", "sent", "predicted", "p50", "p99", "waiting", "wrong")


@thinwire_command
@jobs.bundle_argument
@click.argument("recordings", type=PATH, nargs=-1)
@option("--mqtt", required=True, metavar="URL", help="The broker that the sites send to.")
@jobs.kafka_option
@option(
    "--sites",
    type=int,
    envvar="THINWIRE_LOAD_SITES",
    help="How many sites to simulate.  [default: 10, or as many as give the rate]",
)
@option("--rate", type=float, help="Predictions a second.  [default: the sites' in real time]")
@option("--ramp", is_flag=True, help="Raise the rate until it is no longer held.")
@option("--duration", default="60s", metavar="DURATION", help="How long to send for, in all.")
@option("--deployed", is_flag=True, help="Load your running jobs, whose output gets the sites.")
@option("--connections", type=int, help="MQTT connections.  [default: as few as will do]")
@option("--max-p99", metavar="DURATION", help="Latency allowed.  [default: max_delay and 1s]")
@option("--max-lost", type=click.IntRange(0), default=0, help="Predictions that may be lost.")
@option("--max-duplicated", type=click.IntRange(0), help="Predictions that may come twice.")
@option("--min-rate", type=float, help="The rate that a ramp must hold.")
@option("--report", type=PATH, help="Write a page with plots to this .html file.")
def command(
    bundle: Path, recordings: tuple[Path, ...], report: Path | None, **settings: Any
) -> None:
    """Play simulated sites through your brokers, and time and check every prediction.

    Without a recording, the readings are simulated too. Exits 1 if a threshold is broken.
    """
    from thinwire.flows.load.report import STAGE_COLUMNS, figures, page, stage_rows, verdict
    from thinwire.flows.load.run import load_test
    from thinwire.recordings.writer import check_output

    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--report: expected a name that ends in .html, got {report}.")
        check_output(report)
    # A line for each of many connections would bury the display.
    logging.getLogger("thinwire.transport.mqtt.connection").setLevel(logging.WARNING)
    with _display() as watch:
        load = load_test(bundle, recordings or None, watch=watch, **settings)
    if report:
        report.write_text(page(load), encoding="utf-8")
    lines = [table(STAGE_COLUMNS, stage_rows(load)), ""] if load.ramp else []
    lines += [f"{name:<26}{value}" for name, value in figures(load.stage)]
    result(load.summary, "\n".join([*lines, "", *verdict(load)]))
    if not load.passed:
        sys.exit(1)


@contextmanager
def _display() -> Iterator[Callable[[Any], None] | None]:
    """Yield what shows the latest seconds of the test, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from thinwire.flows.load.report import span
    from thinwire.flows.load.stage import Sample

    rows: list[list[str]] = []

    def show(it: Sample) -> None:
        counts = [f"{n:,.0f}" for n in (it.at_s, it.rate, it.sent_rate, it.received_rate)]
        rows.append([*counts, span(it.p50_s), span(it.p99_s), f"{it.waiting:,}", f"{it.wrong:,}"])
        del rows[:-_LIVE_ROWS]
        live.update(Text(table(_LIVE_COLUMNS, rows)), refresh=True)

    waiting = Text("Waiting for the first prediction...")
    with Live(waiting, console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield show
