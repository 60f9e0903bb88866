from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from tests.recordings.reading import ns, opened, rows, saved
from thinwire.operators.errors import UserError

INSTANT = ns("2024-03-13 15:04:00")


def times(cells, step_ns=None, **keys):
    frame = pl.DataFrame({"time": cells}).with_row_index("x")
    by_row = sorted(rows(opened(frame, step_ns, **keys), "x"), key=lambda row: row[2])
    return [row[1] for row in by_row]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-13T15:04:00Z",
        "2024-03-13 16:04:00.000+01:00",
        "2024-03-13 10:04:00 -0500",
        "2024-03-13 15:04:00,000 UTC",
        "2024/3/13 15:04",
        "13.03.2024 15:04",
        "13/03/2024, 15:04:00",
        "3/13/24 3:04 PM",
        "13-Mar-2024 15:04",
        "March 13, 2024 3:04pm",
        "Wed, 13 Mar 2024 15:04:00 GMT",
        "20240313T150400",
        20240313150400,
        *(INSTANT // 1000**power for power in range(4)),
        *(str(INSTANT // 1000**power) for power in range(4)),
        INSTANT / 1e9,
    ],
)
def test_one_instant_reads_the_same_in_every_spelling(cell):
    assert times([cell]) == [INSTANT]


def test_spellings_may_differ_from_row_to_row():
    cells = ["2024-03-13", "2024-03-13 15:04", "2024-03-13T15:04:00.25", "13.03.24 15:04"]
    assert times(cells) == [ns("2024-03-13"), INSTANT, INSTANT + 250_000_000, INSTANT]


def test_epoch_numbers_keep_their_fractions():
    assert times([1710342240.04, 1710342240.123456]) == [INSTANT + 40_000_000, INSTANT + 123456000]
    assert times([str(INSTANT + 1)]) == [INSTANT + 1]


def test_the_step_tells_the_unit_of_elapsed_times():
    assert times([0, 40, 80], step_ns=40_000_000) == [0, 40_000_000, 80_000_000]
    assert times([45364.5, 45364.75], step_ns=6 * 3600 * 10**9)[0] == ns("2024-03-13 12:00")
    with pytest.raises(UserError, match=r"recording\.time_format"):
        times([0, 40, 80])


@pytest.mark.parametrize(
    "text",
    [
        "x,Date,Time\n1,2024/03/13,15:00:00\n",
        "x,year,month,day,hour\n1,2024,3,13,15\n",
        "x,Zeit\n1,13.03.2024 15:00\n",
    ],
)
def test_time_columns_are_found(tmp_path, text):
    assert rows(opened(saved(tmp_path, text))) == [("default", ns("2024-03-13 15:00"), 1)]


def test_typed_dates_and_times_of_day_are_joined():
    moment = datetime(2024, 3, 13, 15, 4, 0, 250_000)
    for day in (moment.date(), datetime(2024, 3, 13)):
        frame = pl.DataFrame({"day": [day], "clock": [moment.time()], "x": [1]})
        assert rows(opened(frame))[0][1] == INSTANT + 250_000_000


def test_a_table_with_no_times_asks_for_a_rate():
    with pytest.raises(UserError, match=r"recording\.time.*recording\.rate"):
        opened(pl.DataFrame({"x": [1.5], "T": [20.5]}))


def test_any_row_settles_which_part_is_the_day():
    assert times(["03/04/2024", "13/04/2024"])[0] == ns("2024-04-03")
    assert times(["03/04/2024", "03/13/2024"])[0] == ns("2024-03-04")
    frames = [pl.DataFrame({"time": [day], "x": [1]}) for day in ("03/04/2024", "03/13/2024")]
    assert rows(opened(frames))[0][1] == ns("2024-03-04")


@pytest.mark.parametrize("cells", [["03/04/2024", "04/04/2024"], ["17/12/22", "17/12/23"]])
def test_dates_that_no_row_settles_ask_for_the_format(cells):
    with pytest.raises(UserError, match=r'recording\.time_format to "%d/%m/%[Yy]" or "%m/%d/'):
        times(cells)


def test_a_stated_format_is_used():
    assert times(["03/04/2024"], time_format="%m/%d/%Y") == [ns("2024-03-04")]
    with pytest.raises(UserError, match=r'row 1 \("03/04/2024"\).*recording\.time_format'):
        times(["03/04/2024"], time_format="%Y-%m-%d")


def test_a_year_out_of_range_is_set_aside_and_does_not_wrap():
    assert times(["2024-03-13 15:04", "9999-12-31 00:00"]) == [INSTANT]


@pytest.mark.parametrize("minutes", [10, 30, 60])
@pytest.mark.parametrize("order", [1, -1])
def test_local_times_pass_through_the_repeated_hour(minutes, order):
    start = datetime(2024, 10, 26, 22, tzinfo=UTC)
    instants = [start + timedelta(minutes=at) for at in range(0, 360, minutes)][::order]
    local = [f"{instant.astimezone(ZoneInfo('Europe/Berlin')):%F %R}" for instant in instants]
    assert times(local, time_zone="Europe/Berlin") == [ns(str(instant)) for instant in instants]


def test_a_local_time_that_stays_ambiguous_is_counted():
    frame = pl.DataFrame({"time": ["2024-10-27 01:30", "2024-10-27 02:30"], "x": [1, 2]})
    assert opened(frame, time_zone="Europe/Berlin").statistics().set_aside == {
        "local time that a change of clocks skips or repeats": 1
    }


def test_local_time_meets_a_device_on_utc(tmp_path):
    local = saved(tmp_path, "time,a\n2024-03-13 16:04,1\n", "local.csv")
    zoned = saved(tmp_path, "time,b\n2024-03-13T15:04:00Z,2\n", "zoned.csv")
    bare = saved(tmp_path, "time,b\n2024-03-13 15:04,2\n", "bare.csv")
    with pytest.raises(UserError, match=r"local\.csv.*recording\.time_zone"):
        opened([local, zoned])
    expected = [("default", INSTANT, 1, 2)]
    assert rows(opened([local, zoned], time_zone="Europe/Berlin")) == expected
    zones = {"local*": "Europe/Berlin", "*": "UTC"}
    assert rows(opened([local, bare], time_zone=zones)) == expected
