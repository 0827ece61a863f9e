import math
import random

import numpy as np
import pytest
import torch
from scipy.special import expit

from nnode.errors import FormulaError
from nnode.formula import Function, elementwise, parse
from nnode.formula.parser import MAX_LENGTH, MAX_NESTING

NUMPY, TORCH = elementwise(np), elementwise(torch)


def value(text, **values):
    return parse(text).evaluate(values, NUMPY)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a*x^2+1", 19),
        ("a*x**2+1", 19),
        ("-x^2", -9),
        ("2^-1*4", 2),
        ("2^3^2", 512),
        ("8/4/2 - 1 - 1", -1),
        ("1 + 1 < x", 1),
        ("(x > 1) - (x > 5)", 1),
        ("max(1, 2, x) + min(a, x, .5)", 3.5),
        ("2 × x − 1e-1", 5.9),
        ("cos(pi) + ln(e)", 0),
        ("1/0", math.inf),
        ("9^9^9^9", math.inf),
        (-2.5e-7, -2.5e-7),
    ],
)
def test_values(text, expected):
    assert value(text, a=2.0, x=3.0) == pytest.approx(expected)


def test_any_name_is_allowed_and_hides_a_constant():
    values = {
        "lambda": 1.0,
        "gamma": 2.0,
        "I": 3.0,
        "E": 4.0,
        "e": 5.0,
        "β": 6.0,
        "Adj Close": 7.0,
        "exp": 0.0,
    }
    formula = parse("lambda + gamma + I + E + e + β + `Adj Close` + exp(exp)")
    assert formula.names == tuple(values)
    assert formula.evaluate(values, NUMPY) == 29


@pytest.mark.parametrize(
    ("text", "words", "column"),
    [
        ("", "formula ends", 0),
        ("2x", "operator is missing", 1),
        ("x + * 2", "found *", 4),
        ("max(x", "in quotes", 3),
        ("x)", "closes nothing", 1),
        ("0,5*x", "Decimals", 1),
        ("y = x", "right-hand side", 2),
        ("0 < x < 1", "do not chain", 6),
        ("`x + 1", "closing back quote", 0),
        ("x.real", "Unexpected character", 1),
        ("1e999", "too large", 0),
        ("1 + alpah", "Did you mean alpha", 4),
        ("sine(x)", "Did you mean sin", 0),
        ("alpha(x + 1)", "alpha*(...)", 0),
        ("x*sin", "is a function", 2),
        ("1 + sin(x, x)", "takes 1 argument, not 2", 4),
        ("max()", "takes 2 or more", 0),
        ("__import__(x)", "Unknown function", 0),
    ],
)
def test_errors_point_at_the_fault(text, words, column):
    with pytest.raises(FormulaError) as caught:
        value(text, x=1.0, alpha=1.0)
    message, _, caret = str(caught.value).split("\n")
    assert words in message
    assert caret == " " * (4 + column) + "^"


def test_a_function_that_refuses_gets_the_caret():
    def refuse(_):
        raise FormulaError("No.")

    with pytest.raises(FormulaError, match=r"No\.\n    1 \+ f\(2\)\n        \^"):
        parse("1 + f(2)").evaluate({}, NUMPY | {"f": Function(refuse)})


def test_limits():
    assert value("+".join("1" * (MAX_LENGTH // 2))) == MAX_LENGTH // 2
    assert value("abs(" * MAX_NESTING + "1" + ")" * MAX_NESTING) == 1
    for text in ["1" * (MAX_LENGTH + 1), "(" * 5000, "-" * 5000 + "1", "2^" * 4000 + "2", "f(" * 4000]:
        with pytest.raises(FormulaError, match="at most") as caught:
            parse(text)
        assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("sigmoid(x)", expit),
        ("softplus(x)", lambda x: np.logaddexp(0, x)),
        ("clip(x, -1, 0.3)", lambda x: np.clip(x, -1, 0.3)),
        ("where(x > 0, 0.1, 0.7)", lambda x: np.where(x > 0, 0.1, 0.7)),
        ("max(0.1, 0.2, x, -x)", lambda x: np.maximum(0.2, abs(x))),
        ("step(x)*0.1 + relu(x)", lambda x: (x >= 0) * (0.1 + x)),
    ],
)
def test_both_libraries_keep_float64(text, truth):
    x = np.array([-800, -2, 0, 0.25, 3, 800])
    np.testing.assert_allclose(value(text, x=x), truth(x), atol=1e-15)
    np.testing.assert_allclose(parse(text).evaluate({"x": torch.tensor(x)}, TORCH), truth(x), atol=1e-15)


def test_a_missing_value_stays_missing():
    assert np.isnan(value("where(x > 0, 1, 2)", x=np.array([np.nan]))).all()


def test_softplus_has_the_slope_of_a_sigmoid():
    x = torch.tensor([-900.0, -1.0, 0.0, 2.0, 900.0], requires_grad=True)
    parse("softplus(x)").evaluate({"x": x}, TORCH).sum().backward()
    torch.testing.assert_close(x.grad, torch.sigmoid(x.detach()))


def random_formula(rng, depth):
    """Text that Python reads the same way, with few brackets so that precedence decides."""
    if depth == 0:
        return rng.choice(["x", "y", "z"])
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    return rng.choice(
        [f"{a} {rng.choice(['+', '-', '*', '/', '**'])} {b}"] * 4 + [f"-{a}", f"({a})", f"sin({a})"]
    )


def test_random_formulas_agree_with_python():
    rng = random.Random(0)
    values = {"x": np.float64(1.3), "y": np.float64(0.7), "z": np.float64(2.0)}
    for _ in range(1000):
        text = random_formula(rng, rng.randrange(6))
        with np.errstate(all="ignore"):
            expected = eval(text, {"sin": np.sin}, values)
        np.testing.assert_allclose(
            value(text.replace("**", "^"), **values), expected, rtol=1e-9, err_msg=text
        )


def test_random_text_gives_a_number_or_a_formula_error():
    rng = random.Random(1)
    pieces = [*"x1.e+-*/^(),<=` \n\0'[é²٣", "x", "2", "max(", "where(", "log(", "**", "1e308", ")"]
    numbers = 0
    for _ in range(20_000):
        try:
            result = value("".join(rng.choices(pieces, k=rng.randrange(9))), x=-1.5)
        except FormulaError:
            continue
        assert isinstance(result, float)
        numbers += 1
    assert numbers > 300
