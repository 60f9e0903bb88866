"""Turns a scikit-learn model that has no exact split into ONNX, so that it can run whole.

The leading steps that treat each feature alone stay out of the graph. They are then applied in
float64, and need no converter.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector
from sklearn.compose import ColumnTransformer
from sklearn.covariance import EllipticEnvelope
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, LocalOutlierFactor
from sklearn.pipeline import make_pipeline

from thinwire.factoring.importers import from_onnx
from thinwire.factoring.importers.estimator import (
    Estimator,
    Front,
    Input,
    NoExactSplit,
    Whole,
    class_labels,
    complaint,
    for_targets,
    several_labels,
)
from thinwire.factoring.importers.sklearn_internals import columns_given_to
from thinwire.factoring.importers.transformers import front_of, needed_inputs
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Output
from thinwire.operators.models.whole import WholeGraph

_OPSETS = {"": 18, "ai.onnx.ml": 3}
"""What the oldest onnxruntime that we allow can run."""
_FAST_DISTANCES = {
    kind: {"optim": "cdist"}
    for kind in (KNeighborsClassifier, KNeighborsRegressor, LocalOutlierFactor)
}
"""One operator in the place of a loop over the training rows, for Euclidean distances only."""
_FAR = 1e38


def read(steps: Sequence[Any], inputs: Sequence[Input], reason: str) -> tuple[Front, Estimator]:
    """Read transformers and an estimator, which have no exact split for `reason`."""
    front, rest = _longest_front(steps, inputs)
    model, name = make_pipeline(*rest) if len(rest) > 1 else rest[0], type(rest[-1]).__name__
    if not (hasattr(model, "predict") and _has_scores(model)):
        raise UserError(f"expected a model that predicts for new rows, and this {name} does not.")
    alone = len(rest) == len(steps)
    texts = [i for i, it in enumerate(inputs) if alone and it.categories and not it.labels]
    output, scores, predict, probabilities = _calls(model)

    row = np.zeros((len(front.sources), 1))
    for i, labels in front.labels.items() if alone else ():
        row[i] = 0 if front.looked_up[i] or i in texts else labels[0]
    graphs: list[WholeGraph] = []
    known, failure = {}, None
    for options, kind in product((_FAST_DISTANCES, {}), (np.float64, np.float32)):
        if graphs and kind is np.float64:
            break
        try:
            proto, columns = _converted(model, rest[0], len(row), alone, texts, kind, options)
            known = {i: from_onnx.known_texts(proto, inputs[i]) for i in texts}
            graph = _with_outputs(from_onnx.runnable(proto, columns, known), model, output)
            width = len(graph.run(row))
            graphs.append(graph)
        except Exception as error:  # The converters and onnxruntime raise all kinds.
            failure = error
    if not graphs:
        assert failure is not None
        raise UserError(
            f"{reason} Nor can the model run whole, since skl2onnx makes no working graph of it "
            f"({complaint(failure)}). Train a model of another kind, or export it to ONNX yourself."
        ) from failure
    output = output if output.classes else for_targets(output, width)
    estimator = Estimator(
        f"scikit-learn {name}", Whole(tuple(graphs), True), output, scores, predict, probabilities
    )
    front = _with_texts(front, known) if known else front
    return front, estimator.behind([type(step).__name__ for step in steps[:-1]])


def _longest_front(steps: Sequence[Any], inputs: Sequence[Input]) -> tuple[Front, list[Any]]:
    for count in range(len(steps) - 1, 0, -1):
        try:
            front, routing, _ = front_of(steps[:count], steps[count], inputs)
        except NoExactSplit:
            continue
        texts = [i for i, given in enumerate(inputs) if given.categories is not None]
        if not routing.clips and front.looked_up[np.isin(front.sources, texts)].all():
            return front, list(steps[count:])
    front, routing, columns = front_of((), steps[0], inputs)
    places = np.arange(len(inputs))
    front = replace(front, sources=places, looked_up=np.isin(places, list(front.labels)))
    # Following each branch as far as it goes tells the front which numbers are categories.
    for name, branch, _ in getattr(steps[0], "transformers_", ()):
        with suppress(NoExactSplit):
            routing.through(branch, [columns[i] for i in columns_given_to(steps[0], name)])
    return front, [*steps]


def _with_texts(front: Front, known: dict[int, tuple[str, ...]]) -> Front:
    """Return a front whose text goes into the graph as it is."""

    def columns(rows: Any) -> Floats:
        own = [column.to_numpy() for _, column in rows.items()]
        numbers = [from_onnx.text_numbers(own[i], texts) for i, texts in known.items()]
        by_place = dict(enumerate(own)) | dict(zip(known, numbers, strict=True))
        return np.array(list(by_place.values()), np.float64)

    looked_up = front.looked_up | np.isin(front.sources, list(known))
    return replace(front, columns=columns, looked_up=looked_up, labels={**front.labels, **known})


def _has_scores(model: Any) -> bool:
    return not is_outlier_detector(model) or hasattr(model, "score_samples")


def _calls(model: Any) -> tuple[Output, Any, Any, Any]:
    """Return the output, and the library's scores, predictions and probabilities."""
    if is_outlier_detector(model):
        last = model[-1] if hasattr(model, "steps") else model
        output = Output.detector(-float(np.ravel(last.offset_)[0]))
        return output, lambda x: -model.score_samples(x), lambda x: model.predict(x) < 0, None
    if not is_classifier(model):
        return Output(), model.predict, model.predict, None
    if isinstance(model.classes_, list):
        raise several_labels()
    classes, chances = class_labels(model), getattr(model, "predict_proba", None)

    def scores(rows: Any) -> Any:
        if np.ndim(predicted := model.predict(rows)) > 1:
            raise several_labels()
        votes = predicted[:, None] == model.classes_
        return np.hstack([chances(rows), votes]) if chances else votes

    output = Output(classes, votes=True) if chances else Output(classes, "margin")
    return output, scores, model.predict, chances


