"""Whatever the manual names exists: pages, headings, commands and options."""

import re

import click
import pytest

from tests.docs.pages import PAGES, TOP, blocks_of, name_of, prose_of
from thinwire.cli.main import COMMANDS, thinwire

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

OPTION = re.compile(r"(?<!\S)--?[a-z][a-z0-9-]*")
CALL = re.compile(r"(?:^|[|;&] *)thinwire ([a-z]+)([^|;&#]*)")
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def options_of(name):
    command = thinwire.get_command(click.Context(thinwire), name)
    return {"--help", *(it for param in command.params for it in param.opts + param.secondary_opts)}


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    broken = []
    for path, anchor in LINK.findall(prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {TOP / path for path, _ in LINK.findall(prose_of(PAGES[0]))}
    assert not set(PAGES[1:]) - linked


@each_page
def test_every_block_says_its_language_so_that_none_escapes_being_run(page):
    assert {block.language for block in blocks_of(page)} <= {"sh", "python", "toml", "json", "text"}
    assert "```" not in prose_of(page)


@each_page
def test_commands_have_the_options_that_they_are_shown_with(page):
    lines = [line for it in blocks_of(page) if it.language in ("sh", "text") for line in it.lines]
    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        lines.append(f"thinwire {span}" if span.split(" ")[0] in COMMANDS else span)
    for line in lines:
        for name, rest in CALL.findall(line):
            assert name in COMMANDS, line
            assert set(OPTION.findall(rest)) <= options_of(name), line


@each_page
def test_an_option_named_alone_belongs_to_some_command(page):
    known = set().union(*map(options_of, COMMANDS))
    # A benchmark's options stand beside its name, in a span that starts otherwise.
    spans = [span for span in re.findall(r"`([^`]+)`", prose_of(page)) if span.startswith("--")]
    assert {option for span in spans for option in OPTION.findall(span)} <= known
