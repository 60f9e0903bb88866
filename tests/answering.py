"""Small bundles whose top node answers."""

from dataclasses import replace
from functools import cache

import numpy as np

from tests import sensors
from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.offload.answering import placed
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.recordings.simulator import simulated_pipeline

LONE = {"a": {"channels": ["a_*", "b_*", "c_*"]}}
STAR = {it: {"channels": [f"{it}_*"]} | ({"parent": "a"} if it != "a" else {}) for it in "abc"}
TINY = {"epochs": 6, "batch": 32, "learning_rate": 0.02, "widths": (6, 8), "cloud_widths": (8,)}


def pipeline(devices=LONE, target="state", **keys):
    return simulated_pipeline(target=target, **{"receipts": "100ms", **keys}) | {"devices": devices}


def with_keys(bundle, **keys):
    return Bundle(load_pipeline({**bundle.pipeline.source, **keys}), bundle.parts, bundle.cloud)


def never(bundle, **keys):
    """The same model, answering on the node."""
    moved = with_keys(bundle, offload="never", **keys)
    return placed(moved, feature_table(moved.pipeline, sensors.rows()))


@cache
def learnt(kind="mlp"):
    """`mlp` is on a gateway, and `conv` on a lone device."""
    if kind == "mlp":
        return train(pipeline(STAR), sensors.rows(), model="mlp", exits=True, **TINY)
    compressed = {"int8": True, "look_back": 8, "k": 3}
    return train(pipeline(offload="learnt"), sensors.rows(), model="conv", **TINY, **compressed)


def doubting(bundle, shallow=0.1, deep=0.2, **keys):
    """The same networks, with a policy that goes on wherever doubt is above these."""
    part = bundle.parts["a"]
    exits = part.answering.exits
    weights = np.zeros_like(exits.policy.weights)
    weights[:, 0], weights[:, 3] = 1, (-shallow, -deep)
    exits = replace(exits, policy=replace(exits.policy, weights=weights))
    parts = {**bundle.parts, "a": replace(part, answering=replace(part.answering, exits=exits))}
    return with_keys(Bundle(bundle.pipeline, parts, bundle.cloud), **keys)
