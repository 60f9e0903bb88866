"""Reads an ONNX model, which runs whole. It may name no other file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from thinwire.factoring.importers.estimator import (
    UNSEEN_TEXT,
    Estimator,
    Front,
    Input,
    OnnxModel,
    Values,
    Whole,
    complaint,
    for_targets,
    numbered,
    text_as_number,
)
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Output
from thinwire.operators.models.whole import BLOCK_ROWS, Feed, WholeGraph

FALSE_ALARMS = 0.01
"""The share of the data that is above a detector's threshold, if it has none of its own."""

_SAMPLE_ROWS = 5000
_MOST_BATCH = 4096
_MOST_INPUTS = 1 << 20
_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_LOADERS = {"EPContext", "Snpe"}
"""Operators that stand for a compiled graph, which may be in another file."""
_TAKING_NAN = ("Imputer", "IsNaN", "TreeEnsemble")
_KINDS = {
    TensorProto.BOOL: "bool",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.STRING: "text",
}


def feature_names(model: OnnxModel) -> tuple[list[str] | None, int]:
    """Return the names of the inputs if each takes one feature, and how many features there are."""
    inputs = graph_inputs(parsed(model.content))
    count = sum(prod(_shape(given)[1:]) for given in inputs)
    if count > _MOST_INPUTS:
        raise UserError(f"expected a model of at most {_MOST_INPUTS:,} features, got {count:,}.")
    return [given.name for given in inputs] if count == len(inputs) else None, count


def read(model: OnnxModel, inputs: Sequence[Input]) -> tuple[Front, Estimator]:
    """Read a model whose inputs, end to end, take `inputs`."""
    proto = parsed(model.content)
    reads = {name for node in _parts(proto, "NodeProto") for name in node.input}
    places, used, first = [], [], 0
    for given in graph_inputs(proto):
        shape = _shape(given)[1:]
        own = np.arange(first, first := first + prod(shape)).reshape(shape)
        places.append(own)
        used += own.ravel().tolist() * (given.name in reads)
    if not used:
        raise UserError("the model reads none of its inputs, so it predicts a constant.")
    texts = {
        i: known_texts(proto, inputs[i])
        for given, own in zip(graph_inputs(proto), places, strict=True)
        for i in own.ravel().tolist()
        if given.type.tensor_type.elem_type == TensorProto.STRING
    }
    labels = {i: given.labels for i, given in enumerate(inputs) if given.labels} | texts
    column_of = np.zeros(len(inputs), np.int64)
    column_of[used] = np.arange(len(used))

    def feed(values: Values) -> Floats:
        return np.stack(
            [
                text_numbers(values[i], texts[i])
                if i in texts
                else numbered(values[i], labels[i])
                if i in labels
                else values[i].astype(np.float64)
                for i in used
            ]
        )

    front = Front(feed, np.asarray, np.array(used), np.isin(used, list(labels)), labels)
    columns = [np.asarray(column_of[own]) for own in places]
    graph = runnable(proto, columns, {int(column_of[i]): own for i, own in texts.items()})
    takes_nan = any(it.op_type.startswith(_TAKING_NAN) for it in _parts(proto, "NodeProto"))
    graph, output = _interpreted(graph, proto, model, feed(_sample(inputs, labels)))
    is_batched = _shape(graph_inputs(proto)[0])[0] == 0

    def scores(columns: Floats) -> Floats:
        """Run the graph on all rows at once, so that the check shows if rows affect each other."""
        # Many operators turn NaN into some number without a word.
        if np.isinf(columns).any() or (np.isnan(columns).any() and not takes_nan):
            raise ValueError("the graph takes no missing values")
        at_once = replace(graph, rows=columns.shape[1]) if is_batched else graph
        vars(at_once)["session"] = graph.session
        try:
            return at_once.run(columns).T
        except Exception as error:  # onnxruntime's have no base of their own.
            raise ValueError(complaint(error)) from error

    def predict(columns: Floats) -> Any:
        return output.labels(output.outcome(scores(columns).T).prediction).T

    whole = Whole((graph,), any(it.kind in ("float64", "int32", "int64") for it in graph.feeds))
    is_one_of_several = graph.numbers and len(outputs_of(graph)[0]) > 1
    which = f', by its output "{graph.numbers}"' if is_one_of_several else ""
    return front, Estimator(_described(graph, output) + which, whole, output, scores, predict)


