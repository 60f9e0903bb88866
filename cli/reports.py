"""A bundle's report as text, for the commands that make or show one."""

from typing import Any

from thinwire.cli.console import table


def cost_figures(report: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a report that `describe_cost` tells of."""
    return {key: report[key] for key in ("bytes", "tolerance", "savings") if key in report}


def describe_cost(report: dict[str, Any]) -> list[str]:
    """Say what goes on the wire, what a tolerance gives up, and which keys would save more."""
    from thinwire.factoring.pages.costs import savings_lines, tolerance_lines, wire_line

    return [wire_line(report["bytes"]), *tolerance_lines(report), *savings_lines(report)]


def describe(report: dict[str, Any]) -> str:
    """Say what the model is, how it was checked, and what each node costs and is worth."""
    lines = [report["model"], *describe_cost(report)]
    if checked := report.get("checked"):
        crafted = f"{checked['crafted_rows']:,} crafted rows"
        if checked["thresholds"]:
            crafted += (
                f" around {checked['thresholds_checked']:,} of {checked['thresholds']:,} thresholds"
            )
        rows = f"{checked['rows']:,} rows of the data"
        lines.append(f"Same predictions as the library on {rows} and {crafted}.")
    if expected := report.get("expected"):
        lines.append(
            f"Same features as the expected table on {expected['rows']:,} rows"
            + f" ({expected['rows_skipped']:,} more had no tick)" * bool(expected["rows_skipped"])
            + f". {expected['rounding']:,} values differ by rounding, which changes "
            f"{expected['changed_predictions']:,} predictions."
        )
    lines += ["", _nodes(report), ""]
    if report["unused"]:
        lines.append(f"The model needs nothing from {', '.join(report['unused'])}.")
    if (score := report["score"]) and score["reason"]:
        lines.append(f"No score: {score['reason']}")
    elif score:
        lines.append(f"With every device, {score['metric']} on this data is {score['value']:.4g}.")
    frames = f"{report['frame_ticks']:,}-tick frames"
    return "\n".join([*lines, f"The table's bytes are for one prediction, in {frames}."])


def _nodes(report: dict[str, Any]) -> str:
    def sizes(sent: dict[str, Any]) -> list[str]:
        baselines = [str(sent[key] or "-") for key in ("mixed_radix", "float32")]
        return [*(f"{sent[key]:.2f}" for key in ("wire", "payload", "body")), *baselines]

    def if_silent(name: str) -> list[str]:
        if (silent := report["silent"].get(name)) is None:
            return ["", ""]
        change = f"{silent['agreement']:.1%}" if classifies else f"{silent['rmse']:.4g}"
        return [change, "-" if silent["score"] is None else f"{silent['score']:.4g}"]

    classifies = any("agreement" in silent for silent in report["silent"].values())
    header = ["node", "wire", "payload", "body", "mixed radix", "float32"]
    header += ["silent: same label" if classifies else "silent: RMS change", "silent: score"]
    rows = [
        [name, *sizes(node["bytes"]), *if_silent(name)] for name, node in report["nodes"].items()
    ]
    return table(header, [*rows, ["to the cloud", *sizes(report["bytes"]), "", ""]])
