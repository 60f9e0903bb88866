"""Keeping each node's thresholds and coding tables within the pipeline's `flash`."""

from dataclasses import replace

import numpy as np

from thinwire.bundle.bundle import Bundle, Node, Part
from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.operators.blocks import Bools, Floats, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.intervals import IntervalEncoder

_THRESHOLD_BYTES = 4


def with_flash(pipeline: PipelineLike, flash: str | int | None) -> Pipeline:
    """Return the pipeline with `flash` in the place of its own key, so that bundles keep it."""
    pipeline = load_pipeline(pipeline)
    if flash is None:
        return pipeline
    return load_pipeline({**pipeline.source, "flash": flash}, pipeline.origin)


def coded(node: Node, partials: Partials, starts: Bools, flash: int | None) -> Part:
    """Return a node's part with tables learnt from its partials, or curves if those do not fit."""
    assert node.alphabets is not None
    part = replace(node.part, tables=learn_tables(partials, node.alphabets, starts))
    if flash is None or stored_bytes(part) <= flash:
        return part
    from thinwire.operators.frames.curves.learning import learn_curves

    return replace(part, tables=learn_curves(partials, node.alphabets, starts, _edges(node)))


def stored_bytes(part: Part) -> int:
    """Return the size of a node's thresholds and coding tables."""
    edges = part.encoder.edges if isinstance(part.encoder, IntervalEncoder) else ()
    return _THRESHOLD_BYTES * sum(map(len, edges)) + (part.tables.nbytes if part.tables else 0)


def too_large(bundle: Bundle) -> str | None:
    """Return the largest node, if it takes more than `flash`."""
    name = max(bundle.parts, key=lambda name: stored_bytes(bundle.parts[name]))
    flash = bundle.pipeline.flash_bytes
    return name if flash is not None and stored_bytes(bundle.parts[name]) > flash else None


def within_flash(bundle: Bundle) -> Bundle:
    """Return the bundle, or refuse it if a node takes more than `flash`."""
    if name := too_large(bundle):
        raise UserError(
            f'flash: node "{name}" needs {stored_bytes(bundle.parts[name]):,} bytes for its '
            f"thresholds and smallest coding model, and has {bundle.pipeline.flash_bytes:,}. Allow "
            "more, or let `thinwire tune` find a model with fewer thresholds."
        )
    return bundle


def _edges(node: Node) -> list[Floats | None]:
    """Return for each column its thresholds, if its codes count the intervals between them."""
    if node.part.merger:
        return [None] * len(node.silence)
    own: list[Floats | None] = [] if node.own_silence is None else [None] * len(node.own_silence)
    if isinstance(encoder := node.part.encoder, IntervalEncoder):
        own = [
            edges if np.array_equal(codes, np.arange(len(codes)) + 1) else None
            for edges, codes in zip(encoder.edges, encoder.codes, strict=True)
        ]
    return own + [edges for below in node.inputs for edges in _edges(below)]
