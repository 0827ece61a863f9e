import math

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit, least_squares, minimize
from scipy.stats import multivariate_normal

from nnode.leastsq import (
    BlockJacobian,
    Covariance,
    NormalEquations,
    Quadratic,
    RowCopies,
    StepLimit,
    jacobian_rows,
    levenberg_marquardt_step,
    minimise_blocks,
    occam_penalty,
    update_precisions,
)
from nnode.leastsq.evidence import FLAT_PRECISION

T = torch.linspace(0, 4, 30, dtype=torch.float64)


def random(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).normal(size=shape))


def decay(p):
    return p[0] * torch.exp(-p[1] * T) - 2 * torch.exp(-0.7 * T) - 0.02 * random(30)


def descend(loss, parts, p, steps):
    """The points that Levenberg-Marquardt visits."""
    path, damping = [p], math.nan
    for _ in range(steps):
        equations = NormalEquations(parts(path[-1]), p)
        found = levenberg_marquardt_step(
            equations, loss(path[-1]), lambda step: loss(path[-1] + step), damping
        )
        if found is None:
            break
        path.append(path[-1] + found[0])
        damping = found[1]
    return torch.stack(path)


@pytest.mark.parametrize("limit", [math.inf, 0.1])
def test_steps_stay_within_their_limit_and_reach_scipys_minimum_and_errors(limit):
    def parts(p):
        return [(decay(p), torch.func.jacrev(decay)(p)), StepLimit(torch.tensor([math.inf, limit]))]

    path = descend(lambda p: decay(p).square().sum().item(), parts, T.new_tensor([0.2, 3.0]), 200)
    best, covariance = curve_fit(
        lambda _, *p: decay(T.new_tensor(p)).numpy(), T, np.zeros(30), [2, 1], xtol=1e-14, ftol=1e-14
    )
    np.testing.assert_allclose(path[-1], best, rtol=1e-6)
    assert len(path) < 200
    assert (path[:, 1].diff().abs().max() <= 0.1) == (limit == 0.1)
    residuals, jacobian = parts(path[-1])[0]
    errors = Covariance(jacobian.split(7)).standard_errors(torch.eye(2), residuals.square().sum().item() / 28)
    np.testing.assert_allclose(errors, np.diag(covariance) ** 0.5, rtol=1e-4)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_gradient_and_a_curvature_give_the_newton_step(rows):
    factor, gradient, jacobian, residuals = random(rows, 30), random(30), random(3, 30), random(3)
    parts = [Quadratic(hessian_factor=factor), (residuals, jacobian), Quadratic(gradient)]
    equations = NormalEquations(parts, gradient)
    assert equations.factor(0.25)
    hessian = factor.T @ factor + 2 * jacobian.T @ jacobian + 0.5 * torch.eye(30)
    newton = torch.linalg.solve(hessian, gradient + 2 * jacobian.T @ residuals)
    torch.testing.assert_close(equations.to_weights(equations.solve(equations.gradient)), newton)


def test_eliminating_blocks_gives_the_step_and_the_errors_of_the_whole_problem():
    part = BlockJacobian(slice(None), random(4, 9), random(4, 9, 2), random(4, 9, 3))
    whole = torch.cat([part.shared.flatten(0, 1), torch.block_diag(*part.local)], 1)
    expected = torch.linalg.lstsq(whole, -part.residuals.flatten()).solution
    reduced = part.eliminate()
    step = torch.linalg.lstsq(reduced.jacobian, -reduced.residuals).solution
    torch.testing.assert_close(
        torch.cat([step, (reduced.step + reduced.sensitivity @ step).flatten()]), expected
    )
    errors = Covariance([part]).standard_errors(torch.eye(3), 1.0)
    torch.testing.assert_close(errors, (whole.T @ whole).inverse().diagonal()[:3].sqrt())


