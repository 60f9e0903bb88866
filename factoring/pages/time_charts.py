"""Charts over time, drawn from equal slices of it, so that their size is that of the slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from thinwire.factoring.pages.charts import Axis, Scale
from thinwire.factoring.pages.markup import Markup, join, tag
from thinwire.operators.blocks import Bools, Floats

_MINUTE_MS, _HOUR_MS, _DAY_MS = 60_000, 3_600_000, 86_400_000
_STEPS_MS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 500),
    *(unit * count for unit in (1000, _MINUTE_MS) for count in (1, 2, 5, 10, 15, 30)),
    *(_HOUR_MS * count for count in (1, 2, 3, 6, 12)),
    *(_DAY_MS * count for count in (1, 2, 7, 14, 28, 56, 91, 182, 365, 730, 3650, 36_500)),
)
_MOST_TICKS = 7
_LEAST_HEIGHT = 12
"""In percent of a lane, so that one tick in a long slice still shows."""


class Trace(NamedTuple):
    """For each slice, a line's value and the range that is shaded around it. NaN is a gap."""

    name: str
    colour: str
    mean: Floats
    low: Floats
    high: Floats


class Limit(NamedTuple):
    """A level that is drawn across a chart."""

    name: str
    colour: str
    value: float


class Lane(NamedTuple):
    """A strip that shows when something was so. Each layer is a colour and each slice's share."""

    name: str
    layers: Sequence[tuple[str, Floats]]


