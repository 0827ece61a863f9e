"""Solutions against closed forms and published values."""

from math import cos, e, exp, log2, nan

import numpy as np
import pytest
import torch
import torchdiffeq
from pytest import approx
from scipy.integrate import solve_ivp
from torch.autograd import grad

import nnode
from nnode.errors import SolverError
from nnode.methods import METHODS
from nnode.ode import Impulses, Signal, step
from nnode.ode.stepping.scheme import tableau_named


def rotation(omega):
    return lambda t, y: omega * torch.stack([-y[..., 1], y[..., 0]], -1)


def test_motionless_rows_do_not_loosen_the_tolerance(integrate):
    y0 = torch.zeros(1000, 2)
    y0[0, 0] = 1
    alone, among = (
        integrate(rotation(20), y, torch.tensor([0.0, 1]), rtol=1e-3, atol=1e-3) for y in (y0[:1], y0)
    )
    assert among[-1, 0, 0].item() == approx(cos(20), abs=0.03)
    assert among[-1, 0, 0].item() == approx(alone[-1, 0, 0].item(), abs=2e-3)


def test_a_row_takes_the_same_steps_alone_and_in_a_batch(solve):
    rates, y0 = torch.tensor([[0.5], [5.0], [50.0]]), torch.tensor([[1.0, 0]] * 3)
    together = solve(rotation(rates), y0, [0, 1])
    for row in range(3):
        alone = solve(rotation(rates[row]), y0[:1], [0, 1])
        assert together.stats.accepted[row] == alone.stats.accepted
        assert torch.allclose(together.ys[:, row], alone.ys[:, 0], atol=1e-10)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_a_repeated_time_gives_a_repeated_row(integrate, method):
    ys = integrate(lambda t, y: y, torch.ones(1), torch.tensor([0, 0, 0.5, 0.5, 1]), method=method)
    assert ys[:, 0].tolist() == approx([1, 1, e**0.5, e**0.5, e], rel=1e-3)
    assert ys[2] == ys[3]


def test_one_time_gives_the_initial_state(integrate):
    y0 = torch.tensor([3.0], requires_grad=True)
    ys = integrate(lambda t, y: y, y0, torch.tensor([2.0]))
    assert ys.tolist() == [[3.0]]
    assert grad(ys, y0)[0] == 1


def test_an_empty_batch_gives_an_empty_solution():
    assert nnode.solve(lambda t, y: y, torch.ones(0, 2), [0, 1]).ys.shape == (2, 0, 2)


@pytest.mark.parametrize("settings", [{}, {"gradient": "continuous"}, {"backend": "torchdiffeq"}])
def test_each_row_has_its_own_times_and_padding_adds_no_gradient(executor, settings):
    a, t = torch.tensor(1.0, requires_grad=True), torch.tensor([[0, 0], [0.5, 2], [1, nan]])
    ys = nnode.solve(lambda t, y: a * y, torch.ones(2, 1), t, rtol=1e-8, executor=executor, **settings).ys[
        ..., 0
    ]
    assert torch.allclose(ys, t.exp(), equal_nan=True, rtol=1e-6)
    assert grad(ys, a, torch.ones(3, 2))[0] == approx((t * t.exp()).nansum().item(), rel=1e-6)


@pytest.mark.parametrize("settings", [{}, {"gradient": "continuous"}, {"backend": "torchdiffeq"}])
def test_a_held_input_has_its_gradient(executor, settings):
    u = torch.tensor([[[1.0]], [[0.0]]], requires_grad=True)
    signal = Signal(torch.tensor([0.0, 1.0]), u)
    y = nnode.solve(
        lambda t, y, u: u - y, torch.zeros(1, 1), [0, 2], inputs=signal, executor=executor, **settings
    ).ys[-1]
    assert y.item() == approx(0.232544, rel=1e-4)
    assert grad(y, u)[0].flatten().tolist() == approx([0.232544, 0.632121], rel=1e-4)


