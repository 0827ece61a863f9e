import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import nnode
from nnode.data.builtin import simulate
from nnode.errors import ConfigError, DataError
from nnode.tasks.sequences.augmentation import augmented
from tests.conftest import PIXEL

KINDS = ["neural_cde", "ode_rnn", "rnn"]
ROLES = {"group": "id", "time": "t", "target": "turn"}


def circles(records=120):
    """Arcs that turn either way from any angle, so that only the order of the rows tells the direction."""
    rng = np.random.default_rng(0)
    record = np.repeat(np.arange(records), rng.integers(5, 9, records))
    t = 2 * (np.sort(record + rng.random(len(record))) - record)
    speed = rng.choice([-1, 1], records) * rng.uniform(0.8, 1.5, records)
    point = np.exp(1j * (rng.uniform(0, 2 * np.pi, records)[record] + speed[record] * t))
    x = np.where(rng.random(len(t)) < 0.1, np.nan, point.real)
    turn = np.where(speed > 0, "left", "right")[record]
    return pd.DataFrame({"id": record, "t": t, "x": x, "y": point.imag, "turn": turn})


def config(frame, kind="neural_cde", steps=1, **data):
    model = {"kind": kind, "width": 16}
    return {
        "task": "sequences",
        "data": {"file": frame, **ROLES, **data},
        "model": model,
        "train": {"steps": steps},
    }


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnode.runs.figures.draw", lambda plot: PIXEL)
        yield lambda *given, **data: nnode.train(config(*given, **data), out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def runs(train):
    return {kind: train(circles(200), kind, 150, noise=0.0, dropout=0.0) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_what_only_the_order_tells(runs, kind):
    metrics = runs[kind].metrics
    assert metrics["test"]["accuracy"] > 0.9 > metrics["baselines"]["linear"]["accuracy"] + 0.15
    assert "better than every baseline" in runs[kind].about["verdict"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prediction_depends_on_its_record_alone(runs, kind):
    frame = circles(20).drop(columns="turn")
    frame = frame[(frame["id"] != 3) | (frame["id"].shift() != 3)]  # a record of one row
    together = runs[kind].predict(frame)
    assert list(together) == ["id", "turn", "probability_left", "probability_right"]
    alone = pd.concat([runs[kind].predict(rows) for _, rows in frame.groupby("id")], ignore_index=True)
    pd.testing.assert_frame_equal(together, alone, atol=1e-5)
    # Neither the order of the rows, nor the origin of the time, nor a row without values matters.
    empty = frame.assign(t=frame["t"] - 0.01, x=np.nan, y=np.nan)
    other = pd.concat([frame, empty]).sample(frac=1, random_state=0).assign(t=lambda rows: rows["t"] + 1e9)
    found = runs[kind].predict(other)
    assert found["id"].tolist() == other["id"].unique().tolist()
    pd.testing.assert_frame_equal(found.sort_values("id", ignore_index=True), together, atol=1e-4)


@pytest.mark.parametrize("kind", ["ode_rnn", "rnn"])  # The stored run exports a neural_cde.
def test_the_export_predicts_as_the_run_does(train, kind, tmp_path):
    frame = circles(20).groupby("id").head(2)[:-1]
    run = train(frame, kind, 10)
    nnode.export(run, tmp_path / "model.pt2")
    records = [torch.tensor(rows[["t", "x", "y"]].to_numpy()).float() for _, rows in frame.groupby("id")]
    padded = torch.nn.utils.rnn.pad_sequence(records, batch_first=True, padding_value=torch.nan)
    found = torch.export.load(tmp_path / "model.pt2").module()(padded).detach()
    np.testing.assert_allclose(found, run.predict(frame).iloc[:, 2:], atol=1e-5)


def test_a_number_in_its_units_from_dates_a_category_and_the_last_rows(train):
    frame = circles()
    by_record = frame.groupby("id")
    site = np.array(["north", "south"])[frame["id"] % 2]
    number = (
        500
        + 30 * (by_record["t"].transform("max") - by_record["t"].transform("min"))
        + 40 * (site == "north")
    )
    frame = frame.assign(
        id="p" + frame["id"].astype(str),
        t=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["t"], "D"),
        site=site,
        turn=number.where(frame["id"] != frame["id"].shift(-1)),
    )
    run = train(frame, "neural_cde", 200)
    assert (run.config.data.target_kind, run.config.data.noise) == ("number", 0)
    assert run.metrics["test"]["r2"] > 0.95
    written = pd.read_csv(run.path / "predictions.csv").set_index("id")
    np.testing.assert_allclose(written["turn_true"], frame.groupby("id")["turn"].last()[written.index])
    assert run.evaluate(frame[frame["id"].isin(written.index)]) == pytest.approx(
        run.metrics["test"], rel=1e-3
    )
    with pytest.raises(DataError, match="must hold dates"):
        run.predict(frame.assign(t=1.0))


def test_numbered_classes_are_labels_and_unlabelled_records_and_ids_are_left_out(train):
    frame = circles(60)
    frame = frame.assign(
        turn=(frame["id"] % 3).where(frame["id"] > 1), line=frame.index, patient_id=frame["id"]
    )
    run = train(frame)
    notes = " ".join(run.about["notes"])
    for words in ("3 values of turn are read as labels", "Left out 2 records", "IDs: line, patient_id"):
        assert words in notes
    assert len(run.predict(frame)) == 60
    assert "rmse" in train(frame, target_kind="number").metrics["test"]


def test_a_label_that_the_default_noise_hides_is_still_learned(train):
    rng, record = np.random.default_rng(0), np.repeat(np.arange(120), 2)
    x = rng.normal(size=120)[record]
    frame = pd.DataFrame({"id": record, "x": x, "y": x + 0.3 * (record % 2), "turn": record % 2})
    run = train(frame, "rnn", 500, time=None)
    assert run.config.data.noise > 0.25
    assert run.metrics["test"]["log_loss"] < 0.2


def test_a_test_file_may_reuse_the_names_of_records(train):
    run = train(circles(30), test={"file": circles(12)}, time=None)
    assert pd.read_csv(run.path / "predictions.csv")["id"].tolist() == list(range(12))


def test_a_target_that_varies_is_refused_with_both_lines(tmp_path, runs):
    frame = circles(20)
    frame.loc[:2, "turn"] = [None, "left", "right"]
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    message = (
        "a.csv, line 4, column turn: the target varies within id 0. It is right here, and left in line 3"
    )
    for attempt in (config(path), config(circles(20), test={"file": path})):
        with pytest.raises(DataError, match=message):
            nnode.check(attempt)
    with pytest.raises(DataError, match=message):
        runs["rnn"].evaluate(path)


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        ({}, {"test": {"rows": "2:"}}, "data.test cuts id 0 in two"),
        ({}, {"features": ["x", "turn"]}, "in data.target and data.features"),
        ({}, {"target_kind": "number"}, "the target holds labels"),
        ({"id": 1, "turn": "left"}, {}, "only one record"),
        ({"id": lambda rows: rows.index}, {}, "every id has one row"),
        ({"x": 1.0, "y": 2.0}, {}, "nothing to predict from"),
        ({"t": lambda rows: rows["t"].mask(rows.index == 5)}, {}, "column t: the cell has no value"),
    ],
)
def test_bad_data_gets_one_clear_error(change, data, message):
    with pytest.raises((ConfigError, DataError), match=message):
        nnode.check(config(circles(20).assign(**change), **data))


