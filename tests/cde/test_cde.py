"""Paths against torchcde and SciPy, and solves against torchcde and closed forms."""

import math

import numpy as np
import pytest
import torch
import torchcde
from scipy.interpolate import CubicSpline
from torch import nn
from torch.autograd import grad, gradcheck

import nnode
from nnode import cde
from nnode.errors import UsageError

KINDS = {
    "linear_interpolation_coeffs": "LinearInterpolation",
    "hermite_cubic_coefficients_with_backward_differences": "CubicSpline",
    "natural_cubic_coeffs": "CubicSpline",
    "natural_cubic_spline_coeffs": "CubicSpline",
}


def path(library, kind, x, t=None):
    return getattr(library, KINDS[kind])(getattr(library, kind)(x, t), t)


def with_gaps(*shape):
    x = torch.randn(shape).where(torch.rand(shape) > 0.4, torch.nan)
    x[0, ..., 0] = torch.nan
    return x


@pytest.mark.parametrize("length", [2, 3, 8, 13])
@pytest.mark.parametrize("kind", KINDS)
def test_paths_with_gaps_equal_those_of_torchcde(kind, length):
    x, t, results = with_gaps(2, 3, length, 2).requires_grad_(), torch.rand(length).add(0.1).cumsum(0), []
    times = torch.cat([t, torch.linspace(-1, 9, 11)])
    for library in (cde, torchcde):
        own = path(library, kind, x, t)
        values = getattr(library, kind)(x, t), own.evaluate(times), own.derivative(times), own.evaluate(0.7)
        results.append((values, grad(values[1].sum(), x), own.interval, own.grid_points))
    torch.testing.assert_close(*results)


def test_a_natural_spline_is_that_of_scipy():
    x, t = torch.randn(300, 2), torch.rand(300).add(0.01).cumsum(0)
    times = torch.linspace(t[0], t[-1], 1000)
    truth = CubicSpline(t.numpy(), x.numpy(), bc_type="natural")(times.numpy())
    np.testing.assert_allclose(path(cde, "natural_cubic_coeffs", x, t).evaluate(times), truth, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*begin")
def test_a_rectilinear_path_equals_that_of_torchcde():
    x = torch.cat([with_gaps(3, 6, 2), torch.rand(3, 6, 1).cumsum(1)], 2)
    torch.testing.assert_close(
        *(library.linear_interpolation_coeffs(x, rectilinear=2) for library in (cde, torchcde))
    )


class Field(nn.Linear):
    def __init__(self):
        super().__init__(3, 6)

    def forward(self, t, z):
        return (super().forward(z) + t / 5).tanh().unflatten(-1, (3, 2))


@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
@pytest.mark.parametrize("times", [[0, 2.5, 4], [3.5, 0.5]])
@pytest.mark.parametrize("kind", list(KINDS)[1:3])
def test_values_and_gradients_equal_those_of_torchcde(kind, times, batch, executor):
    x, z0 = (torch.randn(*batch, *shape, requires_grad=True) for shape in ((5, 2), (3,)))
    field, results, settings = (
        Field(),
        [],
        {"method": "rk4", "options": {"step_size": 0.25}, "adjoint": False},
    )
    for library, own in ((torchcde, {}), (cde, {"executor": executor})):
        with nnode.ode.tally() as counts:
            zs = library.cdeint(path(library, kind, x), field, z0, torch.tensor(times), **settings, **own)
        results.append((zs, grad(zs.sin().sum(), [x, z0, field.weight])))
    torch.testing.assert_close(*results)
    assert counts.executors == {"fused" if executor == "auto" else "torch"}, counts.reasons


@pytest.mark.parametrize(
    "settings", [{}, {"method": "rk4", "options": {"step_size": 0.07}}, {"adjoint_rtol": 1e-7}]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_short_spike_is_not_stepped_over(kind, settings, executor):
    """dz = z·dX gives z = exp(X), here at the tip of a spike in a path that is otherwise flat."""
    x, t = torch.zeros(1, 5, 1), torch.tensor([0, 2, 2.01, 2.02, 3])
    x[0, 2] = 0.002
    control = path(cde, kind, x, t)
    zs = cde.cdeint(control, lambda t, z: z[..., None], torch.ones(1, 1), t, executor=executor, **settings)
    assert zs.flatten().tolist() == pytest.approx([1, 1, math.exp(0.002), 1, 1], abs=2e-4)


@pytest.mark.parametrize("kind", list(KINDS)[:3])
def test_gradients_by_the_times_of_the_knots_and_of_the_outputs(kind, executor):
    field, x, z0 = Field(), torch.randn(2, 4, 2), torch.randn(2, 3)

    def solution(knots, t):
        return cde.cdeint(path(cde, kind, x, knots), field, z0, t, rtol=1e-9, atol=1e-10, executor=executor)

    times = [torch.tensor(each, requires_grad=True) for each in ([0, 0.3, 0.5, 1], [0.1, 0.4, 0.9])]
    assert gradcheck(solution, times, eps=1e-5, atol=1e-4, fast_mode=True)


def test_a_tuple_of_controls_with_a_product_of_its_own():
    class Growth:
        def prod(self, t, z, slopes):
            return z[0] * slopes[0], -z[1] * slopes[1]

    xs = torch.randn(2, 4, 1), torch.randn(4, 3)
    control = cde.TupleControl(*map(cde.LinearInterpolation, xs))
    zs = cde.cdeint(control, Growth(), (torch.ones(2, 1), torch.ones(3)), control.grid_points, rtol=1e-8)
    truths = (xs[0] - xs[0][:, :1]).exp(), (xs[1][:1] - xs[1]).exp()
    torch.testing.assert_close(zs, truths, rtol=1e-4, atol=1e-5)


def test_a_field_of_the_wrong_shape_is_named():
    control = cde.LinearInterpolation(torch.randn(4, 5, 2))
    with pytest.raises(UsageError, match=r"must return \[4, 3, 2\]"):
        cde.cdeint(control, lambda t, z: z, torch.ones(4, 3), control.interval)
