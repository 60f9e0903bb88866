"""Line and scatter charts, for a page or as a picture file.

Places are percentages of the plot, so a chart fills any width while its text keeps its size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10
from typing import Literal, NamedTuple

from thinwire.factoring.pages.markup import Markup, join, tag

STYLE = """
:root{--paper:#fff;--ink:#1c2128;--faint:#59636e;--rule:#dde2e7;--grey:#87909b;
--blue:#0b66c3;--orange:#c2500a;--green:#157a52;--purple:#8250df;--red:#c81e4a}
@media (prefers-color-scheme:dark){:root{--paper:#14181e;--ink:#e6ebf1;--faint:#a2adb9;
--rule:#2f3741;--grey:#76818e;--blue:#62adff;--orange:#ffa057;--green:#4cc99a;--purple:#bd98ff;
--red:#ff8098}}
svg{font:13px system-ui,sans-serif;fill:var(--faint)}
.grid{stroke:var(--rule)}
.trace{fill:none;stroke:currentColor;stroke-width:2;vector-effect:non-scaling-stroke}
.marker{fill:currentColor;stroke:var(--paper);stroke-width:1}
"""
COLOURS = ("blue", "orange", "green", "purple", "red", "grey")
MARKERS = {
    "circle": "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "square": "M-5.5-5.5h11v11h-11z",
    "diamond": "M0-7.5l7.5 7.5-7.5 7.5-7.5-7.5z",
    "triangle": "M0-7l7 12.5h-14z",
    "star": "M0-11l3 7 7.5.6-5.7 5 1.7 7.3-6.5-3.9-6.5 3.9 1.7-7.3-5.7-5 7.5-.6z",
    "dot": "M-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
}

_MARGIN = 0.05
_MOST_TICKS = 7


class Point(NamedTuple):
    """One value of a series. The note shows under the pointer."""

    x: float
    y: float
    note: str = ""


@dataclass(frozen=True)
class Series:
    """Points that belong together. By default, each series gets the next colour and marker."""

    name: str
    points: Sequence[Point]
    style: Literal["points", "line", "both"] = "points"
    colour: str | None = None
    marker: str | None = None


@dataclass(frozen=True)
class Axis:
    """How values are placed along one side, and written."""

    title: str
    log: bool = False
    show: Callable[[float], str] = "{:,.10g}".format
    from_zero: bool = False

    def holds(self, value: float) -> bool:
        """Whether a value has a place on the axis."""
        return isfinite(value) and (value > 0 or not self.log)


@dataclass(frozen=True)
class Chart:
    """Series on two axes. Later ones are drawn on top."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]

    def figure(self) -> Markup:
        """Return the chart for `shell.page`."""
        keys = (
            tag("li", tag("svg", self._key(i, 12, 12), width=24, height=24), series.name)
            for i, series in enumerate(self.series)
        )
        plot = tag("svg", self._plot(), role="img", aria_label=self.title)
        return tag(
            "figure",
            tag("div", self.y.title, class_="faint"),
            tag("div", plot, class_="plot"),
            tag("div", self.x.title, class_="faint across"),
            tag("ul", *keys, class_="legend"),
        )

    def picture(self, width: int = 720, height: int = 440) -> str:
        """Return an SVG file. It brings its own background, so it suits a page of any colour."""
        keys, left, top = [], 28, height - 12
        for i, series in enumerate(self.series):
            # A generous guess at the width of the text, which depends on the reader's fonts.
            needed = 40 + 7 * len(series.name)
            if left + needed > width and left > 28:
                left, top = 28, top + 24
            keys += [self._key(i, left, top), tag("text", series.name, x=left + 16, y=top + 4)]
            left += needed
        heading = "font-size:16px;font-weight:600;fill:var(--ink)"
        plot = {"x": 72, "y": 68, "width": width - 100, "height": height - 152}
        return tag(
            "svg",
            tag("title", self.title),
            tag("style", Markup(STYLE)),
            tag("rect", width="100%", height="100%", rx=8, fill="#fff", style="fill:var(--paper)"),
            tag("text", self.title, x=18, y=28, style=heading),
            tag("text", self.y.title, x=18, y=54),
            tag("svg", self._plot(), overflow="visible", **plot),
            tag("text", self.x.title, x=22 + width // 2, y=height - 42, text_anchor="middle"),
            *keys,
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {width} {top + 24}",
            width=width,
            role="img",
        )

    def _plot(self) -> Markup:
        drawn = [
            [point for point in series.points if self.x.holds(point.x) and self.y.holds(point.y)]
            for series in self.series
        ]
        across = Scale(self.x, [point.x for points in drawn for point in points])
        up = Scale(self.y, [point.y for points in drawn for point in points])
        parts = []
        for tick in across.ticks():
            x = f"{across.percent(tick):.2f}%"
            parts.append(tag("line", x1=x, x2=x, y2="100%", class_="grid"))
            parts.append(tag("text", self.x.show(tick), x=x, y="100%", dy=18, text_anchor="middle"))
        for tick in up.ticks():
            y = f"{100 - up.percent(tick):.2f}%"
            parts.append(tag("line", y1=y, y2=y, x2="100%", class_="grid"))
            parts.append(tag("text", self.y.show(tick), y=y, dx=-6, dy=4, text_anchor="end"))
        for i, (series, points) in enumerate(zip(self.series, drawn, strict=True)):
            places = [(across.percent(x), 100 - up.percent(y)) for x, y, _ in points]
            if series.style != "points":
                path = " ".join(f"{x:.2f},{y:.2f}" for x, y in places)
                trace = tag("polyline", points=path, class_="trace", style=self._colour(i))
                parts.append(tag("svg", trace, viewBox="0 0 100 100", preserveAspectRatio="none"))
            if series.style != "line":
                parts += [
                    self._key(i, f"{x:.2f}%", f"{y:.2f}%", point.note or series.name)
                    for (x, y), point in zip(places, points, strict=True)
                ]
        return join(*parts)

    def _key(self, i: int, x: object, y: object, note: str | None = None) -> Markup:
        """Return a series' marker at a place, or a dash if it has none."""
        series = self.series[i]
        shape = tag("path", d="M-9 0h18", class_="trace")
        if series.style != "line":
            outline = MARKERS[series.marker or list(MARKERS)[i % len(MARKERS)]]
            shape = tag("path", note and tag("title", note), d=outline, class_="marker")
        return tag("svg", shape, x=x, y=y, overflow="visible", style=self._colour(i))

    def _colour(self, i: int) -> str:
        return f"color:var(--{self.series[i].colour or COLOURS[i % len(COLOURS)]})"


class Scale:
    """An axis stretched over some values."""

    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        self._log = axis.log
        from_zero = axis.from_zero and not axis.log
        flat = [self._flat(value) for value in [*(values or [1.0]), *[0.0] * from_zero]]
        low, high = min(flat), max(flat)
        margin = (high - low) * _MARGIN or (0.3 if axis.log else abs(high) / 100 or 1.0)
        self._low, self._high = low if from_zero and low == 0 else low - margin, high + margin

    def percent(self, value: float) -> float:
        return 100 * (self._flat(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[float]:
        if not self._log:
            return _round_numbers(self._low, self._high)
        powers = range(floor(self._low), ceil(self._high) + 1)
        for leads in ((1, 2, 5), (1, 3), (1,)):
            every = (float(f"{lead}e{power}") for power in powers for lead in leads)
            ticks = [tick for tick in every if 0 <= self.percent(tick) <= 100]
            if len(ticks) <= _MOST_TICKS:
                break
        if len(ticks) < 3:
            return _round_numbers(10**self._low, 10**self._high)
        return ticks[:: ceil(len(ticks) / _MOST_TICKS)]

    def _flat(self, value: float) -> float:
        return log10(value) if self._log else value


def _round_numbers(low: float, high: float) -> list[float]:
    least = (high - low) / (_MOST_TICKS - 1)
    unit = 10.0 ** floor(log10(least))
    step = next(unit * lead for lead in (1, 2, 5, 10) if unit * lead >= least)
    return [count * step for count in range(ceil(low / step), floor(high / step) + 1)]
