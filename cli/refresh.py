"""`thinwire refresh`."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, table, thinwire_command

WORSE = 3
"""The exit status when the refreshed model is worse, and so nothing is written."""


@thinwire_command
@click.argument("bundle", type=PATH)
@click.argument("recordings", type=PATH, nargs=-1, required=True)
@option("-o", "--output", type=PATH, required=True, help="The new bundle to write.")
@option("--teacher", type=PATH, help="The model that labels.  [default: the bundle's own]")
@option(
    "--data",
    envvar="THINWIRE_OLD_DATA",
    type=PATH,
    multiple=True,
    help="An old recording, not to be forgotten. Repeat.",
)
@option(
    "--max-forgetting",
    type=click.FloatRange(0),
    default=0.02,
    help="What may be lost on --data: accuracy, or RMSE as a share of the target's deviation.",
)
@option("--allow-pickle", is_flag=True, help="Load a pickled teacher, which runs the code in it.")
@option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="For every random choice.")
def command(
    bundle: Path, recordings: tuple[Path, ...], output: Path, data: tuple[Path, ...], **choices: Any
) -> None:
    """Train a bundle's model again on new recordings, and write it only if it is no worse.

    A recording may be the folder of `edge --record`. The exit status is 3 if the model is worse.
    """
    from thinwire.factoring.refresh import refresh

    done = refresh(bundle, list(recordings), data=list(data) or None, output=output, **choices)
    summary, lines = done.summary, _describe(done.summary)
    if done.bundle is None:
        lines.append("The refreshed model is worse, so nothing was written.")
        result(summary | {"bundle": None, "id": None, "rollout": None}, "\n".join(lines))
        sys.exit(WORSE)
    sites = [word for site in summary["sites"] or () for word in ("--site", site)]
    rollout = shlex.join(["thinwire", "rollout", str(output), *(sites or ["--all"])])
    rollout += " --key KEY --mqtt URL --kafka HOST:PORT"
    if not data:
        lines.append(
            "It knows only the new recording. For a model of the old ones too, add --data."
        )
    lines += [f"Wrote {output}. To roll it out:", f"  {rollout}"]
    result(summary | {"bundle": output, "id": done.bundle.id, "rollout": rollout}, "\n".join(lines))


def _describe(summary: dict[str, Any]) -> list[str]:
    if targets := summary.get("targets"):
        return [it for name, own in targets.items() for it in (f"== {name} ==", *_describe(own))]

    def show(value: float) -> str:
        return f"{value:.2%}" if summary["metric"] == "accuracy" else f"{value:.4g}"

    rows, checks = summary["rows"], summary["checks"]
    kinds = {"targets": "with a target", "teacher": "labelled by the teacher"}
    kinds["healthy"] = "taken as healthy"
    lines = [f"Rows: {', '.join(f'{count:,} {kinds[kind]}' for kind, count in rows.items())}."]
    if "alarms" in summary:
        lines.append(
            f"The current detector alarms on {summary['alarms']:.1%} of the new rows. If those are "
            "a fault, a refreshed one would take it for normal."
        )
    if left_out := [
        f"{n:,} {why.replace('_', ' ')}" for why, n in summary["left_out"].items() if n
    ]:
        lines.append(f"Left out: {', '.join(left_out)}.")
    if summary["teacher"] and summary["teacher"]["retrained"]:
        lines.append("The teacher was trained again on the targets, and beat the old one.")
    cells = [
        (
            *(it["recording"], it["against"], f"{it['rows']:,}"),
            *(show(it["current"]), show(it["refreshed"]), "" if it["passed"] else "worse"),
        )
        for it in checks
    ]
    header = ("recording", "against", "held-out rows", "current", "refreshed", "")
    lines += ["", f"{'Accuracy' if summary['metric'] == 'accuracy' else 'RMSE'}:"]
    lines += [table(header, cells), ""]
    if any(it["against"] == "teacher" for it in checks):
        lines.append("Agreeing with the teacher is not being right: its mistakes are learnt too.")
    return lines
