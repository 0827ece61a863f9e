"""torchdiffeq itself is the oracle for what a program written against it expects."""

import inspect
import math
from collections import Counter

import pytest
import torch
import torchdiffeq
from torch import nn

import nnode

FIXED = ["euler", "midpoint", "heun2", "heun3", "rk4", "explicit_adams", "implicit_adams"]
ADAPTIVE = ["adaptive_heun", "fehlberg2", "bosh3", "dopri5", "dopri8"]


class Damped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.tensor([[-0.3, 1.0], [-1.0, -0.1]]))

    def forward(self, t, y):
        return torch.tanh(y) @ self.matrix + 0.2 * torch.cos(t)


def start():
    return torch.tensor([[1.0, -0.5], [0.2, 0.7]], requires_grad=True)


def both(call):
    return call(nnode), call(torchdiffeq)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint", "odeint_event", "odeint_dense"])
def test_signatures_hold_torchdiffeq_s(name):
    ours, theirs = both(lambda library: inspect.signature(getattr(library, name)).parameters)
    assert [key for key in ours if key in theirs] == list(theirs)
    for key in theirs.keys() - {"odeint_interface"}:
        assert (ours[key].default, ours[key].kind) == (theirs[key].default, theirs[key].kind)


@pytest.mark.filterwarnings("ignore:Functional iteration")
@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "options",
    [
        None,
        {"step_size": 0.13},
        {"step_size": 0.13, "interp": "cubic"},
        {"step_size": 0.25, "perturb": True},
        {"grid_constructor": lambda f, y0, t: torch.linspace(t[0], t[-1], 8)},
    ],
)
def test_fixed_methods_give_the_same_numbers(method, sign, options):
    field, y0, t = Damped(), start(), sign * torch.tensor([0.0, 0.3, 0.5, 1.0])

    def call(library):
        ys = library.odeint(field, y0, t, method=method, options=options)
        return ys, *torch.autograd.grad(ys.square().sum(), (y0, field.matrix))

    torch.testing.assert_close(*both(call), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("method", [*ADAPTIVE, "scipy_solver"])
@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_adaptive_methods_agree_to_their_tolerance(method, name):
    field, y0, t = Damped(), start(), torch.tensor([1.0, 0.6, 0.0])
    found = getattr(nnode, name)(field, y0, t, method=method, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(found, torchdiffeq.odeint(field, y0, t), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_tuple_and_complex_states_and_the_gradient_for_t(name):
    y0, t = (torch.tensor(1 + 2j), torch.ones(2, 3) + 0j), torch.tensor([0.0, 0.4, 1.0], requires_grad=True)

    def call(library):
        function = getattr(library, name if library is nnode else "odeint")
        a, b = function(lambda t, y: (1j * y[0] * t, y[0] - y[1]), y0, t, rtol=1e-9, atol=1e-9)
        return a, b, torch.autograd.grad(a.real.sum() + b.abs().sum(), t)

    torch.testing.assert_close(*both(call), rtol=1e-6, atol=1e-6)


def test_step_options_are_kept():
    field, steps = Damped(), []
    field.callback_accept_step = lambda t0, y0, dt: steps.append((float(t0), float(dt)))
    options = {"first_step": 0.01, "max_step": 0.2, "step_t": torch.tensor([0.55])}
    nnode.odeint(field, start(), torch.tensor([0.0, 1.0]), rtol=1e-3, options=options)
    assert steps[0] == (0, 0.01)
    assert max(h for _, h in steps) <= 0.2
    assert 0.55 in [t for t, _ in steps]


def test_jump_t_makes_a_step_exact():
    options = {"jump_t": torch.tensor([0.3])}
    ys = nnode.odeint(lambda t, y: (t > 0.3) + 0 * y, torch.zeros(1), [0, 1], rtol=0.1, options=options)
    assert ys[-1].item() == pytest.approx(0.7, abs=1e-14)


@pytest.mark.parametrize("method", FIXED)
def test_perturb_keeps_off_the_grid(method):
    times, options = [], {"step_size": 0.5, "perturb": True}
    nnode.odeint(lambda t, y: times.append(t.item()) or -y, start(), [0, 1], method=method, options=options)
    assert times
    assert not {0, 0.5} & set(times)


@pytest.mark.parametrize("method", ["rk4", "explicit_adams", "dopri5"])
def test_callbacks_see_every_step_in_both_directions(method):
    field, counts = Damped(), Counter()
    names = ["step", "accept_step", "reject_step"] if method == "dopri5" else ["step"]
    for name in names + [f"{name}_adjoint" for name in names]:
        setattr(field, f"callback_{name}", lambda t0, y0, dt, name=name: counts.update([name]))
    options = None if method == "dopri5" else {"step_size": 0.125}
    nnode.odeint_adjoint(field, start(), [0, 1], method=method, options=options).sum().backward()
    for suffix in ("", "_adjoint"):
        judged = counts[f"accept_step{suffix}"] + counts[f"reject_step{suffix}"]
        assert counts[f"step{suffix}"] == (judged if method == "dopri5" else 8) > 0


def test_a_norm_gets_the_state_as_it_was_given():
    seen, field = [], Damped()

    def norm(state):
        seen.append([tuple(x.shape) for x in state])
        return max(x.abs().max() for x in state)

    y0, keywords = (torch.tensor(1.0), start()), {"adjoint_options": {"norm": norm}}
    ys = nnode.odeint_adjoint(
        lambda t, y: (-y[0], field(t, y[1])), y0, [0, 1], options={"norm": norm}, **keywords
    )
    assert seen[-1] == [(), (2, 2)]
    ys[1].sum().backward()
    assert seen[-1] == [(), (), (2, 2), (), (2, 2), (2, 2)]


def test_a_bouncing_ball_agrees():
    gravity = torch.tensor(9.8, requires_grad=True)

    def call(library):
        t, state = torch.tensor(0.0), (torch.tensor(5.0), torch.tensor(0.0))
        for _ in range(3):
            t, (heights, speeds) = library.odeint_event(
                lambda t, y: (y[1], -gravity), state, t, event_fn=lambda t, y: y[0]
            )
            state = heights[-1] + 1e-7, -0.8 * speeds[-1]
        return t, heights, speeds

    ours, theirs = both(call)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)
    # Every time in the flight is proportional to 1/√g.
    assert torch.autograd.grad(ours[0], gravity)[0].item() == pytest.approx(-ours[0].item() / 19.6, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [3.0, 1000.0])
@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "options": {"step_size": 0.05}}])
def test_an_event_is_found_where_short_steps_round_away(executor, dtype, offset, settings):
    for goal in torch.linspace(0.11, 0.4, 7).tolist():
        t, _ = nnode.odeint_event(
            lambda t, y: 0 * y + 0.2,
            torch.tensor([offset], dtype=dtype),
            torch.tensor(1.0),
            event_fn=lambda t, y, goal=goal: y - offset - goal,
            executor=executor,
            **settings,
        )
        assert math.isclose(t, 1 + goal / 0.2, abs_tol=400 * offset * torch.finfo(dtype).eps)


