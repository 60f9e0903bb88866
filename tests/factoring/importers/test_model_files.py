import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import joblib
import lightgbm
import pytest
import skops.io
import xgboost
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from tests.conformance.families import catboost_model
from thinwire.factoring.split import split
from thinwire.operators.errors import UserError
from thinwire.recordings.simulator import simulate, simulated_pipeline

PIPELINE = simulated_pipeline(devices=2)
DATA = simulate(sites=1, ticks=200, devices=2).to_pandas()
DATA["a_mode"] = DATA["state"].astype("category")
X, Y = DATA.filter(like="_"), DATA["load"]


@pytest.fixture(scope="module")
def boosters():
    matrix = xgboost.DMatrix(X, Y, enable_categorical=True)
    settings = {"verbose": -1, "num_threads": 1, "min_data_per_group": 5}
    light = lightgbm.train(settings, lightgbm.Dataset(X, Y), 3)
    extreme = xgboost.train({"nthread": 1}, matrix, 3)
    return {
        "json": (extreme, bytes(extreme.save_raw("json"))),
        "ubj": (extreme, bytes(extreme.save_raw("ubj"))),
        "txt": (light, light.model_to_string().encode()),
    }


def split_bytes(content, folder, **options):
    (folder / "model").write_bytes(content)
    return split(PIPELINE, folder / "model", DATA, **options)


@pytest.mark.parametrize(
    ("kind", "resave"),
    [
        ("ubj", bytes),
        ("json", bytes),
        ("json", lambda text: b"\xef\xbb\xbf" + json.dumps(json.loads(text), indent=2).encode()),
        ("txt", bytes),
        ("txt", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n\r\n"),
    ],
)
def test_a_saved_booster_gives_the_same_bundle_as_in_memory(kind, resave, boosters, tmp_path):
    model, content = boosters[kind]
    assert split_bytes(resave(content), tmp_path).id == split(PIPELINE, model, DATA).id


@pytest.mark.parametrize("kind", ["json", "ubj", "txt"])
@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.8, 0.999])
def test_a_file_cut_short_is_refused_by_name(kind, share, boosters, tmp_path):
    content = boosters[kind][1]
    with pytest.raises(UserError, match=f"^{tmp_path / 'model'}: "):
        split_bytes(content[: int(len(content) * share)], tmp_path)


def test_a_tree_that_leads_back_into_itself_is_refused_before_it_is_run(boosters, tmp_path):
    document = json.loads(boosters["json"][1])
    document["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 0
    with pytest.raises(UserError, match=r"damaged|cannot be read"):
        split_bytes(json.dumps(document).encode(), tmp_path)


def prepared(last):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    front = make_column_transformer(
        (OneHotEncoder(), ["a_mode"]), (numbers, make_column_selector(dtype_include="number"))
    )
    return make_pipeline(front, last)


@pytest.mark.parametrize(
    "model",
    [
        prepared(linear_model.PoissonRegressor()),
        prepared(ensemble.RandomForestRegressor(2, max_depth=3)),
        prepared(ensemble.GradientBoostingRegressor(n_estimators=2)),
        prepared(xgboost.XGBRegressor(n_estimators=2, n_jobs=1)),
        lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1),
        ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=["a_mode"]),
    ],
)
def test_a_skops_file_gives_the_same_bundle_as_in_memory(model, tmp_path):
    content = skops.io.dumps(model.fit(X, Y))
    assert split_bytes(content, tmp_path).id == split(PIPELINE, model, DATA).id


def test_a_skops_file_with_an_unknown_function_is_not_loaded(tmp_path):
    with pytest.raises(UserError, match=r"json\.dumps, which thinwire does not trust"):
        split_bytes(skops.io.dumps(FunctionTransformer(json.dumps)), tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", [0, 5])
def test_a_pickle_is_not_run_unless_allowed(protocol, tmp_path):
    with pytest.raises(UserError, match="pickle"):
        split_bytes(pickle.dumps(Touches(tmp_path / "ran"), protocol), tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("compress", [0, 3, "gzip", "xz"])
def test_an_allowed_joblib_file_gives_the_same_bundle(compress, tmp_path):
    model = prepared(linear_model.Ridge()).fit(X, Y)
    joblib.dump(model, tmp_path / "model", compress)
    with pytest.raises(UserError, match="--allow-pickle"):
        split(PIPELINE, tmp_path / "model", DATA)
    loaded = split(PIPELINE, tmp_path / "model", DATA, allow_pickle=True)
    assert loaded.id == split(PIPELINE, model, DATA).id


def test_a_parameter_search_loads_from_a_skops_file(tmp_path):
    search = GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}, cv=2)
    search.fit(X.select_dtypes("number"), Y)
    assert split_bytes(skops.io.dumps(search), tmp_path).id == split(PIPELINE, search, DATA).id


@pytest.mark.parametrize("kind", ["cbm", "json"])
def test_a_catboost_file_is_never_blamed_on_another_library(kind, tmp_path, monkeypatch):
    model = catboost_model("regression").fit(X.select_dtypes("number"), Y)
    model.save_model(str(tmp_path / "whole"), format=kind)
    content = (tmp_path / "whole").read_bytes()
    for share in (0.3, 0.9):
        with pytest.raises(UserError, match="cannot be read as a CatBoost model"):
            split_bytes(content[: int(len(content) * share)], tmp_path)
    monkeypatch.setitem(sys.modules, "catboost", None)
    with pytest.raises(UserError, match="pip install catboost"):
        split_bytes(content, tmp_path)


@pytest.mark.parametrize("member", ["model/data.pkl", "model.weights.h5"])
def test_a_network_in_its_own_format_is_sent_to_the_onnx_exporter(member, tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        packed.writestr(member, "")
    with pytest.raises(UserError, match="Export it to ONNX"):
        split_bytes(content.getvalue(), tmp_path)
