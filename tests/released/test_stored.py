"""Whatever the released commit stored opens today, and leads to the predictions that it made."""

import io
import json
import pickle
import sqlite3
from contextlib import ExitStack, closing

import numpy as np
import polars as pl
import pytest

from tests import sensors
from tests.fleet import Feed, Running, reading
from tests.infra.enrolled import read_environment_file
from tests.released.release import FLEETS, PARTITIONS, READ_TO, restore_topic
from tests.waiting import wait_until
from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.neural.teacher import soft_labels
from thinwire.factoring.table import feature_table
from thinwire.flows.bridge import run_bridge
from thinwire.flows.cloud import run_cloud
from thinwire.flows.device import run_edge
from thinwire.flows.replay import recompute, replay
from thinwire.infra.enrol import enrol
from thinwire.recordings.edge_records import with_kept
from thinwire.transport.kafka.cluster import KafkaCluster

FAMILIES = ("xgboost", "lightgbm", "forest", "linear", "mlp", "conv-int8", "answering", "exits")
SITES = ["site1", "site2"]


def assert_predicts(predictions, path, ignoring=()):
    """Today's may have more columns. A network's floats may differ in their last bits."""
    expected = pl.read_parquet(path).drop(ignoring).sort("site", "time")
    found = predictions.select(expected.columns).cast(expected.schema).sort("site", "time")
    floats = pl.selectors.float()
    assert found.drop(floats).equals(expected.drop(floats))
    family = path.parent.name
    is_network = family in ("mlp", "conv-int8", "exits", "look-back")
    tolerance = 1e-5 if is_network else 1e-6 if family in ("lightgbm", "linear") else 0
    np.testing.assert_allclose(found.select(floats), expected.select(floats), 0, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bundle_predicts_as_it_did_and_keeps_its_id(pinned, family):
    folder = pinned / "bundles" / family
    done = replay(folder / "model.bundle", pinned / "readings.parquet")
    assert_predicts(done.predictions, folder / "predictions.parquet")


@pytest.mark.parametrize("family", FAMILIES)
def test_frames_in_kafka_records_give_the_same_predictions(pinned, family, kafka):
    folder, topic = pinned / "bundles" / family, f"released-{family}.frames"
    KafkaCluster.from_address(kafka.address).ensure_topic(topic, partitions=PARTITIONS)
    restore_topic(kafka.address, topic, folder / "frames.json")
    done = recompute(folder / "model.bundle", kafka=kafka.address)
    assert done.predictions.height > 400
    assert_predicts(done.predictions, folder / "of-frames.parquet")


@pytest.mark.parametrize("name", ["model.bundle.teacher", "network.teacher"])
def test_a_teacher_gives_the_same_labels(pinned, name):
    student, teacher = load_bundle(pinned / "bundles/mlp/model.bundle"), pinned / "teacher" / name
    table = feature_table(student.pipeline, pinned / "readings.parquet")
    labels = soft_labels(teacher, table, student.cloud.output.classes)
    np.testing.assert_allclose(labels, np.load(f"{teacher}.npy"), atol=1e-5)


@pytest.mark.parametrize("fleet", FLEETS)
def test_jobs_finish_a_run_from_the_state_of_stopped_ones(
    pinned, fleet, mosquitto, kafka, monkeypatch
):
    """Kafka holds only the frames that the cloud had not read, so open ticks need its state."""
    monkeypatch.chdir(folder := pinned / "fleets" / fleet)
    name, cluster = f"released-{fleet}", KafkaCluster.from_address(kafka.address)
    cluster.ensure_topic(f"{name}.bundles", partitions=1, retention_ms=-1)
    for topic in ("bundles", "frames", "predictions"):
        cluster.ensure_topic(f"{name}.{topic}", partitions=PARTITIONS)
        restore_topic(kafka.address, f"{name}.{topic}", folder / f"{topic}.json")
    readings, ticks = pl.read_parquet(pinned / "readings.parquet"), pl.int_range(pl.len())
    rows = pl.read_parquet("predictions.parquet").height
    trust = list(folder.glob("*.pub"))

    with reading(kafka, f"{name}.predictions") as predictions, ExitStack() as jobs:
        wait_until(predictions.finals)
        assert len(predictions.complete()) < rows / 3

        def start(job, **settings):
            jobs.enter_context(Running(job, "model.bundle", **settings))

        start(run_bridge, mqtt=mosquitto.url, kafka=kafka.address)
        start(run_cloud, kafka=kafka.address)
        for node, read_to in READ_TO.items():
            rest = readings.filter(ticks.over("site") >= read_to).sort("time")
            source = Feed(*sensors.messages(rest, node), None)
            start(
                run_edge, sites=SITES, nodes=[node], source=source, mqtt=mosquitto.url, trust=trust
            )
        wait_until(lambda: len(predictions.complete()) == rows, 60)
        # Devices that send on change are assumed to go on past their last reading.
        final = predictions.table().filter(pl.col("time") <= readings["time"].max())
        # A rollout adds its generation to the revision.
        assert_predicts(final, folder / "predictions.parquet", ["revision"] if trust else [])
    assert not [name for name in pickled_modules(folder) if not name.startswith("numpy")]


def pickled_modules(folder):
    """Yield the modules that the pickles in some jobs' state need. Ours would move one day."""
    queries = {"*.db": "SELECT value FROM named", "*.sqlite3": "SELECT ser_change FROM snaps"}
    for pattern, query in queries.items():
        paths = list(folder.rglob(pattern))
        assert paths
        for path in paths:
            with closing(sqlite3.connect(path)) as db:
                for (content,) in db.execute(query).fetchall():
                    yield from _modules_in(content) if content else ()


def _modules_in(content):
    modules = []

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.append(module)
            return super().find_class(module, name)

    Noting(io.BytesIO(content)).load()
    return modules


def test_a_devices_own_records_are_the_readings_that_it_took(pinned):
    pipeline = load_bundle(pinned / "bundles/xgboost/model.bundle").pipeline
    tables, _ = with_kept(pinned / "recorded", pipeline.recording)
    readings = pl.read_parquet(pinned / "readings.parquet")
    assert len(tables) == len(READ_TO)
    for table in tables:
        columns = ["site", "time", *table.select("^[abc]_.*$").columns]
        taken = readings.group_by("site").head(READ_TO[columns[-1][0]]).select(columns)
        assert table.select(columns).sort("site", "time").equals(taken.sort("site", "time"))


@pytest.mark.parametrize("kind", ["passwords", "certificates"])
def test_an_enrolment_takes_another_site_and_keeps_its_credentials(pinned, kind):
    folder = pinned / "enrolment" / kind
    issued = {path: read_environment_file(path) for path in folder.rglob("*.env")}
    authority = {path: path.read_bytes() for path in (folder / "authority").iterdir()}
    enrol(load_bundle(pinned / "bundles/xgboost/model.bundle").pipeline, folder, ["site3"])
    assert len(issued) >= len(SITES) * len(READ_TO)
    assert issued == {path: read_environment_file(path) for path in issued}
    assert authority == {path: path.read_bytes() for path in authority}
    assert read_environment_file(folder / "sites/site3/a.env")["THINWIRE_SITE"] == "site3"
    assert "site1" in json.loads((folder / "register.json").read_text())["sites"]
