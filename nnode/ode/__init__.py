"""The ODE solver. It can be used alone, through `solve` or through torchdiffeq's four functions."""

from nnode.ode.diagnosis import diagnose
from nnode.ode.dropin import odeint, odeint_adjoint, odeint_dense, odeint_event
from nnode.ode.signals import Impulses, Signal
from nnode.ode.solving import Solution, solve, step
from nnode.ode.stats import Stats, Tally, tally

__all__ = [
    "Impulses",
    "Signal",
    "Solution",
    "Stats",
    "Tally",
    "diagnose",
    "odeint",
    "odeint_adjoint",
    "odeint_dense",
    "odeint_event",
    "solve",
    "step",
    "tally",
]
