"""Eras, skipped ticks and lacking channels, through frames and back."""

import numpy as np
import pytest

from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.budget import recut
from thinwire.operators.frames.format import FrameFormat, peek
from thinwire.operators.frames.header import generation_of, is_extended, seal, with_generation
from thinwire.operators.frames.tables import learn_tables

CHANNELS = 20
PRESENT = b"\3"


def frame_format(coded):
    codes = np.random.default_rng(0).integers(7, size=(2, 200))
    tables = learn_tables(codes, np.array([7, 300]), np.arange(200) % 25 == 0) if coded else None
    silence = np.zeros((2, 1), np.uint16 if coded else np.float32)
    return FrameFormat(5, 1, np.zeros(2, np.int64), silence, tables, CHANNELS)


def random_run(rng, frames):
    ticks, start = int(rng.choice([1, 2, 9, 25, 300])), int(rng.integers(-500, 10**10))
    partials = rng.integers(rng.choice([1, 7]), size=(2, ticks)).astype(frames.silence.dtype)
    lacking = rng.random((CHANNELS, ticks)) < rng.choice([0, 0, 0, 0.02, 0.5, 1], (CHANNELS, 1))
    lacking[4] = lacking[3]
    skipped = rng.random(ticks) < rng.choice([0.02, 0.5])
    skipped[[0, -1]] = False
    return Run(
        start,
        start + ticks,
        partials,
        PRESENT,
        bool(rng.integers(2)),
        int(rng.choice([0, 1, 40, 2**26 - 1])),
        lacking if rng.integers(3) else None,
        skipped if rng.integers(3) else None,
    )


def told(runs):
    """What runs say of each tick."""
    return {
        piece.start + at: (
            piece.partials[:, at].tolist(),
            piece.evidence,
            piece.era,
            [] if piece.lacking is None else np.flatnonzero(piece.lacking[:, at]).tolist(),
        )
        for run in runs
        for piece in run.pieces()
        for at in range(piece.stop - piece.start)
    }


@pytest.mark.parametrize("coded", [False, True])
def test_every_tick_comes_back_however_it_is_cut(coded):
    rng, frames = np.random.default_rng(0), frame_format(coded)
    runs = [random_run(rng, frames) for _ in range(120)]
    payloads = frames.pack(runs)
    for run, payload, back in zip(runs, payloads, frames.unpack(payloads), strict=True):
        assert told([back]) == told([run])
        assert (back.holds, peek(payload).era) == (run.holds, run.era)
        ticks = run.stop - run.start
        bounds = np.unique([0, *rng.integers(ticks, size=6), ticks])
        assert told(frames.unpack(frames.pack_block(run, bounds))) == told([run])


def test_only_what_is_there_costs_bytes():
    frames = frame_format(True)
    run = Run(1000, 1025, np.ones((2, 25), np.uint16), PRESENT)
    nothing, dead, flickers = np.zeros((3, CHANNELS, 25), bool)
    dead[9], flickers[9, ::3] = True, True
    plain, same, *others = frames.pack(
        [
            run,
            run._replace(lacking=nothing, skipped=nothing[0]),
            run._replace(era=1),
            run._replace(lacking=dead),
            run._replace(lacking=dead[:, :1]),
            run._replace(lacking=flickers),
            run._replace(skipped=np.arange(25) == 7),
        ]
    )
    assert same == plain
    assert [len(it) - len(plain) for it in others] == [1, 1, 1, 5, 3]
    assert not any(map(is_extended, [plain, with_generation(3, plain), b"", b"\xff\x10"]))
    assert all(is_extended(it) and is_extended(with_generation(3, it)) for it in others)


@pytest.mark.parametrize(
    ("flags", "fields", "cause"),
    [
        (0x20, "01", "version"),
        (0x20, "03 01", "malformed"),
        (0x20, "03 10", "malformed"),
        (0x20, "02 03 7e", "malformed"),
        (0x10, "a0 01", "malformed"),
        (0x10, "02", "malformed"),
        (0x10, "06 00", "malformed"),
    ],
)
def test_senseless_fields_are_refused(flags, fields, cause):
    with pytest.raises(BadData) as refused:
        frame_format(True).check(seal(5, 0, 4, flags, 0, b"", bytes.fromhex(fields)))
    assert refused.value.cause == cause


def test_no_bytes_in_the_fields_crash_the_reader():
    rng, frames = np.random.default_rng(1), frame_format(True)
    payloads = [
        seal(5, 0, rng.integers(1, 20), rng.integers(1, 4) << 4, 0, b"", rng.bytes(rng.integers(7)))
        for _ in range(3000)
    ]
    assert {type(it) for it in frames.unpack(payloads)} == {Run, BadData}


@pytest.mark.parametrize("coded", [False, True])
def test_a_frame_cut_to_a_budget_says_the_same(coded):
    rng, frames = np.random.default_rng(2), frame_format(coded)
    for _ in range(40):
        run, generation = random_run(rng, frames), int(rng.choice([0, 7]))
        payload = with_generation(generation, frames.pack([run])[0])
        budget = int(rng.choice([51, 115, 242]))
        pieces = recut(frames, payload, budget)
        generations, bare = zip(*map(generation_of, pieces), strict=True)
        back = frames.unpack(bare)
        assert max(map(len, pieces)) <= budget
        assert set(generations) == {generation}
        assert told(back) == told([run])
        assert [it.holds for it in back] == [False] * (len(back) - 1) + [run.holds]
        assert len(payload) > budget or pieces == [payload]


def test_a_budget_is_filled_and_one_that_no_tick_fits_is_refused():
    frames = frame_format(False)
    (payload,) = frames.pack([Run(0, 50, np.arange(100, dtype=np.float32).reshape(2, 50), PRESENT)])
    assert [len(it) for it in recut(frames, payload, 7 + 8 * 12)] == [103] * 4 + [23]
    with pytest.raises(BadData, match=r"one tick takes 15 bytes, and .* at most 14"):
        recut(frames, payload, 14)
    with pytest.raises(BadData, match="damaged"):
        recut(frames, payload[:-1], 100)
