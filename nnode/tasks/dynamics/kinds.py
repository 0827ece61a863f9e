"""Each kind of model: the settings that the user left open, and the system that they describe."""

from typing import Any

from nnode.errors import ConfigError
from nnode.tasks.dynamics import settings
from nnode.tasks.dynamics.records import ColumnEncoding
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, Model
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.systems.encoded import LatentSystem, RecurrentSystem
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.systems.formulas import has_jumps
from nnode.tasks.dynamics.systems.statespace import Linear, Neural
from nnode.tasks.dynamics.systems.stochastic import StochasticNeural
from nnode.tasks.dynamics.systems.universal import UNIVERSAL

# Solver defaults: for finite differences, for networks under least squares, and under noisy gradients.
TIGHT = {"method": "tsit5", "rtol": 1e-8, "atol": 1e-9}
USUAL = {"method": "tsit5", "rtol": 1e-5, "atol": 1e-5}
ROUGH = {"method": "tsit5", "rtol": 1e-3, "atol": 1e-4}
MAX_HIDDEN_LINEAR = 4
"""The most hidden states of the linear baseline."""
MANY_ROWS = 4000
"""With more training rows than this, the default network is twice as wide. So it is for one or two observed
states, where it would otherwise have too few units to follow a field with several turns."""
MAX_CUBIC_STATES, MAX_QUADRATIC_STATES = 3, 5
"""Either polynomial then has about 50 to 75 coefficients, as many as the network beside it."""


def default_states(data: Data) -> int:
    """Return one state for each output. A lone output gets a second if inputs or a warm-up can set it."""
    return max(len(data.outputs), 2 if data.inputs or data.impulses or data.warmup > 1 else 1)


def default_degree(states: int, outputs: int, rows: int, stochastic: bool) -> int:
    """Return the degree of a black box's polynomial, for so many states, outputs and training rows.

    A polynomial that is poorly determined makes free runs blow up. So it needs many rows, or states that are
    all observed. In the second case two states get a cubic, and more a quadratic, which keeps the terms few.
    A network follows any field of one state, unless process noise calls for a drift that bends on beyond it.
    """
    if states <= MAX_CUBIC_STATES and (states == outputs if stochastic else rows > MANY_ROWS):
        return 3
    if not 2 <= states == outputs <= MAX_QUADRATIC_STATES:
        return 1
    return 3 if states == 2 else 2


def _filled(model: Any, solver: dict[str, Any] | None, **defaults: Any) -> Any:
    """Return the model's settings, with `defaults` and the `solver` defaults for those that are unset."""
    update = {key: value for key, value in defaults.items() if getattr(model, key) is None}
    if solver:
        update["solver"] = model.solver.with_defaults(**solver)
    return model.model_copy(update=update)


def with_defaults(model: Model, data: Data, rows: int) -> Model:
    """Return `model` with every size and solver option filled in, for `rows` training rows."""
    outputs = len(data.outputs)
    match model:
        case settings.Equations():
            networks = {
                name: network.with_defaults(width=8, depth=2, activation="tanh")
                for name, network in model.networks.items()
            }
            model = model.model_copy(update={"networks": networks})
            by_autograd = networks and not (model.by_likelihood or has_jumps(model))
            return _filled(model, USUAL if by_autograd else TIGHT, restarts=1 if networks else 3)
        case settings.Recurrent():
            width = model.width or 32
            return _filled(model, ROUGH if model.cell == "continuous" else None, width=width, states=width)
        case settings.LatentODE():
            model = model.with_defaults(width=32, depth=3, activation="silu", solver=ROUGH)
            return _filled(model, None, states=min(2 * outputs + 2, settings.MAX_STATES))
        case settings.Universal():
            model = _filled(model, USUAL, states=max(5, outputs), restarts=2)
        case _:
            augment = getattr(model, "augment", None)
            if augment is not None and model.states not in (None, outputs + augment):
                raise ConfigError("model.states and model.augment disagree. Keep one.", "model.augment")
            states = default_states(data) if augment is None else outputs + augment
            depth = 4 if isinstance(model, settings.ResNet) else 2
            size, stochastic = model.states or states, isinstance(model, settings.NeuralSDE)
            wide = rows > MANY_ROWS or (size == outputs <= 2 and not stochastic)
            model = model.with_defaults(
                width=min(4 * max(size, 2) * (2 if wide else 1), 64),
                depth=depth,
                activation="silu",
                solver=USUAL,
                states=states,
                restarts=0 if stochastic else 2,
                degree=default_degree(size, outputs, rows, stochastic),
                feedthrough=bool(data.inputs) and size > outputs and not stochastic,
            )
    if (model.states or 0) < outputs:
        message = f"model.states is {model.states}, and must be at least the number of outputs, {outputs}."
        raise ConfigError(message, "model.states")
    return model


def build_system(model: Model, data: Data, scales: Scales, encoding: ColumnEncoding) -> System:
    """Return the untrained system, for a `model` that `with_defaults` returned."""
    match model:
        case settings.Equations():
            return EquationSystem(data, scales, encoding, model)
        case settings.Recurrent():
            return RecurrentSystem(data, scales, model)
        case settings.LatentODE():
            return LatentSystem(data, scales, model)
        case settings.Universal():
            return UNIVERSAL[model.kind](data, scales, model)
        case settings.NeuralSDE():
            return StochasticNeural(data, scales, model)
    return Neural(data, scales, model)


def build_baseline(system: System) -> Linear:
    """Return an unfitted linear model with as many states as `system`, where that number has a meaning."""
    data, outputs = system.data, len(system.data.outputs)
    order = system.size if isinstance(system, Neural | EquationSystem) else min(system.size, 2 * outputs)
    return Linear(data, system.scales, min(max(order, outputs), outputs + MAX_HIDDEN_LINEAR), USUAL)
