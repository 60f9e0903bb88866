"""A model split over the nodes of a pipeline."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from thinwire.bundle import archive
from thinwire.bundle.pipeline import Pipeline, load_pipeline
from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import Feature, calendar_values, used_channels
from thinwire.operators.frames.curves.model import Curves
from thinwire.operators.frames.format import FrameFormat
from thinwire.operators.frames.framer import Framer
from thinwire.operators.frames.tables import Tables
from thinwire.operators.frames.trigger import Trigger
from thinwire.operators.join.history import lagged
from thinwire.operators.models.interfaces import Encoder, Head, Merger, Outcome, code_type
from thinwire.operators.models.networks import NetworkEncoder, NetworkMerger, Singles
from thinwire.operators.models.output import Output
from thinwire.operators.offload.answers import (
    AnswerEncoder,
    AnswerFormat,
    AnswerHead,
    Answering,
    Predict,
)
from thinwire.operators.offload.policy import Signals


@dataclass(frozen=True)
class Part:
    """What one node, or the cloud, computes for itself."""

    channels: tuple[Channel, ...] = ()
    """All that it reads, whether or not the model uses them."""
    features: tuple[Feature, ...] = ()
    """What the encoder takes, in order. The cloud's are calendar features."""
    encoder: Encoder | None = None
    """None where the model needs nothing of this node's own."""
    merger: Merger | None = None
    tables: Tables | Curves | None = None
    """Codes the partials that the node sends. None for floats."""
    answering: Answering | None = None
    """On the node that answers for its site, unless the cloud always does."""
    trigger: Trigger | None = None
    """When the encoder's partials are worth sending early. No id or fingerprint depends on it."""


