import json

import numpy as np
import polars as pl
import pytest

from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.neural import kinds
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.boosting import boost_once
from thinwire.factoring.training.scores import predictions
from thinwire.factoring.training.sklearn_models import train_forest, train_tree
from thinwire.factoring.training_task import prepare_task
from thinwire.factoring.tune import tune
from thinwire.factoring.tuning import trees
from thinwire.factoring.tuning.features import narrowed, sent_features
from thinwire.factoring.tuning.search import added_loss
from thinwire.flows.replay import replay
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import UserError
from thinwire.recordings.simulator import simulate, simulated_pipeline

PIPELINE = simulated_pipeline(devices=4)
LONG_FRAMES = simulated_pipeline(devices=2) | {"max_delay": "20s"}
ROWS = simulate(devices=4, channels=2, ticks=1500)


def chosen(bundle):
    tuning = bundle.cloud.report["tuning"]
    return tuning["trials"][tuning["chosen"]]


@pytest.fixture(scope="module")
def tuned():
    return tune(PIPELINE, ROWS, model="tree", max_loss=0.05, holdout="time", refit=False)


def test_the_first_trial_is_what_train_gives(tuned):
    report = train(PIPELINE, ROWS, model="tree", holdout="time", refit=False).cloud.report
    trained = report["training"]
    untuned = tuned.cloud.report["tuning"]["trials"][0]
    assert untuned["test"]["score"] == trained["test"]
    assert untuned["validation"]["score"] == trained["validation"]
    assert tuned.cloud.report["tuning"]["untuned"]["silent"] == trained["silent"]
    assert tuned.cloud.report["tuning"]["untuned"]["bytes"] == report["bytes"]


def test_the_chosen_model_is_fitted_again_with_its_own_features_and_bins(tuned):
    again = tune(PIPELINE, ROWS, model="tree", max_loss=0.05)
    report = again.cloud.report
    assert report["tuning"] == tuned.cloud.report["tuning"]
    assert (report["rows"], report["training"]["refitted"]) == (len(ROWS), True)
    assert report["bytes"]["wire"] == pytest.approx(tuned.cloud.report["bytes"]["wire"], rel=0.03)
    task = prepare_task(PIPELINE, ROWS)
    assert (predictions(again, task.test) == task.answers(task.test)).mean() > 0.95


def test_rows_without_a_target_do_not_cut_the_measured_frames_short():
    rows = ROWS.with_columns(pl.when(pl.int_range(pl.len()) % 5 == 0).then("state"))
    bundle = train(PIPELINE, rows, model="linear")
    summary = replay(bundle, rows).summary
    payload = bundle.cloud.report["bytes"]["payload"]
    assert payload == pytest.approx(summary["payload_bytes"] / len(rows), rel=0.01)


def test_max_loss_takes_the_fewest_bytes_whose_loss_and_margin_are_within_it(tuned):
    trials = [trial["validation"] for trial in tuned.cloud.report["tuning"]["trials"]]
    within = [trial["wire"] for trial in trials if trial["loss_bound"] <= 0.05]
    assert chosen(tuned)["validation"]["wire"] == min(within) < 0.9 * trials[0]["wire"]
    for trial in trials:
        assert trial["loss"] == pytest.approx(trials[0]["score"] - trial["score"])


def test_a_saved_bundle_gives_the_reported_score_on_raw_values(tuned, tmp_path):
    tuned.save(tmp_path / "tuned.tw")
    bundle, task = load_bundle(tmp_path / "tuned.tw"), prepare_task(PIPELINE, ROWS)
    right = predictions(bundle, task.test) == task.answers(task.test)
    assert right.mean() == chosen(bundle)["test"]["score"] > 0.8
    json.dumps(bundle.cloud.report, allow_nan=False)


