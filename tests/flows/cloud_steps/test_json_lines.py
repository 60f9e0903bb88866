import io
import json
from datetime import datetime
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from tests import sensors
from thinwire.factoring.split import split
from thinwire.factoring.train import train
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.join import Ready
from thinwire.flows.cloud_steps.json_lines import json_lines
from thinwire.flows.cloud_steps.predict import predict, to_table
from thinwire.flows.cloud_steps.write import GrowingFile
from thinwire.operators.blocks import Run
from thinwire.operators.errors import UserError
from thinwire.operators.join.join import Joined
from thinwire.recordings.writer import write_text


def test_a_file_that_holds_something_else_is_not_added_to(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2")
    with pytest.raises(UserError, match="holds no predictions"):
        GrowingFile(path)
    assert path.read_text() == "a,b\n1,2"


def classifier(model):
    rows = sensors.rows().with_columns(pl.col("state") + ', "odd"\n\\ ü')
    fitted = model.fit(rows.select(sensors.channels()).to_pandas(), rows["state"].to_numpy())
    return split(sensors.simulated_pipeline(), fitted, rows)


@pytest.mark.parametrize(
    "make",
    [
        sensors.bundle,
        lambda: classifier(LogisticRegression(max_iter=500)),
        lambda: classifier(RidgeClassifier()),
        lambda: classifier(IsolationForest(n_estimators=3)),
        lambda: train(
            sensors.simulated_pipeline(recording={"site": "site"}),
            sensors.rows(),
            model="anomaly",
        ),
    ],
)
def test_the_lines_hold_what_the_table_does_whatever_the_names(make):
    bundle = make()
    features = [it for part in bundle.parts.values() for it in part.features]
    values = {it.name: sensors.rows()[it.channel].to_numpy()[:30] for it in features}
    joined = [
        Joined(site, start, start + 30, runs)
        for site, start, known in [('a,"b"}\n', -10, (3, 3, 3)), ("ü", 45 * 10**9, (3, 1, 0))]
        for runs in [
            [
                Run(start, start + 30, node.partials(values), bytes([evidence]))
                for node, evidence in zip(bundle.inputs, known, strict=True)
            ]
        ]
    ]
    lacking = np.random.default_rng(0).random((len(bundle.inputs[0].channels), 30)) < 0.3
    joined[1].runs[0] = joined[1].runs[0]._replace(lacking=lacking)
    (predictions,) = predict(Catalogue(bundle), 99, [Ready((2, bundle.id), joined, [])])
    write_text(to_table(predictions), table := io.BytesIO(), ".jsonl")
    text, borders = json_lines(predictions)

    def read(line):
        row = json.loads(bytes(line))
        return list((row | {"time": datetime.fromisoformat(row["time"])}).items())

    lines = [text[start + 1 : end] for start, end in pairwise(borders)]
    assert list(map(read, lines)) == list(map(read, table.getvalue().splitlines()))
