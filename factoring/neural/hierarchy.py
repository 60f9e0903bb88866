"""A network for each device, for each gateway and for the cloud, trained as one."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import spread
from thinwire.factoring.neural.architectures import Architecture
from thinwire.factoring.neural.compression import member
from thinwire.factoring.neural.inputs import Inputs, augmented, living
from thinwire.factoring.neural.jax_layers import JaxLayers, rounded
from thinwire.factoring.neural.layers import Network, Tensor, Weights
from thinwire.factoring.neural.loop import Draw, Goal
from thinwire.factoring.neural.onnx_layers import PROBES, export
from thinwire.factoring.neural.settings import Settings
from thinwire.factoring.neural.wiring import Sender, receiving
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Bools, Ints
from thinwire.operators.join.history import lagged
from thinwire.operators.models.networks import (
    FLOAT_BITS,
    Graph,
    NetworkEncoder,
    NetworkHead,
    NetworkMerger,
    Singles,
)

_PAIRED_SHARE = 4
"""One row in this many comes with the tick before it, to show how the codes move."""
_WIDE_OUTAGE_SHARE = 0.1
_LONE_DEVICE_SHARE = 0.03


class Hierarchy:
    """The `Model` of a whole site.

    A batch holds its rows, then the ticks before some of them, or before all for a head that looks
    back. Devices with networks of one shape form a group, and run as one.
    """

    def __init__(
        self,
        table: FeatureTable,
        inputs: dict[str | None, Inputs],
        top: Sequence[Sender],
        architecture: Architecture,
        settings: Settings,
        goal: Goal,
    ) -> None:
        self.inputs, self.top, self.architecture = inputs, top, architecture
        self.settings, self.goal = settings, goal
        senders = [sender for own in top for sender in own.walk()]
        self.gateways = [sender for sender in senders if sender.inputs]
        groups: dict[Any, list[Sender]] = {}
        for own in senders:
            if not own.inputs:
                shape = inputs[own.node].scaling.sources.shape
                groups.setdefault((shape, own.k, own.bits, own.on_link), []).append(own)
        self.groups = list(groups.values())
        self.devices = [sender for group in self.groups for sender in group]
        below = [set(sender.walk()) for sender in senders]
        self._outages = np.array([[own in fails for own in self.devices] for fails in below])
        pipeline = table.pipeline
        self._first_share = 0 if pipeline.heartbeat_ticks else 1 / pipeline.frame_ticks

    def sampler(self, table: FeatureTable) -> Draw:
        """Prepare to draw batches, in which some devices and channels are silenced."""
        look_back, count = self.architecture.look_back, len(table)
        stacks, silent = [], np.ones((count + 1, len(self.devices)), bool)
        for group in self.groups:
            channels, length = self.inputs[group[0].node].scaling.sources.shape
            stacks.append(stack := np.zeros((count + 1, len(group), length, channels), np.float32))
            for i, own in enumerate(group):
                stack[:-1, i], silent[:-1, self.devices.index(own)] = self.inputs[own.node].rows(
                    table
                )
        sensors = [np.stack([self.inputs[it.node].sensors for it in own]) for own in self.groups]
        dying = self.settings.device_dropout / len(self.devices)
        dates = self.inputs[None].rows(table)[0][:, 0] if None in self.inputs else None
        # The row after the last stands for a tick that nobody reported.
        own_row, nobody = np.arange(count)[None], np.array([[count]])
        history = lagged(own_row, nobody, table.site_index, table.ticks, max(look_back, 2))[::-1]

        def draw(rows: Ints, random: np.random.Generator, augment: bool) -> dict[str, Any]:
            paired = len(rows) // _PAIRED_SHARE if self._pairs else 0
            taken = len(rows) * look_back if look_back > 1 else len(rows) + paired
            ticks = history[:, rows].ravel()[:taken]
            values = [stack.take(ticks, axis=0) for stack in stacks]
            if augment:
                values = [augmented(own, self.settings, random) for own in values]
            for own, theirs in zip(values, sensors if dying else (), strict=False):
                # A channel stays dead for all the ticks of a row.
                own *= living(theirs, len(rows), dying, random)[np.arange(taken) % len(rows)]
            return {
                "values": values,
                "silent": silent[ticks] | self._dropped(len(rows), len(history), random)[:taken],
                "dates": np.zeros((len(rows), 0), np.float32) if dates is None else dates[rows],
            }

        return draw

    def forward(self, layers: JaxLayers, batch: dict[str, Any]) -> tuple[list[Tensor], Tensor]:
        """Return the head's scores, and the weighted estimate of the bits sent."""
        rows, look_back = len(batch["dates"]), self.architecture.look_back
        sent: dict[Sender, tuple[Tensor, Tensor]] = {}
        costs, first = [], 0

        def send(group: Sequence[Sender], outputs: Tensor, silent: Tensor) -> None:
            heard = 1 - silent[..., None].astype(np.float32)
            if group[0].bits < FLOAT_BITS:
                half = (2 ** group[0].bits - 1) / 2
                places = (jnp.tanh(outputs) + 1) * half
                outputs = rounded(places) / half - 1
                if group[0].on_link and self.settings.rate_weight:
                    costs.append(self._bits(places, heard, rows))
            pairs = zip(jnp.unstack(outputs * heard), jnp.unstack(1 - heard), strict=True)
            sent.update(zip(group, pairs, strict=True))

        def received(senders: Sequence[Sender]) -> Tensor:
            return jnp.concatenate([sent[own][part] for part in (0, 1) for own in senders], axis=1)

        for i, (group, values) in enumerate(zip(self.groups, batch["values"], strict=True)):
            x = (values if self.architecture.windows else values[:, :, 0]).swapaxes(0, 1)
            outputs = self.architecture.device(layers.scope(f"devices{i}"), x, group[0].k)
            send(group, outputs, batch["silent"][:, first : (first := first + len(group))].T)
        for i, own in enumerate(self.gateways):
            x = received(own.inputs)[None]
            outputs = self.architecture.gateway(layers.scope(f"gateway{i}"), x, own.k)
            send([own], outputs, x[..., -len(own.inputs) :].all(axis=-1))

        x = received(self.top)[: rows * look_back]
        x = jnp.concatenate([x, jnp.tile(batch["dates"], (look_back, 1))], axis=1)
        if look_back > 1:
            x = x.reshape(look_back, rows, -1)[::-1].swapaxes(0, 1)
        scores = self.architecture.cloud(layers.scope("cloud"), x[None], self.goal.width)
        return [scores[0]], self.settings.rate_weight * sum(costs)

    def bundle(self, weights: Weights, table: FeatureTable) -> Bundle:
        """Export the networks, and learn coding tables from what they give for `table`."""
        architecture, sample = self.architecture, table.take(spread(len(table), PROBES))
        sizes: dict[str, dict[str, int]] = {}

        def graph(place: str, network: Network, own: Weights, given: Singles, k: int) -> Graph:
            made, parameters = export(network, own, given, k)
            size = sizes.setdefault(place, {"parameters": 0, "graph_bytes": 0})
            size["parameters"] += parameters
            size["graph_bytes"] += len(made.onnx)
            return made

        def probes(senders: Sequence[Sender], *shape: int, dates: int = 0) -> Singles:
            channels = sum(sender.k + 1 for sender in senders) + dates
            return np.random.default_rng(0).random((PROBES, channels, *shape), np.float32) * 2 - 1

        pieces: dict[str | None, Piece] = {}
        for i, group in enumerate(self.groups):
            for place, own in enumerate(group):
                inputs, trained = self.inputs[own.node], member(weights, f"devices{i}", place)
                rows = inputs.rows(sample)[0].swapaxes(1, 2)
                rows = rows if architecture.windows else rows[..., 0]
                made = graph(own.node, architecture.device, trained, rows, own.k)
                encoder = NetworkEncoder(inputs.scaling, made, own.sending)
                pieces[own.node] = Piece(inputs.features, encoder)
        mergers = {}
        for i, own in enumerate(self.gateways):
            trained = member(weights, f"gateway{i}")
            made = graph(own.node, architecture.gateway, trained, probes(own.inputs), own.k)
            mergers[own.node] = NetworkMerger(receiving(own.inputs), made, own.sending)
        if calendar := self.inputs.get(None):
            pieces[None] = Piece(calendar.features, calendar.scaling)

        look_back, goal = architecture.look_back, self.goal
        dates = len(calendar.scaling.sources) if calendar else 0
        rows = probes(self.top, *[look_back] * (look_back > 1), dates=dates)
        made = graph("", architecture.cloud, member(weights, "cloud"), rows, goal.width)
        head = NetworkHead(receiving(self.top), made, goal.centre, goal.spread, look_back)
        total = {key: sum(size[key] for size in sizes.values()) for key in sizes[""]}
        description = f"{architecture.name}, {total['parameters']:,} parameters"
        description += " in int8" * self.settings.int8
        bundle = assemble(table, pieces, head, goal.output, description, mergers, look_back)
        cloud = sizes.pop("")
        for own in self.devices + self.gateways:
            sizes[own.node] |= {"k": own.k, "bits": own.bits}
        bundle.cloud.report["network"] = total | {"nodes": sizes, "cloud": cloud}
        return bundle

    @property
    def _pairs(self) -> bool:
        return bool(self.settings.rate_weight) and self._first_share < 1

    def _bits(self, places: Tensor, heard: Tensor, rows: int) -> Tensor:
        """A smooth stand-in for the coder, which pays for a frame's first codes and for steps."""
        now = places[:, :rows]
        distances = jnp.abs(now - now.mean(axis=1, keepdims=True)) * heard[:, :rows]
        bits = self._first_share * jnp.log2(1 + distances).sum() / rows
        if self._pairs:
            paired = min(places.shape[1] - rows, rows)
            before = slice(rows, rows + paired)
            steps = (
                jnp.abs(now[:, :paired] - places[:, before]) * heard[:, :paired] * heard[:, before]
            )
            bits += (1 - self._first_share) * 2 * jnp.log2(1 + steps).sum() / paired
        return bits

    def _dropped(self, rows: int, ticks: int, random: np.random.Generator) -> Bools:
        """Return (ticks x rows, devices): one device or gateway fails or, now and then, many."""
        share = self.settings.device_dropout * (_LONE_DEVICE_SHARE if len(self.devices) == 1 else 1)
        chance = random.random((rows, 1))
        dropped = self._outages[random.integers(len(self._outages), size=rows)] & (chance < share)
        wide = chance < share * _WIDE_OUTAGE_SHARE
        dropped |= wide & (random.random(dropped.shape) < random.random((rows, 1)))
        if self.architecture.look_back == 1:
            return np.tile(dropped, (ticks, 1))
        # Half of the outages began or ended within the look-back, and some sites have just started.
        lags, (turn, age) = np.arange(ticks)[:, None], random.integers(1, ticks, (2, rows))
        kind = random.integers(4, size=rows)
        lasting = (kind < 2) | ((lags < turn) == (kind == 2))
        unborn = (lags >= age) & (random.random(rows) < share * _WIDE_OUTAGE_SHARE)
        result: Bools = (dropped & lasting[..., None] | unborn[..., None]).reshape(ticks * rows, -1)
        return result
