"""Runs a bundle on a data frame, in the slow and obvious way."""

import numpy as np
import pandas as pd

from thinwire.operators.blocks import Evidence, Run


def raw_features(bundle, rows):
    """Each channel as a device holds it: numbers, or the index of a text."""
    features = {}
    for part in bundle.parts.values():
        for channel in part.channels:
            column = rows[channel.name]
            if (texts := channel.categories) is not None:
                column = [
                    np.nan if pd.isna(text) else [*texts, text].index(text) for text in column
                ]
            features[channel.name] = np.array(column, np.float64)
    return features


def outcome(bundle, rows, silent=()):
    return bundle.predict(bundle.partials(raw_features(bundle, rows), silent), np.arange(len(rows)))


def predict(bundle, rows, silent=()):
    return bundle.cloud.output.labels(outcome(bundle, rows, silent).prediction)


def over_links(node, features, frame_ticks=25):
    """What arrives from a node when every link below it, and its own, carries real frames."""
    stack = [over_links(below, features) for below in node.inputs]
    if node.part.encoder:
        own = np.stack([features[feature.name] for feature in node.part.features])
        stack.insert(0, node.part.encoder.encode(own))
    sent = node.merge(np.concatenate(stack))
    ticks = sent.shape[1]
    run = Run(0, ticks, sent, bytes([Evidence.PRESENT]) * len(node.devices))
    frames = node.frames.pack_block(run, np.array([*range(0, ticks, frame_ticks), ticks]))
    return np.concatenate([run.partials for run in node.frames.unpack(frames)], axis=1)
