"""Layers that read irregular sequences: `NeuralCDE` and `ODERNN`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.errors import ModelError, not_one_of
from nnode.methods import METHODS
from nnode.nn.activations import ActivationLike
from nnode.nn.flows import checked_options
from nnode.nn.irregular import checked_times, gaps, interpolated
from nnode.nn.mlp import MLP

DrivenField = Callable[[Tensor, Tensor], Tensor]
"""(state [batch, width], input [batch, channels]) ↦ the state's derivative"""


def _fixed_steps(field: DrivenField, state: Tensor, u: Tensor, method: str, steps: int) -> Tensor:
    """Return the state after one unit of time under the constant input u, in plain torch operations."""
    for _ in range(steps):
        state = ode.step(lambda _, y: field(y, u), 0.0, state, 1 / steps, method)
    return state


def _solve_piecewise(field: DrivenField, state: Tensor, inputs: Tensor, options: dict[str, Any]) -> Tensor:
    """Apply each of the `inputs` [batch, count, channels] for one unit of time, in one solve.

    Return the state at the start and after each, [batch, count + 1, width]. `options` are those of `solve`.
    """
    count = inputs.shape[1]
    if not count or torch.compiler.is_exporting():
        # An exported model has no solver.
        states = [state]
        for u in inputs.unbind(1):
            states.append(_fixed_steps(field, states[-1], u, options["method"], options.get("steps") or 1))
        return torch.stack(states, 1)
    grid = torch.arange(count + 1, dtype=torch.float64, device=state.device)
    signal = ode.Signal(grid[:-1], inputs.transpose(0, 1))
    return ode.solve(lambda _, y, u: field(y, u), state, grid, inputs=signal, **options).ys.transpose(0, 1)


class SequenceLayer(nn.Module):
    """The base of `NeuralCDE` and `ODERNN`: the sizes, and the solver's options."""

    def __init__(self, inputs: int, width: int, depth: int, method: str, solver: dict[str, Any]) -> None:
        super().__init__()
        if min(inputs, width, depth) < 1:
            raise ModelError(f"inputs, width and depth must be positive, not {inputs}, {width} and {depth}.")
        if method not in METHODS:
            raise ModelError(not_one_of(method, "a solver method", METHODS))
        self.inputs, self.width = inputs, width
        self.is_adaptive = METHODS[method].adaptive
        if self.is_adaptive and solver.get("steps") is not None:
            raise ModelError(f"{method} chooses its own steps. Leave out steps, or use a method such as rk4.")
        self.options: dict[str, Any] = {"method": method} | checked_options(solver)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.options.items())


