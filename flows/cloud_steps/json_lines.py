"""Predictions as JSON objects, each with a comma before it."""

from functools import lru_cache

import numpy as np
import orjson

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.blocks import Ints
from thinwire.operators.join.revisions import account
from thinwire.operators.models.interfaces import MADE_AT
from thinwire.operators.models.output import Output
from thinwire.operators.native.text_lines import join_lines

_SPELLING = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
_TIMES, _NOTHING = 0, -1


def json_lines(predictions: Predictions) -> tuple[memoryview, Ints]:
    """Return the lines, with the fields of `to_table`, and the offsets of their borders."""
    bundle, outcome = predictions.bundle, predictions.outcome
    known = zip(predictions.evidence, predictions.revisions.tolist(), strict=True)
    heads = [b',{"site":%b,"time":' % orjson.dumps(site) for site in predictions.sites]
    places = MADE_AT[:1] if outcome.places is None else MADE_AT
    tails = [_tail(bundle, *it, place) for it in known for place in places]
    lists_of_channels, which = predictions.missing_channels()
    ends = [b"%b}" % orjson.dumps(channels) for channels in lists_of_channels]
    stretch = np.repeat(np.arange(len(heads)), predictions.lengths)
    tail = stretch if outcome.places is None else stretch * len(places) + outcome.places

    names = _names(bundle)
    outputs = bundle.cloud.output.each
    named = [output.name_lists(own) for output, own in zip(outputs, outcome.each, strict=True)]
    width = 3 + sum(1 + len(keys) for _, keys in names) + sum(map(len, named))
    plan = np.empty((len(stretch), width), np.int64)
    plan[:, 0], plan[:, -2], plan[:, -1] = stretch, len(heads) + tail, which + len(heads + tails)
    pieces, slots = [*heads, *tails, *ends], [_TIMES]
    lists = [(predictions.times_ns // 1000).view("datetime64[us]")]
    for output, own, (labels, keys), last in zip(outputs, outcome.each, names, named, strict=True):
        place = len(slots)
        plan[:, place] = len(pieces) + (0 if output.classes is None else own.prediction)
        plan[:, place + 1 : place + 1 + len(keys)] = len(pieces + labels) + np.arange(len(keys))
        pieces += labels + keys
        slots += [_NOTHING, *[len(lists)] * len(keys)]
        if (numbers := own.prediction if output.classes is None else own.figures) is not None:
            lists.append(numbers.T.ravel())
        for name, (distinct, chosen) in last.items():
            plan[:, len(slots)] = len(pieces) + chosen
            pieces += [b",%b" % orjson.dumps({name: it})[1:-1] for it in distinct]
            slots.append(_NOTHING)
    spelt = [orjson.dumps(values, option=_SPELLING) for values in lists]
    return join_lines(pieces, plan, spelt, np.array([*slots, _NOTHING, _NOTHING]))


@lru_cache(maxsize=16)
def _names(bundle: Bundle) -> list[tuple[list[bytes], list[bytes]]]:
    """For each target, what stands for each class, and what before each of a row's numbers."""

    def of(output: Output) -> tuple[list[bytes], list[bytes]]:
        key, *keys = (b",%b:" % orjson.dumps(it) for it in (output.column(), *output.figure_names))
        if output.classes is None:
            return [b""], [key]
        return [key + orjson.dumps(label) for label in output.classes], keys

    return list(map(of, bundle.cloud.output.each))


@lru_cache(maxsize=4096)
def _tail(bundle: Bundle, evidence: bytes, revision: int, place: str) -> bytes:
    missing, assumed = account(bundle.devices, evidence)
    fields = {"missing": missing, "assumed": assumed, "revision": revision, "bundle": bundle.id}
    return b',%b,"missing_channels":' % orjson.dumps(fields | {"made_at": place})[1:-1]