def test_each_block_reaches_its_own_minimum():
    def linearise(points):
        residuals, local = (torch.vmap(f)(points) for f in (decay_at, torch.func.jacrev(decay_at)))
        return [BlockJacobian(slice(None), residuals, local, local[..., :0])]

    def try_step(points, step):
        before, after = (torch.vmap(decay_at)(x).square().sum(1) for x in (points, points + step))
        return points + step * (after < before)[:, None], after < before

    observed = -decay(T.new_zeros(2))

    def decay_at(p):
        return p[0] * torch.exp(-p[1] * T) - observed

    found = minimise_blocks(T.new_tensor([[2.0, 1.0], [0.2, 3.0], [9.0, 0.0]]), linearise, try_step, 50)
    best = least_squares(lambda p: decay_at(T.new_tensor(p)).numpy(), [2, 1]).x
    np.testing.assert_allclose(found, np.tile(best, (3, 1)), rtol=1e-3)


def test_weights_that_stand_in_for_each_other_or_for_a_local_unknown_are_undetermined():
    shared, local = random(2, 9, 4), random(2, 9, 1)
    shared[..., 1], shared[..., 3] = 1e8 * shared[..., 0], local[..., 0]
    covariance = Covariance([BlockJacobian(slice(None), random(2, 9), local, shared)])
    assert covariance.undetermined.tolist() == [True, True, False, True]


def test_sandwich_errors_equal_the_scatter_over_repeated_fits():
    exact, noisy, gradients = random(5, 3), random(8, 3), random(2, 3)
    whole, noise = torch.cat([exact, noisy]), torch.cat([torch.zeros(5, 20_000), 0.3 * random(8, 20_000)])
    scatter = (gradients @ torch.linalg.lstsq(whole, noise).solution).std(1)
    errors = Covariance([exact, noisy]).sandwich_errors(gradients, [(0.09, noisy)])
    torch.testing.assert_close(errors, scatter, rtol=0.02, atol=0)


def test_both_jacobians_equal_the_closed_form():
    x, weight, unused = random(6, 2), random(2).requires_grad_(), random(3).requires_grad_()
    slope = (x @ weight).cos().detach()[:, None]
    expected = torch.cat([slope * x, torch.zeros(6, 3)], 1)
    rows = torch.cat([rows for _, rows in jacobian_rows((x @ weight).sin(), [weight, unused])])
    torch.testing.assert_close(rows, expected)
    copies = RowCopies([weight, unused], x)
    jacobian = copies.jacobian((copies.inputs * copies(weight)).sum(1, keepdim=True).sin())
    torch.testing.assert_close(jacobian[:, 0], torch.cat([slope * weight.detach(), expected], 1))


def test_the_precisions_reach_the_greatest_evidence_of_a_linear_model():
    design, groups = random(40, 6), torch.eye(2).double().repeat_interleave(3, 1)
    observed = design @ (random(6) * (torch.tensor([2, 0.5]).double() @ groups)) + random(40)
    information = design.T @ design

    def exact(log_precisions):
        variances = 1 / (np.exp(log_precisions) @ groups.numpy() + FLAT_PRECISION)
        covariance = np.eye(40) + design.numpy() * variances @ design.numpy().T
        return -2 * multivariate_normal.logpdf(observed, cov=covariance) - 40 * np.log(2 * np.pi)

    precisions, weights = torch.ones(2).double(), torch.ones(6).double()
    for _ in range(20):
        precisions = update_precisions(information, weights, groups, precisions)
        each = precisions @ groups + FLAT_PRECISION
        weights = torch.linalg.solve(information + each.diag(), design.T @ observed)
    fitted = (observed - design @ weights).square().sum() + each @ weights.square()
    found = float(fitted) + occam_penalty(information, precisions @ groups)
    assert found == pytest.approx(exact(precisions.log().numpy()), abs=1e-6)
    assert found == pytest.approx(minimize(exact, np.zeros(2)).fun, abs=0.02)
