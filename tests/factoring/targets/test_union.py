"""Several targets on one set of frames predict what each would by itself."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from thinwire import replay, split
from thinwire.bundle.bundle import parse_bundle
from thinwire.cli.status import _live_errors
from thinwire.edge.offload.answerer import Answerer
from thinwire.edge.offload.pending_answers import PendingAnswers
from thinwire.factoring.splitting.assemble import Piece
from thinwire.factoring.table import feature_table
from thinwire.factoring.targets.encoders import shared_encoder
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.join import Ready
from thinwire.flows.cloud_steps.json_lines import json_lines
from thinwire.flows.cloud_steps.predict import predict, to_table
from thinwire.flows.cloud_steps.watches.live_watch import LiveWatch
from thinwire.flows.cloud_steps.write import GrowingFile
from thinwire.flows.load.read_back import PredictionReader
from thinwire.flows.load.run import load_test
from thinwire.flows.load.tape import rows_of
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.join.join import Joined
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.linear import SumEncoder
from thinwire.operators.models.shared import SharedEncoder, SharedMerger
from thinwire.recordings.simulator import simulate, simulated_pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import SiteNote, read_site_note

CHAIN = {"b": "a", "c": "b"}


def rows(seed, ticks=500):
    made = simulate(ticks=ticks, seed=seed)
    return made.with_columns(heat=pl.col("load") ** 2, high=pl.col("load") > 13)


TRAINING = rows(0)
CHANNELS = [name for name in TRAINING.columns if name[1] == "_"]
TICK = pl.int_range(pl.len())
GAPPY = rows(1, 200).with_columns(
    pl.when(TICK % 50 > 5).then(pl.col("^b_.*$")).name.keep(),
    pl.when(TICK % 7 > 0).then(pl.col(CHANNELS[0])).name.keep(),
)


def linear(model, fill="mean"):
    return make_pipeline(SimpleImputer(strategy=fill), StandardScaler(), model)


MAKERS = {
    "tree": ("state", CHANNELS, lambda: DecisionTreeClassifier(max_depth=4, random_state=0)),
    "boosted": ("load", CHANNELS[2:], lambda: xgboost.XGBRegressor(n_estimators=4, n_jobs=1)),
    "detector": ("high", CHANNELS[:6], lambda: IsolationForest(n_estimators=3, random_state=0)),
    "logistic": ("state", CHANNELS, lambda: linear(LogisticRegression())),
    "ridge": ("load", CHANNELS, lambda: linear(Ridge(), "median")),
    "small ridge": ("heat", CHANNELS[:6], lambda: linear(Ridge())),
}
MIXES = {
    "trees": ("tree", "boosted", "detector"),
    "terms": ("logistic", "ridge"),
    "sums": ("ridge", "small ridge"),
    "mixed": ("tree", "ridge", "small ridge"),
}


@cache
def fitted(kind):
    target, channels, make = MAKERS[kind]
    return make().fit(TRAINING[channels].to_pandas(), TRAINING[target].to_numpy())


def pipeline(targets, parents=None, **keys):
    made = simulated_pipeline(target=targets, **keys)
    for device, parent in (parents or {}).items():
        made["devices"][device]["parent"] = parent
    return made


def united(mix, parents=None, **keys):
    models = {MAKERS[kind][0]: fitted(kind) for kind in MIXES[mix]}
    bundle = split(pipeline(list(models), parents, **keys), models, TRAINING)
    return parse_bundle(bundle.to_bytes(), "saved")


@cache
def star(mix):
    return united(mix)


@cache
def by_itself(kind):
    return replay(split(pipeline(MAKERS[kind][0]), fitted(kind), TRAINING), GAPPY)


def assert_as_by_themselves(mix, done, figures=True):
    expected = ["site", "time"]
    for kind in MIXES[mix]:
        target, own = MAKERS[kind][0], by_itself(kind)
        for name in own.predictions.columns[2:-6]:
            expected.append(f"{target}_{name}")
            ours, theirs = done.predictions[expected[-1]], own.predictions[name]
            if name != "prediction" and not figures:
                assert ours.null_count() == len(ours)
            elif kind in MIXES["trees"] or not ours.dtype.is_float():
                assert ours.to_list() == theirs.to_list()
            else:
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        score = done.summary["targets"][target]["score"]
        assert score["value"] == pytest.approx(own.summary["score"]["value"], rel=1e-5)
    assert done.predictions.columns[:-6] == expected


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("parents", [None, CHAIN])
def test_each_target_is_predicted_as_by_itself_also_with_devices_and_channels_missing(mix, parents):
    done = replay(united(mix, parents) if parents else star(mix), GAPPY)
    assert_as_by_themselves(mix, done)
    assert done.summary["missing_share_by_device"]["b"] == pytest.approx(0.12)


@pytest.mark.parametrize(
    ("mix", "kind", "width"),
    [
        ("trees", IntervalEncoder, 3),
        ("terms", SumEncoder, 3),
        ("sums", SumEncoder, 2),
        ("mixed", SharedEncoder, None),
    ],
)
def test_one_family_shares_an_ordinary_encoder_and_sends_no_feature_twice(mix, kind, width):
    node = star(mix).node("a")
    assert type(node.part.encoder) is kind
    assert width in (None, len(node.silence))


def test_a_gateway_adds_up_for_linear_models_and_passes_on_the_codes_of_trees():
    top = united("mixed", CHAIN).node("a")
    assert isinstance(top.part.merger, SharedMerger)
    assert (top.alphabets == 2**32).sum() == 2


VALUES = st.sampled_from([-np.inf, -2.0, -1.0, 0.0, 0.5, 1.0, 3.0, np.inf, np.nan])


@st.composite
def codings(draw):
    edges = np.array(sorted(draw(st.sets(st.sampled_from([-2.0, 0.0, 0.5, 1.0, 2.0])))))
    codes = draw(st.lists(st.integers(0, 4), min_size=len(edges) + 1, max_size=len(edges) + 1))
    return Piece(("x",), IntervalEncoder((edges,), (np.array(codes),)))


@settings(max_examples=60)
@given(st.lists(codings(), min_size=2, max_size=3), st.lists(VALUES, min_size=1, max_size=9))
def test_the_union_of_thresholds_gives_back_each_models_own_codes(pieces, values):
    values, pieces = np.array([values]), {str(i): it for i, it in enumerate(pieces)}
    shared = shared_encoder(pieces, as_codes=True)
    sent = shared.piece.encoder.encode(values)
    assert len(sent) == 1
    for target, piece in pieces.items():
        assert shared.views[target].take(sent).tolist() == piece.encoder.encode(values).tolist()


@pytest.mark.parametrize("last", [Ridge, DecisionTreeRegressor])
def test_models_may_know_different_categories_and_the_calendar(last):
    def fit(target, modes):
        known = TRAINING.with_columns(a_mode=pl.Series(modes).gather(np.arange(1000) % 2))
        table = feature_table(keys, known).to_frame().to_pandas()
        coded = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["a_mode"]),
            ("passthrough", [CHANNELS[0], "hour"]),
        )
        wanted = table[target] + 10 * (table["a_mode"] == modes[1])
        return make_pipeline(coded, last()).fit(table[["a_mode", CHANNELS[0], "hour"]], wanted)

    keys = pipeline(["load", "heat"], features={"hour": {"calendar": "hour"}})
    models = {"load": fit("load", ["idle", "fast"]), "heat": fit("heat", ["idle", "slow"])}
    bundle = split(keys, models, TRAINING.with_columns(a_mode=pl.lit("idle")))
    live = rows(1, 30).with_columns(a_mode=pl.Series(["slow", "fast", "idle"] * 20))
    made, table = replay(bundle, live).predictions, feature_table(keys, live).to_frame().to_pandas()
    for target, model in models.items():
        np.testing.assert_allclose(made[f"{target}_prediction"], model.predict(table), rtol=1e-5)


def test_a_node_answers_for_all_targets_to_the_cloud_and_to_its_own_sink():
    bundle = united("mixed", CHAIN, offload="never")
    done = replay(bundle, GAPPY)
    assert set(done.predictions["made_at"]) == {"node"}
    assert_as_by_themselves("mixed", done, figures=False)

    lines, store, (top,) = [], Store(), bundle.inputs
    sink = PendingAnswers(bundle.pipeline, lines.append, None, store, Counters())
    given = top.stacked({name: TRAINING[name].to_numpy()[:20] for name in CHANNELS})
    answerer = Answerer(bundle, 0, DiskJoinStore(store, "a"), sink, compiled=False)
    list(answerer.answer_joined([Joined("one", 0, 20, [Run(0, 20, given, b"\3\3\3")])]))
    table = to_table(some_predictions(star("mixed")))
    for name in table.columns[2:-6]:
        assert [line[name] for line in lines] == pytest.approx(table[name].to_list(), abs=1e-3)


def test_each_target_keeps_within_its_own_tolerance_and_ends_exact():
    tolerance = {"state": 0.02, "load": 0.2, "heat": 5.0}
    keys = {"max_delay": "40ms", "send": "on_change"}
    bundle = united("mixed", tolerance=tolerance, **keys)
    summary = replay(bundle, TRAINING).summary
    for target, most in tolerance.items():
        assert summary["targets"][target]["live_error"] <= most
        assert bundle.cloud.report["targets"][target]["tolerance"]["tolerance"] == most
    assert (
        summary["wire_bytes"] < 0.7 * 1000 * united("mixed", **keys).cloud.report["bytes"]["wire"]
    )
    assert_as_by_themselves("mixed", replay(bundle, GAPPY))


def some_predictions(bundle):
    values = {name: TRAINING[name].to_numpy()[:20] for name in CHANNELS}
    runs = [Run(0, 20, node.partials(values), b"\3") for node in bundle.inputs]
    ready = Ready((0, bundle.id), [Joined("one", 0, 20, runs)], [])
    (predictions,) = predict(Catalogue(bundle), 99, [ready])
    return predictions


@pytest.mark.parametrize("mix", ["trees", "mixed"])
def test_kafka_gets_the_columns_of_the_table_and_a_load_test_reads_them_back(mix):
    made = some_predictions(star(mix))
    record = b"[%b]" % json_lines(made)[0][1:].tobytes()
    table = to_table(made).drop("time")
    read = pl.DataFrame(json.loads(record)).drop("time")
    assert read.columns == table.columns
    assert read.cast(table.schema).equals(table)
    values = PredictionReader(made.bundle).read([(0, b"one", record)]).values
    np.testing.assert_allclose(values, rows_of(made.outcome), rtol=1e-6)


def test_a_load_test_through_brokers_finds_every_target_right(mosquitto, kafka, pipeline_name):
    brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}
    bundle = united("mixed", name=pipeline_name)
    (stage,) = load_test(bundle, TRAINING, **brokers, sites=2, rate=200, duration="1s").stages
    assert (stage.wrong, stage.lost) == (0, 0)
    assert stage.predictions >= 100


def test_the_cloud_keeps_a_live_error_for_each_target():
    final = some_predictions(united("mixed", send="on_change"))
    shifted = replace(final.outcome, prediction=final.outcome.prediction + np.c_[[0, 2, 3]])
    watch = LiveWatch(counters := Counters())
    watch("", replace(final, evidence=[bytes([3, 3, Evidence.ASSUMED])], outcome=shifted))
    watch("", final)
    assert counters.levels == pytest.approx(
        {
            "live_error_state": 0,
            "least_live_recall_state": 1,
            "live_error_load": 2,
            "live_error_heat": 3,
        }
    )
    (site,) = final.sites
    note = read_site_note(SiteNote(site, None, 0, watch.error_at(site)).to_json())
    assert note.live_error == {"state": 0, "load": 2, "heat": 3}
    told = _live_errors([{"site": site, "site_live_error": note.live_error}])
    assert f"of heat, in the units of `tolerance`: 3 at {site}." in told


def test_drift_shows_in_the_frames_that_several_targets_share():
    long, later = rows(0, 6000), rows(1, 50_000)
    models = {MAKERS[kind][0]: fitted(kind) for kind in MIXES["trees"][:2]}
    bundle = split(pipeline(list(models)), models, long)
    noise = np.random.default_rng(0).normal(size=len(later))
    shaken = later.with_columns(pl.col("^b_.*$") + pl.col("^b_.*$").std() * pl.Series(noise) * 2)
    calm, grown = (replay(bundle, it).summary["drift"] for it in (later, shaken))
    assert calm["refresh_due"] is False
    assert (grown["node"], grown["refresh_due"]) == ("b", True)


def test_a_csv_file_is_added_to_after_a_restart_but_not_with_a_target_that_it_lacks(tmp_path):
    for _ in range(2):
        file = GrowingFile(tmp_path / "live.csv")
        file.write(some_predictions(star("trees")), ())
        with pytest.raises(OSError, match='no column "heat_prediction"'):
            file.write(some_predictions(star("mixed")), ())
        file.close()
    assert pl.read_csv(tmp_path / "live.csv")["load_prediction"].count() == 40
