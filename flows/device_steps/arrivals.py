"""A node's one Bytewax input: readings from any source, children's frames, and the time.

It drives the user's source itself, so that each batch comes with the position after it. That
is what lets the outbox store frames and position in one transaction.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from bytewax.inputs import (
    DynamicSource,
    FixedPartitionedSource,
    Source,
    StatefulSourcePartition,
    StatelessSourcePartition,
)

from thinwire.operators.errors import UserError
from thinwire.operators.features.live_order import Now
from thinwire.runtime.lifecycle import read_clocks, soon

_STEP_ID = "thinwire.readings"


class Arrivals(NamedTuple):
    """What came since the last look, which may be nothing."""

    now: Now
    items: list[Any]
    positions: dict[str, Any]
    """Where each partition of the source is, after `items`."""
    ended: bool = False
    """The source has no more."""


class ArrivalSource(DynamicSource[Arrivals]):
    """Reads `source` from `positions` while `has_room`, and keeps time until `is_done`."""

    def __init__(
        self,
        source: Source[Any] | None,
        positions: dict[str, Any],
        has_room: Callable[[], bool],
        is_done: Callable[[], bool],
    ) -> None:
        if not isinstance(source, FixedPartitionedSource | DynamicSource | None):
            raise UserError(f"source: expected a Bytewax source, got {type(source).__name__}.")
        self._source = source
        self._positions = positions
        self._has_room = has_room
        self._is_done = is_done

    def build(self, step_id: str, worker_index: int, worker_count: int) -> "_Arriving":
        source, prefix = self._source, type(self._source).__name__
        parts: dict[str, _Part] = {}
        if isinstance(source, FixedPartitionedSource):
            for name in source.list_parts():
                key = f"{prefix}/{name}"
                parts[key] = source.build_part(_STEP_ID, name, self._positions.get(key))
        elif source is not None:
            parts[prefix] = source.build(_STEP_ID, 0, 1)
        return _Arriving(parts, self._has_room, self._is_done)


_Part = StatefulSourcePartition[Any, Any] | StatelessSourcePartition[Any]


class _Arriving(StatelessSourcePartition[Arrivals]):
    def __init__(
        self, parts: dict[str, _Part], has_room: Callable[[], bool], is_done: Callable[[], bool]
    ) -> None:
        self._parts = parts
        self._has_room = has_room
        self._is_done = is_done
        self._awake = {key: part.next_awake() for key, part in parts.items()}
        self._busy = False

    def next_batch(self) -> list[Arrivals]:
        if self._is_done():
            raise StopIteration
        # Read first: whatever had arrived by this time is then in the batch, and is not late.
        now = read_clocks()
        items: list[Any] = []
        positions = {}
        for key, part in list(self._parts.items()) if self._has_room() else ():
            if (awake := self._awake[key]) and awake > datetime.now(UTC):
                continue
            try:
                batch = list(part.next_batch())
            except StopIteration:
                batch = []
                del self._parts[key]
            items += batch
            if isinstance(part, StatefulSourcePartition) and (batch or key not in self._parts):
                positions[key] = part.snapshot()
            if key in self._parts:
                self._awake[key] = part.next_awake()
            else:
                part.close()
        self._busy = bool(items)
        return [Arrivals(now, items, positions, not self._parts)]

    def next_awake(self) -> datetime | None:
        return None if self._busy else soon()

    def close(self) -> None:
        for part in self._parts.values():
            part.close()
