import random
import subprocess
import sys

import pytest

from tests import sensors
from thinwire.bundle.bundle import load_bundle
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "model.bundle"
    sensors.bundle(parents=sensors.STAR).save(path)
    return path


def test_a_saved_bundle_is_the_same_bundle(saved, tmp_path):
    made, loaded = sensors.bundle(parents=sensors.STAR), load_bundle(saved)
    assert loaded.id == made.id
    rows = sensors.rows()
    assert replay(loaded, rows).predictions.equals(replay(made, rows).predictions)
    loaded.save(tmp_path / "again.bundle")
    assert (tmp_path / "again.bundle").read_bytes() == saved.read_bytes()


def test_a_cut_or_altered_bundle_is_refused_by_name(saved, tmp_path):
    content, path, chance = saved.read_bytes(), tmp_path / "bad.bundle", random.Random(0)
    for at in [*range(48), *chance.sample(range(len(content)), 50), len(content) - 1]:
        altered = content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]
        for bad in (content[:at], altered, content + b"\0"):
            path.write_bytes(bad)
            with pytest.raises(UserError, match=r"bad\.bundle: this"):
                load_bundle(path)


def test_a_bundle_does_not_replace_another_kind_of_file(tmp_path):
    (path := tmp_path / "rows.csv").write_text("time,a\n")
    with pytest.raises(UserError, match="exists and is no bundle"):
        sensors.bundle().save(path)
    assert path.read_text() == "time,a\n"


def test_a_node_s_fingerprint_changes_with_its_encoder_and_not_with_timing():
    def fingerprint(**settings):
        return sensors.bundle(**settings).node("a").fingerprint

    assert fingerprint() == fingerprint(wait="1h") != fingerprint(kind="linear")


def test_a_device_loads_neither_the_head_nor_heavy_libraries(saved):
    script = (
        "import sys, thinwire.cli.edge, thinwire.flows.device, thinwire.flows.dry_run\n"
        "from thinwire.bundle.bundle import load_bundle\n"
        "load_bundle(sys.argv[1]).node('a').frames.unpack([b''])\n"
        "print(*{'numba', 'polars', 'xgboost', 'kafka', 'onnxruntime', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved]).strip() == b""
