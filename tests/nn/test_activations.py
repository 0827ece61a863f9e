import math

import numpy as np
import pytest
import torch
from scipy import special

from nnode.config.activations import ACTIVATIONS
from nnode.errors import ModelError
from nnode.nn import Activation, inverse_softplus

X = np.linspace(-4, 4, 41) + 0.013
DEFINITIONS = {
    "identity": ({}, X),
    "relu": ({}, np.maximum(X, 0)),
    "leaky_relu": ({"slope": 0.2}, np.maximum(X, 0.2 * X)),
    "tanh": ({}, np.tanh(X)),
    "sigmoid": ({"slope": 3}, 1 / (1 + np.exp(-3 * X))),
    "heaviside": ({"surrogate_slope": 2}, np.heaviside(X, 1)),
    "piecewise_linear": ({"alpha": 2}, np.clip(X / 2, -1, 1)),
    "softplus": ({}, np.log(1 + np.exp(X))),
    "gaussian": ({"a": -2, "b": 0.5, "c": 1}, -2 * np.exp(-0.5 * (X - 1) ** 2)),
    "silu": ({}, X * special.expit(X)),
    "gelu": ({}, X * special.ndtr(X)),
    "elu": ({"alpha": 0.7}, np.where(X > 0, X, 0.7 * np.expm1(X))),
    "sine": ({"frequency": 3}, np.sin(3 * X)),
    "relu3": ({}, np.maximum(X, 0) ** 3),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_value_and_derivative(name):
    constants, expected = DEFINITIONS[name]
    activation, z = Activation(name, **constants), torch.tensor(X, requires_grad=True)
    value = activation(z)
    np.testing.assert_allclose(value.detach(), expected, rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(activation.derivative(z), torch.autograd.grad(value.sum(), z)[0])


@pytest.mark.parametrize("name", ["tanh", "sine", "silu", "gaussian"])
def test_higher_derivatives_equal_differences_of_the_lower_ones(name):
    activation, z, h = Activation(name, **DEFINITIONS[name][0]), torch.tensor(X), 1e-5
    with torch.no_grad():
        below, found, above = (torch.stack(activation.derivatives(z + shift, 6)) for shift in (-h, 0, h))
    torch.testing.assert_close(found[1:], (above - below)[:-1] / (2 * h), rtol=1e-6, atol=1e-6)


def test_the_sigmoid_gives_tanh_and_tends_to_heaviside():
    z = torch.tensor(X)
    torch.testing.assert_close(2 * Activation("sigmoid", slope=2)(z) - 1, z.tanh())
    torch.testing.assert_close(Activation("sigmoid", slope=1e4)(z), Activation("heaviside")(z))


def test_heaviside_is_one_at_zero_and_trains_by_a_sigmoid():
    z = torch.zeros(1, requires_grad=True)
    value = Activation("heaviside", surrogate_slope=8)(z)
    assert (value.item(), torch.autograd.grad(value, z)[0].item()) == (1, 2)


def test_softplus_identities_hold_far_from_zero():
    softplus, z = Activation("softplus"), torch.tensor([-600, -25, -1, 0.5, 21, 39, 800], dtype=torch.float64)
    torch.testing.assert_close(softplus(z) - softplus(-z), z, rtol=1e-15, atol=1e-15)
    torch.testing.assert_close(inverse_softplus(softplus(z)), z, rtol=1e-14, atol=0)


def test_a_gaussian_of_unit_mass_tends_to_the_delta():
    z = torch.linspace(-2, 2, 40_001, dtype=torch.float64)
    peak = Activation("gaussian", a=math.sqrt(1e4 / math.pi), b=1e4, c=0.5)
    assert torch.trapezoid(peak(z) * z.cos(), z).item() == pytest.approx(math.cos(0.5), rel=1e-4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("Tanhh", "Did you mean tanh"),
        ({"slope": 2}, "needs a name"),
        ({"name": "tanh", "slope": 2}, "no parameter 'slope'"),
        ({"name": "sigmoid", "slope": 0}, "positive"),
        ({"name": "sigmoid", "slope": "steep"}, "finite number"),
        ({"name": "gaussian", "c": math.nan}, "finite number"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(ModelError, match=message):
        Activation(spec)


def test_the_higher_derivatives_of_relu_are_zero():
    found = Activation("relu").derivatives(torch.tensor([-1.0, 2.0]), 3)
    assert torch.stack(found).tolist() == [[0, 2], [0, 1], [0, 0], [0, 0]]
