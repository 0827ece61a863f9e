import torch
import torchdiffeq

import nnode
from nnode.ode.packing import members
from tests.ode.public_fields import FIELDS

SETTINGS = {"method": "rk4", "options": {"step_size": 0.05}}


def outcome(library, field, y0):
    ys = members(library.odeint(field, y0, torch.linspace(0, 1, 4), **SETTINGS))
    loss = sum(y.abs().square().mean() for y in ys)
    return ys, torch.autograd.grad(loss, list(field.parameters()), materialize_grads=True)


def test_seventeen_of_twenty_fields_in_common_styles_fuse_and_all_are_right():
    reasons = {}
    for name, build in FIELDS.items():
        field, y0 = build()
        with nnode.ode.tally() as counts:
            found = [outcome(nnode, field, y0) for _ in range(2)]
        torch.testing.assert_close(found, [outcome(torchdiffeq, field, y0)] * 2, rtol=1e-7, atol=1e-9)
        with torch.no_grad():
            ys = nnode.odeint(field, y0, torch.linspace(0, 1, 4), **SETTINGS)
        torch.testing.assert_close(members(ys), found[0][0])
        if counts.executors != {"fused"}:
            (reasons[name],) = counts.reasons
    assert len(FIELDS) == 20
    assert len(reasons) <= 3, reasons
