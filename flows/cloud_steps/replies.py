"""The cloud's replies to a node that offloads."""

from collections.abc import Iterator

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.predict import Predictions
from thinwire.operators.errors import UserError
from thinwire.operators.models.interfaces import Place
from thinwire.transport.replies import Reply, write_reply
from thinwire.transport.topics import Topics


def require_way_back(bundle: Bundle, mqtt: str | None) -> None:
    """Refuse to run a cloud whose answers could not reach the nodes that wait for them."""
    if bundle.pipeline.offload.is_learnt and not mqtt:
        raise UserError(
            '--to-mqtt: missing. With offload = "learnt", nodes wait for the answers to what they '
            "offload. Give the broker that they send to."
        )


def replies(predictions: Predictions) -> Iterator[tuple[str, bytes]]:
    """Yield the topic and payload of the reply to each tick that was offloaded."""
    bundle, outcome = predictions.bundle, predictions.outcome
    pipeline = bundle.pipeline
    if not pipeline.offload.is_learnt or outcome.places is None or outcome.probabilities is None:
        return
    ends, topics = predictions.lengths.cumsum(), Topics(pipeline.name)
    for row in np.flatnonzero(outcome.places == Place.CLOUD):
        stretch = int(ends.searchsorted(row, "right"))
        tick = pipeline.tick_at(predictions.times_ns[row] - pipeline.features.horizon_ns)
        answer = outcome.prediction[row], outcome.probabilities[:, row]
        reply = Reply(bundle.id, tick, predictions.revisions[stretch], *answer)
        yield topics.replies(predictions.sites[stretch], bundle.inputs[0].name), write_reply(reply)