def test_bytes_are_those_of_whole_frames_however_rows_are_held_out(tuned):
    table = feature_table(PIPELINE, ROWS)
    payload = 0
    for node in tuned.inputs:
        for block in np.hsplit(node.partials(table.values), len(table) // 25):
            tick = int(table.ticks[0])
            run = Run(tick, tick + 25, block, bytes([Evidence.PRESENT]))
            payload += len(node.frames.pack([run], compiled=False)[0])
    assert chosen(tuned)["validation"]["payload"] == pytest.approx(payload / len(table))


def test_the_test_rows_do_not_sway_the_choice():
    test = simulate(devices=4, channels=2, ticks=400, seed=1)
    garbled = test.with_columns(pl.col("state").reverse(), pl.col("^a_.*$") * 2)
    bundles = [tune(PIPELINE, ROWS, model="tree", max_loss=0.03, test=it) for it in (test, garbled)]
    assert bundles[0].id == bundles[1].id


def test_max_bytes_takes_the_best_score_that_fits():
    calls = []
    bundle = tune(
        PIPELINE, ROWS, model="tree", max_bytes=1.5, progress=lambda *call: calls.append(call)
    )
    trials = [trial["validation"] for trial in bundle.cloud.report["tuning"]["trials"]]
    assert bundle.cloud.report["bytes"]["payload"] <= 1.5 < trials[0]["payload"]
    best = max(trial["score"] for trial in trials if trial["payload"] <= 1.5)
    assert chosen(bundle)["validation"]["score"] == best
    assert [done for done, total in calls if done < total] == list(range(len(trials) + 1))


def test_max_wire_counts_the_messages_that_a_tolerance_leaves():
    pipeline = PIPELINE | {"max_delay": "40ms", "send": "on_change", "tolerance": 0.02}
    most = 0.8 * train(pipeline, ROWS, model="tree").cloud.report["bytes"]["wire"]
    bundle = tune(pipeline, ROWS, model="tree", max_wire=most)
    summary = replay(bundle, ROWS).summary
    assert summary["wire_bytes"] / len(ROWS) <= 1.03 * most
    assert summary["live_error"] <= 0.02


def test_a_limit_below_one_header_is_refused_with_the_least_that_fits():
    with pytest.raises(UserError, match=r"least found is ([\d.]+).*headers.*max_delay") as error:
        tune(PIPELINE, ROWS, model="tree", max_bytes=0.1)
    least = float(str(error.value).split("least found is ")[1].split(",")[0])
    assert len(tune(PIPELINE, ROWS, model="tree", max_bytes=least).devices) == 1


@pytest.mark.parametrize("through_gateway", [False, True])
def test_a_linear_model_drops_the_device_that_adds_only_noise(through_gateway):
    pipeline = simulated_pipeline(devices=4, target="load")
    if through_gateway:
        pipeline["devices"]["b"]["parent"] = "a"
    noise = np.random.default_rng(0).normal(size=(2, len(ROWS)))
    rows = ROWS.with_columns(d_vibration=noise[0], d_current=noise[1])
    bundle = tune(pipeline, rows, model="linear", max_loss=0.01)
    assert bundle.cloud.report["unused"] == ["d"]


def test_a_winning_scout_is_trained_again_on_all_rows(monkeypatch):
    monkeypatch.setattr(trees, "SCOUT_ROWS", 600)
    trials = tune(PIPELINE, ROWS, model="tree", max_loss=0.05).cloud.report["tuning"]["trials"]
    made = {
        scout: {str(trial["settings"]) for trial in trials[1:] if trial["scout"] == scout}
        for scout in (True, False)
    }
    assert made[True] & made[False]


@pytest.mark.parametrize("model", ["xgboost", "forest"])
def test_encoders_of_raw_values_predict_as_the_model_of_bins_does(model):
    random = np.random.default_rng(0)
    rows = ROWS.with_columns(
        pl.when(pl.Series(random.random(len(ROWS)) > 0.1)).then("a_current").alias("a_current"),
        pl.col("b_current").round(1),
        c_mode=pl.when(pl.col("state") == "idle").then(pl.lit("off")).otherwise(pl.lit("on")),
    )
    task, fits = prepare_task(PIPELINE, rows), []

    def fit(binned):
        fits.append((boost_once if model == "xgboost" else train_forest)(binned))
        return fits[-1]

    space = trees.TreeSpace(task, fit, None)
    settings = trees.Selection(frozenset(task.training.values) - {"d_current"}, bins=4)
    bundle = space.fit(settings, scout=False)
    table = feature_table(PIPELINE, rows, like=task.training)
    binned = trees._binned(narrowed(table, settings.features), space._edges(settings))
    assert "d_current" not in sent_features(bundle)
    edges = [own for node in bundle.inputs for own in node.part.encoder.edges]
    assert np.mean([len(own) + 1 for own in edges]) <= 4.5
    for silent in ([], ["a"], ["c"]):
        expected = predictions(fits[0], binned, silent)
        np.testing.assert_array_equal(predictions(bundle, table, silent), expected)


def test_a_network_is_narrowed_through_its_own_settings():
    rows = simulate(devices=2, channels=1, ticks=600)
    small = {"k": 2, "bits": 1, "rate_weight": 0.5, "epochs": 2, "widths": [], "cloud_widths": []}
    bundle = tune(LONG_FRAMES, rows, model="mlp", max_loss=0.99, **small)
    assert chosen(bundle)["settings"] == {"k": 1, "bits": 1, "rate_weight": 0.5}
    assert [len(node.alphabets) for node in bundle.inputs] == [1]


def test_every_trial_learns_from_one_teacher(monkeypatch):
    teachers = []

    def train_teacher(task, *_, **__):
        teachers.append(train_tree(task))
        return teachers[-1]

    monkeypatch.setattr(kinds, "train_teacher", train_teacher)
    rows = simulate(devices=2, channels=1, ticks=600)
    small = {"k": 2, "bits": 1, "rate_weight": 0.5, "epochs": 2, "widths": [], "cloud_widths": []}
    report = tune(
        LONG_FRAMES, rows, model="mlp", max_loss=0.99, teacher="auto", **small
    ).cloud.report
    assert len(report["tuning"]["trials"]) > len(teachers) == 1
    taught = report["network"]["teacher"]
    assert (taught["id"], taught["file"]) == (teachers[0].id, None)


def test_errors_that_come_in_a_burst_get_a_wider_margin_than_scattered_ones():
    none, burst = np.zeros(3000), np.arange(3000) < 30
    scattered = np.random.default_rng(0).permutation(burst)
    (loss, wide), (same, narrow) = (
        added_loss(errors.astype(float), none, relative=False) for errors in (burst, scattered)
    )
    assert loss == same == pytest.approx(0.01)
    assert wide - loss > 3 * (narrow - loss) > 0


def test_the_loss_of_a_number_is_the_relative_rise_of_its_rmse():
    squares = np.random.default_rng(0).random(300)
    assert added_loss(squares * 1.21, squares, relative=True)[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got none"),
        ({"max_loss": 0.1, "max_bytes": 3}, "got --max-loss and --max-bytes"),
        ({"max_wire": -1}, "--max-wire: expected a number above 0"),
        ({"max_loss": 1}, "One point of accuracy"),
        ({"max_loss": float("nan")}, "expected a fraction"),
        ({"max_bytes": 0}, "above 0"),
        ({"max_loss": 0.1, "model": "xgbost"}, 'Did you mean "xgboost"'),
    ],
)
def test_a_wrong_goal_is_refused_before_anything_is_read(options, message):
    with pytest.raises(UserError, match=message):
        tune("absent.toml", "absent.csv", **options)
