"""Building HTML and SVG in which text stays text."""

from html import escape


class Markup(str):
    """HTML or SVG that `tag` passes on as it is. It escapes everything else."""


def join(*children: object) -> Markup:
    """Put children one after another, leaving out any that is None."""
    return Markup(
        "".join(
            child if isinstance(child, Markup) else escape(str(child))
            for child in children
            if child is not None
        )
    )


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """Return an element. `class_` is written class, and `aria_label` aria-label."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{join(*children)}</{element}>")
