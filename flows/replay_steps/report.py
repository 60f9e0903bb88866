"""One page on a replay: for each site, what was predicted, raised, missing and sent."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any

import numpy as np
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.pages.charts import COLOURS
from thinwire.factoring.pages.markup import Markup, join, tag
from thinwire.factoring.pages.shell import folded, page, section, table, tiles
from thinwire.factoring.pages.time_charts import Lane, Limit, Span, Trace, moment, show_length
from thinwire.flows.replay_steps.outline import MOST_DRAWN, Outline, SiteOutline, Slices
from thinwire.operators.alerts.latches import FIRING, NOT_KNOWN
from thinwire.operators.alerts.rules import Limits, Rule
from thinwire.operators.models.output import Output

_MOST_LANES = 12
_MOST_ONSETS = 200
_MOST_LISTED = 2000
_MOST_OPEN = 3
_STATES = ((FIRING, "red"), (NOT_KNOWN, "grey"))


def replay_page(
    outline: Outline, summary: dict[str, Any], rules: Sequence[Rule], alerts: pl.DataFrame | None
) -> str:
    """Return a whole HTML document."""
    bundle, sites, count = outline.bundle, outline.sites, summary["predictions"]
    by_site = {} if alerts is None else alerts.partition_by("site", as_dict=True)
    episodes = {
        name: by_site.get((name,), alerts if alerts is None else alerts[:0]) for name in sites
    }
    scores = {name: own["score"] for name, own in summary.get("targets", {"": summary}).items()}
    incomplete = sum(it.incomplete for it in sites.values())
    whole = _figures(count, scores, alerts, incomplete, summary["wire_bytes"])
    about = f"A replay of bundle {bundle.id}. Times are in UTC, and wire bytes are an estimate."
    parts = [tag("p", about, class_="faint"), tiles(whole.items())]
    parts += [
        tag("p", f"No score: {it['reason']}") for it in scores.values() if it and it["reason"]
    ]

    def row(name: str, site: SiteOutline) -> list[str]:
        own = {target: it.result() for target, it in site.scorers.items()}
        wire_bytes = site.links.summary()["wire_bytes"]
        figures = _figures(site.rows, own, episodes[name], site.incomplete, wire_bytes)
        return [name, *(figures.get(it, "-") for it in whole)]

    if len(sites) > 1:
        listed = table(["site", *whole], [row(*it) for it in list(sites.items())[:_MOST_LISTED]])
        cut = f"Of {len(sites):,} sites, the first {MOST_DRAWN} are drawn. " * (
            len(sites) > MOST_DRAWN
        )
        cut += f"The first {_MOST_LISTED:,} are listed." * (len(sites) > _MOST_LISTED)
        is_long = len(sites) > MOST_DRAWN
        parts.append(
            section("Sites", cut or None, folded("Figures", listed) if is_long else listed)
        )
    for name, site in sites.items():
        if site.slices:
            charts = join(*_site(bundle, site, site.slices, rules, episodes[name]))
            parts.append(
                section(name, charts) if len(sites) <= _MOST_OPEN else folded(name, charts)
            )
    return page(bundle.pipeline.name, *parts)


def _figures(
    count: int, scores: dict[str, Any], alerts: pl.DataFrame | None, incomplete: int, wire: int
) -> dict[str, str]:
    figures = {"predictions": f"{count:,}"}
    for target, score in scores.items():
        if score and (value := score["value"]) is not None:
            shown = f"{value:.2%}" if score["metric"] == "accuracy" else f"{value:.4g}"
            figures[f"{target} {score['metric']}".strip()] = shown
    if alerts is not None:
        figures["alert onsets"] = f"{alerts.filter(state=FIRING).height:,}"
    figures["lacked input"] = f"{incomplete / max(count, 1):.2%}"
    return figures | {"wire bytes each": f"{wire / max(count, 1):,.1f}"}


def _site(
    bundle: Bundle,
    site: SiteOutline,
    slices: Slices,
    rules: Sequence[Rule],
    episodes: pl.DataFrame | None,
) -> Iterator[Markup]:
    span, hop_ns = Span(slices.start_ns, slices.stop_ns), bundle.pipeline.hop_ns
    about = f"From {moment(site.first_ns):%F %T} to {moment(site.last_ns):%F %T}."
    if slices.width_ns > hop_ns:
        about += (
            f" Each point stands for {show_length(slices.width_ns)}: a line is its mean, "
            "shading its range, and a strip's height its share. An alert fills all that it touches."
        )
    yield tag("p", about, class_="faint")
    if episodes is not None:
        yield _alerts(span, slices, episodes)
    for output in bundle.cloud.output.each:
        yield from _target(span, slices, output, rules)
    yield _missing(span, slices, bundle)
    if wire_bytes := site.links.summary()["wire_bytes"]:
        pipeline = bundle.pipeline
        first = pipeline.tick_at(slices.start_ns - pipeline.features.horizon_ns)
        length_ns = site.last_ns + hop_ns - span.start_ns
        borders_ns = np.minimum(np.arange(slices.count + 1) * slices.width_ns, length_ns)
        rates = site.sent.between(first + borders_ns / hop_ns, wire_bytes) / np.diff(
            borders_ns / 1e9
        )
        trace = Trace(f"{wire_bytes:,} bytes in all, both ways", "green", rates, rates, rates)
        yield span.curves("Wire bytes a second", [trace], from_zero=True)


def _target(span: Span, slices: Slices, output: Output, rules: Sequence[Rule]) -> Iterator[Markup]:
    name, title = output.name, output.column()
    kinds = [it for it in (("target", "orange"), ("prediction", "blue")) if (it[0], name) in slices]
    if output.classes is None:
        traces = [Trace(kind, colour, *slices.ranges((kind, name))) for kind, colour in kinds]
        yield span.curves(title, traces, _limits(rules, title))
    else:
        lanes = []
        for index, label in list(enumerate(output.classes))[output.detects :]:
            layers = [(it, slices.shares((kind, name, index), (kind, name))) for kind, it in kinds]
            if any(shares.any() for _, shares in layers) or output.detects:
                lanes.append(Lane("outlier" if output.detects else str(label), layers[::-1]))
        lanes = _busiest(lanes)
        if ("target", name) in slices:
            lanes.append(Lane("wrong", [("red", slices.shares(("wrong", name), ("target", name)))]))
        yield span.lanes(title, lanes, kinds[::-1], apart=True)
    for column in output.figure_names:
        limits = [Limit("threshold", "purple", output.boundary)] * output.detects
        if limits := limits + _limits(rules, column):
            trace = Trace(column, COLOURS[0], *slices.ranges(("figure", column)))
            yield span.curves(column, [trace], limits)


def _limits(rules: Sequence[Rule], column: str) -> list[Limit]:
    limits = []
    for rule in rules:
        if rule.column == column and isinstance(test := rule.test, Limits):
            for way, back, raises, clears in (
                ("above", "below", test.above, test.clear_below),
                ("below", "above", test.below, test.clear_above),
            ):
                limits += [Limit(f"{rule.name}: {way}", "red", raises)] * isfinite(raises)
                limits += [Limit(f"{rule.name}: clears {back}", "green", clears)] * (
                    clears != raises
                )
    return limits


def _alerts(span: Span, slices: Slices, episodes: pl.DataFrame) -> Markup:
    if episodes.is_empty():
        return tag("p", "No alert was raised.")
    lanes: dict[str, Lane] = {}
    onsets = []
    for _, rule, source, state, start_ns, end_ns in episodes.cast(
        {"start": pl.Int64, "end": pl.Int64}
    ).rows():
        if (name := f"{rule} {source or ''}".strip()) not in lanes:
            lanes[name] = Lane(name, [(colour, np.zeros(slices.count)) for _, colour in _STATES])
        stop_ns = span.stop_ns if end_ns is None else end_ns
        first, last = ((it - span.start_ns) // slices.width_ns for it in (start_ns, stop_ns - 1))
        # Unknown is drawn lower, so that what was firing still shows behind it.
        lanes[name].layers[state != FIRING][1][first : last + 1] = 1 if state == FIRING else 0.5
        if state == FIRING:
            onsets.append((name, start_ns, end_ns))
    rows = [
        [
            name,
            f"{moment(start):%F %T}",
            "to the end" if end is None else show_length(end - start),
        ]
        for name, start, end in onsets[:_MOST_ONSETS]
    ]
    cut = f", of which the first {_MOST_ONSETS} are listed" * (len(onsets) > _MOST_ONSETS)
    listed = folded(f"Onsets: {len(onsets):,}{cut}", table(["alert", "from", "lasted"], rows))
    return join(
        span.lanes("Alerts", _busiest(list(lanes.values())), _STATES), listed if rows else None
    )


def _missing(span: Span, slices: Slices, bundle: Bundle) -> Markup:
    ticks = slices.width_ns // bundle.pipeline.hop_ns
    gaps = 1 - slices.counts("rows") / ticks
    gaps[-1] = 0  # The last slice may reach past the end.
    lanes = [Lane("no prediction", [("grey", gaps)])] * bool(gaps.any())
    for column, kind, names in (
        ("missing", "device", bundle.devices),
        ("missing_channels", "channel", bundle.channels),
    ):
        lanes += [
            Lane(f"{kind} {it}", [("purple", slices.shares((column, it), "rows"))])
            for it in names
            if (column, it) in slices
        ]
    return span.lanes("Missing", _busiest(lanes)) if lanes else tag("p", "No input was missing.")


def _busiest(lanes: list[Lane]) -> list[Lane]:
    """Keep the lanes with most in them, in their order, and lay the others over each other."""
    if len(lanes) <= _MOST_LANES:
        return lanes
    ranked = sorted(range(len(lanes)), key=lambda at: -sum(it.sum() for _, it in lanes[at].layers))
    others = [lanes[at].layers for at in ranked[_MOST_LANES - 1 :]]
    layers = [
        (alike[0][0], np.max([it for _, it in alike], axis=0))
        for alike in zip(*others, strict=True)
    ]
    return [
        *(lanes[at] for at in sorted(ranked[: _MOST_LANES - 1])),
        Lane(f"{len(others):,} more", layers),
    ]
