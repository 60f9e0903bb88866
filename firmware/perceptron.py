"""Reading the layers of an int8 perceptron back out of its ONNX graph."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.errors import UserError
from thinwire.operators.models.networks import Graph, Singles

_LAYERS = re.compile(r"(QuantizeLinear MatMulInteger Add Cast Mul (Relu )?)+")
_WAY_OUT = "Train it with `--model mlp --int8`, or use trees or a linear model."


class Layer(NamedTuple):
    step: np.float32
    zero: int
    """With `step`, the grid of its inputs."""
    weights: NDArray[np.int8]
    """(inputs, outputs)."""
    biases: NDArray[np.int32]
    scales: Singles
    has_relu: bool


def read_layers(graph: Graph) -> list[Layer]:
    if not graph.exact:
        raise UserError(f"a network in floats gives other last bits on every CPU. {_WAY_OUT}")
    import onnx

    content = onnx.load_model_from_string(graph.onnx.tobytes()).graph
    if not _LAYERS.fullmatch("".join(f"{node.op_type} " for node in content.node)):
        raise UserError(f"the only network that has a twin in C is the perceptron. {_WAY_OUT}")
    constants = {it.name: onnx.numpy_helper.to_array(it) for it in content.initializer}
    layers: list[list[Any]] = []
    for node in content.node:
        if node.op_type == "QuantizeLinear":
            layers.append([])
        layers[-1] += [constants[name] for name in node.input[1:]] + [True] * (
            node.op_type == "Relu"
        )
    return [
        Layer(np.float32(step), int(zero), weights, biases, scales, bool(relu))
        for step, zero, weights, _, biases, scales, *relu in layers
    ]
