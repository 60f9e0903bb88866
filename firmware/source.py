"""A C library as it is put together: which templates it has, and what goes into them.

A template is C with two additions. `$name` takes text. `#if USES_X`, `#else` and `#endif` keep
only the lines that a bundle needs, and are themselves left out.
"""

import json
import math
import re
import textwrap
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LINE_WIDTH = 100
_FLOAT_TYPES = {"float32": "float", "float64": "double"}


class Source:
    """Gathers the files, constants and types of one export."""

    def __init__(self) -> None:
        self.uses: set[str] = set()
        """The `X` of each `USES_X` that holds."""
        self.constants: dict[str, int] = {}
        """Each becomes `TW_` and its name."""
        self.types: dict[str, np.dtype[Any]] = {}
        """Each becomes `tw_` and its name."""
        self.templates: dict[str, dict[str, str]] = {}
        self.written: dict[str, str] = {}
        """Files that are already whole."""
        self.data_bytes = 0
        self.scratch_bytes = 0
        """What the encoder keeps on the stack, besides its features."""

    def use(self, **uses: object) -> None:
        self.uses |= {name for name, is_used in uses.items() if is_used}

    def add(self, template: str, **fills: str) -> None:
        self.templates[template] = fills

    def add_data(self, template: str, arrays: dict[str, ArrayLike | int | float]) -> None:
        """Add a template whose `$data` is constant arrays and, for plain numbers, macros."""
        self.add(template, data=self.declare(arrays))

    def declare(self, arrays: dict[str, ArrayLike | int | float]) -> str:
        return "\n".join(
            f"#define {name} {literal(it)}" if isinstance(it, int | float) else self.array(name, it)
            for name, it in arrays.items()
        )

    def array(self, name: str, values: ArrayLike, *, public: bool = False) -> str:
        """Declare a flat array of the type that it has. For the least type, see `narrowest`."""
        flat = np.ravel(values)
        flat = flat if len(flat) else np.zeros(1, flat.dtype)
        self.data_bytes += flat.nbytes
        items = ", ".join(map(literal, flat if flat.dtype == np.float32 else flat.tolist()))
        head = f"{'' if public else 'static '}TW_ROM {type_name(flat.dtype)} {name}[] = {{"
        if len(head) + len(items) + 2 <= _LINE_WIDTH:
            return f"{head}{items}}};"
        lines = textwrap.wrap(items, _LINE_WIDTH - 2, break_on_hyphens=False)
        return "\n  ".join([head, *lines]) + "\n};"

    def rows(self, rows: Iterable[tuple[Iterable[object], str]], row_bytes: int) -> str:
        """Return the body of an array of structs, from the fields and the remark of each."""
        lines = [
            f"  {{{', '.join(map(literal, fields))}}}, /* {quoted(remark)} */"
            for fields, remark in rows
        ]
        self.data_bytes += row_bytes * len(lines)
        return "\n".join(lines).replace(" \n", "\n")

    def as_real(self, bounds: ArrayLike, *, down: bool) -> NDArray[Any]:
        """Round bounds to `tw_real`, to the side that keeps each comparison's result."""
        exact = np.asarray(bounds, np.float64)
        with np.errstate(over="ignore"):
            near = exact.astype(self.types["real"])
        beyond = near > exact if down else near < exact
        toward = near.dtype.type(-np.inf if down else np.inf)
        return np.where(beyond, np.nextafter(near, toward), near)

    def keys(self, bounds: ArrayLike, *, down: bool) -> NDArray[Any]:
        """Return bounds as `tw_key_of` would."""
        bits = self.as_real(bounds, down=down).view(self.types["key"])
        return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)

    def select(self, path: str) -> str:
        """Return the lines of a template that this export needs."""
        return _select(read_template(path), self.uses)

    def render(self, template: str) -> str:
        text = self.select(_template_paths()[template])
        return Template(text).substitute(self.templates[template])

    def files(self) -> dict[str, str]:
        return {name: self.render(name) for name in self.templates} | self.written


@cache
def _template_paths() -> dict[str, str]:
    """The templates are in folders by their job, and an export has them side by side."""
    top = files(__package__).joinpath("c")
    folders = {"c": top} | {f"c/{it.name}": it for it in top.iterdir() if it.is_dir()}
    return {it.name: f"{path}/{it.name}" for path, own in folders.items() for it in own.iterdir()}


def read_template(path: str) -> str:
    return files(__package__).joinpath(path).read_text("utf-8")


def narrowest(values: ArrayLike) -> NDArray[Any]:
    """Return whole numbers in the smallest type that holds them."""
    whole = np.asarray(values, np.int64)
    least, most = int(whole.min(initial=0)), int(whole.max(initial=0))
    return whole.astype(np.min_scalar_type(min(least, -most - 1) if least < 0 else most))


def starts_of(parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Return where each part begins once they are joined, and where the last one ends."""
    return narrowest(np.cumsum([0, *(part.size for part in parts)]))


def type_name(kind: np.dtype[Any]) -> str:
    return _FLOAT_TYPES.get(kind.name, f"{kind.name}_t")


def literal(value: object) -> str:
    """Spell a value in C. Floats are in hexadecimal, which every compiler reads exactly."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float | np.floating):
        return str(value)
    number, suffix = float(value), "f" if isinstance(value, np.float32) else ""
    if not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    if number.is_integer() and abs(number) < 1e6:
        return f"{number:.1f}{suffix}"
    return re.sub(r"\.?0*p", "p", number.hex()) + suffix


def quoted(text: str) -> str:
    """Return a user's text in quotes, such that it can end no comment and begin no trigraph."""
    return re.sub(r"[*?`|<$]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text))


def identifiers(prefix: str, texts: Iterable[str], taken: set[str]) -> list[str]:
    """Return a C name for each text, and add them to those that are `taken`."""
    names = []
    for text in texts:
        plain = name = "_".join([prefix, *re.findall(r"[A-Z0-9]+", text.upper())])[:56]
        number = 1
        while name in taken:
            name = f"{plain}_{(number := number + 1)}"
        taken.add(name)
        names.append(name)
    return names


def _select(text: str, uses: set[str]) -> str:
    lines = []
    # For each open `#if`, whether its lines are kept, or None if it is for the compiler.
    kept: list[bool | None] = []
    for line in text.splitlines(keepends=True):
        if line.startswith("#if"):
            found = re.fullmatch(r"#if (!?)USES_(\w+)\s*", line)
            kept.append((found[2] in uses) != bool(found[1]) if found else None)
        is_ours = line.startswith(("#if", "#else", "#endif")) and kept[-1] is not None
        if is_ours and line.startswith("#else"):
            kept[-1] = not kept[-1]
        if not is_ours and False not in kept:
            lines.append(line)
        if line.startswith("#endif"):
            kept.pop()
    return "".join(lines)
