"""Models that another version of XGBoost saved: read as it read them, or refused unloaded."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import skops.io
import xgboost

from thinwire.factoring.importers.model_files import load_model
from thinwire.factoring.importers.xgboost_versions import require_readable
from thinwire.operators.errors import UserError

FILES = Path(__file__).parent / "xgboost_files"
INSTALLED = tuple(map(int, xgboost.__version__.split(".")[:2]))
IS_READ = {"plain-3.4": True, "dart-3.4": INSTALLED >= (3, 4), "vector-2.1": INSTALLED < (3, 2)}


@pytest.mark.parametrize("form", ["json", "ubj"])
@pytest.mark.parametrize("name", IS_READ)
def test_a_file_predicts_as_it_did_where_it_was_saved_or_is_refused(name, form):
    if not IS_READ[name]:
        with pytest.raises(UserError, match=f"XGBoost {name[-3:]} saved this model"):
            load_model(FILES / f"{name}.{form}")
        return
    table = np.loadtxt(FILES / f"{name}.csv", delimiter=",")
    matrix = xgboost.DMatrix(table[:, :2], feature_names=["a_x", "b_x"])
    answers = load_model(FILES / f"{name}.{form}").predict(matrix)
    assert answers.reshape(len(table), -1)[:, -1] == pytest.approx(table[:, 2], rel=1e-6)


@pytest.mark.parametrize("form", ["json", "ubj"])
@pytest.mark.parametrize(
    ("name", "refusing", "reading", "reason"),
    [("dart-3.4", "3.3.0", "3.4.0", "dart weights"), ("vector-2.1", "3.2.0", "3.1.1", "crash")],
)
def test_the_refusal_depends_on_the_installed_version(name, refusing, reading, reason, form):
    content = (FILES / f"{name}.{form}").read_bytes()
    require_readable(content, reading)
    with pytest.raises(UserError, match=reason):
        require_readable(content, refusing)


@pytest.mark.parametrize("form", ["json", "ubj"])
def test_a_newer_file_with_categorical_splits_is_refused(form):
    codes = np.arange(60.0).reshape(-1, 1) % 3
    matrix = xgboost.DMatrix(codes, codes == 1, feature_types=["c"], enable_categorical=True)
    content = xgboost.train({"nthread": 1}, matrix, 1).save_raw(form)
    with pytest.raises(UserError, match="categorical splits"):
        require_readable(content, "3.0.5")


@pytest.mark.parametrize(
    "save",
    [
        lambda model, path: path.write_bytes(pickle.dumps(model)),
        lambda model, path: joblib.dump(model, path, 3),
        skops.io.dump,
    ],
)
def test_a_booster_from_a_later_version_is_found_inside_other_files(save, tmp_path, monkeypatch):
    model = xgboost.XGBRegressor(n_estimators=1, n_jobs=1).fit([[0], [1]], [0, 1])
    state, load = model.get_booster().__getstate__(), xgboost.Booster.__setstate__
    stamp = b"\x03i%ci%c" % INSTALLED
    later = state | {"handle": state["handle"].replace(stamp, b"\x03i\x09i\x00")}
    with monkeypatch.context() as patch:
        patch.setattr(xgboost.Booster, "__getstate__", lambda self: later)
        save([model], tmp_path / "model")
    with pytest.raises(UserError, match=r"XGBoost 9\.0 saved this model"):
        load_model(tmp_path / "model", allow_pickle=True)
    assert xgboost.Booster.__setstate__ is load