@dataclass(frozen=True)
class Node:
    """A part in its place in the hierarchy."""

    name: str
    part: Part
    inputs: tuple["Node", ...]
    """The nodes below it that have something to send."""
    hop_ns: int
    offset_ns: int

    @cached_property
    def devices(self) -> tuple[str, ...]:
        """The devices that its partials speak for, in stacking order."""
        own = (self.name,) if self.part.encoder else ()
        return own + tuple(device for node in self.inputs for device in node.devices)

    @cached_property
    def channels(self) -> tuple[str, ...]:
        """The channels that the model uses of those devices, in stacking order."""
        own = used_channels(self.part.channels, self.part.features)
        return own + tuple(channel for node in self.inputs for channel in node.channels)

    @cached_property
    def channel_counts(self) -> list[int]:
        """How many of `channels` are its own, if it has an encoder, and then each input's."""
        below = [len(node.channels) for node in self.inputs]
        return [len(self.channels) - sum(below), *below] if self.part.encoder else below

    @cached_property
    def own_silence(self) -> Partials | None:
        """The (width, 1) partial that stands in for the node's own features."""
        missing = np.full((len(self.part.features), 1), np.nan)
        return self.part.encoder.encode(missing) if self.part.encoder else None

    @cached_property
    def silence(self) -> Partials:
        """The (width, 1) partial that stands in for the whole node."""
        own = [] if self.own_silence is None else [self.own_silence]
        return self.merge(np.concatenate(own + [node.silence for node in self.inputs]))

    @cached_property
    def alphabets(self) -> Ints | None:
        """How many codes each column of its partials has, or None for floats."""
        if self.part.merger:
            return self.part.merger.alphabets
        own = [self.part.encoder.alphabets] if self.part.encoder else []
        stacked = own + [node.alphabets for node in self.inputs]
        coded = [alphabets for alphabets in stacked if alphabets is not None]
        return np.concatenate(coded) if coded else None

    @cached_property
    def owners(self) -> Ints:
        """For each column, the index in `devices` of the one device behind it, or -1."""
        if self.part.merger:
            return np.full(len(self.silence), -1)
        owners = [] if self.own_silence is None else [np.zeros(len(self.own_silence), np.int64)]
        for node in self.inputs:
            first = self.devices.index(node.devices[0])
            owners.append(np.where(node.owners < 0, -1, node.owners + first))
        return np.concatenate(owners)

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of all that gives the node's frames their meaning."""
        part = self.part
        return archive.digest(
            [self.name, self.hop_ns, part.features, part.encoder, part.merger, part.tables]
            + [node.fingerprint.hex() for node in self.inputs]
            + [self.offset_ns] * (self.offset_ns > 0)
        )

    @cached_property
    def scope(self) -> str:
        """A name for its saved state, which changes whenever the meaning of that does."""
        return self.fingerprint.hex()[:16]

    @cached_property
    def frames(self) -> FrameFormat:
        """How its frames are written and read."""
        return FrameFormat(
            seed=int.from_bytes(self.fingerprint[:4], "little"),
            devices=len(self.devices),
            owners=self.owners,
            silence=self.silence,
            tables=self.part.tables,
            channels=len(self.channels),
        )

    def framer(self, pipeline: Pipeline, trigger: Trigger | None) -> Framer:
        """Return what decides when the partials of the node's own features are sent."""
        most = self.frames.max_ticks
        is_merged = self.inputs or self.name not in pipeline.inputs(None)
        period_ticks = pipeline.period_ticks if is_merged else 0
        heartbeat_ticks = min(pipeline.heartbeat_ticks, most)
        return Framer(min(pipeline.frame_ticks, most), heartbeat_ticks, trigger, period_ticks)

    def merge(self, stacked: Partials) -> Partials:
        """Turn the node's own partials, stacked on those of its inputs, into what it sends."""
        merged = self.part.merger.merge(stacked) if self.part.merger else stacked
        return merged.astype(self._code_type, copy=False)

    @cached_property
    def _code_type(self) -> np.dtype[Any]:
        return code_type(self.alphabets)

    def partials(self, features: Mapping[str, Floats], silent: Collection[str] = ()) -> Partials:
        """Return what the node would send for whole columns of features, bound by name."""
        return self.merge(self.stacked(features, silent))

    def stacked(self, features: Mapping[str, Floats], silent: Collection[str] = ()) -> Partials:
        """Return what `merge` would be given for whole columns of features."""
        stack = [node.partials(features, silent) for node in self.inputs]
        if self.part.encoder:
            values = np.stack([features[feature.name] for feature in self.part.features])
            blank = self.name in silent
            stack.insert(0, self.part.encoder.encode(values * np.nan if blank else values))
        return np.concatenate(stack)

    def given(self, features: Mapping[str, Floats]) -> Partials:
        """Return what its last step takes: a gateway's stacked partials, or a device's features."""
        if self.inputs:
            return self.stacked(features)
        return np.stack([features[feature.name] for feature in self.part.features])

    def finish(self, given: Partials) -> Partials:
        """Turn what it is `given` into its partials."""
        if self.inputs:
            return self.merge(given)
        assert self.part.encoder is not None
        return self.part.encoder.encode(given)

    def network_inputs(self, given: Partials) -> Singles:
        """Turn what it is `given` into what its network takes."""
        network = self.part.merger or self.part.encoder
        if isinstance(network, NetworkMerger):
            return network.receiving.apply(given)
        assert isinstance(network, NetworkEncoder)
        return network.scaling.apply(given)

    def urgent(self, sent: Partials) -> Bools:
        """Which ticks end their frame, because the node waits for the cloud's answer to them."""
        return np.zeros(sent.shape[1], bool)


@dataclass(frozen=True)
class AnsweringNode(Node):
    """The top node as the cloud hears it when it answers: its frames hold answers."""

    bundle_id: Callable[[], str]
    """An answer depends on the whole bundle, and so does the meaning of a frame."""

    @cached_property
    def frames(self) -> FrameFormat:
        assert self.part.answering is not None
        seed = int(self.bundle_id()[:8], 16)
        return AnswerFormat(seed, len(self.devices), len(self.channels), self.part.answering)

    @cached_property
    def scope(self) -> str:
        return self.bundle_id()

    def urgent(self, sent: Partials) -> Bools:
        assert self.part.answering is not None
        return self.part.answering.layout.is_offloaded(sent)


