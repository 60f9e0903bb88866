import numpy as np
import pytest

from tests.operators.frames.test_format import coded_format, noise, run_of, sealed, wander
from thinwire.operators.blocks import Run
from thinwire.operators.frames.coder import LANES


@pytest.mark.parametrize("count", [LANES - 1, LANES, LANES + 1, 3 * LANES + 5])
def test_a_frame_reads_the_same_whatever_is_decoded_beside_it(count):
    rng, alphabets = np.random.default_rng(count), [2, 40, 300, 70_000]
    frames = coded_format(alphabets, [0, 0, 1, 2])
    payloads = []
    for _ in range(count):
        partials = rng.choice([noise, wander, wander])(rng, alphabets, rng.choice([1, 2, 25, 60]))
        partials[:, : rng.choice([0, 0, 9])] = partials[:, :1]
        (payload,) = frames.pack([run_of(partials, 9, bytes(rng.choice([1, 3, 3], 3).tolist()))])
        spoilt = [payload[:-4] + b"\1" * 9, payload[:6] + b"\xff" * 40]
        payloads.append(sealed(spoilt[rng.integers(2)]) if rng.random() < 0.3 else payload)

    def outcomes(results):
        return [result if isinstance(result, Run) else result.cause for result in results]

    alone = outcomes(frames.unpack([payload])[0] for payload in payloads)
    assert {type(outcome) for outcome in alone} == {Run, str}
    for compiled in (False, True):
        np.testing.assert_equal(outcomes(frames.unpack(payloads, compiled=compiled)), alone)