def test_steps_stop_at_the_jumps_of_an_input(solve):
    pulse = Signal(torch.tensor([0, 5, 5.1]), torch.tensor([0.0, 10, 0]))
    assert solve(lambda t, y, u: u, torch.ones(1, 1), [0, 10], inputs=pulse).ys[-1].item() == approx(2)
    assert solve(lambda t, y, u: u, torch.ones(1, 1), [10, 0], inputs=pulse).ys[-1].item() == approx(0)


def test_interpolated_inputs_with_times_of_their_own_match_scipy(solve):
    times = torch.tensor([[0.2, 0.0, -1.0], [0.9, 0.4, 3.0], [1.5, nan, nan]])
    values = torch.randn(3, 3, 2).masked_fill(times.isnan()[..., None], nan)
    signal = Signal(times, values, "linear")
    ys = solve(
        lambda t, y, u: u - y * t, torch.ones(3, 2), [0, 0.7, 2], inputs=signal, rtol=1e-9, atol=1e-9
    ).ys
    for row in range(3):
        known = ~times[:, row].isnan()

        def field(t, y, row=row, known=known):
            return [np.interp(t, times[known, row], u) for u in values[known, row].T] - y * t

        truth = solve_ivp(field, (0, 2), [1, 1], t_eval=[0, 0.7, 2], rtol=1e-10, atol=1e-10).y.T
        assert np.allclose(ys[:, row], truth, atol=1e-6)


@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_impulses_add_up_and_outputs_follow_them(solve, method):
    doses = Impulses(
        torch.tensor([[0.0, 1], [1, 1], [9, nan]]), torch.tensor([[1.0, 2], [3, 4], [5, nan]])[..., None]
    )
    ys = solve(lambda t, y: -y, torch.zeros(2, 1), [0, 1, 2], impulses=doses, method=method, rtol=1e-7).ys[
        ..., 0
    ]
    assert torch.allclose(ys, torch.tensor([[1, 0], [3 + 1 / e, 6], [3 / e + exp(-2), 6 / e]]))


def test_the_field_is_never_called_outside_the_span(integrate):
    seen = []
    integrate(
        lambda t, y: seen.append(t.max().item()) or -0.1 * y,
        torch.ones(1),
        torch.tensor([0.0, 1]),
        rtol=1e-3,
        atol=1e-3,
    )
    assert 0 <= min(seen) <= max(seen) <= 1
    # Fused, a call outside would make the root, and then the solve, fail.
    ys = integrate(lambda t, y: -0.1 * y + 0 * (t * (1 - t)).sqrt(), torch.ones(1), torch.tensor([0.0, 1]))
    assert ys[-1].item() == approx(exp(-0.1))


def test_a_trial_step_that_is_not_finite_is_retried(integrate):
    a = torch.tensor(1.0, requires_grad=True)
    y = integrate(lambda t, y: -a * y.sqrt(), torch.tensor([1.0, 9, 4]), torch.tensor([0, 1.9]), rtol=1e-3)[
        -1
    ]
    assert y[0].item() == approx(0.0025, rel=0.03)
    assert grad(y.sum(), a)[0] == approx(-1.9 * (0.05 + 2.05 + 1.05), rel=1e-2)


def test_half_precision_accumulates_in_float32(integrate):
    y0, t = torch.zeros(1, dtype=torch.bfloat16), torch.tensor([0.0, 1])
    ys = integrate(lambda t, y: torch.ones_like(y), y0, t, method="euler", options={"step_size": 1e-3})
    assert (ys.dtype, ys[-1].item()) == (torch.bfloat16, 1)


def test_large_times_keep_their_resolution(integrate):
    t, y0 = torch.tensor([1.7e9, 1.7e9 + 10]), torch.zeros(1, dtype=torch.float32)
    ys = integrate(lambda t, y: t - 1.7e9, y0, t, rtol=1e-5, atol=1e-5)
    assert (ys.dtype, ys[-1].item()) == (torch.float32, approx(50, rel=1e-5))


def test_an_integer_state_is_converted(integrate):
    assert integrate(lambda t, y: -y, torch.tensor([1]), torch.tensor([0, 1]))[-1].item() == approx(1 / e)