class Bundle:
    """The pipeline, encoders, coding tables and head of one split model.

    Parts and the head are read when first used, so that a device holds only its own.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        parts: Mapping[str, Part],
        cloud: "Cloud | Callable[[], Cloud]",
    ) -> None:
        self.pipeline = pipeline
        self.parts = parts
        self._cloud = cloud
        self._nodes: dict[str, Node] = {}

    @cached_property
    def cloud(self) -> "Cloud":
        """The cloud's share of the model."""
        return self._cloud() if callable(self._cloud) else self._cloud

    def node(self, name: str) -> Node:
        """Return one node, with the nodes below it."""
        if name not in self.pipeline.devices:
            known = self.pipeline.devices
            hint = suggest(name, known) or f" Its nodes are {', '.join(known)}."
            raise UserError(f'{self.pipeline.origin}: there is no node "{name}".{hint}')
        if name not in self._nodes:
            self._nodes[name] = Node(
                name,
                self.parts[name],
                self._senders(name),
                self.pipeline.hop_ns,
                self.pipeline.time_ns(0),
            )
        return self._nodes[name]

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes whose partials the cloud joins."""
        nodes = self._senders(None)
        if self.answering is None:
            return nodes
        (top,) = nodes
        return (
            AnsweringNode(
                top.name, top.part, top.inputs, top.hop_ns, top.offset_ns, lambda: self.id
            ),
        )

    @cached_property
    def answering(self) -> Answering | None:
        """How the top node answers. None if the cloud always does."""
        node = self.pipeline.offload.node
        return None if node is None else self.parts[node].answering

    @cached_property
    def slots(self) -> dict[str, int]:
        """The place of each node in `inputs`."""
        return {node.name: slot for slot, node in enumerate(self.inputs)}

    @cached_property
    def devices(self) -> tuple[str, ...]:
        """The devices that the model needs, in stacking order."""
        return tuple(device for node in self.inputs for device in node.devices)

    @cached_property
    def channels(self) -> tuple[str, ...]:
        """The channels that the model uses, in stacking order."""
        return tuple(channel for node in self.inputs for channel in node.channels)

    @cached_property
    def channel_counts(self) -> list[int]:
        """How many of `channels` each input has."""
        return [len(node.channels) for node in self.inputs]

    @cached_property
    def id(self) -> str:
        """A short name that changes whenever a prediction could."""
        cloud = self.cloud
        frames = [node.fingerprint.hex() for node in self.inputs]
        reading = [self.pipeline.features.horizon_ns, *(it.channels for it in self.parts.values())]
        model = [frames, reading, cloud.calendar, cloud.head, cloud.output]
        return archive.digest([*model, *filter(None, [self.answering])]).hex()[:12]

    def scores(self, stacked: Partials, ticks: Ints) -> Any:
        """Return raw (outputs, ticks) scores for the stacked partials of `inputs`."""
        calendar = self.cloud.calendar
        if calendar.encoder:
            values = calendar_values(calendar.features, self.pipeline.time_ns(ticks))
            stacked = np.concatenate([stacked, calendar.encoder.encode(values)])
        return self.cloud.head.scores(stacked)

    def predict(self, stacked: Partials, ticks: Ints) -> Outcome:
        """Return the predictions for the stacked partials of `inputs`."""
        return self.cloud.output.outcome(self.scores(stacked, ticks))

    # The next three describe the links to the cloud, and are the same whoever answers.

    def sent(self, features: Mapping[str, Floats], sites: Ints, ticks: Ints) -> list[Partials]:
        """Return what the frames of each input would hold, for rows in site and tick order."""
        if (encoder := self.answer_encoder()) is None:
            return [node.partials(features) for node in self.inputs]
        prepared = self.with_history(encoder.prepare(self.inputs[0].given(features)), sites, ticks)
        return [encoder.encode(prepared, ticks, Signals()).codes]

    @cached_property
    def look_back(self) -> int:
        """How many ticks `conclude` takes at once. A node that answers has looked back already."""
        return 1 if self.answering else self.cloud.look_back

    @cached_property
    def conclude(self) -> Predict:
        """Returns the predictions for what frames held, stacked."""
        if self.answering is None:
            return self.predict
        silence = np.tile(self.inputs[0].silence, (self.cloud.look_back, 1))
        return AnswerHead(self.answering, self.cloud.output, silence, self.predict).predict

    def answer_encoder(self) -> AnswerEncoder | None:
        """Return the last step of a top node that answers."""
        if self.answering is None:
            return None
        (top,) = self.inputs
        return AnswerEncoder(self.answering, top.finish, top.network_inputs, self.predict)

    def partials(self, features: Mapping[str, Floats], silent: Collection[str] = ()) -> Partials:
        """Return what would reach the cloud for whole columns of features, stacked."""
        return np.concatenate([node.partials(features, silent) for node in self.inputs])

    def with_history(self, stacked: Partials, sites: Ints, ticks: Ints) -> Partials:
        """Return what the head takes, given `partials` of rows in site and tick order."""
        silence = np.concatenate([node.silence for node in self.inputs])
        return lagged(stacked, silence, sites, ticks, self.cloud.look_back)

    def to_bytes(self, node: str | None = None) -> bytes:
        """Return the bundle's file or, for a `node`, one with only what that node runs."""
        names = self.parts if node is None else self.pipeline.stacking_order(node)
        members: dict[str, Any] = {"pipeline": json.dumps(self.pipeline.source)}
        members |= {f"node.{name}": self.parts[name] for name in names}
        if node is None:
            members["cloud"] = self.cloud
        elif node == self.pipeline.offload.node:
            members["share.id"] = self.id
            if not self.pipeline.offload.is_learnt:
                members["cloud"] = replace(self.cloud, report={})
        merges = self.pipeline.has_quiet_gateways and not self.pipeline.relays
        return archive.pack(members, 2 if merges else 1)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the bundle, replacing `path` only once it is whole."""
        archive.write_file(Path(path), self.to_bytes())

    def _senders(self, parent: str | None) -> tuple[Node, ...]:
        nodes = map(self.node, self.pipeline.inputs(parent))
        return tuple(node for node in nodes if node.devices)


@dataclass(frozen=True)
class Cloud:
    """What only the cloud needs."""

    head: Head
    output: Output
    calendar: Part = Part()
    """Its partials are stacked last."""
    report: dict[str, Any] = field(default_factory=dict)
    """What was measured when the bundle was made, as plain JSON values."""
    look_back: int = 1
    """How many ticks the head takes at once: their partials stacked, the oldest on top."""


BundleLike: TypeAlias = Bundle | str | PathLike[str]


def load_bundle(source: BundleLike) -> Bundle:
    """Open a bundle file, refusing one that is cut short or altered."""
    if isinstance(source, Bundle):
        return source
    return parse_bundle(archive.read_file(Path(source)), str(source))


def parse_bundle(content: bytes, origin: str) -> Bundle:
    """Open the bytes of a bundle, or of one node's share of it."""
    members = archive.Archive(content, origin)
    pipeline = load_pipeline(json.loads(members.read("pipeline")), origin=origin)
    pipeline = replace(pipeline, relays=members.version == 1 and pipeline.has_quiet_gateways)
    bundle = Bundle(pipeline, members.section("node."), lambda: members.read("cloud"))
    # A node that answers names the bundle, of which its share holds too little to work that out.
    if share := members.section("share."):
        bundle.id = share["id"]
    return bundle
