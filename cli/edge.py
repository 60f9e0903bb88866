"""`thinwire edge`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from thinwire.cli import jobs
from thinwire.cli.console import PATH, option, result, table, thinwire_command, wants_json
from thinwire.operators.errors import UserError


@thinwire_command
@jobs.bundle_argument
@jobs.site_options("The site.")
@option("--node", multiple=True, required=True, help="The device or gateway. Repeat for several.")
@option(
    "--source",
    metavar="SOURCE",
    help="- for lines on standard input, mqtt://HOST/TOPIC, or a recording.",
)
@option("--mapping", type=PATH, help="The site's file that maps topics and fields to channels.")
@option("--speed", default=1.0, help="How fast to play a recording. inf does not wait.")
@option("--mqtt", metavar="URL", help="The broker to send to.")
@option("--local-mqtt", metavar="URL", help="The broker that a gateway's children send to.")
@jobs.state_option
@option("--outbox-mb", type=click.FloatRange(0.001), default=256.0, help="The outbox's limit.")
@option("--record", type=PATH, metavar="DIR", help="Keep raw readings here, for `refresh`.")
@option("--record-mb", type=click.FloatRange(0.1, 1e9), default=256.0, help="The limit of those.")
@option("--trust", type=PATH, multiple=True, help="Take rollouts that this public key verifies.")
@option("--answers", metavar="FILE|-|mqtt://HOST/TOPIC", help="Where the node's own answers go.")
@option("--signals", type=PATH, help="A JSON file of battery, load or link, read each second.")
@jobs.metrics_option
@option("--dry-run", is_flag=True, help="Show how the source is understood, and send nothing.")
def command(
    bundle: Path,
    site: tuple[str, ...],
    sites: Path | None,
    node: tuple[str, ...],
    source: str | None,
    mapping: Path | None,
    mqtt: str | None,
    dry_run: bool,
    **settings: Any,
) -> None:
    """Run a device or gateway: turn readings into frames, and send them until confirmed."""
    from thinwire.flows.device import run_edge
    from thinwire.flows.dry_run import dry_run as look_at
    from thinwire.runtime.lifecycle import stopping_on_signals

    named = jobs.sites_of(site, sites)
    if not named and not dry_run:
        raise UserError("--site: missing. Name this installation, as in --site home.")
    reading: dict[str, Any] = {"sites": named, "nodes": node, "source": source, "mapping": mapping}
    with stopping_on_signals() as stop:
        if dry_run:
            summary = look_at(bundle, show=click.echo, stop=stop, **reading)
            result(summary, _preview(summary))
        elif mqtt is None:
            raise UserError("--mqtt: missing. Give the broker, as in --mqtt mqtts://HOST.")
        else:
            if settings["answers"] == "-" and wants_json():
                raise UserError("--answers - and --json both need standard output. Name a file.")
            summary = run_edge(bundle, mqtt=mqtt, stop=stop, **reading, **settings)
            with redirect_stdout(sys.stderr if settings["answers"] == "-" else sys.stdout):
                jobs.report(summary)


def _preview(summary: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "-" if value is None else value if isinstance(value, str) else f"{value:.6g}"

    fields = ("count", "last", "min", "max", "training_min", "training_max", "verdict")
    rows = [[row["channel"], *(shown(row[it]) for it in fields)] for row in summary["channels"]]
    lines = ["", table(["channel", *(it.replace("_", " ") for it in fields)], rows)]
    for it in summary["unplaced"]:
        hint = f' Did you mean "{it["nearest"]}"?' if it["nearest"] else ""
        lines.append(f"{it['name']!r} is no channel (count {it['count']:,}).{hint}")
    lines += [
        f"Set aside {it['count']} ({it['cause']}): {it['example']!r}" for it in summary["set_aside"]
    ]
    return "\n".join([*lines, "Nothing was sent."])
