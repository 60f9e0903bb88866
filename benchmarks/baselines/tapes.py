"""What the devices of thinwire and of each baseline send for the reference workload's test rows.

All go through the same outbox, uplink and bridge, which open no frame.
"""

import json
from collections.abc import Callable
from functools import cache

import numpy as np

from benchmarks import workload
from benchmarks.baselines.codecs import CODECS, squeeze
from thinwire.bundle.bundle import Node
from thinwire.flows.load.jobs import renamed
from thinwire.flows.load.tape import Body, Tape
from thinwire.operators.frames.format import mixed_radix_bytes


@cache
def _features() -> dict[str, np.ndarray]:
    rows = workload.reference_rows()[1].sort("subject", "timestamp")
    return {it: rows[it].to_numpy().astype(np.float64) for it in workload.reference_channels()}


def _floats(tape: Tape, node: Node) -> np.ndarray:
    """The (ticks, channels) values of the channels that the model uses."""
    return np.column_stack([tape.features[it.name] for it in node.part.features]).astype("<f4")


def _codes(tape: Tape, node: Node) -> np.ndarray:
    return node.partials(tape.features).T


class _Framed(Tape):
    """Frames with thinwire's header and batching, and another body."""

    def __init__(
        self,
        name: str,
        rows: Callable[[Tape, Node], np.ndarray],
        body: Callable[[Node, np.ndarray], bytes],
    ) -> None:
        self._rows, self._body = rows, body
        super().__init__(renamed(workload.reference_bundle(), name), _features())

    def encode(self, slot: int) -> list[Body]:
        node = self.bundle.inputs[slot]
        blocks = np.split(self._rows(self, node), self.periods)
        return [Body(self.frame_ticks, 0, 0, self._body(node, it)) for it in blocks]


class _Messages(Tape):
    """A JSON object for each device and reading."""

    def __init__(self, name: str) -> None:
        super().__init__(renamed(workload.reference_bundle(), name), _features(), frame_ticks=1)

    def encode(self, slot: int) -> list[Body]:
        node = self.bundle.inputs[slot]
        form = ",".join(f"{json.dumps(it.name)}:%s" for it in node.part.features)
        rows = _floats(self, node).astype(str).tolist()
        return [Body(1, 0, 0, (form % tuple(row)).encode()) for row in rows]

    def wrap(self, slot: int, stop: int, body: Body) -> bytes:
        time_ms = (stop - 1) * self.bundle.pipeline.hop_ns // 10**6
        return b'{"time":%d,%b}' % (time_ms, body.content)


def _mixed_radix(node: Node, codes: np.ndarray) -> bytes:
    numbers = np.zeros(len(codes), object)
    for alphabet, column in zip(node.alphabets.tolist(), codes.T.astype(object), strict=True):
        numbers = numbers * alphabet + column
    size = mixed_radix_bytes(node.alphabets)
    return b"".join(number.to_bytes(size) for number in numbers)


def _squeezed_codes(node: Node, codes: np.ndarray) -> bytes:
    """The shorter of the codes and of their changes from tick to tick."""
    changes = np.diff(codes, axis=0, prepend=np.zeros_like(codes[:1]))
    return min((squeeze(it.T.tobytes()) for it in (codes, changes)), key=len)


def thinwire_tape(name: str) -> Tape:
    return Tape(renamed(workload.reference_bundle(), name), _features())


def tuned_tape(name: str, codec: str) -> Tape:
    return _Framed(name, _floats, lambda _, values: CODECS[codec].encode(values))


def usual_tape(name: str) -> Tape:
    return _Messages(name)


def mixed_radix_tape(name: str) -> Tape:
    """Each tick's codes as one number, as in the paper on factoring models."""
    return _Framed(name, _codes, _mixed_radix)


def zstd_codes_tape(name: str) -> Tape:
    return _Framed(name, _codes, _squeezed_codes)
