"""Bytewax sinks that call plain functions."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from bytewax.outputs import (
    DynamicSink,
    FixedPartitionedSink,
    StatefulSinkPartition,
    StatelessSinkPartition,
)

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class CallSink(DynamicSink[T], StatelessSinkPartition[T]):
    """Calls a function with each item. It must buffer nothing that recovery relies on."""

    def __init__(self, call: Callable[[T], object]) -> None:
        self._call = call

    def build(self, step_id: str, worker_index: int, worker_count: int) -> "CallSink[T]":
        return self

    def write_batch(self, items: list[T]) -> None:
        for item in items:
            self._call(item)


class Flushable(Protocol[T_contra]):
    def write(self, item: T_contra) -> None: ...

    def flush(self) -> None:
        """Return only once all that was written is safe."""


class DurableSink(FixedPartitionedSink[T, None], StatefulSinkPartition[T, None], Generic[T]):
    """Flushes before each epoch commits, which only a partitioned sink can do.

    Each process is one partition, and keys its items with `key`, so that none cross processes.
    """

    def __init__(self, target: Flushable[T], process: int) -> None:
        self._target = target
        self.key = f"{process:06}"

    def list_parts(self) -> list[str]:
        return [self.key]

    def part_fn(self, item_key: str) -> int:
        return int(item_key)

    def build_part(self, step_id: str, for_part: str, resume_state: None) -> "DurableSink[T]":
        return self

    def write_batch(self, values: list[T]) -> None:
        for value in values:
            self._target.write(value)

    def snapshot(self) -> None:
        self._target.flush()
