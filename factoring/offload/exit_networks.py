"""A hierarchy whose top node's network also has a shallow and a deep exit, trained with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.neural.architectures import (
    CONV_KERNEL,
    Architecture,
    perceptron,
    separable,
    separable_blocks,
)
from thinwire.factoring.neural.compression import member
from thinwire.factoring.neural.hierarchy import Hierarchy
from thinwire.factoring.neural.jax_layers import JaxLayers
from thinwire.factoring.neural.layers import Layers, Network, Tensor, Weights
from thinwire.factoring.neural.onnx_layers import OnnxLayers, Value, export
from thinwire.operators.models.networks import Graph, NetworkEncoder, NetworkMerger

MAP_STRIDE = 4
"""An offloaded map has one position for this many ticks of the window."""


@dataclass(frozen=True)
class Branches:
    """The top node's networks. They name the same first layers, and so share them."""

    shallow: Network
    deep: Network
    offloaded: Network
    cloud: Network


def perceptron_branches(widths: Sequence[int], cloud_widths: Sequence[int]) -> Branches:
    """Exits after the first hidden layer and after the last, where the partial leaves too."""

    def exit_after(depth: int, name: str) -> Network:
        def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
            for level, width in enumerate(widths[:depth]):
                x = layers.dense(f"hidden{level}", x, width, "relu", prunable=True)
            return layers.dense(name, x, outputs)

        return network

    exits = exit_after(1, "shallow"), exit_after(len(widths), "deep")
    return Branches(*exits, perceptron(widths), perceptron(cloud_widths))


def separable_branches(
    widths: Sequence[int], cloud_widths: Sequence[int], channels: int, positions: int
) -> Branches:
    """Exits after the first block and after the last.

    What is offloaded is the first block's map, narrowed, and the cloud has wider blocks of its own
    for it. Given only the deep exit's average, the cloud could see nothing that the node had not.
    """

    def shallow(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        (first,) = separable_blocks(layers, x, widths[:1])
        return layers.dense("shallow", layers.mean(first), outputs)

    def offloaded(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        (x,) = separable_blocks(layers, x, widths[:1])
        x = layers.conv("thin", x, None, CONV_KERNEL, MAP_STRIDE, norm=False)
        x = layers.conv("narrow", x, channels)
        if isinstance(layers, OnnxLayers):
            return Value(layers.node("Flatten", layers.floats(x)), outputs, np.arange(outputs))
        return x.swapaxes(2, 3).reshape(*x.shape[:2], outputs)

    def cloud(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        width = channels * positions
        sent, rest = layers.take(x, range(width)), layers.take(x, range(width, layers.channels(x)))
        if isinstance(layers, OnnxLayers):
            shaped = layers.node(
                "Reshape", layers.floats(sent), np.array([-1, channels, positions])
            )
            x = Value(shaped, channels, np.arange(channels), positions)
        else:
            x = sent.reshape(*sent.shape[:2], channels, positions).swapaxes(2, 3)
        for depth, own in enumerate(cloud_widths):
            x = layers.conv(f"block{depth}", x, own, 3, 1 + (depth > 0), "relu")
        return layers.dense("out", layers.join([layers.mean(x), rest]), outputs)

    return Branches(shallow, separable(widths), offloaded, cloud)


class ExitHierarchy(Hierarchy):
    """The `Model` of a site with one top node. `architecture` gives the networks below that."""

    def with_branches(self, branches: Branches) -> "ExitHierarchy":
        """Put the branches on the top node and in the cloud."""
        self._branches, below = branches, self.architecture
        self._scope = f"gateway{len(self.gateways) - 1}" if self.gateways else "devices0"
        self._exits: list[Tensor] = []

        def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
            # Every gateway has the same network, so those below the top differ only in exits.
            if isinstance(layers, JaxLayers) and layers.prefix == f"{self._scope}/":
                ends = branches.shallow, branches.deep
                self._exits = [end(layers, x, self.goal.width)[0] for end in ends]
            return branches.offloaded(layers, x, outputs)

        top: dict[str, Any] = {"gateway" if self.gateways else "device": network}
        self.architecture: Architecture = replace(below, cloud=branches.cloud, **top)
        return self

    def forward(self, layers: JaxLayers, batch: dict[str, Any]) -> tuple[list[Tensor], Tensor]:
        """Return the scores of the two exits and of the cloud, and the rate term."""
        (cloud,), bits = super().forward(layers, batch)
        exits, self._exits = self._exits, []
        return [*(scores[: len(cloud)] for scores in exits), cloud], bits

    def exits(self, weights: Weights, bundle: Bundle) -> list[tuple[Graph, int]]:
        """Export the shallow and the deep exit, each with its number of parameters."""
        part = bundle.inputs[0].part
        network = part.merger or part.encoder
        assert isinstance(network, NetworkEncoder | NetworkMerger)
        own, probes = member(weights, self._scope), network.graph.probes.astype(np.float32)
        ends = self._branches.shallow, self._branches.deep
        return [export(end, own, probes, self.goal.width) for end in ends]
