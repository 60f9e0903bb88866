"""`thinwire status`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinwire.cli import jobs
from thinwire.cli.console import option, result, table, thinwire_command, wants_json

_MOST_NAMED = 3
_UNITS = (("years", 365.25 * 86_400), ("d", 86_400), ("h", 3600), ("min", 60))


@thinwire_command
@jobs.bundle_argument
@jobs.kafka_option
@jobs.site_options("Show only this site.")
@option("--look-back", metavar="DURATION", help="How far back to read.  [default: 10min]")
@option("--once", is_flag=True, help="Print the table once, as happens outside a terminal.")
def command(
    bundle: Path,
    kafka: str,
    site: tuple[str, ...],
    sites: Path | None,
    look_back: str | None,
    once: bool,
) -> None:
    """Show each site's devices: last seen, lag, clock offset, bytes and missing share.

    Printed once, it exits with 1 if a site has gone quiet, or if no site has been heard.
    """
    from thinwire.flows.status import watch

    wanted = set(jobs.sites_of(site, sites))
    views = (
        [row for row in rows if not wanted or row["site"] in wanted]
        for rows in watch(bundle, kafka=kafka, look_back=look_back)
    )
    if once or wants_json() or not sys.stdout.isatty():
        rows = next(views)
        result({"devices": rows}, _table(rows))
        sys.exit(int(not rows or any(row["site_quiet_s"] for row in rows)))
    from rich.live import Live
    from rich.text import Text

    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        for rows in views:
            # Those that need a look come first, since a fleet does not fit on a screen.
            rows.sort(key=lambda row: not (_note(row) or row["missing_share"]))
            live.update(Text(_table(rows[: 2 * live.console.height])), refresh=True)


def _table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "No frames have arrived in this time. Is the bridge running? Try --look-back 1d."
    return table(
        ["site", "device", "last seen", "lag", "clock offset", "bytes", "missing", "bundle", ""],
        [
            [
                row["site"],
                row["device"],
                _span(row["last_seen_s"]),
                _span(row["lag_s"]),
                _span(row["clock_offset_s"], "+"),
                f"{row['payload_bytes']:,}",
                "-" if row["missing_share"] is None else f"{row['missing_share']:.1%}",
                f"{row['bundle']} ({row['generation']})" if row["bundle"] else "-",
                _note(row),
            ]
            for row in rows
        ],
    ) + _live_errors(rows)


def _note(row: dict[str, Any]) -> str:
    if row["site_quiet_s"]:
        return f"the site has been quiet for {_span(row['site_quiet_s'])}"
    if waiting := row["site_frames_waiting"]:
        return f"{waiting:,} frames of the site wait: {row['refusal'] or 'see the log of `cloud`'}"
    if row["conflicts"]:
        return f"{row['conflicts']:,} frames conflict: do two machines run under this name?"
    if row["refusal"]:
        return f"refused: {row['refusal']}"
    if row["never_arrived"]:
        return f"never arrived: {', '.join(row['never_arrived'])}"
    if shares := list(row["missing_channels"].items()):
        named = ", ".join(f"{name} {share:.1%}" for name, share in shares[:_MOST_NAMED])
        more = f" and {len(shares) - _MOST_NAMED} more" if len(shares) > _MOST_NAMED else ""
        return f"lacks channels: {named}{more}"
    if row["refresh_due"] is not False:
        verdict = "refresh due" if row["refresh_due"] else "drift? Try --look-back 1d"
        return f"frames {row['size_ratio']:.1f} times as large as expected: {verdict}"
    return "not heard from" if row["last_seen_s"] is None else ""


def _live_errors(rows: list[dict[str, Any]]) -> str:
    by_target: dict[str, dict[str, float]] = {}
    for row in rows:
        if (given := row["site_live_error"]) is not None:
            for target, error in given.items() if isinstance(given, dict) else [("", given)]:
                by_target.setdefault(target, {})[row["site"]] = error
    text = ""
    for target, errors in by_target.items():
        worst = sorted(errors, key=lambda site: -errors[site])[:_MOST_NAMED]
        named = ", ".join(f"{errors[site]:g} at {site}" for site in worst)
        whose = target and f" of {target}"
        text += f"\nThe largest live error{whose}, in the units of `tolerance`: {named}."
    return text and f"\n{text}"


def _span(seconds: float | None, sign: str = "") -> str:
    if seconds is None:
        return "-"
    unit, size = next((it for it in _UNITS if abs(seconds) >= 2 * it[1]), ("s", 1))
    return f"{seconds / size:{sign}.1f} {unit}"
