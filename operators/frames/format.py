"""Frames: runs of partials as bytes, and back. docs/formats/frames.md specifies the format."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from operator import sub
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Evidence, Ints, Partials, Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames import coder
from thinwire.operators.frames.curves.coder import CurveModel
from thinwire.operators.frames.curves.model import Curves
from thinwire.operators.frames.extension import (
    ERA_LIMIT,
    LACKING,
    as_bools,
    pack_extension,
    read_extension,
)
from thinwire.operators.frames.header import (
    CHECKSUM_BYTES,
    HOLDS,
    MAX_EVIDENCE_BYTES,
    MAX_TICKS,
    MIXED_RADIX,
    SKIPS,
    TICK_LIMIT,
    Fields,
    Header,
    era_of,
    extension_at,
    frame_id,
    is_sealed,
    pack_evidence,
    peek,
    read_header,
    seal,
)
from thinwire.operators.frames.one_tick import OneTickCoder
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

_IN_FRAMES = bytes(Evidence)
_PREVIEW = bytes([Evidence.SILENT])
"""After the evidence of all devices, this says that `ABSENT` stands for `ASSUMED`."""
_TO_PREVIEW = bytes.maketrans(
    bytes([Evidence.ASSUMED, Evidence.ABSENT]), bytes([Evidence.ABSENT, Evidence.SILENT])
)
_FROM_PREVIEW = bytes.maketrans(bytes([Evidence.ABSENT]), bytes([Evidence.ASSUMED]))
_run: Callable[[tuple[Any, ...]], Run] = partial(tuple.__new__, Run)
"""Makes a `Run` in half the time of its constructor."""
_GAPS = LACKING | SKIPS
_Outline: TypeAlias = tuple[int, int, int, bytes, bytes]
"""What is known of a frame before it is coded: start, ticks, flags, evidence and extension."""


def mixed_radix_bytes(alphabets: Ints) -> int:
    """Return the size of one tick's codes as a single number, which is the baseline to beat."""
    return ((math.prod(alphabets.tolist()) - 1).bit_length() + 7) // 8


