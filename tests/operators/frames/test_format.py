import hashlib
import subprocess
import sys
import zlib
from itertools import pairwise

import numpy as np
import pytest

from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.format import (
    MAX_FRAME_BYTES,
    MAX_TICKS,
    FrameFormat,
    frame_id,
    mixed_radix_bytes,
    peek,
)
from thinwire.operators.frames.header import Peeker, pack_evidence, seal
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.interfaces import code_type

SEED = 0xC0FFEE
PRESENT = b"\3"
TODAY = 44_000_000_000
both_ways = pytest.mark.parametrize("compiled", [False, True])


def wander(rng, alphabets, ticks, pace=0.3):
    sizes = np.array(alphabets)[:, None]
    steps = np.rint(rng.laplace(size=(len(sizes), ticks)) * pace * sizes**0.4)
    return (steps.cumsum(axis=1) % sizes).astype(code_type(sizes))


def noise(rng, alphabets, ticks):
    sizes = np.array(alphabets)[:, None]
    return rng.integers(sizes, size=(len(sizes), ticks)).astype(code_type(sizes))


def coded_format(alphabets, owners=None, training=None, seed=SEED):
    if training is None:
        training = wander(np.random.default_rng(0), alphabets, 3000)
    owners = np.array(owners or [0] * len(alphabets))
    tables = learn_tables(training, np.array(alphabets), np.zeros(training.shape[1], bool))
    silence = (np.array(alphabets)[:, None] // 2).astype(training.dtype)
    return FrameFormat(seed, max(owners.max(), 0) + 1, owners, silence, tables)


def float_format(owners):
    silence = np.arange(len(owners), dtype=np.float32)[:, None]
    return FrameFormat(SEED, max(owners) + 1, np.array(owners), silence, None)


def run_of(partials, start=TODAY, evidence=PRESENT, holds=False):
    return Run(start, start + partials.shape[1], partials, evidence, holds)


def body_bytes(payload):
    return len(payload) - peek(payload).header_bytes


def sealed(content):
    return bytes(content) + zlib.crc32(content, SEED).to_bytes(4, "little")


@pytest.mark.parametrize("seed", range(15))
def test_both_coders_write_the_same_bytes_and_read_back_any_run(seed):
    rng = np.random.default_rng(seed)
    alphabets = rng.choice([1, 2, 3, 16, 33, 255, 256, 257, 5000, 3_000_000, 2**32], 6).tolist()
    owners = [0, 0, 1, 2, 4, -1]
    frames = coded_format(alphabets, owners)
    runs = []
    for _ in range(25):
        partials = (noise if rng.random() < 0.3 else wander)(rng, alphabets, rng.integers(1, 200))
        partials[:, : rng.choice([0, 2, 150])] = partials[:, :1]
        evidence = rng.choice([1, 2, 3, 3], 5) if rng.random() < 0.5 else np.full(5, 3)
        sent = np.append(evidence, evidence.max())[owners] == 3
        partials = np.where(sent[:, None], partials, frames.silence)
        start = int(rng.integers(-(2**48), 2**48 - 200)) >> int(rng.integers(48))
        runs.append(run_of(partials, start, bytes(evidence.tolist()), rng.random() < 0.5))
    payloads = frames.pack(runs)
    assert frames.pack(runs, compiled=True) == payloads == [frames.pack([r])[0] for r in runs]
    for compiled in (False, True):
        decoded = frames.unpack(payloads, compiled=compiled)
        np.testing.assert_equal(decoded, runs)
        assert decoded[0].partials.dtype == frames.silence.dtype
    assert [peek(payload)[:2] for payload in payloads] == [run[:2] for run in runs]


@both_ways
def test_a_carry_runs_back_through_many_bytes(compiled):
    # The codes of a body that ends in zeros approach it from below, through bytes of 255.
    frames = coded_format([3, 7], training=np.zeros((2, 500), np.uint8))
    round_numbers = [sealed(bytes([0x41, 0, 60, first])) for first in range(1, 255)]
    runs = [run for run in frames.unpack(round_numbers) if isinstance(run, Run)]
    assert len(runs) > 200
    payloads = frames.pack(runs, compiled=compiled)
    np.testing.assert_equal(frames.unpack(payloads, compiled=compiled), runs)


@both_ways
@pytest.mark.parametrize("floats", [False, True])
def test_a_block_is_cut_into_the_frames_of_its_pieces(floats, compiled):
    frames = float_format([0, 0]) if floats else coded_format([4, 9])
    partials = wander(np.random.default_rng(1), [4, 9], 500, 0.1).astype(frames.silence.dtype)
    bounds = np.array([0, 1, 26, 51, 300, 499, 500])
    pieces = [run_of(partials[:, a:b], TODAY + a) for a, b in pairwise(bounds.tolist())]
    assert frames.pack_block(run_of(partials), bounds, compiled=compiled) == frames.pack(pieces)
    assert frames.pack_block(run_of(partials[:, :0]), np.array([0])) == frames.pack([]) == []


@pytest.mark.parametrize("floats", [False, True])
def test_cuts_coded_together_give_the_frames_of_each_alone(floats):
    frames = float_format([0, 0]) if floats else coded_format([4, 9])
    still = np.ones((2, 7), frames.silence.dtype)
    moving = wander(np.random.default_rng(1), [4, 9], 7).astype(still.dtype)
    framed_runs = [
        (Run(start, start + 7, partials, evidence), np.array([0, 3, 7]))
        for start, partials, evidence in [
            (-9, still, PRESENT),
            (60, still, PRESENT),
            (67, still, b"\2"),
            (TODAY, moving, PRESENT),
        ]
    ]
    assert frames.pack_framed(framed_runs) == [
        it for framed in framed_runs for it in frames.pack_block(*framed)
    ]


def test_remembered_headers_are_those_read_afresh():
    rng = np.random.default_rng(0)
    payloads = [
        seal(SEED, start, ticks, 0, repeats, evidence, rng.bytes(rng.integers(4)))
        for start in (-65, 0, 63, 64, TODAY, TODAY + 1)
        for ticks, repeats in ((1, 0), (200, 0), (200, 130))
        for evidence in (b"", pack_evidence(b"\2\3"))
    ]
    mixed = [payloads[it] for it in rng.integers(len(payloads), size=2000)]
    assert list(Peeker().headers(mixed)) == list(map(peek, mixed))


def test_floats_keep_every_bit_and_leave_out_silent_devices():
    frames = float_format([0, 1, 1])
    values = np.array([[0.0, -0.0, np.nan, np.inf], [1, 1, 2, 3], [5, 5, 6, 1e-45]], np.float32)
    payloads = frames.pack([run_of(values, evidence=known) for known in (b"\3\3", b"\1\3")])
    whole, part = frames.unpack(payloads)
    assert whole.partials.tobytes() == values.tobytes()
    np.testing.assert_array_equal(part.partials, [[0] * 4, *values[1:]])
    assert list(map(body_bytes, payloads)) == [48, 32]


@pytest.mark.parametrize("alphabets", [[91, 71, 84, 43, 30, 174], [256] * 3, [2] * 8, [65_537]])
def test_drift_never_costs_more_than_mixed_radix(alphabets):
    frames, rng = coded_format(alphabets), np.random.default_rng(2)
    for ticks in (1, 1, 1, 2, 25, MAX_TICKS):
        (payload,) = frames.pack([run_of(noise(rng, alphabets, ticks))], compiled=True)
        assert body_bytes(payload) <= ticks * mixed_radix_bytes(np.array(alphabets))
        assert body_bytes(payload) <= ticks * (np.log2(alphabets) + 0.002).sum() / 8 + 1


def test_mixed_radix_counts_whole_bytes_of_any_width():
    cases = {(): 0, (1,): 0, (256,): 1, (257,): 2, (16, 16, 2): 2, (2**32,) * 3: 12}
    assert {key: mixed_radix_bytes(np.array(key, np.int64)) for key in cases} == cases


@pytest.mark.parametrize("frames", [coded_format([200, 90]), float_format([0, 0])])
def test_a_long_unchanged_stretch_costs_next_to_nothing(frames):
    partials = np.array([[7] * 4000 + [8], [9] * 4001], frames.silence.dtype)
    long, short = frames.pack([run_of(partials), run_of(partials[:, -2:])])
    assert len(long) <= len(short) + 3
    np.testing.assert_array_equal(frames.unpack([long])[0].partials, partials)


@pytest.mark.parametrize("frames", [coded_format([200, 90]), float_format([0, 0])])
def test_a_device_header_takes_12_bytes_and_at_most_16(frames):
    varied = np.arange(50).reshape(2, 25).astype(frames.silence.dtype)
    still = varied[:, :1].repeat(MAX_TICKS, axis=1)
    still[:, -1] += 1
    usual, longest, absent = frames.pack(
        [run_of(varied), run_of(still, -(2**48)), run_of(still, 2**48 - MAX_TICKS, b"\2")]
    )
    assert peek(usual).header_bytes == 12
    assert peek(longest).header_bytes == 16
    assert len(absent) == peek(absent).header_bytes <= 16
    assert (frames.unpack([absent])[0].partials == frames.silence).all()


def test_wide_partials_get_fewer_ticks_a_frame():
    frames = float_format([0] * 400)
    values = np.random.default_rng(3).random((400, frames.max_ticks + 1), np.float32)
    assert MAX_FRAME_BYTES * 0.95 < len(frames.pack([run_of(values[:, 1:])])[0]) < MAX_FRAME_BYTES
    with pytest.raises(ValueError, match="ticks in each frame"):
        frames.pack([run_of(values)])
    (boast,) = frames.unpack([sealed(b"\x48\0\x80\x20\2")])
    assert boast.cause == "malformed"


@both_ways
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partials": np.array([[4, 0]], np.uint8)}, "alphabet"),
        ({"partials": np.zeros((1, 2), np.float32)}, "codes"),
        ({"partials": np.zeros((2, 2), np.uint8)}, "shape"),
        ({"stop": 0, "partials": np.zeros((1, 0), np.uint8)}, "ticks in each frame"),
        ({"start": 2**48 - 1, "stop": 2**48 + 1}, "within"),
        ({"evidence": b"\0"}, "assumed"),
        ({"evidence": b"\3\3"}, "1 devices"),
    ],
)
def test_a_run_that_no_frame_can_carry_is_refused(change, message, compiled):
    run = run_of(np.zeros((1, 2), np.uint8), 0)._replace(**change)
    with pytest.raises(ValueError, match=message):
        coded_format([4]).pack([run], compiled=compiled)