def test_a_field_may_return_the_same_buffer_each_time(integrate):
    buffer = torch.empty(2)
    ys = integrate(lambda t, y: torch.neg(y, out=buffer), torch.ones(2), torch.tensor([0.0, 1]))
    assert ys[-1].tolist() == approx([1 / e] * 2)


@pytest.mark.parametrize("ends", [(0.0, 2.0), (2.0, 0.0)])
def test_dense_output_runs_either_way(ends):
    solution = nnode.odeint_dense(lambda t, y: -y, torch.tensor([exp(-ends[0])]), *map(torch.tensor, ends))
    times = torch.tensor([0, 0.3, 1.7, 2])
    assert torch.allclose(solution(times)[:, 0], (-times).exp())
    with pytest.raises(ValueError, match="outside"):
        solution(2.5)


@pytest.mark.parametrize("settings", [{}, {"method": "rk4", "steps": 7}, {"method": "stiff"}])
def test_each_row_has_its_own_event(solve, settings):
    def fall(t, y):
        return torch.stack([y[:, 1], torch.full_like(y[:, 1], -9.8)], 1)

    y0 = torch.tensor([[4.9, 0], [19.6, 0], [0, 4.9], [500, 0]])
    solution = solve(fall, y0, [0, 1.5, 3], event=lambda t, y: y[:, 0], **settings)
    assert solution.event_t.tolist() == approx([1, 2, 1, nan], nan_ok=True)
    assert solution.event_y[:3, 1].tolist() == approx([-9.8, -19.6, -4.9])
    assert solution.ys[1, :, 0].tolist() == approx([nan, 8.575, nan, 488.975], nan_ok=True)


def test_an_event_that_starts_at_zero_is_found_later(executor):
    time, _ = nnode.odeint_event(
        lambda t, y: (y[1], -9.8),
        (torch.tensor(0.0), torch.tensor(4.9)),
        torch.tensor(0.0),
        event_fn=lambda t, y: y[0],
        executor=executor,
    )
    assert time.item() == approx(1)


