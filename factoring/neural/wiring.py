"""Which networks a site has, what each sends, and to whom."""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil

import numpy as np

from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.neural.settings import Settings
from thinwire.operators.errors import UserError
from thinwire.operators.models.networks import FLOAT_BITS, Receiving, Sending


@dataclass(frozen=True)
class Sender:
    """A device's network or, if it has inputs, a gateway's."""

    node: str
    k: int
    bits: int
    inputs: tuple["Sender", ...] = ()
    on_link: bool = True
    """False for a gateway's own encoder, whose outputs never leave it."""

    @property
    def sending(self) -> Sending:
        """Codes are even steps of tanh. As edges before it, they need no tanh on the device."""
        if self.bits == FLOAT_BITS:
            return Sending(self.k, None)
        steps = 2**self.bits - 1
        edges = np.arctanh((2 * np.arange(steps) + 1) / steps - 1)
        return Sending(self.k, edges.astype(np.float32))

    def walk(self) -> list["Sender"]:
        """Return the senders below it, each after its inputs, and then itself."""
        return [*(below for sender in self.inputs for below in sender.walk()), self]


def receiving(senders: Collection[Sender]) -> Receiving:
    """Return how the partials of some senders are read."""
    widths, bits = np.array([(sender.k, sender.bits) for sender in senders], np.int64).T.copy()
    return Receiving(widths, bits)


def wire(
    pipeline: Pipeline, devices: Collection[str], settings: Settings, k: int, bits: int
) -> tuple[Sender, ...]:
    """Return what sends to the cloud, given the devices with features, and defaults.

    A gateway's own `k` and `bits` are those of what it sends. By default it has more outputs than
    a device, since it speaks for several.
    """
    settings.check_devices(pipeline.devices)

    def sender(node: str) -> Sender | None:
        below = tuple(filter(None, map(sender, pipeline.inputs(node))))
        own_bits = settings.of_device("bits", node, bits)
        if not below:
            own = Sender(node, settings.of_device("k", node, k), own_bits)
            return own if node in devices else None
        if node in devices:
            inner_bits = own_bits if own_bits == FLOAT_BITS else 8
            below = (Sender(node, settings.of_device("k", "*", k), inner_bits, (), False), *below)
        wider = ceil(sum(own.k**2 for own in below) ** 0.5)
        return Sender(node, settings.of_device("k", node, wider), own_bits, below)

    top = tuple(filter(None, map(sender, pipeline.inputs(None))))
    if not top:
        raise UserError("no feature of any device has a value in the training rows.")
    if len({below.bits == FLOAT_BITS for own in top for below in own.walk()}) > 1:
        raise UserError(
            f"--bits: expected {FLOAT_BITS} for every device or for none, since floats and codes "
            "cannot be stacked."
        )
    return top
