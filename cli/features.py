"""`thinwire features`."""

from pathlib import Path

import click

from thinwire.cli.console import PATH, option, result, thinwire_command


@thinwire_command
@click.argument("pipeline", type=PATH)
@click.argument("recordings", type=PATH, nargs=-1, required=True)
@option("-o", "--output", type=PATH, required=True, help="A .parquet, .csv or .jsonl file.")
def command(pipeline: Path, recordings: tuple[Path, ...], output: Path) -> None:
    """Write the features that the devices will compute, to train your own model on."""
    from thinwire.factoring.table import feature_table
    from thinwire.recordings.writer import TableWriter, check_output

    check_output(output, [pipeline, *recordings])
    with TableWriter(output) as writer:
        table = feature_table(pipeline, list(recordings), ranges=False)
        writer.write(table.to_frame())

    targets = [own.target_column for own in table.each if own.target is not None]
    counts = {cause: count for cause, count in table.counts.items() if count}
    lines = [f"Wrote {len(table):,} rows of {len(table.features):,} features to {output}."]
    for own in table.each:
        if own.target is not None:
            article = "A" if table.targets else "The"
            lines.append(f'{article} target is the column "{own.target_column}".')
        elif own.target_column:
            lines.append(f'The recording has no target "{own.pipeline.recording.target}".')
    if counts:
        lines.append(
            "Readings: " + ", ".join(f"{n:,} {cause}" for cause, n in counts.items()) + "."
        )
    figures = {"rows": len(table), "features": list(table.features), "sites": list(table.sites)}
    target = targets if table.targets else next(iter(targets), None)
    result(figures | {"target": target, "counts": counts, "output": output}, "\n".join(lines))
