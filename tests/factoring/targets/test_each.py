"""The commands, for a pipeline with several targets."""

import json

import numpy as np
import polars as pl
import pytest
import xgboost

from tests.factoring.neural import tiny
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from thinwire import UserError, load_bundle, refresh, replay, train, tune
from thinwire.bundle.pipeline import load_pipeline
from thinwire.cli.main import main
from thinwire.factoring.table import feature_table
from thinwire.factoring.targets.union import unite
from thinwire.recordings.simulator import simulate, simulated_pipeline

TARGETS = ["state", "load"]
ROWS = simulate(ticks=900, devices=2, channels=2)


def pipeline(target=TARGETS, **keys):
    return simulated_pipeline(devices=2, target=target, **keys)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ROWS.write_csv("rows.csv")

    def run(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), "--json"])
        printed = capsys.readouterr()
        assert (stopped.value.code or 0) == code, printed.err
        return printed.err if code else (json.loads(printed.out), printed.err)

    run("init rows.csv --target state --target load --set max_delay=1s -o p.toml")
    return run


def test_a_recording_goes_through_features_train_inspect_replay_and_refresh(run, tmp_path):
    written, _ = run("features p.toml rows.csv -o table.csv")
    assert pl.read_csv("table.csv").columns == ["site", "time", *written["features"], *TARGETS]

    trained, text = run("train p.toml rows.csv --model tree -o one.bundle")
    assert [own["metric"] for own in trained["targets"].values()] == ["accuracy", "rmse"]
    apart = sum(own["alone"]["wire"] for own in trained["targets"].values())
    assert trained["bytes"]["wire"] < 0.7 * apart
    assert f"As 2 deployments, they would take {apart:,.1f} bytes." in text

    facts, text = run("inspect one.bundle --report page.html")
    assert facts["targets"]["load"]["classes"] is None
    assert "== load ==" in text
    assert "RMSE of load" in (tmp_path / "page.html").read_text()

    summary, text = run("replay one.bundle rows.csv -o made.parquet")
    right = (pl.read_parquet("made.parquet")["state_prediction"] == ROWS["state"]).mean()
    assert summary["targets"]["state"]["score"]["value"] == pytest.approx(right)
    assert f"state: accuracy {right:.2%}" in text

    later = simulate(ticks=1500, devices=2, channels=2, seed=1)
    later.with_columns(pl.col("^a_.*$") + 4).write_csv("later.csv")
    refreshed, _ = run("refresh one.bundle later.csv -o two.bundle")
    before, after = (run(f"replay {it}.bundle later.csv -o p.csv")[0] for it in ("one", "two"))
    for target, sign in zip(TARGETS, (1, -1), strict=True):
        assert refreshed["targets"][target]["checks"][0]["passed"]
        old, new = (it["targets"][target]["score"]["value"] for it in (before, after))
        assert sign * (new - old) > 0


def test_split_takes_a_file_for_each_target_by_name(run):
    values, states = ROWS.select("^._.*$").to_pandas(), sorted(set(ROWS["state"]))
    labels = ROWS["state"].rank("dense").to_numpy() - 1
    xgboost.XGBClassifier(n_estimators=2, n_jobs=1).fit(values, labels).save_model("s.json")
    (load := xgboost.XGBRegressor(n_estimators=2, n_jobs=1)).fit(values, ROWS["load"].to_numpy())
    load.save_model("l.json")
    rest = "--data rows.csv -o b.bundle"

    run(f"split p.toml load=l.json state=s.json --classes state={','.join(states)} {rest}")
    made = replay("b.bundle", ROWS).predictions
    assert made.columns[2:4] == ["state_prediction", f"state_p_{states[0]}"]
    np.testing.assert_allclose(made["load_prediction"], load.predict(values), rtol=1e-6)

    for models, complaint in [
        ("s.json l.json", "as in state=s.json"),
        ("s.json", "predicts 1 target, and p.toml names 2: state, load"),
        ("state=s.json", 'no model for the target "load"'),
        ("state=s.json laod=l.json", 'no target "laod". Did you mean "load"?'),
        ("state=s.json state=l.json", "named twice"),
        ("state=s.json load=l.json --classes a,b,c,d", 'target "load": l.json: --classes'),
    ]:
        assert complaint in run(f"split p.toml {models} {rest}", code=2)


