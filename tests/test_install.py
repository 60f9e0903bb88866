"""Installs outside the checkout, each of which sees only the packages that it asks for."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sklearn.tree import DecisionTreeClassifier

from tests.test_layers import LAYERS, ROOT
from tests.waiting import wait_until
from thinwire.factoring.split import split
from thinwire.infra.servers.server import free_port
from thinwire.recordings.simulator import simulate, simulated_pipeline
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
# The deployment files are used from a checkout.
NOT_SHIPPED = ["*Dockerfile", "infra/*.yaml", "infra/*.txt", "infra/*/*.yml", "infra/systemd/*"]
AT_THE_TOP = ["__init__.py", "py.typed"]


def requirements_in(path):
    return [line for line in (ROOT / path).read_text().splitlines() if not line.startswith("#")]


def closure(requirements):
    """Return the installed distributions that these requirements bring."""
    found, waiting = {}, [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        if name in found or name.startswith("nvidia-"):
            continue
        found[name] = metadata.distribution(name)
        for need in map(Requirement, found[name].requires or ()):
            extras = ("", *wanted.extras)
            if not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras):
                waiting.append(need)
    return found


def install(folder, thinwire, requirements):
    """Make an environment of `thinwire` and links to `requirements`. Return its command."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for distribution in closure(requirements).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    subprocess.run([*PIP, "install", *OFFLINE, "--target", packages, thinwire], check=True)
    # The script names the interpreter that pip ran under, so this environment's runs it instead.
    return [folder / "bin" / "python", "-I", packages / "bin" / "thinwire"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the source as it is now."""
    folder = tmp_path_factory.mktemp("repository")
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, folder / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore", *AT_THE_TOP):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """A wheel built from the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository]
    subprocess.run(build, check=True, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_else(repository, wheel):
    paths = [path for layer in LAYERS for path in (repository / layer).rglob("*")]
    paths += [repository / name for name in AT_THE_TOP]
    expected = {
        f"thinwire/{path.relative_to(repository)}"
        for path in paths
        if path.is_file() and not any(map(path.match, NOT_SHIPPED))
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(repository, wheel, tmp_path):
    sources = {"wheel": wheel, "git": f"git+{repository.as_uri()}"}
    commands = [install(tmp_path / k, v, PROJECT["dependencies"]) for k, v in sources.items()]
    demos = [
        subprocess.Popen([*command, "demo", "--json"], cwd=tmp_path, stdout=subprocess.PIPE)
        for command in commands
    ]
    outputs = [demo.communicate()[0] for demo in demos]
    assert [demo.returncode for demo in demos] == [0, 0]
    for summary in map(json.loads, outputs):
        assert summary["predictions"] > 0
        assert summary["agreement"] == 1


def test_the_small_install_is_enough_for_a_device(wheel, tmp_path, mosquitto, pipeline_name):
    requirements = requirements_in("infra/device-requirements.txt")
    command = install(tmp_path / "device", wheel, requirements)
    assert not {"kafka-python", "numba", "polars", "scipy", "xgboost"} & set(closure(requirements))

    data = simulate(sites=1, ticks=200)
    readings = data.select("^a_.*$")
    model = DecisionTreeClassifier(max_depth=3).fit(readings, data["state"])
    split(simulated_pipeline(name=pipeline_name), model, data).save(tmp_path / "model.bundle")
    frames = []
    arguments = ["model.bundle", "--site", "s", "--node", "a", "--source", "-"]
    with (
        MqttConnection(
            MqttBroker.from_url(mosquitto.url),
            subscriptions=[f"{pipeline_name}/s/a"],
            on_message=lambda *frame: frames.append(frame),
        ) as listener,
        subprocess.Popen(
            [*command, "edge", *arguments, "--mqtt", mosquitto.url, "--metrics", str(free_port())],
            cwd=tmp_path,
            stdin=subprocess.PIPE,
        ) as device,
    ):
        try:
            assert listener.wait_connected(20)
            line = readings.head(1).write_ndjson().encode()
            wait_until(lambda: os.write(device.stdin.fileno(), line) and frames, timeout_s=60)
        finally:
            device.terminate()
    assert device.returncode == 0


def test_the_small_install_asks_for_the_same_versions_as_the_full_one():
    assert set(requirements_in("infra/device-requirements.txt")) <= set(PROJECT["dependencies"])


def test_every_dependency_is_pinned():
    pinned = {
        canonicalize_name(Requirement(pin).name) for pin in requirements_in("constraints.txt")
    }
    assert set(closure(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"])) <= pinned
