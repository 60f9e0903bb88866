import re

import numpy as np
import polars as pl
import pytest
from sklearn.covariance import EllipticEnvelope
from sklearn.linear_model import LogisticRegression, Ridge

from tests import sensors
from tests.factoring.anomaly import machine
from thinwire import UserError, replay, split
from thinwire.cli.main import main
from thinwire.flows.alert_steps.rules_file import load_rules
from thinwire.recordings.simulator import simulated_pipeline

ROWS = sensors.rows().with_columns(
    mood=pl.when(pl.col("load") > pl.col("load").median())
    .then(pl.lit("busy"))
    .otherwise(pl.lit("calm"))
)
FEATURES = ROWS.select(sensors.channels()).to_pandas()


@pytest.fixture(scope="module")
def bundles():
    models = {
        "load": Ridge().fit(FEATURES, ROWS["load"]),
        "mood": LogisticRegression(max_iter=1000).fit(FEATURES, ROWS["mood"]),
    }
    detector = EllipticEnvelope(random_state=0).fit(FEATURES)
    made = {it: split(simulated_pipeline(target=it), models[it], ROWS) for it in models}
    made["both"] = split(simulated_pipeline(target=list(models)), models, ROWS)
    return made | {"detector": split(simulated_pipeline(target=[]), detector, ROWS)}


def onsets(predictions, is_bad):
    turns = is_bad & ~is_bad.shift(fill_value=False).over("site")
    return predictions.filter(turns).select("site", "time").rows()


LOAD = float(ROWS["load"].median())


@pytest.mark.parametrize(
    ("model", "rule", "is_bad"),
    [
        ("load", {"above": LOAD}, pl.col("prediction") > LOAD),
        ("load", {"below": LOAD}, pl.col("prediction") < LOAD),
        ("mood", {"is": "busy"}, pl.col("prediction") == "busy"),
        ("mood", {"is_not": ["busy"]}, pl.col("prediction") != "busy"),
        ("mood", {"column": "p_calm", "above": 0.7}, pl.col("p_calm") > 0.7),
        ("both", {"column": "mood_prediction", "is": "calm"}, pl.col("mood_prediction") == "calm"),
        ("both", {"column": "load_prediction", "above": LOAD}, pl.col("load_prediction") > LOAD),
        ("detector", {"is": True}, pl.col("prediction")),
        ("detector", {"column": "score", "above": 0}, pl.col("score") > 0),
    ],
)
def test_a_rule_fires_on_any_column_as_the_predictions_show(bundles, model, rule, is_bad):
    done = replay(bundles[model], ROWS, alerts={"alerts": {"it": rule}})
    expected = onsets(done.predictions, is_bad)
    assert done.alerts.select("site", "start").rows() == expected
    assert done.summary["alerts"]["it"]["onsets"] == len(expected) > 0


def test_missing_input_makes_an_alert_unknown_and_names_what_is_quiet(bundles):
    at = pl.int_range(pl.len())
    rows = sensors.rows(sites=1, ticks=2000).with_columns(
        pl.when(~at.is_between(100, 599)).then(pl.col(sensors.channels("b"))),
        pl.when(~at.is_between(700, 1199)).then(pl.col(channel := sensors.channels("a")[0])),
    )
    start = np.datetime64(rows["time"][0].replace(tzinfo=None), "ns")
    always = {"above": -1e9}
    rules = {"alerts": {"all": always, "of_b": always | {"needs": "b"}}, "quiet": {"site": "1s"}}
    found = replay(bundles["load"], rows.filter(~at.is_between(1300, 1399)), alerts=rules).alerts
    ticks = (pl.col("start", "end").dt.epoch("ns") - start.astype(int)) // sensors.STEP_NS
    assert found.select("rule", "source", "state", ticks).rows() == [
        ("all", None, "firing", 0, None),
        ("of_b", None, "firing", 0, None),
        ("all", None, "unknown", 424, 600),
        ("of_b", None, "unknown", 424, 600),
        ("quiet_device", "b", "firing", 424, 600),
        ("all", None, "unknown", 1024, 1200),
        ("quiet_channel", channel, "firing", 1024, 1200),
        ("quiet_site", None, "firing", 1324, 1400),
    ]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("needs", [{}, {"needs": "a_noise"}])
def test_windows_that_lost_rows_have_emptied_do_not_clear_a_detector_s_alert(every, needs):
    at = pl.int_range(pl.len())
    rows = machine.changed(machine.rows(), "a_noise", lambda it: it + 3, slice(300, None))
    rows = rows.filter(~at.is_between(400, 459) | (at % every > 0))
    rule = {"is": True, "for": "20s", "clear_for": "3s", "unknown_after": "20s", **needs}
    rules = {"alerts": {"fault": rule}}
    found = replay(machine.detector(), rows, alerts=rules).alerts.filter(rule="fault")
    assert found.select("state", pl.col("end").is_null()).rows() == [
        ("firing", True),
        ("unknown", False),
    ]


@pytest.mark.parametrize(
    ("model", "rule", "message"),
    [
        ("load", {"abov": 1}, 'Did you mean "above"?'),
        ("load", {}, "as in above = 0.9"),
        ("load", {"is": 1}, "is a number"),
        ("load", {"above": "1"}, "expected a number"),
        ("load", {"above": float("nan")}, "a finite number"),
        ("load", {"above": 1, "clear_below": 2}, "so that it can clear"),
        ("load", {"above": 1, "below": 2}, "so that it can clear"),
        ("load", {"above": 1, "clear_above": 0}, "it goes with below"),
        ("load", {"above": 1, "for": 30}, "expected a duration"),
        ("load", {"above": 1, "needs": ["z"]}, 'no device or channel "z"'),
        ("mood", {"is": "bsy"}, 'expected one of "busy", "calm", got "bsy"'),
        ("mood", {"is": []}, "expected one of"),
        ("mood", {"is": "busy", "above": 1}, "does not go with is"),
        ("detector", {"above": 1}, "is one of false, true"),
        ("both", {"above": 1}, "Its columns are load_prediction, mood_prediction, mood_p_busy"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(bundles, model, rule, message):
    with pytest.raises(UserError, match=r"alerts\.it\..*" + re.escape(message)):
        load_rules({"alerts": {"it": rule}}, bundles[model])


@pytest.mark.parametrize(("digits", "message"), [(400, "a finite number"), (5000, "expected TOML")])
def test_a_limit_of_too_many_digits_is_refused(bundles, tmp_path, digits, message):
    (path := tmp_path / "rules.toml").write_text(f"alerts.it.above = {'9' * digits}")
    with pytest.raises(UserError, match=message):
        load_rules(path, bundles["load"])


def test_the_command_lists_onsets_and_writes_episodes(bundles, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    bundles["mood"].save("bundle")
    ROWS.write_parquet("rows.parquet")
    (tmp_path / "rules.toml").write_text('[alerts.busy]\nis = "busy"\nfor = "200ms"')
    asked = "--alerts rules.toml --alerts-output alerts.csv"
    with pytest.raises(SystemExit) as stop:
        main(f"replay bundle rows.parquet -o out.csv {asked}".split())
    assert not stop.value.code
    first = pl.read_csv("alerts.csv", try_parse_dates=True).row(0, named=True)
    assert f"{first['site']}: busy from {first['start']:%F %T}" in capsys.readouterr().out
