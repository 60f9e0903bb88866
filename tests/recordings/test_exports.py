"""Files in the shapes that loggers and exporters write."""

import gzip
import json
import logging
import tomllib
import zipfile

import numpy as np
import polars as pl
import pytest

from tests.recordings.reading import ns, opened, rows, saved
from thinwire.factoring.table import feature_table
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.draft import draft_pipeline

START, MINUTE = ns("2025-06-17 09:00"), 60 * 10**9
TIMES = [f"2025-06-17 09:{minute:02}:00" for minute in range(40)]
LEVELS = np.random.default_rng(0).uniform(2, 3.5, 40).round(2).tolist()
LINES = [f"{time},{level}" for time, level in zip(TIMES, LEVELS, strict=True)]
EXPECTED = [("default", START + at * MINUTE, level) for at, level in enumerate(LEVELS)]


def text_of(*lines):
    return "".join(f"{line}\n" for line in lines)


def drafted(path, **arguments):
    draft = draft_pipeline(path, **arguments)
    return draft, feature_table(tomllib.loads(draft.text), path)


@pytest.mark.parametrize(
    ("encoding", "name", "keys"),
    [
        ("cp1252", "Größe (°C)", {}),
        ("utf-16", "温度 (°C)", {}),
        ("utf-8-sig", "温度", {}),
        ("cp1251", "Температура", {"encoding": "cp1251"}),
    ],
)
def test_text_is_read_in_its_encoding(tmp_path, encoding, name, keys):
    content = text_of(f"time,{name}", *LINES).encode(encoding)
    (tmp_path / "log.csv").write_bytes(content)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(content))
    for path in tmp_path.iterdir():
        assert rows(opened(path, **keys), name) == EXPECTED


def test_a_workbook_keeps_every_digit_whatever_the_decimal_mark(tmp_path):
    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value!r}</v></c>"

    values = [1.234, 1.2345678912e-8, "1.234", "0,5"]
    table = [["Hall 3"], ["time", "x"], *zip(TIMES, values, strict=False)]
    sheet = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in table)
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    links = '<Relationships><Relationship Id="rId1" Type="{}" Target="{}"/></Relationships>'.format
    with zipfile.ZipFile(tmp_path / "log.xlsx", "w") as book:
        book.writestr("_rels/.rels", links(f"{kind}/officeDocument", "xl/workbook.xml"))
        book.writestr("xl/_rels/workbook.xml.rels", links(f"{kind}/worksheet", "worksheets/a.xml"))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{kind}"><sheets><sheet name="Log" sheetId="1" r:id="rId1"/>'
            "</sheets></workbook>",
        )
        book.writestr(
            "xl/worksheets/a.xml", f"<worksheet><sheetData>{sheet}</sheetData></worksheet>"
        )
    found = [row[2] for row in rows(opened(tmp_path / "log.xlsx"))]
    assert found == [1.234, 1.2345678912e-8, 1234, 0.5]
    with pytest.raises(UserError, match="expected a workbook"):
        opened(tmp_path / "log.xlsx", sheet="Notes")


@pytest.mark.parametrize(
    "above",
    [
        ['"TOA5","Roof","CR6","77","Std.9"', '"TIMESTAMP","level"', '"TS","m"', '"","Avg"'],
        ["Station,Roof,Serial,A7,Firmware", "Zeit,level"],
        ["#interval,60", "time,level"],
        ["#datatype,dateTime,double", "#default,,", "time,level"],
    ],
)
def test_names_are_found_in_a_block_of_header_lines(tmp_path, above):
    assert rows(opened(saved(tmp_path, text_of(*above, *LINES))), "level") == EXPECTED


def test_comments_and_repeated_headers_are_skipped_in_every_text_format(tmp_path):
    objects = [json.dumps({"time": t, "level": x}) for t, x in zip(TIMES, LEVELS, strict=True)]
    for header, lines in (["time,level"], LINES), ([], objects):
        noted = [it for line in lines for it in ('# a "note, with, commas', *header, line)]
        assert rows(opened(saved(tmp_path, text_of(*noted))), "level") == EXPECTED


@pytest.mark.parametrize("comment", ["// exported", "  # exported", "```json"])
def test_json_lines_may_begin_with_a_comment(tmp_path, comment):
    objects = [json.dumps({"time": t, "level": x}) for t, x in zip(TIMES, LEVELS, strict=True)]
    assert rows(opened(saved(tmp_path, text_of(comment, *objects)))) == EXPECTED


def test_an_item_that_repeats_in_a_line_is_not_overwritten(tmp_path):
    line = {"time": TIMES[0], "metrics": [{"name": "x", "value": it} for it in (1, 2)]}
    assert [row[2] for row in rows(opened(saved(tmp_path, text_of(json.dumps(line)))))] == [1, 2]


def test_accents_stored_apart_make_no_second_site_column_or_category():
    names = ["K\u00f6ln", "Ko\u0308ln"]
    frame = pl.DataFrame({"time": TIMES[:2], "site": names, names[1]: names})
    found = rows(opened(frame, site="site"), names[0])
    assert [(site, text) for site, _, text in found] == [(names[0], names[0])] * 2


