import json

import pytest

from tests.infra.enrolled import read_environment_file
from thinwire.cli.main import main


@pytest.fixture
def enrol(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.toml").write_text('name = "p"\nstep = "1s"\n[devices.n]\nchannels = ["x"]')

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(["enrol", "p.toml", "-o", "fleet", "--json", *arguments])
        printed = capsys.readouterr()
        return printed.err if exited.value.code else json.loads(printed.out)

    return run


def test_later_runs_remember_the_brokers_settings(enrol, tmp_path):
    (tmp_path / "sites.txt").write_text("a\nb\n")
    first = enrol("--sites", "sites.txt", "--host", "h.example", "--port", "1", "--certificates")
    assert (first["sites"], first["issued"]) == (2, 5)
    second = enrol("--site", "living room", "--revoke", "a")
    assert second == first | {"issued": 1, "kept": 4, "revoked": 1}
    issued = read_environment_file(tmp_path / "fleet/sites/living%20room/n.env")
    assert issued["THINWIRE_MQTT"] == "mqtts://h.example:1"
    assert issued["THINWIRE_SITE"] == "living room"
    assert "THINWIRE_MQTT_CERT" in issued


def test_a_first_run_needs_a_site(enrol):
    assert "Give --site NAME or --sites FILE" in enrol()
