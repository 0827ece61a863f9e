"""Sizes for the unknowns, lengths and equations, so that training does not depend on the user's units.

Each term is evaluated on made-up derivatives: zero for a constant solution, or random of a trial size. An
unknown's scale is the size at which it changes an equation by as much as the constant leaves unsatisfied.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import Term, slopes

POINTS = 512
NUDGE = 0.01
"""The step of a difference quotient, as a part of the domain."""
SHORTEST = 0.005
ROUNDS = 3
NOISE = 1e-13


def _size(values: Tensor) -> float:
    """The root mean square of what is finite."""
    finite = values.detach()[values.isfinite()]
    return (finite.norm() / math.sqrt(len(finite))).item() if len(finite) else math.inf


class Scales:
    def __init__(
        self, space: Space, terms: list[Term], parameters: Mapping[str, Tensor], given: Mapping[int, float]
    ) -> None:
        self.space, self.terms, self.parameters = space, terms, parameters
        self.samples = {term: self._sample(term) for term in terms}
        self._moves: Callable[[Symbol], bool] = lambda _: True
        self._noise: dict[Symbol, Tensor] = {}
        count = len(space.unknowns)
        self.offset, self.scale = [0.0] * count, [0.0] * count
        self.lengths = (space.high - space.low) / 2
        """Over which the solution varies: the domain's, or less where sources or conditions have waves."""
        self.offset = [self._offset(unknown) for unknown in range(count)]
        self.lengths = self._lengths()
        for _ in range(min(count, ROUNDS)):
            self.scale = [given.get(unknown) or self._scale(unknown) for unknown in range(count)]
        self.scale = [
            scale or abs(offset) or 1.0 for scale, offset in zip(self.scale, self.offset, strict=True)
        ]
        if space.evolving is not None and not terms[0].is_energy:
            self._shorten(space.evolving)

    @staticmethod
    def _sample(term: Term) -> Sample:
        rng = np.random.default_rng(0)
        sample = term.sample(POINTS, rng)
        return sample[torch.from_numpy(np.resize(rng.permutation(len(sample)), POINTS))]

    def _change(self, symbol: Symbol, scale: list[float]) -> Tensor:
        if symbol not in self._noise:
            rng = np.random.default_rng([symbol.unknown, symbol.previous, len(symbol.index), *symbol.index])
            self._noise[symbol] = torch.from_numpy(rng.uniform(-1, 1, POINTS)) * math.sqrt(3)
        return (
            self._moves(symbol)
            * scale[symbol.unknown]
            * self._noise[symbol]
            / self.lengths[list(symbol.index)].prod()
        )

    def _scope(self, sample: Sample, scale: list[float]) -> Scope:
        def source(symbol: Symbol) -> Tensor:
            return self._change(symbol, scale) + (0.0 if symbol.index else self.offset[symbol.unknown])

        return Scope(self.space, sample.points, source, self.parameters, sample.normals)

    def _forces(self, term: Term, scale: list[float], sample: Sample) -> dict[Symbol, Tensor]:
        """An energy density's slope in each symbol."""
        scope = self._scope(sample, scale)
        (density,) = term.columns(scope, sample)
        found = zip(scope.symbols, slopes(density, scope.symbols.values()), strict=True)
        return {symbol: force for symbol, force in found if force is not None and not symbol.previous}

    def _defects(self, term: Term, scale: list[float], sample: Sample | None = None) -> list[Tensor]:
        """Each equation's residual. For an energy, the parts of each unknown's Euler-Lagrange equation."""
        sample = self.samples[term] if sample is None else sample
        if not term.is_energy:
            return [column.detach() for column in term.columns(self._scope(sample, scale), sample)]
        defects = [torch.zeros(POINTS, dtype=torch.float64) for _ in self.space.unknowns]
        for symbol, force in self._forces(term, scale, sample).items():
            defects[symbol.unknown] += force / self.lengths[list(symbol.index)].prod()
        return defects

    def _offset(self, unknown: int) -> float:
        """The mean of the values that conditions, data or a guess prescribe."""
        means: dict[bool, list[float]] = {True: [], False: []}
        ones = [float(other == unknown) for other in range(len(self.scale))]
        for term in self.terms:
            if (
                term.role == "equation"
                or {Symbol(unknown)} not in term.symbols
                or unknown in self.space.ansatz
            ):
                continue
            place = term.symbols.index({Symbol(unknown)})
            base, moved = (self._defects(term, scale)[place] for scale in (self.scale, ones))
            mean = (base * self._change(Symbol(unknown), ones) / (base - moved)).nanmean().item()
            means[term.role == "guess"] += [mean] if math.isfinite(mean) else []
        return float(np.mean(means[True] or means[False] or [0.0]))

    def _lengths(self) -> Tensor:
        widths = self.space.high - self.space.low
        rates = 2 / widths
        for term, sample in self.samples.items():
            if term.role == "data":
                continue
            bases = self._defects(term, self.scale)
            for axis in (sample.points.std(0) > NUDGE * widths).nonzero()[:, 0].tolist():
                points = sample.points.clone()
                points[:, axis] += NUDGE * widths[axis]
                within = points[:, axis] <= self.space.high[axis]
                for base, moved in zip(
                    bases, self._defects(term, self.scale, replace(sample, points=points)), strict=True
                ):
                    if self._floor(term) < _size(base) < math.inf:
                        rate = _size((moved - base)[within]) / _size(base) / (NUDGE * widths[axis].item())
                        rates[axis] = max(rates[axis].item(), rate if math.isfinite(rate) else 0.0)
        return 1 / rates

    def _shorten(self, axis: int) -> None:
        """Set the length along `axis` to that at which its derivatives balance the rest of the equations."""
        term, rates = self.terms[0], [1.0]
        for place, symbols in enumerate(term.symbols):
            if order := max((symbol.index.count(axis) for symbol in symbols), default=0):
                whole = self._defects(term, self.scale)[place]
                self._moves = lambda symbol: symbol.index.count(axis) < order
                rest = self._defects(term, self.scale)[place]
                self._moves = lambda _: True
                if (own := _size(whole - rest)) > 0 and math.isfinite(ratio := _size(rest) / own):
                    rates.append(ratio ** (1 / order))
        width = (self.space.high - self.space.low)[axis]
        self.lengths[axis] = max(self.lengths[axis] / max(rates), SHORTEST * width)

    def _floor(self, term: Term) -> float:
        """What rounding leaves of a condition such as sin(pi*x) at x = 1."""
        return NOISE * max(1.0, *map(abs, self.offset)) if term.role != "equation" else 0.0

    def _scale(self, unknown: int) -> float:
        """The largest size that a condition asks for, or the least that satisfies the equations."""
        others = [0.0 if other == unknown else scale for other, scale in enumerate(self.scale)]
        found: dict[bool, list[float]] = {True: [], False: []}
        for term in self.terms:
            for place, base in enumerate(self._defects(term, others)):
                involved = term.used if term.is_energy else term.symbols[place]
                if (
                    any(symbol.unknown == unknown for symbol in involved)
                    and self._floor(term) < _size(base) < math.inf
                ):
                    size = self._balance(term, place, unknown, others, base)
                    found[term is self.terms[0]] += [size] if size else []
        return max([min(found[True], default=0.0), *found[False]])

    def _balance(self, term: Term, place: int, unknown: int, others: list[float], base: Tensor) -> float:
        """By bisection in the logarithm. 0 if no size changes the equation that much."""
        low, high, wanted = -40.0, 40.0, _size(base)
        for _ in range(12):
            middle = (low + high) / 2
            scale = [10**middle if other == unknown else size for other, size in enumerate(others)]
            enough = _size(self._defects(term, scale)[place] - base) >= wanted
            low, high = (low, middle) if enough else (middle, high)
        return 10**high if -39 < high < 39 else 0.0

    def gains(self, term: Term) -> list[float]:
        """How much each equation changes as the unknowns move by their scales; an energy's curvature."""
        still = [0.0] * len(self.scale)
        if term.is_energy:
            base, moved = (self._forces(term, scale, self.samples[term]) for scale in (still, self.scale))
            work = sum((moved[s] - base[s].nan_to_num(0, 0, 0)) * self._change(s, self.scale) for s in moved)
            sizes = [torch.as_tensor(work).abs().nanmean().item()]
        else:
            pairs = zip(self._defects(term, still), self._defects(term, self.scale), strict=True)
            sizes = [_size(moved - base.nan_to_num(0, 0, 0)) for base, moved in pairs]
        # An ansatz may meet a condition by itself, and then only rounding is left of it.
        least = NOISE * min(self.scale) if self.space.ansatz and term.role == "condition" else 0.0
        return [size if least < size < math.inf else 1.0 for size in sizes]
