"""ONNX graphs laid out as PyTorch's exporter writes them, made with the onnx package."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def chain(layers, shape, batch="batch"):
    """Each layer is an operator, its weights and its attributes, and takes the one before."""
    nodes, weights, last = [], [], "input"
    for place, (kind, arrays, attributes) in enumerate(layers):
        names = [f"{place}.weight{i}" for i in range(len(arrays))]
        arrays = [it.astype(np.float32) if it.dtype.kind == "f" else it for it in arrays]
        weights += map(numpy_helper.from_array, arrays, names)
        made = "output" if place == len(layers) - 1 else f"/{place}/{kind}_output_0"
        nodes.append(helper.make_node(kind, [last, *names], [last := made], **attributes))
    graph = helper.make_graph(
        nodes,
        "main_graph",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, *shape])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        weights,
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="pytorch")


def linear(inputs, outputs):
    random = np.random.default_rng(inputs)
    weights = random.normal(size=(outputs, inputs)) / inputs**0.5
    return "Gemm", [weights, random.normal(size=outputs) / 4], {"transB": 1}


def perceptron(means, spreads, outputs, last=(), batch="batch"):
    layers = [("Sub", [means], {}), ("Div", [spreads], {}), linear(len(means), 16)]
    layers += [("Relu", [], {}), linear(16, outputs), *((kind, [], {}) for kind in last)]
    return chain(layers, means.shape, batch)


def convolution(channels, length, outputs):
    kernel = np.random.default_rng(0).normal(size=(6, channels, 2))
    layers = [
        ("Conv", [kernel], {"pads": [1, 0]}),
        ("BatchNormalization", [np.ones(6), np.zeros(6), np.zeros(6), np.full(6, 2.0)], {}),
        ("Relu", [], {}),
        ("GlobalAveragePool", [], {}),
        ("Flatten", [], {}),
        linear(6, outputs),
    ]
    return chain(layers, (channels, length))


def autoencoder(rows):
    """The best linear one with two hidden values."""
    mean = rows.mean(axis=0)
    axes = np.linalg.svd(rows - mean, full_matrices=False)[2][:2]
    layers = [
        ("Gemm", [axes, -axes @ mean], {"transB": 1}),
        ("Gemm", [axes.T, mean], {"transB": 1}),
    ]
    return chain(layers, mean.shape)


def run(model, rows):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    batch, *shape = session.get_inputs()[0].shape
    rows = rows.astype(np.float32).reshape(-1, *shape)
    blocks = np.split(rows, len(rows)) if batch == 1 else [rows]
    return np.concatenate([session.run(None, {"input": block})[0] for block in blocks])
