"""A mode at rest has no error to shorten the steps, yet its derivatives and its later inputs must be
right."""

import cmath
import math

import pytest
import torch
from torch import nn
from torch.autograd import grad

import nnode


@pytest.mark.parametrize("method", ["dopri5", "tsit5", "bosh3", "stiff"])
@pytest.mark.parametrize("rate", [20, 300])
def test_the_gradient_by_the_set_point_of_a_fast_mode_beside_a_slow_one(integrate, method, rate):
    set_point = torch.zeros((), requires_grad=True)

    def field(t, y):
        return torch.stack([-0.5 * y[:, 0], rate * (set_point - y[:, 1])], 1)

    y0, t = torch.tensor([[2.0, 0.0]]), torch.tensor([0.0, 2.0])
    ys = integrate(field, y0, t, method=method, rtol=1e-5, atol=1e-7)
    assert grad(ys[-1, 0, 1], set_point)[0].item() == pytest.approx(1, rel=1e-3)


def test_the_gradient_by_a_layer_of_zeros_that_feeds_a_fast_state(solve):
    layer, rate = nn.Linear(1, 1), 40
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

    def field(t, y):
        slow, fast = y.split(1, 1)
        return torch.cat([-slow, layer(slow) - rate * fast], 1)

    end = solve(field, torch.tensor([[1.0, 0.0]]), [0, 3]).ys[-1, 0, 1]
    by_weight, by_bias = grad(end, [layer.weight, layer.bias])
    assert by_bias.item() == pytest.approx(1 / rate, rel=1e-4)
    assert by_weight.item() == pytest.approx(math.exp(-3) / (rate - 1), rel=1e-3)


@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_the_jacobian_of_a_hanging_pendulum(executor, jacobian):
    def end(y0):
        def field(t, y):
            return torch.stack([y[1], -4 * y[0].sin() - 0.2 * y[1]])

        return nnode.odeint(field, y0, torch.tensor([0.0, 6.0]), executor=executor)[-1]

    truth = torch.linalg.matrix_exp(6 * torch.tensor([[0, 1], [-4, -0.2]]))
    torch.testing.assert_close(jacobian(end)(torch.zeros(2)), truth, rtol=0, atol=1e-4)


@pytest.mark.parametrize("outputs", [2, 81])
def test_a_resting_row_meets_its_late_dose(integrate, outputs):
    """With two outputs, only the first row's steps tell how often to look."""
    begins, forcing = torch.tensor([[0.0], [5.0]]), torch.tensor([[1.0], [0.0]])

    def field(t, y):
        return ((begins <= t) & (t < begins + 0.5)).to(y) - y + forcing * (3 * t).sin()

    ys = integrate(field, torch.zeros(2, 1), torch.linspace(0, 8, outputs))
    assert ys[-1, 1].item() == pytest.approx((1 - math.exp(-0.5)) * math.exp(-2.5), rel=1e-4)


@pytest.mark.parametrize("method", ["tsit5", "dopri5"])
def test_the_gradient_by_a_zero_amplitude_is_not_aliased_while_the_state_moves(method, executor):
    for frequency in (11.0, 30.0, 47.0, 100.0, 163.0) if executor == "auto" else (30.0,):
        amplitude = torch.zeros((), requires_grad=True)

        def field(t, y, amplitude=amplitude, frequency=frequency):
            return -0.3 * y + amplitude * torch.sin(frequency * t)

        ys = nnode.solve(field, torch.ones(1, 1), [0, 3], method=method, executor=executor).ys
        rate = complex(0.3, frequency)
        expected = (math.exp(-0.9) * (cmath.exp(3 * rate) - 1) / rate).imag
        assert grad(ys[-1].sum(), amplitude)[0].item() == pytest.approx(expected, abs=0.01 / frequency)


@pytest.mark.parametrize(
    ("feature", "integral"),
    [
        (lambda t: torch.exp(-(((t - 6.3) / 0.3) ** 2)), 0.3 * math.sqrt(math.pi)),
        (lambda t: t - t.floor(), 5),
    ],
)
def test_a_zero_amplitude_gets_the_gradient_of_any_function_of_time(feature, integral):
    amplitude = torch.zeros((), requires_grad=True)
    ys = nnode.odeint(lambda t, y: amplitude * feature(t) + 0 * y, torch.ones(1), torch.tensor([0.0, 10]))
    assert grad(ys[-1].sum(), amplitude)[0].item() == pytest.approx(integral, rel=1e-3)


@pytest.mark.parametrize("amplitude", [1e-6, 1e-5])
def test_a_faint_oscillation_under_stiff_has_its_gradient(amplitude):
    a, y0 = torch.tensor([[-0.1, 50], [-50, -0.1]]), torch.tensor([[amplitude, 0]], requires_grad=True)
    ys = nnode.solve(lambda t, y: y @ a.T, y0, [0, 1], method="stiff").ys
    torch.testing.assert_close(grad(ys[-1, 0, 0], y0)[0][0], torch.matrix_exp(a)[0], rtol=0, atol=0.01)


