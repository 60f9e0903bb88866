from dataclasses import replace

import numpy as np
import pytest

from thinwire.operators.blocks import Run
from thinwire.operators.frames.format import FrameFormat, peek
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.interfaces import code_type


def learn(codes, alphabets):
    return learn_tables(codes, np.array(alphabets), np.zeros(codes.shape[1], bool))


def body_bits_a_tick(tables, codes, frame_ticks=25):
    """Code and decode `codes`, and return what they cost."""
    width, ticks = codes.shape
    frames = FrameFormat(0, 1, np.zeros(width, int), codes[:, :1] * 0, tables)
    bounds = np.arange(0, ticks + 1, frame_ticks)
    payloads = frames.pack_block(Run(0, ticks, codes, b"\3"), bounds, compiled=True)
    runs = frames.unpack(payloads, compiled=True)
    np.testing.assert_array_equal(np.hstack([run.partials for run in runs]), codes)
    return 8 * sum(len(payload) - peek(payload).header_bytes for payload in payloads) / ticks


@pytest.mark.parametrize("ticks", [0, 1, 2, 300])
@pytest.mark.parametrize("alphabet", [1, 2, 3, 32, 33, 256, 257, 5_000_000, 2**32])
def test_every_code_stays_codable_whatever_was_seen(alphabet, ticks):
    kind = code_type(np.array([alphabet]))
    tables = learn(np.zeros((2, ticks), kind), [alphabet] * 2)
    # Rare enough that the tables still beat mixed radix, and so are what is used.
    codes = np.zeros((2, 2000), kind)
    extremes = np.array([alphabet - 1, alphabet // 2, (alphabet - 1) // 2, alphabet // 3])
    codes[0, ::49] = np.resize(extremes, 41)
    assert body_bits_a_tick(tables, codes, 100) <= 2 * np.log2(alphabet) + 0.1


@pytest.mark.parametrize("chance", [0.0005, 0.005, 0.05])
def test_bits_that_rarely_change_cost_their_entropy_and_under_a_byte_a_frame(chance):
    flips = np.random.default_rng(0).random((6, 100_000)) < chance
    codes = (flips.cumsum(axis=1) % 2).astype(np.uint8)
    entropy = -(chance * np.log2(chance) + (1 - chance) * np.log2(1 - chance))
    spent = body_bits_a_tick(learn(codes[:, :75_000], [2] * 6), codes[:, 75_000:])
    assert 25 * spent < 6 * (1 + 24 * entropy) + 8


def test_small_steps_in_a_huge_alphabet_are_cheap():
    steps = np.random.default_rng(1).integers(-8, 8, (1, 20_000))
    codes = (2_000_000 + steps.cumsum(axis=1)).astype(np.uint32)
    assert body_bits_a_tick(learn(codes[:, :15_000], [4_000_000]), codes[:, 15_000:]) < 5


def test_a_first_tick_is_predicted_from_the_column_before():
    codes = np.random.default_rng(2).integers(16, size=(1, 20_000), dtype=np.uint8).repeat(8, 0)
    assert body_bits_a_tick(learn(codes, [16] * 8), codes[:, :500], frame_ticks=1) < 20


def test_nothing_is_learnt_from_a_step_across_a_gap():
    pairs = np.random.default_rng(3).integers(50, size=(1, 5000), dtype=np.uint8).repeat(2, axis=1)
    aware = learn_tables(pairs, np.array([50]), np.arange(10_000) % 2 == 0)
    still = pairs[:, :200].repeat(2, axis=1)
    assert body_bits_a_tick(aware, still, 4) < body_bits_a_tick(learn(pairs, [50]), still, 4)


def test_tables_for_many_wide_columns_stay_small():
    steps = np.random.default_rng(4).integers(-300, 300, (100, 4000))
    tables = learn((steps.cumsum(axis=1) % 3000).astype(np.uint16), [3000] * 100)
    assert tables.rows.nbytes + tables.bounds.nbytes < 8e6


def test_a_code_outside_its_alphabet_is_refused():
    with pytest.raises(ValueError, match="alphabet"):
        learn(np.array([[0, 4]], np.uint8), [4])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("alphabets", lambda alphabets: alphabets + 1),
        ("alphabets", lambda alphabets: alphabets * 0),
        ("medium", lambda medium: medium[:1]),
        ("levels", lambda levels: levels.astype(float)),
        ("rows", lambda rows: rows[:-1]),
        ("rows", lambda rows: rows + 1),
        ("rows", lambda rows: rows + 10**6),
        ("rows", lambda rows: rows[::-1]),
        ("bounds", lambda bounds: bounds[:-1]),
        ("bounds", lambda bounds: np.where(bounds < 65535, bounds * 0, bounds)),
    ],
)
def test_tables_that_would_lead_the_coder_astray_are_refused(name, spoil):
    tables = learn(np.zeros((2, 9), np.uint8), [5, 40])
    with pytest.raises(ValueError, match="coding tables"):
        replace(tables, **{name: spoil(getattr(tables, name))})
