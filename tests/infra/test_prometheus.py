import re
import shutil
import subprocess
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
RULES = TOP / "infra/prometheus/thinwire.rules.yml"


@pytest.mark.parametrize(
    "words",
    [
        ("check", "rules", RULES),
        ("test", "rules", Path(__file__).with_name("prometheus_cases.yml")),
    ],
)
def test_promtool_accepts_the_rules_and_they_fire_when_they_should(words):
    if not shutil.which("promtool"):
        pytest.skip("promtool is missing. Install it: apt install prometheus")
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_use_only_metrics_that_the_manual_lists():
    manual = "".join(it.read_text() for it in (TOP / "docs").rglob("operations.md"))
    used = set(re.findall(r"thinwire_(?:edge|cloud|\(\S+?\))_(\w+)", RULES.read_text()))
    assert len(used) > 5
    assert not [name for name in used if f"`{name}" not in manual]
