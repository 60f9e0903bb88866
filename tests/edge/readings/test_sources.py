import os
import random
import time
from contextlib import closing, suppress

import bytewax.operators as op
import pytest
from bytewax import testing
from bytewax.dataflow import Dataflow

from thinwire.edge.readings.sources import MAX_MESSAGE_BYTES, LinesSource, Message, MqttSource
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection


def part(source, state=None):
    return source.build_part("read", source.list_parts()[0], state)


def plain(batch):
    return [item.payload if isinstance(item, Message) else item.cause for item in batch]


def read_file(path, state=None, batches=10**6):
    items = []
    with path.open("rb") as file:
        lines = part(LinesSource(file.fileno()), state)
        with suppress(StopIteration):
            for _ in range(batches):
                items += plain(lines.next_batch())
        return items, lines.snapshot()


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def collect(partition, count):
    items = []
    wait_for(lambda: items.extend(partition.next_batch()) or len(items) >= count)
    return items


def test_a_quiet_pipe_does_not_block_and_a_last_line_needs_no_newline():
    read_end, write_end = os.pipe()
    lines = part(LinesSource(read_end))
    assert lines.next_batch() == []
    os.write(write_end, b"one\n\r\ntw")
    assert plain(lines.next_batch()) == [b"one"]
    os.write(write_end, b"o")
    assert lines.next_batch() == []
    assert lines.snapshot() is None
    os.close(write_end)
    assert plain(lines.next_batch()) == [b"two"]
    with pytest.raises(StopIteration):
        lines.next_batch()
    os.close(read_end)


def test_a_restart_after_any_batch_gives_each_line_once_and_refuses_a_long_one_once(tmp_path):
    rng, path = random.Random(3), tmp_path / "lines"
    lines = [rng.randbytes(rng.randrange(1, 200)).hex().encode() for _ in range(2000)]
    lines[500], lines[900] = b"x" * (MAX_MESSAGE_BYTES + 200_000), b"y" * MAX_MESSAGE_BYTES
    path.write_bytes(b"\n".join(lines))
    lines[500] = "too large"
    for batches in range(48):
        before, state = read_file(path, batches=batches)
        assert before + read_file(path, state)[0] == lines


def test_a_file_that_grew_goes_on_and_one_that_was_rewritten_starts_again(tmp_path):
    path = tmp_path / "lines"
    path.write_bytes(b"a\nb\n")
    _, state = read_file(path)
    for content, expected in ((b"a\nb\nc\n", b"c"), (b"x\ny\nz\n", b"xyz"), (b"a\n", b"a")):
        path.write_bytes(content)
        assert b"".join(read_file(path, state)[0]) == expected


def test_a_flow_ends_with_its_lines(tmp_path):
    (tmp_path / "lines").write_bytes(b"a\nb")
    flow, items = Dataflow("lines"), []
    with (tmp_path / "lines").open("rb") as file:
        lines = op.input("read", flow, LinesSource(file.fileno()))
        op.output("keep", lines, testing.TestingSink(items))
        testing.run_main(flow)
    assert plain(items) == [b"a", b"b"]


@pytest.fixture
def sensor(mosquitto):
    with MqttConnection(MqttBroker.from_url(mosquitto.url)) as connection:
        assert connection.wait_connected(20)
        yield connection


def test_messages_come_in_order_and_the_brokers_copy_is_marked(sensor, pipeline_name):
    source, topic = MqttSource(sensor.broker, [f"{pipeline_name}/#"]), f"{pipeline_name}/a"
    with closing(part(source)) as early:
        wait_for(lambda: early.connection.connected)
        sensor.publish(topic, b"old", retain=True)
        assert [message.retained for message in collect(early, 1)] == [False]
    with closing(part(source)) as late:
        assert collect(late, 1)[0][:3] == (topic, b"old", True)
        payloads = [b"%d" % index for index in range(2500)]
        for payload in payloads:
            sensor.publish(topic, payload)
        messages = collect(late, len(payloads))
    assert plain(messages) == payloads
    assert abs(messages[-1].arrived.wall_ns - time.time_ns()) < 60 * 10**9


def test_what_the_queue_cannot_take_is_counted(sensor, pipeline_name):
    with closing(part(MqttSource(sensor.broker, [pipeline_name], max_queued=10))) as source:
        wait_for(lambda: source.connection.connected)
        for payload in [b"1"] * 50 + [bytes(MAX_MESSAGE_BYTES + 1)]:
            sensor.publish(pipeline_name, payload)
        wait_for(lambda: source._oversized)
        assert plain(source.next_batch()) == [b"1"] * 10 + ["queue full"] * 40 + ["too large"]
        sensor.publish(pipeline_name, b"2")
        assert plain(collect(source, 1)) == [b"2"]


def test_a_source_starts_before_its_broker(new_mosquitto):
    server = new_mosquitto()
    broker = MqttBroker.from_url(server.url)
    with closing(part(MqttSource(broker, ["a"]))) as source:
        assert source.next_batch() == []
        with server, MqttConnection(broker) as sensor:
            wait_for(lambda: sensor.connected and source.connection.connected)
            sensor.publish("a", b"1")
            assert plain(collect(source, 1)) == [b"1"]
