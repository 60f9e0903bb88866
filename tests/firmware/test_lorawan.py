"""Exported C and the bridge, over a simulated LoRaWAN network."""

import random
import re
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.firmware.boards import Board, Status
from benchmarks.firmware.radio_site import RadioDevice
from tests import sensors
from tests.firmware import twins
from thinwire import export, split
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.header import peek
from thinwire.recordings.simulator import simulate, simulated_pipeline
from thinwire.transport.lorawan.messages import FRAME_PORTS, Message

STEP_MS = 60_000
ROWS = sensors.slow(simulate(sites=1, ticks=1200, seed=2), every=7)
KINDS = {
    "curves": ("trees", {"flash": "2kB"}),
    "on change": ("trees", {"send": "on_change"}),
    "sums": ("linear", {}),
}


def bundle_of(kind, **keys):
    rows = sensors.rows(sites=1)
    rows = rows.with_columns(time=(twins.START_MS + STEP_MS * np.arange(rows.height)) * 10**6)
    pipeline = simulated_pipeline(target="load", step="1min", max_delay="10min", **keys)
    return split(pipeline, sensors.model(kind), rows)


@pytest.fixture(scope="module")
def radio(tmp_path_factory):
    """Gives a running device `a` of one of the `KINDS`, and its bundle."""
    made = {}

    @contextmanager
    def start(kind="curves", loss=0.0, seed=0, target="host"):
        if (kind, target) not in made:
            bundle, folder = (
                bundle_of(KINDS[kind][0], **KINDS[kind][1]),
                tmp_path_factory.mktemp("c"),
            )
            made[kind, target] = bundle, twins.built(bundle, "a", folder, target, lorawan=True)
        bundle, firmware = made[kind, target]
        with Board(firmware, tmp_path_factory.mktemp("board")) as board:
            assert board.begin_in_flash(pages=128) == Status.OK
            yield (
                RadioDevice(
                    bundle, "a", board, loss, seed, ["chirpstack", "things-stack"][seed % 2]
                ),
                bundle,
            )

    return start


def readings_of(bundle, shape=twins.steady, rows=1200, **options):
    values = ROWS.select(sensors.channels("a")).to_numpy()[:rows].T
    return shape(bundle.parts["a"], values, STEP_MS, **options)


