"""`thinwire demo`."""

from pathlib import Path

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command


@thinwire_command
@option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="Seeds the simulator.")
@option("--keep", type=PATH, metavar="DIR", help="Leave the data, model and bundle in this folder.")
def command(seed: int, keep: Path | None) -> None:
    """Train a model on simulated sensors, split it over five devices, and replay it."""
    from thinwire.flows.demo import demo

    click.echo("Training XGBoost on five simulated devices, then splitting and replaying it...")
    summary = demo(seed, keep)
    count = summary["predictions"]

    def row(name: str, body: str, wire: str | None = None) -> list[str]:
        share = summary[body] / summary["float32_bytes"]
        on_wire = f"{summary[wire] / count:.1f}" if wire else "-"
        return [name, f"{summary[body] / count:.1f}", f"{share:.0%}", on_wire]

    rows = [
        row("float32", "float32_bytes", "float32_wire_bytes"),
        row("mixed radix", "mixed_radix_bytes"),
        row("thinwire", "body_bytes", "wire_bytes"),
    ]
    result(
        summary,
        f"\nAgreement with the original model: {summary['agreement']:.2%} of {count:,} predictions"
        f"\n\n{table(['bytes a prediction', 'body', 'of float32', 'wire (estimate)'], rows)}",
    )
