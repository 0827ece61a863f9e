import pytest
import torch
from torch.testing import assert_close

from nnode.config.activations import ACTIVATIONS
from nnode.errors import ModelError
from nnode.nn import MLP, NormalizingFlow, ODEBlock
from nnode.ode import tally

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def points(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("sizes", [[3, 6, 3], [4, 6, 5, 3], [4, 6, 5, 4, 3]])
def test_the_log_determinant_is_that_of_the_flows_jacobian(sizes):
    field, x = MLP(sizes).double(), points(1, 3)
    block = ODEBlock(field, time_dependent=sizes[0] == 4, executor="torch", **TIGHT)
    jacobian = torch.autograd.functional.jacobian(block, x).reshape(3, 3)
    assert_close(NormalizingFlow(field, **TIGHT)(x), (block(x), jacobian.logdet()[None]))


def test_a_linear_field_gives_the_gaussian_of_its_exponential():
    a, x = points(2, 2) / 2, points(5, 2)
    field = MLP.from_weights([a, torch.eye(2).double()], [torch.zeros(2)] * 2, "identity")
    root = torch.linalg.matrix_exp(-a)
    gaussian = torch.distributions.MultivariateNormal(torch.zeros(2).double(), root @ root.T)
    assert_close(NormalizingFlow(field, **TIGHT).log_density(x), gaussian.log_prob(x))


def test_the_density_integrates_to_one_and_samples_follow_it():
    flow, x = NormalizingFlow([MLP([2, 8, 1]), MLP([1, 8, 1])]), torch.linspace(-9, 9, 601)
    with torch.no_grad():
        for weight in flow.parameters():
            weight *= 2
        mass = torch.cumulative_trapezoid(flow.log_density(x[:, None]).exp(), x)
        drawn = flow.sample(4000)
    assert mass[-1].item() == pytest.approx(1, abs=1e-3)
    assert (mass - torch.special.ndtr(x[1:])).abs().max() > 0.1
    assert (mass - (drawn <= x[1:]).float().mean(0)).abs().max() < 0.03


def test_the_inverse_and_the_blocks_are_the_same_flow():
    flow, x = NormalizingFlow([MLP([3, 8, 2]), MLP([3, 8, 8, 2])], **TIGHT).double(), points(4, 2)
    z, log_determinant = flow(x)
    assert_close(flow.inverse(z), x)
    assert_close(flow.to_blocks()(x), torch.column_stack([z, log_determinant]))


def test_hutchinsons_estimate_is_exact_in_the_mean_over_all_signs():
    flow, x = NormalizingFlow(MLP([3, 6, 6, 6, 3]), **TIGHT).double(), points(1, 3)
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0]).double()] * 3)
    estimates = flow.log_density(x.expand(8, -1), signs)
    assert estimates.std() > 1e-3
    assert_close(estimates.mean(), flow.log_density(x)[0])


def gradients(flow, x, probe=None, **solver):
    return torch.autograd.grad(flow.log_density(x, probe, **solver).sum(), list(flow.parameters()))


@pytest.mark.parametrize(
    ("activation", "depth", "probed"),
    [(name, 3, False) for name in ACTIVATIONS if name != "heaviside"]
    + [("tanh", 2, False), ("tanh", 4, False), ("tanh", 4, True)],
)
def test_the_divergence_fuses_with_the_gradient_of_autograd(activation, depth, probed):
    flow = NormalizingFlow(MLP([3, *[5] * (depth - 1), 2], activation), method="rk4", steps=2).double()
    x, probe = points(4, 2), points(4, 2).sign() if probed else None
    with tally() as counts:
        fused = gradients(flow, x, probe)
    assert set(counts.executors) == {"fused"}, counts.reasons
    assert_close(fused, gradients(flow, x, probe, executor="torch", gradient="backprop"))


@pytest.mark.parametrize(
    "solver", [{"gradient": "continuous"}, {"backend": "torchdiffeq", "method": "dopri5"}]
)
def test_other_gradients_reach_every_weight(solver):
    flow, x = NormalizingFlow(MLP([3, 5, 5, 2]), **TIGHT).double(), points(3, 2)
    assert_close(gradients(flow, x, **solver), gradients(flow, x), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NormalizingFlow(MLP([2, 2])), "depth 2 or more"),
        (lambda: NormalizingFlow(MLP([4, 5, 2])), "cannot move points in 2 dimensions"),
        (lambda: NormalizingFlow(MLP([2, 5, 2], "heaviside")), "continuous field"),
        (lambda: NormalizingFlow(MLP([2, 5, 2]))(torch.ones(4, 3)), r"\[batch, 2\]"),
        (lambda: NormalizingFlow(MLP([2, 5, 2]), tol=1), "solver option"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
