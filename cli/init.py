"""`thinwire init`."""

import tomllib
from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, option, result, thinwire_command
from thinwire.operators.errors import UserError


@thinwire_command
@click.argument("recordings", nargs=-1, required=True, type=PATH, metavar="RECORDING...")
@option("--target", metavar="NAME", multiple=True, help="The column to predict. May be repeated.")
@option("--name", help="The pipeline's name. By default, the recording's.")
@option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="A key to take as given, such as rate=25Hz or step=1min. May be repeated.",
)
@option("-o", "--output", type=PATH, default="thinwire.toml", help="The file to write.")
@option("--force", is_flag=True, help="Replace the file if it exists.")
def command(
    recordings: tuple[Path, ...],
    target: tuple[str, ...],
    name: str | None,
    settings: tuple[str, ...],
    output: Path,
    force: bool,
) -> None:
    """Draft a pipeline file from a recording, and say what was guessed."""
    from thinwire.recordings.draft import draft_pipeline
    from thinwire.recordings.writer import check_output

    check_output(output)
    if output.resolve() in map(Path.resolve, recordings):
        raise UserError(f"{output} is a recording. Give the pipeline file another name with -o.")
    if output.exists() and not force:
        raise UserError(f"{output} exists. Give another name with -o, or replace it with --force.")
    given = dict(map(_parse_setting, settings))
    try:
        draft = draft_pipeline(recordings, target=target, name=name, settings=given)
    except UserError as error:
        if " recording." in str(error) or "Set step" in str(error):
            raise UserError(f"{error} Pass a key to init as --set KEY=VALUE.") from error
        raise
    output.write_text(draft.text, encoding="utf-8")
    lines = [f"Wrote {output}. Check these guesses:", *(f"  {guess}" for guess in draft.guesses)]
    widths = [max(map(len, column)) for column in zip(*draft.first_rows, strict=True)]
    lines.append("The first rows, as they were understood:")
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in draft.first_rows]
    figures = {"output": str(output), "guesses": draft.guesses, "first_rows": draft.first_rows}
    result(figures, "\n".join(lines))


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    if not equals:
        raise UserError(f'--set: expected KEY=VALUE, such as rate=25Hz, got "{setting}".')
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value
