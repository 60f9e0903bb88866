"""What a tree model's device costs at 400 readings a second of 17 channels, on real brokers."""

import time

import xgboost

from benchmarks import live, pamap2
from benchmarks.verdict import Figure, conclude
from thinwire.factoring.split import split

STEP_NS = 2_500_000
SECONDS = 30


def figures() -> list[Figure]:
    rows = pamap2.rows(STEP_NS)
    hand = rows.select("^hand_.*$")
    # Fitted to the hand alone, and to a target that it cannot learn, it uses every channel finely.
    model = xgboost.XGBRegressor(n_estimators=200, max_depth=6)
    model.fit(hand.to_pandas(), rows["ankle_acc16_x"].fill_nan(0).fill_null(0).to_numpy())
    bundle = split(pamap2.pipeline(STEP_NS), model, rows)
    assert len(bundle.parts["hand"].features) == hand.width == 17

    with live.deployment(bundle) as start:
        start("bridge")
        device = start("edge", "--site", "s", "--node", "hand", "--source", "-")
        live.feed([(device, hand)], ["s"], STEP_NS, 5)
        cpu_s, began_s = live.cpu_s(device), time.monotonic()
        live.feed([(device, hand)], ["s"], STEP_NS, SECONDS)
        share = (live.cpu_s(device) - cpu_s) / (time.monotonic() - began_s)
        peak_mb = live.resident_mb(device, "VmHWM")
        time.sleep(0.5)
        summary = live.summary_of(device)
    return [
        Figure("readings taken", summary["readings"], at_least=400 * (SECONDS + 5)),
        Figure("readings set aside", sum(summary["set_aside"].values()), at_most=0),
        Figure("frames confirmed", summary["frames_confirmed"], at_least=SECONDS - 10),
        Figure("peak resident memory", peak_mb, "MB", at_most=80),
        Figure("CPU", 100 * share, "% of a core", at_most=10),
    ]


if __name__ == "__main__":
    conclude(figures())
