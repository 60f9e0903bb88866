import json

import pytest

from thinwire.cli.main import main
from thinwire.recordings.simulator import simulate

PIPELINE = """
name = "simulated"
step = "40ms"
max_delay = "1s"
recording = {time = "time", site = "site", target = "state"}
devices = {a = {channels = ["a_*"]}, b = {channels = ["b_*"]}, c = {channels = ["c_*"]}}
"""
TUNE = "tune thinwire.toml rows.parquet --model tree -o tuned.tw"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "thinwire.toml").write_text(PIPELINE)
    simulate(ticks=1000).write_parquet("rows.parquet")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_tune_writes_a_bundle_and_the_page_that_inspect_writes_again(run, tmp_path):
    status, out, err = run(f"{TUNE} --max-loss 0.05 --report tuned.html --json")
    trials = json.loads(out)["tuning"]["trials"]
    assert status == 0
    assert "worst with a device silent" in err
    assert run("inspect tuned.tw --report again.html")[0] == 0
    page = (tmp_path / "tuned.html").read_text(encoding="utf-8")
    assert page == (tmp_path / "again.html").read_text(encoding="utf-8")
    assert all(f"at {trial['test']['wire']:.2f} bytes" in page for trial in trials)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "one of --max-loss, --max-wire and"),
        ("--max-loss 0.1 --report absent/page.html", "there is no folder"),
        ("--max-loss 0.1 --report tuned.tw", "is also the bundle"),
    ],
)
def test_a_mistake_exits_2_before_any_training(run, tmp_path, options, message):
    status, _, err = run(f"{TUNE} {options}")
    assert (status, message in err) == (2, True)
    assert not (tmp_path / "tuned.tw").exists()


@pytest.mark.parametrize("command", ["train", "tune --max-loss 0.1"])
@pytest.mark.parametrize(
    ("options", "option"),
    [
        ("-o rows.parquet", "-o"),
        ("--model mlp --teacher own.json -o own.json", "-o"),
        ("--model mlp --teacher own.json --save-teacher own.json -o new.tw", "--save-teacher"),
    ],
)
def test_no_input_is_overwritten(run, tmp_path, command, options, option):
    (tmp_path / "own.json").write_text("{}")
    status, _, err = run(f"{command} thinwire.toml rows.parquet {options}")
    assert status
    assert f"one of the inputs. Give {option} another name" in err
