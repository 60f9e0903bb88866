import json

import pytest
import xgboost

from tests.conformance.onnx_graphs import perceptron
from thinwire.bundle.bundle import load_bundle
from thinwire.cli.main import main
from thinwire.recordings.simulator import STATES, simulate

PIPELINE = """
name = "test"
step = "40ms"
recording = { time = "time", site = "site", target = "state" }
devices = { a = { channels = ["a_*"] }, b = { channels = ["b_*"] } }
"""
DATA = simulate(sites=2, ticks=200, devices=2).to_pandas()
NAMES = list(DATA.filter(like="_"))
SPLIT = ["split", "thinwire.toml", "model.ubj", "--data", "site1.csv", "site2.csv", "-o", "out.tw"]
NAMED = [*SPLIT, "--feature-names", ",".join(NAMES)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "thinwire.toml").write_text(PIPELINE)
    for site, rows in DATA.groupby("site"):
        rows.to_csv(f"{site}.csv", index=False)
    matrix = xgboost.DMatrix(DATA[NAMES].to_numpy(), DATA["state"].map(STATES.index))
    settings = {"objective": "multi:softprob", "num_class": len(STATES), "nthread": 1}
    xgboost.train(settings, matrix, 3).save_model("model.ubj")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_split_writes_a_bundle_and_prints_its_report(run):
    status, out, err = run(*NAMED, "--classes", ",".join(STATES), "--expect", "site2.csv", "--json")
    printed, bundle = json.loads(out), load_bundle("out.tw")
    assert status == 0
    assert printed == {"bundle": "out.tw", "id": bundle.id} | bundle.cloud.report
    assert (printed["rows"], printed["expected"]["rows"]) == (400, 200)
    assert bundle.cloud.output.classes == tuple(STATES)
    assert f"accuracy on this data is {printed['score']['value']:.4g}" in err


def test_split_leads_with_the_wire_and_a_key_saves_what_it_says(run, tmp_path):
    (tmp_path / "thinwire.toml").write_text('max_delay = "40ms"' + PIPELINE)
    _, out, err = run(*NAMED, "--json")
    before = json.loads(out)
    assert f"{before['bytes']['wire']:,.1f} bytes a prediction" in err.splitlines()[1]
    assert 'With send = "on_change"' in err
    for saving in before["savings"]:
        keys = {"max_delay": "40ms"} | saving["keys"]
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        (tmp_path / "thinwire.toml").write_text(lines + PIPELINE)
        after = json.loads(run(*NAMED, "--json")[1])
        assert after["bytes"]["wire"] == pytest.approx(saving["wire"], rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SPLIT, "model.ubj: the model has no names"),
        ([*NAMED, "--categories", "a_mode"], "expected FEATURE=A,B"),
        ([*NAMED, "-o", "site1.csv"], "is one of the inputs"),
        ([*NAMED, "-o", "nowhere/out.tw"], "there is no folder"),
        (["features", "thinwire.toml", "site1.csv", "-o", "site1.csv"], "is one of the inputs"),
        ([name.replace(".ubj", ".json") for name in NAMED], "model.json: No such file"),
    ],
)
def test_a_mistake_exits_2_and_writes_no_bundle(run, tmp_path, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert not (tmp_path / "out.tw").exists()


def test_a_model_that_runs_whole_is_given_the_command_that_would_save_more(run, tmp_path):
    model = perceptron(DATA[NAMES].mean().values, DATA[NAMES].std().values, len(STATES))
    (tmp_path / "my model.onnx").write_bytes(model.SerializeToString())
    arguments = [it.replace("model.ubj", "my model.onnx") for it in NAMED]
    code, out, _ = run(*arguments, "--classes", ",".join(STATES))
    assert code == 0
    assert f"gives logits of {len(STATES)} classes" in out
    assert "saves less than a split" in out
    assert (
        "thinwire train thinwire.toml site1.csv site2.csv --model mlp --teacher 'my model.onnx' "
        f"--teacher-features {','.join(NAMES)} --teacher-classes {','.join(STATES)} -o "
    ) in out
