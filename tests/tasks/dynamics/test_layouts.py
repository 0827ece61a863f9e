import numpy as np
import pandas as pd
import pytest
import yaml

import nnode
from nnode.errors import ConfigError, DataError

NONMEM = {"layout": "nonmem", "test": 0, "validation": 0}
ELIMINATION = {
    "kind": "equations",
    "parameters": {"k": {"init": 0.3, "min": 0}},
    "equations": {"other": "0", "body": "-k*body"},
    "initial": {"other": 0, "body": 0},
    "observe": {"DV": "body"},
}
STUDY = """\
id,Time,AMT,RATE,CMT,ADDL,II,MDV,dv
1,0,100,.,2,2,2,1,.
1,1,.,.,2,.,.,0,1
1,2,.,.,2,.,.,0,2
1,3,.,.,2,.,.,1,99
1,5,.,.,2,.,.,0,3
1,5,50,.,2,.,.,1,0
1,5,.,.,2,.,.,0,4
2,0,30,10,2,1,2,1,.
2,2.5,.,.,2,.,.,0,5
2,6,.,.,2,.,.,0,6
"""


@pytest.fixture
def study(tmp_path):
    (path := tmp_path / "study.csv").write_text(STUDY)
    return path


def test_repeated_doses_troughs_and_overlapping_infusions_match_the_closed_form(untrained, study):
    task = untrained(study, NONMEM | {"outputs": "DV"}, ELIMINATION).eval().requires_grad_(False)

    def boluses(t, *times):
        return sum(100 * np.exp(-0.3 * (t - time)) for time in times)

    def infusions(t):
        return sum(
            10 / 0.3 * np.exp(-0.3 * t) * (np.exp(0.3 * min(t, s + 3)) - np.exp(0.3 * s)) for s in (0, 2)
        )

    trough = boluses(5, 0, 2, 4)
    expected = [100, boluses(1, 0), boluses(2, 0), boluses(3, 0, 2), trough, trough + 50, trough + 50]
    predicted = task.predict(study)
    np.testing.assert_allclose(predicted.DV, [*expected, 0, infusions(2.5), infusions(6)], rtol=1e-6)
    assert predicted.Time.tolist() == [0, 1, 2, 3, 5, 5, 5, 0, 2.5, 6]
    observed = task.fit.train.outputs
    assert observed[~np.isnan(observed)].tolist() == [1, 2, 3, 4, 5, 6]


def test_held_out_rows_and_the_warm_up_count_the_files_own_rows(untrained, study):
    data = NONMEM | {"outputs": "DV", "test": {"rows": "7:"}, "warmup": 2}
    records = untrained(study, data, ELIMINATION).fit.test()
    assert records.time.tolist() == [0, 2, 2.5, 3, 5, 6]
    assert records.time[records.scored].tolist() == [6]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"SS": [1, 0, 0]}, "row 0, column SS: steady-state"),
        ({"RATE": [-2, 0, 0]}, "negative RATE"),
        ({"EVID": [4, 0, 0]}, "EVID 3 or 4"),
        ({"EVID": [0, 0, 0]}, "needs EVID 1"),
        ({"ADDL": [3, 0, 0]}, "ADDL needs II"),
        ({"CMT": [3, 1, 1]}, "other, body"),
        ({"CMT": [1, 1, 2]}, "data.pivot: {names: CMT, values: DV}"),
    ],
)
def test_a_convention_that_is_not_supported_is_refused_by_name(untrained, change, words):
    frame = pd.DataFrame({"ID": 1, "TIME": [0, 1, 2], "AMT": [5, 0, 0], "DV": [0, 2, 1]} | change)
    with pytest.raises(DataError, match=words):
        untrained(frame, NONMEM, ELIMINATION)


def test_a_clock_that_restarts_does_not_add_up_the_doses(untrained):
    t = np.arange(5.0)
    once = pd.DataFrame({"ID": 1, "TIME": t, "AMT": 100 * (t == 0), "DV": 20 * np.exp(-0.3 * t)})
    plain = {"time": "TIME", "outputs": "DV", "impulses": {"body": "AMT"}, "test": 0, "validation": 0}
    for data in (NONMEM, plain):
        with pytest.raises(DataError, match="column TIME: the clock restarts"):
            untrained(pd.concat([once, once]), data, ELIMINATION)
    assert untrained(once.iloc[[0, 0, 1, 2]], plain, ELIMINATION).fit.train.doses.sum() == 200


@pytest.fixture
def long():
    t = np.arange(6.0)
    return pd.DataFrame({"time": t, "a": np.exp(-t), "b": 1 - np.exp(-t)}).melt("time", var_name="analyte")


def test_a_long_table_gives_an_output_for_each_label(untrained, long):
    data = yaml.safe_load(nnode.init(long))["data"]
    del data["file"]
    assert data == {"pivot": {"names": "analyte", "values": "value"}, "time": "time", "outputs": ["a", "b"]}
    records = untrained(long, data | {"outputs": [], "test": 0, "validation": 0}, {}).fit.train
    np.testing.assert_array_equal(records.outputs[:, 0].T.ravel(), long.value)
    with pytest.raises(ConfigError, match="is not a label in column analyte"):
        untrained(long, data | {"outputs": "c"}, {})


def test_init_recognises_a_dosing_file(tmp_path):
    rows = [
        (n, t, 5 if t == 0 else ".", t or ".", "ab"[t % 2], 60 + n * n, n)
        for n in (1, 2, 3)
        for t in range(4)
    ]
    frame = pd.DataFrame(rows, columns=["id", "time", "amt", "dv", "dvid", "wt", "subject"])
    frame.to_csv(path := tmp_path / "study.csv", index=False)
    config = yaml.safe_load(nnode.init(path))
    assert config["task"] == "dynamics"
    assert config["data"] == {
        "file": str(path),
        "layout": "nonmem",
        "outputs": ["b", "a"],
        "covariates": ["wt"],
    }
    assert nnode.check(config)["rows"] == 4


def test_init_gives_an_infusion_once_and_no_copy_of_the_id():
    t = np.tile([0, 1, 3, 4, 6, 7, 9, 12.0], 3)
    subject, rate = np.repeat([1, 2, 3], 8), 5.0 * (t < 4)
    columns = {"ID": subject, "Subject": subject, "Time": t, "conc": np.sin(t + subject), "Rate": rate}
    data = yaml.safe_load(nnode.init(pd.DataFrame(columns | {"Amt": rate * np.diff(t, append=13)})))["data"]
    del data["file"]
    assert data == {
        "time": "Time",
        "group": "ID",
        "inputs": ["Rate"],
        "interpolation": "hold",
        "outputs": ["conc"],
    }


@pytest.mark.parametrize("task", ["dynamics", "forecast", "regression"])
def test_init_sets_up_the_task_that_it_is_given(task):
    frame = pd.DataFrame({"x": np.cos(np.arange(200.0)), "y": np.sin(np.arange(200.0))})
    for table in (frame, frame.assign(day=pd.date_range("2030-01-01", periods=200))):
        config = yaml.safe_load(nnode.init(table, overrides={"task": task}))
        assert nnode.check(config, {"data.file": table})["task"] == task
