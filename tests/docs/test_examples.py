"""The manual's examples, run in order, page by page, in a folder with the demo's files.

A block that cannot run here is `text`, or has `<!-- not run: REASON -->` on the line above it.
A `toml` block that starts with `# Save as FILE` is saved for the examples after it.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from tests.docs.pages import PAGES, examples_of, name_of
from thinwire.bundle.bundle import load_bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.cli.main import main
from thinwire.edge.readings.mapping import load_mapping
from thinwire.factoring.features import features
from thinwire.flows.alert_steps.rules_file import load_rules
from thinwire.infra.servers.server import free_port

MAKE_DEMO = ["thinwire", "demo", "--keep", "demo"]
MQTT_PORT, KAFKA_PORT = "11883", "19092"
SCRIPT_LIMIT_S = 240
SAVED = re.compile(r"# Save as (\S+)")


def run_command(words):
    with pytest.raises(SystemExit) as stop:
        main(words[1:])
    assert not stop.value.code, shlex.join(words)


def run_line(line):
    """Run a plain `thinwire` command in this process, which spares its imports."""
    words = shlex.split(line, comments=True)
    if words in ([], MAKE_DEMO):
        return
    if words[0] == "export":
        os.environ.update(word.split("=", 1) for word in words[1:])
    elif words[0] == "thinwire" and not re.search(r"[|<>;&$*]", line):
        run_command(words)
    else:
        run_script(line)


def run_script(script):
    """Run it in bash, and then end whatever jobs it has left in the background."""
    shell = subprocess.Popen(
        ["bash", "-exo", "pipefail", "-c", script], stdin=subprocess.DEVNULL, process_group=0
    )
    try:
        assert shell.wait(SCRIPT_LIMIT_S) == 0, script
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


def ports_for(text, request):
    """Give a page the shared brokers, or free ports if it starts its own."""
    if "thinwire up" in text:
        for name in ("mosquitto", "kafka"):
            request.getfixturevalue(f"new_{name}")().close()  # Skips if it is not installed.
        return {MQTT_PORT: free_port(), KAFKA_PORT: free_port()}
    brokers = {MQTT_PORT: "mosquitto", KAFKA_PORT: "kafka"}
    return {it: request.getfixturevalue(name).port for it, name in brokers.items() if it in text}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "demo"
    run_command([*MAKE_DEMO[:-1], str(folder)])
    return folder


@pytest.fixture
def readers_folder(demo, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    settings = {key: it for key, it in os.environ.items() if not key.startswith("THINWIRE_")}
    settings["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    settings["TMPDIR"] = str(tmp_path)  # A job that is killed cannot tidy up.
    with mock.patch.dict(os.environ, settings, clear=True):
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples_of(page, "sh", "python")], ids=name_of
)
@pytest.mark.usefixtures("readers_folder")
def test_a_pages_examples_run_as_written(page, request):
    for block in examples_of(page, "toml"):
        if saved := SAVED.match(block.text):
            Path(saved[1]).write_text(block.text)
    blocks = examples_of(page, "sh", "python")
    ports = ports_for("".join(block.text for block in blocks), request)

    def with_ports(text):
        return re.sub(rf"\b({MQTT_PORT}|{KAFKA_PORT})\b", lambda it: str(ports[it[0]]), text)

    script = "".join(block.text for block in blocks if block.language == "sh")
    if re.search(r"&$", script, re.M):  # Its jobs outlive their block, so it needs one shell.
        run_script(with_ports(script))
        blocks = [block for block in blocks if block.language == "python"]
    names = {}
    for block in blocks:
        if block.language == "python":
            source = "\n" * block.line + with_ports(block.text)
            exec(compile(source, page, "exec"), names)
        else:
            for line in block.lines:
                run_line(with_ports(line))


def merged(base, top):
    both = {key: merged(base[key], it) for key, it in top.items() if type(base.get(key)) is dict}
    return base | top | both


@pytest.mark.parametrize(
    ("page", "text"),
    [
        pytest.param(page, block.text, id=f"{name_of(page)}:{block.line}")
        for page in PAGES
        for block in examples_of(page, "toml")
    ],
)
def test_toml_is_a_mapping_file_or_a_pipeline_or_completes_one(page, text, demo, tmp_path):
    tables = tomllib.loads(text)
    if sensors := tables.get("sensors"):
        (tmp_path / "mapping.toml").write_text(text)
        channels = [
            name for it in sensors.values() for name in it.get("channels", [it.get("channel")])
        ]
        assert len(load_mapping(tmp_path / "mapping.toml", channels).sensors) >= len(sensors)
        return
    if tables.keys() & {"alerts", "quiet"}:
        # One that is saved is checked by the examples that use it, against their own bundle.
        assert SAVED.match(text) or load_rules(tables, load_bundle(demo / "model.bundle"))
        return
    saved = [block.text for block in examples_of(page, "toml") if SAVED.match(block.text)]
    base = tomllib.loads(saved[0] if saved else (demo / "thinwire.toml").read_text())
    pipeline = load_pipeline(tables if "name" in tables else merged(base, tables))
    if not tables.keys() & {"step", "recording"}:  # Those describe other data than the demo's.
        assert features(pipeline, demo / "test.csv").height
