import logging
from functools import cache

import numpy as np
import polars as pl

from tests import sensors
from thinwire.cli.status import _note
from thinwire.factoring.table import feature_table
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.replay import replay
from thinwire.flows.status import Fleet
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.frames.header import with_generation
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.records import Delivery

BUNDLE = cache(sensors.bundle)
TICKS = 50_000


def noisy(rows):
    random = np.random.default_rng(0)
    return rows.with_columns(
        pl.col(name) + random.normal(size=len(rows)) for name in sensors.channels("a")
    )


@cache
def frames(is_noisy):
    rows, node = sensors.rows(sites=1, ticks=TICKS, seed=1), BUNDLE().node("a")
    table = feature_table(BUNDLE().pipeline, noisy(rows) if is_noisy else rows)
    run = Run(0, TICKS, node.partials(table.values), bytes([Evidence.PRESENT]))
    return node.frames.pack_block(run, np.arange(0, TICKS + 1, 25), compiled=True)


def deliveries(site, is_noisy, generation=0):
    return [Delivery(site, [("a", with_generation(generation, it))]) for it in frames(is_noisy)]


class RolledOut(Catalogue):
    def ids(self, generation):
        return [self.base.id]


def test_the_cloud_names_the_one_site_that_drifts_until_it_has_a_new_bundle(caplog):
    decode = FrameChecker(RolledOut(BUNDLE()), 1, counters := Counters())
    with caplog.at_level(logging.WARNING):
        for _ in range(10):
            decode(deliveries("calm", False) + deliveries("shaken", True))
    assert counters.levels["refresh_due"] == 1
    (line,) = caplog.messages
    assert line.startswith("shaken/a: a refresh is due")
    decode(deliveries("shaken", False, generation=1))
    for _ in range(10):
        decode(deliveries("shaken", True))
    assert counters.levels["refresh_due"] == 0


def test_status_first_hints_at_drift_and_then_says_that_a_refresh_is_due():
    def notes():
        return [_note(row) for row in fleet.rows(0) if row["device"] == "a"]

    fleet = Fleet(Catalogue(BUNDLE()))
    fleet.add(deliveries("calm", False) + deliveries("shaken", True))
    assert [note.rpartition(": ")[2] for note in notes()] == ["", "drift? Try --look-back 1d"]
    fleet.add(deliveries("shaken", True) * 6)
    assert [note.rpartition(": ")[2] for note in notes()] == ["", "refresh due"]


def test_a_replay_says_whether_a_refresh_is_due_if_it_can_tell():
    def due(bundle, rows):
        drift = replay(bundle, rows).summary["drift"]
        return drift and (drift["refresh_due"], drift["node"] == "a" or not drift["refresh_due"])

    rows = sensors.rows(sites=1, ticks=TICKS, seed=1)
    assert due(BUNDLE(), rows) == (False, True)
    assert due(BUNDLE(), noisy(rows)) == (True, True)
    assert due(BUNDLE(), noisy(rows[:1000])) == (None, True)
    assert due(sensors.bundle(kind="linear"), noisy(rows[:1000])) is None
