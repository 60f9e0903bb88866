"""The final revision of each tick of a replay, in order and scored, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.predict import ROWS_A_TABLE, Predictions, empty_table, to_table
from thinwire.operators.blocks import Floats, Ints, Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.targets import Targets
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.models.output import Scorer
from thinwire.recordings.ordering.spool import Spool, count_before, site_order

_ANSWER = "\0answer"


class ReplayResults:
    """Gathers predictions and targets in any order."""

    def __init__(self, bundle: Bundle, target: Channel | None = None) -> None:
        self._bundle = bundle
        self._target = target
        self._scorer = Scorer(bundle.cloud.output)
        self.times_ns: range | None = None
        """If set, the only times to keep."""
        self._rows = self._incomplete = self._lacking = 0
        self._missing: Counter[str] = Counter()
        self._missing_channels: Counter[str] = Counter()
        self._noted: list[tuple[str, Ints, Floats]] = []
        """Targets that wait to share a table, which is costly to make."""
        self._noted_rows = 0
        self._cleanup = ExitStack()
        self._predictions = self._cleanup.enter_context(Spool())
        self._targets = self._cleanup.enter_context(Spool())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, predictions: Predictions) -> None:
        answer = pl.Series(_ANSWER, predictions.outcome.prediction, pl.Float64)
        table = to_table(predictions).hstack([answer])
        if predictions.bundle.cloud.output.classes != self._bundle.cloud.output.classes:
            raise UserError(
                f"the frames include some of the bundle {predictions.bundle.id}, whose classes "
                "differ from this one's. Choose a time range with --since and --until."
            )
        if predictions.bundle is not self._bundle:
            table = table.cast(empty_table(self._bundle).schema)
        if times_ns := self.times_ns:
            table = table.filter(pl.col("time").is_between(times_ns[0], times_ns[-1]))
        self._predictions.add(table)

    def noting_targets(self, blocks: Iterable[Readings]) -> Iterator[Readings]:
        """Pass blocks on, keeping the target, which is their last channel."""
        if self._target is None:
            yield from blocks
            return
        pipeline, site, targets = self._bundle.pipeline, "", None
        spec = pipeline.features
        for block in blocks:
            if targets is None or block.site != site:
                self._note(site, targets.flush() if targets else ())
                site = block.site
                targets = Targets(pipeline.step_ns, spec.hop_ticks, spec.horizon_ns, self._target)
            gone = None if block.gone is None else block.gone[-1:]
            own = replace(block, channels=block.channels[-1:], values=block.values[-1:], gone=gone)
            self._note(site, targets.push(own, to_ticks(int(own.times_ns[-1]), pipeline.step_ns)))
            yield block
        self._note(site, targets.flush() if targets else ())

    def tables(self) -> Iterator[pl.DataFrame]:
        """Yield the final predictions in site and time order: one table or more."""
        yield empty_table(self._bundle)
        self._spool_noted()
        targets, waiting = self._targets.sorted(), None
        for table in self._predictions.sorted():
            table = _highest_revisions(table)
            self._rows += table.height
            self._incomplete += _count(table["missing"], self._missing)
            self._lacking += _count(table["missing_channels"], self._missing_channels)
            # Both come in one order, so the targets are read only as far as the predictions.
            while (waiting is None or _last_key(waiting) < _last_key(table)) and (
                (more := next(targets, None)) is not None
            ):
                waiting = more if waiting is None else pl.concat([waiting, more])
                waiting = _from_on(waiting, table)
            if waiting is not None and self._target is not None:
                pairs = table.select("site", "time", _ANSWER).join(waiting, on=["site", "time"])
                answers, truth = pairs[_ANSWER].to_numpy(), pairs["target"].to_numpy()
                self._scorer.add(answers, truth, self._target.categories)
            yield table.drop(_ANSWER)

    def summary(self) -> dict[str, Any]:
        """Return the counts and the score, once `tables` has been read."""
        rows = max(self._rows, 1)
        return {
            "predictions": self._rows,
            "score": self._scorer.result() if self._target else None,
            "missing_share": self._incomplete / rows,
            "missing_share_by_device": {
                it: self._missing[it] / rows for it in self._bundle.devices
            },
            "missing_channels_share": self._lacking / rows,
            "missing_share_by_channel": {
                it: count / rows for it, count in self._missing_channels.most_common()
            },
        }

    def _note(self, site: str, pairs: Iterable[tuple[Ints, Floats]]) -> None:
        for ticks, values in pairs:
            self._noted.append((site, ticks, values))
            self._noted_rows += max(len(ticks), 1)
            if self._noted_rows >= ROWS_A_TABLE:
                self._spool_noted()

    def _spool_noted(self) -> None:
        if not self._noted:
            return
        pipeline = self._bundle.pipeline
        sites, ticks, values = zip(*self._noted, strict=True)
        self._noted, self._noted_rows = [], 0
        columns = {
            "site": pl.Series(sites).gather(np.arange(len(sites)).repeat(list(map(len, ticks)))),
            "time": np.concatenate(ticks) * pipeline.hop_ns + pipeline.features.horizon_ns,
            "target": np.concatenate(values),
        }
        self._targets.add(pl.DataFrame(columns))


def _count(lists: pl.Series, by_name: Counter[str]) -> int:
    """Count each name in a column of lists, and return how many rows have any."""
    if rows := int((lists.list.len() > 0).sum()):
        by_name.update(dict(sorted(lists.explode().drop_nulls().value_counts().rows())))
    return rows


def _highest_revisions(table: pl.DataFrame) -> pl.DataFrame:
    site, time = pl.col("site"), pl.col("time")
    if not table.select(((time == time.shift()) & (site == site.shift())).any()).item():
        return table
    best = table.filter(pl.col("revision") == pl.col("revision").max().over(site, time))
    return best.unique(["site", "time"], keep="last", maintain_order=True)


def _last_key(table: pl.DataFrame) -> tuple[Any, int]:
    return site_order(table["site"][-1]), table["time"][-1]


def _from_on(rows: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows that sort before all of `table`, but never the last."""
    return rows[min(count_before(rows, table["site"][0], table["time"][0]), rows.height - 1) :]
