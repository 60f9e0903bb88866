from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from thinwire.operators.blocks import Evidence
from thinwire.operators.frames.framer import Framer


def frames_of(ticks, codes, present, cuts, *settings):
    """Feed a framer in pieces, rebuilding it from its state after each."""
    framer, made = Framer(*settings), []
    for first, end in pairwise([0, *sorted(cuts), len(ticks)]):
        made += framer.push(ticks[first:end], codes[None, first:end], present[first:end])
        state, framer = framer.state(), Framer(*settings)
        framer.restore(state)
    return [
        (run.start + at, run.partials[0, at:end].tolist(), run.evidence[0], run.holds)
        for run, bounds in made + framer.flush()
        for at, end in pairwise(bounds.tolist())
    ]


@given(
    st.lists(st.tuples(*(st.sampled_from([0] * 12 + [1]) for _ in range(3))), max_size=80),
    st.lists(st.integers(0, 80), max_size=6),
    st.sampled_from([1, 4]),
    st.sampled_from([0, 1, 10]),
)
def test_frames_vouch_for_every_tick_however_it_was_batched(steps, cuts, frame_ticks, heartbeat):
    gaps, changes, absent = np.array(steps, np.int64).reshape(-1, 3).T
    data = (np.cumsum(1 + gaps) - 9, np.cumsum(changes).astype(np.uint8), absent == 0)
    frames = frames_of(*data, [min(cut, len(steps)) for cut in cuts], frame_ticks, heartbeat)
    assert frames == frames_of(*data, [], frame_ticks, heartbeat)
    vouched = {
        start + offset: (code, evidence == Evidence.PRESENT)
        for start, codes, evidence, _ in frames
        for offset, code in enumerate(codes)
    }
    assert vouched == {tick: (code, present) for tick, code, present in zip(*data, strict=True)}
    assert all(len(codes) <= max(frame_ticks, heartbeat) for _, codes, _, _ in frames)
    assert not frames or not frames[-1][3]


def test_on_change_speaks_at_a_change_and_otherwise_at_the_heartbeat():
    codes = np.array([1] * 3 + [2] * 12, np.uint8)
    frames = frames_of(np.arange(15), codes, codes > 0, [], 1, 5)
    assert [(start, len(sent), holds) for start, sent, _, holds in frames] == [
        (0, 1, True),
        (1, 3, True),
        (4, 5, True),
        (9, 5, True),
        (14, 1, False),
    ]
