import numpy as np
import pandas as pd
import pytest

from nnode.errors import ConfigError, DataError

NEURAL = {"kind": "neural_ode"}
DATA = {"time": "t", "outputs": ["y"], "test": 0, "validation": 0}


def ramp(rows=40, **columns):
    return pd.DataFrame({"t": np.arange(rows) * 0.5, "y": np.sin(np.arange(rows) / 3), **columns})


def test_rows_at_one_time_merge(untrained):
    frame = pd.DataFrame({"t": [2, 0, 2, 1, 2], "y": [5, 1, 6, np.nan, np.nan], "d": [1, np.nan, 2, 0, 4]})
    records = untrained(frame, DATA | {"impulses": {"y": "d"}}, NEURAL).fit.train
    assert records.time.tolist() == [0, 1, 2]
    assert records.doses[:, 0].tolist() == [0, 0, 7]
    np.testing.assert_array_equal(records.outputs[..., 0], [[1, np.nan], [np.nan, np.nan], [5, 6]])


@pytest.mark.parametrize(("way", "filled"), [("hold", [1, 1, 1, 3]), ("linear", [1, 1, 2, 3])])
def test_empty_inputs_are_filled_as_they_run(untrained, way, filled):
    frame = ramp(4, u=[np.nan, 1, np.nan, 3])
    task = untrained(frame, DATA | {"inputs": "u", "interpolation": way}, NEURAL)
    assert task.fit.train.inputs[:, 0].tolist() == filled


def test_switched_inputs_are_held_and_smooth_ones_are_not(untrained):
    for u, way in ((np.arange(40) // 8, "hold"), (np.sqrt(np.arange(40)), "fit")):
        assert untrained(ramp(u=u), DATA | {"inputs": "u"}, NEURAL).config.data.interpolation == way


def test_held_out_rows_break_a_record(untrained):
    fit = untrained(ramp(), DATA | {"test": {"rows": "10:20"}, "validation": {"rows": "30:"}}, NEURAL).fit
    assert fit.train.edges.tolist() == [0, 10, 20]
    assert fit.train.at_origin.tolist() == [True, False]
    validation = fit.validation()
    assert validation.table.rows.min() >= 20
    assert validation.time[validation.scored].tolist() == ramp().t[30:].tolist()


def test_without_a_time_column_each_group_has_its_own_clock(untrained):
    frame = ramp(6, id=list("ababab"))
    data = {"dt": 2, "group": "id", "outputs": "y", "test": 0, "validation": 0}
    assert untrained(frame, data, NEURAL).fit.train.time.tolist() == [0, 2, 4, 0, 2, 4]


def test_labels_become_covariates_in_any_letter_case(untrained):
    frame = ramp(6, id=[1, 1, 1, 2, 2, 2], sex=["m", None, "m", "F", "f", "f"])
    task = untrained(frame, DATA | {"group": "id", "covariates": "sex"}, NEURAL)
    assert task.encoding.covariates == ["sex=f", "sex=m"]
    assert task.fit.train.covariates.tolist() == [[0, 1], [1, 0]]


def test_a_formula_may_spell_a_label_in_one_other_way(untrained):
    frame, data = (
        ramp(6, id=[1, 1, 1, 2, 2, 2], sex=list("mmmfff")),
        DATA | {"group": "id", "covariates": "sex"},
    )
    model = {"kind": "equations", "parameters": {"k": 2}, "equations": {"y": "k*`sex=F`"}}
    task = untrained(frame, data, model)
    rates = task.system.field(lambda p: p)(task.system.constant([[0, 1, 0], [0, 0, 1]]))[:, 0]
    assert (rates / task.system.scales.time).tolist() == pytest.approx([2, 0])
    with pytest.raises(ConfigError, match="Unknown name sex=F"):
        untrained(frame, data, model | {"equations": {"y": "k*(`sex=F` + `sex=f`)"}})


@pytest.mark.parametrize("pace", [1e-4, 1e4])
def test_the_time_scale_follows_the_motion_through_noise(untrained, pace):
    t = np.linspace(0, 60, 3000)
    frame = pd.DataFrame({"t": t * pace, "y": np.sin(t) + np.random.default_rng(0).normal(0, 0.2, len(t))})
    assert untrained(frame, DATA, NEURAL).scales.time == pytest.approx(1.1 * pace, rel=0.3)


def test_a_dose_on_every_row_is_queried(untrained, caplog):
    untrained(ramp(d=4.0), DATA | {"impulses": {"y": "d"}}, NEURAL)
    assert "repeats on every row" in caplog.text


@pytest.mark.parametrize(
    ("frame", "data", "words"),
    [
        (ramp(), {"test": 0.25, "warmup": 10}, "no observation after the warm-up: data.warmup is 10"),
        (ramp(t=[0, 1] * 20, u=range(40)), {"inputs": "u"}, "same time and another value"),
        (ramp(w=range(40)), {"covariates": "w"}, "one value in each record"),
        (ramp(u=np.nan), {"inputs": "u"}, "no value in the whole record"),
        (ramp(y=np.nan), {}, "no value in the training rows"),
        (ramp(t=1), {}, "after its first time"),
        (ramp(), {"outputs": "z"}, "no column z"),
        (ramp(), {"inputs": "y"}, "names the column y twice"),
        (ramp(), {"dt": 1}, "time or dt, not both"),
        (ramp(), {"time": None}, "needs time"),
    ],
)
def test_mistakes_are_named(untrained, frame, data, words):
    with pytest.raises((ConfigError, DataError), match=words):
        untrained(frame, DATA | data, NEURAL)


def test_log_mse_names_the_cell_that_is_not_positive(untrained):
    with pytest.raises(DataError, match=r"column y: train.loss log_mse needs values above zero"):
        untrained(ramp(), DATA, NEURAL, train={"loss": "log_mse"})
