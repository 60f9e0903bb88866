"""Frames: runs of partials as bytes, and back. docs/formats/frames.md specifies the format."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Evidence, Ints, Partials, Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames import coder
from thinwire.operators.frames.header import (
    CHECKSUM_BYTES,
    HOLDS,
    MAX_EVIDENCE_BYTES,
    MAX_TICKS,
    MIXED_RADIX,
    TICK_LIMIT,
    Fields,
    Header,
    frame_id,
    is_sealed,
    pack_evidence,
    peek,
    read_header,
    seal,
)
from thinwire.operators.frames.tables import Tables

__all__ = [
    "MAX_FRAME_BYTES",
    "MAX_TICKS",
    "TICK_LIMIT",
    "FrameFormat",
    "Header",
    "frame_id",
    "mixed_radix_bytes",
    "peek",
]

MAX_FRAME_BYTES = 256_000
MISFIT = "the frame's body does not fit its header"

_IN_FRAMES = bytes([Evidence.SILENT, Evidence.ABSENT, Evidence.PRESENT])
_run: Callable[[tuple[Any, ...]], Run] = partial(tuple.__new__, Run)
"""Makes a `Run` in half the time of its constructor."""


def mixed_radix_bytes(alphabets: Ints) -> int:
    """Return the size of one tick's codes as a single number, which is the baseline to beat."""
    return ((math.prod(alphabets.tolist()) - 1).bit_length() + 7) // 8


