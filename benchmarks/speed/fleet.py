"""10,000 sites of five devices, each sending a 25-tick frame every 30 s, for five minutes.

The cost of a frame is set against that for 100 sites that send as many frames a second. Devices
share a few MQTT connections, so this tries the bridge and the cloud, not the broker's sockets.
"""

from collections.abc import Iterator

from benchmarks import workload
from benchmarks.rates import kafka_at, options, running, tell
from benchmarks.verdict import Figure, conclude
from thinwire.infra.servers.mosquitto import Mosquitto

SITES, FEW_SITES = 10_000, 100
PERIOD_S = 30
RATE = SITES * workload.FRAME_TICKS / PERIOD_S


def figures(mqtt: str, kafka: str, seconds: float) -> Iterator[Figure]:
    seconds, costs = max(seconds, PERIOD_S), []
    for sites, lasting_s in ((FEW_SITES, seconds / 10), (SITES, seconds)):
        with running("thinwire", mqtt, kafka) as rig:
            stage = tell(f"{sites:,} sites", rig.run(rig.schedule(sites, RATE, lasting_s)))
        costs.append(stage.cores["cloud"] * stage.seconds / stage.frames)
        for job in ("bridge", "cloud"):
            cost_s = stage.cores[job] * stage.seconds / stage.frames
            yield Figure(f"{job}, {sites:,} sites", cost_s * 1e6, "us a frame")
    yield Figure("lost", stage.unsent + stage.lost, "predictions", at_most=0)
    # The readings' own 30 s in the frame would hide a slow cloud from the p99 of their latency.
    yield Figure("p99 added latency", stage.added_latency_s["p99"], "s", at_most=1)
    yield Figure("the cloud's peak memory", stage.peak_bytes["cloud"] / 1e6, "MB", at_most=1000)
    yield Figure(f"cost of a frame over {FEW_SITES} sites'", costs[1] / costs[0], "times", None, 2)


if __name__ == "__main__":
    given = options(__doc__, seconds=300).parse_args()
    with Mosquitto() as mosquitto, kafka_at(given.kafka) as kafka:
        found = list(figures(mosquitto.url, kafka, given.seconds))
    conclude(found)