def test_a_guessed_code_page_is_remarked_on_until_it_is_stated(tmp_path):
    (path := tmp_path / "log.csv").write_bytes(text_of("time,Größe", *LINES).encode("cp1252"))
    for settings, remarks in ({}, 1), ({"encoding": "cp1252"}, 0):
        guesses = draft_pipeline(path, settings=settings).guesses
        assert sum("Windows-1252" in guess for guess in guesses) == remarks


def test_a_cell_that_starts_with_a_hash_is_no_comment(tmp_path):
    path = saved(tmp_path, text_of("x,time", f"#N/A,{TIMES[0]}", f"2,{TIMES[1]}"))
    assert [row[2] for row in rows(opened(path))] == [None, 2]


@pytest.mark.parametrize(
    "lines",
    [
        ['"Date Time, GMT-08:00",x', "2025-06-17 01:00,1"],
        ["Time (CEST),x", "2025-06-17 11:00,1"],
        ["# Time zone: Europe/Berlin", "time,x", "2025-06-17 11:00,1"],
        ["time,timezone,x", "2025-06-17 11:00,Europe/Berlin,1"],
        ["time,tz_cd,x", "2025-06-17 05:00,EDT,1"],
        ["time_utc,timezone,x", "2025-06-17 09:00,Europe/Berlin,1"],
        ["# Saved 12:00 +05:00, time zone: CEST (UTC+2)", "time,x", "2025-06-17 11:00,1"],
        ["lat,lon,timezone", "52.5,13.4,Europe/Berlin", "", "time,x", *["2025-06-17 11:00,1"] * 9],
        ["Date,Time,UTC offset,x", "2025-06-17,14:30,+05:30,1"],
    ],
)
def test_a_zone_that_the_file_states_anywhere_is_heeded(tmp_path, lines):
    for keys in ({}, {"time_zone": "Asia/Tokyo"}):
        assert rows(opened(saved(tmp_path, text_of(*lines)), **keys), "x")[0][1] == START


@pytest.mark.parametrize(
    ("above", "zone", "clock"),
    [
        (["Time (CET/CEST),x"], "Europe/Berlin", "11:00"),
        (["Time (CDT),x"], "America/Chicago", "04:00"),
        (["Time zone: (UTC+01:00) Amsterdam", "time,x"], "Europe/Berlin", "11:00"),
    ],
)
def test_a_heading_that_gives_no_single_offset_needs_a_zone(tmp_path, above, zone, clock):
    path = saved(tmp_path, text_of(*above, f"2025-06-17 {clock},1"))
    with pytest.raises(UserError, match=r"no single zone\. Set recording\.time_zone"):
        opened(path)
    assert rows(opened(path, time_zone=zone)) == [("default", START, 1)]


def test_a_headings_abbreviation_keeps_the_summer_time_of_its_zone(tmp_path):
    path = saved(tmp_path, text_of("Time (CET),x", "2025-06-17 11:00,1"))
    assert rows(opened(path, time_zone="Europe/Berlin"))[0][1] == START
    assert rows(opened(path))[0][1] == START + 60 * MINUTE


def test_a_column_of_zones_that_is_not_read_is_remarked_on(tmp_path, caplog):
    path = saved(tmp_path, text_of("time,level,utc_offset", *(f"{it},2" for it in LINES)))
    assert rows(opened(path), "level") == EXPECTED
    assert 'whatever "utc_offset" says' in caplog.text


def test_a_name_or_a_heading_may_start_with_a_hash(tmp_path):
    names = ["#1 pump", "#B7", "# B7", *["main"] * 9]
    lines = [f"{name},{line}" for name, line in zip(names, LINES, strict=False)]
    path = saved(tmp_path, text_of("Serial,7,A", "#,time,level", *lines))
    assert [row[0] for row in rows(opened(path, site="#"))] == names[:2] + names[3:]


def test_a_second_header_in_another_order_is_refused(tmp_path):
    lines = [f"{line},50" for line in LINES]
    path = saved(tmp_path, text_of("time,temp,rh", *lines[:20], "time,rh,temp", *lines[20:]))
    with pytest.raises(UserError, match='row 22 is a header with "rh" where the first has "temp"'):
        opened(path)


@pytest.mark.parametrize("own", [{}, {"time": TIMES[9]}])
def test_items_belong_to_the_site_of_their_line(tmp_path, own):
    items = [{"name": "x", "value": x, "time": t} for t, x in zip(TIMES, LEVELS[:3], strict=False)]
    lines = [json.dumps({"Machine": name, "all": items} | own) for name in "ab"]
    path = saved(tmp_path, text_of(*lines))
    assert tomllib.loads(draft_pipeline(path).text)["recording"]["site"] == "Machine"
    found = [row for row in rows(opened(path, site="machine")) if row[2]]
    assert found == [(name, *row[1:]) for name in "ab" for row in EXPECTED[:3]]


