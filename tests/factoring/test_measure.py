import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier

from thinwire.factoring.split import split_table
from thinwire.factoring.table import feature_table
from thinwire.operators.blocks import Evidence, Run
from thinwire.recordings.simulator import simulate, simulated_pipeline

DATA = simulate(sites=1, ticks=500)
X = DATA.to_pandas().filter(like="_")


def test_bytes_are_those_of_real_frames_and_silence_is_the_librarys():
    table = feature_table(simulated_pipeline(), DATA)
    model = DecisionTreeClassifier(random_state=0).fit(X, DATA["state"].to_list())
    bundle = split_table(table, model)
    report = bundle.cloud.report
    for node in bundle.inputs:
        first = int(table.ticks[0])
        run = Run(first, first + 500, node.partials(table.values), bytes([Evidence.PRESENT]))
        frames = node.frames.pack_block(run, np.arange(0, 501, 25))
        figures = report["nodes"][node.name]
        assert figures["bytes"]["payload"] == sum(map(len, frames)) / 500
        bits = sum(column["bits"] for column in figures["columns"])
        assert bits == pytest.approx(8 * figures["bytes"]["body"], abs=0.01)

        without = model.predict(X.assign(**dict.fromkeys(X.filter(regex=f"^{node.name}_"), np.nan)))
        assert report["silent"][node.name] == {
            "agreement": (without == model.predict(X)).mean(),
            "score": (without == DATA["state"].to_numpy()).mean(),
        }


def test_a_gateway_adds_sums_so_that_one_float_reaches_the_cloud():
    pipeline = simulated_pipeline(target="load")
    for name in ("b", "c"):
        pipeline["devices"][name]["parent"] = "a"
    model = Ridge().fit(X, DATA["load"])
    report = split_table(feature_table(pipeline, DATA), model).cloud.report
    assert (report["bytes"]["body"], report["bytes"]["float32"]) == (4, 4 * X.shape[1])
    filled = X.assign(**X.filter(regex="^c_").mean())
    change = np.sqrt(np.mean((model.predict(filled) - model.predict(X)) ** 2))
    assert report["silent"]["c"]["rmse"] == pytest.approx(change, rel=1e-4)
