"""Processes that start again with another bundle, other nodes or other sites."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from tests import sensors
from tests.stepping import Nodes
from thinwire.edge.nodes.device_set import Recorded
from thinwire.edge.rollout import waiting_frames
from thinwire.factoring.split import split_table
from thinwire.factoring.table import feature_table
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import BadData
from thinwire.operators.live.clocks import Now
from thinwire.recordings.simulator import simulated_pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

ROWS = sensors.rows(sites=1, ticks=300)
SITE, ALL = ROWS["site"][0], list(sensors.DEVICES)
TIMES = ROWS["time"].dt.epoch("ns").to_numpy()
FIRST = int(TIMES[0]) // sensors.STEP_NS


@cache
def windowed(length, parent=None):
    """A bundle whose features are windows of `length` ticks."""
    pipeline = simulated_pipeline(target="load")
    pipeline["window"] = {"length": f"{40 * length}ms", "hop": "40ms", "features": ["max", "min"]}
    for child in "bc" if parent else "":
        pipeline["devices"][child]["parent"] = parent
    table = feature_table(pipeline, ROWS)
    features = table.to_frame()[list(table.values)].to_pandas().fillna(0)
    return split_table(table, Ridge().fit(features, np.arange(len(features)) % 7))


def run(path, bundle, nodes, rows=range(0), *, live=True, sites=(SITE,), received=(), **last):
    """Start a process, give it some rows and frames, stop it, and return what left it."""
    with closing(Store(path)) as store:
        store.db.execute("PRAGMA synchronous = OFF")
        process, sent = (
            Nodes(bundle, sites, nodes, store, Now(0, 1), last.pop("counters", None)),
            [],
        )
        for at in range(rows.start, rows.stop, 7):
            some = ROWS[at : min(at + 7, rows.stop)]
            if live:
                items = [it for node in nodes for it in sensors.messages(some, node)]
            else:
                values = some.select(sensors.channels()).to_numpy().T.copy()
                block = Readings(SITE, TIMES[at:][: len(some)], tuple(sensors.channels()), values)
                items = [Recorded(block, FIRST + at + len(some))]
            sent += process.step(Now(0, 1 + at * 10**6), items)
            process.save()
        sent += process.step(Now(0, 10**9), received=received, **last)
        process.save()
        return sent


def partials(sent, bundle, node):
    """By tick, the complete partials among some frames that are of `bundle`."""
    payloads = [payload for it in sent if it.node == node for payload in it.payloads]
    return {
        tick - FIRST: run.between(tick, tick + 1).partials.tolist()
        for run in bundle.node(node).frames.unpack(payloads)
        if not isinstance(run, BadData) and run.evidence == bundle.node(node).frames.all_present
        for tick in range(run.start, run.stop)
    }


@cache
def undisturbed(bundle, node):
    return partials(run(None, bundle, ALL, range(300), ended=True), bundle, node)


@pytest.mark.parametrize("live", [True, False], ids=["live", "recording"])
@pytest.mark.parametrize("parent", [None, "a"])
@pytest.mark.parametrize("lengths", [(5, 20, 3), (20, 5, 20)])
def test_every_tick_comes_exactly_from_one_of_the_bundles(tmp_path, lengths, parent, live):
    bundles, path, sent = [windowed(it, parent) for it in lengths], tmp_path / "state.db", []
    # The second bundle is restarted while its windows are still filling.
    for number, rows in [(0, range(90)), (1, range(90, 93)), (1, range(93, 190))]:
        sent += run(path, bundles[number], ALL, rows, live=live)
    sent += run(path, bundles[2], ALL, range(190, 300), live=live, ended=True)

    for node in ["a"] if parent else ALL:
        made = {bundle: partials(sent, bundle, node) for bundle in bundles}
        ticks = sorted(tick for own in made.values() for tick in own)
        assert ticks == list(range(min(undisturbed(bundles[0], node)), 300))
        for bundle, own in made.items():
            assert len(own) > 60
            assert own.items() <= undisturbed(bundle, node).items()


def test_devices_that_a_process_no_longer_runs_send_what_they_held(tmp_path):
    bundle, path = windowed(5), tmp_path / "state.db"
    sent = run(path, bundle, ["a", "b"], range(90))
    assert max(partials(sent, bundle, "b")) < 89
    sent += run(path, bundle, ["a", "c"], range(90, 140))
    sent += run(path, bundle, ["a", "c"], sites=["elsewhere"])
    assert partials(sent, bundle, "a").items() <= undisturbed(bundle, "a").items()
    for node, stop in [("a", 140), ("b", 90)]:
        assert sorted(partials(sent, bundle, node)) == [
            tick for tick in undisturbed(bundle, node) if tick < stop
        ]
    assert not run(path, bundle, ["a", "c"], sites=["elsewhere"])


def children(bundle):
    return run(None, bundle, ["b", "c"], range(300), ended=True)


def test_a_gateway_completes_its_open_ticks_under_the_bundle_that_it_has_left(tmp_path):
    old, new, path = windowed(5, "a"), windowed(20, "a"), tmp_path / "state.db"
    run(path, old, ["a"], range(300))
    run(path, new, ["a"], ended=True)
    sent = run(path, new, ["a"], received=children(old))
    assert partials(sent, old, "a") == undisturbed(old, "a")


def test_frames_of_a_bundle_that_a_gateway_has_yet_to_run_wait_on_its_disk(tmp_path):
    old, new, path = windowed(5, "a"), windowed(20, "a"), tmp_path / "state.db"
    early, counters = children(new), Counters()
    assert not run(path, old, ["a"], received=early, counters=counters)
    assert counters.levels["frames_waiting"] == sum(len(it.payloads) for it in early)
    assert not run(path, old, ["a"])
    sent = run(path, new, ["a"], range(300), ended=True, counters=counters)
    assert partials(sent, new, "a") == undisturbed(new, "a")
    assert counters.levels["frames_waiting"] == 0


def test_frames_that_a_gateway_has_no_room_for_get_no_receipt(monkeypatch):
    monkeypatch.setattr(waiting_frames, "MOST_FRAMES", 3)
    frames = max(run(None, windowed(20, "a"), ["b"], range(300)), key=lambda it: len(it.payloads))
    frames = frames._replace(payloads=frames.payloads[:1] * 5)
    with closing(Store()) as store:
        gateway = Nodes(windowed(5, "a"), [SITE], ["a"], store, Now(0, 1))
        assert gateway.generations.assign(frames, []) == frames.payloads[:3]


def test_state_with_no_stored_bundle_goes_on_or_is_counted_as_lost(tmp_path):
    """Release 0.1.0 wrote the same state, but for the bundle."""
    for name, length in [("same", 5), ("other", 20)]:
        sent = run(path := tmp_path / name, windowed(5), ["a", "b"], range(90))
        with closing(Store(path)) as store:
            store.put("runs", None)
            store.put("shares/0", None)
        unsent = 2 * (89 - max(partials(sent, windowed(5), "a")))
        sent += run(
            path, windowed(length), ["a"], range(90, 140), counters=(counters := Counters())
        )
        assert counters.lost == ({"other bundle": unsent} if name == "other" else {})
        assert max(partials(sent, windowed(5), "b")) == 89 or name == "other"
        run(path, windowed(length), ["a"], counters=(counters := Counters()))
        assert not counters.lost