class FrameFormat:
    """How one node's frames are written and read.

    `owners` has, for each column, the index of the one device behind it, or -1. `silence` is the
    (width, 1) partial that stands in for columns left out. Without `tables`, columns are float32.
    `channels` is how many channels the node's devices could lack.
    With `compiled`, a method loads numba and is far faster; the bytes are the same.
    """

    def __init__(
        self,
        seed: int,
        devices: int,
        owners: Ints,
        silence: Partials,
        tables: Tables | Curves | None,
        channels: int = 0,
    ) -> None:
        self.seed = seed
        self.devices = devices
        self.owners = owners
        self.silence = silence
        self.tables = tables
        self.channels = channels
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
        if len(runs) == 1 and (frame := self._pack_one_tick(runs[0])):
            return [frame]
        for run in runs:
            if run.stop <= run.start:
                raise ValueError(f"expected from 1 to {self.max_ticks} ticks in each frame")
        return self.pack_framed([(it, (0, it.stop - it.start)) for it in runs], compiled=compiled)

    def pack_block(self, run: Run, bounds: Ints, *, compiled: bool = False) -> list[bytes]:
        """Return the frames of a long run cut at `bounds`, which rise from 0 to its length."""
        return self.pack_framed([(run, bounds)], compiled=compiled)

    def pack_framed(
        self, framed_runs: Sequence[tuple[Run, Ints | Sequence[int]]], *, compiled: bool = False
    ) -> list[bytes]:
        """Return the frames of several runs, each with its bounds, from one call of the coder.

        A frame leaves out skipped ticks at its ends, and is not made if it has no others.
        """
        if len(framed_runs) == 1:
            ((run, bounds),) = framed_runs
            if len(bounds) == 2 and [*bounds] == [0, 1] and (frame := self._pack_one_tick(run)):
                return [frame]
        offsets, blocks = [0], []
        outlines: list[_Outline] = []
        for run, bounds in framed_runs:
            self._check(run)
            start, stop, partials, evidence, holds, era, lacking, skipped = run
            start, own = int(start), np.asarray(bounds).tolist()
            if not own or own[0] or own[-1] != stop - start:
                raise ValueError(f"expected bounds from 0 to {stop - start}")
            if not all(0 < end - at <= self.max_ticks for at, end in pairwise(own)):
                raise ValueError(f"expected from 1 to {self.max_ticks} ticks in each frame")
            if lacking is None and skipped is None:
                flags, fields = pack_extension(era, None, None)
                flags |= HOLDS if holds else 0
                outlines += [
                    (start + at, end - at, flags, evidence, fields) for at, end in pairwise(own)
                ]
            else:
                partials, own = _outline_gaps(run, own, outlines)
            before = offsets[-1]
            offsets += [before + bound for bound in own[1:]]
            blocks.append(partials)
        if not outlines:
            return []
        partials = np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        return self._pack(partials, np.array(offsets, np.int64), outlines, compiled)

    def check(self, payload: bytes) -> Fields:
        """Return a frame's header, or raise `BadData` unless it is sound and this node's."""
        # Nodes cut frames at the same ticks, so a header is often the one before over again.
        head, header = self._last
        if payload.startswith(head) and len(payload) >= header[2] and is_sealed(payload, self.seed):
            return header
        start, stop, header_bytes, _, _, evidence = header = read_header(
            payload, self.seed, self.channels
        )
        if stop - start > self.max_ticks:
            raise BadData("malformed", f"expected at most {self.max_ticks} ticks in a frame")
        if self.devices > 1 and evidence and evidence[self.devices :] == _PREVIEW:
            evidence = evidence[:-1].translate(_FROM_PREVIEW)
            header = (*header[:5], evidence)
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
            known, holds = evidence or self.all_present, flags & HOLDS > 0
            gaps = self.gaps(payloads[place], header) if flags & _GAPS else (None, None)
            run = _run((start, stop, own, known, holds, era_of(flags), *gaps))
            results[place] = run if fits else BadData("malformed", MISFIT)
        return results

    def gaps(self, payload: bytes, header: Fields) -> tuple[Bools | None, Bools | None]:
        """Return the `lacking` and `skipped` of the run in a frame that `check` has passed."""
        if not header[3] & _GAPS:
            return None, None
        ticks = header[1] - header[0]
        _, marked, entries, _ = read_extension(payload, extension_at(payload), header[3], ticks)
        skipped = as_bools(marked, ticks) if marked else None
        if not entries:
            return None, skipped
        lacking, carried = np.zeros((self.channels, ticks), bool), ticks - marked.bit_count()
        where = slice(None) if skipped is None else ~skipped
        for channel, lacked in entries:
            lacking[channel, where] = as_bools(lacked, carried)
        return lacking, skipped

    def _check(self, run: Run) -> None:
        if run.partials.shape != (shape := (self._width, run.stop - run.start)):
            raise ValueError(f"expected partials of shape {shape}, got {run.partials.shape}")
        if self.tables and run.partials.dtype.kind not in "ui":
            raise ValueError(f"expected partials that are codes, got {run.partials.dtype}")
        if not -TICK_LIMIT <= run.start <= run.stop <= TICK_LIMIT:
            raise ValueError(f"expected ticks within 2**48 of zero, got {run.start}")
        if len(run.evidence) != self.devices or run.evidence.translate(None, _IN_FRAMES):
            raise ValueError(f"expected evidence of {self.devices} devices")
        if self.devices == 1 and Evidence.ASSUMED in run.evidence:
            raise ValueError("expected a lone device's evidence, with none assumed")
        if not 0 <= run.era < ERA_LIMIT:
            raise ValueError(f"expected an era below {ERA_LIMIT}, got {run.era}")
        if run.lacking is not None and len(run.lacking) != self.channels:
            raise ValueError(f"expected {self.channels} channels, got {len(run.lacking)}")

    def _coded(self, evidence: list[bytes]) -> tuple[Bools, Ints]:
        """Return the distinct sets of columns that frames carry, and which each frame has."""
        distinct: dict[bytes, int] = {}
        which = [distinct.setdefault(known, len(distinct)) for known in evidence]
        states = np.frombuffer(b"".join(distinct), np.uint8)
        present = (states == Evidence.PRESENT.value) | (states == Evidence.ASSUMED.value)
        present = present.reshape(len(distinct), self.devices)
        # An owner of -1 finds the extra last column.
        present = np.concatenate([present, present.any(axis=1, keepdims=True)], axis=1)
        return present.take(self.owners, axis=1), np.array(which, np.int64)

    def _pack_one_tick(self, run: Run) -> bytes | None:
        """Return the frame of one sound tick with every device present, and otherwise None."""
        start, stop, partials, evidence, holds, era, lacking, skipped = run
        if (
            stop - start != 1
            or evidence != self.all_present
            or skipped is not None
            or partials.shape != (self._width, 1)
            or not -TICK_LIMIT <= start < TICK_LIMIT
        ):
            return None
        flags, fields = 0, b""
        if era or lacking is not None:
            self._check(run)
            flags, fields = pack_extension(era, None, lacking)
        if self.tables is None:
            body, mixed = partials.astype("<f4", copy=False).tobytes(), False
        elif (quick := self._one_tick_coder) and (kind := partials.dtype.char) in "BH":
            codes = partials.tobytes() if kind == "B" else tuple(partials.ravel().tolist())
            body, mixed = quick.encode(codes)
        else:
            return None
        flags |= mixed * MIXED_RADIX | holds * HOLDS
        return seal(self.seed, int(start), 1, flags, 0, b"", fields + body)

    def _pack(
        self,
        partials: Partials,
        offsets: Ints,
        outlines: list[_Outline],
        compiled: bool,
    ) -> list[bytes]:
        ticks = offsets[1:] - offsets[:-1]
        coded, which = self._coded([outline[3] for outline in outlines])
        # Floats are compared and sent as their bits, which keeps NaN and the sign of zero.
        words = partials if self.tables else partials.astype("<f4", copy=False).view("<u4")
        changes = np.append((words[:, 1:] != words[:, :-1]).any(axis=0), True).nonzero()[0]
        repeats = np.minimum(changes[changes.searchsorted(offsets[:-1])] - offsets[:-1], ticks - 1)
        repeats *= np.take(coded.any(axis=1), which)
        batch = _batch(offsets, np.zeros_like(offsets), repeats, np.zeros_like(ticks), coded, which)

        if self.tables:
            limits = mixed_sizes(coded, self.tables)
            room = self._width * (5 * int(offsets[-1]) + 2 * coder.WORST_BYTES * int(ticks.max()))
            body = np.empty(room + len(outlines) + 8, np.uint8)
            codes = np.ascontiguousarray(partials.T).astype(np.uint32)
            self._call(self.tables.kernels[0], compiled, batch, limits, codes, body)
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
                flags | mixed * MIXED_RADIX,
                repeated,
                b"" if evidence == all_present else _written(evidence),
                fields + body,
            )
            for (start, count, flags, evidence, fields), mixed, repeated, body in zip(
                outlines, batch.mixed.tolist(), repeats.tolist(), bodies, strict=True
            )
        ]

    def decode(
        self, payloads: Sequence[bytes], headers: Sequence[Fields], *, compiled: bool = False
    ) -> tuple[Partials, Sequence[int]]:
        """Decode frames that `check` has passed, end to end. Also say whose bodies were sound.

        Skipped ticks decode to silence.
        """
        starts, stops, sizes, flags, repeats, stated = zip(*headers, strict=True)
        bodies = [
            payload[size - CHECKSUM_BYTES : -CHECKSUM_BYTES]
            for payload, size in zip(payloads, sizes, strict=True)
        ]
        offsets, carried = [0, *accumulate(map(sub, stops, starts))], None
        if max(flags) >= SKIPS and any(flag & SKIPS for flag in flags):
            carried = np.ones(offsets[-1], bool)
            for payload, header, at in zip(payloads, headers, offsets, strict=False):
                if header[3] & SKIPS and (skipped := self.gaps(payload, header)[1]) is not None:
                    carried[at : at + len(skipped)] = ~skipped
            offsets = np.append(0, carried.cumsum())[offsets].tolist()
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
            self._call(self.tables.kernels[1], compiled, batch, verdicts, words, body)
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
        if carried is None:
            return words.T.astype(self.silence.dtype, "C"), sound
        partials = self.silence.repeat(len(carried), axis=1)
        partials[:, carried] = words.T
        return partials, sound

    @cached_property
    def _model(self) -> coder.CodingModel | CurveModel:
        assert self.tables
        return self.tables.model()

    @cached_property
    def _plain_model(self) -> coder.CodingModel | CurveModel:
        *small, rows, bounds = self._model
        flats = [*(array.tolist() for array in small), rows.data, bounds.data]
        return type(self._model)(*flats)

    @cached_property
    def _one_tick_coder(self) -> OneTickCoder | None:
        assert self.tables
        model = self._plain_model
        if isinstance(model, CurveModel) or not OneTickCoder.serves(model):
            return None
        return OneTickCoder(model, mixed_sizes(self._all_coded, self.tables).item())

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


