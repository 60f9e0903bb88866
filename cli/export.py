"""`thinwire export`."""

from pathlib import Path

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command

_LARGE_BYTES = 64_000


@thinwire_command
@click.argument("bundle", type=PATH)
@option("--node", required=True, help="The device to export.")
@option("-o", "--output", type=PATH, required=True, help="The folder for the library.")
@option(
    "--tables/--no-tables",
    default=True,
    help="Whether to include the coding model. Without it, frames are longer.",
)
@option(
    "--lorawan",
    "lorawan",
    is_flag=True,
    envvar="THINWIRE_EXPORT_LORAWAN",
    help="Send LoRaWAN uplinks, not MQTT messages.",
)
@option(
    "--generation",
    default=0,
    help="The rollout that gave this bundle to the site's Python devices, if one did.",
)
def command(
    bundle: Path, node: str, output: Path, tables: bool, lorawan: bool, generation: int
) -> None:
    """Write a device as a C library for a microcontroller."""
    from thinwire.firmware.export import export

    facts = export(bundle, node, output, tables=tables, lorawan=lorawan, generation=generation)
    said = {name: f"{it:,}" for name, it in facts.items() if isinstance(it, int)}
    rows = [
        ["flash", "{flash_bytes}", "the model's {data_bytes}, and code"],
        ["RAM", "{ram_bytes}", "a state of {state_bytes}, and the stack"],
        ["outbox", "{outbox_bytes_an_hour}", "for each hour offline, in RAM or flash"],
    ]
    lines = [
        f"Wrote {node} to {output}. Its README says how to use it. Estimated for a Cortex-M0:",
        table(["needs", "bytes", ""], [[it.format_map(said) for it in row] for row in rows]),
    ]
    if tables and "src/tw_tables.c" in facts["files"] and facts["data_bytes"] > _LARGE_BYTES:
        lines.append("For less flash, make the bundle with --flash 8kB, or give --no-tables.")
    result(facts, "\n".join(lines))
