"""The table of features, for training a model with any tool."""

import polars as pl

from thinwire.bundle.pipeline import PipelineLike
from thinwire.factoring.table import feature_table
from thinwire.recordings.recording import RecordingsLike


def features(pipeline: PipelineLike, recordings: RecordingsLike) -> pl.DataFrame:
    """Return `site`, `time`, each feature as its device will compute it, and the target.

    `time` is the tick that the features describe. With a horizon, the target is the value one
    horizon later, and its column is `<target>_ahead`.
    """
    return feature_table(pipeline, recordings, ranges=False).to_frame()
