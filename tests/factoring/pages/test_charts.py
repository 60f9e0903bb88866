from xml.etree import ElementTree

import numpy as np
import pytest

from thinwire.factoring.pages.charts import Axis, Chart, Point, Series

SVG = "{http://www.w3.org/2000/svg}"


def drawn(values, log):
    """Return the percent at which each value is drawn, and that of each label across."""
    points = [Point(value, 1, "here") for value in values]
    picture = Chart("t", Axis("x", log), Axis("y"), [Series("s", points)]).picture()
    plot = ElementTree.fromstring(picture).find(f"{SVG}svg")
    labels = {
        float(text.text.replace(",", "")): float(text.get("x")[:-1])
        for text in plot.findall(f"{SVG}text[@x]")
    }
    return [float(marker.get("x")[:-1]) for marker in plot.findall(f"{SVG}svg")], labels


@pytest.mark.parametrize("log", [False, True])
def test_points_lie_where_the_labels_say(log):
    random, flat = np.random.default_rng(0), np.log if log else np.asarray
    for _ in range(100):
        values = 10 ** (random.uniform(-3, 4) + random.uniform(0, 10 ** random.uniform(-2, 1), 5))
        places, labels = drawn(values.tolist(), log)
        assert 2 <= len(labels) <= 7
        assert all(0 <= place <= 100 for place in [*places, *labels.values()])
        line = np.polyfit(flat(list(labels)), list(labels.values()), 1)
        np.testing.assert_allclose(np.polyval(line, flat(values)), places, atol=0.2)


@pytest.mark.parametrize(
    ("values", "count"), [([], 0), ([3], 1), ([0, -1, np.nan, np.inf, 2, 2], 2)]
)
def test_a_log_axis_draws_only_the_values_that_it_can_hold(values, count):
    assert drawn(values, log=True)[0] == [50] * count


def test_names_stay_text():
    name = '</text><script a="b">&'
    picture = Chart(name, Axis(name), Axis(name), [Series(name, [Point(1, 1, name)])]).picture()
    texts = [element.text for element in ElementTree.fromstring(picture).iter()]
    assert texts.count(name) == 6
