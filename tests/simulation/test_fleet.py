"""A whole fleet in one process, under every kind of fault at once.

THINWIRE_SIMULATED_FAULTS makes the run go on, seed after seed, until it has had so many faults.
THINWIRE_SIMULATED_SEED is the first seed.
"""

import itertools
import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.simulation.jobs import FULL_DISKS
from tests.simulation.verdict import broken_promises
from tests.simulation.world import World
from thinwire.edge.rollout.restarts import Restarts
from thinwire.flows.cloud_steps import check
from thinwire.operators.live.eras import Eras
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import DiskError, Store
from thinwire.transport.offers import make_key

SEEDS = 300
ONCE_FAILED = (3388, 3526, 4218)
"""Later seeds that have shown a fault."""
FAULTS = int(os.environ.get("THINWIRE_SIMULATED_FAULTS", "0"))
FIRST_SEED = int(os.environ.get("THINWIRE_SIMULATED_SEED", "0"))
MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Runs one seed, and returns its world and its broken promises."""
    transaction = Store.transaction

    @contextmanager
    def filling(store):
        with transaction(store):
            yield
            if store.path and store.path.parent in FULL_DISKS:
                raise DiskError(f"{store.path}: the disk is full.")

    monkeypatch.setattr(Store, "transaction", filling)
    make_key(key := tmp_path / "key")

    def run(seed):
        with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
            world = World(seed, Path(folder), key)
            try:
                world.run()
            except Exception as error:
                error.add_note("\n".join([f"seed {seed}", *world.story]))
                raise
        return world, list(broken_promises(world))

    return run


def test_all_that_is_not_listed_as_losable_ends_in_the_exact_prediction(simulate):
    faults, ticks = Counter(), Counter()
    for count, seed in enumerate(itertools.count(FIRST_SEED), 1):
        world, broken = simulate(seed)
        assert not broken, "\n".join([f"seed {seed}", *world.story, *broken])
        faults += world.faults
        ticks.update(all=world.ticks, excused=len({*world.lost, *world.mixed}))
        if faults.total() >= FAULTS and count >= SEEDS:
            break
    print(f"{count:,} seeds, {faults.total():,} faults: {dict(faults)}; ticks: {dict(ticks)}")
    assert len(faults) == 13
    assert ticks["excused"] < ticks["all"] / 4


@pytest.mark.parametrize("seed", ONCE_FAILED)
def test_a_seed_that_once_failed_keeps_every_promise(simulate, seed):
    assert not simulate(seed)[1]


def _nothing(*arguments, **keywords):
    return None


FAULTS_PUT_BACK = {
    "frames of an unknown bundle are dead letters": (check, "can_wait", "is a dead letter"),
    "readings under a fast clock are never superseded": (Eras, "withdraw", "should be"),
    "a stop on a full disk loses readings in silence": (Counters, "lose", "was never lost"),
    "a restart with another bundle drops what was taken in": (Restarts, "add", "was never lost"),
}
"""What to disable for each, and the words of the promise that it breaks."""


@pytest.mark.parametrize("fault", FAULTS_PUT_BACK)
def test_the_simulation_catches_a_fault_that_is_put_back(simulate, monkeypatch, fault):
    owner, name, words = FAULTS_PUT_BACK[fault]
    monkeypatch.setattr(owner, name, _nothing)
    # Only this error is overtaken by the true time within a run.
    monkeypatch.setattr("tests.simulation.world.CLOCK_ERRORS_S", [30])
    assert any(words in line for seed in range(SEEDS) for line in simulate(seed)[1])
