import bz2
import gzip

import numpy as np
import pandas as pd
import pytest

from nnode.config.data import Reading
from nnode.data import parsing, read_table
from nnode.errors import DataError
from tests.data.conftest import contents

CLEAN = """\
day,site,size,count
2024-01-02,Zürich,1234.5,12
2024-01-25,São Paulo,-0.25,7
2024-02-03,Zürich,,1500
2024-03-20,Köln,8.0,3
"""
EXPECTED = pd.DataFrame(
    {
        "day": pd.to_datetime(["2024-01-02", "2024-01-25", "2024-02-03", "2024-03-20"]).as_unit("us"),
        "site": ["Zürich", "São Paulo", "Zürich", "Köln"],
        "size": [1234.5, -0.25, np.nan, 8.0],
        "count": [12, 7, 1500, 3],
    }
)
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(form):
    return EXPECTED.to_csv(index=False, date_format=form)


SPELLINGS = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "decimal commas and thousands": EUROPEAN.replace("1234", "1.234").replace("1500", "1.500"),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"')
    .replace("-0.25", '"-0,25"')
    .replace(".0", ""),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1500", '"1,500"'),
    "whitespace": CLEAN.replace(",,", ",NA,").replace(",", "   ").replace("São Paulo", '"São Paulo"'),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "all quoted": EXPECTED.to_csv(index=False, quoting=1),
    "closing separators": CLEAN.replace("\n", ",\n"),
    "closing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "empty rows": "\n" + CLEAN.replace("7\n", "7\n\n,,,\n") + ",,,\n\n",
    "comments": "# a, b\n" + CLEAN.replace("7\n", "7\n# it's \"odd\n"),
    "title": "Sizes by site\n\n" + CLEAN,
    "title with a year": "Sizes, by site, 2024, 2025\n" + CLEAN,
    "padded title": "Sizes by site,,,\n" + CLEAN,
    "export details": "Author:,me\nCreated:,2024-05-05\n\n" + CLEAN,
    "units": f"{HEADER}\n,,[m],-\n{BODY}",
    "footer": CLEAN + "\nSource: a survey\n",
    "totals": CLEAN + "Total,,1242.25,1522\n",
    "joined files": CLEAN.replace("7\n", f"7\n{HEADER}\n"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "pandas index": EXPECTED.to_csv(),
    "numpy header": "# " + CLEAN,
    "typographic minus": CLEAN.replace("-0.25", "−0.25"),
    "accountant's minus": CLEAN.replace("-0.25", "(0.25)"),
    "units in cells": CLEAN.replace(".5,", ".5 kg,").replace(".25,", ".25 kg,").replace(".0,", ".0 kg,"),
    **{form: dated(form) for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%Y%m%d")},
    "midnight in a zone": dated("%Y-%m-%dT00:00:00+01:00"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_table_and_so_does_its_stored_reading(read, spelling):
    table = read(SPELLINGS[spelling])
    pd.testing.assert_frame_equal(table.frame(), EXPECTED, check_dtype=False)
    assert contents(read(SPELLINGS[spelling], **table.reading)) == contents(table) == contents(read(CLEAN))


@pytest.mark.parametrize(("name", "pack"), [("a.csv.gz", gzip.compress), ("a.bz2", bz2.compress)])
def test_compressed_text(read, name, pack):
    assert contents(read(pack(CLEAN.encode()), name)) == contents(read(CLEAN))


def test_a_row_that_starts_with_a_spreadsheet_error_is_no_comment(read):
    text = "a,b\n#N/A,1\n2,3\n# a remark\n4,5\n6,7\n"
    np.testing.assert_array_equal(read(text).values("a", missing=True), [np.nan, 2, 4, 6])
    with pytest.raises(DataError, match="line 2, column a"):
        read(text.replace("#N/A", "#DIV/0!")).values("a", missing=True)


@pytest.mark.parametrize(
    ("spelling", "note"),
    [
        ("comments", "2 comment lines"),
        ("empty rows", "2 empty rows"),
        ("title", "line 1 as a title"),
        ("totals", "line 6 as a footer"),
        ("units", "line 2 as units"),
        ("joined files", "1 repeated header"),
        ("pandas index", "row numbers"),
        ("%Y%m%d", "read as dates"),
    ],
)
def test_nothing_is_skipped_or_retyped_in_silence(read, caplog, spelling, note):
    read(SPELLINGS[spelling])
    assert note in caplog.text


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("a;b\n1;7\n2;1,234\n", "b", r"line 3, column b: '1,234'.*data\.decimal"),
        ("a;b\n1;950\n2;1.050\n", "b", r"line 3, column b: '1.050'.*data\.decimal"),
        ("a,b\n01/01/2026,1\n03/04/2026,2\n", "a", r"line 3, column a: '03/04/2026'.*data\.dates"),
        ("a,b\n13/01/2026,1\n14/01/2026,1\n01/15/2026,2\n", "a", "line 4, column a.*day first"),
        ("a,b\n2026-02-28,1\n2026-02-30,2\n", "a", "line 3, column a: '2026-02-30'"),
        ("# x\na,b\n1,2.5\n\n2,?0.2\n3,1.5\n", "b", r"line 5, column b: '\?0.2'.*data\.missing"),
        ('a,b\n"two\nlines",1\nx,inf\n', "b", "line 4, column b: 'inf'"),
        ("a,b\n1,2.5\n2,\n", "b", "line 3, column b: the cell has no value"),
        ("a,b,c\n1,2,3\n4,5\n7,8,9\n", "a", "line 3 has 2 cells"),
        ("a,b,c\n1,2,3\n7,8,9\n4,5", "a", "line 4 has 2 cells"),
        ("a,b\nx,2\ny,3\nz\n", "b", "line 4 has 1 cell"),
        ("a,b\n1\n2,3\n4,5\n", "a", "line 2 has 1 cell"),
        ("a,b\n1,2\n4,5,6\n7,8\n", "a", "line 3 has 3 cells"),
        ('a,b\n1,2\n3,"4\n5,6\n', "a", "line 3: a quotation mark is never closed"),
        ("a b c\n1 2\n3 4\n", "a", "line 1 has 3 names"),
        ("a,b,a\n1,2,3\n", "a", "columns 1 and 3 are both named a"),
        ("angle,b\n1,2\n", "angel", "no column angel. Did you mean angle"),
        ("a,b\n", "a", "no rows"),
        ("\n# only this\n", "a", "is empty"),
    ],
)
def test_an_ambiguity_or_damage_is_named_with_its_place(read, text, column, message):
    with pytest.raises(DataError, match=message):
        read(text).values(column)


def test_settings_settle_what_the_file_leaves_open(read):
    assert read("a;b\n1;1,234\n", decimal=",").values("b") == [1.234]
    assert read("a;b\n1;1,234\n", decimal=".").values("b") == [1234]
    assert read("a,b\n03/04/2026,1\n", dates="month_first").labels("a") == ["2026-03-04"]
    assert read("a,b\n03/04/2026,1\n", dates="day_first").labels("a") == ["2026-04-03"]
    assert read("имя,b\nя,1\n".encode("cp1251"), encoding="cp1251").names == ["имя", "b"]
    assert read("a:b\n1:2\n", separator=":").values("b") == [2]
    assert read("1,2\n3,4\n", header=1).names == ["1", "2"]
    assert read("zip,b\n1234,1\n", categories="zip").kind("zip") == "text"
    assert read("a,b\n1,2\n", drop="a").names == ["b"]
    with pytest.raises(DataError, match="no column c"):
        read("a,b\n1,2\n", drop="c")


def test_marks_go_by_value_or_text_for_all_columns_or_for_one(read):
    text = "a;b\n-200,0;0\n1,5;-200\n2;bad\n"
    values = read(text, missing=[-200, "bad"]).numbers(["a", "b"], missing=True)
    np.testing.assert_array_equal(values, [[np.nan, 0], [1.5, np.nan], [2, np.nan]])
    values = read(text, missing={"b": [0, "bad"]}).numbers(["a", "b"], missing=True)
    np.testing.assert_array_equal(values, [[-200, np.nan], [1.5, -200], [2, np.nan]])


def test_a_file_without_a_header_keeps_its_first_row(read):
    assert read("1 2\n3 4\n").frame().to_dict("list") == {"column_1": [1, 3], "column_2": [2, 4]}
    assert read("x,1\ny,2\n", names=["a", "b"]).labels("a").tolist() == ["x", "y"]
    assert read("old,names\nx,1\ny,2\n", names=["a", "b"]).labels("a").tolist() == ["x", "y"]
    assert len(read("1.5\n2.5\n")) == 2
    with pytest.raises(DataError, match=r"3 names, but a\.csv has 2 columns"):
        read("1,2\n", names=["a", "b", "c"])


def test_an_unnamed_index_beside_one_column_of_numbers_leaves_the_header_a_header(read):
    assert read(",x,s\n0,1.5,a\n1,2.5,b\n").frame().to_dict("list") == {"x": [1.5, 2.5], "s": ["a", "b"]}


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("Sept 5th, 1999", "1999-09-05"),
        ("Jan-39", "2039-01-01"),
        ("Jan-40", "1940-01-01"),
        ("Q3 2020", "2020-07-01"),
        ("2024/1/5 3:04 pm", "2024-01-05 15:04:00"),
        ("2024-01-31 24:00", "2024-02-01"),
        ("2024-01-31T10:00:00.250000001+05:30", "2024-01-31 04:30:00.250000"),
    ],
)
def test_forms_of_dates(read, cell, moment):
    assert read(f"t;x\n{cell};1\n").labels("t") == [moment]


