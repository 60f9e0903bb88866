"""A page and its furniture. It needs no script and no network, and follows the reader's theme."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thinwire.factoring.pages import charts
from thinwire.factoring.pages.markup import Markup, tag

_STYLE = """
html{color-scheme:light dark;background:var(--paper);color:var(--ink);
font:15px/1.5 system-ui,sans-serif;font-variant-numeric:tabular-nums}
body{max-width:52rem;margin:0 auto;padding:1rem 1rem 3rem}
h1,p,summary,.bar{overflow-wrap:anywhere}
h1{font-size:1.7rem;line-height:1.2;margin:1rem 0 .3rem}
h2{font-size:1.2rem;margin:2.2rem 0 .4rem}
p{margin:.5rem 0}
.faint,dt,th{color:var(--faint);font-size:.87rem;font-weight:400}
dl{display:grid;grid-template-columns:repeat(auto-fit,minmax(9.5rem,1fr));gap:.6rem;margin:1rem 0}
dl div{border:1px solid var(--rule);border-radius:8px;padding:.6rem .8rem}
dd{margin:0;font-size:1.5rem;font-weight:600}
figure{margin:1rem 0}
.plot{padding:.6rem .8rem 1.7rem 3.6rem}
.plot>svg{display:block;width:100%;height:19rem;overflow:visible}
figcaption{font-weight:600}
.low>svg{height:10rem}
.lanes{font-size:.87rem;overflow-wrap:anywhere}
.lanes>div{margin-top:.3rem}
.lanes>svg{height:.9rem;margin-top:1px;background:color-mix(in srgb,var(--rule) 35%,transparent)}
.lanes>.axis{height:1px}
figcaption+.plot+.legend{margin:0 0 0 3.4rem}
.fine{stroke-width:1.3;stroke-linejoin:round}
.band{fill:currentColor;opacity:.22}
.limit{stroke:currentColor;stroke-width:1.5;stroke-dasharray:5 3}
.swatch{stroke:currentColor;stroke-width:10}
.across{text-align:center}
.legend{display:flex;flex-wrap:wrap;gap:0 1rem;list-style:none;padding:0;font-size:.87rem}
.legend li{display:flex;align-items:center;gap:.2rem}
.legend li>svg{flex:none}
.scroll{overflow-x:auto;margin:.6rem 0}
table{border-collapse:collapse;width:100%}
th,td{padding:.3rem .4rem;border-bottom:1px solid var(--rule);text-align:right}
th{vertical-align:bottom}
th:first-child,td:first-child{text-align:left;padding-left:0}
summary{cursor:pointer;margin:.4rem 0;color:var(--blue)}
.bar{display:grid;grid-template-columns:minmax(0,17rem) 1fr 9rem;gap:0 .7rem;align-items:center;
padding:.15rem 0;color:var(--ink)}
.bar>:last-child{text-align:right}
.track{display:flex;gap:1px;height:.7rem}
.track i{background:var(--blue);min-width:1px}
.track i+i{background:var(--grey)}
summary.bar{margin:0}
summary.bar>:first-child::before{content:"+ ";color:var(--blue)}
[open]>summary.bar>:first-child::before{content:"\\2212  "}
.within{margin:.1rem 0 .6rem .2rem;padding-left:.8rem;border-left:2px solid var(--rule);
font-size:.87rem}
@media (max-width:40rem){.bar{grid-template-columns:minmax(0,1fr) auto;padding:.25rem 0}
.track{grid-area:2/1/3/3;height:.45rem}table{font-size:.87rem}.spare{display:none}}
"""
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_BARS_SHOWN = 12


@dataclass(frozen=True)
class Bar:
    """One row of `bars`."""

    name: str
    lengths: Sequence[float]
    """Laid end to end: the first in colour, any others in grey."""
    text: str
    within: Markup | None = None
    """What the row opens to show."""


def page(title: str, *children: object) -> str:
    """Return a whole HTML document."""
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(charts.STYLE + _STYLE)))
    body = tag("body", tag("main", tag("h1", title), *children))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def section(heading: str, *children: object) -> Markup:
    """Return children under a heading. Plain text becomes a paragraph."""
    parts = (it if it is None or isinstance(it, Markup) else tag("p", it) for it in children)
    return tag("section", tag("h2", heading), *parts)


def tiles(figures: Iterable[tuple[str, str]]) -> Markup:
    """Return a row of headline figures, each a name and a value."""
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Return a table of names and figures, which scrolls by itself where it is too wide."""
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def folded(summary: str, *children: object) -> Markup:
    """Return children that show only when the reader asks."""
    return tag("details", tag("summary", summary), *children)


def bars(rows: Sequence[Bar], full: float | None = None) -> Markup:
    """Return a bar chart, with all but the first dozen rows folded if there are many.

    `full` is the length that fills the width, by default that of the longest.
    """
    longest = full or max((sum(row.lengths) for row in rows), default=0) or 1.0

    def draw(row: Bar) -> Markup:
        widths = (f"width:{100 * max(length, 0) / longest:.2f}%" for length in row.lengths)
        track = tag("span", *(tag("i", style=width) for width in widths), class_="track")
        cells = (tag("span", row.name), track, tag("span", row.text))
        if row.within is None:
            return tag("div", *cells, class_="bar")
        within = tag("div", row.within, class_="within")
        return tag("details", tag("summary", *cells, class_="bar"), within)

    drawn = [draw(row) for row in rows]
    if len(drawn) > _BARS_SHOWN + 4:
        rest = drawn[_BARS_SHOWN:]
        drawn[_BARS_SHOWN:] = [folded(f"{len(rest):,} more", *rest)]
    return tag("div", *drawn)
