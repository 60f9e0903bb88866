import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from tests.factoring.neural.tiny import TINY, pipeline, quick_compilation, rows, task  # noqa: F401
from thinwire.bundle.bundle import load_bundle
from thinwire.cli.train import command
from thinwire.factoring.neural import kinds
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.operators.errors import UserError


@pytest.fixture(scope="module")
def plain():
    return train(pipeline(), rows(), model="mlp", rate_weight=0, **TINY)


def test_training_again_gives_the_same_bundle(plain):
    assert kinds.train_mlp(task(), rate_weight=0, **TINY).again(task().whole()).id == plain.id


def test_a_silent_device_leaves_what_the_other_can_tell(plain):
    report, commonest = plain.cloud.report, rows()["level"].value_counts(normalize=True).max()
    assert report["training"]["test"] > 0.9
    assert min(own["score"] for own in report["silent"].values()) > commonest + 0.1


def test_the_rate_weight_buys_bytes(plain):
    thrifty = kinds.train_mlp(task(), rate_weight=0.1, **TINY)
    assert thrifty.cloud.report["bytes"]["body"] < 0.8 * plain.cloud.report["bytes"]["body"]


def test_a_deployed_network_needs_neither_jax_nor_onnx(plain, tmp_path):
    plain.save(path := tmp_path / "model.tw")
    script = (
        "import sys; from thinwire.bundle.bundle import load_bundle;"
        "load_bundle(sys.argv[1]).node('a').silence;"
        "print(sorted({'jax', 'onnx', 'onnxruntime', 'numba', 'polars'} & set(sys.modules)))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert loaded.strip() == "['onnxruntime']"


@pytest.mark.parametrize(
    ("model", "options"),
    [("lstm", {}), ("lstm", {"placement": "cloud"}), ("conv", {"widths": (8, 12), "drift": 0})],
)
def test_networks_with_a_memory_learn_what_happened_two_ticks_ago(model, options):
    dated = pipeline("delayed", features={"minute": {"calendar": "minute"}})
    settings = TINY | {"look_back": 3, "time_scaling": 0, "device_dropout": 0.1} | options
    bundle = train(dated, rows()[:2000], test=rows()[2000:], model=model, **settings)
    assert bundle.cloud.look_back == (3 if "placement" in options else 1)
    assert bundle.cloud.report["calendar"] == ["minute"]
    assert bundle.cloud.report["training"]["test"] < 0.45
    assert bundle.cloud.report["score"]["value"] < 0.45


def test_a_window_of_statistics_gets_raw_samples_of_the_same_length():
    windowed = pipeline(window={"length": "200ms", "hop": "80ms"})
    table = feature_table(kinds.prepare_pipeline(windowed, "conv", {}), rows()[:50])
    assert {"a_x_mean", "a_x_raw0", "b_y_raw4"} <= table.values.keys()
    assert table.pipeline.features.hop_ticks == 2
    with pytest.raises(UserError, match=r"--look-back: .*\[window\]"):
        kinds.prepare_pipeline(windowed, "conv", {"look_back": 4})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("mlp", {"bits": 9}, "--bits: expected a whole number from 1 to 8, or 32"),
        ("mlp", {"bits": {"a": 32}}, "for every device or for none"),
        ("mlp", {"k": {"A": 2}}, 'no device "A". Did you mean "a"'),
        ("mlp", {"k": 2.5}, "--k: expected a whole number"),
        ("mlp", {"prune": 1}, "--prune: expected a number from 0 to 0.95"),
        ("mlp", {"rate_weight": float("nan")}, "--rate-weight"),
        ("mlp", {"widths": "48"}, "--widths: expected a list"),
        ("mlp", {"epoch": 3}, 'Did you mean "epochs"'),
        ("mlp", {"temperature": 3}, "only with --teacher"),
        ("mlp", {"placement": "cloud"}, "only with --model lstm"),
        ("lstm", {"placement": "edge"}, "devices or cloud"),
        ("lstm", {"look_back": 0}, "--look-back"),
        ("conv", {"widths": ()}, "at least one width"),
        ("ppr", {"k": {"a": 2}}, "one number for ppr"),
        ("ppr", {"k": 0}, "--k"),
    ],
)
def test_a_wrong_setting_is_refused_before_training(model, options, message):
    with pytest.raises(UserError, match=message):
        train(pipeline(), rows(), model=model, **options)


def test_a_missing_extra_is_named_before_any_data_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(UserError, match=r'^[^\n]*pip install "thinwire\[neural\]"$'):
        train(pipeline(), "absent.csv", model="mlp")


def test_the_command_takes_settings_by_device_and_saves_the_teacher(plain, tmp_path):
    (tmp_path / "pipeline.toml").write_text(
        'name = "tiny"\nstep = "40ms"\nrecording = { time = "time", target = "level" }\n'
        'devices = { a.channels = ["a_*"], b.channels = ["b_*"] }\n'
    )
    rows().to_parquet(tmp_path / "rows.parquet")
    plain.save(tmp_path / "old.tw")
    files = [tmp_path / "pipeline.toml", tmp_path / "rows.parquet", "-o", tmp_path / "new.tw"]
    options = "--k 2,b=1 --bits 3,b=8 --widths 8 --cloud-widths 8 --epochs 1 --json --teacher"
    arguments = [*map(str, files), *options.split(), str(tmp_path / "old.tw")]

    refused = CliRunner().invoke(command, arguments)
    assert "applies to networks" in str(refused.exception)
    done = CliRunner().invoke(command, [*arguments, "--model", "mlp"], catch_exceptions=False)
    bundle = load_bundle(json.loads(done.stdout)["bundle"])
    np.testing.assert_array_equal(bundle.node("a").alphabets, [9, 8])
    np.testing.assert_array_equal(bundle.node("b").alphabets, [257])
    assert load_bundle(tmp_path / "new.tw.teacher").id == plain.id
