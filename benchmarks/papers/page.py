"""What the benchmarks behind docs/papers/README.md share: kept trainings, tables and pictures."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.workload import cache_file
from thinwire.factoring.pages.charts import Chart

FOLDER = Path(__file__).parents[2] / "docs" / "papers"


def wants_resume(description: str | None) -> bool:
    """Read the command line of a benchmark that trains for long."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--resume", action="store_true", help="reuse an earlier run's trainings")
    return bool(parser.parse_args().resume)


def kept(name: str, make: Callable[[], bytes], resume: bool) -> bytes:
    """Make something slow and keep it. Only on `resume` is it reused, since code may change."""
    path = cache_file(re.sub(r"[^\w.]+", "-", name))
    if not (resume and path.exists()):
        began, unfinished = time.process_time(), path.with_name(f"{os.getpid()}-{path.name}")
        unfinished.write_bytes(make())
        unfinished.replace(path)
        print(f"{name}: {time.process_time() - began:.0f} s of CPU", file=sys.stderr)
    return path.read_bytes()


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table."""
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def publish(name: str, text: str) -> None:
    """Print a part of the page, and put it between that name's markers."""
    print(text, end="\n\n")
    page, opening, closing = FOLDER / "README.md", f"<!-- {name} -->", f"<!-- /{name} -->"
    content = page.read_text("utf-8")
    before, after = content[: content.index(opening)], content[content.index(closing) :]
    page.write_text(f"{before}{opening}\n{text}\n{after}", "utf-8")


def draw(name: str, chart: Chart) -> None:
    """Save a picture for the page."""
    (FOLDER / f"{name}.svg").write_text(chart.picture() + "\n", "utf-8")