@pytest.mark.parametrize("method", ["tsit5", "bosh3", "dopri8", "stiff"])
def test_an_event_that_lasts_only_a_moment_is_found(solve, method):
    def first_crossing(field, y0, event):
        return solve(field, y0, [0, 100], event=event, method=method).event_t.tolist()

    def fall(t, y):
        return torch.stack([y[:, 1], torch.full_like(y[:, 1], -9.8)], 1)

    # A ball just reaches a ceiling, a point passes through a small disc, and a wave just dips below zero.
    speed, share = torch.tensor([3.0, 7, 12, 20]), torch.tensor([0.6, 0.9, 0.99, 0.999])
    thrown, ceiling = torch.stack([0 * speed, speed], 1), share * speed**2 / 19.6
    found = first_crossing(fall, thrown, lambda t, y: ceiling - y[:, 0])
    assert found == approx((speed * (1 - (1 - share).sqrt()) / 9.8).tolist(), rel=1e-3)
    drift, origin = lambda t, y: 0 * y + 1, torch.zeros(4, 1)
    found = first_crossing(drift, origin, lambda t, y: ((y[:, 0] - speed) ** 2 + 0.03**2).sqrt() - 0.05)
    assert found == approx((speed - 0.04).tolist())
    found = first_crossing(drift, origin, lambda t, y: share + (speed * y[:, 0]).sin())
    assert found == approx(((torch.pi + share.asin()) / speed).tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("end", [1, 50, 1e4])
def test_a_condition_that_starts_at_zero_is_not_misled_by_rounding_or_a_long_span(solve, dtype, end):
    def fall(t, y):
        return torch.stack([y[:, 1], torch.full_like(y[:, 1], -9.8)], 1)

    # One ball is thrown up from the height 1, and one is dropped from there to the floor.
    y0 = torch.tensor([[1.0, 1.0], [1.0, 0.0]], dtype=dtype)
    found = solve(fall, y0, [0, end], event=lambda t, y: torch.stack([y[:, 0], y[:, 0] - 1], 1)).event_t
    assert found.tolist() == approx([2 / 9.8, (2 / 9.8) ** 0.5], rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_flight_through_a_small_ball_is_seen(solve, dtype):
    radius, y0 = 0.01, torch.stack([-torch.linspace(1, 99, 50), torch.full((50,), 0.005)], 1).to(dtype)
    direction = torch.tensor([1, 0], dtype=dtype)
    solution = solve(lambda t, y: 0 * y + direction, y0, [0, 100], event=lambda t, y: y.norm(dim=1) - radius)
    assert solution.event_t.tolist() == approx((-y0[:, 0] - radius * 0.75**0.5).tolist(), abs=1e-4)


def test_a_condition_may_be_undefined_past_its_crossing(solve):
    solution = solve(lambda t, y: 0 * y - 1, torch.ones(1, 1), [0, 5], event=lambda t, y: y.sqrt() - 0.1)
    assert solution.event_t.item() == approx(0.99)
    with pytest.raises(SolverError, match="event function is not finite"):
        solve(lambda t, y: 0 * y - 1, torch.ones(1, 1), [0, 5], event=lambda t, y: y.sqrt() + 0.1)


def test_an_event_that_never_comes_is_no_blow_up(executor):
    with pytest.raises(SolverError, match="No event was found"):
        nnode.odeint_event(
            lambda t, y: 0 * y + 1,
            torch.ones(1),
            torch.tensor(0.0),
            event_fn=lambda t, y: y[0],
            executor=executor,
        )


def test_an_event_that_is_approached_but_not_reached_costs_few_steps(solve):
    solution = solve(
        lambda t, y: -y, torch.ones(1, 1), [0, 1e4], event=lambda t, y: y[:, 0] + 1e-3, method="stiff"
    )
    assert solution.event_t.isnan().all() and solution.stats.accepted.max() < 100


def test_an_event_gives_the_gradient_through_a_jump_of_the_field(solve):
    """y rises at the rate 1 up to `level`, and then at 3, so y(2) = 6 − 2·level."""
    level = torch.tensor(0.5, requires_grad=True)
    first = solve(lambda t, y: 0 * y + 1, torch.zeros(1, 1), [0, 2], event=lambda t, y: y[:, 0] - level)
    times = torch.stack([first.event_t, torch.full_like(first.event_t, 2)])
    end = solve(lambda t, y: 0 * y + 3, first.event_y, times).ys[-1].sum()
    assert (end.item(), torch.autograd.grad(end, level)[0].item()) == approx((5, -2))


def test_the_first_of_several_conditions_is_the_event(solve):
    solution = solve(
        lambda t, y: -y, torch.ones(3, 1), [0, 5], event=lambda t, y: torch.cat([y - 0.2, t - 0.75], 1)
    )
    assert solution.event_t.tolist() == approx([0.75] * 3)


@pytest.mark.parametrize("method", [*METHODS, "dopri8"])
def test_each_method_has_its_order(executor, method):
    tableau = tableau_named(method)

    def error(count):
        fixed = {"first_step": 8 / count, "min_step": 8 / count, "max_step": 8 / count}
        options = fixed if tableau.adaptive else {"step_size": 8 / count}
        settings = {"rtol": 1e-10, "atol": 1e-10, "method": method, "options": options, "executor": executor}
        y0, t = torch.tensor([[1.0, 0]]), torch.tensor([0.0, 8])
        y = nnode.odeint(lambda t, y: rotation(0.2 + t / 20)(t, y), y0, t, **settings)
        return (y[-1, 0] - torch.tensor([cos(3.2), np.sin(3.2)])).norm().item()

    coarse = {8: 6, 5: 64, 4: 16}.get(tableau.order, 64)
    assert log2(error(coarse) / error(2 * coarse)) == approx(tableau.order, abs=0.3)


def robertson(rates):
    def field(t, y):
        a, b, c = y.unbind(-1)
        first, second = rates[1] * b * c - rates[0] * a, rates[2] * b**2
        return torch.stack([first, -first - second, second], -1)

    return field


def test_robertson_and_its_gradient(solve):
    def end(rates, run=solve):
        return run(
            robertson(rates), torch.tensor([[1.0, 0, 0]]), [0, 40], method="stiff", rtol=1e-6, atol=1e-10
        ).ys[-1, 0]

    rates = torch.tensor([0.04, 1e4, 3e7], requires_grad=True)
    y = end(rates)
    assert y.tolist() == approx([0.71582706872, 9.1855347646e-6, 0.28416374575], rel=1e-5)
    with torch.no_grad():
        differences = [
            (end(rates + h, nnode.solve) - end(rates - h, nnode.solve))[0] / (2 * h.sum())
            for h in rates.diag() / 200
        ]
    assert grad(y[0], rates)[0].tolist() == approx([x.item() for x in differences], rel=1e-3)


def van_der_pol(mu, end, **settings):
    def field(t, y):
        return torch.stack([y[:, 1], mu * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0]], 1)

    return nnode.solve(field, torch.tensor([[2.0, 0], [1.5, 0]]), [0, end], method="stiff", **settings).ys[
        -1, 0
    ]


def test_van_der_pol():
    assert van_der_pol(1000, 2000, rtol=1e-7, atol=1e-9).tolist() == approx(
        [1.70616773217, -8.9280970102e-4], rel=1e-5
    )


@pytest.mark.parametrize(
    ("executor", "end", "rtol"), [("auto", 2000, 1e-5), ("auto", 2000, 1e-3), ("torch", 900, 1e-4)]
)
def test_the_gradient_survives_the_jumps_of_van_der_pol(executor, end, rtol):
    mu = torch.tensor(1000.0, requires_grad=True)
    (found,) = grad(van_der_pol(mu, end, rtol=rtol, atol=1e-7, executor=executor)[0], mu)
    above, below = (van_der_pol(1000 + h, end, rtol=1e-9, atol=1e-9)[0].item() for h in (0.5, -0.5))
    assert found.item() == approx(above - below, rel=0.01)


def test_the_arenstorf_orbit_closes(solve):
    def field(t, state):
        (x, y, u, v), mu = state.unbind(1), 0.012277471
        earth, moon = ((x + mu) ** 2 + y**2) ** 1.5 / (1 - mu), ((x - 1 + mu) ** 2 + y**2) ** 1.5 / mu
        return torch.stack(
            [u, v, x + 2 * v - (x + mu) / earth - (x - 1 + mu) / moon, y - 2 * u - y / earth - y / moon], 1
        )

    y0 = torch.tensor([[0.994, 0, 0, -2.00158510637908252]])
    assert torch.allclose(
        solve(field, y0, [0, 17.0652165601579626], rtol=1e-10, atol=1e-10).ys[-1], y0, atol=2e-5
    )


@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
def test_a_plain_step_is_the_solver_s(solve, method):
    field, y0 = (lambda t, y: torch.sin(y + t)), torch.randn(3, 2)
    assert torch.allclose(
        step(field, 0.2, y0, 0.5, method), solve(field, y0, [0.2, 0.7], method=method).ys[-1], 0, 1e-14
    )


def test_a_solve_that_turns_stiff_says_so(solve):
    rates = torch.tensor([[1.0], [2e3], [2.0]])
    assert solve(
        lambda t, y: -rates * (y - t.cos()), torch.ones(3, 1), [0, 1], rtol=1e-3
    ).stats.stiff.tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["mean", "time"])
def test_rows_that_mix_share_their_steps_even_if_no_value_shows_it(name):
    w = torch.zeros(())
    fields = {
        "mean": lambda t, y: w * (y.mean(0) - y) - y**3,
        "time": lambda t, y: (5 * t.mean()).cos() * y**2,
    }
    y0, t = torch.tensor([[0.1], [2.0]]), torch.tensor([0.0, 1])
    for value in (0, 1):
        w.fill_(value)
        found = nnode.solve(fields[name], y0, t, executor="torch").ys
        torch.testing.assert_close(found, torchdiffeq.odeint(fields[name], y0, t), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_compiled_cosine_never_exceeds_one(dtype):
    angles = torch.logspace(-10, -2, 500, dtype=dtype)[:, None]
    solution = nnode.solve(lambda t, y: 1 - y.cos(), angles, [0, 1], method="euler")
    assert solution.stats.executor == "fused"
    assert (solution.ys[-1] >= angles).all()
