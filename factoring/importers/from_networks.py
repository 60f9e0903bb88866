"""Reads a user's own network, from scikit-learn or ONNX, as a bundle that can teach."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.importers.estimator import class_labels, several_targets, untrained
from thinwire.factoring.neural.monolith import MEASURED_ROWS
from thinwire.factoring.neural.onnx_layers import PROBES, OnnxLayers, Value, with_probes
from thinwire.factoring.split import split_table
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable, moments
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.models.networks import MonolithHead, Scaling
from thinwire.operators.models.output import Label, Link, Output

_ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "relu": "Relu", "tanh": "Tanh"}
_LINKS: dict[str, Link] = {"logistic": "sigmoid", "softmax": "softmax", "exp": "exp"}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_LARGEST = 1e30
_OURS = "thinwire/"


def is_sklearn_network(model: object) -> bool:
    """Whether a model is scikit-learn's MLP, alone, in a Pipeline or in a parameter search."""
    if not any(kind.__module__.startswith("sklearn.") for kind in type(model).__mro__):
        return False
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    return isinstance(_steps(model)[-1], MLPClassifier | MLPRegressor)


def _steps(model: Any) -> list[Any]:
    from thinwire.factoring.importers.transformers import flatten

    *steps, last = flatten(model) or [model]
    return steps + (_steps(last.best_estimator_) if hasattr(last, "best_estimator_") else [last])


def from_sklearn(model: Any, table: FeatureTable, names: Sequence[str] | None) -> Bundle:
    """Read an MLP. Its first layer is split as a linear model, with the transformers before it."""
    from sklearn.base import is_classifier
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    *steps, last = _steps(model)
    if not hasattr(last, "coefs_"):
        raise untrained(last)
    if last.n_outputs_ > 1 and last.out_activation_ != "softmax":
        raise several_targets()
    # Two spare outputs keep a narrow layer from being read as a model of two classes.
    linear, width = LinearSVC(), len(last.intercepts_[0])
    linear.coef_ = np.pad(last.coefs_[0].T.astype(np.float64), ((0, 2), (0, 0)))
    linear.intercept_ = np.pad(last.intercepts_[0].astype(np.float64), (0, 2))
    linear.classes_ = np.arange(width + 2)
    for name in {"n_features_in_", "feature_names_in_"} & vars(last).keys():
        setattr(linear, name, getattr(last, name))
    first = split_table(table, make_pipeline(*steps, linear), feature_names=names)

    layers = OnnxLayers({})
    y = layers.node("Identity", "x")
    for weights, biases in zip(last.coefs_[1:], last.intercepts_[1:], strict=True):
        hidden = layers.node(_ACTIVATIONS[last.activation], y)
        y = layers.node("Gemm", hidden, weights.astype(np.float32), biases.astype(np.float32))
    written = layers.finish(Value("x", width, np.arange(width)), y, last.n_outputs_)
    probes = np.random.default_rng(0).standard_normal((PROBES, width), np.float32)
    head = MonolithHead(with_probes(written, probes), np.arange(width), first=first.cloud.head)
    classes = class_labels(last) if is_classifier(last) else None
    output = Output(classes, _LINKS.get(last.out_activation_, "identity"))
    report = {"model": f"scikit-learn {type(last).__name__}"}
    cloud = replace(first.cloud, head=head, output=output, report=report)
    return Bundle(first.pipeline, first.parts, cloud)


def from_onnx(
    source: Any, table: FeatureTable, names: Sequence[str] | None, classifies: bool
) -> Bundle:
    """Read a model with one input for all features, or one for each, named after it.

    Its last output of floats is taken as probabilities if it looks like them, else as logits.
    """
    try:
        content = source if isinstance(source, bytes) else source.SerializeToString()
        model = onnx.load_from_string(content)
    except Exception as error:  # protobuf's own.
        raise UserError("cannot be read as ONNX. Save or copy it again.") from error
    constants = {constant.name for constant in model.graph.initializer}
    inputs = [given for given in model.graph.input if given.name not in constants]
    names, labels = _feature_names(inputs, names, table), _labels(model.graph)
    centres = np.array([moments(table.values[name])[0] for name in names])
    rows = np.nan_to_num(np.stack([table.values[name] for name in names], axis=1) - centres)
    rows = rows.clip(-_LARGEST, _LARGEST).astype(np.float32)
    try:
        graph = with_probes(_rewired(model, inputs, centres), rows)
        given = graph.run(rows.T)
    except UserError:
        raise
    except Exception as error:  # onnxruntime's have no base of their own.
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"it fails on rows of {len(names)} features ({reason}). Export it with a first axis "
            "of any length."
        ) from error

    pieces, stacked = {}, []
    for owner in (*table.pipeline.stacking_order(), None):
        if own := [i for i, name in enumerate(names) if table.owners[name] == owner]:
            ones, sources = np.ones(len(own)), np.arange(len(own), dtype=np.int32)[:, None]
            limits, numbers = (-_LARGEST * ones, _LARGEST * ones), np.full(len(own), -1)
            scaling = Scaling(sources, centres[own], ones, *limits, numbers)
            pieces[owner] = Piece(tuple(names[i] for i in own), scaling)
            stacked += own
    head, output = MonolithHead(graph, np.argsort(stacked)), _output(given, labels, classifies)
    return assemble(table.take(slice(MEASURED_ROWS)), pieces, head, output, "ONNX model")


