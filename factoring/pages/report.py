"""One page on what a bundle sends, what that buys, and what a silent device costs."""

from os import PathLike
from pathlib import Path
from typing import Any

from thinwire.bundle.bundle import Bundle, BundleLike
from thinwire.bundle.inspection import inspect, target_reports
from thinwire.factoring.pages.costs import (
    apart_lines,
    savings_lines,
    show_megabytes,
    tolerance_lines,
)
from thinwire.factoring.pages.frontier import (
    METRICS,
    Standing,
    describe_trial,
    frontier_chart,
    show_score,
    standing,
)
from thinwire.factoring.pages.markup import Markup, tag
from thinwire.factoring.pages.shell import Bar, bars, folded, page, section, table, tiles
from thinwire.operators.errors import UserError
from thinwire.recordings.writer import check_output

_DOUBTFUL = "These scores rest on too few occasions to tell how the model will do in use."


def write_report(bundle: BundleLike, path: str | PathLike[str]) -> None:
    """Write a self-contained HTML page about a bundle that was split, trained or tuned."""
    check_output(Path(path))
    if not isinstance(bundle, Bundle) and Path(bundle).resolve() == Path(path).resolve():
        raise UserError(f"{path}: the page would overwrite the bundle. Give it its own name.")
    facts = inspect(bundle)
    each = target_reports(facts)
    about = (
        f"{facts['model']}. Bundle {facts['id']}: a prediction every {facts['hop']}, "
        f"in {facts['frame_ticks']}-tick frames."
    )
    text = page(
        facts["name"],
        tag("p", about, class_="faint"),
        _headline(facts),
        *(
            tag("p", line)
            for name, it in (each or {"": facts}).items()
            for line in _trust(name, it)
        ),
        *(
            tag("p", it)
            for it in apart_lines(facts) + tolerance_lines(facts) + savings_lines(facts)
        ),
        *([_bytes(facts), *map(_target, each.values())] if each else _lone_target(facts)),
    )
    Path(path).write_text(text, encoding="utf-8")


def _lone_target(facts: dict[str, Any]) -> list[Markup | None]:
    compared = standing(facts)
    trials = _trials(facts["tuning"]) if "tuning" in facts else None
    return [_scores(facts, compared), _bytes(facts), _silence(facts, compared), trials]


def _target(facts: dict[str, Any]) -> Markup:
    """One of several targets. Its search, if it had one, measured it by itself."""
    scores, _, silence, trials = _lone_target(facts)
    about = facts["model"] + ". Its bytes here are those of a deployment of its own." * bool(trials)
    return folded(facts["target"], tag("p", about), scores if trials else None, silence, trials)


def _headline(facts: dict[str, Any]) -> Markup:
    each = {name: standing(it) for name, it in (target_reports(facts) or {"": facts}).items()}
    wire, floats = facts["bytes"]["wire"], facts["bytes"]["float32_wire"]
    if "" in each:
        wire, floats = each[""].contenders[0].wire, each[""].contenders[-1].wire
    needed = len({device for node in facts["nodes"].values() for device in node["devices"]})
    scores = [
        (
            METRICS[it.metric] + f" of {name}" * bool(name),
            "cannot tell" if it.doubt else show_score(it.metric, it.contenders[0].score),
        )
        for name, it in each.items()
        if it.metric
    ]
    figures = [
        ("Wire a prediction", f"{wire:,.1f} B"),
        ("A site's month", f"{show_megabytes(facts['bytes']['megabytes_a_month'])} MB"),
        ("Wire against float32", f"{wire / floats:.1%}"),
        *scores,
        ("Devices needed", f"{needed} of {needed + len(facts['unused'])}"),
    ]
    return tiles(figures)


def _trust(target: str, facts: dict[str, Any]) -> list[str]:
    """Repeat what `train` said of how far to trust a score."""
    training = facts.get("training", {})
    lines = list(training.get("cautions", {}).values())
    if interval := training.get("interval"):
        low, high = (show_score(training["metric"], it) for it in interval)
        lines.insert(0, f"{METRICS[training['metric']]} has a 95% interval of {low} to {high}.")
    return [f"{target}: {line}" if target else line for line in lines]


def _scores(facts: dict[str, Any], compared: Standing) -> Markup:
    metric, chart = compared.metric, frontier_chart(facts)
    rows = [
        (it.name, show_score(metric, it.score), *_sizes(it.wire, it.payload, it.body))
        for it in compared.contenders
    ]
    model = "the untuned model's" if "tuning" in facts else "the same"
    notes = (
        "Bytes are for one prediction, over the links that reach the cloud. The body is the coded "
        "partials, and the payload adds frame headers. The wire is an estimate that adds MQTT, "
        f"TCP, IP and receipts, and the month adds TLS too. The baselines give {model} "
        "predictions, and send every frame with the same headers."
    )
    return section(
        "Score against bytes",
        _goal(facts["tuning"]) if "tuning" in facts else None,
        _DOUBTFUL if compared.doubt else None,
        chart.figure()
        if chart
        else "There is no score: the data had no target that fits the model.",
        table(("Sent as", METRICS.get(metric or "", "Score"), "Wire", "Payload", "Body"), rows),
        tag("p", notes, class_="faint"),
    )


