"""Stochastic differential equations, with the interface of torchsde 0.2.6."""

from nnode.sde.brownian import (
    BaseBrownian,
    BrownianInterval,
    BrownianPath,
    BrownianTree,
    ReverseBrownian,
    brownian_interval_like,
)
from nnode.sde.equations import BaseSDE, SDEIto, SDEStratonovich
from nnode.sde.solving import sdeint, sdeint_adjoint

__all__ = [
    "BaseBrownian",
    "BaseSDE",
    "BrownianInterval",
    "BrownianPath",
    "BrownianTree",
    "ReverseBrownian",
    "SDEIto",
    "SDEStratonovich",
    "brownian_interval_like",
    "sdeint",
    "sdeint_adjoint",
]
