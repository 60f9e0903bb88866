"""A bundle's score against its bytes, beside the other trials of its search and the baselines."""

from typing import Any, NamedTuple

from thinwire.factoring.pages.charts import Axis, Chart, Point, Series

METRICS = {"accuracy": "Accuracy", "rmse": "RMSE"}


class Contender(NamedTuple):
    """One way to send, with its bytes a prediction."""

    name: str
    wire: float
    body: float
    payload: float
    score: float | None


class Standing(NamedTuple):
    """A bundle among its baselines."""

    metric: str | None
    rows: str
    """Which rows the scores are of."""
    contenders: list[Contender]
    """The bundle itself comes first."""
    doubt: str | None = None
    """Why the scores say nothing of future use, if that is so."""


def show_score(metric: str | None, value: float | None) -> str:
    """Write an accuracy or an RMSE."""
    return "-" if value is None else f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"


def describe_trial(trial: dict[str, Any]) -> str:
    """Say in a few words what one of `tuning`'s trials was."""
    counts = {"device": len(trial["devices"]), "feature": trial["features"]}
    words = [f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items()]
    words += [f"{name.replace('_', ' ')} {value}" for name, value in trial["settings"].items()]
    return ", ".join(words) + (" (scout)" if trial["scout"] else "")


def standing(report: dict[str, Any]) -> Standing:
    """Compare a bundle's report with the same predictions sent in plainer ways.

    Those send every frame, with the same headers. For a tuned bundle, they carry the untuned model.
    """
    sent, contenders = report["bytes"], []
    metric, rows, value = None, "a sample of the rows given to split", None
    if training := report.get("training"):
        metric, rows, value = training["metric"], "the test rows", training["test"]
    elif report["score"] and report["score"]["value"] is not None:
        metric, value = report["score"]["metric"], report["score"]["value"]
    if tuning := report.get("tuning"):
        tuned = tuning["trials"][tuning["chosen"]]["test"]
        contenders.append(Contender("tuned", tuned["wire"], tuned["body"], tuned["payload"], value))
        sent, value = tuning["untuned"]["bytes"], tuning["trials"][0]["test"]["score"]
    name = "untuned" if tuning else "this bundle"
    contenders.append(Contender(name, sent["wire"], sent["body"], sent["payload"], value))
    header = sent["payload"] - sent["body"]
    for key in ("mixed_radix", "float32"):
        if sent[key] is not None:
            wire = sent["float32_wire"] - sent["float32"] + sent[key]
            name = key.replace("_", " ")
            contenders.append(Contender(name, wire, sent[key], sent[key] + header, value))
    doubt = (training or {}).get("cautions", {}).get("cannot_tell")
    return Standing(metric, rows, contenders, doubt)


def frontier_chart(report: dict[str, Any], title: str = "Score against bytes") -> Chart | None:
    """Return the chart, or None for a bundle that has no score."""
    metric, rows, contenders, _ = standing(report)
    if metric is None:
        return None

    def point(name: str, wire: float, score: float) -> Point:
        return Point(wire, score, f"{name}: {show_score(metric, score)} at {wire:.2f} bytes")

    def tried(on_frontier: bool) -> list[Point]:
        return sorted(
            point(describe_trial(trial), trial["test"]["wire"], trial["test"]["score"])
            for trial in report["tuning"]["trials"]
            if trial["frontier"] == on_frontier
        )

    series = []
    if "tuning" in report:
        series.append(Series("other trials", tried(False), colour="grey", marker="dot"))
        series.append(Series("frontier", tried(True), "both", colour="blue", marker="dot"))
    looks = {
        "float32": ("red", "square"),
        "mixed radix": ("purple", "triangle"),
        "untuned": ("green", "diamond"),
    }
    for name, wire, _, _, score in reversed(contenders):
        colour, marker = looks.get(name, ("orange", "star"))
        series.append(Series(name, [point(name, wire, score or 0)], "points", colour, marker))
    show = (lambda value: f"{100 * value:.5g}%") if metric == "accuracy" else "{:.5g}".format
    return Chart(
        title,
        Axis("Wire bytes a prediction (log scale)", log=True),
        Axis(f"{METRICS[metric]} on {rows}", show=show),
        [own for own in series if own.points],
    )
