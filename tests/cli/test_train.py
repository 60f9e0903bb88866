import json

import polars as pl
import pytest

from thinwire.cli.main import main


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert not stopped.value.code, printed.err
    return json.loads(printed.out), printed.err


def test_the_raw_occupancy_file_goes_through_init_features_train_and_replay(
    data_dir, tmp_path, capsys
):
    recording = next((data_dir / "raw").rglob("Occupancy_Estimation.csv"))
    pipeline, bundle = tmp_path / "room.toml", tmp_path / "room.bundle"
    target, table, predicted = "Room_Occupancy_Count", tmp_path / "f.csv", tmp_path / "p.parquet"

    run(capsys, "init", recording, "--target", target, "-o", pipeline)
    written, _ = run(capsys, "features", pipeline, recording, "-o", table)
    scores, text = run(capsys, "train", pipeline, recording, "-o", bundle)
    run(capsys, "replay", bundle, recording, "-o", predicted)

    assert [own["class"] for own in scores["classes"]] == [0, 1, 2, 3]
    assert all(min(own["rows"].values()) > 0 for own in scores["classes"])
    assert scores["test"] > scores["baseline"]["test"] + 0.05
    assert f"{scores['test']:.1%}" in text
    truth = pl.read_csv(table, try_parse_dates=True)
    assert truth.columns == ["site", "time", *written["features"], target]
    got = pl.read_parquet(predicted)
    assert got["time"].dt.epoch().to_list() == truth["time"].dt.epoch().to_list()
    assert (got["prediction"] == truth[target]).mean() > 0.95


def test_a_missing_folder_is_refused_before_any_training(tmp_path, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["train", "none.toml", "none.csv", "-o", str(tmp_path / "nowhere" / "bundle")])
    assert stopped.value.code == 2
    assert "there is no folder" in capsys.readouterr().err


def test_the_rig_has_too_few_stretches_of_its_accumulator_to_tell(data_dir, tmp_path, capsys):
    pipeline = tmp_path / "rig.toml"
    pipeline.write_text(
        'name = "rig"\nstep = "1s"\n[recording]\ntime = "timestamp"\ntarget = "accumulator"\n'
        '[window]\nlength = "1min"\nhop = "1min"\n[devices.rig]\nchannels = ["TS*"]\n'
    )
    options = "--model", "tree", "--class-weights", "90=2, 100=3", "-o", tmp_path / "bundle"
    scores, text = run(capsys, "train", pipeline, data_dir / "hydraulic.parquet", *options)
    assert (scores["stretches"], scores["interval"]) == (12, None)
    assert scores["class_weights"] == {"90": 2, "100": 3}
    assert "Cannot tell how well this model will do" in text
