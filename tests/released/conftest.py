import subprocess

import pytest

from tests.released.release import COMMIT, PINNED, released_environment, unpack


@pytest.fixture
def pinned(tmp_path):
    """A fresh copy of the files that the released commit wrote."""
    return unpack(PINNED.read_bytes(), tmp_path / "pinned")


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment variables with which a process runs the released commit."""
    try:
        return released_environment(tmp_path_factory.mktemp("released"))
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"The released code is missing. Clone with git, back to commit {COMMIT}.")
