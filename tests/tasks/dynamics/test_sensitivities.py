import numpy as np
import pandas as pd
import pytest
import torch

from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.windows import Windows

FIXED = {"solver": {"method": "rk4", "steps": 2}}
EQUATIONS = {
    "kind": "equations",
    "parameters": {"a": {"init": 0.7, "min": 0}, "b": {"init": 0.4, "min": 0, "max": 1}, "c": -0.3},
    "networks": {"net": {"width": 3}},
    "define": {"flow": "a*x"},
    "equations": {"x": "u - flow + c*sin(t)", "z": "flow - b*z + net(x, z)"},
    "initial": {"x": "b*w"},
    "observe": {"y": "z/(a*w)"},
}
MODELS = {
    "neural_ode": {"kind": "neural_ode", "width": 3, "depth": 3, "time_dependent": True, **FIXED},
    "resnet": {"kind": "resnet", "width": 3, "depth": 2},
    "mlp": {"kind": "mlp", "width": 3},
    "lotka_volterra": {"kind": "lotka_volterra", "states": 2, **FIXED},
    "riccati": {"kind": "riccati", "states": 2, **FIXED},
    "s_system": {"kind": "s_system", "states": 2, **FIXED},
    "equations": EQUATIONS | FIXED,
    "adaptive": EQUATIONS | {"solver": {"rtol": 1e-11, "atol": 1e-11}},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_jacobian_equals_finite_differences(untrained, name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [1] * 9 + [2] * 4, "t": rng.uniform(0, 2, 13), "y": rng.uniform(1, 2, 13)})
    frame = frame.assign(u=rng.normal(size=13), w=frame.id + 1.0, dose=rng.choice([0, 1.0], 13))
    frame.loc[3, "y"] = np.nan
    frame = pd.concat([frame, frame.iloc[[5]].assign(y=1.5, dose=0)])
    data = {"time": "t", "group": "id", "outputs": ["y"], "inputs": ["u"], "covariates": ["w"]}
    task = untrained(frame, data | {"impulses": {"x": "dose"}, "test": 0, "validation": 0}, MODELS[name])
    system, records = task.system, task.fit.train
    shooting = Shooting(system, Windows.cover(records, 4, 100, system.centre), task.error_model, 0.1)
    parameters, generator = list(system.parameters()), torch.Generator().manual_seed(0)

    def random(like):
        return torch.randn(like.shape, generator=generator, dtype=torch.float64)

    with torch.no_grad():
        for parameter in parameters:
            parameter.copy_(0.1 * random(parameter))
        nodes = 0.3 * random(torch.empty(len(shooting.windows), 2))
        (part,) = shooting.linearise(nodes, parameters)
        shift, turns = random(nodes), [random(parameter) for parameter in parameters]

        def residuals(step, move):
            for parameter, turn in zip(parameters, turns, strict=True):
                parameter += move * turn
            return shooting.residuals(nodes + step * shift)

        differences = (residuals(1e-5, 1e-5) - residuals(-1e-5, -2e-5)) / 2e-5
    slopes = (part.local @ shift[..., None])[..., 0] + part.shared @ torch.cat([t.flatten() for t in turns])
    assert differences.abs().max() > 0.1
    torch.testing.assert_close(slopes, differences, rtol=1e-5, atol=1e-5)
