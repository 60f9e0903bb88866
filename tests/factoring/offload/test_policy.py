"""The policy, learnt where the best choice is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.answering import pipeline
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.offload.policy import Judged, Simulation, learn_policy
from thinwire.operators.offload.costs import simulated_trace
from thinwire.operators.offload.policy import Policy, Signals

DOUBTS = np.linspace(0, 0.7, 701)


def judged(seed, count=20_000):
    """Calibrated exits. Each stage puts right half of the errors of the one before."""
    random = np.random.default_rng(seed)
    doubt = 0.7 * random.random(count) ** 4 * np.array([[1], [0.5], [0.25]])
    return Judged(1 - doubt[:2], random.random(count) > doubt)


def learn(**tables):
    keys = {"offload": "learnt", "step": "1s", "receipts": "5s"}
    bundle = SimpleNamespace(pipeline=load_pipeline(pipeline() | keys | tables))
    return bundle, learn_policy(bundle, Policy(np.empty((2, 0)), 400.0, 1.0), judged(0), 0)


@pytest.fixture(scope="module")
def usual():
    return learn()


def offloads(policy, **signals):
    return policy.goes_on(1, 1 - DOUBTS, Signals(**signals)).mean()


def test_it_offloads_less_as_the_link_and_battery_worsen(usual):
    policy = usual[1]
    assert offloads(policy, round_trip_s=0.02) > offloads(policy, round_trip_s=0.2) > 0
    for worse in ({"kbit_s": 20}, {"backlog_bytes": 20_000}, {"battery": 0.1}):
        assert offloads(policy, **worse) < offloads(policy)
    assert offloads(policy, up=False) == 0


def test_the_pipelines_weights_steer_it(usual):
    for tables in (
        {"reward": {"beta": 3}},
        {"reward": {"alpha": 0.3}},
        {"power": {"radio_watts": 9}},
    ):
        assert offloads(learn(**tables)[1]) < offloads(usual[1])


def test_a_busy_node_stops_at_the_shallow_exit_more():
    policy = learn(power={"deep": "50ms"})[1]
    idle, busy = (policy.goes_on(0, 1 - DOUBTS, Signals(load=it)).mean() for it in (0, 4))
    assert idle > busy > 0


def test_it_earns_more_than_any_fixed_threshold_on_other_rows_and_links(usual):
    (bundle, policy), random = usual, np.random.default_rng(9)
    trace, seconds = simulated_trace(1e6, random), random.uniform(0, 1e6, 100_000)
    simulation = Simulation(bundle, policy, judged(1, 100_000), trace, seconds)
    confidence = simulation.rows.confidence
    fixed = [
        simulation.play(deeper := confidence[0] < first, deeper & (confidence[1] < second))
        for first in (0, 0.99, 0.999, 1.1)
        for second in (0, 0.7, 0.8, 0.9, 0.95, 1.1)
    ]
    ours = simulation.play(*simulation.choices(policy))
    assert ours.reward.mean() > max(it.reward.mean() for it in fixed)
