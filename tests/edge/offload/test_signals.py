import time
from contextlib import closing

import numpy as np
import pytest

from tests.answering import pipeline
from tests.waiting import wait_until
from thinwire.bundle.pipeline import load_pipeline
from thinwire.edge.offload import signals
from thinwire.edge.offload.local_sink import open_sink
from thinwire.edge.offload.pending_answers import PendingAnswers
from thinwire.edge.offload.signals import LinkGauge, SystemGauge, battery
from thinwire.edge.uplink.outbox import Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.mqtt.connection import MqttBroker


def test_receipts_show_the_round_trip_and_a_growing_outbox_the_rate():
    gauge = LinkGauge(receipts_s=5)
    for second in range(5, 60, 5):
        gauge.note_receipt(second, 5.3, 500, 40)
    assert gauge.signals.round_trip_s == pytest.approx(0.3, abs=0.01)
    assert gauge.signals.backlog_bytes == 0
    gauge.note_receipt(60, 9, 1250, 5040)
    assert (gauge.signals.kbit_s, gauge.signals.backlog_bytes) == (2, 5000)


def test_a_link_is_down_once_receipts_are_overdue(mosquitto, pipeline_name):
    spec = load_pipeline(pipeline(offload="learnt", reward={"timeout": "100ms"}))
    topic, counters, broker = (
        f"{pipeline_name}/home/a",
        Counters(),
        MqttBroker.from_url(mosquitto.url),
    )
    with closing(Store()) as store:
        answer_handler, outbox = (
            PendingAnswers(spec, None, None, store, counters),
            Outbox(store, 1000, counters),
        )
        with closing(
            Uplink(broker, [topic], outbox, counters, receipts_s=0.1, keepalive_s=9)
        ) as link:
            answer_handler.watch(link)
            wait_until(lambda: answer_handler.signals("home", np.zeros(1)).up)
            link.send(outbox.add(topic, [b"frame"]), time.monotonic())
            wait_until(lambda: not answer_handler.signals("home", np.zeros(1)).up)
            assert link.connection.connected
        for payload in (b"", b"\1" * 22):
            answer_handler.hear(f"{topic}/a", payload)
    assert counters.by_cause() == {"reply": 2}


def test_only_a_discharging_battery_of_the_system_counts(tmp_path):
    supplies = {
        "main": {"status": "Discharging", "capacity": 40},
        "spare": {"status": "Charging", "capacity": 10},
        "mouse": {"status": "Discharging", "capacity": 5, "scope": "Device"},
        "mains": {"online": 1},
    }
    assert battery(tmp_path) == 1
    for name, files in supplies.items():
        (tmp_path / name).mkdir()
        for file, value in files.items():
            (tmp_path / name / file).write_text(f"{value}\n")
    assert battery(tmp_path) == 0.4


def test_a_hook_overrides_the_system_and_its_later_faults_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_READ_EVERY_S", 0)
    path, counters = tmp_path / "signals.json", Counters()
    for text in ('{"batery": 1}', '{"battery": 80}', "[]", "{"):
        path.write_text(text)
        with pytest.raises(UserError, match="--signals"):
            SystemGauge(path, counters)
    path.write_text('{"battery": 0.25}')
    gauge = SystemGauge(path, counters)
    path.write_text("{")
    assert gauge.known()["battery"] == 0.25
    assert counters.by_cause() == {"signals": 1}


def test_a_file_of_answers_goes_on_after_a_torn_line(tmp_path):
    path = tmp_path / "answers.jsonl"
    path.write_text('{"si')
    with open_sink(path, "THINWIRE_LOCAL_MQTT") as sink:
        sink({"site": "home"})
    assert path.read_text() == '{"si\n{"site":"home"}\n'
