"""`Layers` for training.

Tensors are (members, rows, channels) or (members, rows, length, channels). The members are
devices whose networks have one shape: 50 of them compile and run as one. Convolutions are written
as shifted slices, whose gradients XLA runs several times faster on a CPU than its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from thinwire.factoring.neural.layers import (
    LEAST_WEIGHT,
    WEIGHT_LEVELS,
    Activation,
    Layer,
    Tensor,
    Weights,
)


def rounded(x: Tensor) -> Tensor:
    """Round, with the straight-through estimator: gradients pass as if nothing was done."""
    return x + jax.lax.stop_gradient(jnp.round(x) - x)


@dataclass(frozen=True)
class JaxLayers:
    """Runs networks on `weights`. Given `random`, it first draws those that are lacking."""

    weights: Weights
    random: np.random.Generator | None = None
    prefix: str = ""
    seen: Weights = field(default_factory=dict)
    """By layer: its `input`, a convolution's `output`, and a batch's `mean` and `deviation`."""

    def scope(self, name: str) -> "JaxLayers":
        """Return the layers of one network among several."""
        return replace(self, prefix=f"{name}/")

    def channels(self, x: Tensor) -> int:
        return int(x.shape[-1])

    def dense(
        self,
        name: str,
        x: Tensor,
        width: int,
        activation: Activation = None,
        prunable: bool = False,
    ) -> Tensor:
        shape = (len(x), 1, x.shape[-1], width)
        layer = self._layer(name, shape, 2 if activation else 0.5, b=True, mask=prunable)
        self.seen[self.prefix + name] = {"input": x}
        y = _product(_snapped(x, layer.get("grid_in")), _kernel(layer)[:, 0])
        return _finished(y, layer, activation)

    def conv(
        self,
        name: str,
        x: Tensor,
        width: int | None,
        kernel: int = 1,
        stride: int = 1,
        activation: Activation = None,
        norm: bool = True,
        prunable: bool = False,
    ) -> Tensor:
        shape = (len(x), kernel, *((x.shape[-1], width) if width else (1, x.shape[-1])))
        biased = norm or bool(width)
        layer = self._layer(name, shape, 1, b=biased, gain=norm, mask=prunable)
        seen = self.seen[self.prefix + name] = {"input": x}
        shifts, w = _shifts(_snapped(x, layer.get("grid_in")), kernel, stride), _kernel(layer)
        if width:
            y = _product(jnp.concatenate(shifts, axis=-1), w.reshape(len(w), -1, width))
        else:
            y = sum(shift * w[:, i, None] for i, shift in enumerate(shifts))
        if "gain" in layer:
            mean = seen["mean"] = _average(y)
            y -= _along(mean, y)
            deviation = seen["deviation"] = jnp.sqrt(_average(y * y) + 1e-5)
            y *= _along(layer["gain"] / deviation, y)
        y = seen["output"] = _finished(y, layer, activation)
        return _snapped(y, layer.get("grid_out"))

    def lstm(self, name: str, x: Tensor, width: int) -> Tensor:
        # The gates are in ONNX's order: input, output, forget, cell.
        members, rows, _, inputs = x.shape
        layer = self._layer(name, (members, 4, inputs + width, width), 4, mask=True)
        if "gates" not in layer:
            layer["gates"] = np.zeros((members, 4, width), np.float32)
            layer["gates"][:, 2] = 1
        w = layer["w"].swapaxes(1, 2).reshape(members, inputs + width, -1)
        bias, mask = layer["gates"].reshape(members, 1, -1), _mask(layer)[:, None]

        def step(state: tuple[Tensor, Tensor], now: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
            gates = jnp.concatenate([now, state[0]], axis=-1) @ w + bias
            admit, emit, keep, new = jnp.split(gates, 4, axis=-1)
            cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
            return (jax.nn.sigmoid(emit) * jnp.tanh(cell) * mask, cell), None

        zero = jnp.zeros((members, rows, width))
        return jax.lax.scan(step, (zero, zero), jnp.moveaxis(x, 2, 0))[0][0]

    def mean(self, x: Tensor) -> Tensor:
        return x.mean(axis=2)

    def max_pool(self, x: Tensor, kernel: int, stride: int) -> Tensor:
        return jnp.stack(_shifts(x, kernel, stride, -np.inf)).max(axis=0)

    def add(self, x: Tensor, y: Tensor, activation: Activation = None) -> Tensor:
        return _finished(x + y, {}, activation)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return jnp.concatenate(tensors, axis=-1)

    def take(self, x: Tensor, channels: Sequence[int]) -> Tensor:
        if isinstance(channels, range):
            return x[..., channels.start : channels.stop : channels.step]
        return x[..., np.array(channels)]

    def fixed(self, x: Tensor, matrix: NDArray[Any], offsets: NDArray[Any]) -> Tensor:
        return x @ matrix.astype(np.float32) + offsets.astype(np.float32)

    def bell(self, x: Tensor) -> Tensor:
        return jax.nn.relu(2 - jnp.abs(x)) ** 3 - 4 * jax.nn.relu(1 - jnp.abs(x)) ** 3

    def _layer(self, name: str, shape: tuple[int, ...], variance: float, **extras: bool) -> Layer:
        if (key := self.prefix + name) not in self.weights:
            assert self.random is not None, f"there are no weights for {key}"
            members, kernel, inputs, outputs = shape
            layer = {"w": self.random.normal(0, (variance / kernel / inputs) ** 0.5, shape)}
            for extra in filter(extras.get, extras):
                layer[extra] = np.full((members, outputs), extra != "b")
            self.weights[key] = {part: array.astype(np.float32) for part, array in layer.items()}
        return self.weights[key]


def _product(x: Tensor, w: Tensor) -> Tensor:
    flat = x.reshape(len(x), -1, x.shape[-1])
    return (flat[0] @ w[0] if len(x) == 1 else flat @ w).reshape(*x.shape[:-1], -1)


def _average(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1, x.shape[-1]).mean(axis=1)


def _along(values: Tensor, x: Tensor) -> Tensor:
    """Shape (members, channels) so that it broadcasts over `x`."""
    return values.reshape(len(x), *(1,) * (x.ndim - 2), -1)


def _shifts(x: Tensor, kernel: int, stride: int, fill: float = 0) -> list[Tensor]:
    length, edge = x.shape[2], kernel // 2
    padded = jnp.pad(x, ((0, 0), (0, 0), (edge, edge), (0, 0)), constant_values=fill)
    return [jax.lax.slice_in_dim(padded, i, i + length, stride, axis=2) for i in range(kernel)]


def _mask(layer: Layer) -> Tensor:
    return jax.lax.stop_gradient(layer["mask"])


def _finished(y: Tensor, layer: Layer, activation: Activation) -> Tensor:
    if "b" in layer:
        y += _along(layer["b"], y)
    if activation:
        y = jax.nn.relu(y) if activation == "relu" else jax.nn.relu6(y)
    return y * _along(_mask(layer), y) if "mask" in layer else y


def _kernel(layer: Layer) -> Tensor:
    w = layer["w"]
    if "grid_in" not in layer:
        return w
    largest = jnp.maximum(jnp.abs(w).max(axis=(1, 2), keepdims=True), LEAST_WEIGHT)
    step = jax.lax.stop_gradient(largest / WEIGHT_LEVELS)
    return rounded(w / step) * step


def _snapped(x: Tensor, grid: Tensor | None) -> Tensor:
    if grid is None:
        return x
    step, zero = (_along(column, x) for column in jax.lax.stop_gradient(grid).T)
    return rounded(jnp.clip(x / step, -zero, 255 - zero)) * step