def test_two_digit_years_that_pass_from_one_century_to_the_other_are_refused(read):
    def years(first, last):
        return read("t;x\n" + "".join(f"Jan-{year % 100:02};1\n" for year in range(first, last + 1)))

    assert years(1941, 2030).labels("t")[[0, -1]].tolist() == ["1941-01-01", "2030-01-01"]
    with pytest.raises(DataError, match=r"line 2, column t.*Write four digits"):
        years(1936, 1945).values("t")


def test_labels_keep_their_spelling(read):
    table = read("code,long,level\n007,12345678901234567891,None\n7,12345678901234567892,High\n")
    assert table.labels("code").tolist() == ["007", "7"]
    assert table.labels("long")[1] == "12345678901234567892"
    assert table.labels("level").tolist() == ["None", "High"]
    assert read("country,b\nNA,1\nDE,2\n", categories="country").labels("country").tolist() == ["NA", "DE"]


def test_another_file_may_be_saved_another_way(read):
    reading = read(EUROPEAN.encode("cp1252")).reading | {"dates": "day_first"}
    assert contents(read("Title\n\n" + CLEAN, original=False, **reading)) == contents(read(CLEAN))
    assert read("a,b\n1.234,1\nNULL ,2\n", original=False, **reading).values("a", missing=True)[0] == 1.234
    assert read("a,b\n03/04/2026,1\n", original=False, **reading).labels("a") == ["2026-04-03"]


