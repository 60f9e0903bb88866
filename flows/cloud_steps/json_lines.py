"""Predictions as JSON objects, each with a comma before it."""

from functools import lru_cache

import numpy as np
import orjson

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.blocks import Ints
from thinwire.operators.join.revisions import account
from thinwire.operators.models.interfaces import MADE_AT
from thinwire.operators.native.text_lines import join_lines

_SPELLING = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
_TIMES, _NUMBERS = 0, 1


def json_lines(predictions: Predictions) -> tuple[memoryview, Ints]:
    """Return the lines, with the fields of `to_table`, and the offsets of their borders."""
    bundle, outcome = predictions.bundle, predictions.outcome
    labels, keys = _names(bundle)
    numbers = outcome.prediction if bundle.cloud.output.classes is None else outcome.figures
    known = zip(predictions.evidence, predictions.revisions.tolist(), strict=True)
    heads = [b',{"site":%b,"time":' % orjson.dumps(site) for site in predictions.sites]
    places = MADE_AT[:1] if outcome.places is None else MADE_AT
    tails = [_tail(bundle, *it, place) for it in known for place in places]

    stretch = np.repeat(np.arange(len(heads)), predictions.lengths)
    plan = np.empty((len(stretch), 4 + len(keys)), np.int64)
    plan[:, 0] = len(labels) + len(keys) + stretch
    plan[:, 1] = 0 if bundle.cloud.output.classes is None else outcome.prediction
    plan[:, 2:-2] = len(labels) + np.arange(len(keys))
    tail = stretch if outcome.places is None else stretch * len(places) + outcome.places
    plan[:, -2] = len(labels) + len(keys) + len(heads) + tail
    lists_of_channels, which = predictions.missing_channels()
    ends = [b"%b}" % orjson.dumps(channels) for channels in lists_of_channels]
    plan[:, -1] = len(labels) + len(keys) + len(heads) + len(tails) + which
    times = (predictions.times_ns // 1000).view("datetime64[us]")
    lists = [times] if numbers is None else [times, numbers.T.ravel()]
    return join_lines(
        [*labels, *keys, *heads, *tails, *ends],
        plan,
        [orjson.dumps(values, option=_SPELLING) for values in lists],
        np.array([_TIMES, -1, *[_NUMBERS] * len(keys), -1, -1]),
    )


@lru_cache(maxsize=16)
def _names(bundle: Bundle) -> tuple[list[bytes], list[bytes]]:
    """What stands for each class, and what stands before each of a row's numbers."""
    output = bundle.cloud.output
    if output.classes is None:
        return [b""], [b',"prediction":']
    labels = [b',"prediction":%b' % orjson.dumps(label) for label in output.classes]
    return labels, [b",%b:" % orjson.dumps(name) for name in output.figure_names]


@lru_cache(maxsize=4096)
def _tail(bundle: Bundle, evidence: bytes, revision: int, place: str) -> bytes:
    missing, assumed = account(bundle.devices, evidence)
    fields = {"missing": missing, "assumed": assumed, "revision": revision, "bundle": bundle.id}
    return b',%b,"missing_channels":' % orjson.dumps(fields | {"made_at": place})[1:-1]
