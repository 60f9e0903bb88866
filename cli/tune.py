"""`thinwire tune`."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli import train
from thinwire.cli.console import PATH, option, progress_bar, result, table, thinwire_command
from thinwire.cli.network_options import check_written, network_choices
from thinwire.cli.reports import cost_figures, describe_targets, target_figures


@thinwire_command
@option(
    "--max-loss",
    type=float,
    help="Send the least wire within this loss: 0.01 is a point of accuracy, or 1% more RMSE.",
)
@option("--max-wire", type=float, help="Score best within these wire bytes a prediction.")
@option("--max-bytes", type=float, help="Score best within these payload bytes a prediction.")
@option("--report", type=PATH, help="Also write an HTML page about the search.")
def command(
    pipeline: Path,
    recordings: tuple[Path, ...],
    output: Path,
    test: tuple[Path, ...],
    report: Path | None,
    **choices: Any,
) -> None:
    """Train ever smaller models, and keep the best that meets a limit of loss or bytes."""
    from thinwire.factoring.pages.report import write_report
    from thinwire.factoring.tune import tune

    written = [output, report] if report else [output]
    choices = network_choices(choices, output)
    if report:
        teachers = [Path(choices[key]) for key in ("teacher", "save_teacher") if key in choices]
        check_written("--report", report, *teachers)
        if report.resolve() == output.resolve():
            raise click.UsageError(f"--report: {report} is also the bundle. Give it its own name.")
    with progress_bar("Training models") as progress:
        bundle = tune(
            pipeline, list(recordings), test=list(test) or None, progress=progress, **choices
        )
    bundle.save(output)
    if report:
        write_report(bundle, report)
    facts = bundle.cloud.report
    figures = {"bundle": output, "id": bundle.id, "report": report}
    scores = target_figures(facts, lambda it: it["training"] | {"tuning": it["tuning"]})
    text = describe_targets(facts, lambda it: f"{train.describe_training(it)}\n\n{_describe(it)}")
    result(
        scores | figures | cost_figures(facts),
        f"{text}\n\nWrote {' and '.join(map(str, written))}.",
    )


# Whatever `train` takes, `tune` takes too.
command.params[:0] = [param for param in train.command.params if param.name != "as_json"]


def _describe(facts: dict[str, Any]) -> str:
    from thinwire.factoring.pages.frontier import METRICS, describe_trial, show_score, standing

    tuning = facts["tuning"]
    metric, trials = tuning["metric"], tuning["trials"]
    worst = min if metric == "accuracy" else max
    rows = [
        (
            it.name,
            show_score(metric, it.score),
            show_score(metric, worst(silent.values())),
            *(f"{size:.2f}" for size in (it.wire, it.payload, it.body)),
        )
        for it, silent in zip(
            standing(facts).contenders,
            (facts["training"]["silent"], tuning["untuned"]["silent"]),
            strict=False,
        )
    ]
    header = ("test rows", METRICS[metric], "worst with a device silent", "wire", "payload", "body")
    chosen = trials[tuning["chosen"]]
    lines = [f"Of {len(trials)} models, the best has {describe_trial(chosen)}."]
    if not tuning["chosen"]:
        lines = [f"None of {len(trials) - 1} other models was safely better than the untuned one."]
    lines.append(table(header, rows))
    if tuning["chosen"]:
        lines.append("The limit holds with every device heard. It does not cover a silent one.")
    if tuning["max_loss"] is not None and tuning["loss"] > tuning["max_loss"]:
        lines.append(
            f"The loss is {chosen['validation']['loss']:.4f} on the validation rows, but "
            f"{tuning['loss']:.4f} on the test rows, which is over --max-loss."
        )
    for limit, size in (("wire", "wire"), ("bytes", "payload")):
        if (most := tuning[f"max_{limit}"]) is not None and chosen["test"][size] > most:
            lines.append(f"It fits on the recording, but the test rows exceed --max-{limit}.")
    return "\n".join(lines)
