"""Controlled differential equations, with the interface of torchcde 0.2.5 apart from log-signatures."""

from nnode.cde.coefficients import (
    hermite_cubic_coefficients_with_backward_differences,
    linear_interpolation_coeffs,
    natural_cubic_coeffs,
    natural_cubic_spline_coeffs,
)
from nnode.cde.controls import CubicSpline, InterpolationBase, LinearInterpolation, TupleControl
from nnode.cde.solving import cdeint

__all__ = [
    "CubicSpline",
    "InterpolationBase",
    "LinearInterpolation",
    "TupleControl",
    "cdeint",
    "hermite_cubic_coefficients_with_backward_differences",
    "linear_interpolation_coeffs",
    "natural_cubic_coeffs",
    "natural_cubic_spline_coeffs",
]
