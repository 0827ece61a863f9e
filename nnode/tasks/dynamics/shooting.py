"""Multiple shooting: least squares over windows that each start from a fitted state, their node.

A node affects its own window alone, so each window is a block in the sense of `nnode.leastsq.blocks`: its
rows are the residuals of its observations and of its node's prior, and its local unknowns are the node.
Nothing ties the end of one window to the next node. Windows that grow to whole records do that instead.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nnode.leastsq import BlockJacobian, minimise_blocks
from nnode.methods import METHODS
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import FAILED, ErrorModel
from nnode.tasks.dynamics.simulation import Trajectory, sensitivities, simulate, uses_differences
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.windows import Windows

CHUNK_CELLS = 2**20
"""Entries of the Jacobian that are built at once."""
MIN_DECREASE = 1e-9
"""The part of a window's loss that a step of its node must remove. Less could be the solver's error."""
POINTS_PER_TIME_SCALE = 100
"""Decimation leaves about this many, so that motions much faster than the outputs' are still resolved."""
TINY = 1e-22


@dataclass(frozen=True)
class Shooting:
    """The residuals of `system` on `windows`, as a function of its weights and the nodes [windows, states].

    Attributes:
        system: The model, at its present weights.
        windows: The data.
        error_model: Turns errors into residuals.
        node_prior: The factor that makes a residual of each hidden state's distance from `system.centre`.
            The default, 0, is no prior.
        cache: The latest simulations, by their nodes and weights. One step asks for each several times.
    """

    system: System
    windows: Windows
    error_model: ErrorModel
    node_prior: float = 0.0
    cache: deque[tuple[Tensor, Trajectory]] = field(default_factory=lambda: deque(maxlen=3))

    @classmethod
    def covering(
        cls, system: System, records: Records, error_model: ErrorModel, horizon: int, max_points: int
    ) -> Shooting:
        """Return the problem on windows of `horizon` observed points, with about `max_points` at most in all.

        Records with more points are decimated if they are sampled far faster than they change, since a few
        whole windows of those would show only a small part of the system's behaviour.
        """
        scales, stride = system.scales, 1
        complete = scales.regular and not (system.data.impulses or np.isnan(records.outputs).any())
        # A fixed-step model is trained for its own step alone.
        if complete and METHODS[system.options["method"]].adaptive:
            stride = min(len(records.time) // max_points, scales.rows // POINTS_PER_TIME_SCALE) | 1
        windows = Windows.cover(records, horizon, stride * max_points, system.centre)
        return cls(system, windows.decimated(stride, bool(system.holds)), error_model)

    @property
    def count(self) -> int:
        """The number of observations, or 1 if there is none."""
        return max(int((~self.windows.outputs.isnan()).sum()), 1)

    @property
    def fitted_states(self) -> int:
        """The degrees of freedom that the nodes take up."""
        seen = (~self.windows.outputs.isnan()).sum((0, 2, 3))
        return int(self.system.fitted_entries(self.windows).sum(1).minimum(seen).sum())

    def take(self, windows: Tensor | slice) -> Shooting:
        """Return the problem on some of the windows."""
        return Shooting(self.system, self.windows.take(windows), self.error_model, self.node_prior)

    def observed_nodes(self) -> Tensor:
        """Return a first guess of the nodes, from the outputs at each window's first point."""
        return self.system.states_from(self.windows.outputs[0].nanmean(1))

    def _cache_key(self, nodes: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in (nodes, *self.system.parameters())])

    def simulate(self, nodes: Tensor) -> Trajectory:
        """Simulate each window from its node. Under `no_grad` the result may come from the cache."""
        if torch.is_grad_enabled() and self.system.has_jumps and uses_differences(self.system):
            return self._with_difference_gradients(nodes)
        if torch.is_grad_enabled():
            return simulate(self.system, self.windows, nodes)
        key = self._cache_key(nodes)
        for known, run in self.cache:
            if torch.equal(known, key):
                return run
        self.cache.append((key, simulate(self.system, self.windows, nodes)))
        return self.cache[-1][1]

    def _with_difference_gradients(self, nodes: Tensor) -> Trajectory:
        """Simulate so that autograd takes the outputs' derivatives from `sensitivities`."""
        parameters = list[Tensor](self.system.parameters())
        with torch.no_grad():
            run = self.simulate(nodes)
            jacobian = sensitivities(self.system, self.windows, nodes, run, parameters)
        unknowns = torch.cat([nodes, *(one.flatten().expand(len(nodes), -1) for one in parameters)], 1)
        zero = (jacobian * (unknowns - unknowns.detach())[:, None]).sum(3)
        return replace(run, outputs=run.outputs + zero)

    def _errors(self, nodes: Tensor) -> Tensor:
        """Return [points, windows, replicates, outputs]: the residual of each observation.

        It is 0 where nothing was observed, and `FAILED` where the simulation did not reach the point.
        """
        return self.error_model(self.simulate(nodes).outputs, self.windows.outputs)[0]

    def errors(self, nodes: Tensor) -> Tensor:
        """Return [points, windows, outputs]: the residual of the first replicate, or NaN if there is none."""
        errors = self._errors(nodes)[:, :, 0]
        return errors.where(~self.windows.outputs[:, :, 0].isnan() & (errors < FAILED), torch.nan)

    def _prior_factors(self) -> Tensor:
        """Return [states]: the weight of each state's prior, which is 0 for a measured state."""
        system = self.system
        return system.constant([self.node_prior * (k not in system.measured) for k in range(system.size)])

    def _block_rows(self, errors: Tensor, nodes: Tensor) -> Tensor:
        """Return each window's residuals as one row: its `errors` at every point, then its node's prior."""
        prior = (nodes - self.system.centre) * self._prior_factors()
        return torch.cat([errors.transpose(0, 1).flatten(1), prior], 1)

    def residuals(self, nodes: Tensor) -> Tensor:
        """Return [windows, rows]: the residuals of each window's observations, then of its node's prior."""
        return self._block_rows(self._errors(nodes), nodes)

    def linearise(self, nodes: Tensor, parameters: list[Tensor]) -> Iterator[BlockJacobian]:
        """Yield `residuals` with their Jacobians in the nodes and in `parameters`, some windows at a time."""
        system, size = self.system, self.system.size
        columns = size + sum(parameter.numel() for parameter in parameters)
        whole = self.simulate(nodes)
        height = max(size, self.windows.outputs[0, 0].numel())
        for part in self.windows.chunks(CHUNK_CELLS // (columns * height)):
            windows, run = self.windows.take(part), whole.take(part)
            errors, derivatives = self.error_model(run.outputs, windows.outputs)
            jacobian = sensitivities(system, windows, nodes[part], run, parameters)
            rows = jacobian.new_zeros(len(windows), errors[:, 0].numel() + size, columns)
            place = rows[:, :-size].unflatten(1, errors[:, 0].shape).transpose(0, 1)
            torch.mul(derivatives[..., None], jacobian[:, :, None], out=place).nan_to_num_(0.0, 0.0, 0.0)
            rows[:, -size:, :size] = self._prior_factors().diag()
            yield BlockJacobian(
                part, self._block_rows(errors, nodes[part]), rows[..., :size], rows[..., size:]
            )

    def variance(self, nodes: Tensor, with_failures: bool = True) -> float:
        """Return the summed squared residuals over the degrees of freedom that the nodes leave.

        The divisor is at least a tenth of the number of observations. Without `with_failures`, observations
        that the simulation failed to reach add nothing to the sum.
        """
        errors = self._errors(nodes)
        errors = errors if with_failures else errors[errors < FAILED]
        return float(errors.square().sum()) / max(self.count - self.fitted_states, self.count / 10)

    def autocorrelation_time(self, nodes: Tensor) -> float:
        """Return how many successive residuals are worth one independent one: (1 + ρ)/(1 − ρ) for lag 1."""
        errors = self._errors(nodes)
        errors = errors.where(errors < FAILED, 0.0)
        correlation = float((errors[1:] * errors[:-1]).sum() / errors.square().sum().clamp(min=TINY))
        return max((1 + correlation) / max(1 - correlation, TINY), 1.0)

    def amplification(self, nodes: Tensor) -> float:
        """Return the median over windows of ‖x(end; x₀ + δ) − x(end; x₀)‖/δ, a measure of chaos.

        The same small δ is added to every state, so a system that preserves the change gives √states.
        """
        change = torch.finfo(nodes.dtype).eps ** 0.25
        # This state includes the `initial` formulas and the first dose, so neither is applied again.
        first = self.simulate(nodes).states[0]
        doses = torch.cat([0 * self.windows.doses[:1], self.windows.doses[1:]])
        windows = replace(self.windows, at_origin=torch.zeros_like(self.windows.at_origin), doses=doses)
        one, other = (simulate(self.system, windows, start).states for start in (first, first + change))
        ends = (one - other)[windows.inside.sum(0) - 1, torch.arange(len(nodes))]
        return float(ends.norm(dim=1).nan_to_num(0.0).median()) / change

    def try_node_step(self, nodes: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Add `step` to each node whose window it improves. Return the nodes and that mask, [windows]."""
        old, before = self.simulate(nodes), self.residuals(nodes).square().sum(1)
        new, after = self.simulate(nodes + step), self.residuals(nodes + step).square().sum(1)
        better = after < before * (1 - MIN_DECREASE)
        pairs = (new.states, old.states), (new.outputs, old.outputs), (nodes + step, nodes)
        states, outputs, nodes = (torch.where(better[:, None], *pair) for pair in pairs)
        # Windows are independent, so the simulation from the mixed nodes is known already.
        run = Trajectory(states, outputs, old.features, old.stiff | new.stiff)
        self.cache.append((self._cache_key(nodes), run))
        return nodes, better

    @torch.no_grad()
    def fit_nodes(self, nodes: Tensor, iterations: int) -> Tensor:
        """Return the nodes after up to `iterations` damped Gauss-Newton steps, at fixed weights."""
        fitted = self.system.fitted_entries(self.windows)
        return minimise_blocks(
            nodes,
            lambda nodes: self.linearise(nodes, []),
            lambda nodes, step: self.try_node_step(nodes, step * fitted),
            iterations if fitted.any() else 0,
        )