def parsed(content: bytes) -> Any:
    """Return the model, once it is known to need nothing but its own bytes."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise UserError("cannot be read as ONNX. Save or copy it again.") from error
    if any(it.external_data or it.data_location for it in _parts(model, "TensorProto")):
        raise UserError(
            "this ONNX model keeps its weights in another file, and thinwire reads no file that a "
            'model names. Make it one file: onnx.save(onnx.load("model.onnx"), "whole.onnx").'
        )
    own = {(function.domain, function.name) for function in model.functions}
    for node in _parts(model, "NodeProto"):
        standard = node.domain in _DOMAINS and node.op_type not in _LOADERS
        if not (standard or (node.domain, node.op_type) in own) or node.op_type in _LOADERS:
            raise UserError(
                f"this ONNX model has the operator {node.domain}.{node.op_type}, which needs code "
                "or files from elsewhere. Export it with standard operators."
            )
    if not graph_inputs(model) or not model.graph.output:
        raise UserError("cannot be read as ONNX: it has no inputs or outputs. Save it again.")
    return model


def graph_inputs(model: Any) -> list[Any]:
    """Return the inputs that are not weights."""
    constants = {constant.name for constant in model.graph.initializer}
    return [given for given in model.graph.input if given.name not in constants]


def runnable(model: Any, columns: Sequence[Any], texts: Mapping[int, Sequence[str]]) -> WholeGraph:
    """Return a graph whose outputs are all tensors, with none of them chosen yet.

    `columns` has the columns behind each input, and `texts` the known texts of some columns.
    """
    plain = onnx.ModelProto(ir_version=model.ir_version, graph=model.graph)
    plain.opset_import.extend(model.opset_import)
    plain.functions.extend(model.functions)
    # Converters end a classifier with a ZipMap, which only turns its probabilities into maps.
    for node in plain.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    if all(opset.domain for opset in plain.opset_import):
        plain.opset_import.append(helper.make_opsetid("", 13))
    del plain.graph.value_info[:]
    for made in plain.graph.output:
        made.ClearField("type")

    blank = "nan" if "nan" in _strings(model) else ""
    feeds = []
    for given, own in zip(graph_inputs(model), columns, strict=True):
        if (kind := _KINDS.get(given.type.tensor_type.elem_type)) is None:
            raise UserError(f'the input "{given.name}" takes neither numbers nor text as a tensor.')
        spelt = [(*texts[i], UNSEEN_TEXT, blank) for i in own.ravel().tolist() if kind == "text"]
        feeds.append(Feed(given.name, own, kind, tuple(spelt)))
    rows = _shape(graph_inputs(model)[0])[0] or BLOCK_ROWS
    if rows > _MOST_BATCH:
        raise UserError(f"the model takes {rows:,} rows at once. Export it for any number of rows.")
    content = np.frombuffer(plain.SerializeToString(), np.uint8)
    return WholeGraph(content, tuple(feeds), None, rows=rows)


def outputs_of(graph: WholeGraph) -> tuple[list[str], str | None]:
    """Return the names of a graph's outputs of floats, and that of its labels if it has any."""
    kinds = {made.name: made.type for made in graph.session.get_outputs()}
    floats = [name for name, kind in kinds.items() if kind.startswith(("tensor(fl", "tensor(do"))]
    labels = [name for name, kind in kinds.items() if kind.startswith(("tensor(in", "tensor(st"))]
    return floats, next(iter(labels), None)


def known_texts(model: Any, given: Input) -> tuple[str, ...]:
    """Return a feature's texts in the data, and then any others that the graph looks up."""
    if given.categories is None:
        raise UserError(f'the model takes "{given.name}" as text, but the data has numbers there.')
    looked_up = [text for text in _strings(model) if text not in ("", "nan")]
    return tuple(dict.fromkeys([*given.categories, *looked_up]))


def text_numbers(values: Any, texts: Sequence[str]) -> Floats:
    """Number some texts as a `Feed` spells them: the known, then an unseen and a missing one."""
    is_text = np.array([isinstance(value, str) for value in values.tolist()], bool)
    return np.where(is_text, np.nan_to_num(numbered(values, texts), nan=len(texts)), len(texts) + 1)


