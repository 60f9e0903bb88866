import random
from contextlib import closing

import pytest

from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.lorawan.budget import DAY_S, Budget


@pytest.fixture
def store():
    with closing(Store()) as store:
        yield store


@pytest.mark.parametrize("a_day", [1, 3, 4, 10, 48])
def test_neither_urgency_nor_restarts_win_more_than_the_budget_in_any_day(a_day, store):
    rng, budget, sent = random.Random(a_day), Budget(store, Counters(), a_day), []
    for now_s in range(0, 4 * DAY_S, 120):
        if rng.random() < 0.1:
            budget = Budget(store, Counters(), a_day)
        sent += [now_s] * budget.spend("a", now_s, is_urgent=rng.random() < 0.5)
    most = max(sum(at <= it < at + DAY_S for it in sent) for at in sent)
    assert 0.95 * a_day <= most <= a_day
    assert budget.spend("b", sent[-1], is_urgent=False)


def test_a_clock_that_was_a_year_ahead_costs_one_interval(store):
    budget = Budget(store, Counters())
    times_s = [365 * DAY_S, 0, DAY_S / 8]
    assert [budget.spend("a", it, is_urgent=False) for it in times_s] == [True, False, True]


def test_on_a_failing_disk_it_says_so_and_counts_in_memory(store):
    budget = Budget(store, counters := Counters())
    store.db.execute("PRAGMA query_only = ON")
    assert [budget.spend("a", it, is_urgent=False) for it in (0, 1)] == [True, False]
    assert "Check that its disk" in counters.problems["state"]
