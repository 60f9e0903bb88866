"""The manual's pages, taken apart into prose and examples."""

import re
from dataclasses import dataclass
from pathlib import Path

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", TOP / "examples" / "README.md", *sorted(TOP.glob("docs/**/*.md"))]
PAGES += [TOP / "CHANGELOG.md", TOP / "CONTRIBUTING.md"]

_FENCE = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    excused: bool
    """Whether the line above it is `<!-- not run: REASON -->`."""

    @property
    def lines(self):
        """Its lines, with those that end in a backslash joined to the next."""
        return self.text.replace("\\\n", " ").splitlines()


def name_of(page):
    return str(page.relative_to(TOP))


def blocks_of(page):
    text = page.read_text()
    return [
        Block(found[2], found[3], text.count("\n", 0, found.start(3)), bool(found[1]))
        for found in _FENCE.finditer(text)
    ]


def examples_of(page, *languages):
    return [it for it in blocks_of(page) if it.language in languages and not it.excused]


def prose_of(page):
    return _FENCE.sub("", page.read_text())