def _outline_gaps(
    run: Run, bounds: list[int], outlines: list[_Outline]
) -> tuple[Partials, list[int]]:
    """Add the frames of a run with gaps, and return the ticks that they carry, and their bounds."""
    start, stop, partials, evidence, holds, era, lacking, skipped = run
    places = np.arange(stop - start)
    if lacking is not None:
        lacking = run.lacked(len(lacking))
    if skipped is not None:
        places = places[~skipped]
        partials, lacking = partials[:, places], None if lacking is None else lacking[:, places]
    cuts = places.searchsorted(bounds).tolist()
    for (at, end), bound in zip(pairwise(cuts), bounds[1:], strict=True):
        if at == end:
            continue
        first, last = places.item(at), places.item(end - 1) + 1
        flags, fields = pack_extension(
            era,
            None if skipped is None else skipped[first:last],
            None if lacking is None else lacking[:, at:end],
        )
        # A partial does not go on into a tick that was skipped.
        flags |= HOLDS if holds and last == bound else 0
        outlines.append((int(start) + first, last - first, flags, evidence, fields))
    return partials, list(dict.fromkeys(cuts))


def mixed_sizes(coded: Bools, tables: Tables | Curves) -> Ints:
    """Return the `limits` that the coder takes."""
    sizes: Ints = np.ceil(coded @ np.log2(tables.alphabets) * 8192).astype(np.int64)
    return sizes


def _written(evidence: bytes) -> bytes:
    is_preview = Evidence.ASSUMED in evidence
    return pack_evidence(evidence.translate(_TO_PREVIEW) + _PREVIEW if is_preview else evidence)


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
