"""The values that predictions are trained on and scored against."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from thinwire.operators.blocks import Floats, Ints, Readings, Rows
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import Feature


class Targets:
    """Turns one site's target column into (ticks in hops, values).

    A tick is paired with the target one horizon after it. Ticks with no target are left out.
    """

    def __init__(
        self, step_ns: int, hop_ticks: int, horizon_ns: int, channel: Channel, offset_ticks: int = 0
    ) -> None:
        self._hop_ticks = hop_ticks
        self._ahead_ticks = horizon_ns // step_ns + offset_ticks
        # What was measured is the truth, so no filter touches it.
        measured = replace(channel, median_ticks=1, interpolate_ticks=0)
        self._extractor = Extractor(step_ns, 1, [measured], [Feature(channel.name, channel.name)])

    @property
    def settled(self) -> int:
        """The tick, in hops, below which no more pairs will come."""
        return -(-(self._extractor.settled - self._ahead_ticks) // self._hop_ticks)

    def push(self, readings: Readings | None, until: int) -> Iterator[tuple[Ints, Floats]]:
        """As `Extractor.push`, for readings of the target alone."""
        return self._pairs(self._extractor.push(readings, until))

    def flush(self) -> Iterator[tuple[Ints, Floats]]:
        """Yield the rest, since the data has ended."""
        return self._pairs(self._extractor.flush())

    def _pairs(self, chunks: Iterable[Rows]) -> Iterator[tuple[Ints, Floats]]:
        for rows in chunks:
            hops, into = np.divmod(rows.ticks - self._ahead_ticks, self._hop_ticks)
            wanted = rows.present & (into == 0)
            yield hops[wanted], rows.values[0, wanted]
