"""Feedforward, residual and Neural ODE models on one trainer and one solver.

Each public name is imported on first use, so that `import nnode` costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "runs.training": ["train", "check"],
    "runs.resuming": ["resume"],
    "runs.run": ["Run", "load", "predict", "evaluate", "sample"],
    "runs.sweep": ["sweep"],
    "runs.export": ["export"],
    "runs.init": ["init"],
    "runs.schema": ["schema"],
    "training.trainer": ["Trainer"],
    "training.record": ["Progress"],
    "contract": ["Task", "Stage"],
    "ode": ["solve", "odeint", "odeint_adjoint", "odeint_event", "odeint_dense", "diagnose"],
    "errors": ["NnodeError"],
}
_SUBPACKAGES = ("nn", "ode", "sde", "cde", "theory", "errors", "contract")

__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES])