def test_tune_holds_each_target_to_the_loss_and_writes_a_page(run, tmp_path):
    tuned, _ = run("tune p.toml rows.csv --model linear --max-loss 0.3 -o b.bundle --report p.html")
    for own in tuned["targets"].values():
        assert own["tuning"]["trials"][own["tuning"]["chosen"]]["validation"]["loss"] <= 0.3
    assert (tmp_path / "p.html").read_text().count("<h2>Trials</h2>") == 2


def test_a_limit_of_bytes_is_for_all_targets_together():
    keys = pipeline(["load", "a_copy"]) | {"devices": {"a": {"channels": ["*_*"]}}}
    rows = ROWS.with_columns(a_copy=pl.nth(2) ** 2)
    bundle = tune(keys, rows, model="tree", max_bytes=1.5)
    assert bundle.cloud.report["bytes"]["payload"] <= 1.5
    assert "a_copy" not in bundle.channels


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (pipeline(["state", "State"]), "expected different names"),
        (pipeline(["state", ""]), "expected different names"),
        (pipeline([str(it) for it in range(65)]), "at most 64"),
        (pipeline(["state", "lod"]), 'no column "lod". Did you mean "load"?'),
        (pipeline(send="on_change", tolerance={"state": 0.01}), "tolerance.load: missing"),
        (pipeline(send="on_change", tolerance=2), 'target "state": .*share of labels below 1'),
        (pipeline(offload="learnt"), "there are several targets"),
        (pipeline() | {"devices": {"a": {"channels": ["load"]}}}, '"load" is the target'),
    ],
)
def test_mistakes_are_named(keys, complaint):
    with pytest.raises(UserError, match=complaint):
        train(keys, ROWS, model="linear")


def test_class_weights_go_to_the_targets_that_have_the_classes():
    rows, state = ROWS.with_columns(high=(pl.col("load") > 13).cast(int)), ROWS["state"][0]

    def used(weights, targets=("state", "load", "high")):
        bundle = train(pipeline(list(targets)), rows, model="linear", class_weights=weights)
        return [it["training"]["class_weights"] for it in bundle.cloud.report["targets"].values()]

    assert used("balanced", TARGETS) == ["balanced", None]
    assert used({state: 3, "1": 2}) == [{state: 3}, None, {"1": 2}]
    with pytest.raises(UserError, match='there is no class "7"'):
        used({"7": 2})


def test_a_list_of_one_target_keeps_the_plain_names():
    listed, plain = (train(pipeline(it), ROWS, model="linear") for it in (["load"], "load"))
    assert listed.id == plain.id
    assert "prediction" in replay(listed, ROWS).predictions.columns


def test_networks_keep_their_teachers_through_a_refresh(tmp_path):
    keys, path = tiny.pipeline(["level", "amount"]), tmp_path / "m.bundle"
    teachers = {"amount": train(tiny.pipeline("amount"), tiny.rows(), model="linear")}
    settings = tiny.TINY | {"epochs": 2, "teacher": teachers, "save_teacher": f"{path}.teacher"}
    train(keys, tiny.rows(), model="mlp", **settings).save(path)
    assert [it.name for it in tmp_path.glob("*.teacher")] == ["m.bundle.amount.teacher"]
    summary = refresh(path, tiny.rows().drop(columns="amount")).summary["targets"]
    assert summary["amount"]["teacher"]["id"] == load_bundle(teachers["amount"]).id
    assert summary["level"]["rows"]["teacher"] == summary["amount"]["rows"]["targets"] == 0


def test_a_network_that_looks_back_shares_a_gateway_with_trees():
    keys = tiny.pipeline(["delayed", "level"])
    keys["devices"]["b"]["parent"] = "a"
    table = feature_table(keys, tiny.rows())
    looking = tiny.TINY | {"model": "lstm", "placement": "cloud", "look_back": 3, "epochs": 1}
    members = {
        target: train(load_pipeline(keys).aimed_at(target), tiny.rows(), **options)
        for target, options in {"delayed": looking, "level": {"model": "tree"}}.items()
    }
    gappy = tiny.rows()[:200].assign(b_x=lambda it: it["b_x"].where(it.index % 9 > 1))
    made = replay(unite(members, table), gappy).predictions
    for target, member in members.items():
        own = replay(member, gappy).predictions["prediction"]
        assert made[f"{target}_prediction"].to_list() == own.to_list()