def test_dense_output_agrees():
    field, y0 = Damped(), start()
    solutions = both(lambda library: library.odeint_dense(field, y0, torch.tensor(0.0), torch.tensor(2.0)))
    torch.testing.assert_close(*(at(torch.tensor(1.3)) for at in solutions), rtol=1e-6, atol=1e-6)


def test_an_unknown_option_warns():
    with pytest.warns(UserWarning, match="stepsize"):
        nnode.odeint(Damped(), start(), [0, 1], method="rk4", options={"stepsize": 0.1})


@pytest.mark.parametrize("interp", ["linear", "cubic"])
def test_an_output_on_a_grid_point_has_its_gradient_for_t(interp):
    t, options = torch.tensor([0, 0.5, 1], requires_grad=True), {"step_size": 0.25, "interp": interp}
    ys = nnode.odeint(lambda t, y: 3 + 0 * y, torch.zeros(()), t, method="rk4", options=options)
    assert torch.autograd.grad(ys[1], t)[0].tolist() == pytest.approx([-3, 3, 0])


def test_a_compiled_field_keeps_its_callbacks():
    class Watched(nn.Module):
        steps = 0

        def forward(self, t, y):
            return -y

        def callback_step(self, t, y, dt):
            self.steps += 1

    field = Watched()
    nnode.odeint(
        torch.compile(field, backend="eager"), torch.ones(1), torch.linspace(0, 1, 4), method="euler"
    )
    assert field.steps == 3


@pytest.mark.parametrize("times", [[0.5, 0.75], [1.0, -1.0]])
def test_a_single_euler_step_is_torchdiffeqs(times):
    rate, y0 = torch.tensor(2.0, requires_grad=True), (torch.randn(3, 2, requires_grad=True), torch.randn(4))
    found = []
    for odeint in (nnode.odeint, torchdiffeq.odeint):
        ys = odeint(lambda t, y: (rate * t * y[0], y[1].sin()), y0, torch.tensor(times), method="euler")
        found.append([ys, torch.autograd.grad(ys[0].square().sum(), [rate, y0[0]])])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("options", [{"norm": "seminorm"}, {"max_num_steps": 1000}])
def test_adjoint_options_that_only_save_work_keep_the_exact_adjoint(options):
    rate = torch.tensor(0.7, requires_grad=True)
    with nnode.ode.tally() as counts:
        ys = nnode.odeint_adjoint(
            lambda t, y: -rate * y, torch.ones(1), torch.tensor([0.0, 1]), adjoint_options=options
        )
    assert counts.executors == {"fused"}
    torch.testing.assert_close(torch.autograd.grad(ys[-1], rate)[0], -(-rate).exp(), rtol=1e-6, atol=0)