@pytest.mark.parametrize("rate", [1e5, 1e8])
def test_a_fast_equilibrium_in_float32_has_the_gradient_by_its_rates(solve, rate):
    k = torch.tensor([rate, 2 * rate], dtype=torch.float32, requires_grad=True)

    def field(t, y):
        a, b, c = y.unbind(1)
        return torch.stack([-k[0] * a + k[1] * b, k[0] * a - k[1] * b, a - c], 1)

    ys = solve(field, torch.tensor([[2, 1, 2]], dtype=torch.float32), [0, 1], method="stiff").ys
    assert ys.dtype == torch.float32
    expected = 2 / 3 * (1 - math.exp(-1))  # a = 3·k₁/(k₀ + k₁) at once, and c follows it
    assert (k * grad(ys[-1, 0, 2], k)[0]).tolist() == pytest.approx([-expected, expected], rel=1e-3)


def test_a_very_fast_binding_has_the_gradient_of_its_quasi_steady_state(solve):
    """At these rates, a rounding error that met the Jacobian twice would be as large as the gradient."""
    k = torch.tensor([2e8, 1e8, 0.3], requires_grad=True)

    def field(t, y):
        free, bound = y.unbind(1)
        binding = k[0] * free - k[1] * bound
        return torch.stack([-binding, binding - k[2] * bound], 1)

    total = solve(field, torch.tensor([[1.0, 0.0]]), [0, 10], method="stiff").ys[-1].sum()
    limit = (-10 * k[2] * k[0] / (k[0] + k[1])).exp()
    torch.testing.assert_close(k * grad(total, k)[0], k * grad(limit, k)[0], rtol=2e-4, atol=0)


@pytest.mark.parametrize(
    "differentiate", [torch.autograd.functional.jacobian, lambda f, x: torch.func.jacfwd(f)(x)]
)
def test_an_event_of_a_stiff_float32_field_has_the_gradient_of_its_slow_motion(executor, differentiate):
    def time_to_an_eighth(rate):
        def field(t, y):
            binding = 1e7 * (y[:, 0] - 2 * y[:, 1])
            return torch.stack([-binding, binding - rate * y[:, 1]], 1)

        y0, settings = torch.tensor([[1, 0]], dtype=torch.float32), {"method": "stiff", "executor": executor}
        return nnode.solve(field, y0, [0, 9], event=lambda t, y: y[:, 0] - 0.125, **settings).event_t[0]

    found = differentiate(time_to_an_eighth, torch.tensor(1, dtype=torch.float32))
    assert found.item() == pytest.approx(-3 * math.log(16 / 3), rel=1e-3)  # the time is 3·ln(16/3)/rate


class Doubled(torch.autograd.Function):
    """Its backward pass needs float32."""

    @staticmethod
    def forward(ctx, y):
        return 2 * y

    @staticmethod
    def backward(ctx, g):
        return g @ (2 * torch.eye(2, dtype=torch.float32))


@pytest.mark.parametrize("doubled", [lambda y: 2 * y.float(), Doubled.apply], ids=["cast", "custom"])
def test_a_stiff_float32_field_on_torch_keeps_its_side_effects(doubled):
    rate = torch.tensor(0.5, dtype=torch.float32, requires_grad=True)
    calls, times = torch.zeros((), dtype=torch.float32), []

    def field(t, y):
        nonlocal calls
        calls += 1
        times.append(t)
        slope = torch.zeros(1, 2, dtype=torch.float32)
        slope[:] = -rate * doubled(y)
        return slope

    solution = nnode.solve(field, torch.ones(1, 2, dtype=torch.float32), [0, 1], method="stiff")
    assert calls.dtype == torch.float32
    assert calls == len(times) == solution.stats.evaluations
    assert (solution.ys.dtype, solution.stats.executor) == (torch.float32, "torch")
    assert grad(solution.ys[-1, 0, 0], rate)[0].item() == pytest.approx(-2 / math.e, rel=1e-4)


class ThroughNumPy(torch.autograd.Function):
    """The identity, with a backward pass that cannot take a batch of cotangents."""

    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.numpy().copy())


@pytest.mark.parametrize("identity", [torch.clone, ThroughNumPy.apply], ids=["batched", "one by one"])
def test_stiff_on_torch_forms_the_jacobian_of_many_states(identity):
    a = torch.randn(8, 8).tril(-1) - torch.logspace(0, 3, 8).diag()
    y0 = torch.randn(1, 8, requires_grad=True)
    found = nnode.solve(lambda t, y: identity(y) @ a, y0, [0, 1], method="stiff", executor="torch").ys[-1]
    expected = y0 @ torch.matrix_exp(a)
    pairs = [(x, grad(x.sum(), y0)) for x in (found, expected)]
    torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-5)
