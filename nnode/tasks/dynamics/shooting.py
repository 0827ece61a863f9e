"""Multiple shooting: least squares over windows that each start from a fitted state, their node.

A node affects its own window alone, so the nodes are eliminated window by window (variable projection,
Golub and Pereyra 1973). The optimiser then sees only the model's parameters, however many windows there are.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nnode.leastsq import BlockJacobian, minimise_blocks
from nnode.tasks.dynamics.misfit import FAILED, Misfit
from nnode.tasks.dynamics.simulation import Trajectory, sensitivities, simulate
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.windows import Windows

CHUNK_CELLS = 2**20
PROGRESS = 1e-9
"""The least fall that counts, as a part of a window's error."""


@dataclass(frozen=True)
class Shooting:
    system: System
    windows: Windows
    misfit: Misfit
    pull: float = 0.0
    """How firmly hidden states are drawn to the system's centre, against residuals of size 1."""
    recent: deque[tuple[Tensor, Trajectory]] = field(default_factory=lambda: deque(maxlen=3))
    """The latest runs by their weights and nodes. A step of the optimiser asks for each several times."""

    @property
    def count(self) -> int:
        """The number of observations."""
        return max(int((~self.windows.outputs.isnan()).sum()), 1)

    def take(self, windows: Tensor | slice) -> "Shooting":
        return replace(self, windows=self.windows.take(windows), recent=deque(maxlen=3))

    def _key(self, nodes: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in (nodes, *self.system.parameters())])

    def run(self, nodes: Tensor) -> Trajectory:
        if torch.is_grad_enabled():
            return simulate(self.system, self.windows, nodes)
        key = self._key(nodes)
        for known, run in self.recent:
            if torch.equal(known, key):
                return run
        self.recent.append((key, simulate(self.system, self.windows, nodes)))
        return self.recent[-1][1]

    def _pulls(self) -> Tensor:
        system = self.system
        return system.constant([self.pull * (k not in system.measured) for k in range(system.size)])

    def _rows(self, errors: Tensor, nodes: Tensor) -> Tensor:
        return torch.cat([errors.transpose(0, 1).flatten(1), (nodes - self.system.centre) * self._pulls()], 1)

    def residuals(self, nodes: Tensor) -> Tensor:
        """[windows, ·]: the errors of each window, then the pull on its node."""
        return self._rows(self.misfit(self.run(nodes).outputs, self.windows.outputs)[0], nodes)

    def linearise(self, nodes: Tensor, parameters: list[Tensor]) -> Iterator[BlockJacobian]:
        system, size = self.system, self.system.size
        columns = size + sum(parameter.numel() for parameter in parameters)
        whole = self.run(nodes)
        height = max(size, self.windows.outputs[0, 0].numel())
        for part in self.windows.chunks(CHUNK_CELLS // (columns * height)):
            windows, run = self.windows.take(part), whole.take(part)
            errors, slopes = self.misfit(run.outputs, windows.outputs)
            jacobian = sensitivities(system, windows, nodes[part], run, parameters)
            rows = jacobian.new_zeros(len(windows), errors[:, 0].numel() + size, columns)
            place = rows[:, :-size].unflatten(1, errors[:, 0].shape).transpose(0, 1)
            torch.mul(slopes[..., None], jacobian[:, :, None], out=place).nan_to_num_(0.0, 0.0, 0.0)
            rows[:, -size:, :size] = self._pulls().diag()
            yield BlockJacobian(part, self._rows(errors, nodes[part]), rows[..., :size], rows[..., size:])

    def variance(self, nodes: Tensor, failures: bool = True) -> float:
        """The squared error for each observation that the nodes leave over, with or without failed ones."""
        errors = self.misfit(self.run(nodes).outputs, self.windows.outputs)[0]
        errors = errors if failures else errors[errors < FAILED]
        return float(errors.square().sum()) / max(self.count - self.fitted_states, self.count / 10)

    def persistence(self, nodes: Tensor) -> float:
        """How many successive errors are worth one independent error, from their correlation."""
        errors = self.misfit(self.run(nodes).outputs, self.windows.outputs)[0]
        errors = errors.where(errors < FAILED, 0.0)
        correlation = float((errors[1:] * errors[:-1]).sum() / errors.square().sum().clamp(min=1e-22))
        return max((1 + correlation) / max(1 - correlation, 1e-11), 1.0)

    @property
    def fitted_states(self) -> int:
        seen = (~self.windows.outputs.isnan()).sum((0, 2, 3))
        return int(self.system.free(self.windows).sum(1).minimum(seen).sum())

    def growth(self, nodes: Tensor) -> float:
        """By how much a typical window magnifies a small change of its start."""
        nudge = torch.finfo(nodes.dtype).eps ** 0.25
        first = self.run(nodes).states[0]
        doses = torch.cat([0 * self.windows.doses[:1], self.windows.doses[1:]])
        loose = replace(self.windows, fresh=torch.zeros_like(self.windows.fresh), doses=doses)
        one, other = (simulate(self.system, loose, start).states for start in (first, first + nudge))
        ends = (one - other)[loose.inside.sum(0) - 1, torch.arange(len(nodes))]
        return float(ends.norm(dim=1).nan_to_num(0.0).median()) / nudge

    def improved(self, nodes: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes, moved in each window where that lowers its error, and which those were."""
        old, before = self.run(nodes), self.residuals(nodes).square().sum(1)
        new, after = self.run(nodes + move), self.residuals(nodes + move).square().sum(1)
        better = after < before * (1 - PROGRESS)
        pairs = (new.states, old.states), (new.outputs, old.outputs), (nodes + move, nodes)
        states, outputs, nodes = (torch.where(better[:, None], *pair) for pair in pairs)
        self.recent.append(
            (self._key(nodes), Trajectory(states, outputs, old.features, old.stiff | new.stiff))
        )
        return nodes, better

    @torch.no_grad()
    def settle(self, nodes: Tensor, rounds: int) -> Tensor:
        """The nodes that fit their windows best, by damped Gauss-Newton steps from these."""
        free = self.system.free(self.windows)
        return minimise_blocks(
            nodes,
            lambda nodes: self.linearise(nodes, []),
            lambda nodes, step: self.improved(nodes, step * free),
            rounds if free.any() else 0,
        )
