"""Building modules from a config's `model` section: a whole model, a residual block, or a vector field."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from nnode.config.model import (
    MAX_WEIGHTS,
    CustomSettings,
    Family,
    FlowSettings,
    NetworkSettings,
    NeuralODESettings,
    ResNetSettings,
)
from nnode.errors import ConfigError
from nnode.nn.activations import Activation
from nnode.nn.equilibrium import ContractiveEquilibrium
from nnode.nn.fields import TimeInput, pad_with_zeros
from nnode.nn.flows import ODEBlock, ResNet
from nnode.nn.mlp import MLP
from nnode.nn.reversible import HamiltonianResNet, ReversibleResNet
from nnode.nn.variants import AntisymmetricField, Highway, MomentumResNet

MakeField = Callable[[int, int], nn.Module]


def _hidden_weights(settings: NetworkSettings) -> int:
    """Estimate the number of weights, leaving out those that depend on the numbers of inputs and outputs."""
    assert settings.width and settings.depth
    inner = max(settings.affine_maps - 2, 0) * settings.width**2
    if not isinstance(settings, FlowSettings):
        return inner
    state = settings.width if settings.augment is None else settings.augment
    fields = settings.depth if isinstance(settings, ResNetSettings) and not settings.tied else 1
    return fields * (inner + 2 * state * settings.width)


def resolved[AnySettings: NetworkSettings](settings: AnySettings) -> AnySettings:
    """Return the settings with unset sizes filled in: width 64, `silu`, and depth 3, or 2 for a Neural ODE.

    Raise `ConfigError` if the model would have more than `MAX_WEIGHTS` weights.
    """
    depth = 2 if isinstance(settings, NeuralODESettings) else 3
    settings = settings.with_defaults(width=64, depth=depth, activation="silu")
    check_weight_count(_hidden_weights(settings), "Lower model.width or model.depth.")
    return settings


def check_weight_count(weights: int, advice: str) -> None:
    """Raise a `ConfigError` that ends on `advice` if a model would have over `MAX_WEIGHTS` `weights`."""
    if weights > MAX_WEIGHTS:
        raise ConfigError(
            f"This model would have about {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. {advice}",
            "model.width",
        )


def _dense(settings: NetworkSettings, inputs: int, outputs: int, last: str | dict | None = None) -> MLP:
    """Return an MLP of the settings' width and activation, with `last` as its output activation."""
    assert settings.width and settings.activation is not None
    return MLP([inputs, *[settings.width] * (settings.affine_maps - 1), outputs], settings.activation, last)


class ZeroPad(nn.Module):
    """Appends `zeros` features that are zero."""

    def __init__(self, zeros: int) -> None:
        super().__init__()
        self.zeros = zeros

    def forward(self, x: Tensor) -> Tensor:
        return pad_with_zeros(x, self.zeros, -1)


def build_field(settings: NetworkSettings, inputs: int, outputs: int) -> MLP:
    """Return an MLP from `inputs` to `outputs` features, as the vector field of a task that solves it itself.

    The task decides what the inputs are, such as the state, signals and the time, and passes
    `settings.solve_options()` to the solver. Residual variants other than `plain` raise `ConfigError`.
    """
    if isinstance(settings, ResNetSettings) and settings.variant != "plain":
        raise ConfigError(
            "This task steps a field in time, so it takes no residual variant.", "model.variant"
        )
    return _dense(resolved(settings), inputs, outputs, settings.output_activation)


def build_block(
    settings: ResNetSettings | NeuralODESettings,
    size: int,
    make_field: MakeField,
    window: tuple[int, ...] = (),
) -> nn.Module:
    """Return the ResNet, residual variant or ODE block that maps a state to another of the same shape.

    Args:
        settings: the `model` section.
        size: the features or channels of the state.
        make_field: called as `make_field(inputs, outputs)`; returns a new module between those numbers of
            features or channels.
        window: for images, the kernel size of the variants that have linear maps of their own.
    """
    settings = resolved(settings)
    time_dependent = bool(settings.time_dependent)

    def field() -> nn.Module:
        return TimeInput(make_field(size + 1, size)) if time_dependent else make_field(size, size)

    if isinstance(settings, NeuralODESettings):
        return ODEBlock(field(), time_dependent=time_dependent, **settings.solve_options())
    assert settings.width and settings.depth and settings.solver.method and settings.activation
    depth, method = settings.depth, settings.solver.method
    blocks = range(1 if settings.tied else depth)
    activation = settings.activation[0] if isinstance(settings.activation, list) else settings.activation
    gamma: dict[str, Any] = {} if settings.gamma is None else {"gamma": settings.gamma}
    match settings.variant:
        case "plain":
            return ResNet([field() for _ in blocks], depth, method=method, time_dependent=time_dependent)
        case "antisymmetric":
            fields = [AntisymmetricField(size, activation=activation, window=window, **gamma) for _ in blocks]
            return ResNet(fields, depth, method=method)
        case "momentum":
            return MomentumResNet([field() for _ in blocks], depth, **gamma)
        case "highway":
            return Highway([field() for _ in blocks], [field() for _ in blocks], depth)
        case "equilibrium":
            return ContractiveEquilibrium(field(), size, window)
        case "reversible" if size > 1:
            first, second = size - size // 2, size // 2
            f, g = [make_field(second, first) for _ in blocks], [make_field(first, second) for _ in blocks]
            return ReversibleResNet(f, g, depth, step=1 / depth)
        case "hamiltonian" if size % 2 == 0:
            return HamiltonianResNet(
                size, settings.width, depth, activation=activation, tied=settings.tied, window=window
            )
    key = "model.width" if settings.augment is None else "model.augment"
    raise ConfigError(
        f"The {settings.variant} variant halves its state, which has size {size}. Add 1 to {key}.", key
    )


def _custom(settings: CustomSettings, inputs: int, outputs: int) -> nn.Module:
    """Call the user's `model.module` to build the model."""
    make = settings.module.load()
    try:
        model = make(inputs, outputs, **settings.arguments)
    except TypeError as error:
        raise ConfigError(
            f"{settings.module}(inputs, outputs, **arguments) cannot be called: {error}.", "model.module"
        ) from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{settings.module} must return a torch module.", "model.module")
    return model


def build_map(settings: Family | CustomSettings, inputs: int, outputs: int) -> nn.Module:
    """Return the model that `settings` describe, from [batch, inputs] to [batch, outputs].

    A ResNet or Neural ODE is a `Sequential` of `lift`, an affine map or zero padding to the state; `flow`,
    from `build_block`; and `readout`, an affine map to the outputs.
    """
    if isinstance(settings, CustomSettings):
        return _custom(settings, inputs, outputs)
    settings = resolved(settings)
    if not isinstance(settings, ResNetSettings | NeuralODESettings):
        return _dense(settings, inputs, outputs, settings.output_activation)
    assert settings.width
    size = settings.width if settings.augment is None else inputs + settings.augment
    lift = nn.Linear(inputs, size) if settings.augment is None else ZeroPad(settings.augment)
    flow = build_block(settings, size, partial(_dense, settings))
    return lifted(lift, flow, nn.Linear(size, outputs), settings.output_activation)


def lifted(lift: nn.Module, flow: nn.Module, readout: nn.Module, activation: Any) -> nn.Sequential:
    """Return a `Sequential` of these layers under their names, without `activation` if that is None."""
    last = {"activation": Activation(activation)} if activation else {}
    return nn.Sequential(OrderedDict(lift=lift, flow=flow, readout=readout, **last))