def test_each_bad_frame_gets_its_cause_and_spoils_no_other():
    frames = coded_format([20, 20])
    run = run_of(wander(np.random.default_rng(4), [20, 20], 25))
    (good,) = frames.pack([run])
    bad = {
        b"": "malformed",
        b"\x80" + good[1:]: "version",
        sealed(b"\x30" + good[1:-4]): "version",
        good[:-1]: "checksum",
        coded_format([20, 20], seed=1).pack([run])[0]: "checksum",
        sealed(good[:-4] + b"\1" * 9): "malformed",
        sealed(b"\x40\0\0"): "malformed",
        sealed(b"\x40\0\x81\x20"): "malformed",
        sealed(b"\x44\0\5\5"): "malformed",
        sealed(b"\x48\0\1\x0f"): "malformed",
        sealed(b"\x48\0\1\0"): "malformed",
        sealed(b"\x40" + b"\xff" * 7 + b"\1\1"): "malformed",
        sealed(b"\x40\xfe" + b"\xff" * 5 + b"\x7f\2"): "malformed",
    }
    results = frames.unpack([payload for spoilt in bad for payload in (spoilt, good)])
    assert [fault.cause for fault in results[::2]] == list(bad.values())
    np.testing.assert_equal(results[1::2], [run] * len(bad))


