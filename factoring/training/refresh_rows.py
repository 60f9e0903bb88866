"""The rows that a refresh learns from: recordings seen as a bundle's devices see them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import Feature, needed_channels
from thinwire.recordings.edge_record_format import UNSEEN
from thinwire.recordings.recording import RecordingsLike, open_recording


def tables_like(
    bundle: Bundle, others: Sequence[Bundle], recordings: Sequence[RecordingsLike]
) -> list[FeatureTable]:
    """Return for each recording the features that the bundle or `others` take.

    They keep the bundle's normalisation, and its categories with any new ones after them.
    """
    pipeline = bundle.pipeline
    features, owners = _features([bundle, *others])
    needed = set(needed_channels(list(features.values())))
    channels = {name: part.channels for name, part in bundle.parts.items()}
    if any(it.categories is not None for own in channels.values() for it in own):
        for sources in recordings:
            with open_recording(sources, pipeline.recording, pipeline.step_ns) as recording:
                channels = {
                    device: tuple(
                        _knowing(it, recording.new_categories(it)) if it.name in needed else it
                        for it in own
                    )
                    for device, own in channels.items()
                }

    classes, no_rows = bundle.cloud.output.classes, np.zeros(0, np.int64)
    texts = tuple(map(str, classes)) if classes and isinstance(classes[0], str) else None
    like = FeatureTable(
        pipeline=pipeline,
        sites=(),
        site_index=no_rows,
        ticks=no_rows,
        values={},
        features=features,
        owners=owners,
        channels={d: tuple(it for it in own if it.name in needed) for d, own in channels.items()},
        categories={},
        float32=frozenset(),
        present={},
        target=None,
        target_categories=texts,
    )
    tables = [feature_table(pipeline, sources, like=like) for sources in recordings]
    return [replace(it, channels=channels, target_categories=texts) for it in tables]


def stacked(tables: Sequence[FeatureTable]) -> FeatureTable:
    """Put tables of the same features one after another. Their sites stay apart."""
    first = tables[0]
    if len(tables) == 1:
        return first
    offsets = np.cumsum([0, *(len(table.sites) for table in tables)]).tolist()
    return replace(
        first,
        sites=tuple(site for table in tables for site in table.sites),
        site_index=np.concatenate([t.site_index + offsets[i] for i, t in enumerate(tables)]),
        ticks=np.concatenate([table.ticks for table in tables]),
        values={name: np.concatenate([t.values[name] for t in tables]) for name in first.values},
        present={name: np.concatenate([t.present[name] for t in tables]) for name in first.present},
        target=np.concatenate([table.target for table in tables]),
        float32=frozenset.intersection(*(table.float32 for table in tables)),
    )


def _features(bundles: Sequence[Bundle]) -> tuple[dict[str, Feature], dict[str, str | None]]:
    known = {it.name: device for device, part in bundles[0].parts.items() for it in part.channels}
    features: dict[str, Feature] = {}
    for bundle in bundles:
        for part in (*bundle.parts.values(), bundle.cloud.calendar):
            for feature in part.features:
                if feature.channel is None or feature.channel in known:
                    features.setdefault(feature.name, feature)
    return features, {name: known.get(it.channel or "") for name, it in features.items()}


def _knowing(channel: Channel, texts: tuple[str, ...] | None) -> Channel:
    if channel.categories is None:
        return channel
    new = [text for text in texts or () if text != UNSEEN]
    return replace(channel, categories=tuple(dict.fromkeys([*channel.categories, *new])))
