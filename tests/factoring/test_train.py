import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import KINDS, train
from thinwire.factoring.training.boosting import Boosting
from thinwire.factoring.training.examples import examples
from thinwire.factoring.training.scores import predictions
from thinwire.factoring.training_task import prepare_task
from thinwire.operators.errors import UserError

STATES = np.array(["off", "idle", "running"])


def machine(rows=1500, seed=0):
    """Simulated: two devices that each see a state, and a mode in text that shifts the power."""
    random = np.random.default_rng(seed)
    state = random.integers(3, size=rows // 10).repeat(10)
    mode = random.choice(["eco", "boost", "night"], rows)
    return pl.DataFrame(
        {
            "time": pl.Series((seed * rows + np.arange(rows)) * 1000).cast(pl.Datetime("ms")),
            "site": np.arange(rows) * 5 // rows,
            "a_load [kW]": state + random.normal(0, 0.15, rows),
            "a_mode": mode,
            "b_noise": state * 10 + random.normal(0, 1.5, rows),
            "state": STATES[state],
            "level": state + 1,
            "power": state * 2.0 + 3 * (mode == "eco") + random.normal(0, 0.05, rows),
        }
    )


def pipeline(target="state", **keys):
    return {
        "name": "machine",
        "step": "1s",
        "recording": {"time": "time", "site": "site", "target": target},
        "devices": {"a": {"channels": ["a_*"]}, "b": {"channels": ["b_*"]}},
    } | keys


@pytest.mark.parametrize("model", ["xgboost", "forest", "tree", "linear"])
def test_the_reported_score_is_that_of_the_saved_bundle_with_its_class_names(model, tmp_path):
    later = machine(500, seed=1)
    train(pipeline(), machine(), model=model, test=later).save(tmp_path / "bundle")

    bundle = load_bundle(tmp_path / "bundle")
    scores = json.loads(json.dumps(bundle.cloud.report["training"], allow_nan=False))
    predicted = bundle.cloud.output.labels(predictions(bundle, feature_table(pipeline(), later)))
    right = predicted == later["state"].to_numpy()
    assert scores["test"] == right.mean() > 0.97
    assert scores["baseline"]["test"] < 0.5
    recalls = {own["class"]: own["recall"] for own in scores["classes"]}
    assert recalls == {state: right[later["state"].to_numpy() == state].mean() for state in STATES}
    if model != "linear":
        assert min(scores["silent"].values()) > 0.95


@pytest.mark.parametrize("model", ["xgboost", "forest", "tree", "linear"])
def test_a_number_is_learnt_from_text_and_numbers_with_gaps_and_infinities(model):
    row = pl.int_range(pl.len())
    frame = machine().with_columns(
        a_mode=pl.when(row != 3).then("a_mode"),
        b_noise=pl.when(row % 50 > 0).then("b_noise"),
        b_dead=pl.when(row == 7).then(np.inf),
    )
    scores = train(pipeline("power"), frame, model=model).cloud.report["training"]
    assert scores["metric"] == "rmse"
    assert scores["test"] < scores["baseline"]["test"] / 4


@pytest.mark.parametrize("model", ["xgboost", "forest", "tree"])
def test_a_lone_device_learns_to_do_without_one_channel_and_the_cost_is_reported(model):
    frame = machine().with_columns(a_level=pl.col("level") * 1.0)
    alone = pipeline(devices={"a": {"channels": ["a_l*", "b_noise"]}})
    bundle = train(alone, frame, model=model, test=frame)
    reported = bundle.cloud.report["training"]["dead_channels"]
    table = feature_table(alone, frame)
    assert "a_level" in reported
    for channel, score in reported.items():
        dead = replace(table, values=table.values | {channel: np.full(len(table), np.nan)})
        labels = bundle.cloud.output.labels(predictions(bundle, dead))
        assert score == (labels == frame["state"].to_numpy()).mean() > 0.98


def test_a_few_whole_numbers_are_classes_unless_a_number_is_asked_for():
    assert prepare_task(pipeline("level"), machine()).classes == (1, 2, 3)
    assert prepare_task(pipeline("level"), machine(), predict="number").classes is None


def test_normalisation_and_coding_tables_come_from_the_training_rows():
    keys = pipeline(features={"z": {"channel": "b_noise", "normalise": "training"}})
    task = prepare_task(keys, machine())
    assert task.training.features["z"].centre == task.training.values["b_noise"].mean()
    assert task.test.features == task.training.features
    report = train(keys, machine(), model="tree", refit=False).cloud.report
    assert report["rows"] == len(task.training) < 0.75 * 1500


def test_a_rare_class_at_the_far_end_of_a_channel_keeps_its_threshold():
    frame, later = (
        machine(6000, seed).with_columns(state=pl.col("b_noise") > 23) for seed in (0, 1)
    )
    rare = train(pipeline(), frame, test=later).cloud.report["training"]["classes"][1]
    assert rare["rows"]["training"] < 0.01 * 6000
    assert rare["recall"] > 0.7


def test_a_model_with_few_thresholds_scores_raw_values_as_it_scored_intervals():
    task = prepare_task(pipeline("power"), machine())
    boosting = Boosting(task)
    edges = boosting.best_edges(boosting.fit().booster, 6)
    limited, validation = boosting.fit(edges), examples(task, task.validation)
    errors = limited.booster.inplace_predict(validation.values) - validation.answers
    assert sum(map(len, edges.values())) <= 7
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(limited.errors[0], rel=1e-9)


def test_a_forecast_is_compared_with_no_change():
    keys = pipeline("state", horizon="1s", devices={"a": {"channels": ["state", "b_noise"]}})
    later = machine(500, seed=1)
    scores = train(keys, machine(), model="tree", test=later).cloud.report["training"]
    same = later.select(pl.col("state") == pl.col("state").shift(-1).over("site")).mean().item()
    assert scores["baseline"] == {"name": "no change", "test": pytest.approx(same)}
    assert scores["left_out"]["no_target"] == 10


def test_a_class_that_only_the_test_rows_have_counts_as_wrong():
    later = machine(500, seed=1).with_columns(pl.col("state").replace("off", "broken"))
    scores = train(pipeline(), machine(), model="tree", test=later).cloud.report["training"]
    assert scores["unknown_class_rows"] == (later["state"] == "broken").sum()
    assert scores["test"] <= (later["state"] != "broken").mean()


def test_sites_can_be_held_out_even_if_each_has_a_class_of_its_own():
    own = pl.when(pl.int_range(pl.len()) % 300 < 30).then(pl.format("only {}", "site"))
    frame = machine().with_columns(state=own.otherwise("state"))
    scores = train(pipeline(), frame, holdout="site").cloud.report["training"]
    assert scores["rows"] == {"training": 900, "validation": 300, "test": 300}
    assert scores["unknown_class_rows"] == 30


def test_the_same_seed_gives_the_same_bundle():
    first, again, other = (train(pipeline(), machine(), seed=seed).id for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (pipeline(), {"model": "xgbost"}, f'{", ".join(KINDS)}.*Did you mean "xgboost"'),
        (pipeline(recording={"time": "time"}), {}, "recording.target: missing"),
        (pipeline("stat"), {}, 'no column "stat". Did you mean "state"'),
        (pipeline(), {"test": machine().drop("state")}, 'no column "state"'),
        (pipeline(devices={"a": {"channels": ["state"]}}), {}, "is the target"),
        (pipeline(), {"predict": "number"}, "holds text"),
        (pipeline("power"), {"predict": "classes"}, "1,500 different values"),
        (pipeline(horizon="1h"), {}, "no tick has both"),
        (pipeline(window={"length": 2, "features": []}), {}, "no device computes"),
    ],
)
def test_a_task_that_cannot_be_learnt_is_refused(keys, options, message):
    with pytest.raises(UserError, match=message):
        train(keys, machine(), **options)


def test_a_target_that_never_changes_is_refused():
    with pytest.raises(UserError, match='"off" in every training row'):
        train(pipeline(), machine().with_columns(state=pl.lit("off")))
