"""What the deployed jobs' commands share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, F, option, result
from thinwire.operators.errors import UserError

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
    one = option("--site", multiple=True, metavar="NAME", help=f"{purpose} Repeat for several.")
    many = option("--sites", type=PATH, help="A file with one such site on each line.")
    return lambda command: one(many(command))


def sites_of(named: Sequence[str], listed: Path | None) -> list[str]:
    """Return the sites given by --site and --sites, each once."""
    lines = []
    if listed is not None:
        try:
            lines = listed.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"--sites: cannot read {listed}: {error}.") from error
        if not any(map(str.strip, lines)):
            raise UserError(f"--sites: {listed} names no site.")
    return list(dict.fromkeys([*named, *filter(None, map(str.strip, lines))]))


def report(summary: Mapping[str, Any]) -> None:
    """Print what a job counted, once it has ended."""
    counts = {**summary, **{f"set aside ({it})": n for it, n in summary["set_aside"].items()}}
    said = [f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items() if type(n) is int and n]
    result(summary, f"Stopped: {', '.join(said) or 'nothing came'}.")
