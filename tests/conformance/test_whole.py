"""Models that run whole: ONNX files, what devices send for them, and how that composes."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper
from scipy.special import expit, softmax
from skl2onnx import to_onnx
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

from tests.conformance import onnx_graphs
from tests.conformance.families import same
from tests.conformance.onnx_graphs import chain, convolution, linear, run
from tests.conformance.running import outcome, predict
from tests.conformance.small_models import AMOUNT, GRADE, MODE, PIPELINE, X, split_on, timed
from thinwire.factoring.split import split
from thinwire.factoring.table import feature_table
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["b_x", "a_y", "b_y", "a_x"]
INPUTS = X[NAMES].to_numpy()


def perceptron(outputs, *last, **options):
    return onnx_graphs.perceptron(np.zeros(4), np.ones(4), outputs, last, **options)


def from_file(model, folder, rows=X, **options):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return split_on(path, rows, **{"feature_names": NAMES} | options)


@pytest.mark.parametrize(
    ("model", "options", "link"),
    [
        (perceptron(3), {"classes": "abc"}, lambda it: softmax(it, axis=1)),
        (perceptron(3, "Softmax", batch=1), {}, np.asarray),
        (perceptron(3, "LogSoftmax"), {"predict": "classes"}, np.exp),
        (perceptron(1), {"predict": "classes"}, lambda it: expit(it * [-1, 1])),
        (perceptron(1, "Sigmoid"), {"classes": "ab"}, lambda it: abs(it - [1, 0])),
        (convolution(2, 2, 3), {"predict": "classes"}, lambda it: softmax(it, axis=1)),
    ],
)
def test_a_network_gives_its_own_probabilities(model, options, link, tmp_path):
    ours, theirs = outcome(from_file(model, tmp_path, **options), X), link(run(model, INPUTS))
    same(ours.probabilities.T, theirs, 1e-6)
    same(ours.prediction, theirs.argmax(axis=1), 0)


def test_the_target_says_whether_one_output_is_a_number_or_a_class():
    pipeline, model = PIPELINE | {"recording": {"target": "y"}}, perceptron(1)
    for target, classes in ((AMOUNT, None), (GRADE > 0, (0, 1))):
        bundle = split(pipeline, model, timed(X).assign(y=target), feature_names=NAMES)
        assert bundle.cloud.output.classes == classes


def test_an_export_from_scikit_learn_keeps_its_names_texts_and_imputer(tmp_path):
    rows = X.astype(np.float32).assign(b_mode=MODE)
    rows.loc[::7, "a_x"] = np.nan
    front = make_column_transformer(
        (OneHotEncoder(), ["b_mode"]), (SimpleImputer(strategy="median"), list(X))
    )
    model = make_pipeline(front, LogisticRegression()).fit(rows, GRADE.map("abc".__getitem__))
    bundle = from_file(to_onnx(model, rows[:1]), tmp_path, rows[MODE != "eco"], feature_names=None)
    same(predict(bundle, rows), model.predict(rows), 0)
    same(outcome(bundle, rows).probabilities.T, model.predict_proba(rows), 1e-5)
    usual = MODE[MODE != "eco"].mode()[0]
    same(predict(bundle, rows.assign(b_mode="new")), model.predict(rows.assign(b_mode=usual)), 0)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (KMeans(3, random_state=0), None),
        (BayesianRidge(), {"return_std": True}),
        (GaussianMixture(3, random_state=0), {"score_samples": True}),
        (IsolationForest(n_estimators=2, random_state=0), {"score_samples": True}),
        (RandomForestRegressor(2, max_depth=3, random_state=0), {"decision_leaf": True}),
    ],
    ids=lambda it: type(it).__name__,
)
def test_other_outputs_of_an_export_are_not_taken_for_its_prediction(model, options, tmp_path):
    rows = INPUTS.astype(np.float32)
    opsets = {"": 18, "ai.onnx.ml": 3}
    graph = to_onnx(model.fit(rows, AMOUNT), rows[:1], options=options, target_opset=opsets)
    bundle, theirs = from_file(graph, tmp_path), model.predict(rows)
    same(predict(bundle, X), theirs < 0 if isinstance(model, IsolationForest) else theirs, 1e-5)


def test_a_row_that_the_graph_cannot_answer_spoils_no_other(tmp_path):
    roots = chain([("Sqrt", [], {}), linear(4, 1)], [4])
    looked_up = chain(
        [("Cast", [], {"to": 7}), ("Gather", [np.arange(9.0)], {}), linear(4, 1)], [4]
    )
    looked_up.graph.node[1].input.reverse()
    for model, wild in ((roots, -1), (looked_up, 99)):
        bundle, rows = from_file(model, tmp_path, X.abs()), X.abs()
        expected = predict(bundle, rows)
        rows.loc[40, "a_x"], expected[40] = wild, predict(bundle, rows * np.nan)[0]
        same(predict(bundle, rows), expected, 0)


def elsewhere(place):
    """A model with weights in another file, in one of the places where a tensor can be."""
    model = perceptron(1)
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")
    if place != "weights":
        node = helper.make_node("Constant", [], [tensor.name], value=tensor)
        del model.graph.initializer[0]
        if place == "branch":
            branch = helper.make_graph([node], "branch", [], [])
            node = helper.make_node("If", ["input"], ["unused"], then_branch=branch)
        (model.functions.add() if place == "function" else model.graph).node.insert(0, node)
    return model


def with_operator(kind, domain):
    model = perceptron(1)
    model.graph.node.append(helper.make_node(kind, ["output"], ["more"], domain=domain))
    return model


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        *((elsewhere(it), {}, "another file") for it in ("weights", "node", "branch", "function")),
        (with_operator("EPContext", "com.microsoft"), {}, "EPContext, which needs code or files"),
        (with_operator("PyOp", "ai.onnx.contrib"), {}, "ai.onnx.contrib.PyOp"),
        (with_operator("Nothing", ""), {}, "cannot load"),
        (perceptron(1), {"feature_names": None}, "--feature-names"),
        (perceptron(3), {}, "--predict classes"),
        (perceptron(1), {"threshold": 1}, "--predict outliers"),
        (chain([("Relu", [], {})], ["length"]), {}, "fixed size for each row"),
        (chain([("Softmax", [], {"axis": 0}), linear(4, 1)], [4]), {}, "each row alone"),
        (chain([("ReduceSum", [], {})], [4]), {}, "rows as its first axis"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_onnx_file_that_cannot_run_is_refused_with_the_reason(model, options, reason, tmp_path):
    with pytest.raises(UserError, match=reason):
        from_file(model, tmp_path, **options)


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.9])
def test_an_onnx_file_cut_short_is_refused_by_name(share, tmp_path):
    content = perceptron(1).SerializeToString()
    (tmp_path / "model").write_bytes(content[: max(int(len(content) * share), 1)])
    with pytest.raises(UserError, match=f"^{tmp_path / 'model'}: cannot be read as ONNX"):
        split_on(tmp_path / "model", feature_names=NAMES)


def test_a_large_offset_in_the_scores_hides_no_difference(monkeypatch):
    model = SVR().fit(X, AMOUNT + 10_000)
    split_on(model)
    true = SVR.predict
    monkeypatch.setattr(SVR, "predict", lambda self, rows: true(self, rows) + 0.05)
    with pytest.raises(UserError, match="a raw score differs"):
        split_on(model)


def test_float64_travels_only_where_float32_would_change_the_answer():
    for offset, widths in ((0, [2, 4]), (1e6, [4, 5])):
        rows = X.assign(a_x=X["a_x"] + offset)
        network = MLPRegressor(hidden_layer_sizes=(5,), max_iter=5, random_state=0)
        model = make_pipeline(StandardScaler(), network).fit(rows, AMOUNT)
        bundle = split_on(model, rows)
        assert [len(node.silence) for node in bundle.inputs] == widths
        same(predict(bundle, rows), model.predict(rows), 1e-6)


@pytest.mark.parametrize("decimals", [1, 20])
def test_a_tolerance_saves_messages_through_a_gateway_and_holds(decimals):
    walks = np.random.default_rng(0).normal(size=(1500, 4)).cumsum(axis=0) / 40
    rows = timed(pd.DataFrame(walks, columns=NAMES).round(decimals))
    rows.loc[700:720, "a_x"] += 0.0123
    rows.loc[900:950, "b_y"] = np.nan
    devices = PIPELINE["devices"] | {"b": {"channels": ["b_*"], "parent": "a"}}
    pipeline = PIPELINE | {"devices": devices, "max_delay": "1s", "send": "on_change"}
    model, summaries = perceptron(1), []
    expected = run(model, rows[NAMES].fillna(rows[NAMES].mean()).to_numpy())[:, 0]
    for keys in ({}, {"tolerance": 0.08}):
        replayed = replay(split(pipeline | keys, model, rows, feature_names=NAMES), rows)
        same(replayed.predictions["prediction"].to_numpy(), expected, 1e-6)
        assert replayed.predictions["missing_channels"][920].to_list() == ["b_y"]
        summaries.append(replayed.summary)
    assert 0 < summaries[1]["live_error"] <= 0.08
    assert summaries[1]["wire_bytes"] < summaries[0]["wire_bytes"] / 2


@pytest.mark.parametrize(
    ("name", "file"), [("occupancy", "room_occupancy"), ("beijing", "beijing_air")]
)
def test_real_sensors_need_at_most_half_of_float32(name, file, data_dir):
    """Frames have one tick each, and the rows come after those that the bundle was made on."""
    rows = pd.read_parquet(data_dir / f"{file}.parquet")[:8000]
    names = [it for it in rows.select_dtypes("number") if not it.startswith(("room", "tiantan"))]
    early, late = rows[:7000], rows[7000:]
    model = onnx_graphs.perceptron(early[names].mean().values, early[names].std().values, 1)
    bundle = split(EXAMPLES / f"{name}.toml", model, early, feature_names=names)
    sent = replay(bundle, late).summary
    print({key: sent[key] / sent["predictions"] for key in ("body_bytes", "float32_bytes")})
    assert sent["body_bytes"] <= sent["float32_bytes"] / 2


@pytest.mark.parametrize("keys", [{"offload": "never"}, {"flash": "8kB"}], ids=str)
def test_windows_and_the_calendar_reach_a_whole_model_wherever_it_runs(keys):
    devices = PIPELINE["devices"] | {"b": {"channels": ["b_*"], "parent": "a"}}
    derived = {"a_mean": {"channel": "a_x", "stat": "mean", "length": "4s"}}
    derived |= {"hour": {"calendar": "hour"}}
    pipeline, rows = PIPELINE | {"devices": devices, "features": derived}, timed(X.round(1))
    table = feature_table(pipeline, rows).to_frame().to_pandas()[["hour", "b_x", "a_mean"]]
    model = make_pipeline(SimpleImputer(), SVR()).fit(table, AMOUNT)
    predictions = replay(split(pipeline | keys, model, rows), rows).predictions
    same(predictions["prediction"].to_numpy(), model.predict(table), 1e-5)