class NeuralCDE(SequenceLayer):
    """A neural controlled differential equation (Kidger et al. 2020): dz = (A + f(z))·dX, z(0) = A·X(0) + b.

    The path X joins a sequence's samples by straight lines, each channel across its own missing values. Its
    first channel is the time since the first sample. A and b are `lift`, and f(z) is the matrix
    tanh(field(z)/(1 + inputs)) of shape [width, 1 + inputs], where `field` is an MLP. f starts at zero, so
    the untrained state is an affine map of the current sample, however long the sequence is, and training
    adds the memory.

    A sequence's states do not depend on the others in its batch. Where a value is missing, the state there
    depends on that channel's next value.

    Args:
        inputs: the channels of x.
        width: the size of the state z, and of the field's hidden layers.
        depth: the affine maps in the field, 2 by default.
        activation: that of the field's hidden layers, `"silu"` by default.
        method: the solver's method, `"midpoint"` by default.
        **solver: passed to `nnode.solve`, such as `rtol`, or `steps`, the number of steps from one sample to
            the next, which is 1 by default.

    Example:
        >>> NeuralCDE(3, 16)(torch.randn(5, 20, 3), torch.rand(5, 20).cumsum(1)).shape
        torch.Size([5, 20, 16])
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        depth: int = 2,
        activation: ActivationLike | list[ActivationLike] = "silu",
        method: str = "midpoint",
        **solver: Any,
    ) -> None:
        super().__init__(inputs, width, depth, method, solver)
        self.lift = nn.Linear(1 + inputs, width)
        self.field = MLP([*[width] * depth, width * (1 + inputs)], activation)
        nn.init.zeros_(self.field.weights[-1])
        nn.init.zeros_(self.field.biases[-1])

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        """Return the state at each sample, [batch, length, width]. Padding repeats a sequence's last state.

        Args:
            x: [batch, length, inputs], with NaN for a missing value.
            t: the times, which never fall: [length], or [batch, length] with NaN after the end of a shorter
                sequence. By default 0, 1, 2, ...
        """
        t = checked_times(x, t, self.inputs)
        path = torch.cat([gaps(t).cumsum(1)[..., None], interpolated(x, t)], 2)
        # The solution does not depend on how fast the path is traversed. So every segment takes one unit of
        # the solver's time, whatever its duration, and padding is a segment of length zero.
        return _solve_piecewise(
            self._derivative, self.lift(path[:, 0]), path[:, 1:] - path[:, :-1], self.options
        )

    def _derivative(self, z: Tensor, increment: Tensor) -> Tensor:
        # The product sums over the channels. Dividing by their number keeps what one training step does to
        # the state the same for few and for many.
        matrix = (self.field(z) / (1 + self.inputs)).tanh().unflatten(1, (self.width, -1)) + self.lift.weight
        return (matrix * increment[:, None]).sum(2)


class ODERNN(SequenceLayer):
    """An ODE-RNN (Rubanova et al. 2019): h' = f(h) between samples, and h ← GRU(x, h) at each, from h = 0.

    f is `field`, an MLP that ends on tanh, and the GRU is `cell`. A missing value is interpolated in time, as
    in `NeuralCDE`. A sequence's states do not depend on the others in its batch.

    Args:
        inputs: the channels of x.
        width: the size of the state h, and of the field's hidden layers.
        depth: the affine maps in the field, 2 by default.
        activation: that of the field's hidden layers, `"silu"` by default.
        method: the solver's method, `"midpoint"` by default. With fixed steps a whole sequence is one solve,
            which is much faster than an adaptive method's solve for each gap.
        **solver: passed to `nnode.solve`, such as `rtol`, or `steps`, the number of steps from one sample to
            the next, which is 1 by default.

    Example:
        >>> ODERNN(3, 16)(torch.randn(5, 20, 3), torch.rand(5, 20).cumsum(1)).shape
        torch.Size([5, 20, 16])
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        depth: int = 2,
        activation: ActivationLike | list[ActivationLike] = "silu",
        method: str = "midpoint",
        **solver: Any,
    ) -> None:
        super().__init__(inputs, width, depth, method, solver)
        self.field = MLP([width] * (depth + 1), activation, "tanh")
        self.cell = nn.GRUCell(inputs, width)

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        """Return the state after each sample, [batch, length, width]. Padding repeats the last state.

        Args:
            x: [batch, length, inputs], with NaN for a missing value.
            t: the times, which never fall: [length], or [batch, length] with NaN after the end of a shorter
                sequence. By default 0, 1, 2, ...
        """
        t = checked_times(x, t, self.inputs)
        samples = torch.cat([gaps(t)[..., None], (~t.isnan())[..., None].to(x), interpolated(x, t)], 2)
        states = [x.new_zeros(x.shape[0], self.width)]
        if self.is_adaptive:
            for sample in samples.unbind(1):
                states.append(self._next_state(states[-1], sample))
            return torch.stack(states[1:], 1)
        # A recurrence h ← F(h, u) is Euler's method with unit steps for h' = F(h, u) − h. In that form the
        # solver compiles the flow and the cell together, and runs the loop over the samples itself.
        options = self.options | {"method": "euler", "steps": 1}
        if options.get("gradient") == "continuous":
            raise ModelError("An ODERNN with fixed steps has no continuous adjoint. Use an adaptive method.")
        return _solve_piecewise(lambda h, u: self._next_state(h, u) - h, states[0], samples, options)[:, 1:]

    def _next_state(self, h: Tensor, sample: Tensor) -> Tensor:
        """Return the state after a `sample` [batch, 2 + inputs]: its gap, 1 or in padding 0, and x."""
        gap, is_real, x = sample[:, :1], sample[:, 1:2], sample[:, 2:]
        if self.is_adaptive:
            h = _solve_piecewise(self._derivative, h, gap[:, None], self.options)[:, 1]
        else:
            h = _fixed_steps(self._derivative, h, gap, self.options["method"], self.options.get("steps") or 1)
        return h + is_real * (self.cell(x, h) - h)

    def _derivative(self, h: Tensor, gap: Tensor) -> Tensor:
        """Return dh/ds, where s runs from 0 to 1 across the `gap` [batch, 1]."""
        return gap * self.field(h)
