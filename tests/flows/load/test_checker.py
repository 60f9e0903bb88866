"""Tapes through the cloud's own steps, and what the checker makes of the result."""

import json
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import bytewax.operators as op
import numpy as np
import polars as pl
import pytest
import xgboost
from bytewax.dataflow import Dataflow
from bytewax.testing import TestingSource as ListSource

from tests import sensors
from thinwire.bundle.bundle import Bundle
from thinwire.factoring.features import features
from thinwire.factoring.split import split
from thinwire.flows.cloud import predictions_from
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.write import Outputs
from thinwire.flows.load.checker import Checker
from thinwire.flows.load.latency import Latencies
from thinwire.flows.load.read_back import PredictionReader
from thinwire.flows.load.readings import recorded_features, simulated_features
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.load.tape import Tape
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.operators.frames.format import peek
from thinwire.recordings.simulator import simulated_pipeline
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.sinks import CallSink
from thinwire.transport.kafka.records import Delivery
from thinwire.transport.topics import Topics

ON_CHANGE = {"send": "on_change", "heartbeat": "4s"}


def classifier(**keys):
    pipeline = simulated_pipeline(**keys)
    table = features(pipeline, sensors.rows())
    labels = table["state"].rank("dense").to_numpy() - 1
    model = xgboost.XGBClassifier(n_estimators=3, max_depth=3, n_jobs=1)
    model.fit(table.drop("site", "time", "state").to_pandas(), labels)
    return split(pipeline, model, sensors.rows())


def looking_back():
    bundle = sensors.bundle(kind="linear")
    head = SimpleNamespace(scores=lambda stacked: np.arange(1, len(stacked) + 1)[None] @ stacked)
    bundle = Bundle(bundle.pipeline, bundle.parts, replace(bundle.cloud, head=head, look_back=3))
    bundle.id = "looking back"
    return bundle


BUNDLES = {
    "trees": sensors.bundle,
    "gateways": lambda: sensors.bundle(kind="linear", parents=sensors.CHAIN),
    "on change": lambda: sensors.bundle(parents=sensors.STAR, **ON_CHANGE),
    "one tick a frame": lambda: sensors.bundle(max_delay="40ms"),
    "windows": lambda: classifier(
        window={"length": "400ms", "hop": "200ms", "offset": 2, "features": ["std"]}
    ),
    "looking back": looking_back,
}


def schedule_of(bundle, recording=None, sites=7, seconds=14):
    found = (
        simulated_features(bundle) if recording is None else recorded_features(bundle, recording)
    )
    return Schedule(Tape(bundle, found), sites, 1, seconds, "s")


def predicted(schedule, turns=None, one_per_record=False):
    """The Kafka records that the cloud writes for some turns' frames."""
    tape, records, counters = schedule.tape, [], Counters()
    deliveries = [
        Delivery(
            schedule.names[turn % schedule.sites],
            [(tape.nodes[slot], payload) for slot, _, payload in schedule.frames(turn)],
        )
        for turn in turns or range(schedule.turns)
    ]

    def send(topic, key, value):
        records.append(SimpleNamespace(key=key, value=value))

    kafka, catalogue = SimpleNamespace(is_full=False, send=send), Catalogue(tape.bundle)
    outputs = Outputs(Topics("t"), kafka, counters, one_per_record=one_per_record)
    with ExitStack() as stack:
        frames = op.input("frames", Dataflow("cloud"), ListSource(deliveries, 5))

        def open_shard(_):
            return stack.enter_context(closing(Shard(catalogue, 0.0, None, None, counters)))

        predictions = predictions_from(frames, catalogue, 1, open_shard, counters)
        op.output("write", predictions, CallSink(outputs.write))
        run_flow(frames.flow())
    assert not counters.by_cause()
    return records


def checked(schedule, records, now_s=100):
    checker = Checker(schedule, PredictionReader(schedule.tape.bundle), math.inf)
    checker.check(records, now_s)
    return checker


def counts(checker):
    return checker.received, checker.duplicated, checker.wrong


@pytest.mark.parametrize("kind", BUNDLES)
def test_the_cloud_answers_every_tick_of_a_tape_as_the_checker_expects(kind):
    # Sites start all over the tape, and some run past its end.
    recording = sensors.slow(sensors.rows(), 90) if kind == "on change" else sensors.rows()
    schedule = schedule_of(BUNDLES[kind](), recording)
    assert counts(checked(schedule, predicted(schedule))) == (schedule.predictions, 0, 0)


def test_a_model_of_the_calendar_is_checked_at_the_times_that_were_played():
    rows = sensors.rows().with_columns(
        time=pl.col("time").min() + pl.duration(hours=pl.row_index())
    )
    pipeline = simulated_pipeline(
        step_ns=3600 * 10**9, target="load", features={"hour": {"calendar": "hour"}}
    )
    table = features(pipeline, rows).drop("site", "time", "load")
    model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1)
    bundle = split(pipeline, model.fit(table.to_pandas(), table["hour"] + table[:, 0]), rows)
    assert bundle.cloud.calendar.encoder
    schedule = Schedule(Tape(bundle, simulated_features(bundle)), 3, 90_000, 4, "s")
    assert counts(checked(schedule, predicted(schedule))) == (300, 0, 0)


