import gzip
import json
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.recordings.reading import ns, opened, rows, saved
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings import recording as recording_module
from thinwire.recordings.ordering import spool, to_blocks
from thinwire.recordings.simulator import simulate
from thinwire.recordings.tables import table, text_tables

FIRST, SECOND, THIRD = (f"2024-03-13 10:00:0{second}" for second in range(3))
CLEAN = f"time,temp,wind\n{FIRST},12.5,NNW\n{SECOND},,S\n{THIRD},1234.25,NNW\n"
EXPECTED = [
    ("default", ns(FIRST), 12.5, "NNW"),
    ("default", ns(SECOND), None, "S"),
    ("default", ns(THIRD), 1234.25, "NNW"),
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(table, "CHUNK_ROWS", 37)
    monkeypatch.setattr(text_tables, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(to_blocks, "BLOCK_ROWS", 11)
    monkeypatch.setattr(recording_module, "sort", partial(spool.sort, memory_bytes=6000))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("time,temp,wind", " TIME , Temp , Wind"),
        CLEAN.replace("1234.25", '"1,234.25"'),
        CLEAN.replace("13 10", "13T10").replace(",,", ",NA,").replace(",", "   "),
        CLEAN.replace("wind\n", "wind\n,degC,\n"),
        CLEAN + "time,temp,wind\nTotal,1246.75,\n",
        "Logger export,,\nExported,2024-03-14,\n\n" + CLEAN,
        "\ufeffHall 3, north\n\n" + SEMICOLONS,
        "2024 survey\n" + CLEAN,
        "# logger 7, hall, north\n" + CLEAN,
        "# " + CLEAN,
        "sep=;\n" + SEMICOLONS.replace("1234", "1.234"),
        SEMICOLONS.replace("12,5", "12,5 °C").replace(",25", ",25 °C"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert rows(opened(saved(tmp_path, text)), "temp", "wind") == EXPECTED


def test_every_container_gives_the_same_rows(tmp_path):
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    frame.write_parquet(tmp_path / "log[1].parquet")
    frame.write_ndjson(tmp_path / "log.jsonl")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    in_pandas = frame.to_pandas()
    local = in_pandas.set_index("time").tz_localize("UTC").tz_convert("Asia/Tokyo")
    nullable = in_pandas.astype({"temp": "Float64", "wind": "category"})
    for source in [*tmp_path.iterdir(), frame, in_pandas, local, nullable, [frame[2:], frame[:2]]]:
        assert rows(opened(source)) == EXPECTED


def test_json_lines_may_nest_and_differ_from_line_to_line(tmp_path):
    lines = [
        {"time": FIRST, "ENERGY": {"Power": 5}},
        {"time": SECOND, "ENERGY": {"Power": float("nan")}, "open": True},
        {"time": THIRD, "ENERGY": {"Power": "unavailable"}, "open": False},
    ]
    recording = opened(saved(tmp_path, "\n".join(map(json.dumps, lines))))
    values = [row[2:] for row in rows(recording, "ENERGY.Power", "open")]
    assert values == [(5, None), (None, 1), ("gone", 0)]


def test_text_parses_to_the_same_float_as_in_python(tmp_path):
    generator = np.random.default_rng(0)
    numbers = generator.normal(size=3000) * 10.0 ** generator.integers(-300, 300, 3000)
    texts = [f"{number:.{digits % 25}e}" for digits, number in enumerate(numbers)]
    path = saved(tmp_path, "\n".join(["x", *texts]))
    assert [row[2] for row in rows(opened(path, rate=1))] == list(map(float, texts))


def test_markers_are_missing_and_only_some_end_a_hold(tmp_path):
    cells = ["ON", "off", "unavailable", "Unknown", "nan", "null", "NA", "", "-200.0", "err", "3"]
    path = saved(tmp_path, "n,x\n" + "".join(f"0,{cell}\n" for cell in cells))
    values = [row[2] for row in rows(opened(path, rate=1, missing=[-200, "ERR"]), "x")]
    assert values == [1, 0, "gone", "gone", None, None, None, None, "gone", "gone", 3]


def test_a_marker_matches_in_a_float32_column():
    frame = pl.DataFrame({"x": [-999.9, 0.1]}, schema={"x": pl.Float32})
    recording = opened(frame, rate=1, missing=-999.9)
    assert recording.float32 == {"x"}
    assert [row[2] for row in rows(recording)] == ["gone", float(np.float32(0.1))]


def test_text_is_coded_by_the_channels_categories():
    frame = pl.DataFrame({"wind": ["S", " NNW", "E", None, "NA"], "gear": [2.0, 1, 7, None, 1]})
    channels = [Channel("WIND", ("NNW", "S")), Channel("gear", ("1", "2"))]
    (block,) = opened(frame, rate=1).blocks(channels)
    assert block.channels == ("WIND", "gear")
    np.testing.assert_array_equal(block.values, [[1, 0, 2, np.nan, np.nan], [1, 0, 2, np.nan, 0]])


def test_a_targets_classes_keep_their_names():
    frame = pl.DataFrame({"door": ["on", "off"], "y": ["on", "off"], "fault": ["none", "worn"]})
    recording = opened(
        frame.with_columns(code=pl.Series(["01", "2"])), rate=1, target="y", text="code"
    )
    assert list(map(recording.categories, recording.columns)) == [
        None,
        ("off", "on"),
        ("none", "worn"),
        ("01", "2"),
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "#DIV/0!"], r'row 4, column "x": expected a number, got "#DIV/0!".*missing'),
        (["900 W", "950 W", "1.2 kW"], r'row 4, column "x": expected numbers in "W".*1\.2 kW'),
        (["900", "950", "1.2k"], r'row 4, column "x": expected numbers with no unit|row 2'),
        (["1", '"1,234"'], r"row 3.*recording\.decimal"),
        (["1", "2,5"], r"row 3: expected 2 cells, got more"),
    ],
)
def test_an_unclear_cell_is_refused_with_its_row_and_the_fix(tmp_path, cells, message):
    path = saved(tmp_path, "n,x\n" + "".join(f"0,{cell}\n" for cell in cells))
    with pytest.raises(UserError, match=message):
        rows(opened(path, rate=1), "x")


