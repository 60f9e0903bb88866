"""`thinwire split`."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command


@thinwire_command
@click.argument("pipeline", type=PATH)
@click.argument("model", type=PATH)
@click.argument("more_data", metavar="", nargs=-1, type=PATH)
@option(
    "--data",
    metavar="RECORDING...",
    type=PATH,
    multiple=True,
    required=True,
    help="The training recordings, from which coding tables and means are learnt.",
)
@option("-o", "--output", type=PATH, required=True, help="The bundle to write.")
@option("--expect", metavar="TABLE", type=PATH, help="Compare the features with a training table.")
@option("--allow-pickle", is_flag=True, help="Load a joblib or pickle file, which runs its code.")
@option("--classes", metavar="A,B,...", help="Names for the model's classes, in its order.")
@option("--feature-names", metavar="A,B,...", help="Names for the model's features, in its order.")
@option(
    "--categories",
    metavar="FEATURE=A,B,...",
    multiple=True,
    help="The categories of a feature that the model knows only by number, in that order.",
)
def command(
    pipeline: Path,
    model: Path,
    more_data: tuple[Path, ...],
    data: tuple[Path, ...],
    output: Path,
    expect: Path | None,
    allow_pickle: bool,
    classes: str | None,
    feature_names: str | None,
    categories: tuple[str, ...],
) -> None:
    """Split a trained MODEL over the devices of PIPELINE, and check that it predicts the same.

    MODEL is XGBoost JSON or UBJ, LightGBM text, a skops file, or with --allow-pickle a pickle.
    """
    from thinwire.factoring.split import split

    recordings = [*data, *more_data]
    if output.resolve() in {
        path.resolve() for path in (pipeline, model, expect or model, *recordings)
    }:
        raise click.UsageError(f"{output} is one of the inputs. Give -o another name.")
    if any("=" not in given for given in categories):
        raise click.UsageError("--categories: expected FEATURE=A,B,...")
    bundle = split(
        pipeline,
        model,
        recordings,
        allow_pickle=allow_pickle,
        expect=expect,
        classes=None if classes is None else _labels(classes),
        feature_names=None if feature_names is None else _listed(feature_names),
        categories={
            name: _listed(text) for name, _, text in (c.partition("=") for c in categories)
        },
    )
    bundle.save(output)
    report = bundle.cloud.report
    result({"bundle": output, "id": bundle.id} | report, f"{_summary(report)}\n\nWrote {output}.")


def _listed(text: str) -> list[str]:
    import csv

    return next(csv.reader([text], skipinitialspace=True), [])


def _labels(text: str) -> list[str] | list[int]:
    names = _listed(text)
    whole = all(name.removeprefix("-").isdecimal() and name == str(int(name)) for name in names)
    return [int(name) for name in names] if whole else names


def _summary(report: dict[str, Any]) -> str:
    checked = report["checked"]
    crafted = f"{checked['crafted_rows']:,} crafted rows"
    if checked["thresholds"]:
        crafted += (
            f" around {checked['thresholds_checked']:,} of {checked['thresholds']:,} thresholds"
        )
    lines = [
        report["model"],
        f"Same predictions as the library on {checked['rows']:,} rows of the data and {crafted}.",
    ]
    if expected := report.get("expected"):
        lines.append(
            f"Same features as the expected table on {expected['rows']:,} rows"
            + f" ({expected['rows_skipped']:,} more had no tick)" * bool(expected["rows_skipped"])
            + f". {expected['rounding']:,} values differ by rounding, which flips "
            f"{expected['flipped_codes']:,} codes."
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
