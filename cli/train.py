"""`thinwire train`."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command
from thinwire.cli.network_options import network_choices, network_options
from thinwire.cli.reports import cost_figures, describe_cost, describe_targets, target_figures
from thinwire.operators.errors import UserError

_DEAD_SHOWN = 3


@thinwire_command
@click.argument("pipeline", type=PATH)
@click.argument("recordings", type=PATH, nargs=-1, required=True)
@option("-o", "--output", type=PATH, required=True, help="The bundle to write.")
@option(
    "--model",
    default="xgboost",
    metavar="KIND",
    help="xgboost, forest, tree, linear; or a network: mlp, lstm, conv, ppr.",
)
@option("--test", type=PATH, multiple=True, help="Score on this recording, not on held-out rows.")
@option(
    "--holdout",
    type=click.Choice(["time", "site"]),
    default="time",
    help="Hold out blocks of time, or whole sites.",
)
@option(
    "--predict",
    type=click.Choice(["classes", "number"]),
    help="By default, text and up to 20 whole numbers are classes.",
)
@option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="For every random choice.")
@option("--exits", is_flag=True, help="mlp, conv: add early exits, and learn when to offload.")
@option("--flash", metavar="SIZE", help="The most for a node's thresholds and tables, such as 8kB.")
@network_options
def command(
    pipeline: Path,
    recordings: tuple[Path, ...],
    output: Path,
    test: tuple[Path, ...],
    **choices: Any,
) -> None:
    """Train a model on recordings, score it, and split it into a bundle."""
    from thinwire.factoring.train import train

    if not output.parent.is_dir():
        raise UserError(f"{output}: there is no folder {output.parent}. Create it first.")
    choices = network_choices(choices, output)
    bundle = train(pipeline, list(recordings), test=list(test) or None, **choices)
    bundle.save(output)
    report = bundle.cloud.report
    figures = target_figures(report, itemgetter("training")) | cost_figures(report)
    figures |= {"bundle": output, "id": bundle.id}
    result(figures, f"{describe_targets(report, describe_training)}\n\nWrote {output}.")


def describe_training(report: dict[str, Any]) -> str:
    """Lay out the report of a trained bundle for people."""
    scores = report["training"]
    metric, baseline = scores["metric"], scores["baseline"]

    def show(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"

    rows = ", ".join(f"{count:,} {part}" for part, count in scores["rows"].items())
    lines = [f"{report['model']}. Rows, held out by {scores['holdout']}: {rows}."]
    lines += describe_cost(report)
    if left_out := {cause: count for cause, count in scores["left_out"].items() if count}:
        causes = (f"{count:,} {cause.replace('_', ' ')}" for cause, count in left_out.items())
        lines.append(f"Left out: {', '.join(causes)}.")
    if unknown := scores["unknown_class_rows"]:
        lines.append(
            f"{unknown:,} test rows have a class that no training row has, and count as wrong."
        )
    if report["unused"]:
        lines.append(f"The model needs nothing from {', '.join(report['unused'])}.")
    dead = scores.get("dead_channels", {})
    costliest = sorted(dead, key=dead.get, reverse=metric == "rmse")
    results = [
        ("test", show(scores["test"])),
        (f"test, guessing {baseline['name']}", show(baseline["test"])),
        *((f"test, {device} silent", show(value)) for device, value in scores["silent"].items()),
        *((f"test, {channel} dead", show(dead[channel])) for channel in costliest[:_DEAD_SHOWN]),
        ("validation", show(scores["validation"])),
    ]
    lines += ["", table(("rows", "RMSE" if metric == "rmse" else metric), results)]
    if scores["classes"]:
        header = ("class", "training rows", "test rows", "recall", "precision")
        by_class = [
            (
                own["class"],
                *(f"{own['rows'][part]:,}" for part in ("training", "test")),
                *(show(own[key]) for key in ("recall", "precision")),
            )
            for own in scores["classes"]
        ]
        lines += ["", table(header, by_class)]
    if (offload := report.get("offload", {})).get("shares"):
        shares = offload["shares"] | {"policy": None}
        places = [(it, show(offload["accuracy"][it]), show(shares[it])) for it in shares]
        lines += ["", table(("made at", "test accuracy", "share, on a simulated link"), places)]
    return "\n".join(lines)
