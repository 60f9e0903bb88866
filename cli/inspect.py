"""`thinwire inspect`."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command


@thinwire_command
@click.argument("bundle", type=PATH)
@option("--report", type=PATH, help="Also write an HTML page about the bundle.")
def command(bundle: Path, report: Path | None) -> None:
    """Show what each device sends and why."""
    from thinwire.bundle.inspection import inspect
    from thinwire.cli.reports import describe

    facts = inspect(bundle)
    if report:
        from thinwire.factoring.pages.report import write_report

        write_report(bundle, report)
    sending = f"frames of {facts['frame_ticks']} ticks"
    if facts["heartbeat_ticks"]:
        sending = f"sent on change, and at least every {facts['heartbeat_ticks']} ticks"
    head = f"{facts['name']}, bundle {facts['id']}: a prediction every {facts['hop']}, {sending}"
    nodes = [_node(name, node, facts["channels"][name]) for name, node in facts["nodes"].items()]
    result(facts, "\n\n".join([head, describe(facts), *nodes]))


def _node(name: str, node: dict[str, Any], channels: dict[str, list[str]]) -> str:
    rows = [[it["explain"], it["alphabet"] or "-", f"{it['bits']:.2f}"] for it in node["columns"]]
    lines = [table([f"{name} sends to {node['parent'] or 'the cloud'}", "codes", "bits"], rows)]
    if channels["unused"]:
        lines.append(f"The model has no use for {', '.join(channels['unused'])}.")
    return "\n".join(lines)
