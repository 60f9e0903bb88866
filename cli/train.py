"""`thinwire train`."""

from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command
from thinwire.cli.network_options import network_choices, network_options
from thinwire.cli.reports import cost_figures, describe_cost, describe_targets, target_figures
from thinwire.operators.errors import UserError

_DEAD_SHOWN = 3
_UNEVEN = 1.5
"""Classes are uneven if the commonest has this many times the rows of the rarest."""


def class_weights(text: str) -> str | dict[str, float]:
    """Read "balanced" or "fault=10,worn=2"."""
    if text == "balanced":
        return text
    entries = [entry.rpartition("=") for entry in text.split(",")]
    with suppress(ValueError):
        weights = {name.strip(): float(weight) for name, _, weight in entries if name}
        if len(weights) == len(entries):
            return weights
    raise ValueError(f'expected "balanced", or weights such as fault=10,worn=2; got "{text}".')


@thinwire_command
@click.argument("pipeline", type=PATH)
@click.argument("recordings", type=PATH, nargs=-1, required=True)
@option("-o", "--output", type=PATH, required=True, help="The bundle to write.")
@option(
    "--model",
    default="auto",
    metavar="KIND",
    help="auto, xgboost, forest, tree, linear, anomaly; or a network: mlp, lstm, conv, ppr.",
)
@option("--test", type=PATH, multiple=True, help="Score on this recording, not on held-out rows.")
@option(
    "--holdout",
    type=click.Choice(["auto", "time", "site", "stretch", "blocks"]),
    default="auto",
    help="Hold out later rows, whole sites, whole stretches of one label, or scattered blocks.",
)
@option("--refit/--no-refit", default=True, help="After scoring, fit again to all rows.")
@option(
    "--class-weights",
    type=class_weights,
    metavar="balanced|CLASS=X,...",
    help="Make some classes count for more.",
)
@option(
    "--predict",
    metavar="classes|number",
    help="By default, text and up to 20 whole numbers are classes.",
)
@option(
    "--false-alarms",
    type=float,
    metavar="SHARE",
    help="anomaly: the share of healthy rows that may alarm.  [default: 0.01]",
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
    if "detector" in report:
        return _describe_detector(report)
    scores = report["training"]
    metric, baseline = scores["metric"], scores["baseline"]

    def show(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"

    rows = ", ".join(f"{count:,} {part}" for part, count in scores["rows"].items())
    lines = [f"{report['model']}. Rows, held out by {scores['holdout']}: {rows}."]
    lines += describe_cost(report)
    lines += _choices(scores, show)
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
    lines += ["", *_verdict(scores, show), ""]
    lines.append(table(("rows", "RMSE" if metric == "rmse" else metric), results))
    if scores["classes"]:
        header = ("class", "training rows", "test rows", "recall", "precision")
        extras = ("f1", "auc") if _is_uneven(scores) else ()
        by_class = [
            (
                own["class"],
                *(f"{own['rows'][part]:,}" for part in ("training", "test")),
                *(show(own[key]) for key in ("recall", "precision")),
                *("-" if own[key] is None else f"{own[key]:.3f}" for key in extras),
            )
            for own in scores["classes"]
        ]
        lines += ["", table((*header, *map(str.upper, extras)), by_class)]
    if (offload := report.get("offload", {})).get("shares"):
        shares = offload["shares"] | {"policy": None}
        places = [(it, show(offload["accuracy"][it]), show(shares[it])) for it in shares]
        lines += ["", table(("made at", "test accuracy", "share, on a simulated link"), places)]
    return "\n".join(lines)


def _describe_detector(report: dict[str, Any]) -> str:
    scores, asked = report["training"], report["detector"]["false_alarms"]
    rows = ", ".join(f"{count:,} {part}" for part, count in scores["rows"].items())
    lines = [f"{report['model']}. Rows, held out by {scores['holdout']}: {rows}."]
    lines += describe_cost(report)
    lines.append(f"A score above 1 is an alarm, as {100 * asked:g}% of held-out rows were.")
    if report["unused"]:
        lines.append(f"The model needs nothing from {', '.join(report['unused'])}.")
    steps, labelled = scores["steps_found"].items(), scores["labelled"]
    shares = {"healthy": scores["false_alarms"]}
    shares |= {f"with a simulated step of {size} x a feature's deviation": it for size, it in steps}
    if labelled:
        shares["labelled as faults"] = labelled["recall"]
    cells = [(name, f"{it:.1%}") for name, it in shares.items() if it is not None]
    lines += ["", table(("test rows", "alarms"), cells)]
    notes = [f"F1 against the labels is {labelled['f1']:.3f}."] if labelled else []
    notes += scores["cautions"].values()
    return "\n".join(lines + [""] * bool(notes) + notes)


def _choices(scores: dict[str, Any], show: Callable[[float], str]) -> list[str]:
    """Say why `auto` chose its model, and whether the model then learnt from more rows."""
    lines = []
    if len(scores["candidates"]) > 1:
        best, other = scores["candidates"]
        tie = best["wire"] and f", a tie, and {best['wire']:.1f} wire bytes to {other['wire']:.1f}"
        lines.append(
            f"Chose {best['model']} over {other['model']}: {show(best['validation'])} against "
            f"{show(other['validation'])} on the validation rows{tie or ''}."
        )
    if folds := scores["folds"]:
        lines.append(
            f"Few occasions would have been held out, so all are tested, in {folds} folds."
        )
    if scores["refitted"]:
        lines.append("Once chosen, the model was fitted again to the whole recording.")
    return lines


def _verdict(scores: dict[str, Any], show: Callable[[float], str]) -> list[str]:
    """Give the score with its uncertainty, and whatever speaks against trusting it."""
    lines = []
    if interval := scores["interval"]:
        name = "RMSE" if scores["metric"] == "rmse" else "Accuracy"
        low, high = map(show, interval)
        lines.append(f"{name}: {show(scores['test'])}, with a 95% interval of {low} to {high}.")
        if _is_uneven(scores) and None not in (scores["f1"], scores["auc"]):
            whose = "of the rarer class" if len(scores["classes"]) == 2 else "as a mean of classes"
            lines.append(f"F1 is {scores['f1']:.3f} and AUC {scores['auc']:.3f}, {whose}.")
    return [*lines, *scores["cautions"].values()]


def _is_uneven(scores: dict[str, Any]) -> bool:
    counts = [sum(own["rows"].values()) for own in scores["classes"]]
    return bool(counts) and max(counts) >= _UNEVEN * min(counts)
