import pickle
from dataclasses import replace

import numpy as np
import pytest
import skops.io
import xgboost
from onnx import TensorProto, helper, numpy_helper
from scipy.special import softmax
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.factoring.neural.tiny import CHANNELS, TINY, pipeline, quick_compilation, rows, task  # noqa: F401
from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.neural.kinds import train_mlp
from thinwire.factoring.neural.teacher import read_teacher, soft_labels
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.scores import predictions
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SHUFFLED = ["b_x", "a_y", "b_y", "a_x"]


def said(teacher, own, **options):
    teacher = read_teacher(teacher, own.training, task_classes=own.classes, **options)
    return soft_labels(teacher, own.test, own.classes)


def frame(table):
    return table.to_frame().to_pandas()[SHUFFLED]


def linear_onnx(weights, batch="n"):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["input", "w"], ["logits"])],
        "linear",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, len(weights)])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, weights.shape[1]])],
        [numpy_helper.from_array(weights.astype(np.float32), "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


@pytest.mark.parametrize(("layers", "activation"), [((8, 5), "relu"), ((1,), "tanh")])
def test_a_scikit_learn_classifier_teaches_its_own_probabilities(layers, activation):
    network = MLPClassifier(layers, activation, max_iter=15, random_state=0)
    model = make_pipeline(StandardScaler(), network).fit(rows()[SHUFFLED], rows()["level"])
    order = [list(model.classes_).index(label) for label in task().classes]
    expected = model.predict_proba(frame(task().test))[:, order]
    np.testing.assert_allclose(np.exp(said(model, task())), expected, atol=1e-4)


def test_a_pickled_regressor_is_read_only_if_allowed(tmp_path):
    model = MLPRegressor(hidden_layer_sizes=(6,), max_iter=5, random_state=0)
    model.fit(rows()[SHUFFLED], rows()["amount"])
    (path := tmp_path / "mlp.pkl").write_bytes(pickle.dumps(model))
    own = task("amount")
    with pytest.raises(UserError, match=r"--teacher .*mlp\.pkl: .*--allow-pickle"):
        said(path, own)
    ours = said(path, own, allow_pickle=True)[:, 0]
    np.testing.assert_allclose(ours, model.predict(frame(own.test)), atol=1e-4)


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_a_scikit_learn_network_saved_with_skops_needs_no_pickle(tmp_path, solver):
    model = MLPClassifier((4,), solver=solver, max_iter=2, random_state=0)
    skops.io.dump(model.fit(rows()[SHUFFLED], rows()["level"]), path := tmp_path / "mlp.skops")
    np.testing.assert_array_equal(said(path, task()), said(model, task()))


def test_a_booster_that_numbers_its_classes_is_told_their_names():
    names, numbers = np.unique(rows()["level"], return_inverse=True)
    model = xgboost.XGBClassifier(n_estimators=4, n_jobs=1).fit(rows()[SHUFFLED], numbers)
    with pytest.raises(UserError, match="--teacher-classes"):
        said(model, task())
    order = names.searchsorted(task().classes)
    expected = model.predict_proba(frame(task().test))[:, order]
    np.testing.assert_allclose(np.exp(said(model, task(), classes=names)), expected, atol=1e-5)


@pytest.mark.parametrize("batch", ["n", 1])
def test_an_onnx_file_is_bound_by_name_and_never_by_position(tmp_path, batch):
    weights = np.random.default_rng(0).normal(size=(4, 3))
    (path := tmp_path / "model.onnx").write_bytes(linear_onnx(weights, batch).SerializeToString())
    with pytest.raises(UserError, match="--teacher-features"):
        said(path, task())
    ours = said(path, task(), features=SHUFFLED, classes=task().classes)
    expected = softmax(frame(task().test).to_numpy() @ weights, axis=1)
    np.testing.assert_allclose(np.exp(ours), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ("absent.onnx", {}, "--teacher absent.onnx: No such file"),
        (b"\x08\xff\xff", {}, "cannot be read as ONNX"),
        (object(), {}, "expected a model from"),
        (MLPClassifier(), {}, "Train it first"),
        (linear_onnx(np.ones((4, 3))), {"features": [*CHANNELS[:3], "b_z"]}, 'needs "b_z"'),
        (linear_onnx(np.ones((4, 2))), {"features": CHANNELS, "classes": "abc"}, "2 different"),
    ],
)
def test_an_unusable_teacher_is_refused_with_the_reason(teacher, options, message):
    with pytest.raises(UserError, match=message):
        said(teacher, task(), **options)


def test_a_teacher_that_is_worse_than_guessing_is_reported():
    wrong = rows().assign(
        level=rows()["level"].map({"low": "high", "middle": "low", "high": "middle"})
    )
    teacher = train(pipeline(), wrong, model="tree")
    settings = TINY | {"epochs": 1, "class_weights": "balanced"}
    report = train(pipeline(), rows(), model="mlp", teacher=teacher, **settings).cloud.report
    assert report["network"]["teacher"]["score"] < 0.1 < report["network"]["teacher"]["guess"]
    assert "worse than guessing" in report["training"]["cautions"]["bad_teacher"]


def test_a_saved_teacher_alone_teaches_a_student_on_rows_without_targets(tmp_path):
    normalised = pipeline(features={"a_x": {"channel": "a_x", "normalise": "training"}})
    path = tmp_path / "model.teacher"
    settings = TINY | {"epochs": 10}
    first = train(normalised, rows(), model="mlp", teacher="auto", save_teacher=path, **settings)
    assert first.cloud.report["network"]["teacher"]["id"] == load_bundle(path).id
    assert first.cloud.report["training"]["test"] > 0.85

    # Other rows give other means, which must not change what the teacher says.
    whole, part = (feature_table(normalised, own) for own in (rows(), rows()[:30]))
    labels = soft_labels(path, whole, task().classes)
    np.testing.assert_allclose(soft_labels(path, part, task().classes), labels[:30], atol=1e-3)

    blind = replace(task(), training=replace(task().training, target=None))
    student = train_mlp(blind, teacher=path, **TINY)
    assert (predictions(student, task().test) == task().answers(task().test)).mean() > 0.85
