"""Writes version-1.tar.xz with the released commit: `python -m tests.released.write`.

The archive is a record of what users have on their disks, so it is never written again. A later
release gets an archive of its own. All readings in it are simulated, and its keys guard nothing.

    readings.parquet      what every prediction here was made from
    bundles/NAME/         a bundle, its frames as Kafka records, and the predictions of each
    teacher/              a teacher, and its soft labels
    fleets/NAME/          the state of jobs that were stopped mid-stream, and their topics
    recorded/             the files of `edge --record`
    enrolment/            folders that `enrol` wrote, with passwords and with certificates

The imports are those of the released commit.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

from tests.released.release import (
    FLEETS,
    PARTITIONS,
    PINNED,
    READ_TO,
    TOP,
    read_topic,
    released_environment,
)

SITES = ["site1", "site2"]
GATEWAY = {"a": None, "b": "a", "c": None}
WINDOW = {"length": 20, "hop": 5, "features": ["mean", "std", "max"]}
SETTLE_S = 4


def bundles(folder):
    import lightgbm
    import numpy as np
    import xgboost
    from sklearn.ensemble import RandomForestClassifier

    from tests import answering, sensors
    from thinwire.factoring.features import features
    from thinwire.factoring.neural.architectures import perceptron
    from thinwire.factoring.neural.kinds import train_monolith
    from thinwire.factoring.neural.teacher import soft_labels
    from thinwire.factoring.split import split
    from thinwire.factoring.table import feature_table
    from thinwire.factoring.train import train
    from thinwire.factoring.training_task import prepare_task

    rows, tiny = sensors.rows(), answering.TINY

    def pipeline(name, target="state", parents=GATEWAY, **keys):
        made = sensors.simulated_pipeline(
            name=f"released-{name}", target=target, receipts="100ms", wait="1s", **keys
        )
        for device, parent in parents.items():
            made["devices"][device] |= {"parent": parent} if parent else {}
        return made

    def fitted(name, model, target="state", **keys):
        described = pipeline(name, target, **keys)
        table = features(described, rows)
        model.fit(table.select("^[abc]_.*$").to_pandas(), table[target].to_numpy())
        return split(described, model, rows)

    def trees():
        return xgboost.XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1)

    def network(name, model, parents=GATEWAY, **settings):
        return train(pipeline(name, parents=parents), rows, model=model, **tiny, **settings)

    (folder / "teacher").mkdir()
    teacher = folder / "teacher" / "model.bundle.teacher"
    star = {"b": "a", "c": "a"}
    light = lightgbm.LGBMClassifier(n_estimators=3, num_leaves=5, verbose=-1)
    forest = RandomForestClassifier(3, max_depth=3, random_state=0)
    forest.fit(rows.select(sensors.channels()).to_pandas(), rows["state"].to_numpy())
    families = {
        "xgboost": fitted("xgboost", trees(), "load"),
        "lightgbm": fitted("lightgbm", light),
        "forest": fitted("forest", RandomForestClassifier(3, max_depth=3, random_state=0)),
        "linear": train(pipeline("linear", "load"), rows, model="linear"),
        "mlp": network("mlp", "mlp", teacher=forest, save_teacher=teacher),
        "conv-int8": network("conv-int8", "conv", int8=True, look_back=8, k=3),
        "answering": answering.never(fitted("answering", trees(), "load", parents=star)),
        "exits": network("exits", "mlp", star, exits=True),
    }
    task, wide = prepare_task(pipeline("mlp"), rows), teacher.with_name("network.teacher")
    train_monolith(task, perceptron((8, 8)), "Monolithic MLP", epochs=2).save(wide)
    student = families["mlp"]
    table = feature_table(student.pipeline, folder / "readings.parquet")
    for path in (teacher, wide):
        np.save(f"{path}.npy", soft_labels(path, table, student.cloud.output.classes))
    changing = {"send": "on_change", "heartbeat": "4s"}
    fleets = {
        "windows": fitted("windows", trees(), "load", window=WINDOW),
        "on-change": fitted("on-change", trees(), "load", **changing),
        "look-back": network("look-back", "conv", int8=True, look_back=8, k=3),
        "rolled-out": train(pipeline("rolled-out", "load"), rows, model="linear"),
    }
    return families, fleets, fitted("rolled-out", trees(), "load")


def pin_bundle(folder, bundle, readings, mosquitto, kafka):
    from tests.fleet import Running
    from thinwire.flows.bridge import run_bridge
    from thinwire.flows.device import run_edge
    from thinwire.flows.replay import recompute, replay

    folder.mkdir(parents=True)
    bundle.save(folder / "model.bundle")
    replay(bundle, readings).predictions.write_parquet(folder / "predictions.parquet")
    brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}
    with (
        Running(run_bridge, bundle, partitions=PARTITIONS, **brokers),
        tempfile.TemporaryDirectory() as state,
    ):
        source = folder.parents[1] / "readings.parquet"
        settings = {"source": source, "speed": 1000, "state": state}
        if bundle.answering:
            settings["answers"] = Path(state, "answers.jsonl")
        run_edge(bundle, sites=SITES, nodes=list(READ_TO), mqtt=mosquitto.url, **settings)
    records = read_topic(kafka.address, f"{bundle.pipeline.name}.frames")
    (folder / "frames.json").write_text(json.dumps(records))
    recompute(bundle, kafka=kafka.address).predictions.write_parquet(folder / "of-frames.parquet")


def pin_fleet(folder, bundle, rolled_out, readings, mosquitto, kafka):
    """Leave ticks open in the gateway and the cloud, frames unread in Kafka, and a backlog."""
    import polars as pl

    from tests import sensors
    from tests.fleet import Feed, Running
    from thinwire.edge.offers import make_key
    from thinwire.flows.bridge import run_bridge
    from thinwire.flows.cloud import run_cloud
    from thinwire.flows.device import run_edge
    from thinwire.flows.replay import replay
    from thinwire.flows.rollout import rollout

    name, feeds = bundle.pipeline.name, {node: Feed() for node in READ_TO}
    brokers = {"mqtt": mosquitto.url, "kafka": kafka.address}

    def feed(node, start, stop):
        some = readings.filter(pl.int_range(pl.len()).over("site").is_between(start, stop - 1))
        feeds[node].put(*sensors.messages(some.sort("time"), node))

    def dump(topic, skip=()):
        records = [it for it in read_topic(kafka.address, f"{name}.{topic}") if it not in skip]
        Path(f"{topic}.json").write_text(json.dumps(records))

    folder.mkdir(parents=True)
    with chdir(folder), ExitStack() as jobs:
        bundle.save("model.bundle")
        replay(rolled_out or bundle, readings).predictions.write_parquet("predictions.parquet")
        trust = [make_key(Path("rollout.key"))] if rolled_out else []
        bridge = jobs.enter_context(Running(run_bridge, bundle, partitions=PARTITIONS, **brokers))
        time.sleep(SETTLE_S)
        cloud = jobs.enter_context(Running(run_cloud, bundle, kafka=kafka.address))
        for node, source in feeds.items():
            settings = {"sites": SITES, "nodes": [node], "mqtt": mosquitto.url, "trust": trust}
            record = folder.parents[1] / "recorded" if name.endswith(FLEETS[0]) else None
            jobs.enter_context(Running(run_edge, bundle, source=source, record=record, **settings))
        time.sleep(SETTLE_S)
        if rolled_out:
            rollout(rolled_out, key="rollout.key", sites=None, **brokers)
            time.sleep(SETTLE_S)
        feed("a", 0, READ_TO["a"])
        feed("b", 0, READ_TO["b"])
        feed("c", 0, 58)
        time.sleep(2 * SETTLE_S)
        cloud.stop()
        read = read_topic(kafka.address, f"{name}.frames")
        feed("c", 58, 84)
        time.sleep(SETTLE_S)
        bridge.stop()
        feed("c", 84, READ_TO["c"])
        time.sleep(0.5)
        jobs.close()
        dump("frames", skip=read)
        dump("bundles")
        dump("predictions")


def write(folder):
    from tests import sensors
    from thinwire.infra.enrol import enrol
    from thinwire.infra.kafka import Kafka
    from thinwire.infra.mosquitto import Mosquitto

    readings = sensors.rows(sites=2, ticks=250, seed=3)
    readings.write_parquet(folder / "readings.parquet")
    families, fleets, newer = bundles(folder)
    with Mosquitto() as mosquitto, Kafka() as kafka:
        for name, bundle in families.items():
            pin_bundle(folder / "bundles" / name, bundle, readings, mosquitto, kafka)
        for name in FLEETS:
            rolled_out = newer if name == "rolled-out" else None
            pin_fleet(
                folder / "fleets" / name, fleets[name], rolled_out, readings, mosquitto, kafka
            )
    for name, certificates in (("passwords", False), ("certificates", True)):
        pipeline = families["xgboost"].pipeline
        enrol(pipeline, folder / "enrolment" / name, SITES, certificates=certificates)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            code, files = Path(scratch, "code"), Path(scratch, "files")
            files.mkdir()
            environment = released_environment(code)
            # The released test helpers, with this script's folder beside them.
            os.symlink(TOP / "tests" / "released", code / "thinwire" / "tests" / "released")
            command = [sys.executable, "-m", "tests.released.write", files]
            subprocess.run(command, env=environment, cwd=code / "thinwire", check=True)
            with tarfile.open(PINNED, "x:xz") as archive:
                archive.add(files, ".", filter=anonymous)