@pytest.mark.parametrize(("decimal", "expected"), [(",", [1.234, 1234]), (".", [1234, 1.234])])
def test_the_decimal_key_settles_thousands(tmp_path, decimal, expected):
    path = saved(tmp_path, "n;x\n0;1,234\n0;1.234\n")
    assert [row[2] for row in rows(opened(path, rate=1, decimal=decimal), "x")] == expected


def test_junk_in_a_column_that_nobody_asks_for_is_no_error(tmp_path):
    path = saved(tmp_path, f'time,x,note\n{FIRST},1,2\n{SECOND},2,5" pipe\n{THIRD},3,4\n')
    assert [row[2] for row in rows(opened(path), "x")] == [1, 2, 3]
    mixed = pd.DataFrame({"x": [1, 2], "note": [{"a": 1}, 5]})
    assert [row[2] for row in rows(opened(mixed, rate=1), "x")] == [1, 2]


def test_a_missing_column_is_refused_with_the_nearest_name(tmp_path):
    path = saved(tmp_path, CLEAN)
    with pytest.raises(UserError, match=r'no column "tmp"\. Did you mean "temp"'):
        opened(path).blocks([Channel("tmp")])
    with pytest.raises(UserError, match=r'recording\.time names. Did you mean "time"'):
        opened(path, time="tiem")


def test_letter_case_matters_only_where_it_tells_columns_apart():
    recording = opened(pl.DataFrame({"ab": [1], "AB": [2], "c": [3]}), rate=1)
    assert list(map(recording.find, ["ab", "AB", "Ab", " C "])) == ["ab", "AB", None, "c"]