def _interpreted(
    graph: WholeGraph, proto: Any, model: OnnxModel, sample: Floats
) -> tuple[WholeGraph, Output]:
    """Work out what the outputs mean, from what they are for rows of the data."""
    floats, label = outputs_of(graph)
    # What skl2onnx adds on request, such as a deviation, comes after the prediction.
    numbers = next(iter(floats if proto.producer_name == "skl2onnx" else floats[::-1]), None)
    classes = _class_labels(proto)
    if numbers is None and not (label and classes):
        raise UserError("expected an ONNX model that gives a number, logits or probabilities.")

    def tried(own: WholeGraph) -> Floats:
        try:
            return own.run(sample)
        except Exception as error:  # onnxruntime's have no base of their own.
            raise UserError(
                f"the model fails on rows of the data ({complaint(error)}). Each input and output "
                "must have rows as its first axis."
            ) from error

    graph = replace(graph, numbers=numbers)
    given = tried(graph) if numbers else np.full((1, 1), np.nan)
    adds_up = len(given) == 1 or np.allclose(given.sum(axis=0), 1, atol=1e-3)
    are_chances = adds_up and given.min() >= -1e-6 and given.max() <= 1 + 1e-6
    kinds = {made.name: made.type for made in graph.session.get_outputs()}
    is_number = label and not classes and kinds[label].startswith("tensor(in")
    said = tried(replace(graph, numbers=label)) if is_number else np.empty((0, 0))
    names_one = len(said) == 1 < len(given) and np.isin(said, range(len(given))).all()
    if names_one and model.targets == 1 and (said[0] != given.argmax(axis=0)).any():
        # The label is not that of the largest number: k-means gives the distance to each cluster.
        classes = tuple(range(len(given)))
    if label and classes:
        graph = replace(graph, label=label, labels=classes)
        if are_chances and len(given) == len(classes):
            return graph, Output(classes, votes=True)
        return replace(graph, numbers=None), Output(classes, "margin")
    # A detector from scikit-learn says -1 for an outlier, where its decision is below zero.
    if len(given) == 1 and np.array_equal(said, np.where(given < 0, -1, 1)):
        return replace(graph, meaning="normality"), Output.detector(0.0)

    goal, rebuilds = model.predict, len(given) == len(sample) > 1
    if len(given) == model.targets > 1 and goal != "outliers":
        in_range = given.min() >= 0 and given.max() <= 1
        labels = Output((0, 1), boundary=0.5) if in_range else Output((0, 1), "sigmoid")
        return graph, for_targets(labels if goal == "classes" else Output(), len(given))
    if goal is None and len(given) == 1:
        goal = "classes" if model.classes == 2 else "number"
    elif goal is None:
        if rebuilds and np.square(given - sample).mean() < sample.var(axis=1).mean():
            goal = "outliers"
        elif are_chances or model.classes is not None:
            goal = "classes"
        else:
            raise UserError(
                f"the model gives {len(given)} numbers for each row. Add --predict classes if they "
                "are logits" + ", or --predict outliers if it is an autoencoder" * rebuilds + "."
            )
    if goal == "classes":
        classes = tuple(range(max(len(given), 2)))
        if are_chances:
            return graph, Output(classes, boundary=0.5)
        return graph, Output(classes, "softmax" if len(given) > 1 else "sigmoid")
    if goal == "outliers" and rebuilds:
        given = tried(graph := replace(graph, meaning="reconstruction"))
    if len(given) > 1:
        return graph, for_targets(Output(), len(given))
    threshold = float(np.quantile(given, 1 - FALSE_ALARMS))
    return graph, Output.detector(threshold) if goal == "outliers" else Output()


def _described(graph: WholeGraph, output: Output) -> str:
    """Say how the outputs were read, since that may have been inferred."""
    if output.detects:
        kind = "autoencoder" if graph.meaning == "reconstruction" else "outlier detector"
        return f"ONNX {kind}"
    if output.classes is None:
        return "ONNX model that gives a number"
    given = {"identity": "probabilities", "margin": "labels"}.get(output.link, "logits")
    return f"ONNX model that gives {given} of {len(output.classes)} classes"


def _sample(inputs: Sequence[Input], labels: Mapping[int, Sequence[Label]]) -> Values:
    """Return rows from all over the data, with the gaps filled in."""
    count = len(inputs[0].values)
    rows = np.unique(np.random.default_rng(0).permutation(count)[:_SAMPLE_ROWS])
    sample = []
    for i, given in enumerate(inputs):
        values = given.values[rows]
        if given.categories is not None:
            if i not in labels:
                raise text_as_number(given.name)
            texts = np.array([*given.categories, None], object)
            values = texts[np.nan_to_num(values, nan=-1).clip(-1, len(texts) - 1).astype(np.intp)]
        known = np.isin(values, np.array(labels[i], object)) if i in labels else np.isfinite(values)
        usual = labels[i][0] if i in labels else values[known].mean() if known.any() else 0.0
        sample.append(np.where(known, values, np.array(usual, values.dtype)))
    return sample


def _shape(given: Any) -> list[int]:
    """Return an input's shape, with 0 for any number of rows."""
    shape = [max(axis.dim_value, 0) for axis in given.type.tensor_type.shape.dim]
    if not shape or not all(shape[1:]):
        raise UserError(
            f'the input "{given.name}" must have rows as its first axis, and a fixed size for '
            "each row. Export the model with no other axis dynamic."
        )
    return shape


def _class_labels(model: Any) -> tuple[Label, ...] | None:
    """Return the classes that converters from scikit-learn and the boosters write down."""
    for constant in model.graph.initializer:
        if constant.name == "classes":
            return tuple(numpy_helper.to_array(constant).ravel().tolist())
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
                return tuple([_decoded(text) for text in attribute.strings] or attribute.ints)
    return None


def _strings(model: Any) -> list[str]:
    """Return the texts that the graph's encoders look up."""
    attributes = (it for node in _parts(model, "NodeProto") for it in node.attribute)
    lists = (it.strings for it in attributes if it.name in ("cats_strings", "keys_strings"))
    return [_decoded(text) for own in lists for text in own]


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")


def _parts(message: Any, kind: str) -> Iterator[Any]:
    """Yield every message of a kind, wherever it is: in branches, loops and functions too."""
    if message.DESCRIPTOR.name == kind:
        yield message
    for name in _nested_fields(message.DESCRIPTOR):
        inner = getattr(message, name)
        for one in ([inner] * message.HasField(name)) if isinstance(inner, Message) else inner:
            yield from _parts(one, kind)


@cache
def _nested_fields(descriptor: Any) -> list[str]:
    return [field.name for field in descriptor.fields if field.message_type]
