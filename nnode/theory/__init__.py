"""The mathematics of networks as working code. Everything takes or returns an `nnode.nn.MLP`."""

from nnode.theory.approximation import Approximation
from nnode.theory.backpropagation import Backpropagation, backpropagate
from nnode.theory.calculus import compose, identity, linear_combination, pad, parallel, sparse_compose
from nnode.theory.canonical import canonical_form, equivalent
from nnode.theory.convergence import Convergence, measure_convergence
from nnode.theory.deep import polynomial, product, square
from nnode.theory.shallow import approximate, sample_features
from nnode.theory.study import Study, error_against_size
from nnode.theory.symmetries import add_dead_unit, duplicate_unit, negate, permute, rescale

__all__ = [
    "Approximation",
    "Backpropagation",
    "Convergence",
    "Study",
    "add_dead_unit",
    "approximate",
    "backpropagate",
    "canonical_form",
    "compose",
    "duplicate_unit",
    "equivalent",
    "error_against_size",
    "identity",
    "linear_combination",
    "measure_convergence",
    "negate",
    "pad",
    "parallel",
    "permute",
    "polynomial",
    "product",
    "rescale",
    "sample_features",
    "sparse_compose",
    "square",
]
