import pytest

from thinwire.bundle.keys import Keys
from thinwire.bundle.recording_spec import parse_recording
from thinwire.operators.errors import UserError


@pytest.mark.parametrize("rate", [25, 25.0, "25Hz", "25 hz", "40ms"])
def test_a_rate_is_a_frequency_or_a_period(rate):
    assert parse_recording(Keys({"rate": rate}, "test")).rate == 25


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"timezone": "UTC"}, 'Did you mean "time_zone"'),
        ({"time_zone": "Europe/Berln"}, 'Did you mean "Europe/Berlin"'),
        ({"time_format": "DD/MM/YYYY"}, "time_format: expected a pattern"),
        ({"rate": "0s"}, "rate: expected"),
        ({"rate": 1, "time": "t"}, "either time or rate"),
        ({"channel": "entity_id"}, "value: missing"),
        ({"files": "{station}"}, "files: expected"),
        ({"files": "{site}", "site": "home"}, "already comes from a column"),
        ({"separator": "tab"}, "separator: expected one character"),
        ({"header": -1}, "header: expected a row number"),
        ({"missing": [[1]]}, "missing: expected a list"),
    ],
)
def test_a_wrong_key_is_refused_with_the_fix(values, message):
    with pytest.raises(UserError, match=message):
        parse_recording(Keys(values, "test"))
