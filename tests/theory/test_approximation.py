import math

import numpy as np
import pytest
import torch

from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory import approximate, error_against_size, polynomial, product, sample_features, square

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def sample(low, high, inputs=1):
    uniform = torch.rand(3000, inputs, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return low + (high - low) * uniform


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize(
    ("function", "interval"),
    [
        (lambda x: torch.sin(3 * x), (-1, 2)),
        (lambda x: (x - 0.3).abs(), (0, 1)),
        (lambda x: torch.exp(1000 - x), (1000, 1002)),
        (lambda x: 0 * x + 4, (0, 1)),
    ],
)
def test_a_shallow_network_meets_its_bound(function, interval, activation):
    result, x = approximate(function, 0.02, interval, activation=activation), sample(*interval)
    assert (result.network(x) - function(x)).abs().max() <= result.bound <= 0.02
    assert result.network.depth == 2 and result.estimated


def test_given_constants_set_the_size_and_the_curvature_bound_is_attained():
    result = approximate(lambda x: x**2, 3e-5, curvature=2)
    assert result.network.sizes == [1, 92, 1] and not result.estimated
    assert result.error == pytest.approx(1 / (4 * 92**2), rel=1e-4)
    assert approximate(torch.abs, 0.03, (-1, 1), lipschitz=1).network.sizes == [1, 34, 1]


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("function", [math.sin, np.sin, lambda x: math.sin(x) if x > -5 else 0])
def test_a_function_may_be_written_for_numpy_or_for_one_number(function):
    x = sample(0, 1)
    assert (approximate(function, 1e-3).network(x) - x.sin()).abs().max() <= 1e-3


def test_sampled_features_improve_with_size_and_report_a_true_error():
    def function(x):
        return torch.sin(2 * x[:, 0]) * x[:, 1]

    few, many = (sample_features(function, [(1, 3), (1, 3)], units) for units in (10, 100))
    x = sample(1, 3, 2)
    assert many.error < few.error / 100 and many.network.sizes == [2, 100, 1]
    assert (few.network(x)[:, 0] - function(x)).square().mean().sqrt() == pytest.approx(few.rmse, rel=0.1)


@pytest.mark.parametrize("levels", [0, 1, 2, 5, 11, 23])
def test_the_error_of_the_square_is_exact(levels):
    result, gap = square(levels=levels), 2.0 ** (-2 * levels - 2)
    middles = ((sample(0, 1) * 2**levels).floor() + 0.5) / 2**levels
    assert ((result.network(middles) - middles**2) == gap).all()
    assert result.error == result.bound == gap
    assert result.network.depth == levels + 1 and result.network.width <= 4
    assert square(gap).network.depth == levels + 1


@pytest.mark.parametrize(("error", "radius"), [(0.5, 1), (1e-3, 1), (1e-6, 30), (1e-13, 1)])
def test_the_product_meets_its_bound(error, radius):
    result, x = product(error, radius), sample(-radius, radius, 2)
    assert (result.network(x)[:, 0] - x.prod(1)).abs().max() <= result.bound <= error
    assert result.network.depth <= math.log2(radius**2 / error) / 2 + 3 and result.network.width <= 8


@pytest.mark.parametrize("degree", [0, 1, 2, 3, 7])
@pytest.mark.parametrize(("error", "interval"), [(0.3, (-1, 1)), (1e-4, (-2, 3)), (1e-10, (0, 1))])
def test_a_polynomial_meets_its_bound(degree, error, interval):
    coefficients = np.random.default_rng(degree).normal(size=degree + 1)
    result, x = polynomial(coefficients, error, interval), sample(*interval)
    truth = sum(a * x**k for k, a in enumerate(coefficients))
    assert (result.network(x) - truth).abs().max() <= result.bound <= error
    assert result.network.width <= 12


def test_depth_wins_at_small_errors(tmp_path):
    study = error_against_size(lambda x: (x - 5) ** 2, (5, 6), errors=[1e-3, 1e-7, 1e-12])
    shallow, deep = ([one.network.connectivity for one in built] for built in (study.shallow, study.deep))
    assert shallow[1] / shallow[0] == pytest.approx(100, rel=0.1)
    assert deep[1] < 3 * deep[0] and deep[1] < shallow[1] / 5
    assert study.deep[1].error <= 1e-7 and study.deep[2].error <= 1e-12
    assert len(study.skipped) == 1 and study.skipped[0].startswith("shallow")
    study.plot(tmp_path / "study.svg")
    assert "supremum error" in (tmp_path / "study.svg").read_text()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: approximate(torch.sin, 1e-12), "too small to build: it needs"),
        (lambda: approximate(torch.sin, 1e-300), "too small to build: rounding"),
        (lambda: approximate(torch.sin, 0), "positive"),
        (lambda: approximate(torch.sign, 0.1, (-1, 1)), "jumps"),
        (lambda: approximate(torch.log, 0.1), "not finite at 0"),
        (lambda: approximate(lambda x: torch.sin(40 * x), 0.1, lipschitz=1), "rougher than lipschitz"),
        (lambda: approximate(torch.sin, 0.1, lipschitz=-1), "not negative"),
        (lambda: approximate(torch.sin, 0.1, (1, 0)), "smaller first"),
        (lambda: approximate(torch.sin, 0.1, activation="tanh"), "relu and sigmoid"),
        (lambda: sample_features(torch.sin, [(0, 1)] * 2, 5), "one value for each"),
        (lambda: sample_features(torch.sin, (0, 1), 5), "An interval is two"),
        (lambda: sample_features(torch.sin, [(0, 1)], 10**6), "units"),
        (lambda: square(1e-20), "too small to build"),
        (lambda: square(levels=40), "too small"),
        (lambda: square(), "either"),
        (lambda: product(1e-9, 1e6), "too small to build"),
        (lambda: polynomial([0, 0, 1], 1e-17), "too small to build"),
        (lambda: polynomial([], 0.1), "coefficients"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()


def test_a_function_of_several_variables_may_take_each_or_all():
    forms = (lambda x: x[:, 0] * x[:, 1].sin(), lambda x, y: x * np.sin(y), lambda x, y: x * math.sin(y))
    first, *others = (sample_features(form, [(0, 1), (0, 2)], 10).rmse for form in forms)
    assert others == pytest.approx([first] * 2)


def test_a_network_may_be_the_function_and_the_result_takes_float32():
    torch.manual_seed(0)
    network, x = MLP([1, 4, 1]), torch.rand(50, 1)
    assert (approximate(network, 1e-2).network(x) - network(x)).abs().max() <= 1e-2


def test_a_function_that_fails_is_reported_with_its_cause():
    with pytest.raises(ModelError, match=r"math domain error|positive input"):
        approximate(math.log, 1e-3)
