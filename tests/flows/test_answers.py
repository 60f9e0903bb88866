"""`offload = "never"`: the oracle is the same model in the cloud."""

import json
import subprocess
import sys
from contextlib import closing
from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests import sensors
from tests.answering import LONE, STAR, TINY, never, pipeline
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.fleet import Feed, Link, assert_same
from tests.flows.test_jobs import ROWS, SITES, site  # noqa: F401
from tests.stepping import Nodes
from tests.waiting import wait_until
from thinwire.bundle.pipeline import load_pipeline
from thinwire.edge.nodes.device_set import Recorded
from thinwire.edge.rollout.generations import assembled
from thinwire.factoring.split import split
from thinwire.factoring.train import train
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.cloud_steps.predict import predict, to_table
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.device import run_edge
from thinwire.flows.replay import replay
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.models.tree_walk import PlainTrees
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import read_clocks
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import Delivery

MODELS = {
    "trees": ("xgboost", "state", {}, {}),
    "forest": ("forest", "state", {}, {}),
    "sums": ("linear", "load", {}, {"features": {"hour": {"calendar": "hour"}}}),
    "looking back": ("lstm", "load", TINY | {"placement": "cloud", "look_back": 4}, {}),
}
GAPPY = (
    ROWS.filter(pl.int_range(pl.len()) % 70 > 2)
    .with_columns(
        pl.when(pl.int_range(pl.len()) % 41 > 3).then(pl.col(sensors.channels("b"))),
    )
    .with_columns(pl.when(pl.int_range(pl.len()) != 100).then(pl.col(sensors.channels())))
)


@cache
def in_cloud(name, lone=False):
    model, target, settings, keys = MODELS[name]
    tables = pipeline(LONE if lone else STAR, target, **keys)
    return train(tables, sensors.rows(), model=model, **settings)


def answers(table, *more):
    return table.select("site", "time", "prediction", "missing", *more)


@pytest.mark.parametrize(
    ("name", "lone"),
    [("trees", True), ("trees", False), ("sums", False), *(("looking back", it) for it in (0, 1))],
)
def test_the_node_predicts_exactly_what_the_cloud_would(name, lone):
    theirs = replay(in_cloud(name, lone), GAPPY).predictions
    ours = replay(never(in_cloud(name, lone)), GAPPY).predictions
    revised = () if lone else ["revision"]
    assert_frame_equal(answers(ours, *revised), answers(theirs, *revised), check_exact=True)
    assert ours["missing"].list.len().max() > 0
    assert ours.columns == theirs.columns
    assert (set(ours["made_at"]), set(theirs["made_at"])) == ({"node"}, {"cloud"})
    assert all(ours[it].null_count() == ours.height for it in ours.columns if it[:2] == "p_")


def test_only_the_answer_is_sent_and_the_report_says_so():
    ours, theirs = never(in_cloud("trees", True)), in_cloud("trees", True)
    sent, partials = (replay(it, sensors.rows()).summary["body_bytes"] for it in (ours, theirs))
    assert sent < partials / 4
    assert ours.cloud.report["bytes"]["body"] == pytest.approx(sent / 1200, rel=0.1)


def test_a_lone_device_can_send_only_when_its_answer_changes():
    always = never(in_cloud("trees", True), max_delay="40ms")
    quiet = never(in_cloud("trees", True), max_delay="40ms", send="on_change")
    each, changed = replay(always, ROWS), replay(quiet, ROWS)
    assert_frame_equal(answers(changed.predictions), answers(each.predictions))
    assert changed.summary["frames"] < each.summary["frames"] / 5


@pytest.mark.parametrize("name", ["trees", "looking back"])
def test_a_gateway_answers_from_children_that_send_on_change(name):
    rows, keys = sensors.slow(ROWS), {"max_delay": "40ms"}
    each = replay(never(in_cloud(name), **keys), rows)
    changed = replay(never(in_cloud(name), send="on_change", **keys), rows)
    assert_frame_equal(answers(changed.predictions), answers(each.predictions))
    assert changed.summary["frames"] < each.summary["frames"] / 5


@pytest.mark.parametrize("name", ["trees", "forest"])
def test_trees_without_numba_give_the_same_bits(name):
    head = in_cloud(name).cloud.head
    alphabets = in_cloud(name).inputs[0].alphabets
    codes = np.random.default_rng(0).integers(alphabets[:, None], size=(len(alphabets), 300))
    codes = codes.astype(in_cloud(name).inputs[0].silence.dtype)
    for some in (codes, codes[:, :1]):
        assert np.array_equal(PlainTrees(head).scores(some), head.scores(some))


