import json

import numpy as np
import polars as pl
import pytest

from tests import sensors
from thinwire.bundle.bundle import load_bundle
from thinwire.cli.main import main
from thinwire.factoring.refresh import refresh
from thinwire.factoring.train import train
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.recordings.simulator import simulate, simulated_pipeline

OLD = sensors.rows(ticks=1000)
SMALL = {"widths": (12,), "cloud_widths": (12,), "k": 2, "epochs": 25, "batch": 64}


def moved(seed, ticks=1000):
    """Other sites, at which one device's sensors read too high."""
    rows = simulate(ticks=ticks, seed=seed)
    return rows.with_columns(pl.col(sensors.channels("b")) + 2.0, site="new" + pl.col("site"))


def scored(bundle, rows):
    return replay(bundle, rows).summary["score"]["value"]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["refresh", *map(str, arguments), "--json"])
    return ended.value.code or 0, json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def tree():
    return train(simulated_pipeline(), OLD, model="tree")


@pytest.fixture(scope="module")
def student(tree, tmp_path_factory):
    path = tmp_path_factory.mktemp("refresh") / "first.tw"
    teaching = {"teacher": tree, "save_teacher": f"{path}.teacher"}
    train(simulated_pipeline(), OLD, model="mlp", **teaching, **SMALL).save(path)
    return path


def test_a_student_is_distilled_again_from_a_teacher_that_learnt_the_few_targets(student, tmp_path):
    some = moved(1).with_columns(pl.when(pl.col("site") == "newsite1").then("state"))
    done = refresh(student, some, output=tmp_path / "new.tw")
    first, new = load_bundle(student), load_bundle(tmp_path / "new.tw")
    assert scored(new, moved(2)) > scored(first, moved(2)) + 0.2
    assert done.summary["rows"] == {"targets": 1000, "teacher": 1000}
    assert [check["against"] for check in done.summary["checks"]] == ["targets"]
    assert done.summary["teacher"]["retrained"]
    assert load_bundle(tmp_path / "new.tw.teacher").id == done.summary["teacher"]["id"]
    assert new.cloud.report["network"]["settings"] == first.cloud.report["network"]["settings"]
    assert new.cloud.output.classes == first.cloud.output.classes
    assert new.pipeline.source == first.pipeline.source


def test_a_missing_or_replaced_teacher_is_named(student, tmp_path):
    load_bundle(student).save(tmp_path / "first.tw")
    with pytest.raises(UserError, match=r"first\.tw\.teacher: the bundle's teacher is not here"):
        refresh(tmp_path / "first.tw", moved(1))
    load_bundle(student).save(tmp_path / "first.tw.teacher")
    with pytest.raises(UserError, match="expected the teacher"):
        refresh(tmp_path / "first.tw", moved(1))


def test_without_targets_the_check_is_against_the_teacher_which_is_kept(tree, tmp_path):
    teacher = train(simulated_pipeline(), moved(3), model="linear")
    done = refresh(tree, moved(1).drop("state"), teacher=teacher, output=tmp_path / "new.tw")
    assert [check["against"] for check in done.summary["checks"]] == ["teacher"]
    assert scored(done.bundle, moved(2)) > scored(tree, moved(2)) + 0.2
    assert refresh(tmp_path / "new.tw", moved(4).drop("state")).teacher.id == teacher.id


def test_the_rollout_is_for_all_sites_only_if_the_old_data_was_checked(tree, tmp_path, capsys):
    tree.save(tmp_path / "a.tw")
    moved(1).write_parquet(tmp_path / "new.parquet")
    OLD.write_parquet(tmp_path / "old.parquet")
    given = (tmp_path / "a.tw", tmp_path / "new.parquet", "-o", tmp_path / "b.tw")
    status, said = run(capsys, *given)
    assert status == 0
    assert "--site newsite1 --site newsite2" in said["rollout"]
    forgetful = scored(tmp_path / "b.tw", OLD)
    status, said = run(capsys, *given, "--data", tmp_path / "old.parquet", "--max-forgetting", 0.2)
    assert status == 0
    assert "--all" in said["rollout"]
    assert [check["recording"] for check in said["checks"]] == ["new", "old"]
    assert scored(tmp_path / "b.tw", OLD) > forgetful + 0.1


def test_a_model_that_is_worse_is_not_written(tree, tmp_path, capsys):
    tree.save(tmp_path / "a.tw")
    OLD.write_parquet(tmp_path / "old.parquet")
    contrary = simulate(ticks=4000, seed=1).with_columns(
        pl.col("state").replace({"idle": "cutting", "cutting": "idle"})
    )
    contrary.write_parquet(tmp_path / "new.parquet")
    given = (tmp_path / "a.tw", tmp_path / "new.parquet", "--data", tmp_path / "old.parquet")
    status, said = run(capsys, *given, "-o", tmp_path / "b.tw")
    assert (status, said["bundle"]) == (3, None)
    assert [check["passed"] for check in said["checks"]] == [True, False]
    assert not list(tmp_path.glob("b.*"))


def test_a_class_that_the_recording_lacks_is_not_forgotten(tree):
    partial = moved(1).filter(pl.col("state") != "idle")
    with pytest.raises(UserError, match=r'"idle", which the model would forget.*--data'):
        refresh(tree, partial)
    predicted = replay(refresh(tree, partial, data=OLD, max_forgetting=1).bundle, OLD).predictions
    assert (predicted.filter(OLD["state"] == "idle")["prediction"] == "idle").mean() > 0.8


def test_a_new_class_is_counted_and_left_out(tree):
    rows = moved(1).with_columns(pl.Series("state", ["new"] * 7 + list(moved(1)["state"][7:])))
    done = refresh(tree, rows)
    assert done.summary["left_out"]["unknown_class"] == 7
    assert done.bundle.cloud.output.classes == tree.cloud.output.classes


def test_a_number_is_refreshed_with_new_categories_unless_its_range_would_be_forgotten():
    def geared(rows, names):
        return rows.with_columns(a_gear=pl.Series(np.resize(np.repeat(names, 9), len(rows))))

    first = train(simulated_pipeline(target="load"), geared(OLD, ["low", "top"]), model="linear")
    new = geared(moved(1), ["high", "low"]).with_columns(
        pl.col("load") + 3 * (pl.col("a_gear") == "high")
    )
    assert scored(refresh(first, new).bundle, new) < 0.2 < scored(first, new)
    with pytest.raises(UserError, match="forget the rest of its range"):
        refresh(first, new.with_columns(pl.col("load") / 10))


def test_what_cannot_be_refreshed_says_what_to_do_instead(tree, tmp_path):
    with pytest.raises(UserError, match=r"no teacher to label it\. Add targets, or .*--teacher"):
        refresh(tree, moved(1).drop("state"))
    with pytest.raises(UserError, match="thinwire split"):
        refresh(sensors.bundle(), moved(1))
    with pytest.raises(UserError, match="Record for longer"):
        refresh(tree, moved(1, ticks=60))
    tree.save(tmp_path / "a.tw")
    with pytest.raises(UserError, match="needed to roll back"):
        refresh(tmp_path / "a.tw", moved(1), output=tmp_path / "a.tw")


def test_a_bundle_whose_gateway_answers_is_followed_by_one_that_does(tree):
    pipeline = simulated_pipeline(offload="never")
    for device in "bc":
        pipeline["devices"][device]["parent"] = "a"
    first = train(pipeline, OLD, model="tree")
    new = refresh(first, moved(1), teacher=tree).bundle
    assert new.answering is not None
    assert scored(new, moved(2)) > scored(first, moved(2)) + 0.2
