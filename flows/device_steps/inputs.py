"""What `--source` means: the Bytewax source of a node's readings, and their parser."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from bytewax.inputs import Source

from thinwire.bundle.bundle import Bundle, Part
from thinwire.edge.readings.mapping import covers, load_mapping
from thinwire.edge.readings.parser import Parser
from thinwire.edge.readings.sources import LinesSource, MqttSource
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import escape

LOCAL_PREFIX = "THINWIRE_LOCAL_MQTT"
ANY_SITE = ("*",)
"""Stands for the sites of a dry run that was given none."""

SourceLike: TypeAlias = str | PathLike[str] | Source[Any] | None


@contextmanager
def open_input(
    bundle: Bundle,
    sites: Sequence[str],
    nodes: Sequence[str],
    source: SourceLike,
    mapping: str | PathLike[str] | None,
    speed: float,
) -> Iterator[tuple[Source[Any] | None, Callable[[Sequence[Channel]], Parser]]]:
    """Check what a node was asked to read, and yield its source and a maker of parsers."""
    if isinstance(sites, str) or isinstance(nodes, str) or not sites or not nodes:
        raise UserError("expected a list of one site or more, and one of one node or more.")
    for site in sites:
        escape(site)
    parts = [bundle.node(name).part for name in nodes]
    rules = None
    if mapping is not None:
        every = [channel for part in bundle.parts.values() for channel in part.channels]
        rules = load_mapping(Path(mapping), every)
        if rules.sites and sites != ANY_SITE and not set(rules.sites) & set(sites):
            raise UserError(
                f"{mapping}: its sensors are at {', '.join(rules.sites[:10])}, and --site names "
                "none of those."
            )

    with ExitStack() as stack:
        if source is None:
            if readers := [name for name, part in zip(nodes, parts, strict=True) if part.encoder]:
                raise UserError(
                    f'--source: missing, but "{readers[0]}" reads channels. Give - for JSON Lines '
                    "on standard input, mqtt://HOST/TOPIC, or a recording."
                )
        elif source in ("-", "stdin", "/dev/stdin"):
            source = LinesSource()
        elif isinstance(source, str) and "://" in source:
            source = _subscription(source, rules.filters if rules else ())
        elif isinstance(source, str | PathLike):
            source = _recording(Path(source), bundle, sites, parts, speed, stack)
        yield source, lambda channels: Parser(channels, bundle.pipeline.recording, rules)


def _subscription(url: str, mapped: Sequence[str]) -> MqttSource:
    scheme, _, rest = url.partition("://")
    address, _, topic = rest.partition("/")
    filters = list(dict.fromkeys([unquote(topic), *mapped] if topic else mapped))
    filters = [it for it in filters if not any(wide != it and covers(wide, it) for wide in filters)]
    if not filters:
        raise UserError(
            f"--source: expected topics to read, as in {scheme}://{address}/sensors/#, "
            "or a --mapping file that names them."
        )
    return MqttSource(MqttBroker.from_url(f"{scheme}://{address}", LOCAL_PREFIX), filters)


def _recording(
    path: Path,
    bundle: Bundle,
    sites: Sequence[str],
    parts: list[Part],
    speed: float,
    stack: ExitStack,
) -> Source[Any]:
    # Imported here, because a device's small install has no polars.
    try:
        from thinwire.flows.replay_steps.source import RecordingSource, channels_in, for_sites
        from thinwire.recordings.recording import open_recording
    except ModuleNotFoundError as error:
        raise UserError(f"--source: reading a recording needs {error.name}. Install it.") from error

    pipeline = bundle.pipeline
    recording = stack.enter_context(open_recording(path, pipeline.recording, pipeline.step_ns))
    # With all of the recording's categories, since a later bundle may know more of them.
    channels = [
        it
        if it.categories is None
        else replace(
            it,
            categories=tuple(dict.fromkeys(it.categories + (recording.categories(it.name) or ()))),
        )
        for it in channels_in(recording, parts)
    ]

    def blocks() -> Iterator[Any]:
        if sites == ANY_SITE:
            return recording.blocks(channels)
        if pipeline.recording.site:
            return for_sites(recording.blocks(channels), sites)
        return (replace(it, site=site) for site in sites for it in recording.blocks(channels))

    return RecordingSource(os.path.realpath(path), blocks, pipeline, speed, channels, path)
