"""A load test in words and figures, for the terminal and as a page."""

from collections.abc import Callable

from thinwire.factoring.pages import shell
from thinwire.factoring.pages.charts import Axis, Chart, Point, Series
from thinwire.factoring.pages.markup import Markup, tag
from thinwire.flows.load.run import Load
from thinwire.flows.load.stage import Sample, Stage

STAGE_COLUMNS = ("rate", "sites", "predicted a second", "p50", "p99", "max", "result")
_MOST_POINTS = 600


def span(seconds: float | None) -> str:
    """Write a latency."""
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def verdict(load: Load) -> list[str]:
    """Say whether the rate was held, and what stood in the way."""
    stage, limit = load.stage, load.limit
    clock = "in real time" if stage.speed == 1 else f"at {_number(stage.speed)} times real time"
    lines = [
        f"{'Held' if stage.held else 'Not held:'} {_number(stage.rate)} predictions a second "
        f"for {_number(stage.seconds)} s, from {stage.sites:,} simulated sites {clock}."
    ]
    if load.failures:
        lines.append(f"Failed: {'; '.join(load.failures)}.")
    if load.ramp and limit is None:
        lines.append("The limit was not reached. Start from a higher --rate, or run for longer.")
    elif limit and limit is not stage:
        lines.append(f"At {_number(limit.rate)} a second, {'; '.join(limit.failures)}.")
    if load.limited_by:
        lines.append(
            f"The test's own {load.limited_by} did not keep up, so the system may hold more. "
            "Run the test where it has a core to itself."
        )
    if load.simulated:
        lines.append("The readings were simulated. Give a recording for true byte counts.")
    return lines


def figures(stage: Stage) -> list[tuple[str, str]]:
    """Return a stage's figures, each with its name."""

    def latencies(times: dict[str, float | None]) -> str:
        return ", ".join(f"{name} {span(seconds)}" for name, seconds in times.items())

    sizes = (stage.body_bytes, stage.payload_bytes, stage.wire_bytes)
    body, payload, wire = (size / max(stage.sent, 1) for size in sizes)
    lost = "not counted" if stage.lost is None else f"{stage.lost:,}"
    return [
        ("predictions", f"{stage.predictions:,}, {_number(stage.predictions_per_second)} a second"),
        ("latency from the reading", latencies(stage.latency_s)),
        ("latency from its frame", latencies(stage.added_latency_s)),
        ("faults", f"lost {lost}, duplicated {stage.duplicated:,}, wrong {stage.wrong:,}"),
        ("provisional answers", f"{stage.provisional:,}"),
        ("frames", f"{stage.frames:,}, and {stage.frames_resent:,} sent again"),
        ("bytes a prediction", f"body {body:.1f}, payload {payload:.1f}, wire about {wire:.1f}"),
        ("cores used", ", ".join(f"{name} {share:.2f}" for name, share in stage.cores.items())),
        *((f"frames set aside ({cause})", f"{n:,}") for cause, n in stage.set_aside.items()),
    ]


def stage_rows(load: Load) -> list[list[str]]:
    """Return a row under `STAGE_COLUMNS` for each stage."""
    return [
        [
            _number(it.rate),
            f"{it.sites:,}",
            _number(it.predictions_per_second),
            *map(span, it.latency_s.values()),
            ("held" if it.held else "not held") + (f" ({it.limited_by})" if it.limited_by else ""),
        ]
        for it in load.stages
    ]


def page(load: Load) -> str:
    """Return one HTML file with the verdict, the figures and their course over time."""
    stage, first, *rest = load.stage, *verdict(load)
    tiles = [
        ("Thresholds", "passed" if load.passed else "failed"),
        ("Predictions a second", _number(stage.predictions_per_second)),
        ("p99 latency", span(stage.latency_s["p99"])),
        ("Lost or wrong", f"{(stage.lost or 0) + stage.wrong:,}"),
    ]
    rates = {"due": lambda it: it.rate, "predicted": lambda it: it.received_rate}
    latencies = {"p50": lambda it: it.p50_s, "p99": lambda it: it.p99_s}
    allowed = [
        Point(began_s + at_s, it.max_p99_s)
        for began_s, it in _in_order(load)
        for at_s in (0, _length_s(it))
    ]
    return shell.page(
        f"Load test of {load.name}",
        tag("p", first),
        shell.tiles(tiles),
        *(tag("p", line) for line in rest),
        shell.section("Rate", _over_time(load, "predictions a second", rates)),
        shell.section(
            "Latency",
            "From when a reading was due until its complete prediction was read from Kafka.",
            _over_time(load, "seconds", latencies, Series("allowed p99", allowed, "line", "grey")),
        ),
        shell.section("Stages", shell.table(STAGE_COLUMNS, stage_rows(load)))
        if load.ramp
        else None,
        shell.section(
            f"At {_number(stage.rate)} a second",
            shell.table(("", ""), figures(stage)),
            "Wire bytes are an estimate, with MQTT, TCP/IP and receipts, for a connection to "
            "each node.",
        ),
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _length_s(stage: Stage) -> float:
    return max([stage.seconds, *(it.at_s for it in stage.samples)])


def _in_order(load: Load) -> list[tuple[float, Stage]]:
    """Lay the stages end to end."""
    began_s, placed = 0.0, []
    for stage in load.stages:
        placed.append((began_s, stage))
        began_s += _length_s(stage)
    return placed


def _over_time(
    load: Load, unit: str, lines: dict[str, Callable[[Sample], float | None]], *more: Series
) -> Markup:
    series = []
    for name, value_of in lines.items():
        points = [
            Point(began_s + sample.at_s, value)
            for began_s, stage in _in_order(load)
            for sample in stage.samples
            if (value := value_of(sample)) is not None
        ]
        # A long test keeps each stretch's peak, so that no stall is thinned away.
        step = len(points) // _MOST_POINTS + 1
        peaks = [
            max(points[at : at + step], key=lambda it: it.y) for at in range(0, len(points), step)
        ]
        series.append(Series(name, peaks, "line"))
    across, up = Axis("seconds of load", from_zero=True), Axis(unit, from_zero=True)
    return Chart(f"{unit} over time", across, up, [*series, *more]).figure()
