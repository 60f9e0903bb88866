"""A bundle's report as text, for `split` and `inspect`."""

from typing import Any

from thinwire.cli.console import table


def describe(report: dict[str, Any]) -> str:
    """Say what the model is, how it was checked, and what each node costs and is worth."""
    lines = [report["model"]]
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
    return "\n".join([*lines, f"Bytes are for one prediction, in {frames}, before MQTT and TCP."])


def _nodes(report: dict[str, Any]) -> str:
    def sizes(sent: dict[str, Any]) -> list[str]:
        baselines = [str(sent[key] or "-") for key in ("mixed_radix", "float32")]
        return [f"{sent['body']:.2f}", f"{sent['payload']:.2f}", *baselines]

    def if_silent(name: str) -> list[str]:
        if (silent := report["silent"].get(name)) is None:
            return ["", ""]
        change = f"{silent['agreement']:.1%}" if classifies else f"{silent['rmse']:.4g}"
        return [change, "-" if silent["score"] is None else f"{silent['score']:.4g}"]

    classifies = any("agreement" in silent for silent in report["silent"].values())
    header = ["node", "body", "payload", "mixed radix", "float32"]
    header += ["silent: same label" if classifies else "silent: RMS change", "silent: score"]
    rows = [
        [name, *sizes(node["bytes"]), *if_silent(name)] for name, node in report["nodes"].items()
    ]
    return table(header, [*rows, ["to the cloud", *sizes(report["bytes"]), "", ""]])
