import numpy as np
import pytest

from thinwire.operators.frames.drift import Expected, Growth
from thinwire.operators.frames.header import Header

HOUR = 3600


def expected(body=2.0, ceiling=7, frame_ticks=25, hop_ns=40_000_000):
    link = {"bytes": {"body": body, "mixed_radix": ceiling}}
    return Expected.of({"frame_ticks": frame_ticks, "nodes": {"a": link}}, "a", hop_ns)


def dues(growth, sizes, ticks=25, header_bytes=12):
    said = []
    for size in sizes:
        growth.add(Header(0, ticks, header_bytes, 0, 0, None), header_bytes + size)
        said.append(growth.is_due)
    return said


@pytest.mark.parametrize("seed", range(3))
def test_no_spell_of_under_an_hour_is_drift_however_dear(seed):
    random = np.random.default_rng(seed)
    spells = [[random.integers(60, 175)] * random.integers(HOUR) + [20] * 2 * HOUR for _ in "abc"]
    assert not any(dues(Growth(expected()), np.concatenate(spells).tolist()))


def test_lasting_growth_is_due_the_sooner_the_larger_and_passes_when_it_ends():
    growth = Growth(expected())
    assert dues(Growth(expected()), [150] * 2 * HOUR).index(True) == HOUR - 1
    assert dues(growth, [75] * 5 * HOUR).index(True) == 4 * HOUR - 1
    assert growth.ratio == pytest.approx(1.5)
    after = dues(growth, [50] * 3 * HOUR)
    assert after[0]
    assert after == sorted(after, reverse=True)
    assert not after[-1]


def test_short_frames_and_longer_headers_are_no_sign():
    assert not any(dues(Growth(expected()), [7] * 3 * HOUR, ticks=1))
    assert not any(dues(Growth(expected(body=0.1)), [3] * 3 * HOUR, header_bytes=16))
    assert expected().judge(frames=10_000, ticks=10_000, body_bytes=70_000)[1] is False


def test_a_frame_sent_on_change_counts_for_every_tick_that_it_spans():
    slow = expected(frame_ticks=1, hop_ns=30 * 10**9)
    assert not any(dues(Growth(slow), [7] * HOUR, ticks=10))


def test_a_slow_sensor_may_be_dear_for_a_working_day():
    said = dues(Growth(expected(frame_ticks=1, hop_ns=30 * 10**9)), [7] * 2880, ticks=1)
    assert 12 * 120 < said.index(True) < 24 * 120


def test_frames_with_no_room_to_grow_are_not_judged():
    assert expected(ceiling=None) is None
    assert expected(body=1.0, ceiling=1) is None
    assert Expected.of({}, "a", 1) is None