@dataclass(frozen=True)
class Span:
    """The time that some charts share."""

    start_ns: int
    stop_ns: int

    def curves(
        self,
        title: str,
        traces: Sequence[Trace],
        limits: Sequence[Limit] = (),
        *,
        from_zero: bool = False,
    ) -> Markup:
        """Return a line chart. Later traces are drawn on top."""
        values = np.concatenate(
            [[it.value for it in limits], *(it.low for it in traces), *(it.high for it in traces)]
        )
        values = values[np.isfinite(values)]
        ends = [float(values.min()), float(values.max())] if len(values) else []
        up, parts = Scale(Axis(title, from_zero=from_zero), ends), [self._grid(), self._labels()]
        for tick in up.ticks():
            y = f"{100 - up.percent(tick):.2f}%"
            parts.append(tag("line", y1=y, y2=y, x2="100%", class_="grid"))
            parts.append(tag("text", _short(tick), y=y, dx=-6, dy=4, text_anchor="end"))
        for _, colour, *columns in traces:
            mean, low, high = ([100 - up.percent(it) for it in own.tolist()] for own in columns)
            bands, lines = [], []
            for run in _runs(np.isfinite(columns[0])):
                middle = " ".join(f"{at + 0.5},{mean[at]:.1f}" for at in run)
                lines.append(f"M{run[0]},{mean[run[0]]:.1f} {middle}h.5")
                edge = [*((at, high[at]) for at in run), *((at, low[at]) for at in reversed(run))]
                bands.append("M" + " ".join(f"{at + 0.5},{y:.1f}" for at, y in edge))
            band = tag("path", d="".join(bands), class_="band")
            line = tag("path", d="".join(lines), class_="trace fine")
            parts.append(_stretched(len(mean), colour, band, line))
        for _, colour, value in limits:
            y = f"{100 - up.percent(value):.2f}%"
            parts.append(tag("line", y1=y, y2=y, x2="100%", class_="limit", style=_ink(colour)))
        keys = [_key(it.name, it.colour, "trace") for it in traces]
        keys += [_key(f"{it.name} {it.value:.4g}", it.colour, "limit") for it in limits]
        return tag(
            "figure",
            tag("figcaption", title),
            tag("div", tag("svg", *parts, role="img", aria_label=title), class_="plot low"),
            tag("ul", *keys, class_="legend"),
        )

    def lanes(
        self,
        title: str,
        lanes: Sequence[Lane],
        keys: Sequence[tuple[str, str]] = (),
        *,
        apart: bool = False,
    ) -> Markup:
        """Return strips one above the other. `keys` names their colours.

        A strip's layers cover each other, unless they are `apart`.
        """
        strips = []
        for name, layers in lanes:
            drawn = [_stretched(len(it), colour, _area(it)) for colour, it in layers]
            strips.append(tag("div", name))
            for own in drawn if apart else [join(*drawn)]:
                strips.append(tag("svg", self._grid(), own, role="img", aria_label=name))
        legend = tag("ul", *(_key(*it, "swatch") for it in keys), class_="legend")
        return tag(
            "figure",
            tag("figcaption", title),
            tag("div", *strips, tag("svg", self._labels(), class_="axis"), class_="plot lanes"),
            legend if keys else None,
        )

    def _ticks(self) -> list[tuple[str, str]]:
        """Return the place and the text of round times."""
        start_ms, length_ms = self.start_ns / 1e6, (self.stop_ns - self.start_ns) / 1e6
        step_ms = next(it for it in _STEPS_MS if length_ms / it < _MOST_TICKS)
        ticks = []
        for at_ms in range(
            -int(-start_ms // step_ms) * step_ms, int(start_ms + length_ms), step_ms
        ):
            time = moment(at_ms * 10**6)
            if step_ms >= _DAY_MS or (step_ms >= _HOUR_MS and not at_ms % _DAY_MS):
                text = f"{time.day} {time:%b}" + f" {time.year}" * (step_ms > 30 * _DAY_MS)
            elif step_ms >= 1000:
                text = f"{time:%H:%M}" if step_ms >= _MINUTE_MS else f"{time:%T}"
            else:
                text = f"{time:%M:%S.%f}"[:-3]
            ticks.append((f"{100 * (at_ms - start_ms) / length_ms:.2f}%", text))
        return ticks

    def _grid(self) -> Markup:
        return join(*(tag("line", x1=x, x2=x, y2="100%", class_="grid") for x, _ in self._ticks()))

    def _labels(self) -> Markup:
        ticks = self._ticks()
        place = {"y": "100%", "dy": 18, "text_anchor": "middle"}
        return join(
            *(
                tag(
                    "text",
                    text,
                    x=x,
                    class_="spare" if at % 2 and len(ticks) > 3 else None,
                    **place,
                )
                for at, (x, text) in enumerate(ticks)
            )
        )


def moment(time_ns: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_ns // 1000)


def show_length(length_ns: int) -> str:
    """Spell a length of time to three digits."""
    units = ((_DAY_MS, "days"), (_HOUR_MS, "h"), (_MINUTE_MS, "min"), (1000, "s"))
    size_ms, unit = next((it for it in units if length_ns >= 2e6 * it[0]), units[-1])
    return f"{float(f'{length_ns / 1e6 / size_ms:.3g}'):g} {unit}"


def _runs(has: Bools) -> list[range]:
    turns = np.flatnonzero(np.diff(has, prepend=False, append=False))
    return [range(*it) for it in turns.reshape(-1, 2).tolist()]


def _area(shares: Floats) -> Markup:
    heights = np.where(shares > 0, np.maximum(100 * shares, _LEAST_HEIGHT), 0).round()
    turns = np.flatnonzero(np.diff(heights, prepend=0))
    steps = "".join(f"H{at}V{100 - heights[at]:.0f}" for at in turns)
    return tag("path", d=f"M0,100{steps}H{len(shares)}V100z", fill="currentColor")


def _stretched(slices: int, colour: str, *shapes: Markup) -> Markup:
    box = f"0 0 {slices} 100"
    return tag("svg", *shapes, viewBox=box, preserveAspectRatio="none", style=_ink(colour))


def _key(name: str, colour: str, kind: str) -> Markup:
    dash = tag("path", d="M3 12h18", class_=kind)
    return tag("li", tag("svg", dash, width=24, height=24, style=_ink(colour)), name)


def _ink(colour: str) -> str:
    return f"color:var(--{colour})"


def _short(value: float) -> str:
    """Spell a tick so that it fits beside the plot."""
    return f"{value:.7g}" if abs(value) < 1e6 else f"{value:.3g}".replace("e+0", "e")
