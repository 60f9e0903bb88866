"""The commands as a user runs them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import polars as pl
import pytest

from tests import sensors
from tests.fleet import Process, reading
from tests.infra.enrolled import EnrolledBroker
from tests.waiting import wait_until
from thinwire.cli.main import COMMANDS, main
from thinwire.transport.offers import make_key

ROWS = sensors.rows(sites=1, ticks=100)
SITE = ROWS["site"][0]


def lines(device, rows=ROWS):
    return "".join(json.dumps(it) + "\n" for it in sensors.messages(rows, device))


def thinwire(*arguments, environment=None, **settings):
    command = [sys.executable, "-m", "thinwire.cli", *map(str, arguments)]
    environment = os.environ | (environment or {})
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=90, **settings
    )


@pytest.fixture
def run(capsys):
    """Run a command in this process, and return its exit status, output and errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(it) for it in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def files(tmp_path, monkeypatch, pipeline_name):
    monkeypatch.chdir(tmp_path)
    sensors.bundle(pipeline_name).save("m.bundle")
    ROWS.write_parquet("rows.parquet")
    return tmp_path


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_json_and_gives_its_options_environment_twins(run, name):
    status, out, _ = run(name, "--help")
    assert status == 0
    assert "THINWIRE_JSON" in out


def test_the_demo_agrees_with_its_model_from_fewer_bytes(run):
    status, out, err = run("demo", "--json")
    summary = json.loads(out)
    assert (status, summary["agreement"]) == (0, 1)
    assert summary["body_bytes"] < summary["mixed_radix_bytes"] < summary["float32_bytes"]
    assert "100.00%" in err


def test_replay_prints_one_json_object_and_takes_options_from_the_environment(
    run, files, monkeypatch
):
    monkeypatch.setenv("THINWIRE_OUTPUT", "out.csv")
    status, out, err = run("replay", "m.bundle", "rows.parquet", "--json")
    summary = json.loads(out)
    assert {"frames", "body_bytes", "payload_bytes", "seconds"} <= set(summary)
    assert (status, summary["predictions"], pl.read_csv("out.csv").height) == (0, 100, 100)
    assert "MB a month" in err


def test_inspect_says_what_each_device_sends(run, files):
    _, out, _ = run("inspect", "m.bundle")
    assert all(f"{device} sends to the cloud" in out for device in sensors.DEVICES)
    assert set(json.loads(run("inspect", "m.bundle", "--json")[1])["nodes"]) == set(sensors.DEVICES)


EDGE = ("edge", "m.bundle", "--site", "s", "--mqtt", "mqtt://127.0.0.1:1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replai"], 'no command "replai"'),
        (["inspect", "rows.parquet"], "rows.parquet: this is not a thinwire bundle"),
        (["replay", "m.bundle", "rows.parquet"], "Missing option"),
        (["replay", "m.bundle", "none.csv", "-o", "o.csv"], "none.csv"),
        (["replay", "m.bundle", "rows.parquet", "-o", "rows.parquet"], "is a recording"),
        (["replay", "m.bundle", "rows.parquet", "-o", "o.xlsx"], "ends in .parquet"),
        (["replay", "m.bundle", "rows.parquet", "-o", "o.csv", "--speed", "0"], "above 0"),
        (["replay", "m.bundle", "rows.parquet", "-o", "o.csv", "--kafka", "k:1"], "go together"),
        ([*EDGE, "--node", "d", "--source", "-"], 'no node "d". Its nodes are a, b, c'),
        ([*EDGE, "--node", "a"], "--source: missing"),
        ([*EDGE, "--node", "a", "--source", "rows.parquet", "--site", ""], "a site name of 1 to"),
        (["cloud", "m.bundle", "--kafka", "k:1", "--process", "1"], "--process: expected"),
        (["rollout", "m.bundle", "--all"], "--new-key"),
    ],
)
def test_a_mistake_exits_2_with_one_message(run, files, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_mistake_found_inside_a_flow_prints_no_panic(files, mosquitto):
    done = thinwire(*EDGE[:4], "--node", "a", "--source", "rows.parquet", "--mqtt", mosquitto.url)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(
        'error: the recording has no rows of the site "s"'
    )
    assert "panic" not in done.stderr


def test_a_dry_run_shows_what_it_understood_and_keeps_nothing(files):
    first, *_ = sensors.channels("a")
    payload = json.dumps({first: "1000.5", f"{first}x": 2}) + "\nnot json\n"
    done = thinwire("edge", "m.bundle", "--node", "a", "--source", "-", "--dry-run", input=payload)
    assert done.returncode == 0
    for said in (f"{first}=1000.5", "outside the training range", "never arrived", "is no channel"):
        assert said in done.stdout
    assert not (files / "thinwire-state").exists()


def test_an_enrolled_fleet_predicts_and_takes_a_rollout_and_strangers_are_told_why_not(
    files, kafka, pipeline_name
):
    bundle, newer = (
        sensors.bundle(pipeline_name, parents=sensors.STAR, kind=it) for it in ("trees", "linear")
    )
    bundle.save("m.bundle")
    newer.save("new.bundle")
    public = make_key("key")
    with ExitStack() as stack:
        broker = stack.enter_context(
            EnrolledBroker(bundle.pipeline, [SITE, "other"], rollouts=True)
        )
        stranger = stack.enter_context(EnrolledBroker(bundle.pipeline, [SITE]))

        def start(user, *arguments, **settings):
            environment = os.environ | broker.environment(user) | {"THINWIRE_KAFKA": kafka.address}
            log = files / f"{arguments[0]}-{user[-1]}.log"
            return stack.enter_context(Process(log, *arguments, env=environment, **settings))

        jobs = [start(job, job, "m.bundle") for job in ("bridge", "cloud")]
        edge = ("edge", "m.bundle", "--source", "-", "--trust", public)
        piped = {"stdin": subprocess.PIPE, "text": True, "bufsize": 1}
        nodes = {node: start(f"{SITE}/{node}", *edge, **piped) for node in "abc"}
        for node, job in nodes.items():
            job.process.stdin.write(lines(node, ROWS[:50]))
        predictions = stack.enter_context(reading(kafka, f"{pipeline_name}.predictions"))
        wait_until(lambda: len(predictions.complete()) == 50, 90)

        rollout = start("operator", "rollout", "new.bundle", "--all", "--key", "key")
        assert rollout.process.wait(60) == 0, rollout.log.read_text()
        wait_until(lambda: all("took up" in job.log.read_text() for job in nodes.values()))
        for node, job in nodes.items():
            job.process.stdin.write(lines(node, ROWS[50:]))
            job.process.stdin.close()
        wait_until(lambda: len(predictions.complete()) == 100)
        wait_until(lambda: predictions.table()["bundle"][-1] == newer.id)
        assert [nodes[child].process.wait(30) for child in "bc"] == [0, 0]
        assert [job.stop() for job in (nodes["a"], *jobs)] == [0, 0, 0]

        own = broker.environment(f"{SITE}/b")
        wrongs = {
            "password": {"THINWIRE_MQTT_PASSWORD": "wrong"},
            "certificate": {"THINWIRE_MQTT_CA": stranger.environment("bridge")["THINWIRE_MQTT_CA"]},
            "denied": {"THINWIRE_NODE": "c"},
        }
        for number, (cause, wrong) in enumerate(wrongs.items()):
            done = thinwire(
                *(*edge[:4], "--state", f"wrong{number}"),
                environment=own | wrong,
                input=lines("b") + lines("c"),
            )
            assert done.returncode == 2
            assert cause in done.stderr.splitlines()[-1]
