"""`thinwire replay`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinwire.cli.console import PATH, option, progress_bar, result, table, thinwire_command
from thinwire.operators.errors import UserError

if TYPE_CHECKING:
    import polars as pl

_BYTES = {
    "body": "body_bytes",
    "payload": "payload_bytes",
    "mixed radix": "mixed_radix_bytes",
    "float32": "float32_bytes",
    "wire*": "wire_bytes",
    "float32 wire*": "float32_wire_bytes",
}

_MOST_NAMED = 5
_MOST_ONSETS = 10
_DRIFT = {
    False: "no sign of drift",
    None: "too short a recording to tell drift from a busy spell",
    True: "if this recording is typical, a refresh is due",
}


@thinwire_command
@click.argument("bundle", type=PATH)
@click.argument("recordings", type=PATH, nargs=-1)
@option("-o", "--output", type=PATH, required=True, help="A .parquet, .csv or .jsonl file.")
@option("--alerts", type=PATH, metavar="RULES.toml", help="Show what these rules would raise.")
@option("--alerts-output", type=PATH, help="Write each alert's start and end to this file.")
@option("--report", type=PATH, metavar="FILE.html", help="Also draw the run on one page.")
@option("--mqtt", metavar="URL", help="Send the frames through this broker and --kafka.")
@option("--kafka", metavar="HOST:PORT", help="Kafka's brokers.")
@option("--speed", type=float, help="A multiple of real time.  [default: as fast as it can]")
@option("--link", type=PATH, metavar="TRACE", help="The link over which a learnt policy decides.")
@option("--lorawan", metavar="SF7", help="Estimate airtime at this spreading factor, up to SF12.")
@option("--region", default="EU868", help="For --lorawan. Also US915, AU915, AS923 or IN865.")
@option("--from-kafka", is_flag=True, help="Recompute from the frames in Kafka, not a recording.")
@option("--since", type=datetime.fromisoformat, metavar="TIME", help="ISO 8601, UTC by default.")
@option("--until", type=datetime.fromisoformat, metavar="TIME", help="The first time left out.")
def command(
    bundle: Path,
    recordings: tuple[Path, ...],
    output: Path,
    alerts: Path | None,
    alerts_output: Path | None,
    report: Path | None,
    mqtt: str | None,
    kafka: str | None,
    speed: float | None,
    link: Path | None,
    lorawan: str | None,
    region: str,
    from_kafka: bool,
    since: datetime | None,
    until: datetime | None,
) -> None:
    """Run recordings through the device and cloud flows, and write the predictions."""
    from thinwire.flows.replay import recompute, replay
    from thinwire.recordings.writer import TableWriter, check_output

    if any(output.resolve() == path.resolve() for path in recordings):
        raise UserError(f"--output: {output} is a recording. Give the predictions another name.")
    if alerts_output:
        if alerts is None or alerts_output.resolve() == output.resolve():
            raise UserError("--alerts-output needs --alerts, and another name than --output.")
        check_output(alerts_output, [bundle, *recordings])
    episodes = alerts_output and TableWriter(alerts_output)
    asked: dict[str, Any] = {"output": output, "alerts": alerts, "report": report}
    if from_kafka or since or until or not recordings:
        if recordings or link or lorawan or kafka is None:
            raise UserError(
                "expected either recordings, or --from-kafka with --kafka (and --since, --until)."
            )
        done = recompute(bundle, kafka=kafka, since=since, until=until, **asked)
    else:
        with progress_bar("Replaying") as progress:
            through: dict[str, Any] = {"mqtt": mqtt, "kafka": kafka, "speed": speed, "link": link}
            through |= {"lorawan": lorawan, "region": region}
            done = replay(bundle, recordings, progress=progress, **asked, **through)
    lines = [_describe(done.summary, output)]
    if done.alerts is not None:
        lines += _describe_alerts(done.summary["alerts"], done.alerts)
        if episodes:
            with episodes:
                episodes.write(done.alerts)
    result(done.summary, "\n".join(lines))


def _describe(summary: dict[str, Any], output: Path) -> str:
    count, seconds = summary["predictions"], summary["seconds"]
    lines = [
        f"{count:,} predictions in {output} ({seconds:.1f} s, {count / seconds:,.0f} a second)"
    ]
    for target, own in summary.get("targets", {"": summary}).items():
        lines += [f"{target}: " * bool(target) + line for line in _describe_target(own)]
    lines.append(f"{summary['missing_share']:.2%} lacked a device")
    if shares := list(summary["missing_share_by_channel"].items()):
        named = [f"{channel} {share:.2%}" for channel, share in shares[:_MOST_NAMED]]
        more = f" and {len(shares) - len(named)} more" if len(shares) > len(named) else ""
        lines.append(
            f"{summary['missing_channels_share']:.2%} lacked a channel: {', '.join(named)}{more}"
        )
    lines += [f"set aside ({cause}): {n:,}" for cause, n in summary["set_aside"].items()]
    if collisions := summary.get("readings_collisions"):
        lines.append(f"{collisions:,} readings shared a tick with another of their channel")
    if not count:
        return "\n".join(lines)
    if drift := summary.get("drift"):
        lines.append(
            f"frames are up to {drift['size_ratio']:.2f} times their expected size "
            f"({drift['node']}): {_DRIFT[drift['refresh_due']]}"
        )

    def row(name: str, figures: dict[str, Any], missing: float | None, month: float) -> list[str]:
        sizes = [f"{figures[key] / count:.2f}" for key in _BYTES.values()]
        return [name, "-" if missing is None else f"{missing:.2%}", *sizes, f"{month:,.1f}"]

    links, missing = summary["links"], summary["missing_share_by_device"]
    rows = [
        row(
            f"{it['node']} > {it['to'] or 'cloud'}",
            it,
            missing.get(it["node"]),
            it["megabytes_a_month"],
        )
        for it in links
    ]
    month = sum(it["megabytes_a_month"] for it in links if it["to"] is None)
    rows.append(row("all to the cloud", summary, summary["missing_share"], month))
    return "\n".join(
        [
            *lines,
            "",
            "Bytes a prediction:",
            table(["link", "missing", *_BYTES, "MB a month*"], rows),
            "* An estimate with MQTT, TCP/IP, receipts and keepalives; the month is one site's, "
            "with TLS.",
            *(_describe_offload(summary["offload"]) if "offload" in summary else ()),
            *(_describe_lorawan(summary["lorawan"]) if "lorawan" in summary else ()),
        ]
    )


def _describe_target(summary: dict[str, Any]) -> list[str]:
    lines = [describe_score(summary["score"])] if summary["score"] else []
    if (error := summary.get("live_error")) is not None:
        recall = [f"{label!r} {share:.1%}" for label, share in summary["live_recall"].items()]
        differ = f"in {error:.2%} of labels" if recall else f"by {error:.3g} RMS"
        lines.append(f"live predictions would differ from these {differ}")
        lines += [f"live recall of each class: {', '.join(recall)}"] * bool(recall)
    return lines


def _describe_alerts(counts: dict[str, dict[str, int]], episodes: "pl.DataFrame") -> list[str]:
    rows = [[rule, *(f"{count:,}" for count in own.values())] for rule, own in counts.items()]
    lines = ["", table(["alert", "onsets", "firing at the end", "times unknown"], rows)]
    fired = episodes.filter(state="firing")
    for site, rule, source, _, start, end in fired.head(_MOST_ONSETS).iter_rows():
        until = f"to {end:%F %T}" if end else "to the end"
        lines.append(f"{site}: {rule}{f' ({source})' if source else ''} from {start:%F %T} {until}")
    if (more := fired.height - _MOST_ONSETS) > 0:
        lines.append(f"and {more:,} more, which --alerts-output lists")
    return lines


def _describe_lorawan(radio: dict[str, Any]) -> list[str]:
    def row(node: str, it: dict[str, Any]) -> list[str]:
        counts = [
            f"{it[key]:,.1f}" for key in ("uplinks_a_day", "payload_bytes", "airtime_s_a_day")
        ]
        verdict = f"no: {', '.join(it['over'])}" if it["over"] else "yes"
        return [node, *counts, f"{it['duty_cycle']:.3%}", f"{it['downlinks_a_day']:.0f}", verdict]

    header = ["node", "uplinks", "bytes each", "airtime s", "duty cycle", "downlinks", "fits"]
    duty = radio["most_duty_cycle"]
    return [
        "",
        f"A day on LoRaWAN at SF{radio['spreading_factor']} in {radio['region']}, estimated with "
        "no loss:",
        table(header, [row(*it) for it in radio["nodes"].items()]),
        f"The limits are {radio['most_bytes']} bytes for one tick's frame, "
        + (f"{duty:.0%} of any hour, " if duty else "")
        + f"and The Things Network's fair use of {radio['most_airtime_s_a_day']} s a day.",
        *(
            []
            if radio["fits"]
            else ['Raise max_delay, set send = "on_change", or `thinwire tune`.']
        ),
    ]


def _describe_offload(offload: dict[str, Any]) -> list[str]:
    shares = ("up", "shallow", "deep", "offloaded", "fallback")

    def row(name: str, it: dict[str, Any]) -> list[str]:
        link = [f"{it[key]:,.0f}" for key in ("ticks", "kbit_s", "round_trip_ms")]
        costs = [f"{it['latency_ms']:.1f}", f"{1000 * it['watts']:.1f}"]
        return [name, *link, *(f"{it[key]:.1%}" for key in shares), *costs]

    spells = offload["spells"] if len(offload["spells"]) > 1 else []
    rows = [*(row(f"{it['from_s']:,.0f} s", it) for it in spells), row("all", offload)]
    link = "a steady link (--link gives another)" if offload["default_link"] else "the trace"
    header = ["from", "ticks", "kbit/s", "round trip ms", *shares, "answer ms*", "mW*"]
    return [
        "",
        f"The policy over {link}:",
        table(header, rows),
        "* An estimate, from the pipeline's [power].",
    ]


def describe_score(score: dict[str, Any]) -> str:
    if score["value"] is None:
        return f"no score: {score['reason']}"
    value = f"{score['value']:.2%}" if score["metric"] == "accuracy" else f"{score['value']:.4g}"
    return f"{score['metric']} {value} on {score['rows']:,} rows with a target"
