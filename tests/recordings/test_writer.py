import csv
import json

import polars as pl
import pytest

from thinwire.operators.errors import UserError
from thinwire.recordings import writer
from thinwire.recordings.writer import TableWriter

FRAME = pl.DataFrame(
    {
        "time": [0, 1_500_000_000],
        "site": ["=1+1", "-5"],
        "@p": [-0.25, None],
        "missing": [["a", "b"], []],
    }
)


def written(path, frames):
    with TableWriter(path) as table:
        for frame in frames:
            table.write(frame)
        assert not path.exists()
    assert list(path.parent.iterdir()) == [path]
    return path


@pytest.fixture(params=[1, 1 << 20], autouse=True)
def memory(request, monkeypatch):
    monkeypatch.setattr(writer, "MEMORY_BYTES", request.param)


@pytest.mark.parametrize("frames", [[FRAME] * 3, [FRAME.clear()]])
def test_parquet_keeps_lists_and_gives_times_in_utc(tmp_path, frames):
    expected = pl.concat(frames).cast({"time": pl.Datetime("ns", "UTC")})
    assert pl.read_parquet(written(tmp_path / "out.parquet", frames)).equals(expected)


def test_csv_has_one_header_and_no_formulas(tmp_path):
    with written(tmp_path / "out.CSV", [FRAME, FRAME]).open(newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["time", "site", "'@p", "missing"]
    assert lines == 2 * [
        ["1970-01-01T00:00:00Z", "'=1+1", "-0.25", "a b"],
        ["1970-01-01T00:00:01.500Z", "-5", "", ""],
    ]


def test_json_lines_keep_text_and_lists(tmp_path):
    lines = written(tmp_path / "out.jsonl", [FRAME]).read_text().splitlines()
    assert json.loads(lines[0]) == FRAME.row(0, named=True) | {"time": "1970-01-01T00:00:00Z"}


def test_a_failure_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(pl.exceptions.ColumnNotFoundError), TableWriter(path) as table:
        [table.write(FRAME.select(name)) for name in ("site", "absent")]
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(
    ("name", "message"), [("out.xlsx", "ends in"), ("no/out.csv", "no folder")]
)
def test_a_bad_path_is_refused_before_any_work(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        TableWriter(tmp_path / name)