def _feature_names(
    inputs: list[Any], names: Sequence[str] | None, table: FeatureTable
) -> list[str]:
    shapes = [[axis.dim_value for axis in own.type.tensor_type.shape.dim[1:]] for own in inputs]
    count = sum(int(np.prod(shape)) for shape in shapes)
    if not inputs or not all(map(np.prod, shapes)):
        raise UserError("expected an ONNX model whose inputs have a fixed size for each row.")
    if names is None and (count != len(inputs) or inputs[0].name not in table.values):
        raise UserError(
            f"the model has no names for its {count} features, and features are never bound by "
            "position. List them in its order with --teacher-features A,B,..."
        )
    names = [given.name for given in inputs] if names is None else list(names)
    if len(names) != count:
        raise UserError(f"--teacher-features: the model takes {count} features, got {len(names)}.")
    for name in names:
        if name not in table.values:
            raise UserError(
                f'the model needs "{name}", which no device in {table.pipeline.origin} has.'
                f"{suggest(name, table.values)}"
            )
        if name in table.categories:
            raise UserError(f'"{name}" holds text, and an ONNX teacher is given only numbers.')
    return names


def _labels(graph: Any) -> tuple[Label, ...] | None:
    """Return the classes that converters from scikit-learn and the boosters write down."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
                return tuple([text.decode() for text in attribute.strings] or attribute.ints)
    return None


def _rewired(model: Any, inputs: list[Any], centres: Any) -> bytes:
    """Give a model one float32 input of centred features, and one (rows, outputs) output."""
    graph, before, first = model.graph, [], 0

    def node(kind: str, given: str, *constants: Any, name: str = "", **attributes: Any) -> Any:
        name = name or f"{_OURS}{kind}{len(graph.initializer)}"
        own = [numpy_helper.from_array(array, f"{name}/{i}") for i, array in enumerate(constants)]
        graph.initializer.extend(own)
        return helper.make_node(kind, [given, *(each.name for each in own)], [name], **attributes)

    before.append(whole := node("Add", f"{_OURS}x", centres.astype(np.float32)))
    for given in inputs:
        shape = [axis.dim_value for axis in given.type.tensor_type.shape.dim[1:]]
        columns = np.arange(first, first := first + int(np.prod(shape))).reshape(shape)
        before.append(taken := node("Gather", whole.output[0], columns, axis=1))
        kind = given.type.tensor_type.elem_type
        before.append(node("Cast", taken.output[0], name=given.name, to=kind))

    zipped = [own for own in graph.node if own.op_type == "ZipMap"]
    floats = [own.name for own in graph.output if own.type.tensor_type.elem_type in _FLOATS]
    if not (results := floats + [own.input[0] for own in zipped]):
        raise UserError("expected an ONNX model that gives probabilities, logits or a number.")
    narrowed = node("Cast", results[-1], name=f"{_OURS}floats", to=TensorProto.FLOAT)
    flat = node("Flatten", narrowed.output[0], name=f"{_OURS}y")
    rewired = helper.make_graph(
        [*before, *(own for own in graph.node if own.op_type != "ZipMap"), narrowed, flat],
        graph.name or "teacher",
        [helper.make_tensor_value_info(f"{_OURS}x", TensorProto.FLOAT, ["rows", len(centres)])],
        [helper.make_tensor_value_info(f"{_OURS}y", TensorProto.FLOAT, None)],
        graph.initializer,
    )
    opsets = list(model.opset_import)
    if all(opset.domain for opset in opsets):
        opsets.append(helper.make_opsetid("", 13))
    settings = {"opset_imports": opsets, "ir_version": max(model.ir_version, 4)}
    content: bytes = helper.make_model(
        rewired, functions=model.functions, **settings
    ).SerializeToString()
    return content


def _output(given: Any, labels: tuple[Label, ...] | None, classifies: bool) -> Output:
    if not classifies and len(given) == 1 and labels is None:
        return Output()
    adds_up = len(given) == 1 or np.allclose(given.sum(axis=0), 1, atol=1e-3)
    classes = labels or tuple(range(max(len(given), 2)))
    if adds_up and given.min() >= -1e-6 and given.max() <= 1 + 1e-6:
        return Output(classes, boundary=0.5)
    return Output(classes, "softmax" if len(given) > 1 else "sigmoid")