def test_every_flipped_bit_is_noticed():
    frames = coded_format([20, 20])
    (good,) = frames.pack([run_of(wander(np.random.default_rng(5), [20, 20], 25))])
    number = int.from_bytes(good)
    flipped = [(number ^ 1 << bit).to_bytes(len(good)) for bit in range(8 * len(good))]
    assert all(isinstance(result, BadData) for result in frames.unpack(flipped))


@pytest.mark.parametrize("alphabets", [[1, 2, 37], [130, 300, 2**32 - 5], None])
def test_no_bytes_with_a_valid_checksum_crash_the_decoder_or_leave_an_alphabet(alphabets):
    rng = np.random.default_rng(6)
    frames = coded_format(alphabets, [0, 1, -1]) if alphabets else float_format([0, 1, -1])
    payloads = []
    for _ in range(1500):
        partials = wander(rng, alphabets or [9] * 3, rng.integers(1, 12))
        run = run_of(
            partials.astype(frames.silence.dtype), 9, bytes(rng.choice([1, 3], 2).tolist())
        )
        content = bytearray(frames.pack([run], compiled=True)[0][:-4])
        for at in rng.integers(len(content), size=rng.integers(1, 4)):
            content[at] = rng.choice([0, 255, rng.integers(256), 64 + rng.integers(16)])
        framed = content[: rng.integers(len(content) * 2)] + rng.bytes(rng.choice([0, 0, 3]))
        payloads.append(sealed(framed))
    runs = 0
    results = frames.unpack(payloads), frames.unpack(payloads, compiled=True)
    for plain, compiled in zip(*results, strict=True):
        if isinstance(plain, BadData):
            assert plain.cause == compiled.cause != "checksum"
            continue
        runs += 1
        np.testing.assert_equal(plain, compiled)
        assert 0 < plain.stop - plain.start == plain.partials.shape[1] <= MAX_TICKS
        assert len(plain.evidence) == 2
        assert not alphabets or (plain.partials.max(axis=1) < alphabets).all()
    assert 50 < runs < 1400