def test_another_file_is_in_the_code_page_of_the_config_or_in_unicode(read):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        assert read("имя,b\nя,1\n".encode(encoding), original=False, encoding="cp1251").names == ["имя", "b"]


def test_bytes_of_no_detected_encoding_name_the_setting_that_reads_them(read):
    padded = b"a,b\n1,2\n3,4\n" + bytes(40)
    with pytest.raises(DataError, match=r"not text in any encoding.*data\.encoding"):
        read(padded)
    assert read(padded, encoding="utf-8").values("b").tolist() == [2, 4]
    with pytest.raises(DataError, match=r"is not utf-8 text.*data\.encoding"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")


def test_times_of_day_and_zones(read):
    table = read("Date;Time;x\n25/03/2004;18.00.00;1\n26/03/2004;07.30.00;2\n")
    assert table.labels("Date").tolist() == ["2004-03-25 18:00:00", "2004-03-26 07:30:00"]
    assert read("Time;Date\n18:00;25/03/2004\n").labels("Date") == ["2004-03-25 18:00:00"]
    table = read("t,x\n2024-03-31T01:30:00+01:00,1\n2024-03-31T03:30:00+02:00,2\n")
    assert table.labels("t").tolist() == ["2024-03-31 00:30:00", "2024-03-31 01:30:00"]
    assert read("t,x\n1949-01,1\n2001Q3,2\n").labels("t").tolist() == ["1949-01-01", "2001-07-01"]


def test_what_turns_up_late_in_a_long_file_counts_as_if_it_came_first(read, monkeypatch):
    monkeypatch.setattr(parsing, "BLOCK_CHARACTERS", 20_000)
    rows = "".join(f"{k};{k % 7};x\n" for k in range(30_000))
    table = read(f"a;b;c\n{rows}1.234;2,5;é\nbad;1;x\n".encode("cp1252"))
    assert table.values("b")[-3:].tolist() == [29_999 % 7, 2.5, 1]
    assert table.labels("c")[-2] == "é"
    np.testing.assert_array_equal(table.take(slice(-1)).values("a"), [*range(30_000), 1234])
    with pytest.raises(DataError, match="line 30003, column a: 'bad'"):
        table.values("a")


@pytest.mark.parametrize(("block", "passes"), [(1_000_000, 1), (1000, 2)])
def test_late_labels_keep_their_spelling_and_one_block_is_parsed_once(read, monkeypatch, block, passes):
    parse, calls = parsing._parse, []
    monkeypatch.setattr(parsing, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(parsing, "_parse", lambda *given: calls.append(given) or parse(*given))
    table = read("code,flag\n" + "1.10,TRUE\n" * 300 + "A.1,false\n" * 400)
    assert (table.codes("code")[1], table.codes("flag")[1]) == (["1.10", "A.1"], ["TRUE", "false"])
    assert len(calls) == passes


def test_numbers_survive_the_round_trip(read):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(300, 2)) * 10.0 ** rng.integers(-9, 9, (300, 2)), columns=["a", "b"]
    )
    for options in ({}, {"sep": ";", "decimal": ","}, {"sep": " "}):
        values = read(frame.to_csv(index=False, **options)).numbers(["a", "b"])
        np.testing.assert_allclose(values, frame, rtol=1e-12)


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (lambda: b"a" * 10_200_000, "a.csv", "line 1 has over 10,000,000 characters"),
        (lambda: b"1," * 100_001, "a.csv", "over 100,000 columns"),
        (lambda: gzip.compress(b"#" * 999_999 + b"\n") * 3, "a.gz", "unpacks to over 200 times"),
        (lambda: gzip.compress(CLEAN.encode())[:-12], "a.gz", "cannot be read"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, make, name, message):
    monkeypatch.setattr("nnode.data.limits.UNPACKED_ALLOWANCE", 1_000_000)
    with pytest.raises(DataError, match=message):
        read(make(), name)


def test_a_separator_outside_ascii_may_stand_in_a_quoted_cell(tmp_path):
    (tmp_path / "a.txt").write_text('note§x\n"see § 3"§1\n"two\nlines"§2\nplain§3\n', "utf-8")
    table = read_table(tmp_path / "a.txt", Reading(separator="§"))
    assert table.labels("note").tolist() == ["see § 3", "two lines", "plain"]
    assert table.values("x").tolist() == [1, 2, 3]
