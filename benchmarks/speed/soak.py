"""Memory over twenty minutes of the reference workload, with one device dead throughout.

The dead device is a gateway's child, so every tick stays open at the gateway and in the cloud.
"""

import sys

from benchmarks import live, workload
from benchmarks.verdict import Figure, conclude
from thinwire.factoring.split import split

SITES = [f"site{number}" for number in range(8)]
STEP_NS = 40_000_000
DEAD = "left_arm"


def figures(minutes: float) -> list[Figure]:
    training, rows = workload.reference_rows()
    pipeline = workload.reference_pipeline()
    pipeline["recording"] = {"time": "timestamp", "site": "site"}
    for arm in ("right_arm", DEAD):
        pipeline["devices"][arm]["parent"] = "torso"
    bundle = split(pipeline, workload.reference_model(), training.rename({"subject": "site"}))

    with live.deployment(bundle) as start:
        sites = [part for site in SITES for part in ("--site", site)]
        nodes = [node for node in workload.DEVICES if node != DEAD]
        jobs = {node: start("edge", *sites, "--node", node, "--source", "-") for node in nodes}
        fed = [(jobs[node], rows[:20_000].select(f"^{node}_.*$")) for node in nodes]
        jobs |= {name: start(name) for name in ("bridge", "cloud")}
        samples = []
        for _ in range(10):
            live.feed(fed, SITES, STEP_NS, minutes * 6)
            samples.append({name: live.resident_mb(job) for name, job in jobs.items()})
            print(*(f"{name} {size:.1f}" for name, size in samples[-1].items()), sep="  ")
        lacking = live.summary_of(jobs["cloud"])["predictions_with_missing"]
    # The first fifth lets caches fill.
    early, late = samples[1], samples[-1]
    return [
        Figure("predictions that lacked the device", lacking, at_least=minutes * 1400 * len(SITES)),
        *(Figure(f"{name}, resident at the end", late[name], "MB") for name in late),
        *(Figure(f"{name}, growth", late[name] - early[name], "MB", at_most=5) for name in late),
    ]


if __name__ == "__main__":
    conclude(figures(float(sys.argv[1]) if sys.argv[1:] else 20))
