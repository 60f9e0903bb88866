"""Scoring a replay's predictions of one target, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from thinwire.bundle.pipeline import Pipeline
from thinwire.flows.cloud_steps.predict import ROWS_A_TABLE
from thinwire.flows.replay_steps.outline import Outline
from thinwire.operators.blocks import Floats, Ints, Readings
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.targets import Targets
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.models.output import Output, Scorer
from thinwire.recordings.ordering.spool import Spool, count_before, site_order


class TargetScore:
    """Keeps a target's values as they are read, and then compares the predictions with them."""

    def __init__(self, pipeline: Pipeline, output: Output, target: Channel, spool: Spool) -> None:
        self._pipeline, self._target, self._spool = pipeline, target, spool
        self._output = output
        self.scorer = Scorer(output)
        self._noted: list[tuple[str, Ints, Floats]] = []
        """Values that wait to share a table, which is costly to make."""
        self._noted_rows = 0
        self._sorted: Iterator[pl.DataFrame] | None = None
        self._waiting: pl.DataFrame | None = None

    def noting(self, blocks: Iterable[Readings], place: int) -> Iterator[Readings]:
        """Pass blocks on, keeping the target, which is their channel at `place`."""
        pipeline, site, targets = self._pipeline, "", None
        spec = pipeline.features
        for block in blocks:
            if targets is None or block.site != site:
                self._note(site, targets.flush() if targets else ())
                site = block.site
                targets = Targets(
                    pipeline.step_ns,
                    spec.hop_ticks,
                    spec.horizon_ns,
                    self._target,
                    spec.offset_ticks,
                )
            gone = None if block.gone is None else block.gone[place, None]
            values = block.values[place, None]
            own = replace(block, channels=(block.channels[place],), values=values, gone=gone)
            self._note(site, targets.push(own, to_ticks(int(own.times_ns[-1]), pipeline.step_ns)))
            yield block
        self._note(site, targets.flush() if targets else ())

    def add(self, table: pl.DataFrame, answer: str, outline: Outline | None = None) -> None:
        """Score the column `answer`. Tables come in site and time order, after all blocks."""
        if self._sorted is None:
            self._spool_noted()
            self._sorted = self._spool.sorted()
        waiting = self._waiting
        # Both come in one order, so the targets are read only as far as the predictions.
        while (waiting is None or _last_key(waiting) < _last_key(table)) and (
            (more := next(self._sorted, None)) is not None
        ):
            waiting = more if waiting is None else pl.concat([waiting, more])
            waiting = self._waiting = _from_on(waiting, table)
        if waiting is not None:
            pairs = table.select("site", "time", answer).join(waiting, on=["site", "time"])
            answers, truth = pairs[answer].to_numpy(), pairs["target"].to_numpy()
            self.scorer.add(answers, truth, self._target.categories)
            if outline:
                outline.compare(
                    self._output, pairs.rename({answer: "answer"}), self._target.categories
                )

    def _note(self, site: str, pairs: Iterable[tuple[Ints, Floats]]) -> None:
        for ticks, values in pairs:
            self._noted.append((site, ticks, values))
            self._noted_rows += max(len(ticks), 1)
            if self._noted_rows >= ROWS_A_TABLE:
                self._spool_noted()

    def _spool_noted(self) -> None:
        if not self._noted:
            return
        pipeline = self._pipeline
        sites, ticks, values = zip(*self._noted, strict=True)
        self._noted, self._noted_rows = [], 0
        columns = {
            "site": pl.Series(sites).gather(np.arange(len(sites)).repeat(list(map(len, ticks)))),
            "time": pipeline.time_ns(np.concatenate(ticks)) + pipeline.features.horizon_ns,
            "target": np.concatenate(values),
        }
        self._spool.add(pl.DataFrame(columns))


def _last_key(table: pl.DataFrame) -> tuple[Any, int]:
    return site_order(table["site"][-1]), table["time"][-1]


def _from_on(rows: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows that sort before all of `table`, but never the last."""
    return rows[min(count_before(rows, table["site"][0], table["time"][0]), rows.height - 1) :]
