"""What `train` chooses, and what it says about the result. All data is simulated."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.scores import outcome_of, predictions
from thinwire.factoring.training.uncertainty import score_interval
from thinwire.factoring.training_task import prepare_task
from thinwire.operators.errors import UserError

RANDOM = np.random.default_rng(0)
X, Z = RANDOM.normal(size=(2, 3000))


def recording(y, x=X, **columns):
    times = pl.Series(np.arange(len(y)) * 1000).cast(pl.Datetime("ms"))
    return pl.DataFrame({"time": times, "y": y, "x": x[: len(y)], **columns})


def pipeline(*channels, **layout):
    return {
        "name": "p",
        "step": "1s",
        "max_delay": "20s",
        "recording": {"time": "time", "target": "y", **layout},
        "devices": {name: {"channels": [name]} for name in channels or ["x"]},
    }


def scores(rows, model="linear", keys=None, **options):
    return train(keys or pipeline(), rows, model=model, **options).cloud.report["training"]


@pytest.mark.parametrize(("y", "kind"), [(3 * X + Z / 10, "linear"), (np.abs(X), "xgboost")])
def test_auto_takes_the_model_that_does_better(y, kind):
    report = scores(recording(y), "auto")
    best, other = report["candidates"]
    assert report["model"] == best["model"] == kind
    assert report["validation"] == best["validation"] < other["validation"]


def test_auto_takes_the_cheaper_of_two_that_tie():
    best, other = scores(recording(X > 0, X + np.sign(X)), "auto")["candidates"]
    assert best["validation"] == other["validation"] == 1
    assert best["wire"] < other["wire"]


@pytest.mark.parametrize("model", ["xgboost", "tree"])
def test_the_bundle_learns_from_the_held_out_rows_too_but_is_not_scored_on_them(model):
    is_late = np.arange(3000) >= 2600
    rows = recording(np.where(is_late, 10.5, np.sign(X)), np.where(is_late, -9, X))
    kept, refitted = (train(pipeline(), rows, model=model, refit=it) for it in (False, True))
    assert kept.cloud.report["training"]["test"] == refitted.cloud.report["training"]["test"] > 5
    late = feature_table(pipeline(), rows[2600:])
    assert predictions(kept, late).max() < 0 < 1 < predictions(refitted, late).min()


def test_nothing_learns_from_a_test_recording():
    rows, test = recording(X + Z), recording(-X[:500])
    assert len(prepare_task(pipeline(), rows, test=test).whole().training) == len(rows)
    first, other = (train(pipeline(), rows, model="linear", test=it) for it in (test, rows))
    assert np.array_equal(
        *(predictions(it, feature_table(pipeline(), test)) for it in (first, other))
    )


def test_rows_between_the_parts_are_fitted_too():
    keys = pipeline() | {"window": {"length": 10}}
    task, table = prepare_task(keys, recording(Z)), feature_table(keys, recording(Z))
    assert task.left_out["overlapping"] == 18
    assert task.whole().training.to_frame().equals(table.to_frame())


def test_a_model_that_knows_only_the_run_is_found_out_by_folds_of_whole_runs():
    run = np.arange(3000) // 100
    rows = recording(run % 2, run + X / 100, run=run)
    keys = pipeline(site="run")
    report = scores(rows, "tree", keys)
    assert (report["holdout"], report["folds"], report["rows"]["test"]) == ("site", 5, 3000)
    assert report["interval"][0] < report["test"] <= 0.5 < report["interval"][1]
    assert "no_better" in report["cautions"]
    assert scores(rows, "tree", keys, holdout="blocks")["test"] > 0.6


def test_the_interval_covers_the_truth_though_errors_come_in_bursts():
    task = prepare_task(pipeline(), recording(X > 0), test=recording(X > 0))
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        low, high = score_interval(task, (random.random(60) < 0.2).repeat(50).astype(float))
        covered += low <= 0.8 <= high
        assert high - low < 0.4
    assert covered > 180


@pytest.mark.parametrize(
    ("labels", "options", "cautions"),
    [
        ("ab" * 4, {}, {"cannot_tell"}),
        ("ab" * 4, {"predict": "number"}, {"cannot_tell"}),
        ("ab" * 5, {}, set()),
        ("ab" * 6 + "c", {}, {"few_stretches"}),
    ],
)
def test_too_few_stretches_are_said_to_be_too_few(labels, options, cautions):
    y = np.array([*map(ord, labels)]).repeat(100)
    report = scores(recording(y, y + X[: len(y)] / 10), "tree", **options)
    assert report["cautions"].keys() == cautions
    assert (report["interval"] is None) == ("cannot_tell" in cautions)


def test_labels_in_conflict_and_labels_spelt_two_ways_are_named():
    y, x = np.where(X > 0, "Walk", "walk"), X.copy()
    y[:50], y[50:70], x[:70] = "walk", "Walk", 0
    report = scores(recording(y, x))
    assert report["conflicts"] == {"rows": 20, "classes": ["Walk", "walk"]}
    assert report["cautions"].keys() == {"conflicting_labels", "similar_labels"}


def test_f1_and_auc_are_scikit_learns():
    rows = recording(X + Z > 1.5)
    bundle = train(pipeline(), rows, model="tree", test=rows)
    outcome, report = outcome_of(bundle, feature_table(pipeline(), rows)), bundle.cloud.report
    assert report["training"]["f1"] == pytest.approx(f1_score(rows["y"], outcome.prediction))
    auc = roc_auc_score(rows["y"], outcome.probabilities[1])
    assert report["training"]["auc"] == pytest.approx(auc)


@pytest.mark.parametrize("model", ["linear", "xgboost", "tree"])
@pytest.mark.parametrize("weights", ["balanced", {"true": 10}])
def test_a_weight_makes_a_rare_class_found(model, weights):
    rows = recording(X + Z > 2)
    plain, weighted = (scores(rows, model, class_weights=it) for it in (None, weights))
    assert plain["classes"][1]["recall"] + 0.25 < weighted["classes"][1]["recall"]


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (X, "balanced", "the target is a number"),
        (X > 0, "even", 'expected "balanced"'),
        (np.where(X > 0, "worn", "new"), {"warn": 2}, 'no class "warn". Did you mean "worn"'),
        (X > 0, {1: float("nan")}, "expected a number from"),
    ],
)
def test_weights_that_mean_nothing_are_refused(y, weights, message):
    with pytest.raises(UserError, match=message):
        prepare_task(pipeline(), recording(y), class_weights=weights)