@pytest.mark.parametrize("name", ["trees", "looking back"])
def test_late_children_revise_a_restarted_gateways_answers_in_any_order(name, tmp_path):
    bundle, rows = never(in_cloud(name)), ROWS.filter(site=SITES[0])[:60]
    share = assembled({node: bundle.to_bytes(node) for node in "bca"})
    assert share.id == bundle.id

    def frames_of(nodes, store, *, recorded=None, received=()):
        process, items = Nodes(share, SITES[:1], nodes, store, read_clocks()), []
        if recorded is not None:
            times = recorded["time"].dt.epoch("ns").to_numpy()
            values = recorded.select(sensors.channels()).to_numpy().T.copy()
            readings = Readings(SITES[0], times, tuple(sensors.channels()), values)
            until = int(times[-1]) // sensors.STEP_NS + 1
            items.append(Recorded(readings, until, last=True))
        made = process.step(read_clocks(), items, received=received)
        for node_set in process.generations.node_sets:
            node_set.finish_joins()
        made += process.step(read_clocks())
        process.save()
        return made

    with closing(Store()) as first, closing(Store()) as second:
        late = frames_of(["b"], first, recorded=rows), frames_of(["c"], second, recorded=rows)
    pieces = [[it._replace(payloads=[one])] for own in late for it in own for one in it.payloads]
    sent = []
    for step in ({"recorded": rows}, *({"received": it} for it in pieces[::-1])):
        with closing(Store(tmp_path / "a.db")) as store:
            sent += [one for it in frames_of(["a"], store, **step) for one in it.payloads]

    expected = answers(replay(in_cloud(name), rows).predictions, "revision")
    for order in (sent, sent[::-1] + sent):
        catalogue, counters = Catalogue(bundle), Counters()
        batches = FrameChecker(catalogue, 1, counters)(
            [Delivery(SITES[0], [("a", it) for it in order])]
        )
        with closing(Shard(catalogue, 60.0, None, None, counters)) as shard:
            ready, _ = shard.on_batch([batch for _, batch in batches])
        table = pl.concat(map(to_table, predict(catalogue, 1000, ready)))
        finals = table.sort("revision").unique("time", keep="last").sort("time")
        assert_frame_equal(answers(finals, "revision").cast(expected.schema), expected)
    (first_sent,) = bundle.inputs[0].frames.unpack(sent[:1])
    assert first_sent.evidence == bytes([3, 1, 1])


def test_answers_reach_the_sink_at_once_with_the_uplink_down_and_the_cloud_later(site):  # noqa: F811
    site.bundle = never(in_cloud("trees", True), name=site.name, max_delay="1min")
    feed, lines = Feed(*sensors.messages(ROWS[:10], "")), []
    with Link(site.mosquitto.url) as link:
        link.is_cut = True
        edge = site.edge("a", feed, mqtt=link.url, answers=lines.append)
        wait_until(lambda: len(lines) == 10)
        link.is_cut = False
        feed.put(*sensors.messages(ROWS[10:], ""), None)
        site.bridge(), site.cloud()
        assert edge.future.result(60)["answers"] == ROWS.height
    site.assert_ends_as_replay()
    local = pl.DataFrame(lines, schema_overrides={"missing": pl.List(pl.String)})
    assert local.columns == [*site.predictions.table().columns, "fallback"]
    theirs = replay(in_cloud("trees", True), ROWS).predictions.drop("assumed", "bundle", "made_at")
    assert_same(local.select(theirs.columns).sort("site", "time"), theirs)


def test_a_device_prints_a_tree_models_answers_without_heavy_imports(site, tmp_path):  # noqa: F811
    site.bundle = split(
        pipeline(target="load", name=site.name, offload="never"), sensors.model("trees"), ROWS
    )
    site.bundle.save(tmp_path / "b.tw")
    site.bridge()
    rows = ROWS.filter(site=SITES[0])
    code = (
        "import sys\nsys.modules.update(dict.fromkeys(['numba', 'polars', 'xgboost', 'kafka']))\n"
        "from thinwire.cli.main import main\nmain()"
    )
    options = ["--site", SITES[0], "--node", "a", "--source", "-", "--mqtt", site.mosquitto.url]
    done = subprocess.run(
        [sys.executable, "-c", code, "edge", "b.tw", *options, "--answers", "-"],
        input="\n".join(map(json.dumps, sensors.messages(rows, ""))),
        capture_output=True,
        text=True,
        cwd=tmp_path,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    printed = [json.loads(line)["prediction"] for line in done.stdout.splitlines()]
    assert np.array_equal(np.float32(printed), sensors.expected(rows))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"offload": "learned"}, "offload: expected one of always, never, learnt"),
        (
            {"offload": "never", "devices": {it: {"channels": it} for it in "ab"}},
            "offload: .*parent",
        ),
        ({"reward": {"beta": 1}}, "reward: applies only"),
        ({"offload": "learnt", "reward": {"beta": float("nan")}}, "reward.beta: expected"),
        ({"offload": "learnt", "reward": {"timeout": "0s"}}, "reward.timeout: expected"),
        ({"offload": "learnt", "power": {"cpu_wats": 1}}, 'Did you mean "cpu_watts"'),
    ],
)
def test_a_pipeline_that_cannot_answer_is_refused_by_key(keys, message):
    with pytest.raises(UserError, match=message):
        load_pipeline(pipeline() | keys)


def test_what_would_have_no_effect_is_refused(mosquitto, tmp_path):
    bundle = in_cloud("trees")
    edge = {"sites": SITES, "source": Feed(None), "mqtt": mosquitto.url, "state": tmp_path}
    for given, node, settings, message in (
        (bundle, "a", {"answers": print}, 'Set offload = "never"'),
        (never(bundle), "b", {"answers": print}, 'only "a" answers'),
        (never(bundle), "a", {"signals": dict}, "--signals applies only"),
        (never(bundle), "a", {"answers": tmp_path / "no" / "file"}, "--answers: .*No such"),
        (never(bundle), "a", {"answers": mosquitto.url}, "expected a topic"),
    ):
        with pytest.raises(UserError, match=message):
            run_edge(given, nodes=[node], **edge, **settings)
    with pytest.raises(UserError, match="--link applies only"):
        replay(bundle, ROWS, link="trace.csv")
    with pytest.raises(UserError, match="train --exits"):
        split(pipeline(target="load", offload="learnt"), sensors.model("trees"), ROWS)
