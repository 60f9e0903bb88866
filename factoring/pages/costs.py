"""What a bundle costs on the wire, in sentences that the commands and the page share."""

import json
from typing import Any


def show_megabytes(megabytes: float) -> str:
    return f"{megabytes:,.0f}" if megabytes >= 100 else f"{megabytes:.3g}"


def wire_line(sent: dict[str, Any]) -> str:
    """Sum up a report's `bytes`."""
    return (
        f"On the wire, by estimate: {sent['wire']:,.1f} bytes a prediction "
        f"({sent['float32_wire']:,.1f} as float32), and {show_megabytes(sent['megabytes_a_month'])}"
        " MB a month for a site, with TLS."
    )


def apart_lines(report: dict[str, Any]) -> list[str]:
    """Say what several targets' models would cost as deployments of their own."""
    alone = [own["alone"]["wire"] for own in report.get("targets", {}).values() if "alone" in own]
    return [f"As {len(alone)} deployments, they would take {sum(alone):,.1f} bytes."] * bool(alone)


def tolerance_lines(report: dict[str, Any]) -> list[str]:
    """Say how live predictions differed from final ones when the tolerance was calibrated."""
    if targets := report.get("targets"):
        return [f"{name}: {it}" for name, own in targets.items() for it in tolerance_lines(own)]
    if not (found := report.get("tolerance")) or found["live_error"] is None:
        return []
    error, recall = found["live_error"], found["live_recall"]
    differ = f"in {error:.2%} of labels" if recall else f"by {error:.3g} RMS"
    lines = [
        f"With tolerance = {found['tolerance']:g}, live predictions differ from the final ones "
        f"{differ}, on {found['rows']:,} {'mixed' if recall else 'held-out'} rows."
    ]
    if recall:
        shares = ", ".join(f"{label!r} {share:.1%}" for label, share in recall.items())
        lines.append(f"Live recall of each class: {shares}.")
    return lines


def savings_lines(report: dict[str, Any]) -> list[str]:
    """Say which keys of the pipeline would save how much."""
    sent, lines = report["bytes"], []
    for saving in report.get("savings", ()):
        keys = " and ".join(f"{key} = {_toml(it)}" for key, it in saving["keys"].items())
        lines.append(
            f"With {keys}, it would be about {saving['wire']:,.1f} bytes, and "
            f"{show_megabytes(saving['megabytes_a_month'])} MB a month."
        )
    transport = f"Headers and transport are {1 - sent['body'] / sent['wire']:.0%} of the wire."
    return lines and [transport, *lines]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{json.dumps(key)} = {it}' for key, it in value.items())} }}"
    return json.dumps(value)
