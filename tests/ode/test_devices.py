"""Solves on a GPU give what they give on the CPU. Without one, these tests are skipped."""

import copy

import pytest
import torch
from torch import nn

import nnode
from nnode.ode import Impulses, Signal
from tests.ode.test_recording import FIELDS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
close = {"check_device": False, "rtol": 1e-5, "atol": 1e-6}


def outcome(net, device, **settings):
    torch.manual_seed(1)
    net = copy.deepcopy(net).to(device)
    leaves = [torch.randn(shape).to(device).requires_grad_() for shape in [(5, 3), (3, 5, 1), (1, 5, 3)]]
    y0, values, jumps = leaves
    t = torch.linspace(0, 1, 4, device=device, requires_grad=True)
    signal, impulses = Signal([0, 0.4, 1], values, "linear"), Impulses([0.5], jumps)
    solution = nnode.solve(
        lambda t, y, u: net(y) * t.cos() + u, y0, t, inputs=signal, impulses=impulses, rtol=1e-8, **settings
    )
    results = solution.ys, *torch.autograd.grad(solution.ys.sin().sum(), [*leaves, t, *net.parameters()])
    assert all(x.device.type == device for x in results)
    return results, solution.stats.executor


@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_a_small_field_runs_on_the_host_unless_torch_is_asked_for(executor, method):
    net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3))
    found, used = outcome(net, "cuda", executor=executor, method=method)
    torch.testing.assert_close(found, outcome(net, "cpu", method=method)[0], **close)
    assert used == ("fused" if executor == "auto" else "torch")


def test_a_large_field_stays_on_its_device():
    net = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64)).cuda()
    solution = nnode.solve(lambda t, y: net(y), torch.randn(4000, 64, device="cuda"), [0, 1])
    assert "its own device" in solution.stats.reason


@pytest.mark.parametrize("name", FIELDS)
def test_any_field_works_with_cuda_as_the_default_device(name):
    net, y0, results = nn.Linear(4, 4), torch.randn(4, 4), []
    for device in ("cpu", "cuda"):
        own = copy.deepcopy(net).to(device)
        with torch.device(device):
            start, t = y0.to(device).requires_grad_(), torch.linspace(0, 1, 6)
            ys = nnode.odeint(lambda t, y, own=own: FIELDS[name][0](own, t, y), start, t, method="rk4")
            gradients = torch.autograd.grad(
                ys.sin().sum(), [start, *own.parameters()], materialize_grads=True
            )
        results.append((ys, gradients))
    torch.testing.assert_close(*results, **close)