class FrameFormat:
    """How one node's frames are written and read.

    `owners` has, for each column, the index of the one device behind it, or -1. `silence` is the
    (width, 1) partial that stands in for columns left out. Without `tables`, columns are float32.
    With `compiled`, a method loads numba and is far faster; the bytes are the same.
    """

    def __init__(
        self, seed: int, devices: int, owners: Ints, silence: Partials, tables: Tables | None
    ) -> None:
        self.seed = seed
        self.devices = devices
        self.owners = owners
        self.silence = silence
        self.tables = tables
        self._width = len(silence)
        self.all_present = bytes([Evidence.PRESENT]) * devices
        self._all_coded = np.ones((1, self._width), bool)
        self._last: tuple[bytes, Fields] = (b"", (0, 0, 1 << 62, 0, 0, None))
        if len(owners) != self._width or (tables and len(tables.alphabets) != self._width):
            raise ValueError(f"expected an owner and a table for each of {self._width} columns")
        if tables is None and silence.dtype.kind != "f":
            raise ValueError("partials that are codes need coding tables")

    @cached_property
    def max_ticks(self) -> int:
        """The most ticks in a frame, so that it stays under `MAX_FRAME_BYTES` even decoded."""
        room = MAX_FRAME_BYTES - 2 * MAX_EVIDENCE_BYTES
        return min(max(room // max(self.silence.nbytes, 1), 1), MAX_TICKS)

    def pack(self, runs: Sequence[Run], *, compiled: bool = False) -> list[bytes]:
        """Return one frame for each run."""
        if not runs:
            return []
        for run in runs:
            self._check(run)
        return self._pack(
            np.concatenate([run.partials for run in runs], axis=1),
            np.array([0, *accumulate(run.stop - run.start for run in runs)], np.int64),
            [(int(run.start), run.evidence, run.holds) for run in runs],
            compiled,
        )

    def pack_block(self, run: Run, bounds: Ints, *, compiled: bool = False) -> list[bytes]:
        """Return the frames of a long run cut at `bounds`, which rise from 0 to its length."""
        return self.pack_framed([(run, bounds)], compiled=compiled)

    def pack_framed(
        self, framed_runs: Sequence[tuple[Run, Ints]], *, compiled: bool = False
    ) -> list[bytes]:
        """Return the frames of several runs, each with its bounds, from one call of the coder."""
        offsets, frames = [0], []
        for run, bounds in framed_runs:
            self._check(run)
            start, stop, _, evidence, holds = run
            start, before, own = int(start), offsets[-1], np.asarray(bounds).tolist()
            if not own or own[0] or own[-1] != stop - start:
                raise ValueError(f"expected bounds from 0 to {stop - start}")
            frames += [(start + bound, evidence, holds) for bound in own[:-1]]
            offsets += [before + bound for bound in own[1:]]
        if not frames:
            return []
        blocks = [run.partials for run, _ in framed_runs]
        partials = np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        return self._pack(partials, np.array(offsets, np.int64), frames, compiled)

    def check(self, payload: bytes) -> Fields:
        """Return a frame's header, or raise `BadData` unless it is sound and this node's."""
        # Nodes cut frames at the same ticks, so a header is often the one before over again.
        head, header = self._last
        if payload.startswith(head) and len(payload) >= header[2] and is_sealed(payload, self.seed):
            return header
        start, stop, header_bytes, _, _, evidence = header = read_header(payload, self.seed)
        if stop - start > self.max_ticks:
            raise BadData("malformed", f"expected at most {self.max_ticks} ticks in a frame")
        if evidence and len(evidence) != self.devices:
            raise BadData("malformed", f"expected evidence of {self.devices} devices")
        self._last = payload[: header_bytes - CHECKSUM_BYTES], header
        return header

    def unpack(self, payloads: Sequence[bytes], *, compiled: bool = False) -> list[Run | BadData]:
        """Return for each payload its run, or what is wrong with it."""
        results: list[Any] = []
        for payload in payloads:
            try:
                results.append(self.check(payload))
            except BadData as fault:
                results.append(fault.with_traceback(None))
        places = [place for place, result in enumerate(results) if type(result) is tuple]
        if not places:
            return results
        headers = [results[place] for place in places]
        partials, sound = self.decode([payloads[it] for it in places], headers, compiled=compiled)
        at = 0
        for place, header, fits in zip(places, headers, sound, strict=True):
            start, stop, _, flags, _, evidence = header
            own = partials[:, at : (at := at + stop - start)]
            run = _run((start, stop, own, evidence or self.all_present, flags & HOLDS > 0))
            results[place] = run if fits else BadData("malformed", MISFIT)
        return results

    def _check(self, run: Run) -> None:
        if run.partials.shape != (shape := (self._width, run.stop - run.start)):
            raise ValueError(f"expected partials of shape {shape}, got {run.partials.shape}")
        if self.tables and run.partials.dtype.kind not in "ui":
            raise ValueError(f"expected partials that are codes, got {run.partials.dtype}")
        if not -TICK_LIMIT <= run.start <= run.stop <= TICK_LIMIT:
            raise ValueError(f"expected ticks within 2**48 of zero, got {run.start}")
        if len(run.evidence) != self.devices or run.evidence.translate(None, _IN_FRAMES):
            raise ValueError(f"expected evidence of {self.devices} devices, with none assumed")

    def _coded(self, evidence: list[bytes]) -> tuple[Bools, Ints]:
        """Return the distinct sets of columns that frames carry, and which each frame has."""
        distinct: dict[bytes, int] = {}
        which = [distinct.setdefault(known, len(distinct)) for known in evidence]
        present = np.frombuffer(b"".join(distinct), np.uint8) == Evidence.PRESENT.value
        present = present.reshape(len(distinct), self.devices)
        # An owner of -1 finds the extra last column.
        present = np.concatenate([present, present.any(axis=1, keepdims=True)], axis=1)
        return present.take(self.owners, axis=1), np.array(which, np.int64)

    def _pack(
        self,
        partials: Partials,
        offsets: Ints,
        frames: list[tuple[int, bytes, bool]],
        compiled: bool,
    ) -> list[bytes]:
        ticks = offsets[1:] - offsets[:-1]
        if ticks.min() < 1 or ticks.max() > self.max_ticks:
            raise ValueError(f"expected from 1 to {self.max_ticks} ticks in each frame")
        coded, which = self._coded([evidence for _, evidence, _ in frames])
        # Floats are compared and sent as their bits, which keeps NaN and the sign of zero.
        words = partials if self.tables else partials.astype("<f4", copy=False).view("<u4")
        changes = np.append((words[:, 1:] != words[:, :-1]).any(axis=0), True).nonzero()[0]
        repeats = np.minimum(changes[changes.searchsorted(offsets[:-1])] - offsets[:-1], ticks - 1)
        repeats *= np.take(coded.any(axis=1), which)
        batch = _batch(offsets, np.zeros_like(offsets), repeats, np.zeros_like(ticks), coded, which)

        if self.tables:
            limits = np.ceil(coded @ np.log2(self.tables.alphabets) * 8192).astype(np.int64)
            room = self._width * (5 * int(offsets[-1]) + 2 * coder.WORST_BYTES * int(ticks.max()))
            body = np.empty(room + len(frames) + 8, np.uint8)
            codes = np.ascontiguousarray(partials.T).astype(np.uint32)
            self._call(coder.encode, compiled, batch, limits, codes, body)
            joined = body[: batch.byte_offsets[-1]].tobytes()
            bodies = [joined[at:end] for at, end in pairwise(batch.byte_offsets.tolist())]
        else:
            columns = [words[mask].T for mask in coded]
            spans = zip(which.tolist(), (offsets[:-1] + repeats).tolist(), offsets[1:], strict=True)
            bodies = [columns[mask][first:stop].tobytes() for mask, first, stop in spans]

        seed, all_present = self.seed, self.all_present
        return [
            seal(
                seed,
                start,
                count,
                mixed * MIXED_RADIX | (HOLDS if holds else 0),
                repeated,
                b"" if evidence == all_present else pack_evidence(evidence),
                body,
            )
            for (start, evidence, holds), count, mixed, repeated, body in zip(
                frames, ticks.tolist(), batch.mixed.tolist(), repeats.tolist(), bodies, strict=True
            )
        ]

    def decode(
        self, payloads: Sequence[bytes], headers: Sequence[Fields], *, compiled: bool = False
    ) -> tuple[Partials, Sequence[int]]:
        """Decode frames that `check` has passed, end to end. Also say whose bodies were sound."""
        starts, stops, sizes, flags, repeats, stated = zip(*headers, strict=True)
        bodies = [
            payload[size - CHECKSUM_BYTES : -CHECKSUM_BYTES]
            for payload, size in zip(payloads, sizes, strict=True)
        ]
        offsets = [0, *accumulate(map(sub, stops, starts))]
        words = np.empty((offsets[-1], self._width), np.uint32 if self.tables else np.float32)
        if any(stated):
            coded, which = self._coded([known or self.all_present for known in stated])
            words[:] = self.silence.T
        else:
            coded, which = self._all_coded, np.zeros(len(bodies), np.int64)

        if self.tables:
            batch = _batch(
                np.array(offsets, np.int64),
                np.array([0, *accumulate(map(len, bodies))], np.int64),
                np.array(repeats, np.int64),
                np.array(flags, np.int64) & MIXED_RADIX,
                coded,
                which,
            )
            verdicts = np.empty(len(headers), np.int64)
            body = np.frombuffer(bytearray().join([*bodies, b"\0"]), np.uint8)
            self._call(coder.decode, compiled, batch, verdicts, words, body)
            sound = verdicts.tolist()
        else:
            columns = [np.flatnonzero(mask) for mask in coded]
            sound = [
                not flag & MIXED_RADIX and _read_floats(body, repeated, columns[mask], words[a:b])
                for body, flag, repeated, mask, (a, b) in zip(
                    bodies, flags, repeats, which.tolist(), pairwise(offsets), strict=True
                )
            ]
        if not all(sound):
            words[~np.repeat(np.array(sound, bool), np.diff(offsets))] = self.silence.T
        return words.T.astype(self.silence.dtype, "C"), sound

    @cached_property
    def _model(self) -> coder.CodingModel:
        assert self.tables
        return self.tables.model()

    @cached_property
    def _plain_model(self) -> coder.CodingModel:
        *small, rows, bounds = self._model
        return coder.CodingModel._make(
            [*(array.tolist() for array in small), rows.data, bounds.data]
        )

    def _call(
        self, kernel: Callable[..., None], compiled: bool, batch: coder.Batch, *arrays: NDArray[Any]
    ) -> None:
        flat = [array.reshape(-1) for array in arrays]
        if compiled:
            from thinwire.operators.frames import compiled_coder

            kernel = getattr(compiled_coder, kernel.__name__)
            kernel(self._model, batch, *flat, compiled_coder.scratch(self._width))
        else:
            plain = coder.Batch._make([*(array.data for array in batch[:-1]), batch.coded.tolist()])
            room = coder.plain_scratch(self._width, len(batch.masks))
            kernel(self._plain_model, plain, *(array.data for array in flat), room)


def _batch(
    tick_offsets: Ints, byte_offsets: Ints, repeats: Ints, mixed: Ints, coded: Bools, which: Ints
) -> coder.Batch:
    masks = which * coded.shape[1]
    return coder.Batch(tick_offsets, byte_offsets, repeats, mixed, masks, coded.reshape(-1))


def _read_floats(body: bytes, repeats: int, columns: Ints, ticks: NDArray[Any]) -> bool:
    sent = len(ticks) - repeats
    if len(body) != 4 * sent * len(columns):
        return False
    values = np.frombuffer(body, "<f4").reshape(sent, len(columns))
    if len(columns) == ticks.shape[1]:
        ticks[repeats:] = values
    else:
        ticks[repeats:, columns] = values
    if repeats:
        ticks[:repeats] = ticks[repeats]
    return True
