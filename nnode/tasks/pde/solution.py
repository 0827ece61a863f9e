"""The trained model, and the values and weight Jacobians of a problem's terms on it."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from nnode.errors import FormulaError
from nnode.tasks.parameters import Bounded
from nnode.tasks.pde.forward_mode import weight_gradients
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.jets import JetTape
from nnode.tasks.pde.network import Network
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.terms import Term, gradients
from nnode.tasks.pde.variables import Variables

CHUNK_POINTS = 8192
"""Points that are evaluated at once where no gradient is kept."""
JACOBIAN_BLOCK_ENTRIES = 2**20
"""Entries of a Jacobian that are built at once."""


class Solution(nn.Module):
    """A map from coordinates [points, coordinates] to unknowns [points, unknowns].

    It holds the `network`, the `problem.parameters` as `constants` and, in a Picard iteration, the
    `previous` iterate's network. `config` is the whole config of the task, and `variables` its problem's.
    """

    def __init__(self, config: Any, variables: Variables) -> None:
        super().__init__()
        self.variables = variables
        self.network = Network(config.model, variables, len(variables.unknowns))
        self.constants = Bounded(config.problem.parameters)
        self.previous = deepcopy(self.network).requires_grad_(False) if config.problem.picard else None

    def trained(self) -> list[Tensor]:
        """Return the parameters that training changes, in the order of a Jacobian's columns."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def forward(self, points: Tensor) -> Tensor:
        return self._with_ansatz(self.network(points), points)

    def _with_ansatz(self, outputs: Tensor, points: Tensor) -> Tensor:
        """Return the unknowns, given the network's `outputs` at `points`."""
        if not self.variables.ansatz:
            return outputs
        scope = Scope(self.variables, points, parameters=self.constants())
        scope.values |= zip(self.variables.axes, points.unbind(1), strict=True)
        columns = list(outputs.unbind(1))
        for unknown, ansatz in self.variables.ansatz.items():
            columns[unknown] = scope.column(ansatz, net=columns[unknown])
        return torch.stack(columns, dim=1)

    def predict(self, points: Tensor) -> Tensor:
        """Return the unknowns at any number of points, in float64 on the CPU."""
        return torch.cat(
            [self(part.to(self.network.low)).double().cpu() for part in points.split(CHUNK_POINTS)]
        )

    def store_iterate(self) -> None:
        """Copy the present network into the previous iterate, if there is one."""
        if self.previous is not None:
            self.previous.load_state_dict(self.network.state_dict())

    def change(self, points: Tensor) -> Tensor:
        """Return the largest absolute difference from the previous iterate at `points`."""
        assert self.previous is not None
        points = points.to(self.network.low)
        return (self(points) - self._with_ansatz(self.previous(points), points)).abs().max()

    def scope(self, term: Term, sample: Sample, jet: Tensor, constants: Mapping[str, Tensor]) -> Scope:
        """Return the scope in which to evaluate `term`, given the network's `jet` at the sample's points."""
        known = _by_symbol(jet, term.indices, False)
        if term.previous_indices and self.previous is not None:
            known |= _by_symbol(
                self.previous.jet(sample.points, term.previous_indices).detach(), term.previous_indices, True
            )

        def source(symbol: Symbol) -> Tensor:
            if symbol not in known:
                raise FormulaError("A function must take the same derivatives on every call.")
            return known[symbol]

        return Scope(self.variables, sample.points, source, constants, sample.normals)

    def scaled_values(self, term: Term, sample: Sample) -> Tensor:
        """Return the term's residuals or energy density, divided by their scales, as [points, equations]."""
        if not torch.is_grad_enabled() and len(sample) > CHUNK_POINTS:
            return torch.cat([self.scaled_values(term, part) for part in sample.split(CHUNK_POINTS)])
        jet = self.network.jet(sample.points, term.indices)
        return term.scaled(self.scope(term, sample, jet, self.constants()), sample)

    def jacobian_blocks(self, term: Term, sample: Sample) -> Iterator[PointwiseJacobian]:
        """Evaluate the term on one block of points at a time, each small enough to hold its Jacobian."""
        size = sum(parameter.numel() for parameter in self.trained())
        for part in sample.split(max(JACOBIAN_BLOCK_ENTRIES // size, 256)):
            yield PointwiseJacobian(self, term, part)


def _by_symbol(jet: Tensor, indices: tuple, previous: bool) -> dict[Symbol, Tensor]:
    """Split a jet [derivatives, points, unknowns] into a tensor [points] for each symbol."""
    return {
        Symbol(unknown, index, previous): column
        for index, derivative in zip(indices, jet.unbind(), strict=True)
        for unknown, column in enumerate(derivative.unbind(1))
    }


class PointwiseJacobian:
    """A term evaluated at a sample, with a record from which Jacobians in the weights follow.

    `values` holds each scaled equation, [points], and `scope` the symbols that they were computed from.
    """

    def __init__(self, solution: Solution, term: Term, sample: Sample) -> None:
        self.solution, self.sample, self.tape = solution, sample, JetTape(term.indices)
        # A copy of the constants for each point keeps the points' gradients apart.
        self.constants_by_point = solution.constants.raw.expand(len(sample), -1)
        if solution.network.supports_jets:
            self.jet = solution.network.propagate_jet(sample.points, self.tape)
        else:
            with torch.no_grad():
                self.jet = solution.network.jet(sample.points, term.indices).requires_grad_()
        self.scope = solution.scope(term, sample, self.jet, solution.constants(self.constants_by_point))
        self.values = term.scaled(self.scope, sample).unbind(1)

    def jacobian(self, values: Tensor) -> Tensor:
        """Return the Jacobian [points, weights] of `values` [points], each from its own point only."""
        trained, count = self.solution.trained(), len(self.sample)
        sizes = [parameter.numel() for parameter in trained]
        matrix = values.new_zeros(sum(sizes), count)
        rows = dict(zip(trained, matrix.split(sizes), strict=True))
        in_constants, in_jet, *in_layers = gradients(
            values, [self.constants_by_point, self.jet, *self.tape.outputs]
        )
        if in_constants is not None:
            rows[self.solution.constants.raw] += in_constants.T
        if (network := self.solution.network).supports_jets:
            self.tape.add_weight_gradients(in_layers, rows)
        elif in_jet is not None:
            for parameter, part in weight_gradients(
                network, self.sample.points, self.tape.indices, in_jet
            ).items():
                rows[parameter] += part.reshape(count, -1).T
        return matrix.T


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """Concatenate tensors of any shape into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
