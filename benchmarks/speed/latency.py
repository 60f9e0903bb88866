"""The latency that is added to `max_delay`, at half of thinwire's highest rate.

It runs from when a frame was due to leave its device until its predictions are read from Kafka.
"""

import time
from collections.abc import Iterator

from benchmarks import workload
from benchmarks.rates import at_rate, kafka_at, options, probed_rate, running, tell
from benchmarks.speed.brokers import FIRST_RATES, LAST_RATE
from benchmarks.verdict import Figure, conclude
from thinwire.infra.servers.mosquitto import Mosquitto

TARGET_MS = 50
FRESH_S = 3600


def last_rate() -> float | None:
    """The rate that `brokers` found, if it has run within the hour."""
    path = workload.cache_file(LAST_RATE)
    fresh = path.exists() and time.time() - path.stat().st_mtime < FRESH_S
    return float(path.read_text()) if fresh else None


def figures(mqtt: str, kafka: str, highest: float | None, seconds: float) -> Iterator[Figure]:
    with running("thinwire", mqtt, kafka) as rig:
        rate = (highest or probed_rate("thinwire", rig, FIRST_RATES["thinwire"], seconds)) / 2
        ours = tell("thinwire", rig.run(at_rate(rig, rate, seconds)))
    with running("tuned", mqtt, kafka) as rig:
        tuned = tell("tuned", rig.run(at_rate(rig, rate, seconds / 4)))
    yield Figure("rate", rate, "predictions a second")
    yield Figure("lost", ours.unsent + ours.lost, at_most=0)
    yield Figure("p99 from the reading", ours.latency_s["p99"] * 1000, "ms")
    yield Figure("p99 of the generator's own lag", ours.generator_lag_s * 1000, "ms")
    yield Figure("p99 added by tuned", tuned.added_latency_s["p99"] * 1000, "ms")
    for name, added_s in ours.added_latency_s.items():
        target = TARGET_MS if name == "p99" else None
        yield Figure(f"{name} added", added_s * 1000, "ms", at_most=target)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--rate", type=float, default=last_rate(), help="what `brokers` found")
    given = parser.parse_args()
    with Mosquitto() as mosquitto, kafka_at(given.kafka) as kafka:
        found = list(figures(mosquitto.url, kafka, given.rate, given.seconds))
    conclude(found)
