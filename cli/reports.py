"""A bundle's report as text, for the commands that make or show one."""

from collections.abc import Callable
from typing import Any

from thinwire.cli.console import table

_NOTABLE = 1e-4


def cost_figures(report: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a report that `describe_cost` tells of."""
    return {key: report[key] for key in ("bytes", "alone", "tolerance", "savings") if key in report}


def describe_cost(report: dict[str, Any]) -> list[str]:
    """Say what goes on the wire, what a tolerance gives up, and which keys would save more."""
    from thinwire.factoring.pages.costs import (
        apart_lines,
        savings_lines,
        tolerance_lines,
        wire_line,
    )

    if "target" in report:
        return []
    costs = apart_lines(report) + tolerance_lines(report) + savings_lines(report)
    return [wire_line(report["bytes"]), *costs]


def describe_targets(report: dict[str, Any], one: Callable[[dict[str, Any]], str]) -> str:
    """Describe a lone target with `one`, or else what several cost together and then each."""
    from thinwire.bundle.inspection import target_reports

    if not (each := target_reports(report)):
        return one(report)
    together = [f"{report['model']}.", *describe_cost(report), *_unused(report)]
    parts = [f"== {name} ==\n{one(own | {'unused': []})}" for name, own in each.items()]
    return "\n\n".join(["\n".join(together), *parts])


def target_figures(
    report: dict[str, Any], one: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Return `one`'s figures of a lone target, or those of several under `targets`."""
    if "targets" not in report:
        return one(report)
    return {
        "targets": {name: one(own) | cost_figures(own) for name, own in report["targets"].items()}
    }


def describe(report: dict[str, Any]) -> str:
    """Say what the model is, how it was checked, and what each node costs and is worth."""
    if "targets" not in report:
        return _describe_one(report)
    return "\n\n".join([describe_targets(report, _describe_one), _nodes(report)])


def _describe_one(report: dict[str, Any]) -> str:
    lines = [report["model"], *describe_cost(report)]
    if checked := report.get("checked"):
        crafted = f"{checked['crafted_rows']:,} crafted rows"
        if checked["thresholds"]:
            crafted += (
                f" around {checked['thresholds_checked']:,} of {checked['thresholds']:,} thresholds"
            )
        rows = f"{checked['rows']:,} rows of the data"
        lines.append(f"Same predictions as the library on {rows} and {crafted}.")
        if tipped := report.get("whole", {}).get("borderline_rows"):
            lines.append(
                f"The exceptions are {tipped:,} of them, where rounding tips the answer and moves "
                f"a raw score by up to {checked['largest_difference']:.2g}."
            )
        if (moved := checked.get("largest_probability_difference", 0)) > _NOTABLE:
            lines.append(f"Rounding moves a probability by up to {moved:.2g}.")
    if "threshold" in report:
        lines.append(f"A score above {report['threshold']:.6g} is an outlier.")
    if whole := report.get("whole"):
        lines.append(
            "This model runs whole in the cloud, so devices send its features without loss, "
            "which saves less than a split."
        )
        if "teaching" in whole:
            lines.append(f"A network that imitates it would save more:\n  {whole['teaching']}")
    if expected := report.get("expected"):
        lines.append(
            f"Same features as the expected table on {expected['rows']:,} rows"
            + f" ({expected['rows_skipped']:,} more had no tick)" * bool(expected["rows_skipped"])
            + f". {expected['rounding']:,} values differ by rounding, which changes "
            f"{expected['changed_predictions']:,} predictions."
        )
    lines += ["", _nodes(report), "", *_unused(report)]
    if (score := report["score"]) and score["reason"]:
        lines.append(f"No score: {score['reason']}")
    elif score:
        lines.append(f"With every device, {score['metric']} on this data is {score['value']:.4g}.")
    if "target" not in report:
        frames = f"{report['frame_ticks']:,}-tick frames"
        lines.append(f"The table's bytes are for one prediction, in {frames}.")
    return "\n".join(lines).rstrip()


def _unused(report: dict[str, Any]) -> list[str]:
    unused = ", ".join(report["unused"])
    return [f"The model needs nothing from {unused}."] * bool(unused)


def _nodes(report: dict[str, Any]) -> str:
    """The bytes are those of all targets, and what a silent node costs is that of one."""

    def sizes(sent: dict[str, Any]) -> list[str]:
        baselines = [str(sent[key] or "-") for key in ("mixed_radix", "float32")]
        return [*(f"{sent[key]:.2f}" for key in ("wire", "payload", "body")), *baselines]

    def if_silent(name: str) -> list[str]:
        if (silent := by_device.get(name)) is None:
            return ["", ""]
        change = f"{silent['agreement']:.1%}" if classifies else f"{silent['rmse']:.4g}"
        return [change, "-" if silent["score"] is None else f"{silent['score']:.4g}"]

    by_device = report.get("silent", {})
    classifies = any("agreement" in silent for silent in by_device.values())
    header = ["node", "wire", "payload", "body", "mixed radix", "float32"]
    header += ["silent: same label" if classifies else "silent: RMS change", "silent: score"]
    rows = [[name, *sizes(it["bytes"]), *if_silent(name)] for name, it in report["nodes"].items()]
    rows = [header, *rows, ["to the cloud", *sizes(report["bytes"]), "", ""]]
    if "target" in report:
        rows = [[row[0], *row[-2:]] for row in rows if row[-1]]
    elif not by_device:
        rows = [row[:-2] for row in rows]
    return table(rows[0], rows[1:])
