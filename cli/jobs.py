"""What the deployed jobs' commands share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import NAME, PATH, F, option, result

bundle_argument = click.argument("bundle", type=PATH, envvar="THINWIRE_BUNDLE")
kafka_option = option("--kafka", required=True, metavar="HOST:PORT", help="Kafka's brokers.")
metrics_option = option(
    "--metrics",
    metavar="[HOST:]PORT",
    help="Serve /metrics and /health, on loopback unless a host is named.",
)
state_option = option(
    "--state", type=PATH, help="The folder for state.  [default: under ./thinwire-state]"
)


def site_options(purpose: str) -> Callable[[F], F]:
    """Add --site and --sites, which `sites_of` puts together."""
    one = option(
        "--site", type=NAME, multiple=True, metavar="NAME", help=f"{purpose} Repeat for several."
    )
    many = option("--sites", type=PATH, help="A file with one such site on each line.")
    return lambda command: one(many(command))


def sites_of(named: Sequence[str], listed: Path | None) -> list[str]:
    """Return the sites given by --site and --sites, each once."""
    from thinwire.infra.enrolment.site_list import read_sites

    return list(dict.fromkeys([*named, *(read_sites(listed) if listed else ())]))


def report(summary: Mapping[str, Any]) -> None:
    """Print what a job counted, once it has ended. A job that lost anything then fails."""
    counts = {**summary, **{f"set aside ({it})": n for it, n in summary["set_aside"].items()}}
    said = [f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items() if type(n) is int and n]
    result(summary, f"Stopped: {', '.join(said) or 'nothing came'}.")
    if lost := ", ".join(f"{count:,} ({cause})" for cause, count in summary["lost"].items()):
        raise OSError(f"this job lost data: {lost}. The warnings above say what to do.")
