"""The trained object: the network, the fitted constants, and the terms evaluated on them."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from nnode.errors import FormulaError
from nnode.tasks.parameters import Bounded
from nnode.tasks.pde.jets import Tape
from nnode.tasks.pde.network import Network
from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import Term, slopes

CHUNK = 8192
"""Points that are evaluated at once where no gradient is kept."""
BLOCK_CELLS = 2**20
"""Entries of a Jacobian that are built at once."""


class Solution(nn.Module):
    """A map from coordinates [points, axes] to unknowns [points, unknowns]."""

    def __init__(self, config: Any, space: Space) -> None:
        super().__init__()
        self.space = space
        self.network = Network(config.model, space, len(space.unknowns))
        self.constants = Bounded(config.problem.parameters)
        self.previous = deepcopy(self.network).requires_grad_(False) if config.problem.picard else None

    def trained(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def forward(self, points: Tensor) -> Tensor:
        return self._with_ansatz(self.network(points), points)

    def _with_ansatz(self, outputs: Tensor, points: Tensor) -> Tensor:
        if not self.space.ansatz:
            return outputs
        scope = Scope(self.space, points, parameters=self.constants())
        scope.values |= zip(self.space.axes, points.unbind(1), strict=True)
        columns = list(outputs.unbind(1))
        for unknown, ansatz in self.space.ansatz.items():
            columns[unknown] = scope.column(ansatz, net=columns[unknown])
        return torch.stack(columns, dim=1)

    def at(self, points: Tensor) -> Tensor:
        """The unknowns at any number of points, in float64 on the CPU."""
        return torch.cat([self(part.to(self.network.low)).double().cpu() for part in points.split(CHUNK)])

    def freeze(self) -> None:
        """Make the present network the previous iterate."""
        if self.previous is not None:
            self.previous.load_state_dict(self.network.state_dict())

    def change(self, points: Tensor) -> Tensor:
        """The largest difference from the previous iterate."""
        assert self.previous is not None
        points = points.to(self.network.low)
        return (self(points) - self._with_ansatz(self.previous(points), points)).abs().max()

    def scope(self, term: Term, sample: Sample, jet: Tensor, constants: Mapping[str, Tensor]) -> Scope:
        known = _by_symbol(jet, term.indices, False)
        if term.previous and self.previous is not None:
            known |= _by_symbol(self.previous.jet(sample.points, term.previous).detach(), term.previous, True)

        def source(symbol: Symbol) -> Tensor:
            if symbol not in known:
                raise FormulaError("A function must take the same derivatives on every call.")
            return known[symbol]

        return Scope(self.space, sample.points, source, constants, sample.normals)

    def columns(self, term: Term, sample: Sample) -> Tensor:
        """The term's equations, each over its size, as [points, equations]."""
        if not torch.is_grad_enabled() and len(sample) > CHUNK:
            return torch.cat([self.columns(term, part) for part in sample.split(CHUNK)])
        jet = self.network.jet(sample.points, term.indices)
        columns = term.columns(self.scope(term, sample, jet, self.constants()), sample)
        return torch.stack(columns, dim=1) / jet.new_tensor(term.gains)

    def linearised(self, term: Term, sample: Sample) -> Iterator["Linearisation"]:
        """The term on a block of points at a time."""
        size = sum(parameter.numel() for parameter in self.trained())
        for part in sample.split(max(BLOCK_CELLS // size, 256)):
            yield Linearisation(self, term, part)


def _by_symbol(jet: Tensor, indices: tuple, previous: bool) -> dict[Symbol, Tensor]:
    return {
        Symbol(unknown, index, previous): column
        for index, derivative in zip(indices, jet.unbind(), strict=True)
        for unknown, column in enumerate(derivative.unbind(1))
    }


class Linearisation:
    """A term at some points, from which any pointwise quantity's Jacobian in the weights follows."""

    def __init__(self, solution: Solution, term: Term, sample: Sample) -> None:
        self.solution, self.sample, self.tape = solution, sample, Tape(term.indices)
        # A copy of the constants for each point keeps the points' gradients apart.
        self.copies = solution.constants.raw.expand(len(sample), -1)
        jet = solution.network.push(sample.points, self.tape)
        self.scope = solution.scope(term, sample, jet, solution.constants(self.copies))
        columns = term.columns(self.scope, sample)
        self.columns = [column / gain for column, gain in zip(columns, term.gains, strict=True)]

    def jacobian(self, values: Tensor) -> Tensor:
        """[points, weights]"""
        trained, count = self.solution.trained(), len(self.sample)
        sizes = [parameter.numel() for parameter in trained]
        matrix = values.new_zeros(sum(sizes), count)
        rows = dict(zip(trained, matrix.split(sizes), strict=True))
        in_constants, *in_layers = slopes(values, [self.copies, *self.tape.outputs])
        if in_constants is not None:
            rows[self.solution.constants.raw] += in_constants.T
        self.tape.fill(in_layers, rows)
        return matrix.T


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
