import datetime
import struct

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

from nnode.config.data import Reading
from nnode.data import read_table
from nnode.data.builtin import SIMULATIONS
from nnode.errors import DataError
from tests.data.conftest import contents

FRAME = pd.DataFrame(
    {
        "when": pd.to_datetime(["2024-01-02 10:30", "2024-02-01 00:00", None]),
        "label": ["a", None, "b"],
        "x": [1.234, np.nan, -3e-9],
        "n": [1, 2, 3],
    }
)
MATRIX = np.arange(12.0).reshape(4, 3) / 8


@pytest.mark.parametrize("writer", ["csv", "xlsx", "parquet"])
def test_each_format_gives_the_table_of_the_dataframe(tmp_path, writer):
    path = tmp_path / f"a.{writer}"
    getattr(FRAME, f"to_{writer.replace('xlsx', 'excel')}")(path, index=False)
    assert contents(read_table(path)) == contents(read_table(FRAME))
    pd.testing.assert_frame_equal(read_table(path).frame(), FRAME, check_dtype=False)


def test_a_workbook_gives_the_sheet_with_the_wanted_columns_and_its_own_row_numbers(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    notes, data = book.create_sheet("notes"), book.create_sheet("data")
    for k in range(20):
        notes.append(["remark", k])
    for row, cells in enumerate([["Title"], [], ["day", "x"], [datetime.date(2024, 1, 2), 1.5]], 2):
        for column, cell in enumerate(cells, 2):
            data.cell(row, column, cell)
    data["B7"], data["C7"] = "2024-01-03", "oops"
    book.save(path)
    table = read_table(path, Reading(missing={"x": 0}, categories="day"))
    assert table.reading == {"sheet": "data", "header": 4}
    with pytest.raises(DataError, match="row 7, column x: 'oops'"):
        table.values("x")
    assert len(read_table(path, Reading(sheet=1))) == 20
    with pytest.raises(DataError, match=r"no sheet date\. Its sheets are: Sheet, notes, data"):
        read_table(path, Reading(sheet="date"))


def test_a_stray_cell_far_away_is_refused_before_it_fills_the_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1000000"] = 1, 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="1,000,000 rows by 16,384 columns"):
        read_table(tmp_path / "a.xlsx")


def test_a_compact_table_far_from_the_first_cell_is_read(tmp_path):
    book = openpyxl.Workbook()
    for row, cells in enumerate([["x", "y"], [1, 2], [3, 4]], 9000):
        for column, cell in enumerate(cells, 800):
            book.active.cell(row, column, cell)
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert table.frame().to_dict("list") == {"x": [1, 3], "y": [2, 4]}
    assert table.where(1) == "a.xlsx, row 9002"


def test_numpy_files(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX.astype(">f4"))
    table = read_table(tmp_path / "a.npy")
    np.testing.assert_array_equal(table.numbers(["column_1", "column_2", "column_3"]), MATRIX)
    np.save(tmp_path / "b.npy", np.array([(1.5, "u"), (2.5, "v")], [("x", float), ("s", "U1")]))
    assert read_table(tmp_path / "b.npy").frame().to_dict("list") == {"x": [1.5, 2.5], "s": ["u", "v"]}
    np.savez(tmp_path / "c.npz", x=MATRIX, y=MATRIX[:, 0], dt=0.1)
    assert read_table(tmp_path / "c.npz").names == ["x_1", "x_2", "x_3", "y"]
    assert read_table(tmp_path / "c.npz", Reading(sheet="y")).names == ["y"]


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, 1], object))
    np.savez(tmp_path / "a.npz", x=np.array([{}, 1], object))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(DataError, match="pickled"):
            read_table(tmp_path / name)


def test_matlab_vectors_and_structs_stand_side_by_side(tmp_path):
    savemat(
        tmp_path / "a.mat", {"u": MATRIX[:, :1], "y": MATRIX[:, 1], "Ts": 4.0, "run": {"z": MATRIX[:, 2]}}
    )
    np.testing.assert_array_equal(read_table(tmp_path / "a.mat").numbers(["u", "y", "run_z"]), MATRIX)


def test_a_dataframe_keeps_its_types_and_is_left_as_it_was():
    frame = pd.DataFrame(
        {
            "x": [-200.0, 1.0],
            "n": pd.array([1, None], "Int64"),
            "class": pd.Categorical([1, 2]),
            "flag": [True, False],
            "span": pd.to_timedelta([1, 90], unit="s"),
            7: [[1], {"a": 2}],
        },
        index=pd.date_range("2024-01-01 12:00", periods=2, tz="Europe/Berlin"),
    )
    before = frame.copy()
    table = read_table(frame, Reading(missing=-200))
    assert [table.kind(name) for name in table.names] == [
        "date",
        "number",
        "number",
        "text",
        "text",
        "number",
        "text",
    ]
    assert table.labels("date")[0] == "2024-01-01 11:00:00"
    np.testing.assert_array_equal(
        table.numbers(["x", "n", "span"], missing=True), [[np.nan, 1, 1], [1, np.nan, 90]]
    )
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("name", SIMULATIONS)
def test_built_in_tables_are_the_same_every_time(name):
    first, second = (read_table(f"builtin:{name}") for _ in range(2))
    assert len(first) >= 30
    assert contents(first) == contents(second)


@pytest.mark.parametrize(
    ("source", "message"),
    [("builtin:nope", "Choose from"), ("nope.csv", "no file"), (".", "not a file"), (7, "not a int")],
)
def test_what_is_no_table_says_so(source, message):
    with pytest.raises(DataError, match=message):
        read_table(source)


def test_a_far_cell_is_refused_although_the_sheet_is_within_the_limit(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["CQ1048576"] = 1, 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="1,048,576 rows by 95 columns, with only 2 values"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_visible_sheet_goes_before_a_larger_hidden_one(tmp_path, state):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    old = book.create_sheet("old")
    old.sheet_state = state
    for sheet, rows in ((book.active, 3), (old, 30)):
        for row in [["x", "y"], *([k, k * k] for k in range(rows))]:
            sheet.append(row)
    book.save(path)
    assert (len(read_table(path)), len(read_table(path, Reading(sheet="old")))) == (3, 30)


def matlab_string(name):
    """A variable of class 17, in which MATLAB saves strings and tables: it has three names, and no shape."""

    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    def flags(kind):
        return element(6, struct.pack("<II", kind, 0))

    reference = flags(13) + element(5, struct.pack("<ii", 6, 1)) + element(1, b"") + element(6, bytes(24))
    names = b"".join(element(1, text) for text in (name, b"MCOS", b"string"))
    return element(14, flags(17) + names + element(14, reference))


def test_a_matlab_file_gives_its_numbers_whatever_else_it_holds(tmp_path):
    path, trials = tmp_path / "a.mat", np.empty(4, object)
    trials[:] = [np.ones(k + 2) for k in range(4)]
    cells = {
        "trials": trials,
        "notes": np.array(list("abcdef"), object),
        "tag": np.array(list("abab"), object),
    }
    savemat(path, {"t": MATRIX[:, 0], "y": MATRIX[:, 1]} | cells)
    path.write_bytes(path.read_bytes() + matlab_string(b"title"))
    table = read_table(path)
    assert table.names == ["t", "y", "tag"]
    np.testing.assert_array_equal(table.numbers(["t", "y"]), MATRIX[:, :2])
