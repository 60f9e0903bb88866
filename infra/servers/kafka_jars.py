"""Finds Java, and fetches Apache Kafka's jars with Maven into the user's cache."""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from thinwire.infra.servers.server import NotInstalled

POM = Path(__file__).with_name("kafka-pom.xml")
MIN_JAVA = 17
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_INSTALL = "Install: apt install default-jre-headless maven"

log = logging.getLogger(__name__)


def find_java() -> str:
    """Return the path of a Java that can run Kafka."""
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=f"{home}/bin")) or shutil.which("java")
    if not java:
        raise NotInstalled(f"Kafka needs Java {MIN_JAVA} or later, which is missing. {_INSTALL}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < MIN_JAVA:
        raise NotInstalled(f"Kafka needs Java {MIN_JAVA} or later; {java} is not. {_INSTALL}")
    return java


def fetch_jars() -> Path:
    """Return the folder of Kafka's jars, which are fetched the first time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinwire"
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    if jars.is_dir():
        return jars
    maven = shutil.which("mvn")
    if maven is None:
        raise NotInstalled(f"Kafka is fetched with Maven, which is missing. {_INSTALL}")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            log.warning("Fetching Apache Kafka into %s. This happens once.", jars)
            _run_maven(maven, Path(scratch)).rename(jars)
    return jars


def _run_maven(maven: str, scratch: Path) -> Path:
    shutil.copy(POM, scratch / "pom.xml")
    command = [maven, "-q", "-B", _COPY_GOAL, "-DoutputDirectory=jars"]
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if result.returncode:
        cause = (result.stdout + result.stderr).strip().partition("\n")[0]
        raise NotInstalled(f"Maven could not fetch Kafka. Check its network access: {cause}")
    return scratch / "jars"
