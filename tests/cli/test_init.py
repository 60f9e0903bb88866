import json

import pytest

from thinwire.bundle.pipeline import load_pipeline
from thinwire.cli.main import main


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.txt").write_text("1.5 2\n2.5 7\n0.5 3\n")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["init", "log.txt", *arguments])
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_what_the_data_cannot_settle_is_asked_for_and_can_be_set(init):
    status, _, error = init()
    assert status == 2
    assert "recording.rate" in error
    assert "--set KEY=VALUE" in error
    status, output, _ = init("--set", "rate=25Hz", "--set", 'columns=["a_x", "b_x"]', "--json")
    pipeline = load_pipeline(json.loads(output)["output"])
    assert (status, pipeline.step_ns, list(pipeline.devices)) == (0, 40_000_000, ["a", "b"])


def test_a_file_is_replaced_only_by_force_and_a_recording_never(init, tmp_path):
    path = tmp_path / "thinwire.toml"
    path.write_text("mine")
    assert (init("--set", "rate=1")[0], path.read_text()) == (2, "mine")
    assert init("--set", "rate=1", "--force", "-o", "log.txt")[0] == 2
    assert init("--set", "rate=1", "--force")[0] == 0
    assert load_pipeline(path).name == "log"
