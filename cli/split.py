"""`thinwire split`."""

from pathlib import Path

import click

from thinwire.cli.console import PATH, option, result, thinwire_command
from thinwire.cli.reports import describe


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
@option("--flash", metavar="SIZE", help="The most for a node's thresholds and tables, such as 8kB.")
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
    flash: str | None,
) -> None:
    """Split a trained MODEL over the devices of PIPELINE, and check that it predicts the same.

    MODEL is XGBoost JSON or UBJ, LightGBM text, a skops file, or with --allow-pickle a pickle.
    """
    from thinwire.factoring.split import split
    from thinwire.recordings.writer import check_output

    recordings = [*data, *more_data]
    check_output(output, [pipeline, model, expect, *recordings])
    if any("=" not in given for given in categories):
        raise click.UsageError("--categories: expected FEATURE=A,B,...")
    bundle = split(
        pipeline,
        model,
        recordings,
        allow_pickle=allow_pickle,
        expect=expect,
        flash=flash,
        classes=None if classes is None else _labels(classes),
        feature_names=None if feature_names is None else _listed(feature_names),
        categories={
            name: _listed(text) for name, _, text in (c.partition("=") for c in categories)
        },
    )
    bundle.save(output)
    report = bundle.cloud.report
    result({"bundle": output, "id": bundle.id} | report, f"{describe(report)}\n\nWrote {output}.")


def _listed(text: str) -> list[str]:
    import csv

    return next(csv.reader([text], skipinitialspace=True), [])


def _labels(text: str) -> list[str] | list[int]:
    names = _listed(text)
    whole = all(name.removeprefix("-").isdecimal() and name == str(int(name)) for name in names)
    return [int(name) for name in names] if whole else names
