"""The head's answers for joined ticks, and their form as a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Evidence, Ints
from thinwire.operators.family import Outcome
from thinwire.operators.join import Joined, silent_run, stack

ROWS_A_BLOCK = 16_384
_LACKED = (Evidence.SILENT, Evidence.ABSENT)


@dataclass(frozen=True, slots=True)
class Predictions:
    """Predictions for stretches of ticks, each stretch with one site and one evidence."""

    sites: list[str]
    evidence: list[bytes]
    revisions: Ints
    lengths: Ints
    times_ns: Ints
    outcome: Outcome

    def __len__(self) -> int:
        return len(self.times_ns)


def predict(bundle: Bundle, batch: list[list[Joined]]) -> Iterator[Predictions]:
    """Run the head once for many sites, in blocks that stay in the processor's cache."""
    pipeline = bundle.pipeline
    block: list[Joined] = []
    rows = 0
    joined = sorted((it for some in batch for it in some), key=lambda it: it.site)
    for index, stretch in enumerate(joined, 1):
        block.append(stretch)
        rows += stretch.stop - stretch.start
        if rows >= ROWS_A_BLOCK or index == len(joined):
            ticks, stacked = stack(block)
            yield Predictions(
                [it.site for it in block],
                evidence := [it.evidence for it in block],
                np.array(
                    [it.weight or sum(known) for it, known in zip(block, evidence, strict=True)]
                ),
                np.array([it.stop - it.start for it in block]),
                ticks * pipeline.hop_ns + pipeline.features.horizon_ns,
                bundle.predict(stacked, ticks),
            )
            block, rows = [], 0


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
    return to_table(bundle, next(predict(bundle, [[nothing]]))).clear()


def to_table(bundle: Bundle, predictions: Predictions) -> pl.DataFrame:
    """Return the rows that users see. `time` is in nanoseconds."""
    output, outcome = bundle.cloud.output, predictions.outcome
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
    revision = pl.Series("revision", predictions.revisions[stretch])
    return pl.DataFrame(columns).hstack([*accounts[kind[stretch]], revision])
