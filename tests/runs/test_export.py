import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nnode
from nnode.errors import RunError

pytestmark = pytest.mark.usefixtures("no_figures")

ROOT = Path(__file__).parents[2]
FRAME = pd.DataFrame(np.random.default_rng(0).normal([500, 0], [40, 0.01], (60, 2)), columns=["a", "b"])
ROWS = np.array(FRAME[:7], np.float32)


def trained(tmp_path, **model):
    data = {"file": FRAME.assign(y=FRAME.a * FRAME.b + 70), "target": "y"}
    config = {"task": "regression", "data": data, "model": model, "train": {"steps": 30, "lr": 0.05}}
    return nnode.train(config, out=tmp_path / "run")


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "mlp"},
        {"kind": "resnet", "variant": "reversible", "depth": 2},
        {"kind": "neural_ode", "time_dependent": True, "solver": {"method": "midpoint", "steps": 2}},
    ],
    ids=lambda model: model["kind"],
)
def test_a_pt2_file_predicts_from_raw_columns(tmp_path, model):
    run = trained(tmp_path, width=4, **model)
    exported = nnode.export(run.path, tmp_path / "out" / "model.pt2")
    assert (exported.inputs, exported.outputs, exported.deviation) == (["a", "b"], ["y"], None)
    found = torch.export.load(exported.path).module()(torch.from_numpy(ROWS)).detach()
    np.testing.assert_allclose(found, run.predict(FRAME[:7]), rtol=1e-5)
    with zipfile.ZipFile(exported.path) as archive:
        assert not any(str(ROOT).encode() in archive.read(name) for name in archive.namelist())


def test_an_adaptive_model_goes_to_onnx_in_fixed_steps_with_its_deviation(tmp_path, command):
    runtime = pytest.importorskip("onnxruntime")
    run, out = (
        trained(tmp_path, kind="neural_ode", width=4, solver={"method": "tsit5", "rtol": 1e-2}),
        tmp_path / "model.onnx",
    )
    done = command("export", run.path, "--out", out)
    assert (done.code, done.err, "fixed RK4 steps" in done.out) == (0, "", True)
    session = runtime.InferenceSession(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["inputs"]) == ["a", "b"]
    error = np.abs(session.run(None, {"input": ROWS})[0] - run.predict(FRAME[:7]).to_numpy()).max()
    assert error <= 5 * float(done.out.split()[-1].rstrip(".")) + 1e-4 < 0.1
    assert str(ROOT).encode() not in out.read_bytes()


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_cannot_be_exported_is_refused_in_one_line(tmp_path):
    run = trained(tmp_path, kind="custom", module=Branching)
    with pytest.raises(RunError, match=r"^This model cannot be exported: .*$"):
        nnode.export(run, tmp_path / "model.pt2")
    with pytest.raises(RunError, match="must end in"):
        nnode.export(run, tmp_path / "model.pth")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_pde_exports_with_its_ansatz(tmp_path):
    problem = {"domain": {"x": [0, 1]}, "unknowns": ["u"], "residual": "d(u, x) - u", "points": 16}
    problem["ansatz"] = {"u": "1 + x*net"}
    config = {"task": "pde", "problem": problem, "model": {"width": 4}, "train": {"steps": 5}}
    run = nnode.train(config, out=tmp_path / "run")
    model = torch.export.load(nnode.export(run, tmp_path / "model.pt2").path).module()
    x = torch.tensor([[0.0], [0.5]], dtype=run.model.dtype)
    np.testing.assert_allclose(
        model(x).detach(), run.predict(pd.DataFrame({"x": [0, 0.5]}))[["u"]], rtol=1e-5
    )
