import re
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from sklearn.covariance import EllipticEnvelope
from sklearn.linear_model import LogisticRegression

from tests import sensors
from thinwire import UserError, replay, split
from thinwire.flows.replay_steps.outline import MOST_DRAWN, Sent, Slices
from thinwire.recordings.simulator import simulated_pipeline

ODD = '<b>"x"</b>&'


def drawn(bundle, rows, folder, **settings):
    done = replay(bundle, rows, report=folder / "run.html", **settings)
    text = (folder / "run.html").read_text()
    assert not re.search(r"\b(nan|inf)\b|https?:", text)
    return done, ElementTree.fromstring(text[text.index("<body>") : text.index("</html>")])


def texts(body, path):
    return ["".join(it.itertext()) for it in body.iterfind(f".//{path}")]


def test_the_page_has_the_replay_s_figures_and_each_site_s_charts(tmp_path):
    early = pl.int_range(pl.len()) < 400
    rows = sensors.rows().with_columns(pl.when(~early).then(pl.col(sensors.channels("b"))))
    rules = {"alerts": {"high": {"above": 0.25, "clear_below": 0.125}}}
    done, body = drawn(sensors.bundle(), rows, tmp_path, alerts=rules)
    summary = done.summary
    assert dict(zip(texts(body, "dt"), texts(body, "dd"), strict=True)) == {
        "predictions": "1,200",
        "rmse": f"{summary['score']['value']:.4g}",
        "alert onsets": str(done.alerts.filter(state="firing").height),
        "lacked input": "33.33%",
        "wire bytes each": f"{summary['wire_bytes'] / 1200:.1f}",
    }
    assert texts(body, "section[2]//figcaption") == [
        "Alerts",
        "prediction",
        "Missing",
        "Wire bytes a second",
    ]
    assert {"target", "high: above 0.25", "high: clears below 0.125"} < set(texts(body, "li"))
    assert {"device b", "quiet_device b"} < set(texts(body, "div"))


def test_names_of_sites_and_classes_stay_text(tmp_path):
    rows = sensors.rows().with_columns(pl.col("site", "state").cast(pl.String) + ODD)
    features = rows.select(sensors.channels()).to_pandas()
    model = LogisticRegression(max_iter=1000).fit(features, rows["state"])
    _, body = drawn(split(simulated_pipeline(target="state"), model, rows), rows, tmp_path)
    assert not texts(body, "b")
    assert set(rows["site"]) < set(texts(body, "h2"))
    assert {*rows["state"], "wrong"} < set(texts(body, "div"))


def test_a_detector_shows_its_threshold_and_a_fleet_only_its_first_sites(tmp_path):
    features = sensors.rows().select(sensors.channels()).to_pandas()
    bundle = split(simulated_pipeline(target=[]), EllipticEnvelope().fit(features), sensors.rows())
    _, body = drawn(bundle, sensors.rows(sites=MOST_DRAWN + 2, ticks=1), tmp_path)
    assert len(texts(body, "tbody/tr")) == MOST_DRAWN + 2
    assert texts(body, "li").count(f"threshold {bundle.cloud.output.boundary:.4g}") == MOST_DRAWN


def test_one_odd_tick_in_a_million_keeps_its_place_and_height():
    slices, values = Slices(0, 10**6, 1, 600), np.zeros(10**6)
    values[750_000] = 9
    slices.add("x", np.arange(10**6), values)
    _, _, highs = slices.ranges("x")
    assert (len(highs), highs.argmax(), highs.max()) == (600, 449, 9)


def test_the_bytes_over_time_add_up_to_the_wire():
    sent = Sent()
    for start in range(0, 100_000, 10):
        sent.add(start, start + 10, 1, 10 if start < 50_000 else 30)
    halves = sent.between(np.array([0.0, 50_000, 100_000]), 300_000)
    assert halves.sum() == pytest.approx(300_000)
    assert halves == pytest.approx([100_000, 200_000], rel=0.01)


def test_a_page_that_cannot_be_written_is_refused_before_the_replay(tmp_path):
    for path, message in (
        (tmp_path / "rows.csv", "ends in .html"),
        (tmp_path / "no/a.html", "no folder"),
    ):
        with pytest.raises(UserError, match=message):
            replay(sensors.bundle(), "absent.csv", report=path)
