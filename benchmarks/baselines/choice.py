"""Which of the tuned baseline's parts are the best on this machine, measured on each run."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np

from benchmarks import workload
from benchmarks.baselines.codecs import CODECS
from benchmarks.baselines.heads import HEADS
from benchmarks.baselines.tuned import WRITERS
from benchmarks.verdict import cpu_seconds


def _sample(frames: int) -> np.ndarray:
    """Return (frames, ticks, channels) values from all over the test rows."""
    rows = workload.reference_rows()[1].select(workload.reference_channels()).to_numpy(order="c")
    every = rows.astype(np.float32).reshape(-1, workload.FRAME_TICKS, rows.shape[1])
    return every[np.random.default_rng(0).permutation(len(every))[:frames]]


def _least(subject: str, costs: Mapping[str, float], unit: str) -> str:
    said = ", ".join(f"{name} {cost:.2f}" for name, cost in costs.items())
    print(f"tuned, {subject}: {said} {unit} a prediction", flush=True)
    return min(costs, key=costs.__getitem__)


def _fastest(subject: str, calls: Mapping[str, Callable[[], object]], rows: int) -> str:
    times = np.array(cpu_seconds(*calls.values(), rounds=3)) / rows * 1e6
    return _least(subject, dict(zip(calls, times, strict=True)), "us")


@cache
def fastest_parts(frames: int) -> dict[str, str]:
    """Return the `codec`, `head` and `writer` that need least CPU for batches of so many sites."""
    bundle, sample = workload.reference_bundle(), _sample(frames)
    rows = sample.reshape(-1, sample.shape[2])
    heads = {name: make() for name, make in HEADS.items()}
    arguments = (["site"] * frames, [0] * frames, heads["xgboost"](rows))
    blocks = [it for frame in sample for it in np.hsplit(frame, len(workload.DEVICES))]
    choices = {
        "codec": {
            name: partial(it.decode, list(map(it.encode, blocks)), *blocks[0].shape)
            for name, it in CODECS.items()
        },
        "head": {name: partial(head, rows) for name, head in heads.items()},
        "writer": {name: partial(make(bundle), *arguments) for name, make in WRITERS.items()},
    }
    return {
        part: _fastest(f"{part} for {len(rows):,} rows", calls, len(rows))
        for part, calls in choices.items()
    }


@cache
def smallest_codec() -> str:
    sample = _sample(200)
    blocks = [it for frame in sample for it in np.hsplit(frame, len(workload.DEVICES))]
    rows = sample.shape[0] * sample.shape[1]
    sizes = {name: sum(len(it.encode(x)) for x in blocks) / rows for name, it in CODECS.items()}
    return _least("codec", sizes, "bytes")
