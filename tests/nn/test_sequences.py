import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from nnode.errors import ModelError
from nnode.nn import ODERNN, NeuralCDE
from nnode.nn.irregular import interpolated
from nnode.ode import tally

SOLVERS = [{}, {"method": "tsit5", "rtol": 1e-3}]


def layer_of(kind, **solver):
    torch.manual_seed(0)
    layer = kind(2, 4, **solver).double()
    for weight in layer.field.parameters():
        torch.nn.init.normal_(weight, std=0.7)
    return layer


def batch():
    """Three sequences of 6, 4 and 1 samples, with missing values and one repeated time."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(3, 6, 2, dtype=torch.float64, generator=generator)
    t = torch.rand(3, 6, dtype=torch.float64, generator=generator).cumsum(1)
    t[0, 5] = t[0, 4]
    x[0, 0, 0] = x[0, 2:4, 1] = x[1, 3, 0] = x[2, :, 1] = t[1, 4:] = t[2, 1:] = torch.nan
    return x, t, [6, 4, 1]


def filled(x, t):
    """NumPy's interpolation of one sequence."""
    known = ~x.isnan()
    columns = [
        np.interp(t, t[has], column[has]) if has.any() else np.zeros(len(t))
        for column, has in zip(x.T, known.T, strict=True)
    ]
    return torch.where(known, x, torch.tensor(np.array(columns).T))


def flow(derivative, state, duration):
    def f(_, y):
        return derivative(torch.tensor(y)).numpy()

    return torch.tensor(solve_ivp(f, (0, float(duration)), state, rtol=1e-9, atol=1e-11).y[:, -1])


def test_interpolation_is_numpys():
    x, t, lengths = batch()
    for found, values, times, length in zip(interpolated(x, t), x, t, lengths, strict=True):
        torch.testing.assert_close(found[:length], filled(values[:length], times[:length]))
        assert (found[length:] == found[length - 1]).all()


@torch.no_grad()
@pytest.mark.parametrize("solver", [{"method": "rk4", "steps": 20}, {"method": "tsit5", "rtol": 1e-8}])
def test_the_states_are_scipys(solver):
    x, t, _ = batch()
    values, times = filled(x[0], t[0]), t[0] - t[0, 0]
    cde, path = layer_of(NeuralCDE, **solver), torch.cat([times[:, None], values], 1)
    states = [cde.lift(path[0])]
    for change in path.diff(dim=0):

        def derivative(z, change=change):
            return ((cde.field(z) / 3).tanh().view(4, 3) + cde.lift.weight) @ change

        states.append(flow(derivative, states[-1], 1))
    torch.testing.assert_close(cde(x, t)[0], torch.stack(states), rtol=1e-5, atol=1e-5)

    rnn = layer_of(ODERNN, **solver)
    states = [rnn.cell(values[0])]
    for sample, gap in zip(values[1:], times.diff(), strict=True):
        states.append(rnn.cell(sample, flow(rnn.field, states[-1], gap)))
    torch.testing.assert_close(rnn(x, t)[0], torch.stack(states), rtol=1e-5, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", [NeuralCDE, ODERNN])
def test_a_sequence_does_not_depend_on_its_batch(kind, solver):
    layer, (x, t, lengths) = layer_of(kind, **solver), batch()
    for states, values, times, length in zip(layer(x, t), x, t, lengths, strict=True):
        alone = layer(values[None, :length], times[:length] + 1000)[0]
        torch.testing.assert_close(states[:length], alone, rtol=1e-8, atol=1e-8)
        torch.testing.assert_close(states[-1], alone[-1], rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("kind", [NeuralCDE, ODERNN])
def test_one_compiled_solve_gives_the_gradient_of_finite_differences(kind):
    layer, (x, t, _) = layer_of(kind), batch()
    with tally() as counts:
        layer(x, t).square().sum().backward()
    assert (counts.solves, counts.executors) == (1, {"fused"})

    def loss(values, *weights):
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        return torch.func.functional_call(layer, named, (values, t)).square().sum()

    assert torch.autograd.gradcheck(loss, (x.requires_grad_(), *layer.parameters()), fast_mode=True)


@pytest.mark.parametrize(
    ("shape", "t", "message"),
    [
        ((1, 3, 5), None, r"\[batch, length, 2\]"),
        ((1, 3, 2), [0.0, 1.0], "t must be"),
        ((1, 3, 2), [0.0, 2.0, 1.0], "never fall"),
        ((1, 3, 2), [0.0, torch.nan, 1.0], "Pad its end"),
        ((1, 3, 2), [torch.nan] * 3, "finite"),
    ],
)
def test_bad_sequences_are_refused(shape, t, message):
    with pytest.raises(ModelError, match=message):
        NeuralCDE(2, 4)(torch.zeros(shape), t and torch.tensor(t))
