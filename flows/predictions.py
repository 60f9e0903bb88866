"""The head's answers for joined ticks, and their form as a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.flows.catalogue import Catalogue, Edition
from thinwire.flows.shard import Ready
from thinwire.operators.blocks import Evidence, Ints
from thinwire.operators.family import Outcome
from thinwire.operators.header import MAX_GENERATION
from thinwire.operators.join import Joined, silent_run, stack

ROWS_A_TABLE = 16_384
ROWS_A_TEXT = 500
"""Making a table has a high fixed cost, while JSON is quickest when it fits the cache."""
_MOST_SHORTFALL = 100_000
_LACKED = (Evidence.SILENT, Evidence.ABSENT)


@dataclass(frozen=True, slots=True)
class Predictions:
    """One bundle's predictions for stretches of ticks, each with one site and one evidence."""

    bundle: Bundle
    sites: list[str]
    evidence: list[bytes]
    revisions: Ints
    lengths: Ints
    times_ns: Ints
    outcome: Outcome

    def __len__(self) -> int:
        return len(self.times_ns)


def revision(generation: int, joined: Joined, evidence: bytes) -> int:
    """Rank an answer by how little evidence it lacks, and then by its rollout generation.

    Nothing is counted, so a better answer outranks a worse one whichever process emits it, in
    whatever order and however often.
    """
    shortfall = Evidence.PRESENT * len(evidence) - sum(evidence) + joined.shortfall
    return max(_MOST_SHORTFALL - shortfall, 0) * (MAX_GENERATION + 1) + generation


def predict(catalogue: Catalogue, block_rows: int, batch: list[Ready]) -> Iterator[Predictions]:
    """Run the head once for many sites, in blocks of about `block_rows`."""
    by_edition: dict[Edition, list[Joined]] = {}
    for edition, joined in batch:
        by_edition.setdefault(edition, []).extend(joined)
    for (generation, bundle_id), joined in by_edition.items():
        joined.sort(key=lambda it: it.site)
        first = rows = 0
        for end, stretch in enumerate(joined, 1):
            rows += stretch.stop - stretch.start
            if rows >= block_rows or end == len(joined):
                yield _predict(catalogue.bundle(bundle_id), generation, joined[first:end])
                first, rows = end, 0


def _predict(bundle: Bundle, generation: int, joined: list[Joined]) -> Predictions:
    ticks, stacked = stack(joined)
    evidence = [it.evidence for it in joined]
    return Predictions(
        bundle,
        [it.site for it in joined],
        evidence,
        np.array([revision(generation, *it) for it in zip(joined, evidence, strict=True)]),
        np.array([it.stop - it.start for it in joined]),
        ticks * bundle.pipeline.hop_ns + bundle.pipeline.features.horizon_ns,
        bundle.predict(stacked, ticks),
    )


@lru_cache(maxsize=4096)
def account(devices: tuple[str, ...], evidence: bytes) -> tuple[list[str], list[str]]:
    """Return the devices that were missing, and those that were assumed."""
    known = list(zip(devices, evidence, strict=True))
    missing = [device for device, it in known if it in _LACKED]
    return missing, [device for device, it in known if it == Evidence.ASSUMED]


def empty_table(bundle: Bundle) -> pl.DataFrame:
    """Return the columns of `bundle`'s predictions, with no rows."""
    silence = np.concatenate([node.silence for node in bundle.inputs] * bundle.cloud.look_back)
    nothing = Joined("", 0, 1, [silent_run(silence, len(bundle.devices))])
    return to_table(_predict(bundle, 0, [nothing])).clear()


def to_table(predictions: Predictions) -> pl.DataFrame:
    """Return the rows that users see. `time` is in nanoseconds."""
    bundle, outcome = predictions.bundle, predictions.outcome
    output = bundle.cloud.output
    stretch = np.repeat(np.arange(len(predictions.lengths)), predictions.lengths)
    kinds = {evidence: index for index, evidence in enumerate(dict.fromkeys(predictions.evidence))}
    accounts = pl.DataFrame(
        [account(bundle.devices, evidence) for evidence in kinds],
        {"missing": pl.List(pl.String), "assumed": pl.List(pl.String)},
        orient="row",
    )
    columns = {
        "site": pl.Series(predictions.sites).gather(stretch),
        "time": predictions.times_ns,
        "prediction": outcome.prediction
        if output.classes is None
        else pl.Series(output.classes).gather(outcome.prediction),
    }
    if outcome.probabilities is not None:
        names = [f"p_{label}" for label in output.classes or ()]
        columns |= dict(zip(names, outcome.probabilities, strict=True))
    kind = np.array([kinds[evidence] for evidence in predictions.evidence])
    revisions = pl.Series("revision", predictions.revisions[stretch])
    named = pl.Series("bundle", [bundle.id]).new_from_index(0, len(stretch))
    return pl.DataFrame(columns).hstack([*accounts[kind[stretch]], revisions, named])
