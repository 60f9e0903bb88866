"""A file of site names, one a line."""

import re
from pathlib import Path

from thinwire.operators.errors import UserError
from thinwire.runtime.list_file import read_list_file
from thinwire.transport.topics import escape

_HEADERS = {"site", "sites", "site_id", "site id", "site name", "name"}


def read_sites(path: Path, column: str | None = None) -> list[str]:
    """Return the names. Empty lines, lines that start with # and a header are passed over.

    `column` is one more name that the header may have.
    """
    text = read_list_file(path)
    headers = _HEADERS | {(column or "site").casefold()}
    sites: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            site = _name_on(line)
            if site.casefold() in headers and sites:
                raise UserError(f"{site!r} looks like a header. Remove the lines above it.")
        except UserError as error:
            raise UserError(f"{path}: line {number}: {error}") from error
        if site and site.casefold() not in headers:
            sites.append(site)
    if not sites:
        raise UserError(f"{path}: expected one site name a line, and found none.")
    return sites


def _name_on(line: str) -> str:
    site = line.strip().rstrip(",;\t").rstrip()
    if not site or site.startswith("#"):
        return ""
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', site):
        site = quoted[1].replace('""', '"')
    elif site.startswith('"'):
        raise UserError(f"expected a closing quote at the end of {site[:200]!r}.")
    elif re.search(r"[,;\t]", site):
        raise UserError(
            f"expected one site name, got several columns: {site[:200]!r}. Keep one column, and "
            "put a name that has a comma or semicolon in double quotes."
        )
    if site:
        escape(site)
    return site
