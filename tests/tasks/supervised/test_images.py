import gzip

import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.data import read_table
from nnode.data.builtin import simulate
from nnode.errors import DataError
from nnode.tasks.classification.images.network import warp
from nnode.tasks.classification.images.shapes import recognised_shape

SHAPES = simulate("shapes")
IMAGES = (255 * SHAPES.drop(columns="label")).to_numpy(np.uint8).reshape(-1, 16, 16)
LABELS = pd.factorize(SHAPES.label)[0].astype(np.uint8)
BRIEF = {"model.kind": "resnet", "model.width": 8, "model.depth": 1, "train.steps": 4}


def idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def saved(folder, form, rows=slice(120)):
    images, labels, path = IMAGES[rows], LABELS[rows], folder / form
    flat = images.reshape(len(images), -1)
    match form:
        case "train-images-idx3-ubyte.gz":
            idx(folder / "train-labels-idx1-ubyte", labels)
            idx(path, images)
        case "x_train.npy":
            np.save(path, images[..., None].astype(np.float64))
            np.save(folder / "y_train.npy", np.eye(3)[labels])
        case "set.npz":
            np.savez_compressed(path, pictures=images[:, None], kinds=labels[:, None])
        case "last.csv" | "first.csv":
            np.savetxt(path, np.c_[flat, labels] if form == "last.csv" else np.c_[labels, flat], "%d", ",")
        case "named.csv":
            pd.DataFrame(flat).add_prefix("pixel").assign(label=labels).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("kind", ["resnet", "neural_ode"])
def test_convolutions_beat_the_linear_baseline(fit, kind):
    run = fit(
        "classification",
        SHAPES,
        None,
        BRIEF | {"model.kind": kind, "train.steps": 120, "train.batch_size": 32},
    )
    assert run.metrics["test"]["accuracy"] > max(run.metrics["baselines"]["linear"]["accuracy"], 0.85)


def test_the_default_jitter_does_not_hide_classes_that_differ_by_one_pixel(fit, tmp_path):
    rng = np.random.default_rng(0)
    height = rng.integers(10, 14, 400)
    lines = np.exp(-((np.arange(24)[:, None] - height[:, None, None]) ** 2) / 2)
    np.savez(tmp_path / "lines.npz", x=lines + rng.normal(0, 0.1, (400, 24, 12)), y=height)
    run = fit("classification", tmp_path / "lines.npz", None, {"model.width": 32, "train.steps": 200})
    assert run.metrics["test"]["accuracy"] > 0.98


def test_every_form_of_file_gives_the_same_model_and_each_reads_the_others(fit, tmp_path):
    forms = ["train-images-idx3-ubyte.gz", "x_train.npy", "set.npz", "last.csv", "first.csv", "named.csv"]
    files = [saved(tmp_path, form) for form in forms]
    runs = [nnode.load(fit("classification", file, None, BRIEF).path) for file in files]
    for run in runs[1:]:
        torch.testing.assert_close(run.model.state_dict(), runs[0].model.state_dict())
    expected = runs[0].evaluate(files[0])["log_loss"]
    for run, file in [
        *((runs[0], file) for file in files),
        *((run, files[0]) for run in runs),
        (runs[3], files[4]),
    ]:
        assert run.evaluate(file)["log_loss"] == pytest.approx(expected, 1e-4), (run.config.data.file, file)
    np.savetxt(tmp_path / "bare.csv", IMAGES[:120].reshape(120, -1), "%d", ",")
    for run in runs:
        np.testing.assert_allclose(run.predict(tmp_path / "bare.csv"), runs[0].predict(files[0]), atol=1e-4)


def test_an_archives_own_test_images_are_the_test_part_and_change_no_weight(fit, tmp_path):
    runs = []
    for start in (100, 200):
        test = slice(start, start + 30)
        path = tmp_path / f"{start}.npz"
        np.savez(path, x_train=IMAGES[:100], y_train=LABELS[:100], x_test=IMAGES[test], y_test=LABELS[test])
        runs.append(fit("classification", path, None, BRIEF))
        assert pd.read_csv(runs[-1].path / "predictions.csv").label_true.tolist() == LABELS[test].tolist()
    runs.append(nnode.train(runs[0].path / "config.yaml", out=tmp_path / "again"))
    for run in runs[1:]:
        torch.testing.assert_close(run.model.state_dict(), runs[0].model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["momentum", "reversible", "antisymmetric", "highway"])
def test_the_variants_take_colour_images_that_are_not_square(fit, tmp_path, variant):
    images = np.stack([IMAGES[:40, :, :11]] * 3, axis=-1)
    np.savez(tmp_path / "colour.npz", images=images, labels=np.array(["a", "b", "c"])[LABELS[:40]])
    run = fit("classification", tmp_path / "colour.npz", None, BRIEF | {"model.variant": variant})
    found = run.model.portable().module(torch.tensor(images).permute(0, 3, 1, 2).float()).detach()
    np.testing.assert_allclose(found, run.predict(tmp_path / "colour.npz").drop(columns="label"), atol=1e-5)


def test_only_pictures_are_recognised_as_pictures():
    def shape(rows):
        table = read_table(pd.DataFrame(rows.reshape(len(rows), -1)).add_prefix("c"))
        return recognised_shape(table, table.names)

    noise, colour = np.random.default_rng(0).normal(size=(50, 256)), IMAGES[:150].reshape(50, 3, 16, 16)
    assert shape(IMAGES[:50]) == [16, 16]
    assert (shape(colour), shape(colour.transpose(0, 2, 3, 1))) == ([3, 16, 16], [16, 16, 3])
    assert shape(noise) is shape(noise.cumsum(axis=1)) is shape(1 * (noise > 2)) is None


def test_an_offset_of_one_pixel_shifts_the_image():
    images, offsets = torch.tensor(IMAGES[:2, None]).float(), torch.zeros(2, 2, 3)
    offsets[:, 0, 2] = 2 / 16
    torch.testing.assert_close(warp(images, offsets)[..., :-1], images[..., 1:], atol=1e-3, rtol=0)


def test_files_that_do_not_fit_are_refused(fit, tmp_path):
    run = fit("classification", saved(tmp_path, "set.npz"), None, BRIEF)
    np.save(tmp_path / "small.npy", IMAGES[:5, :12, :12])
    np.save(tmp_path / "unit.npy", IMAGES[:5] / 255)
    np.savez(tmp_path / "uneven.npz", images=IMAGES[:5], labels=LABELS[:4])
    np.savez(tmp_path / "objects.npz", images=IMAGES[:5], labels=np.array([{}] * 5))
    whole = idx(tmp_path / "unlabelled", IMAGES[:5])
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-1])
    (tmp_path / "huge").write_bytes(bytes([0, 0, 8, 3]) + b"\xff" * 12)
    messages = {
        "small.npy": r"shape \[1, 12, 12\]",
        "unit.npy": "same scale",
        "uneven.npz": "4 labels for 5 images",
        "objects.npz": "cannot be read",
        "unlabelled": "has no labels",
        "cut": "damaged",
        "huge": "huge",
    }
    for name, message in messages.items():
        with pytest.raises(DataError, match=message):
            run.evaluate(tmp_path / name)
    assert len(run.predict(whole)) == 5
