"""`Layers` for export: running a network on them writes its ONNX graph.

Pruned channels are left out of the graph. With int8, products and their sums are integers, and
each float operation between them is a single IEEE step that no CPU can fuse with the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from thinwire.factoring.neural.layers import (
    LEAST_WEIGHT,
    WEIGHT_LEVELS,
    Activation,
    Layer,
    Network,
    Weights,
)
from thinwire.operators.blocks import Ints
from thinwire.operators.models.networks import Graph, Singles, open_session

OPSET = 17
IR_VERSION = 8
PROBES = 4


@dataclass(frozen=True)
class Value:
    """A tensor in the graph: (rows, channels) or (rows, channels, length)."""

    name: str
    channels: int
    kept: Ints
    """The channels that pruning has left."""
    length: int | None = None
    grid: tuple[float, float] | None = None
    """For uint8, its step and zero point."""


def export(
    network: Network, weights: Weights, examples: Singles, outputs: int
) -> tuple[Graph, int]:
    """Return a network's graph and its number of parameters.

    `weights` are one member's, and `examples` some rows of input as the graph takes them.
    """
    layers = OnnxLayers(weights)
    channels, *length = examples.shape[1:]
    x = Value("x", channels, np.arange(channels), *length)
    written = layers.finish(x, layers.floats(network(layers, x, outputs)), outputs)
    return with_probes(written, examples, layers.exact), layers.parameters


def with_probes(onnx: bytes, examples: Singles, exact: bool = False) -> Graph:
    """Return a graph whose test vectors are some of the examples, and what they give here."""
    chosen = examples[np.linspace(0, len(examples) - 1, PROBES).astype(int)]
    probes, session = chosen.clip(-6e4, 6e4).astype(np.float16), open_session(onnx)
    expected = session.run(None, {session.get_inputs()[0].name: probes.astype(np.float32)})[0]
    return Graph(np.frombuffer(onnx, np.uint8), probes, expected, exact)


class OnnxLayers:
    """Gathers the nodes and constants of one graph."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.parameters = 0
        self.exact = True

    def channels(self, x: Value) -> int:
        return x.channels

    def dense(
        self, name: str, x: Value, width: int, activation: Activation = None, prunable: bool = False
    ) -> Value:
        layer, w, b, kept = self._layer(name, x, width)
        if "grid_in" in layer:
            x = self._on_grid(x, layer["grid_in"])
            whole, steps, bias = _integers(w, b, layer)
            zero = np.uint8(layer["grid_in"][1])
            sums = self.node("Add", self.node("MatMulInteger", x.name, whole[0], zero), bias)
            floats = self.node("Cast", sums, to=TensorProto.FLOAT)
            y = self.node("Mul", floats, steps * layer["grid_in"][0])
        else:
            y = self._inexact("Gemm", self.floats(x), w[0], b)
        return Value(self._activated(y, activation), width, kept)

    def conv(
        self,
        name: str,
        x: Value,
        width: int | None,
        kernel: int = 1,
        stride: int = 1,
        activation: Activation = None,
        norm: bool = True,
        prunable: bool = False,
    ) -> Value:
        layer, w, b, kept = self._layer(name, x, width)
        shape = _sliding(kernel, stride) | {"group": 1 if width else len(kept)}
        result = Value("", width or x.channels, kept, _strided(x, stride))
        if "grid_in" not in layer:
            y = self._inexact("Conv", self.floats(x), w.T, b, **shape)
            return replace(result, name=self._activated(y, activation))
        # The output's grid was learnt after the activation, so saturating applies that too.
        whole, steps, bias = _integers(w, b, layer)
        given = (self._on_grid(x, layer["grid_in"]).name, *_grid(layer["grid_in"]))
        kernels = (whole.T, steps, np.int8(0))
        y = self.node("QLinearConv", *given, *kernels, *_grid(layer["grid_out"]), bias, **shape)
        return replace(result, name=y, grid=tuple(layer["grid_out"]))

    def lstm(self, name: str, x: Value, width: int) -> Value:
        layer = self._weights[name]
        kept = np.flatnonzero(layer["mask"])
        w = layer["w"][..., kept].swapaxes(1, 2).reshape(1, 4 * len(kept), -1)
        ahead, back = w[..., x.kept], w[..., x.channels + kept]
        bias = layer["gates"][:, kept].reshape(1, -1)
        self.parameters += ahead.size + back.size + bias.size
        steps = self.node("Transpose", self.floats(x), perm=[2, 0, 1])
        biases = np.hstack([bias, np.zeros_like(bias)])
        last = self._inexact("LSTM", steps, ahead, back, biases, hidden_size=len(kept))
        self.nodes[-1].output.insert(0, "")
        return Value(self.node("Squeeze", last, np.array([0])), width, kept)

    def mean(self, x: Value) -> Value:
        assert x.length is not None
        step, zero = x.grid or (1, 0)
        values = self.node("Cast", x.name, to=TensorProto.FLOAT) if x.grid else x.name
        # ReduceSum adds in an order that depends on the number of rows. This does not.
        means = self.node("Flatten", self.node("GlobalAveragePool", values))
        if x.grid:
            centred = self.node("Sub", means, np.float32(zero)) if zero else means
            means = self.node("Mul", centred, np.float32(step))
        return Value(means, x.channels, x.kept)

    def max_pool(self, x: Value, kernel: int, stride: int) -> Value:
        y = self.node("MaxPool", x.name, **_sliding(kernel, stride))
        return replace(x, name=y, length=_strided(x, stride))

    def add(self, x: Value, y: Value, activation: Activation = None) -> Value:
        total = self._inexact("Add", self.floats(x), self.floats(y))
        return replace(x, name=self._activated(total, activation), grid=None)

    def join(self, tensors: Sequence[Value]) -> Value:
        ends = np.cumsum([x.channels for x in tensors])
        kept = [x.kept + end - x.channels for x, end in zip(tensors, ends, strict=True)]
        y = self.node("Concat", *map(self.floats, tensors), axis=1)
        return Value(y, int(ends[-1]), np.concatenate(kept), tensors[0].length)

    def take(self, x: Value, channels: Sequence[int]) -> Value:
        if isinstance(channels, range):
            bounds = np.array([[channels.start], [channels.stop], [1], [channels.step]])
            y = self.node("Slice", x.name, *bounds)
        else:
            y = self.node("Gather", x.name, np.array(channels, np.int64), axis=1)
        return replace(x, name=y, channels=len(channels), kept=np.arange(len(channels)))

    def fixed(self, x: Value, matrix: NDArray[Any], offsets: NDArray[Any]) -> Value:
        constants = matrix[x.kept].astype(np.float32), offsets.astype(np.float32)
        y = self._inexact("Gemm", self.floats(x), *constants)
        return Value(y, len(offsets), np.arange(len(offsets)))

    def bell(self, x: Value) -> Value:
        distance = self.node("Abs", self.floats(x))

        def cubed(reach: int) -> str:
            inside = self.node("Relu", self.node("Sub", np.float32(reach), distance))
            return self.node("Mul", self.node("Mul", inside, inside), inside)

        y = self.node("Sub", cubed(2), self.node("Mul", cubed(1), np.float32(4)))
        return replace(x, name=y, grid=None)

    def _layer(
        self, name: str, x: Value, width: int | None
    ) -> tuple[Layer, Singles, Singles, Ints]:
        """Return a layer, what pruning leaves of its weights and biases, and its outputs."""
        layer = self._weights[name]
        kept = np.flatnonzero(layer.get("mask", np.ones(width))) if width else x.kept
        w = (layer["w"][:, x.kept] if width else layer["w"])[..., kept]
        b = layer["b"][kept] if "b" in layer else np.zeros(len(kept), np.float32)
        self.parameters += w.size + b.size * ("b" in layer)
        return layer, w, b, kept

    def finish(self, x: Value, y: str, outputs: int) -> bytes:
        """Return the model that leads from `x` to `y`."""
        shape: list[str | int] = ["rows", x.channels, *([] if x.length is None else [x.length])]
        given = helper.make_tensor_value_info(x.name, TensorProto.FLOAT, shape)
        result = helper.make_tensor_value_info(y, TensorProto.FLOAT, ["rows", outputs])
        graph = helper.make_graph(self.nodes, "thinwire", [given], [result], self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        content: bytes = model.SerializeToString()
        return content

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator over named tensors and constants, and return its output's name."""
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def _inexact(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        self.exact = False
        return self.node(kind, *inputs, **attributes)

    def _constant(self, values: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, order="C"), name))
        return name

    def _activated(self, y: str, activation: Activation) -> str:
        if activation == "relu6":
            return self.node("Clip", y, np.float32(0), np.float32(6))
        return self.node("Relu", y) if activation else y

    def floats(self, x: Value) -> str:
        """Return the name of a tensor as float32."""
        return self.node("DequantizeLinear", x.name, *_grid(x.grid)) if x.grid else x.name

    def _on_grid(self, x: Value, grid: Singles) -> Value:
        if x.grid == tuple(grid):
            return x
        name = self.node("QuantizeLinear", self.floats(x), *_grid(grid))
        return replace(x, name=name, grid=tuple(grid))


def _grid(grid: Any) -> tuple[np.float32, np.uint8]:
    return np.float32(grid[0]), np.uint8(grid[1])


def _sliding(kernel: int, stride: int) -> dict[str, Any]:
    return {"kernel_shape": [kernel], "strides": [stride], "pads": [kernel // 2] * 2}


def _strided(x: Value, stride: int) -> int:
    assert x.length is not None
    return -(-x.length // stride)


def _integers(
    w: Singles, b: Singles, layer: Layer
) -> tuple[NDArray[np.int8], Singles, NDArray[np.int32]]:
    """Return whole weights, the step of each output's, and biases in the units of their sums."""
    steps = np.maximum(np.abs(w).max(axis=(0, 1)), LEAST_WEIGHT) / WEIGHT_LEVELS
    bias = np.rint(b / (steps * layer["grid_in"][0])).clip(-(2**30), 2**30)
    return np.rint(w / steps).astype(np.int8), steps, bias.astype(np.int32)
