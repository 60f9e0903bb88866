"""The layers from which networks are written.

A network is a function of (layers, input). It is written once, and runs on `JaxLayers` to be
trained and on `OnnxLayers` to be exported. Weights are found by the layer's name, so a second
function that names the same layers, such as a shallow exit, shares them.

A tensor is rows of channels, or rows of windows of channels. Only `Layers` may look inside one.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

Tensor: TypeAlias = Any
Activation: TypeAlias = Literal["relu", "relu6"] | None
Layer: TypeAlias = dict[str, Any]
"""One layer's arrays. Each has a first axis for the devices that share the network's shape.

    w, b       (kernel, inputs, outputs) weights, and biases. A depthwise layer has one input.
    gain       with batch normalisation, until that is folded into `w` and `b`
    mask       for a prunable layer: one for each output that is kept
    grid_in    with int8: the step and the zero point of the input, and in `grid_out` of the output
"""
Weights: TypeAlias = dict[str, Layer]

WEIGHT_LEVELS = 63
"""Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits. Larger weights saturate."""
LEAST_WEIGHT = 1e-3
"""A floor under each output's largest weight, so that its bias fits in 32 bits."""


class Layers(Protocol):
    """What a network can do."""

    def channels(self, x: Tensor) -> int:
        """Return how many channels a tensor has, before any pruning."""

    def dense(
        self,
        name: str,
        x: Tensor,
        width: int,
        activation: Activation = None,
        prunable: bool = False,
    ) -> Tensor:
        """A fully connected layer over rows of channels."""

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
        """A padded convolution along windows, with an odd kernel and batch normalisation.

        Without `width` it is depthwise, and then has no bias unless it has `norm`. The output of
        a `prunable` layer may reach other weights only through `mean` and such unbiased layers.
        """

    def lstm(self, name: str, x: Tensor, width: int) -> Tensor:
        """Run along windows from a zero state, and return the last output. It is prunable."""

    def mean(self, x: Tensor) -> Tensor:
        """Average each window."""

    def max_pool(self, x: Tensor, kernel: int, stride: int) -> Tensor:
        """Take padded maxima along windows."""

    def add(self, x: Tensor, y: Tensor, activation: Activation = None) -> Tensor:
        """Add two tensors of one shape."""

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Put channels side by side."""

    def take(self, x: Tensor, channels: Sequence[int]) -> Tensor:
        """Choose or reorder channels."""

    def fixed(self, x: Tensor, matrix: NDArray[Any], offsets: NDArray[Any]) -> Tensor:
        """Return `x @ matrix + offsets`, which are not trained."""

    def bell(self, x: Tensor) -> Tensor:
        """The cubic B-spline with knots at the whole numbers from -2 to 2, times six."""


Network: TypeAlias = Callable[[Layers, Tensor, int], Tensor]
"""From an input to as many outputs as are asked for."""
