"""Emulated Cortex-M0 firmware beside Python devices, through real Mosquitto and Kafka."""

import time
from collections import deque
from contextlib import ExitStack

import numpy as np

from benchmarks.firmware.boards import Board, Status
from tests import sensors
from tests.firmware.twins import built
from tests.fleet import Feed, Link, Running, reading
from tests.waiting import wait_until
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.device import run_edge
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

ROWS = sensors.rows(sites=1, ticks=900, seed=1)
RESETS, CUT, MENDED = (113, 340, 460, 777), 300, 600


class Sensor:
    """The part of the firmware that an emulated board has no network for: its MQTT client."""

    def __init__(self, stack, board, name, url):
        self.board, self._topic, self._inbox, self._connects = board, f"{name}/site1/a", deque(), 0
        topics = [f"{self._topic}/r", f"{name}/*/*/r"]
        self.client = stack.enter_context(
            MqttConnection(
                MqttBroker.from_url(url),
                subscriptions=topics,
                on_message=lambda topic, payload, retained: self._inbox.append(payload),
            )
        )

    def start(self, unix_ms):
        self.board.now_ms = 0
        assert self.board.begin_in_flash(pages=32) == self.board.set_time(unix_ms) == Status.OK

    def exchange(self):
        if self._connects != self.client.connects:
            self._connects = self.client.connects
            self.board.connected()
        while self._inbox:
            self.board.receipt(self._inbox.popleft())
        for message in self.board.frames(64):
            self.client.publish(self._topic, message)

    def drains(self):
        self.board.now_ms += 100
        self.exchange()
        return self.board.is_drained()


def test_a_board_that_is_reset_and_cut_off_gives_xgboosts_predictions(
    pipeline_name, mosquitto, kafka, tmp_path
):
    bundle = sensors.bundle(pipeline_name, wait="400ms")
    firmware = built(bundle, "a", tmp_path, "m0")
    values = ROWS.select(sensors.channels("a")).to_numpy()
    times_ms = ROWS["time"].dt.epoch("ms").to_list()

    with ExitStack() as stack:
        enter = stack.enter_context
        predictions = enter(reading(kafka, f"{pipeline_name}.predictions", 2))
        enter(Running(run_bridge, bundle, mqtt=mosquitto.url, kafka=kafka.address))
        enter(Running(run_cloud, bundle, kafka=kafka.address, state=tmp_path / "cloud"))
        for node in "bc":
            settings = {"mqtt": mosquitto.url, "sites": ["site1"], "state": tmp_path / node}
            source = Feed(*sensors.messages(ROWS, node), None)
            enter(Running(run_edge, bundle, source=source, nodes=[node], **settings))
        link, board = enter(Link(mosquitto.url)), enter(Board(firmware, tmp_path))
        sensor = Sensor(stack, board, pipeline_name, link.url)
        wait_until(predictions.finals, 120)

        sensor.start(times_ms[0])
        for row, unix_ms in enumerate(times_ms):
            if row in RESETS:
                # A tick is stored once it has closed, which the next reading would have brought.
                board.now_ms += 1020
                sensor.exchange()
                board.reset()
                sensor.start(unix_ms)
            link.is_cut = CUT <= row < MENDED
            assert board.read(values[row]) == Status.OK
            sensor.exchange()
            board.now_ms += 40
            time.sleep(0.002)
        board.flush()
        wait_until(sensor.drains, 120)
        wait_until(lambda: len(predictions.complete()) == ROWS.height, 120)
        assert sensor.client.connects > 1
        assert np.array_equal(
            predictions.table()["prediction"].to_numpy().astype(np.float32), sensors.expected(ROWS)
        )
