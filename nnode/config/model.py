"""The `model` section for the three families: feedforward network, residual network and Neural ODE.

A setting left at None is the task's to choose, through `with_defaults`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nnode.config.activations import parse_activation
from nnode.config.base import Count, NonNegative, Positive, Settings, Whole
from nnode.config.code import Code
from nnode.errors import not_one_of
from nnode.methods import METHODS

Variant = Literal["plain", "momentum", "reversible", "hamiltonian", "antisymmetric", "highway", "equilibrium"]

MAX_WIDTH = 65_536
MAX_DEPTH = 10_000
MAX_WEIGHTS = 10**9


def _checked_activation(spec: object) -> object:
    if spec is not None:
        parse_activation(spec)
    return spec


def _checked_activations(specs: object) -> object:
    for spec in specs if isinstance(specs, list) else []:
        parse_activation(spec)
    return specs if isinstance(specs, list) else _checked_activation(specs)


def _checked_method(method: str) -> str:
    if method not in METHODS:
        raise ValueError(not_one_of(method, "a solver method", METHODS))
    return method


class SolverSettings(Settings):
    """How the model's ODE is integrated."""

    method: Annotated[str, AfterValidator(_checked_method)] | None = None
    """Fixed steps: euler, midpoint, heun2, heun3, rk4. Adaptive: tsit5, dopri5, bosh3, stiff and others."""
    rtol: Positive | None = None
    """Relative tolerance of an adaptive method."""
    atol: Positive | None = None
    """Absolute tolerance of an adaptive method."""
    steps: Annotated[Count, Field(le=100_000)] | None = None
    """Steps of a fixed-step method between two output times."""
    gradient: Literal["checkpoint", "backprop", "continuous"] | None = None
    """`checkpoint` (the default) and `backprop` differentiate the solver's steps, the first in bounded
    memory. `continuous` solves the adjoint equation backwards."""
    backend: Literal["nnode", "torchdiffeq"] | None = None
    """The library that integrates. The default is nnode."""

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with unset keys taken from `defaults`.

        If the user set `steps` or a tolerance that the default method would ignore, rk4 or tsit5 replaces it.
        """
        wants_steps = self.steps is not None
        if wants_steps != (self.rtol is not None or self.atol is not None):
            offered = METHODS[defaults.get("method", "tsit5")]
            if offered.adaptive == wants_steps:
                defaults["method"] = "rk4" if wants_steps else "tsit5"
        return self.model_validate(defaults | self.model_dump(exclude_none=True))

    def options(self) -> dict[str, Any]:
        """Return the keyword arguments for `nnode.solve`: those that are set and that the method reads."""
        options = self.with_defaults(method="tsit5").model_dump(exclude_none=True)
        unread = ("steps",) if METHODS[options["method"]].adaptive else ("rtol", "atol")
        return {key: value for key, value in options.items() if key not in unread}


class NetworkSettings(Settings):
    """The size and the activations of a network."""

    width: Annotated[Count, Field(le=MAX_WIDTH)] | None = None
    """Units in each hidden layer."""
    depth: Annotated[Count, Field(le=MAX_DEPTH)] | None = None
    """The number of affine maps in an MLP or in a Neural ODE's vector field, or of blocks in a ResNet."""
    activation: Annotated[str | dict | list | None, BeforeValidator(_checked_activations)] = None
    """A name, a name with parameters such as `{name: sigmoid, slope: 2}`, or a list with one for each hidden
    layer.
    """
    output_activation: Annotated[str | dict | None, BeforeValidator(_checked_activation)] = None
    """An activation after the last affine map. The default is none."""

    @model_validator(mode="after")
    def _one_activation_a_layer(self) -> Self:
        if isinstance(self.activation, list) and self.affine_maps != len(self.activation) + 1:
            raise ValueError(
                f"activation lists {len(self.activation)} hidden layers, "
                f"but this network has {self.affine_maps - 1}."
            )
        return self

    @property
    def affine_maps(self) -> int:
        """The depth of the MLP or of one field."""
        return self.depth or (len(self.activation) + 1 if isinstance(self.activation, list) else 3)

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with unset keys taken from `defaults`, in which `solver` is a dict.

        Defaults for keys that this family lacks are ignored, so one call serves every family.
        """
        if isinstance(self.activation, list) and not isinstance(self, ResNetSettings):
            defaults["depth"] = self.affine_maps
        values = dict(self)
        for key, default in defaults.items():
            if isinstance(values.get(key), SolverSettings):
                values[key] = values[key].with_defaults(**default)
            elif key in values and values[key] is None:
                values[key] = default
        return self.model_validate(values)


class MLPSettings(NetworkSettings):
    """A feedforward network."""

    kind: Literal["mlp"] = "mlp"


class FlowSettings(NetworkSettings):
    """What a ResNet and a Neural ODE share."""

    time_dependent: bool | None = None
    """Whether the vector field has the time as a further input."""
    augment: Annotated[Whole, Field(le=MAX_WIDTH)] | None = None
    """Make the state by appending this many zeros to the inputs. By default an affine map of the inputs gives
    a state of `width` numbers.
    """
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """How the state is integrated through the field: the method, with its tolerances or its number of steps.
    A ResNet takes only `method`, which must have fixed steps.
    """


class ResNetSettings(FlowSettings):
    """A residual network: `depth` steps of `solver.method`, each on a field of two affine maps."""

    kind: Literal["resnet"] = "resnet"
    variant: Variant = "plain"
    """The form of a block."""
    tied: bool = False
    """Whether all blocks share their weights."""
    gamma: NonNegative | None = None
    """The momentum of `momentum` (default 0.9) or the damping of `antisymmetric` (default 0.01)."""

    @model_validator(mode="after")
    def _is_a_fixed_scheme(self) -> Self:
        solver = self.solver
        if solver.method and METHODS[solver.method].adaptive:
            raise ValueError(
                f"A ResNet takes fixed steps, and {solver.method} is adaptive. "
                "Use euler, midpoint or rk4, or kind: neural_ode."
            )
        unread = sorted(solver.model_dump(exclude_none=True).keys() - {"method"})
        if unread:
            raise ValueError(
                f"solver.{unread[0]} belongs to kind: neural_ode. "
                "A ResNet takes `depth` steps of solver.method."
            )
        if self.variant not in ("plain", "antisymmetric") and solver.method not in (None, "euler"):
            raise ValueError(f"The {self.variant} variant has its own step, so it takes no solver.method.")
        if self.variant != "plain" and self.time_dependent:
            raise ValueError(f"The {self.variant} variant does not read the time.")
        if self.gamma is not None and self.variant not in ("momentum", "antisymmetric"):
            raise ValueError("gamma belongs to the momentum and antisymmetric variants.")
        if self.variant == "momentum" and self.gamma is not None and not 0 < self.gamma < 1:
            raise ValueError(f"The momentum gamma must lie between 0 and 1, not {self.gamma}.")
        return self

    @property
    def affine_maps(self) -> int:
        """The depth of one block's field."""
        return 2

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in defaults as the other families do, but ignore `solver`, which is meant for a Neural ODE."""
        if self.variant in ("antisymmetric", "hamiltonian"):
            # Their stability needs an increasing activation.
            defaults["activation"] = "tanh"
        return super().with_defaults(**defaults | {"solver": {"method": "euler"}})

    def solve_options(self) -> dict[str, Any]:
        """Keyword arguments with which `nnode.solve` takes `depth` blocks between two output times."""
        return {"method": self.solver.method or "euler", "steps": self.depth or 1}


class NeuralODESettings(FlowSettings):
    """A Neural ODE: the flow of a field of `depth` affine maps."""

    kind: Literal["neural_ode"] = "neural_ode"

    def solve_options(self) -> dict[str, Any]:
        """Keyword arguments for `nnode.solve`."""
        return self.solver.options()


class CustomSettings(Settings):
    """The user's own module, as a map from inputs to outputs."""

    kind: Literal["custom"] = "custom"
    module: Code
    """The import path of a class or function, called as `module(inputs, outputs, **arguments)`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""

    def with_defaults(self, **_: Any) -> Self:
        """Return these settings unchanged: a task's default sizes do not apply to the user's module."""
        return self


Family = MLPSettings | ResNetSettings | NeuralODESettings
MapSettings = Annotated[Family | CustomSettings, Field(discriminator="kind")]
"""The `model` section of a task that needs only a function from input vectors to output vectors."""
