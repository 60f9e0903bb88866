"""`thinwire split`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, thinwire_command
from thinwire.cli.reports import describe
from thinwire.operators.errors import UserError

_NAMES = "[TARGET=]A,B,..."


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
@option("--classes", metavar=_NAMES, multiple=True, help="The model's classes, in its order.")
@option("--feature-names", metavar=_NAMES, multiple=True, help="Its features, in its order.")
@option(
    "--categories",
    metavar="FEATURE=A,B,...",
    multiple=True,
    help="The categories of a feature that the model knows only by number, in that order.",
)
@option(
    "--predict",
    metavar="[TARGET=]classes|number|outliers",
    multiple=True,
    help="What an ONNX model gives, where its outputs and the target leave that open.",
)
@option(
    "--threshold",
    metavar="[TARGET=]SCORE",
    multiple=True,
    help="Where a detector's outliers begin.",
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
    classes: tuple[str, ...],
    feature_names: tuple[str, ...],
    categories: tuple[str, ...],
    predict: tuple[str, ...],
    threshold: tuple[str, ...],
    flash: str | None,
) -> None:
    """Split a trained MODEL over the devices of PIPELINE, and check that it predicts the same.

    MODEL is XGBoost JSON or UBJ, LightGBM text, CatBoost CBM or JSON, ONNX, a skops file, or with
    --allow-pickle a pickle.

    For several targets, give one model with an output for each, or TARGET=MODEL for each.
    """
    from thinwire.bundle.pipeline import load_pipeline
    from thinwire.factoring.split import split
    from thinwire.recordings.writer import check_output

    targets = load_pipeline(pipeline).recording.targets
    models, recordings = _models(targets, [model, *more_data], data)
    check_output(output, [pipeline, *(models.values() or [model]), expect, *recordings])
    if any("=" not in given for given in categories):
        raise click.UsageError("--categories: expected FEATURE=A,B,...")
    bundle = split(
        pipeline,
        models or model,
        recordings,
        allow_pickle=allow_pickle,
        expect=expect,
        predict=_by_target(targets, "--predict", predict, str),
        threshold=_by_target(targets, "--threshold", threshold, click.FLOAT),
        flash=flash,
        classes=_by_target(targets, "--classes", classes, _labels),
        feature_names=_by_target(targets, "--feature-names", feature_names, _listed),
        categories={
            name: _listed(text) for name, _, text in (c.partition("=") for c in categories)
        },
    )
    bundle.save(output)
    report = bundle.cloud.report
    if "whole" in report and len(targets) < 2 and not bundle.cloud.output.detects:
        words = ["thinwire", "train", pipeline, *recordings, "--model", "mlp", "--teacher", model]
        words += ["--allow-pickle"] * allow_pickle
        words += ["--teacher-features", feature_names[-1]] if feature_names else []
        words += ["--teacher-classes", classes[-1]] if classes else []
        report["whole"]["teaching"] = shlex.join(map(str, [*words, "-o", "student.bundle"]))
    result({"bundle": output, "id": bundle.id} | report, f"{describe(report)}\n\nWrote {output}.")


def _models(
    targets: tuple[str, ...], arguments: list[Path], data: tuple[Path, ...]
) -> tuple[dict[str, Path], list[Path]]:
    """Part the arguments into models by target, if they are named, and the recordings."""
    named = [it for it in arguments if "=" in str(it) and len(targets) > 1 and not it.exists()]
    recordings = [*data, *(it for it in arguments[1:] if it not in named)]
    unnamed = {it.suffix for it in recordings} - {it.suffix for it in data}
    if len(targets) > 1 and arguments[0] not in named and (named or arguments[0].suffix in unnamed):
        raise UserError(
            f"{arguments[0]}: say which target each model is for, as in "
            f"{targets[0]}={arguments[0]}."
        )
    return _by_name("MODEL", [str(it) for it in named], Path), recordings


def _by_target(
    targets: tuple[str, ...], option: str, given: tuple[str, ...], read: Callable[[str], Any]
) -> Any:
    if len(targets) > 1 and given and all("=" in it for it in given):
        return _by_name(option, list(given), read)
    if len(targets) > 1 and len(given) > 1:
        raise UserError(f"{option}: name the target of each, as in {targets[0]}=A,B.")
    return read(given[-1]) if given else None


def _by_name(option: str, given: list[str], read: Callable[[str], Any]) -> dict[str, Any]:
    named = {name: read(text) for name, _, text in (it.partition("=") for it in given)}
    if len(named) < len(given):
        raise UserError(f"{option}: a target is named twice in {' '.join(given)}.")
    return named


def _listed(text: str) -> list[str]:
    import csv

    return next(csv.reader([text], skipinitialspace=True), [])


def _labels(text: str) -> list[str] | list[int]:
    names = _listed(text)
    whole = all(name.removeprefix("-").isdecimal() and name == str(int(name)) for name in names)
    return [int(name) for name in names] if whole else names