def test_levenberg_marquardt_is_refused():
    with pytest.raises(ConfigError, match="no lm optimiser"):
        nnode.check(config(circles(20)), {"train.optimizer": "lm"})


def test_data_unlike_the_training_data_is_pointed_out(runs, caplog):
    frame = circles(3)
    runs["neural_cde"].predict(frame.assign(t=frame["t"] * 60, y=frame["y"] + 10))
    assert "same unit" in caplog.text
    assert "far outside the training range" in caplog.text
    with pytest.raises(DataError, match="million standard deviations"):
        runs["neural_cde"].predict(frame.assign(y=1e300))


def test_augmentation_drops_whole_rows_and_disturbs_only_numbers():
    batch = np.tile(np.arange(10.0)[:, None], (2000, 1, 3))
    batch[::2, 1:] = np.nan
    found = augmented(batch, np.array([False, True, False]), 0.5, 0.3, np.random.default_rng(0))
    lengths = np.isfinite(found[..., 0]).sum(1)
    assert (lengths[::2] == 1).all()
    assert lengths[1::2].mean() == pytest.approx(7, rel=0.03)
    assert ((np.diff(found[..., 0]) > 0) | np.isnan(found[:, 1:, 0])).all()
    np.testing.assert_array_equal(found[..., 2], found[..., 0])
    assert np.nanstd(found[..., 1] - found[..., 0]) == pytest.approx(0.5 * 2**0.5, rel=0.04)


@pytest.mark.parametrize(
    ("frame", "target", "roles"),
    [
        (simulate("strokes")[:900], None, ["stroke", "t", "shape"]),
        (circles().sample(frac=1, random_state=0), None, ["id", "t", "turn"]),
        (circles().rename(columns={"t": "depth"}), None, ["id", "depth", "turn"]),
        (circles().rename(columns={"turn": "Label"}).iloc[:, ::-1], None, ["id", "t", "Label"]),
        (circles().assign(dose="low").iloc[:, [5, 0, 1, 2, 3, 4]], None, ["id", "t", "turn"]),
        (simulate("doses"), "weight", ["subject", "time", "weight"]),
    ],
)
def test_init_recognises_sequences(frame, target, roles):
    text = nnode.init(frame, target)
    assert "run of 0" not in text
    found = yaml.safe_load(text)
    assert [found["task"], *(found["data"][key] for key in ROLES)] == ["sequences", *roles]
    found["data"]["file"] = frame
    assert nnode.check(found)["task"] == "sequences"


def test_init_keeps_the_task_when_one_target_is_mistyped_and_training_names_it():
    frame = circles()
    frame.loc[0, "turn"] = next(label for label in frame["turn"] if label != frame.loc[0, "turn"])
    found = yaml.safe_load(nnode.init(frame, "turn"))
    assert found["task"] == "sequences"
    found["data"]["file"] = frame
    with pytest.raises(DataError, match="turn"):
        nnode.check(found)


def test_init_does_not_take_a_covariate_for_a_target():
    doses, spirals = simulate("doses"), simulate("spirals")
    for frame in (doses.assign(sex=doses["subject"] % 2), spirals.assign(mass=spirals["spiral"] ** 0.5)):
        assert yaml.safe_load(nnode.init(frame))["task"] == "dynamics"
