"""A device in Python and in C, given the same readings."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.firmware import boards
from benchmarks.firmware.boards import Board, Bridge
from thinwire import export
from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.device import Device, Ticks
from thinwire.infra.servers.server import NotInstalled
from thinwire.operators.blocks import Readings
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.live.clocks import Now

TARGETS = ["host", "m0", "m4"]
START_MS = 1_704_067_200_000


def or_skip(function, *arguments):
    try:
        return function(*arguments)
    except NotInstalled as error:
        pytest.skip(str(error))


def built(bundle, node, folder, target="host", **options):
    export(bundle, node, folder / node, **options)
    return or_skip(boards.build, folder / node, target)


def with_part(bundle, node, **changes):
    parts = {**bundle.parts, node: replace(bundle.parts[node], **changes)}
    return Bundle(bundle.pipeline, parts, lambda: bundle.cloud)


def steady(part, values, step_ms=40):
    """Readings of (channels, rows) float32 values, one row a tick."""
    times_ms = START_MS + step_ms * np.arange(values.shape[1])
    names = tuple(channel.name for channel in part.channels)
    with np.errstate(over="ignore"):
        return Readings("site", times_ms * 10**6, names, values.astype(np.float32).astype(float))


def rough(part, values, step_ms=40, seed=0):
    """As `steady` at first. Then come jitter, bursts, gaps, NaN, dead channels and empty rows."""
    random, readings, count = np.random.default_rng(seed), steady(part, values), values.shape[1]
    steps = random.choice(
        [0, 1, 2, 3, 8, 40, 5000], count, p=[0.05, 0.87, 0.03, 0.02, 0.015, 0.01, 0.005]
    )
    jitter = random.uniform(-0.3, 0.3, count) + 0.4 * (np.arange(count) // 50 % 2)
    is_rough = np.arange(count) > count // 4
    places = np.sort(np.where(is_rough, steps, 1).cumsum() + jitter * is_rough)
    empty = (random.random(values.shape) < 0.04) | (random.random(count) < 0.02)
    for _ in range(6):
        first, start = random.integers(len(values)), random.integers(count)
        empty[first : first + random.integers(1, 4), start : start + random.integers(60)] = True
    empty &= is_rough
    return replace(
        readings,
        times_ns=(START_MS + (places * step_ms).astype(np.int64)) * 10**6,
        values=np.where(empty, np.nan, readings.values),
        gone=empty & (random.random(values.shape) < 0.1),
    )


def python_frames(bundle, node, readings):
    device = Device("site", bundle.node(node), bundle.pipeline)
    until = to_ticks(int(readings.times_ns[-1]), bundle.pipeline.step_ns)
    closed = [device.read(readings, until), Ticks(then="ends")]
    return bundle.node(node).frames.pack_framed(device.encode(device.features(closed), Now(0, 0)))


def c_frames(firmware, readings, folder, most_bytes=4096):
    with Board(firmware, folder) as board:
        assert board.begin_in_memory() == 0
        boards.play(board, readings, bridge := Bridge(), most_bytes)
        counts = board.counts()
        assert board.is_drained()
    assert counts["frames_sent"] == counts["frames_confirmed"] == len(bridge.frames)
    assert max(map(len, bridge.messages)) <= most_bytes
    return bridge.frames


def said(bundle, node, frames):
    """What frames say of each tick: its evidence, its partial, and the channels that it lacked."""
    ticks, format_ = {}, bundle.node(node).frames
    for run in format_.unpack(frames):
        assert not isinstance(run, Exception), run
        for piece in run.pieces():
            lacked = piece.lacked(format_.channels).T.tolist()
            for at, partial in enumerate(piece.partials.T.tolist()):
                own = (piece.evidence, partial, lacked[at])
                assert ticks.setdefault(piece.start + at, own) == own
    return ticks


def assert_twins(bundle, node, readings, folder, target):
    """The C's frames are Python's, byte for byte."""
    expected = python_frames(bundle, node, readings)
    made = c_frames(built(bundle, node, folder, target), readings, folder)
    assert said(bundle, node, made) == said(bundle, node, expected)
    assert made == expected
    return made


def assert_footprint(bundle, node, readings, folder, **options):
    """The memory that `export` prints is enough on a Cortex-M0, and not far off."""
    facts = export(bundle, node, folder / node, **options)
    firmware = or_skip(boards.build, folder / node, "m0")
    with Board(firmware, folder) as board:
        assert board.begin_in_memory(facts["least_outbox_bytes"]) == 0
        boards.play(board, readings, Bridge())
        ram = board.state_bytes() + board.stack_bytes()
    code = firmware.flash_bytes() - facts["data_bytes"]
    assert code <= facts["code_bytes"] <= 1.2 * code, (code, facts["code_bytes"])
    assert ram <= facts["ram_bytes"] <= 1.2 * ram, (ram, facts["ram_bytes"])