def _converted(
    model: Any, first: Any, width: int, alone: bool, texts: list[int], kind: type, options: Any
) -> tuple[Any, list[Any]]:
    """Return the graph, and the columns behind each of its inputs."""
    import skl2onnx
    from skl2onnx.algebra.onnx_operator import OnnxOperator
    from skl2onnx.common import data_types

    numbers = data_types.DoubleTensorType if kind is np.float64 else data_types.FloatTensorType
    types, columns = [("x", numbers([None, width]))], [np.arange(width)]
    if texts or isinstance(first, ColumnTransformer):
        every = range(first.n_features_in_)
        places = {at: i for i, at in enumerate(needed_inputs(first) if alone else every)}
        names = getattr(first, "feature_names_in_", [f"x{at}" for at in every])
        columns = [np.array([places.get(at, 0)]) for at in every]
        types = [
            (name, (data_types.StringTensorType if places.get(at) in texts else numbers)([None, 1]))
            for at, name in enumerate(names)
        ]
    # This check of its own work walks every path of the graph: minutes for a QuantileTransformer.
    unchecked = mock.patch.object(OnnxOperator, "_verify_add_to_", create=True)
    with warnings.catch_warnings(), unchecked:
        warnings.simplefilter("ignore")
        proto = skl2onnx.convert_sklearn(
            _convertible(model),
            initial_types=types,
            target_opset=_OPSETS,
            name="model",
            options=options,
            custom_conversion_functions={EllipticEnvelope: _envelope},
            custom_shape_calculators={EllipticEnvelope: _envelope_shape},
        )
    if any(str(getattr(it, "weights", "")) == "distance" for it in _within(model)):
        _restore_distances(proto.graph)
    return proto, columns


def _within(held: Any) -> Iterator[Any]:
    """Yield every estimator in a model, with the fitted copies that `get_params` leaves out."""
    if isinstance(held, BaseEstimator):
        yield held
        held = [*vars(held).values()]
    elif isinstance(held, np.ndarray) and held.dtype == object:
        held = held.tolist()
    for inner in held if isinstance(held, list | tuple) else ():
        yield from _within(inner)


def _restore_distances(graph: Any) -> None:
    """skl2onnx negates the distances to the nearest neighbours, which makes all weigh the same."""
    nearest = {node.output[0] for node in graph.node if node.op_type == "TopK"}
    for node in graph.node:
        if node.op_type == "Mul" and node.input[0] in nearest:
            node.op_type = "Abs"
            del node.input[1:]


def _convertible(model: Any) -> Any:
    """Return a copy without what skl2onnx cannot take, though it changes no answer."""
    model = deepcopy(model)
    for own in _within(model):
        if getattr(own, "flatten_transform", False):
            own.flatten_transform = False
        if isinstance(own, SimpleImputer) and _fills_text(own):
            # Text has no NaN in a graph, which is fed this spelling instead.
            own.missing_values = "nan"
        if hasattr(own, "tree_"):
            # A split of the missing from the rest lies at infinity, where skl2onnx never ends.
            own.tree_.threshold[np.isposinf(own.tree_.threshold)] = _FAR
    return model


def _fills_text(imputer: Any) -> bool:
    return any(isinstance(fill, str) for fill in getattr(imputer, "statistics_", ()))


def _with_outputs(graph: WholeGraph, model: Any, output: Output) -> WholeGraph:
    floats, label = from_onnx.outputs_of(graph)
    numbers = next(iter(floats), None)
    if output.detects:
        return replace(graph, numbers=numbers, meaning="normality", offset=output.boundary)
    if output.classes is None:
        # A clustering model predicts the number of a cluster.
        return replace(graph, numbers=graph.session.get_outputs()[0].name)
    return replace(
        graph, numbers=numbers if output.votes else None, label=label, labels=output.classes
    )


def _envelope(scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx has no converter for an elliptic envelope, whose decision is a quadratic form."""
    from skl2onnx.algebra import onnx_ops as ops
    from skl2onnx.common.data_types import guess_numpy_type

    model, (given,), version = operator.raw_operator, operator.inputs, {"op_version": _OPSETS[""]}
    kind = guess_numpy_type(given.type)
    away = ops.OnnxSub(given, model.location_.astype(kind), **version)
    weighted = ops.OnnxMatMul(away, model.get_precision().astype(kind), **version)
    squares = ops.OnnxReduceSum(ops.OnnxMul(weighted, away, **version), np.array([1]), **version)
    label, scores = operator.outputs
    limit = np.array([-model.offset_], kind)
    decision = ops.OnnxSub(limit, squares, output_names=[scores], **version)
    signs = ops.OnnxCast(ops.OnnxSign(decision, **version), to=7, output_names=[label], **version)
    for node in (decision, signs):
        node.add_to(scope, container)


def _envelope_shape(operator: Any) -> None:
    for made in operator.outputs:
        made.type.shape = [None, 1]
