from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from thinwire.operators.blocks import Evidence
from thinwire.operators.frames.framer import MOST_SKIPPED, Framer

SKIPPED = None


def frames_of(ticks, codes, present, lacked, cuts, *settings):
    """Feed a framer in pieces, rebuilding it from its state after each."""
    framer, made = Framer(*settings), []
    for first, end in pairwise([0, *sorted(cuts), len(ticks)]):
        span = slice(first, end)
        lacking = lacked[None, span] if lacked[span].any() else None
        made += framer.push(ticks[span], codes[None, span], present[span], lacking)
        made += framer.settle(int(ticks[end])) if end < len(ticks) else []
        state, framer = framer.state(), Framer(*settings)
        framer.restore(state)
    return [
        (run.start + at, ticks_in(run)[at:end], run.evidence[0], run.holds)
        for run, bounds in made + framer.flush()
        for at, end in pairwise(bounds.tolist())
    ]


def ticks_in(run):
    told = list(zip(run.partials[0].tolist(), run.lacked(1)[0].tolist(), strict=True))
    skipped = [False] * len(told) if run.skipped is None else run.skipped
    return [SKIPPED if skip else it for it, skip in zip(told, skipped, strict=True)]


def outline(frames):
    return [(start, len(sent), holds) for start, sent, _, holds in frames]


@given(
    st.lists(st.tuples(*(st.sampled_from([0] * 12 + [1]) for _ in range(4))), max_size=80),
    st.lists(st.integers(0, 80), max_size=6),
    st.sampled_from([1, 4, 50]),
    st.sampled_from([0, 1, 10]),
    st.sampled_from([1, 3, MOST_SKIPPED, MOST_SKIPPED + 1]),
)
def test_frames_vouch_for_every_tick_however_it_was_batched(
    steps, cuts, frame_ticks, heartbeat, gap
):
    gaps, changes, absent, turns = np.array(steps, np.int64).reshape(-1, 4).T
    ticks, codes = np.cumsum(1 + gap * gaps) - 9, np.cumsum(changes).astype(np.uint8)
    data = (ticks, codes, absent == 0, np.cumsum(turns) % 2 == 1)
    frames = frames_of(*data, [min(cut, len(steps)) for cut in cuts], frame_ticks, heartbeat)
    assert frames == frames_of(*data, [], frame_ticks, heartbeat)
    vouched = {
        start + offset: (told[0], evidence == Evidence.PRESENT, told[1])
        for start, sent, evidence, _ in frames
        for offset, told in enumerate(sent)
        if told is not SKIPPED
    }
    assert vouched == {tick: tuple(rest) for tick, *rest in zip(*data, strict=True)}
    assert all(len(sent) <= max(frame_ticks, heartbeat) for _, sent, _, _ in frames)
    assert all(SKIPPED not in (sent[0], sent[-1]) for _, sent, _, _ in frames)
    assert not frames or not frames[-1][3]


def test_on_change_speaks_at_a_change_and_otherwise_at_the_heartbeat():
    codes = np.array([1] * 3 + [2] * 12, np.uint8)
    frames = frames_of(np.arange(15), codes, codes > 0, codes < 0, [], 1, 5)
    assert outline(frames) == [
        (0, 1, True),
        (1, 3, True),
        (4, 5, True),
        (9, 5, True),
        (14, 1, False),
    ]


def test_on_change_speaks_when_a_channel_dies_or_returns_though_no_code_changes():
    ticks, codes = np.arange(30), np.ones(30, np.uint8)
    frames = frames_of(ticks, codes, codes > 0, (ticks >= 7) & (ticks < 20), [], 1, 100)
    assert outline(frames) == [(0, 1, True), (1, 7, True), (8, 13, True), (21, 9, False)]


def test_skipped_ticks_do_not_end_a_frame():
    ticks = np.flatnonzero(np.arange(180) % 4 != 2)
    codes = ticks.astype(np.uint8)
    frames = frames_of(ticks, codes, ticks >= 0, ticks < 0, range(len(ticks)), 60)
    assert outline(frames) == [(0, 60, False), (60, 60, False), (120, 60, False)]


def test_a_frame_whose_last_ticks_are_skipped_leaves_at_its_border():
    framer = Framer(10)
    assert not framer.push(np.arange(6), np.zeros((1, 6), np.uint8), np.ones(6, bool))
    assert not framer.settle(9)
    assert [it.run[:2] for it in framer.settle(10)] == [(0, 6)]