def test_a_recordings_tape_gives_the_predictions_and_bytes_of_its_replay():
    schedule = schedule_of(sensors.bundle(), sensors.rows(), sites=1, seconds=48)
    replayed = replay(schedule.tape.bundle, sensors.rows())
    rows = [row for it in predicted(schedule) for row in json.loads(it.value)]
    ours = [
        row["prediction"] for row in sorted(rows, key=lambda it: np.datetime64(it["time"][:-1]))
    ]
    np.testing.assert_allclose(ours, replayed.predictions["prediction"], rtol=1e-6)
    frames = [it for turn in range(schedule.turns) for it in schedule.frames(turn)]
    assert sum(size for _, size, _ in frames) == replayed.summary["body_bytes"]


def test_on_change_a_tick_is_due_with_the_last_frame_that_covers_it():
    schedule = schedule_of(sensors.bundle(**ON_CHANGE), sensors.slow(sensors.rows(), 90))
    sent_s = np.zeros((schedule.sites, schedule.ticks))
    frames = 0
    for turn in range(schedule.turns):
        for _, _, payload in schedule.frames(turn):
            start, stop = (it - schedule.first_tick for it in peek(payload)[:2])
            sent_s[turn % schedule.sites, start:stop] = schedule.turn_due_s(turn)
            frames += 1
    assert frames < schedule.turns * 3 / 2
    reading_s, frame_s = schedule.due_s(*np.indices(sent_s.shape))
    np.testing.assert_allclose(frame_s, sent_s)
    assert -1e-9 <= (frame_s - reading_s).min() <= (frame_s - reading_s).max() <= schedule.hold_s


def test_simulated_readings_cover_each_channels_training_range():
    bundle = sensors.bundle(kind="linear")
    found = simulated_features(bundle)
    for channel in (it for part in bundle.parts.values() for it in part.channels):
        values = found[channel.name]
        assert channel.low <= values.min() < values.max() <= channel.high
        assert np.ptp(values) > (channel.high - channel.low) / 2


def test_a_recording_too_short_for_a_window_is_refused():
    with pytest.raises(UserError, match="too short"):
        schedule_of(BUNDLES["windows"](), sensors.rows().slice(3, 3))


@pytest.fixture(scope="module")
def answered():
    schedule = schedule_of(classifier(), sites=2, seconds=2)
    return schedule, predicted(schedule, one_per_record=True)


@pytest.mark.parametrize(
    ("field", "change", "received", "wrong"),
    [
        ("prediction", lambda label: int(label == 0), 100, 1),
        ("prediction", lambda _: "stranger", 100, 1),
        ("p_1", lambda share: share + 1e-4, 100, 1),
        ("p_1", lambda _: None, 100, 1),
        ("p_1", lambda share: share + 1e-7, 100, 0),
        ("time", lambda _: "2001-01-01T00:00:00Z", 99, 1),
        ("time", lambda _: "noon", 99, 1),
        ("site", lambda _: "another", 99, 1),
        ("missing", lambda _: ["a"], 99, 0),
    ],
)
def test_one_altered_prediction_is_found(answered, field, change, received, wrong):
    schedule, (*others, last) = answered
    row = json.loads(last.value)
    value = json.dumps(row | {field: change(row[field])}, separators=(",", ":")).encode()
    checker = checked(schedule, [*others, SimpleNamespace(key=last.key, value=value)])
    assert counts(checker) == (received, 0, wrong)


def test_a_repeat_is_counted_once_and_other_sites_are_ignored(answered):
    schedule, records = answered
    stranger = SimpleNamespace(key=b"kitchen", value=b"not ours")
    checker = checked(schedule, [*records[5:], *records[-3:], stranger])
    checker.check(records[-10:], 101)
    assert counts(checker) == (95, 13, 0)


def test_latency_runs_from_when_each_reading_was_due(answered):
    checker = checked(*answered, now_s=10)
    # The first site's first frame leaves at 0, with a reading that is 24 ticks old.
    assert checker.latency.quantile(1) == pytest.approx(10 + 24 * 0.04)
    assert checker.added.quantile(1) == pytest.approx(10)
    assert checker.latency.quantile(0.001) == pytest.approx(10 - 1.5, rel=0.003)


def test_quantiles_are_never_under_the_true_ones_and_barely_over():
    seconds, latencies = np.random.default_rng(0).lognormal(-3, 2, 5000), Latencies()
    latencies.add(seconds)
    for share in (0.5, 0.99, 1):
        true = np.quantile(seconds, share, method="inverted_cdf")
        assert true <= latencies.quantile(share) <= true * 1.003
