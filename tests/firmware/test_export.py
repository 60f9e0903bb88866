"""The folder that `export` writes, the builds that take it, and what it refuses."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from benchmarks.firmware import boards
from tests import sensors
from tests.factoring.neural import tiny
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.firmware.twins import or_skip, with_part
from thinwire import UserError, export, split, train
from thinwire.cli.main import main
from thinwire.infra.servers.server import NotInstalled
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import Feature
from thinwire.recordings.simulator import simulated_pipeline

HOSTILE = ["*/ #error x /*", "??/", "a\n#error b\\", "$data", "", "é", "A b", "a-b", "unknown"]
bundle = cache(sensors.bundle)


def test_the_command_says_what_the_library_needs(tmp_path, capsys):
    bundle().save(tmp_path / "bundle")
    with pytest.raises(SystemExit) as stop:
        main(["export", str(tmp_path / "bundle"), "--node", "a", "-o", f"{tmp_path}/a", "--json"])
    out, err = capsys.readouterr()
    facts = json.loads(out)
    assert not stop.value.code
    assert re.search(rf"flash +{facts['flash_bytes']:,}.*\nRAM +{facts['ram_bytes']:,}", err)
    assert f"{facts['flash_bytes']:,}" in (tmp_path / "a/README.md").read_text()
    assert all((tmp_path / "a" / path).is_file() for path in facts["files"])


def test_only_what_the_bundle_uses_is_written_and_it_needs_no_other_library(tmp_path):
    export(bundle(), "a", tmp_path / "a")
    text = "".join(path.read_text() for path in tmp_path.glob("a/src/*"))
    assert not re.search(r"USES_|\$|\bdouble\b|tw_statistic|tw_has_moved", text)
    assert set(re.findall(r"#include <(.+)\.h>", text)) == {
        *("math", "string", "stdbool", "stddef", "stdint")
    }
    firmware = or_skip(boards.build, tmp_path / "a", "m0")
    needed = firmware.tool("nm", "-u", "-j", *firmware.objects).split()
    assert {it for it in needed if not it.startswith(("tw_", "__"))} <= {
        "memcmp",
        "memcpy",
        "memset",
    }
    assert not re.search(r" [bBdDC] ", firmware.tool("nm", *firmware.objects)), "no variables"


@pytest.mark.parametrize("lorawan", [False, True])
def test_the_arduino_example_builds_for_an_uno(lorawan, tmp_path):
    core = Path("/usr/share/arduino/hardware/arduino/avr")
    or_skip(boards.require, "arduino-builder arduino-core-avr", "arduino-builder", "avr-gcc", core)
    export(bundle(), "a", library := tmp_path / "libraries/thinwire", tables=False, lorawan=lorawan)
    (tmp_path / "build").mkdir()
    command = (
        "arduino-builder -hardware /usr/share/arduino/hardware "
        "-hardware /usr/share/arduino-builder -tools /usr/bin -libraries libraries "
        "-fqbn arduino:avr:uno -warnings all "
        "-prefs compiler.cpp.extra_flags=-DDECIMAL_DIG=9 -prefs compiler.c.extra_flags=-Werror"
    )
    places = ["-build-path", tmp_path / "build", library / "examples/Sensor/Sensor.ino"]
    assert "Sketch uses" in boards.run([*command.split(), *places], tmp_path)


def test_cmake_builds_it_and_names_that_are_code_stay_text(tmp_path):
    or_skip(boards.require, "cmake make gcc libc6-dev", "cmake", "make", "gcc")
    part = bundle().parts["a"]
    extra = [Channel(name, tuple(HOSTILE), hold_ticks=1) for name in HOSTILE]
    features = tuple(
        replace(it, name=name, lag_ticks=1)
        for it, name in zip(part.features, HOSTILE, strict=False)
    )
    export(
        with_part(bundle(), "a", channels=(*part.channels, *extra), features=features),
        "a",
        tmp_path / "thinwire",
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_subdirectory(thinwire)\n"
        "add_executable(app app.c)\ntarget_link_libraries(app thinwire)\n"
    )
    (tmp_path / "app.c").write_text(
        '#include <stdio.h>\n#include "thinwire.h"\nint main(void) {\n'
        'printf("%d %d %d %s", tw_flush(NULL), TW_CH_A_B_2, TW_CH_A_B_IS_UNKNOWN_2, '
        'TW_RECEIPTS_TOPIC("home")); }\n'
    )
    boards.run(["cmake", "-B", "build", "-DCMAKE_C_FLAGS=-Wall -Werror -trigraphs"], tmp_path)
    boards.run(["cmake", "--build", "build"], tmp_path)
    assert boards.run([tmp_path / "build/app"]) == "-1 10 9 simulated/home/a/r"


@pytest.mark.parametrize(
    "lacks", [{"compiler": "no-gcc"}, {"emulator": "no-qemu"}, {"libc": "no.a"}]
)
def test_a_tool_that_is_missing_is_named_with_its_packages(lacks, tmp_path, monkeypatch):
    monkeypatch.setitem(boards.TARGETS, "m0", boards.TARGETS["m0"]._replace(**lacks))
    with pytest.raises(NotInstalled, match=r"apt install gcc-arm-none-eabi libnewlib"):
        boards.build(tmp_path, "m0")


def test_a_node_that_answers_is_refused(tmp_path):
    alone = {"devices": {"a": {"channels": ["*_*"]}}, "offload": "never"}
    pipeline = simulated_pipeline(target="load") | alone
    with pytest.raises(UserError, match=r"answers for its site.*without `offload`"):
        export(split(pipeline, sensors.model("trees"), sensors.rows()), "a", tmp_path)


def test_the_flash_that_export_prints_holds_for_lorawan_too(tmp_path):
    facts = export(bundle(), "a", tmp_path / "a", lorawan=True)
    code = or_skip(boards.build, tmp_path / "a", "m0").flash_bytes() - facts["data_bytes"]
    assert code <= facts["code_bytes"] <= 1.2 * code


def test_a_child_of_a_gateway_gets_the_topic_of_its_link(tmp_path):
    export(sensors.bundle(parents={"b": "a"}), "b", tmp_path)
    assert '"simulated/" site "/b/to/a"' in (tmp_path / "src/thinwire_model.h").read_text()


def test_exporting_again_replaces_the_library_and_nothing_else(tmp_path):
    export(bundle(), "a", tmp_path)
    (mine := tmp_path / "src/main.c").write_text("mine")
    written = export(sensors.bundle(kind="linear"), "a", tmp_path)["files"]
    found = {str(it.relative_to(tmp_path)) for it in tmp_path.rglob("*") if it.is_file()}
    assert found == {*written, "src/main.c"}
    (tmp_path / "src/thinwire_model.h").unlink()
    with pytest.raises(UserError, match=r"has a .* that `export` did not write"):
        export(bundle(), "a", tmp_path)
    with pytest.raises(UserError, match="is a file"):
        export(bundle(), "a", mine)
    assert mine.read_text() == "mine"


def network(**settings):
    return train(tiny.pipeline(), tiny.rows(600), **tiny.TINY | {"epochs": 1} | settings)


def banded():
    band = Feature("a_hum", "a_current", "band", 50, band_hz=(1, 3))
    return with_part(bundle(), "a", features=(band, *bundle().parts["a"].features[1:]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(model="mlp"), "network in floats.*--model mlp --int8"),
        (lambda: network(model="conv", int8=True), "only network.*--model mlp --int8"),
        (banded, '"a_hum" exactly.*without `band`'),
        (lambda: sensors.bundle(parents={"b": "a"}), "gateway of b.*export its children"),
        (lambda: with_part(bundle(), "a", encoder=None), "none of its channels"),
    ],
)
def test_what_cannot_match_python_is_refused_with_the_way_out(make, message, tmp_path):
    with pytest.raises(UserError, match=f'cannot export "a": .*{message}'):
        export(make(), "a", tmp_path)
    assert not list(Path(tmp_path).iterdir())