def test_init_names_the_columns_of_a_long_table_that_it_does_not_read():
    guesses = draft_pipeline(long_table(quality=["Bad"])).guesses
    assert "Not read, even if they give a unit or a quality: quality, table." in guesses


@pytest.mark.parametrize("days", [1, 3])
def test_dates_that_may_begin_with_the_year_are_asked_about(tmp_path, days):
    path = saved(tmp_path, text_of("t,x", *(f"25/06/{17 + it} 09:00,1" for it in range(days))))
    with pytest.raises(UserError, match='or "%y/%m/%d %H:%M"'):
        opened(path)
    assert rows(opened(path, time_format="%y/%m/%d %H:%M"))[0][1] == START


def test_lines_that_a_power_cut_broke_are_set_aside_or_remarked_on(tmp_path):
    fused = text_of("time,level", *LINES[:9], LINES[9][:-2] + LINES[10], *LINES[11:])
    recording = opened(saved(tmp_path, fused))
    assert rows(recording) == EXPECTED[:9] + EXPECTED[11:]
    assert recording.statistics().set_aside == {"broken line": 1}
    cut = draft_pipeline(saved(tmp_path, text_of("time,level", *LINES)[:-2]))
    assert any("may be cut short" in guess for guess in cut.guesses)
    objects = text_of(*(json.dumps({"time": time, "x": 1}) for time in TIMES))
    assert opened(saved(tmp_path, objects[:-9])).statistics().set_aside == {"broken line": 1}


def long_table(**labels):
    series = pl.DataFrame(labels).with_row_index("table")
    readings = pl.DataFrame({"time": TIMES, "name": "temp", "value": LEVELS})
    return series.join(readings, how="cross").with_columns(pl.col("value") + pl.col("table"))


def test_series_that_any_columns_tell_apart_stay_apart():
    _, table = drafted(long_table(room=["hall", "cellar"]))
    assert {name: it[0] for name, it in table.values.items()} == {
        "hall_temp": LEVELS[0],
        "cellar_temp": LEVELS[0] + 1,
    }
    _, table = drafted(long_table(room=["hall", "hall", "loft"], wing=["n", "s", "n"]))
    assert set(table.values) == {"hall_n_temp", "hall_s_temp", "loft_n_temp"}


def test_overwriting_many_readings_is_an_error_unless_they_are_combined():
    pipeline = {
        "name": "rooms",
        "step": "1min",
        "recording": {"channel": "name", "value": "value"},
        "devices": {"a": {"channels": ["temp"]}},
    }
    frame = long_table(room=["hall", "cellar"])
    with pytest.raises(UserError, match=r'40 readings of "temp" would be overwritten'):
        feature_table(pipeline, frame)
    table = feature_table(pipeline | {"channels": {"temp": {"combine": "mean"}}}, frame)
    np.testing.assert_allclose(table.values["temp"], np.add(LEVELS, 0.5))


def test_the_step_of_a_thinned_grid_loses_no_row():
    random = np.random.default_rng(1)
    times = START + np.cumsum(random.integers(1, 8, 200)) * 10 * MINUTE
    _, table = drafted(pl.DataFrame({"time": times, "x": random.normal(size=200)}))
    assert table.pipeline.step_ns == 10 * MINUTE
    assert (table.ticks * 10 * MINUTE).tolist() == times.tolist()


def test_init_shows_the_first_rows_and_points_out_a_marker(tmp_path):
    cells = [str(-200 if at % 9 == 4 else it).replace(".", ",") for at, it in enumerate(LEVELS)]
    lines = [f"17/06/2025;09.{minute:02}.00;{cell}" for minute, cell in enumerate(cells)]
    draft, table = drafted(saved(tmp_path, text_of("Date;Time;co", *lines)))
    assert draft.first_rows[:2] == (
        ("site", "time (UTC)", "co"),
        ("default", "2025-06-17T09:00:00", str(LEVELS[0])),
    )
    assert any("recording.missing = [-200]" in guess for guess in draft.guesses)
    assert (len(table), tomllib.loads(draft.text)["recording"]["decimal"]) == (40, ",")


def test_numbers_that_would_become_categories_are_pointed_out():
    frame = pl.DataFrame({"time": TIMES, "tag": ["Pt Created"] * 25 + [*map(str, LEVELS[25:])]})
    assert any("missing = ['Pt Created']" in it for it in draft_pipeline(frame).guesses)
    _, table = drafted(frame, settings={"missing": ["Pt Created"]})
    assert table.values["tag"][-15:].tolist() == LEVELS[25:]


def test_only_a_truly_unseen_category_is_counted(caplog):
    recording = opened(pl.DataFrame({"mode": ["HEAT  PUMP", "idle", "Boost", "Boost"]}), rate=1)
    channel = Channel("mode", ("Heat pump", "Idle"))
    with caplog.at_level(logging.WARNING):
        (block,) = recording.blocks([channel])
    assert block.values.tolist() == [[0, 1, 2, 2]]
    assert recording.statistics().set_aside == {"unseen category": 2}
    assert '2 readings of "mode"' in caplog.text
    assert recording.new_categories(channel) == ("Boost",)
