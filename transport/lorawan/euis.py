"""The CSV file that says which site and node each device EUI is."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from thinwire.operators.errors import UserError, suggest
from thinwire.runtime.list_file import read_list_file
from thinwire.transport.topics import escape

_COLUMNS = (("eui", "deveui", "deviceeui"), ("site", "siteid", "sitename"), ("node", "nodename"))
"""What a header may call each, without its case, spaces and punctuation."""
_EUI = re.compile(r"(?:0x|eui-)?((?:[0-9a-f]{2}[-: ]?){7}[0-9a-f]{2})")
_HEAD_ROWS = 50


def read_euis(path: Path, nodes: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return each EUI, as 16 digits in lower case, with its site and which of `nodes` it is."""
    senders: dict[str, tuple[str, str]] = {}
    euis: dict[tuple[str, str], str] = {}
    spellings: dict[str, str] = {}
    for line, (text, site, node) in _rows(path):
        try:
            if not (match := _EUI.fullmatch(text.lower())):
                raise UserError(
                    f"expected an EUI of 16 hexadecimal digits, got {text[:80]!r}. If a "
                    "spreadsheet took it for a number, format that column as text."
                )
            if node not in nodes:
                hint = suggest(node, nodes) or f" Those are {', '.join(list(nodes)[:20])}."
                raise UserError(f"{node[:80]!r} is none of the pipeline's nodes.{hint}")
            eui = re.sub("[-: ]", "", match[1])
            escape(site)
            if (earlier := spellings.setdefault(site.casefold(), site)) != site:
                raise UserError(f"{site!r} and {earlier!r} would be two sites. Spell them alike.")
            if senders.setdefault(eui, (site, node)) != (site, node):
                raise UserError(f"{text} is already {'/'.join(senders[eui])}. Keep one of the two.")
            if euis.setdefault((site, node), eui) != eui:
                raise UserError(
                    f"{site}/{node} is already {euis[site, node]}. Keep one of the two."
                )
        except UserError as error:
            raise UserError(f"{path}: line {line}: {error}") from error
    if not senders:
        raise UserError(f"{path}: expected a row for each device, and found none.")
    return senders


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the three cells of each row below the header."""
    text = read_list_file(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        places = None
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if header := _places(cells):
                    places = header
                elif places and any(cells) and not cells[0].startswith("#"):
                    yield reader.line_num, [cells[at] if at < len(cells) else "" for at in places]
                elif not places and reader.line_num > _HEAD_ROWS:
                    break
        except csv.Error as error:
            raise UserError(f"{path}: line {reader.line_num}: expected CSV: {error}.") from error
        if places:
            return
    raise UserError(
        f'{path}: expected a header that names three columns once each: "eui,site,node".'
    )


def _places(cells: list[str]) -> list[int] | None:
    names = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
    found = [[at for at, name in enumerate(names) if name in known] for known in _COLUMNS]
    return [own[0] for own in found] if all(len(own) == 1 for own in found) else None
