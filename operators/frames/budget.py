"""Cutting a stored frame into frames that fit a link's largest payload."""

from bisect import bisect_right
from collections.abc import Callable

from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.format import FrameFormat
from thinwire.operators.frames.header import generation_of, with_generation


def recut(
    frames: FrameFormat, payload: bytes, most_bytes: int, measure: Callable[[bytes], int] = len
) -> list[bytes]:
    """Return payloads of at most `most_bytes` each, which together say what `payload` says.

    `measure` gives the size of a payload as the link sends it. Raises `BadData` if the payload is
    no sound frame, or with the cause "too large" if one of its ticks cannot fit alone.
    """
    if measure(payload) <= most_bytes:
        return [payload]
    generation, frame = generation_of(payload)
    (run,) = frames.unpack([frame])
    if isinstance(run, BadData):
        raise run
    pieces, start = [], run.start
    while start < run.stop:
        piece, start = _longest(frames, run, generation, start, most_bytes, measure)
        pieces.append(piece)
    return pieces


def _longest(
    frames: FrameFormat,
    run: Run,
    generation: int,
    start: int,
    most_bytes: int,
    measure: Callable[[bytes], int],
) -> tuple[bytes, int]:
    """Return a long piece from `start` that fits, and the tick at which the next begins."""
    while run.skipped is not None and run.skipped[start - run.start]:
        start += 1
    made: dict[int, bytes] = {}

    def size(stop: int) -> int:
        if stop not in made:
            piece = run.between(start, stop)._replace(holds=run.holds and stop == run.stop)
            made[stop] = with_generation(generation, frames.pack([piece])[0])
        return measure(made[stop])

    if size(start + 1) > most_bytes:
        raise BadData(
            "too large",
            f"one tick takes {size(start + 1)} bytes, and the link carries at most {most_bytes} "
            "in a message. Raise its limit, or make the partials smaller with `thinwire tune`",
        )
    # Doubling first keeps the work in proportion to the piece, not to the rest of the frame.
    ticks = 1
    while start + 2 * ticks < run.stop and size(start + 2 * ticks) <= most_bytes:
        ticks *= 2
    stops = range(start + ticks, min(start + 2 * ticks, run.stop) + 1)
    stop = stops[bisect_right(stops, most_bytes, lo=1, key=size) - 1]
    return made[stop], stop
