"""Elementary functions on vectors, to within a few units in the last place. All pass NaN on."""

import math
from collections.abc import Sequence
from fractions import Fraction

from nnode.compiler.native.vectors import Value

_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
# Odd rational functions x·P(x²)/Q(x²) for float32, fitted to a relative error of 2.3e-8 until they reach 1.
# The first number is an edge where they exceed 1 by more than rounding, so that clipping gives exactly 1.
_TANH = (
    10.0,
    (0.999999977, 0.133744736, 0.00348780929, 2.0481161e-05, 1.3177492e-08),
    (1.0, 0.467077874, 0.0258473817, 0.000327291746, 7.70403262e-07),
)
_ERF = (
    4.2,
    (1.12837914, 0.191550765, 0.0528755103, 0.00380818243, 0.000284688444, 2.02590762e-06),
    (1.0, 0.503090121, 0.114559815, 0.0150551309, 0.00117073131, 3.78318346e-05),
)


def _by_dtype(x: Value, single: int, double: int) -> int:
    """The first number for float32, and the second for float64."""
    return single if x.code.size == 4 else double


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _clipped(x: Value, low: float, high: float) -> Value:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduced(x: Value, count: Value, period: Fraction, parts: int) -> Value:
    """x − count·period, with the period split into parts so short that each product is exact."""
    bits = _by_dtype(x, 11, 26)
    for _ in range(parts - 1):
        mantissa, exponent = math.frexp(period)
        part = math.ldexp(round(mantissa * 2**bits), exponent - bits)
        x, period = x - count * part, period - Fraction(part)
    return x - count * float(period)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _by_dtype(exponent, 127, 1023)) << _by_dtype(exponent, 23, 52)).convert("bitcast")


def _nearest(x: Value) -> tuple[Value, Value]:
    """x rounded, as reals and as integers. Adding 1.5·2^mantissa leaves the integer in the low bits."""
    magic = x.code.constant(1.5 * 2.0 ** _by_dtype(x, 23, 52))
    shifted = x + magic
    return shifted - magic, shifted.convert("bitcast") - magic.convert("bitcast")


def _exponential(x: Value) -> tuple[Value, Value]:
    """eˣ, and eʳ − 1 for the remainder r of x after multiples of ln 2."""
    x = _clipped(x, _by_dtype(x, -105, -746), _by_dtype(x, 89, 710))
    count, exponent = _nearest(x * float(1 / _LN2))
    r = _reduced(x, count, _LN2, 2)
    small = r * _horner(r, [1 / math.factorial(n + 1) for n in range(_by_dtype(x, 7, 13))])
    half = exponent >> 1  # two factors reach the subnormal numbers and infinity
    return (small + 1) * _power_of_two(half) * _power_of_two(exponent - half), small


def exp(x: Value) -> Value:
    return _exponential(x)[0]


def expm1(x: Value) -> Value:
    whole, small = _exponential(x)
    return (abs(x) < 0.34).select(small, whole - 1)


def _twice_atanh(s: Value, terms: int) -> Value:
    return s * _horner(s * s, [2 / (2 * n + 1) for n in range(terms)])


def log(x: Value) -> Value:
    mantissa_bits = _by_dtype(x, 23, 52)
    subnormal = x < 2.0 ** _by_dtype(x, -126, -1022)
    bits = subnormal.select(x * 2.0**mantissa_bits, x).convert("bitcast")
    exponent = (bits - x.code.constant(math.sqrt(0.5)).convert("bitcast")) >> mantissa_bits
    m = (bits - (exponent << mantissa_bits)).convert("bitcast")
    count = exponent.convert("sitofp") - subnormal.select(mantissa_bits, 0)
    value = _twice_atanh((m - 1) / (m + 1), _by_dtype(x, 5, 11)) + count * float(_LN2)
    special = x.compare("eq", 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(value, special)


def log1p(x: Value) -> Value:
    u = x + 1
    return log(u) + ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def softplus(x: Value) -> Value:
    z = exp(-abs(x))
    return (x > 0).select(x, 0) + _twice_atanh(z / (z + 2), _by_dtype(x, 8, 17))


def _rational(x: Value, edge: float, above: Sequence[float], below: Sequence[float]) -> Value:
    inside = _clipped(x, -edge, edge)
    return _clipped(inside * _horner(inside * inside, above) / _horner(inside * inside, below), -1, 1)


def tanh(x: Value) -> Value:
    if x.code.size == 4:
        return _rational(x, *_TANH)
    e = expm1(-2 * abs(x))
    return (e / (e + 2)).call("copysign", x)


def erf(x: Value) -> Value:
    return _rational(x, *_ERF) if x.code.size == 4 else x.lanewise("erf")


def _with_libm_fallback(usual: Value, rare: Value, name: str, *operands: Value) -> Value:
    """The usual value, but the C library's in the lanes that are rare."""
    cell = usual.code.variable(usual)
    with usual.code.when(rare.any()):
        cell.store(0, rare.select(operands[0].lanewise(name, *operands[1:]), usual))
    return cell.load()


def _shifted_sine(x: Value, name: str, quarters: int) -> Value:
    """sin(x + quarters·π/2). Near its extremes this is the cosine's series, which never rounds to above 1."""
    count, whole = _nearest(x * float(2 / _PI))
    r, quadrant, terms = _reduced(x, count, _PI / 2, 4), whole + quarters, range(_by_dtype(x, 6, 9))
    sine = r * _horner(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = _horner(r * r, [(-1) ** n / math.factorial(2 * n) for n in terms])
    value = (quadrant & 1).compare("eq", 0).select(sine, cosine)
    signed = (quadrant & 2).compare("eq", 0).select(value, -value)
    return _with_libm_fallback(signed, abs(x) > _by_dtype(x, 6000, 10**8), name, x)


def sin(x: Value) -> Value:
    return _shifted_sine(x, "sin", 0)


def cos(x: Value) -> Value:
    return _shifted_sine(x, "cos", 1)


def power(x: Value, y: Value) -> Value:
    scaled = y * log(x)
    return _with_libm_fallback(exp(scaled), (abs(scaled) < 30).select(0, 1) > 0, "pow", x, y)