def test_peek_raises_only_bad_data():
    rng, causes = np.random.default_rng(7), set()
    for _ in range(5000):
        payload = bytes([rng.integers(60, 84)]) + rng.bytes(rng.integers(16))
        try:
            assert peek(payload).header_bytes <= len(payload)
        except BadData as fault:
            causes.add(fault.cause)
    assert causes == {"version", "malformed"}


def test_a_frame_is_known_by_the_start_of_its_digest():
    assert frame_id(b"frame").hex() == hashlib.sha256(b"frame").hexdigest()[:12]


def test_a_device_codes_frames_without_loading_numba():
    script = """
import sys, numpy as np
from thinwire.operators import blocks
from thinwire.operators.frames import format, tables
from thinwire.operators.models import trees
codes = np.zeros((1, 3), np.uint8)
learnt = tables.learn_tables(codes, np.array([2]), np.zeros(3, bool))
coded = format.FrameFormat(0, 1, np.array([0]), codes[:, :1], learnt)
(run,) = coded.unpack(coded.pack([blocks.Run(0, 3, codes, bytes([3]))]))
print(run.stop, "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"3", b"False"]


@pytest.mark.parametrize("seed", range(12))
def test_a_lone_tick_gives_the_bytes_that_it_does_among_others(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 3, 17, 255, 256, 257, 1000, 4096, 4097 if seed == 1 else 9]
    alphabets = rng.choice(sizes, rng.choice([1, 2, 5, 30])).tolist() + sizes[-1:]
    frames = coded_format(alphabets) if seed else float_format([0] * len(alphabets))
    frames.channels = 3
    extremes = np.array([[0, size - 1] for size in alphabets], np.uint16)
    codes = np.hstack([wander(rng, alphabets, 300), noise(rng, alphabets, 300), extremes])
    runs = [
        run_of(column[:, None], at - 9, holds=at % 2 == 0)._replace(
            era=at % 3, lacking=rng.random((3, 1)) < 0.3 if at % 5 == 0 else None
        )
        for at, column in enumerate(codes.T.astype(frames.silence.dtype))
    ]
    together = frames.pack(runs)
    assert [frames.pack([run])[0] for run in runs] == together
    assert [frames.pack_block(run, np.array([0, 1]))[0] for run in runs] == together


def test_a_lone_code_outside_its_alphabet_is_refused():
    with pytest.raises(ValueError, match="outside its column's alphabet"):
        coded_format([5, 5]).pack([run_of(np.array([[1], [5]], np.uint8))])
