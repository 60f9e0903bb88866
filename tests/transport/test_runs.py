"""Short headers and the receipts that name their frames."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import seal, with_generation
from thinwire.transport import receipts, runs

STEPS = st.tuples(
    st.sampled_from([0, 0, 0, 1, 500, -3]),
    st.sampled_from([1, 1, 25, 64, 4096]),
    st.sampled_from([0, 0, 0, 1, 9999]),
    st.integers(0, 63),
    st.binary(max_size=5),
)


@given(st.integers(-(2**40), 2**40), st.lists(STEPS | st.binary(max_size=12), max_size=150))
def test_whatever_is_shortened_is_restored(start, steps):
    near, far = runs.Run(), runs.Run()
    for frame in steps:
        if isinstance(frame, tuple):
            gap, ticks, generation, flags, body = frame
            frame = with_generation(generation, seal(7, start + gap, ticks, flags, 0, b"", body))
            start += gap + ticks
        elif b"\x00" in frame[1:]:  # No header pads a number with zeros.
            continue
        message = near.shorten(frame, prompt=len(frame) % 2 == 0)
        assert runs.is_numbered(message)
        assert runs.is_prompt(message) == (len(frame) % 2 == 0)
        assert len(message) <= len(frame) + runs.MOST_ADDED_BYTES
        assert far.restore(message) == frame


def test_the_manuals_example():
    run = runs.Run()
    first, second = (seal(0, tick, 1, 1, 0, b"", b"\7") for tick in (60_000_000, 60_000_001))
    assert run.shorten(first, False) == b"\xf0\x00" + first
    assert (len(second), run.shorten(second, False)) == (11, b"\xb1\x01\x07" + second[-4:])


@pytest.mark.parametrize("lost", range(1, 63))
def test_a_loss_within_a_run_is_noticed(lost):
    near, far = runs.Run(), runs.Run()
    messages = [near.shorten(seal(0, tick, 1, 0, 0, b"", b""), False) for tick in range(64)]
    far.restore(messages[0])
    with pytest.raises(BadData):
        far.restore(messages[lost + 1])


@given(st.lists(st.tuples(st.integers(0xB0, 0xF1), st.integers(0, 255), st.binary(max_size=9))))
def test_garbage_is_bad_data_at_worst(messages):
    run = runs.Run()
    for first, second, rest in messages:
        with suppress(BadData):
            run.restore(bytes([first, second & 0xC1]) + rest)
        with suppress(BadData):
            receipts.read_receipt(bytes([1 + first % 2]) + bytes(second % 12) + rest)


@given(st.lists(st.integers(1, 64), max_size=5), st.integers(0, 7))
def test_a_receipt_reads_as_it_was_written(lengths, flags):
    ranges = [receipts.range_of(bytes([it]) * 6 * it) for it in lengths]
    assert receipts.read_receipt(receipts.write_ranges(9, flags, ranges)) == (2, 9, flags, ranges)
    ids = [it.first for it in ranges]
    listed = receipts.read_receipt(receipts.write_list(9, flags, ids))
    assert listed == (1, 9, flags, [receipts.Range(it) for it in ids])
