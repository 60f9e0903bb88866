"""The final revision of each tick of a replay, in order and scored, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.predict import Predictions, empty_table, to_table
from thinwire.flows.replay_steps.alerts import ReplayAlerts
from thinwire.flows.replay_steps.outline import Outline
from thinwire.flows.replay_steps.scoring import TargetScore
from thinwire.operators.alerts.rules import Rules
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.models.output import by_target
from thinwire.recordings.ordering.spool import Spool


class ReplayResults:
    """Gathers predictions, and those of the `targets` that a recording has, in any order."""

    def __init__(
        self,
        bundle: Bundle,
        targets: Sequence[Channel] = (),
        rules: Rules | None = None,
        outline: Outline | None = None,
    ) -> None:
        self._bundle, self.outline = bundle, outline
        self.times_ns: range | None = None
        """If set, the only times to keep."""
        self._rows = self._incomplete = self._lacking = 0
        self._missing: Counter[str] = Counter()
        self._missing_channels: Counter[str] = Counter()
        self._cleanup = ExitStack()
        self._predictions = self._cleanup.enter_context(Spool())
        self.alerts = rules and self._cleanup.enter_context(closing(ReplayAlerts(rules)))
        outputs, names = bundle.cloud.output.each, bundle.pipeline.recording.targets
        self._answers = [f"\0answer {place}" for place in range(len(outputs))]
        self._scores: dict[str, TargetScore] = {}
        for target in targets:
            place, spool = names.index(target.name), self._cleanup.enter_context(Spool())
            score = TargetScore(bundle.pipeline, outputs[place], target, spool)
            self._scores[self._answers[place]] = score

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, predictions: Predictions) -> None:
        if _kinds(predictions.bundle) != _kinds(self._bundle):
            raise UserError(
                f"the frames include some of the bundle {predictions.bundle.id}, whose classes "
                "or targets differ from this one's. Choose a time range with --since and --until."
            )
        table = to_table(predictions)
        if predictions.bundle is not self._bundle:
            table = table.cast(empty_table(self._bundle).schema)
        answers = zip(self._answers, predictions.outcome.each, strict=True)
        table = table.hstack([pl.Series(name, it.prediction, pl.Float64) for name, it in answers])
        if times_ns := self.times_ns:
            table = table.filter(pl.col("time").is_between(times_ns[0], times_ns[-1]))
        self._predictions.add(table)
        if self.alerts:
            self.alerts.add(predictions, times_ns)
        if self.outline:
            self.outline.extend(table)

    def noting_targets(self, blocks: Iterable[Readings]) -> Iterator[Readings]:
        """Pass blocks on, keeping the targets, which are their last channels."""
        for place, score in enumerate(self._scores.values(), -len(self._scores)):
            blocks = score.noting(blocks, place)
        return iter(blocks)

    def tables(self) -> Iterator[pl.DataFrame]:
        """Yield the final predictions in site and time order: one table or more."""
        yield empty_table(self._bundle)
        if self.outline:
            self.outline.choose(self.alerts.onsets() if self.alerts else Counter())
        for table in self._predictions.sorted():
            table = _highest_revisions(table)
            self._rows += table.height
            self._incomplete += _count(table["missing"], self._missing)
            self._lacking += _count(table["missing_channels"], self._missing_channels)
            for answer, score in self._scores.items():
                score.add(table, answer, self.outline)
            if self.outline:
                self.outline.add(table, self._answers)
            yield table.drop(self._answers)

    def summary(self) -> dict[str, Any]:
        """Return the counts and the score, once `tables` has been read."""
        rows = max(self._rows, 1)
        scores = [
            {"score": it and it.scorer.result()} for it in map(self._scores.get, self._answers)
        ]
        return {
            "predictions": self._rows,
            **by_target(self._bundle.cloud.output, scores),
            **(self.alerts.summary() if self.alerts else {}),
            "missing_share": self._incomplete / rows,
            "missing_share_by_device": {
                it: self._missing[it] / rows for it in self._bundle.devices
            },
            "missing_channels_share": self._lacking / rows,
            "missing_share_by_channel": {
                it: count / rows for it, count in self._missing_channels.most_common()
            },
        }


def _kinds(bundle: Bundle) -> list[tuple[str, Any]]:
    return [(it.name, it.classes) for it in bundle.cloud.output.each]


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
