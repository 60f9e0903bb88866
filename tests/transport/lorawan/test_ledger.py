import random
from contextlib import suppress

import numpy as np
import pytest

from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.format import FrameFormat, frame_id, peek
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.frames.varints import read_varint
from thinwire.transport.lorawan.ledger import Ledger
from thinwire.transport.lorawan.messages import Hello, Message, restore, shorten, write_hello

SEED, FIRST = 0xC0FFEE, 56_802_240
CODES = np.random.default_rng(0).integers(-1, 2, (2, 500)).cumsum(axis=1).astype(np.uint8) % 16
TABLES = learn_tables(CODES, np.array([16, 16]), np.zeros(500, bool))


def frame_of(start, ticks=20, seed=SEED, partials=None, evidence=b"\3", **more):
    frames = FrameFormat(seed, 1, np.zeros(2, int), CODES[:, :1] * 0, TABLES, 2)
    partials = CODES[:, :ticks] if partials is None else partials
    return frames.pack([Run(start, start + ticks, partials, evidence, **more)])[0]


def greeted(**hello):
    ledger = Ledger()
    assert ledger.take(write_hello(Hello(SEED, FIRST, **hello))) is None
    return ledger


def lengths_in(receipt):
    lengths, at = [], 4
    while at < len(receipt.payload):
        length, at = read_varint(receipt.payload, at, 7)
        lengths.append(length)
    return lengths


@pytest.mark.parametrize("seed", range(60))
def test_every_frame_comes_back_byte_for_byte(seed):
    rng = np.random.default_rng(seed)
    ticks, is_long, gap = int(rng.choice([1, 2, 20, 64, 65, 400])), seed % 2, seed % 3 * 5000
    partials = CODES[:, np.maximum(np.arange(ticks), rng.choice([0, ticks // 2, ticks]))]
    skipped = (rng.random(ticks) < 0.2) & (np.arange(ticks) % max(ticks - 1, 1) > 0)
    frame = frame_of(
        FIRST + int(rng.integers(-16_384, 49_152)) * (200 if is_long else 1),
        ticks,
        partials=partials,
        evidence=b"\2" if seed % 7 == 0 else b"\3",
        holds=bool(rng.integers(2)),
        era=int(rng.choice([0, 0, 3])),
        lacking=rng.random((2, ticks)) < rng.choice([0, 0, 0.3, 1]),
        skipped=skipped if seed % 5 == 0 else None,
    )
    uplink = shorten(frame, SEED, long=is_long, gap=gap)
    assert restore(uplink, Hello(SEED, FIRST)) == (frame, gap)


@pytest.mark.parametrize("partials", [CODES[:, :64], CODES[:, :1].repeat(64, axis=1)])
def test_a_steady_header_has_four_bytes(partials):
    frame = frame_of(FIRST, 64, partials=partials)
    assert len(shorten(frame, SEED).payload) == 4 + len(frame) - peek(frame).header_bytes


def test_frames_of_another_bundle_are_refused_even_where_their_short_check_would_pass():
    ledger = greeted()
    frames = [frame_of(FIRST + at, seed=at) for at in range(1, 1500)]
    uplinks = [shorten(frame, seed, long=seed == 1) for seed, frame in enumerate(frames, 1)]
    lucky = 0
    for uplink in uplinks:
        with pytest.raises(BadData):
            ledger.take(uplink)
        with suppress(BadData):
            lucky += bool(restore(uplink, Hello(SEED, FIRST)))
    assert lucky
    assert ledger.receipt().port == 193


@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_receipt_calls_safe_exactly_the_ticks_that_were_settled_or_are_gaps(seed, is_tight):
    rng, ledger, safe = random.Random(seed), greeted(is_tight=is_tight), set()
    for _ in range(40):
        start, ticks, gap = rng.randrange(-30, 900), rng.randrange(1, 25), rng.choice([0, 0, 9])
        frame = ledger.take(shorten(frame_of(FIRST + start, ticks), SEED, gap=gap))
        if rng.random() < 0.8:
            ledger.settle(frame_id(frame))
            safe.update(range(start - gap, start + ticks))
    ledger.take(write_hello(Hello(SEED, FIRST + (base := rng.randrange(200)), 0, is_tight)))
    receipt = ledger.receipt()
    told = [at % 2 == 0 for at, length in enumerate(lengths_in(receipt)) for _ in range(length)]
    assert told == [base + at in safe for at in range(len(told))]
    assert len(receipt.payload) in (10, 11) if is_tight else base + len(told) == max(safe) + 1


@pytest.mark.parametrize("hello", [Hello(1, FIRST), Hello(SEED, FIRST, 1), Hello(SEED, FIRST - 1)])
def test_other_firmware_or_ticks_that_go_back_make_nothing_safe(hello):
    ledger = greeted()
    ledger.settle(frame_id(ledger.take(shorten(frame_of(FIRST), SEED))))
    ledger.take(write_hello(hello))
    assert lengths_in(ledger.receipt()) == [0]


def test_a_receipt_is_urgent_after_a_restart_and_again_once_its_effect_can_show():
    ledger, urgent = Ledger(), []
    for uplink in [shorten(frame_of(FIRST), SEED)] * 3 + [write_hello(Hello(SEED, FIRST))] * 4:
        with suppress(BadData):
            ledger.take(uplink)
        urgent.append(bool(ledger.is_urgent and ledger.receipt()))
    assert urgent == [True, False, True, False, True, False, False]


@pytest.mark.parametrize("tick", [0, FIRST])
def test_noise_is_refused_as_bad_data_and_never_makes_a_tick_safe(tick):
    rng, ledger = random.Random(tick), Ledger()
    for _ in range(5000):
        ledger.take(write_hello(Hello(SEED, tick)))
        with suppress(BadData):
            ledger.take(Message(rng.randrange(64, 192), rng.randbytes(rng.randrange(12))))
    assert lengths_in(ledger.receipt()) == [0]
