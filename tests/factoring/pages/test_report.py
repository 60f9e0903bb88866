from html.parser import HTMLParser

import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier

from thinwire.factoring.pages.report import write_report
from thinwire.factoring.split import split
from thinwire.factoring.train import train
from thinwire.operators.errors import UserError
from thinwire.recordings.simulator import simulate, simulated_pipeline

ROWS = simulate(ticks=600)
STEADY = ROWS.with_columns(late=(pl.int_range(pl.len()) >= 300).cast(int))


class Page(HTMLParser):
    def __init__(self, bundle, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        write_report(bundle, folder / "page.html")
        self.feed((folder / "page.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data + "\n"


def test_a_trained_bundle_shows_its_score_bytes_and_silent_devices(tmp_path):
    bundle = train(simulated_pipeline(), ROWS, model="tree")
    report, page = bundle.cloud.report, Page(bundle, tmp_path)
    scores = [report["training"]["test"], *report["training"]["silent"].values()]
    columns = [it["explain"] for node in report["nodes"].values() for it in node["columns"]]
    figures = [
        f"{report['bytes'][key]:.2f}" for key in ("wire", "payload", "mixed_radix", "float32")
    ]
    assert {*columns, *figures, *(f"{it:.1%}" for it in scores)} <= set(page.text.splitlines())


def test_a_score_comes_with_its_interval_or_gives_way_to_cannot_tell(tmp_path):
    bundle = train(simulated_pipeline(target=["late", "load"]), STEADY, model="tree")
    late, load = (it["training"] for it in bundle.cloud.report["targets"].values())
    text = Page(bundle, tmp_path).text
    assert "Accuracy of late\ncannot tell\n" in text
    assert f"late: {late['cautions']['cannot_tell']}" in text
    assert f"RMSE of load\n{load['test']:.4g}\n" in text
    assert f"load: RMSE has a 95% interval of {load['interval'][0]:.4g} to" in text


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    name = "a_<script src='x'>&amp;"
    rows = ROWS.drop("a_current", "a_temperature").rename({"a_vibration": name})
    page = Page(train(simulated_pipeline(target="load"), rows, model="tree"), tmp_path)
    assert name in page.text
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}


def test_without_a_target_a_silent_device_is_judged_by_the_predictions_that_change(tmp_path):
    channels = ROWS.select(pl.col("^[abc]_.*$")).to_pandas()
    model = DecisionTreeClassifier(max_depth=4, random_state=0).fit(channels, ROWS["state"])
    pipeline = simulated_pipeline(recording={"time": "time", "site": "site"})
    bundle = split(pipeline, model, ROWS.drop("state"))
    page = Page(bundle, tmp_path)
    assert "There is no score" in page.text
    for own in bundle.cloud.report["silent"].values():
        assert f"{1 - own['agreement']:.1%}" in page.text


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="there is no folder"):
        write_report("absent.tw", tmp_path / "absent" / "page.html")