def _sizes(*sizes: float) -> list[str]:
    return [f"{size:,.2f}" for size in sizes]


def _goal(tuning: dict[str, Any]) -> str:
    if tuning.get("max_wire") is not None:
        goal = f"the best score within {tuning['max_wire']:g} wire bytes"
    elif tuning["max_loss"] is None:
        goal = f"the best score within {tuning['max_bytes']:g} payload bytes"
    else:
        limit = f"{100 * tuning['max_loss']:g}"
        goal = f"the fewest bytes for at most {limit}% more RMSE"
        if tuning["metric"] == "accuracy":
            goal = f"the fewest bytes within {limit} point{'s' * (limit != '1')} of accuracy"
    return (
        f"The goal was {goal}. The model and the frontier were chosen on the validation rows, and "
        "are shown on the test rows, so the frontier may bend the wrong way in places."
    )


def _bytes(facts: dict[str, Any]) -> Markup:
    nodes = sorted(facts["nodes"].items(), key=lambda item: -item[1]["bytes"]["wire"])
    most_bits = max(column["bits"] for _, node in nodes for column in node["columns"])
    rows = []
    for name, node in nodes:
        body, wire = node["bytes"]["body"], node["bytes"]["wire"]
        columns = sorted(node["columns"], key=lambda column: -column["bits"])
        within = [Bar(it["explain"], [it["bits"]], f"{it['bits']:,.2f} bits") for it in columns]
        rows.append(
            Bar(
                f"{name} \N{RIGHTWARDS ARROW} {node['parent']}" if node["parent"] else name,
                [body, wire - body],
                f"{body:,.2f} + {wire - body:,.2f} bytes",
                bars(within, most_bits),
            )
        )
    unused = f"The model needs nothing from {', '.join(facts['unused'])}."
    return section(
        "Bytes by device and feature",
        "The body, and in grey the rest of the wire, for one prediction in the recording. Open a "
        "device for an estimate of how its body divides.",
        bars(rows),
        unused if facts["unused"] else None,
    )


def _silence(facts: dict[str, Any], compared: Standing) -> Markup:
    metric, whole = compared.metric, compared.contenders[0].score
    if whole is None:
        return section("The cost of losing a device", *_changes(facts))
    scores = {device: own["score"] for device, own in facts["silent"].items()}
    scores = facts["training"]["silent"] if "training" in facts else scores
    sign = -1 if metric == "accuracy" else 1
    before = facts["tuning"]["untuned"]["silent"] if "tuning" in facts else {}
    rows = []
    for device in sorted(scores, key=lambda device: -sign * scores[device]):
        was = f" ({show_score(metric, before[device])})" if device in before else ""
        text = show_score(metric, scores[device]) + was
        rows.append(Bar(device, [sign * (scores[device] - whole)], text))
    intro = (
        f"{METRICS[str(metric)]} on {compared.rows} with one device silent, against "
        f"{show_score(metric, whole)} with all heard. The bar is the difference."
    )
    caveat = " The untuned model's figure is in brackets. The goal did not cover silent devices."
    intro += caveat * bool(before) + f" {_DOUBTFUL}" * bool(compared.doubt)
    return section("The cost of losing a device", intro, bars(rows))


def _changes(facts: dict[str, Any]) -> tuple[str, Markup]:
    """Without a target, compare with the predictions made when all devices are heard."""
    is_class = facts["classes"] is not None
    changes = {
        device: 1 - own["agreement"] if is_class else own["rmse"]
        for device, own in facts["silent"].items()
    }
    rows = [
        Bar(device, [change], f"{change:.1%}" if is_class else f"{change:.4g}")
        for device, change in sorted(changes.items(), key=lambda item: -item[1])
    ]
    what = "The share of predictions that change" if is_class else "The RMS change of predictions"
    return f"{what} when one device is silent.", bars(rows)


def _trials(tuning: dict[str, Any]) -> Markup:
    rows = []
    for index, trial in enumerate(tuning["trials"]):
        marks = "untuned: " * (index == 0) + describe_trial(trial)
        name = tag("b", f"{marks} (chosen)") if index == tuning["chosen"] else marks
        scores = (show_score(tuning["metric"], trial[it]["score"]) for it in ("validation", "test"))
        rows.append((name, *scores, f"{trial['test']['wire']:,.2f}"))
    scouts = any(trial["scout"] for trial in tuning["trials"])
    return section(
        "Trials",
        "A scout learns from a sample of the training rows, so it scores lower."
        if scouts
        else None,
        folded(
            f"All {len(rows)}, in the order tried",
            table(("Model", "Validation", "Test", "Wire"), rows),
        ),
    )
