import numpy as np
import pandas as pd
import pytest

from nnode.config.data import DataSettings
from nnode.data import read_table, split
from nnode.errors import ConfigError

ROWS = np.arange(200)
FRAME = pd.DataFrame(
    {
        "x": ROWS * 0.5,
        "other": -ROWS,
        "day": pd.date_range("2020-01-01", periods=200)[::-1],
        "class": np.where(ROWS < 40, "rare", "common"),
        "group": ROWS // 10,
    }
)


def parts(frame=FRAME, settings=None, **roles):
    found = split(read_table(frame), DataSettings(file=frame, **settings or {}), **roles)
    return found.train, found.validation, found.test


def test_a_random_split_is_a_stratified_partition_that_its_seed_decides():
    train, validation, test = parts(stratify="class")
    assert sorted(np.concatenate([train.rows, validation.rows, test.rows])) == list(ROWS)
    assert (len(test), (test.rows < 40).sum()) == (50, 10)
    assert list(parts(stratify="class")[2].rows) == list(test.rows)
    assert list(parts(settings={"split_seed": 1}, stratify="class")[2].rows) != list(test.rows)


def test_a_split_in_time_holds_out_the_latest_rows_whatever_the_order_of_the_file():
    train, validation, test = parts(time="day")
    assert list(test.rows) == list(range(49, -1, -1))
    assert train.values("day").max() < validation.values("day").min()
    assert list(parts(settings={"test": {"from": "2020-07-17"}}, time="day")[2].rows) == [1, 0]


def test_groups_and_duplicates_never_straddle_two_parts():
    for found in (parts(group="group"), parts(FRAME[["group"]]), parts(features=["group"])):
        assert sum(len(set(part.values("group"))) for part in found) == 20
        assert len(found[2]) == 50


def test_rows_can_be_held_out_by_name():
    train, validation, test = parts(settings={"rows": "0:100", "test": {"rows": "150:"}, "validation": 0})
    assert (list(train.rows), len(validation), list(test.rows)) == (
        list(range(100)),
        0,
        list(range(150, 200)),
    )
    assert set(parts(settings={"test": {"groups": [3, 7]}}, group="group")[2].values("group")) == {3, 7}
    np.testing.assert_array_equal(parts(settings={"test": {"columns": {"x": "other"}}})[2].values("x"), -ROWS)
    other = FRAME[:3].rename(columns=str.upper)
    assert parts(settings={"test": {"file": other}})[2].values("x").tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"rows": "0:201"}, "not a range within the 200 rows"),
        ({"rows": ":"}, "leaves no rows"),
        ({"from": "2030-01-01"}, "selects no rows"),
        ({"from": "soon"}, "must be a date"),
        ({"groups": [99]}, "99 is not among the groups"),
    ],
)
def test_a_selection_that_cannot_be_met_is_refused(test, message):
    with pytest.raises(ConfigError, match=message):
        parts(settings={"test": test}, time="day", group="group")
