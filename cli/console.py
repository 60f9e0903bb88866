"""What every command shares: options with environment twins, and how results are printed."""

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
NAME = click.types.StringParamType()
"""Text that may have spaces in it, so an environment variable gives one on each line."""
NAME.envvar_list_splitter = "\n"  # type: ignore[misc]
_JSON_STREAM = "thinwire.json_stream"


def option(*names: str, **settings: Any) -> Callable[[F], F]:
    """Declare an option. `--max-loss` can also be given as THINWIRE_MAX_LOSS."""
    long_name = next(name for name in names if name.startswith("--")).split("/")[0]
    twin = "THINWIRE_" + long_name[2:].upper().replace("-", "_")
    shared: dict[str, Any] = {"envvar": twin, "show_envvar": True, "show_default": True}
    return click.option(*names, **(shared | settings))


def thinwire_command(function: Callable[..., None]) -> click.Command:
    """Make a command that takes `--json`, under which all but `result` goes to standard error."""

    @option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
    @functools.wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("thinwire").setLevel(logging.INFO)
        # The Kafka client logs every retry; the jobs report outages themselves, at a limited rate.
        logging.getLogger("kafka").setLevel(logging.CRITICAL)
        click.get_current_context().meta[_JSON_STREAM] = sys.stdout if as_json else None
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            function(**arguments)

    return click.command(run)


def wants_json() -> bool:
    """Whether the running command was given `--json`."""
    return click.get_current_context().meta[_JSON_STREAM] is not None


def result(figures: Mapping[str, Any], text: str = "") -> None:
    """Print a command's outcome: `text` for people and, under `--json`, `figures`."""
    if text:
        click.echo(text)
    if wants_json():
        # Strict JSON has no NaN or Infinity, so they go through text and come back as null.
        strict = json.loads(json.dumps(figures, default=str), parse_constant=lambda _: None)
        click.echo(json.dumps(strict), file=click.get_current_context().meta[_JSON_STREAM])


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows in columns, with figures to the right and text to the left."""
    cells = [list(header), *([_printable(str(cell)) for cell in row] for row in rows)]
    columns: list[list[str]] = []
    for column in zip(*cells, strict=True):
        width = max(map(len, column))
        figures = bool(columns) and all(not cell[:1].isalpha() for cell in column[1:])
        columns.append([cell.rjust(width) if figures else cell.ljust(width) for cell in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _printable(text: str) -> str:
    """Keep a name that came from a device or a file from driving the terminal."""
    return text if text.isprintable() else repr(text)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
