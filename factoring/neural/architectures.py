"""The networks of each kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.factoring.neural.layers import Layers, Network, Tensor
from thinwire.operators.blocks import Floats

CONV_KERNEL = 5
SPLINE_KNOTS = np.linspace(-4, 4, 13)


@dataclass(frozen=True)
class Architecture:
    """The network for each place in the hierarchy."""

    name: str
    device: Network
    gateway: Network
    cloud: Network
    windows: bool = False
    """Whether devices take raw windows, rather than rows of features."""
    look_back: int = 1
    """Above one, the cloud takes windows of this many ticks."""


def perceptron(widths: Sequence[int]) -> Network:
    """Fully connected layers with ReLU."""

    def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        for depth, width in enumerate(widths):
            x = layers.dense(f"hidden{depth}", x, width, "relu", prunable=True)
        return layers.dense("out", x, outputs)

    return network


def recurrent(widths: Sequence[int]) -> Network:
    """An LSTM of the first width, then fully connected layers of the others."""

    def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        return perceptron(widths[1:])(layers, layers.lstm("lstm", x, widths[0]), outputs)

    return network


def separable_blocks(layers: Layers, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Return the windows after each block, so that an exit can be put on any of them.

    The first block mixes channels. Each later one filters every channel alone, at half the rate,
    and mixes them again.
    """
    blocks = []
    for depth, width in enumerate(widths):
        if depth:
            x = layers.conv(f"filter{depth}", x, None, CONV_KERNEL, 2, norm=False)
        x = layers.conv(f"mix{depth}", x, width, activation="relu", prunable=True)
        blocks.append(x)
    return blocks


def separable(widths: Sequence[int]) -> Network:
    """Depthwise-separable convolutions, averaged over the window."""

    def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        return layers.dense("out", layers.mean(separable_blocks(layers, x, widths)[-1]), outputs)

    return network


def summing(layers: Layers, x: Tensor, outputs: int) -> Tensor:
    """Add up what a gateway's senders give. A silent one gives zeros, as average features would."""
    senders = layers.channels(x) // (outputs + 1)
    return layers.fixed(x, _adding(layers.channels(x), senders, outputs), np.zeros(outputs))


def ridge_splines(senders: int, directions: int) -> Network:
    """Add up projections, pass each through cubic splines that end in lines, and add those."""
    spacing = SPLINE_KNOTS[1] - SPLINE_KNOTS[0]
    to_knots = np.eye(directions).repeat(len(SPLINE_KNOTS), axis=1) / spacing
    knots = np.tile(SPLINE_KNOTS, directions) / spacing

    def network(layers: Layers, x: Tensor, outputs: int) -> Tensor:
        channels, sent = layers.channels(x), senders * (directions + 1)
        adding = _adding(channels, senders, directions) / senders**0.5
        ridges = layers.fixed(x, adding, np.zeros(directions))
        if channels > sent:
            dates = layers.take(x, range(sent, channels))
            ridges = layers.add(ridges, layers.dense("calendar", dates, directions))
        bells = layers.bell(layers.fixed(ridges, to_knots, -knots))
        return layers.dense("out", layers.join([ridges, bells]), outputs)

    return network


def _adding(channels: int, senders: int, width: int) -> Floats:
    matrix = np.zeros((channels, width))
    matrix[: senders * width] = np.tile(np.eye(width), (senders, 1))
    return matrix
