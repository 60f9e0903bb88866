"""A bundle whose top node answers is tuned, load tested and watched for drift like any other."""

import numpy as np
import polars as pl
import pytest

from tests import sensors
from tests.answering import LONE, STAR, TINY, doubting, learnt, never, pipeline, with_keys
from thinwire import replay, train, tune
from thinwire.factoring.table import feature_table
from thinwire.factoring.tuning import search
from thinwire.flows.load.run import load_test

ROWS = sensors.rows()
BUNDLES = {
    "a gateway's numbers": lambda: never(sensors.bundle(parents=sensors.STAR)),
    "a lone device that looks back": lambda: never(
        train(pipeline(), ROWS, model="conv", look_back=8, **TINY)
    ),
    "exits": lambda: doubting(learnt()),
}


@pytest.fixture(scope="module", params=BUNDLES)
def bundle(request):
    return BUNDLES[request.param]()


def test_what_is_sent_offline_concludes_as_a_replay_does(bundle):
    table = feature_table(bundle.pipeline, ROWS)
    (codes,) = bundle.sent(table.values, table.site_index, table.ticks)
    offline = bundle.cloud.output.labels(bundle.conclude(codes, table.ticks).prediction)
    np.testing.assert_array_equal(offline, replay(bundle, ROWS).predictions["prediction"])


def test_a_load_test_plays_answers_and_finds_them_right(bundle, mosquitto, kafka, pipeline_name):
    brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}
    played = with_keys(bundle, name=pipeline_name)
    (stage,) = load_test(played, ROWS, **brokers, sites=2, rate=200, duration="1s").stages
    assert (stage.wrong, stage.lost) == (0, 0)
    assert stage.predictions >= 100


def test_answers_that_flicker_as_they_never_did_in_training_show_drift():
    bundle = train(pipeline(offload="never"), ROWS, model="tree")
    shuffled = ROWS.with_columns(pl.col(sensors.channels()).shuffle(0))
    usual, odd = (replay(bundle, it).summary["drift"]["size_ratio"] for it in (ROWS, shuffled))
    assert usual == pytest.approx(1, abs=0.1)
    assert odd > 2


@pytest.mark.parametrize(
    ("devices", "keys", "settings"),
    [
        (LONE, {"offload": "never"}, {"model": "xgboost"}),
        (STAR, {"offload": "never"}, {"model": "linear"}),
        (STAR, {}, {"model": "mlp", "exits": True, **TINY, "epochs": 2, "k": 1, "bits": 1}),
    ],
    ids=["trees", "linear", "exits"],
)
def test_tune_judges_a_node_by_the_bytes_of_its_answers(devices, keys, settings, monkeypatch):
    monkeypatch.setattr(search, "MAX_TRIALS", 2 if "exits" in settings else 8)
    monkeypatch.setattr(search, "_FINE_SHARES", ())
    tuned = tune(pipeline(devices, **keys), ROWS, max_loss=0.02, **settings)
    report, done = tuned.cloud.report, replay(tuned, ROWS)
    assert set(done.predictions["made_at"]) != {"cloud"}
    assert report["bytes"]["payload"] <= report["tuning"]["untuned"]["bytes"]["payload"]
    sent = done.summary["payload_bytes"] / ROWS.height
    assert report["bytes"]["payload"] == pytest.approx(sent, rel=0.1)