def play(device, readings, meanwhile=lambda row: None):
    for row, time_ms in enumerate((readings.times_ns // 10**6).tolist()):
        device.read(time_ms, readings.values[:, row])
        meanwhile(row)


def assert_all_arrives(device, bundle, readings):
    assert device.drain(most_days=20)
    expected = twins.python_frames(bundle, "a", readings)
    assert twins.said(bundle, "a", device.frames) == twins.said(bundle, "a", expected)


def test_without_loss_each_frame_goes_once_and_soon_with_a_header_of_four_bytes(radio):
    with radio() as (device, bundle):
        play(device, readings := readings_of(bundle))
        uplinks = [it for _, it in device.log["up"] if it.port in FRAME_PORTS]
        assert len(uplinks) == len(device.frames) == 119
        for uplink, frame in list(zip(uplinks, device.frames, strict=True))[1:]:
            assert len(uplink.payload) == 4 + len(frame) - peek(frame).header_bytes
        assert len(device.log["up"]) == len(uplinks) + 1
        assert len(device.log["down"]) == 7
        assert_all_arrives(device, bundle, readings)


@pytest.mark.parametrize(
    ("kind", "target", "seed"),
    [*((kind, "host", seed) for kind in KINDS for seed in range(2)), ("curves", "m0", 2)],
)
def test_every_tick_arrives_through_loss_gaps_slower_rates_and_restarts_of_the_bridge(
    kind, target, seed, radio
):
    with radio(kind, 0.2, seed, target) as (device, bundle):
        rng, readings = random.Random(seed), readings_of(bundle, twins.rough, 400, seed=seed)
        readings = type(readings)(
            readings.site, readings.times_ns, readings.channels, readings.values
        )

        def meanwhile(row):
            if row % 60 == 59:
                device.server.most_bytes = rng.choice([11, 11, 15, 51, 242])
                device.writer.is_down = rng.random() < 0.2
            if row % 150 == 149:
                device.start_bridge()

        play(device, readings, meanwhile)
        device.writer.is_down, device.server.most_bytes = False, 15
        assert_all_arrives(device, bundle, readings)
        assert device.board.counts()["ticks_lost"] == 0


def test_a_frame_that_was_lost_at_a_fast_rate_is_cut_to_fit_a_slow_one(radio):
    with radio() as (device, bundle):

        def meanwhile(row):
            device.server.loss = 1.0 if 100 < row < 130 else 0.0
            device.server.most_bytes = 242 if row < 130 else 11

        play(device, readings := readings_of(bundle, rows=140), meanwhile)
        assert max(len(it.payload) for _, it in device.log["up"][11:14]) > 11
        assert_all_arrives(device, bundle, readings)


def test_a_backlog_outlasts_a_reset_and_a_month_out_of_range(radio):
    with radio(loss=1.0) as (device, bundle):
        play(device, readings := readings_of(bundle, rows=300))
        device.board.flush()
        device.board.reset()
        assert device.board.begin_in_flash(pages=128) == Status.OK
        device.board.now_ms += 30 * 86_400_000
        device.server.loss = 0.0
        assert_all_arrives(device, bundle, readings)


@pytest.mark.parametrize("outbox", ["runs on", "is empty after a reset", "is lost in a reset"])
def test_ticks_that_come_round_again_are_not_confirmed_by_old_receipts(outbox, radio):
    with radio() as (device, bundle):
        play(device, readings := readings_of(bundle, rows=400))
        assert device.drain()
        device.server.loss, sent = 1.0, len(device.frames)
        if outbox != "runs on":
            device.board.reset()
            board = device.board
            board.begin_in_memory() if "lost" in outbox else board.begin_in_flash(pages=128)
        device.board.set_time(twins.START_MS + 100 * STEP_MS)
        for row in range(60):
            device.board.read(readings.values[:, row])
            device.step(STEP_MS)
            device.server.loss = float(row < 30)
        assert device.drain()
    assert len(twins.said(bundle, "a", device.frames[sent:])) == 60


def test_new_firmware_whose_hello_is_lost_is_never_read_with_the_old_bundle(radio):
    with radio() as (device, old), radio("on change") as (other, new):
        play(device, readings_of(old, rows=50))
        sent, device.board = len(device.frames), other.board
        device.board.now_ms = 0

        def meanwhile(row):
            device.server.loss = float(not device.board.counts()["frames_sent"] > 1)

        device.server.loss = 1.0
        play(device, readings := readings_of(new, rows=200), meanwhile)
        del device.frames[:sent]
        assert device.counters.by_cause()["checksum"]
        assert_all_arrives(device, new, readings)
    for frame in device.frames:
        with pytest.raises(BadData, match="another bundle"):
            Catalogue(old).check("site", "a", frame)


def test_no_downlink_however_damaged_breaks_the_device_or_costs_a_tick(radio):
    with radio(loss=0.3) as (device, bundle):
        rng = random.Random(0)

        def meanwhile(row):
            sound = device.log["down"][-1][1].payload if device.log["down"] else b"\0"
            at = rng.randrange(len(sound))
            flipped = sound[:at] + bytes([sound[at] ^ rng.randrange(1, 256)]) + sound[at + 1 :]
            for payload in (flipped, sound[:at], sound + b"\xff" * rng.randrange(300)):
                device.board.downlink(Message(rng.choice([0, 1, 192, 192, 193, 255]), payload))

        play(device, readings := readings_of(bundle, rows=500), meanwhile)
        assert device.board.counts()["bad_receipts"] > 100
        assert_all_arrives(device, bundle, readings)


def test_only_the_link_that_is_asked_for_is_emitted(tmp_path):
    bundle = sensors.bundle()
    for lorawan, unwanted in (
        (True, "mqtt|sha-256 \\w+ \\w+\\.|tw_frame\\("),
        (False, "lorawan|uplink"),
    ):
        files = export(bundle, "a", tmp_path, lorawan=lorawan)["files"]
        assert not [it for it in files if re.search(unwanted, (tmp_path / it).read_text(), re.I)]
    with pytest.raises(UserError, match="sends only to the network"):
        export(sensors.bundle(parents=sensors.STAR), "b", tmp_path, lorawan=True)