@pytest.mark.parametrize(
    "content",
    [b"", b"time,x\n", b"PAR1 cut short", b"time,x\n1,\x81\n", b"[{}]", b'{"a":1}\n{', b"\0\1"],
)
def test_an_unreadable_file_is_a_user_error_that_names_it(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(UserError, match="log: "):
        opened(tmp_path / "log")


def test_rows_that_cannot_be_placed_are_counted_by_cause(tmp_path):
    text = f"time,site,x\n{FIRST},a,1\n,a,2\n\nsoon,a,3\n{SECOND},,4\n"
    recording = opened(saved(tmp_path, text), site="site")
    assert recording.statistics().set_aside == {"no time": 1, "unreadable time": 1, "no site": 1}
    assert rows(recording) == [("a", ns(FIRST), 1)]


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("seed", range(2))
def test_unsorted_rows_come_in_site_and_time_order_and_repeats_in_file_order(tmp_path, seed):
    pick = random.Random(seed)
    given = [(pick.choice([1, 2, 10]), pick.randrange(40), index) for index in range(400)]
    frame = pl.DataFrame(given, schema=["site", "time", "x"], orient="row")
    frame.with_columns(note=pl.lit('two\n"lines"')).write_csv(tmp_path / "log.csv")
    for source in (frame, tmp_path / "log.csv"):
        recording = opened(source, site="site", time_format="ns")
        assert rows(recording, "x") == [(str(site), *rest) for site, *rest in sorted(given)]


@pytest.mark.usefixtures("tiny_chunks")
def test_long_tables_and_files_by_device_give_the_wide_rows(tmp_path):
    wide = simulate(ticks=40, devices=2, channels=2).drop("load")
    expected = rows(opened(wide, site="site"))
    columns = wide.columns[2:]
    long = wide.unpivot(index=["time", "site"]).sample(fraction=1, shuffle=True, seed=0)
    long.write_csv(tmp_path / "long.csv")
    by_device = [
        wide.select("time", "site", "state", pl.col(f"^{name}_.*$").name.map(lambda n: n[2:]))
        for name in "ab"
    ]
    for name, frame in zip("ab", by_device, strict=True):
        frame.write_csv(tmp_path / f"log_{name}_2024.csv")
    stacked = pl.concat(
        f.with_columns(unit=pl.lit(n)) for n, f in zip("ab", by_device, strict=True)
    )
    for recording in [
        opened(tmp_path / "long.csv", site="site", channel="variable", value="value"),
        opened(sorted(tmp_path.glob("log_*")), site="site", target="state", files="log_{device}_*"),
        opened(stacked, site="site", target="state", device="unit"),
        opened([wide.select("time", "site", name) for name in columns], site="site"),
    ]:
        assert rows(recording, *columns) == expected
        assert recording.rows == wide.height


def late(tmp_path, cells, **keys):
    """Open a column that holds plain numbers for longer than the sample and many chunks."""
    lines = [f"{n},{cell}" for n, cell in enumerate(["007"] * 2100 + cells)]
    return opened(saved(tmp_path, "\n".join(["n,x", *lines])), rate=1, **keys)


def test_a_column_that_begins_as_plain_numbers_may_go_on_as_anything(tmp_path, tiny_chunks):
    found = rows(late(tmp_path, ["NA", "offline", " 2.5 ", "on"] + ["3"] * 900), "x")
    assert [row[2] for row in found] == [7] * 2100 + [None, "gone", 2.5, 1] + [3] * 900
    found = rows(late(tmp_path, ["left"] * 2200), "x")
    assert [row[2] for row in found] == ["007"] * 2100 + ["left"] * 2200
    assert late(tmp_path, [], text=["x"]).categories("x") == ("007",)
    with pytest.raises(UserError, match=r'row 2102, column "x": expected numbers with no unit'):
        rows(late(tmp_path, ["7 kW"] * 900), "x")


def test_lists_in_json_that_no_channel_reads_may_hold_anything(tmp_path, tiny_chunks):
    lines = [f'{{"x":{n},"y":{-n},"tags":{[1] if n < 200 else [0.5]}}}\n' for n in range(400)]
    recording = opened(saved(tmp_path, "".join(lines), "log.jsonl"), rate=1)
    assert [row[2:] for row in rows(recording, "y", "x")] == [(-n, n) for n in range(400)]
    assert not recording.is_readable("tags")


def test_a_text_file_is_parsed_only_once(tmp_path):
    path = saved(tmp_path, CLEAN)
    recording = opened(path)
    path.unlink()
    assert rows(recording) == rows(recording) == EXPECTED


def test_a_long_export_keeps_repeats_and_markers(tmp_path):
    text = (
        f"entity_id,state,last_changed\nsensor.t,1,{FIRST}\nsensor.t,2,{FIRST}\n"
        f"sensor.t,unavailable,{THIRD}\nswitch.s,on,{FIRST}\nswitch.s,off,{SECOND}\n"
    )
    recording = opened(saved(tmp_path, text), channel="entity_id", value="state")
    assert [row[1:] for row in rows(recording, "sensor.t", "switch.s")] == [
        (ns(FIRST), 1, 1),
        (ns(FIRST), 2, None),
        (ns(SECOND), None, 0),
        (ns(THIRD), "gone", None),
    ]


def test_files_with_the_same_columns_and_times_need_telling_apart(tmp_path):
    paths = [saved(tmp_path, CLEAN, f"{name}/log.csv") for name in ("home10", "home2")]
    with pytest.raises(UserError, match=r"recording\.files"):
        opened(paths)
    sites = [row[0] for row in rows(opened(paths, files="{site}/log"))]
    assert sites == ["home2"] * 3 + ["home10"] * 3
    assert opened(paths, files="*").rows == 6


def test_files_that_take_turns_in_time_are_one_recording():
    frame = simulate(ticks=400).with_columns(part=pl.int_range(pl.len()) // 20 % 2)
    parts = frame.partition_by("part")
    parts[1] = parts[1].rename({"load": "LOAD"})
    assert rows(opened(parts, site="site")) == rows(opened(frame, site="site"))


def test_devices_that_disagree_on_the_target_are_refused():
    frame = pl.DataFrame({"unit": ["a", "b"], "x": [1, 2], "y": [0, 1]})
    with pytest.raises(UserError, match='different values of "y"'):
        rows(opened(frame, rate=1, device="unit", target="y"))


def test_rows_at_a_rate_carry_on_from_file_to_file(tmp_path):
    paths = [saved(tmp_path, "1,2\n\n3,4\n", name) for name in ("s1.txt", "s2.txt")]
    found = rows(opened(paths, rate="3Hz", columns=["x", "y"]), "y")
    assert [row[1:] for row in found] == [(0, 2), (333333333, 4), (666666667, 2), (10**9, 4)]


def test_parquet_is_read_without_pandas_or_pyarrow(tmp_path):
    simulate(ticks=10).write_parquet(tmp_path / "log.parquet")
    script = (
        "import sys; from thinwire.recordings.recording import *;"
        "from thinwire.recordings.recording import Channel, RecordingSpec;"
        "recording = open_recording(sys.argv[1], RecordingSpec(site='site'));"
        "blocks = list(recording.blocks([Channel('load')]));"
        "print(len(blocks), {'pandas', 'pyarrow'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", script, tmp_path / "log.parquet"]
    assert subprocess.check_output(command, text=True) == "2 set()\n"
