"""ResNet18, MobileNetV2 and ShuffleNetV2 at their standard widths, depths and strides, in 1-D.

Each k x k kernel becomes one of k ticks. MobileNetV2 has no dropout before its last layer.
"""

from thinwire.factoring.neural.layers import Layers, Network, Tensor

_MOBILE_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
"""Expansion, width, blocks, and the first block's stride."""
_SHUFFLE_STAGES = ((116, 4), (232, 8), (464, 4))
"""Width and blocks."""


def resnet18(layers: Layers, x: Tensor, outputs: int) -> Tensor:
    """He, Zhang, Ren and Sun 2016."""
    x = layers.max_pool(layers.conv("stem", x, 64, 7, 2, "relu"), 3, 2)
    for block, width in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        stride = 1 if width == layers.channels(x) else 2
        y = layers.conv(f"first{block}", x, width, 3, stride, "relu")
        y = layers.conv(f"second{block}", y, width, 3)
        if stride > 1:
            x = layers.conv(f"shortcut{block}", x, width, 1, stride)
        x = layers.add(x, y, "relu")
    return layers.dense("out", layers.mean(x), outputs)


def mobilenet_v2(layers: Layers, x: Tensor, outputs: int) -> Tensor:
    """Sandler, Howard, Zhu, Zhmoginov and Chen 2018, at width 1.0."""
    x = layers.conv("stem", x, 32, 3, 2, "relu6")
    for expansion, width, blocks, stride in _MOBILE_STAGES:
        for block in range(blocks):
            name, y = f"{width}.{block}", x
            if expansion > 1:
                y = layers.conv(f"expand{name}", x, expansion * layers.channels(x), 1, 1, "relu6")
            y = layers.conv(f"filter{name}", y, None, 3, 1 if block else stride, "relu6")
            y = layers.conv(f"project{name}", y, width)
            x = layers.add(x, y) if block else y
    x = layers.conv("last", x, 1280, activation="relu6")
    return layers.dense("out", layers.mean(x), outputs)


def shufflenet_v2(layers: Layers, x: Tensor, outputs: int) -> Tensor:
    """Ma, Zhang, Zheng and Sun 2018, at width 1.0. Even and odd channels are shuffle and split."""
    x = layers.max_pool(layers.conv("stem", x, 24, 3, 2, "relu"), 3, 2)
    for width, blocks in _SHUFFLE_STAGES:
        for block in range(blocks):
            name, half = f"{width}.{block}", width // 2
            if block:
                kept, y = (layers.take(x, range(first, width, 2)) for first in (0, 1))
            else:
                kept, y = layers.conv(f"side_filter{name}", x, None, 3, 2), x
                kept = layers.conv(f"side_mix{name}", kept, half, activation="relu")
            y = layers.conv(f"first{name}", y, half, activation="relu")
            y = layers.conv(f"filter{name}", y, None, 3, 1 if block else 2)
            x = layers.join([kept, layers.conv(f"second{name}", y, half, activation="relu")])
    x = layers.conv("last", x, 1024, activation="relu")
    return layers.dense("out", layers.mean(x), outputs)


STANDARD: dict[str, Network] = {
    "ResNet18": resnet18,
    "MobileNetV2": mobilenet_v2,
    "ShuffleNetV2": shufflenet_v2,
}
