"""Nondimensionalisation: scales of the unknowns, coordinates and equations, so that units do not matter.

No solution is known yet, so each term is evaluated on trial values: a constant for each unknown, plus
independent noise in it and in its derivatives. For an unknown of scale s, the noise in a derivative is s
divided by the length scales of its coordinates. An unknown's scale is the s at which the noise changes an
equation by as much as the constant alone leaves unsatisfied.

A term has one residual or several. Its `role` says whether it is the PDE ("equation"), a condition, the guess
or the data. A symbol is an unknown or one of its derivatives, and with `previous` that of the last Picard
iterate.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.terms import Term, gradients
from nnode.tasks.pde.variables import Variables

POINTS = 512
"""Points of each term on which the scales are estimated."""
DIFFERENCE_STEP = 0.01
"""The step of the finite differences that find length scales, as a part of the domain."""
MIN_TIME_SCALE = 0.005
"""As a part of the time interval. It keeps a stiff term from asking for an unlimited frequency."""
ROUNDS = 3
"""The most passes over a system's unknowns. In each, scales spread to unknowns that an equation couples."""
ROUNDING = 1e-13
"""The relative size below which a residual is taken for rounding error."""


def _rms(values: Tensor) -> float:
    """Return the root mean square of the finite values, or infinity if there are none."""
    finite = values.detach()[values.isfinite()]
    return (finite.norm() / math.sqrt(len(finite))).item() if len(finite) else math.inf


class Scales:
    """Estimates each unknown's `offset` and `scale`, and each coordinate's length scale in `lengths`.

    Args:
        variables: the problem's coordinates and unknowns.
        terms: its traced terms, with the equation first.
        parameters: the initial values of the fitted parameters.
        given: the scales that the user set, by the unknown's index.
    """

    def __init__(
        self,
        variables: Variables,
        terms: list[Term],
        parameters: Mapping[str, Tensor],
        given: Mapping[int, float],
    ) -> None:
        self.variables, self.terms, self.parameters = variables, terms, parameters
        self.samples = {term: self._sample(term) for term in terms}
        self._noise: dict[Symbol, Tensor] = {}
        count = len(variables.unknowns)
        self.offset, self.scale = [0.0] * count, [0.0] * count
        self.lengths = (variables.high - variables.low) / 2
        # While the scales are zero, the trial values have no noise, as these two steps need.
        self.offset = [self._offset(unknown) for unknown in range(count)]
        self.lengths = self._lengths()
        for _ in range(min(count, ROUNDS)):
            self.scale = [given.get(unknown) or self._scale(unknown) for unknown in range(count)]
        self.scale = [
            scale or abs(offset) or 1.0 for scale, offset in zip(self.scale, self.offset, strict=True)
        ]
        if variables.evolution_axis is not None and not terms[0].is_energy:
            self._set_time_scale(variables.evolution_axis)

    @staticmethod
    def _sample(term: Term) -> Sample:
        """Return exactly `POINTS` of the term's points, in random order, repeating them if they are fewer."""
        rng = np.random.default_rng(0)
        sample = term.sample(POINTS, rng)
        return sample[torch.from_numpy(np.resize(rng.permutation(len(sample)), POINTS))]

    def _perturbation(self, symbol: Symbol, scale: list[float]) -> Tensor:
        """Return the noise in one symbol, [POINTS], if the unknowns have these scales."""
        if symbol not in self._noise:
            rng = np.random.default_rng([symbol.unknown, symbol.previous, len(symbol.index), *symbol.index])
            # Uniform noise of variance 1.
            self._noise[symbol] = torch.from_numpy(rng.uniform(-1, 1, POINTS)) * math.sqrt(3)
        return scale[symbol.unknown] * self._noise[symbol] / self.lengths[list(symbol.index)].prod()

    def _scope(self, sample: Sample, scale: list[float], unperturbed: Collection[Symbol] = ()) -> Scope:
        """Return a scope in which each unknown is its offset, plus noise in all but `unperturbed` symbols."""

        def source(symbol: Symbol) -> Tensor:
            noise = self._perturbation(symbol, scale) * (symbol not in unperturbed)
            return noise + (0.0 if symbol.index else self.offset[symbol.unknown])

        return Scope(self.variables, sample.points, source, self.parameters, sample.normals)

    def _density_gradient(self, term: Term, scale: list[float], sample: Sample) -> dict[Symbol, Tensor]:
        """Return the partial derivative of an energy density in each symbol, at the trial values."""
        scope = self._scope(sample, scale)
        (density,) = term.evaluate(scope, sample)
        found = zip(scope.symbols, gradients(density, scope.symbols.values()), strict=True)
        return {symbol: partial for symbol, partial in found if partial is not None and not symbol.previous}

    def _residuals(self, term: Term, scale: list[float], sample: Sample | None = None) -> list[Tensor]:
        """Return each equation's residual at the trial values.

        For an energy, return the size of each unknown's Euler-Lagrange equation, in which a division by the
        length scale stands in for each derivative.
        """
        sample = self.samples[term] if sample is None else sample
        if not term.is_energy:
            return [column.detach() for column in term.evaluate(self._scope(sample, scale), sample)]
        residuals = [torch.zeros(POINTS, dtype=torch.float64) for _ in self.variables.unknowns]
        for symbol, partial in self._density_gradient(term, scale, sample).items():
            residuals[symbol.unknown] += partial / self.lengths[list(symbol.index)].prod()
        return residuals

    def _offset(self, unknown: int) -> float:
        """Return the mean value of `unknown` that the guess prescribes, or else the conditions and data.

        Only residuals that depend on that unknown's value alone count. One secant step gives the value that
        satisfies each.
        """
        means: dict[str, list[float]] = {"guess": [], "given": []}
        ones = [float(other == unknown) for other in range(len(self.scale))]
        for term in self.terms:
            if (
                term.role == "equation"
                or {Symbol(unknown)} not in term.symbols
                or unknown in self.variables.ansatz
            ):
                continue
            position = term.symbols.index({Symbol(unknown)})
            base, perturbed = (self._residuals(term, scale)[position] for scale in (self.scale, ones))
            mean = (base * self._perturbation(Symbol(unknown), ones) / (base - perturbed)).nanmean().item()
            means["guess" if term.role == "guess" else "given"] += [mean] if math.isfinite(mean) else []
        return float(np.mean(means["guess"] or means["given"] or [0.0]))

    def _lengths(self) -> Tensor:
        """Return half of each coordinate's range, or the shortest |f|/|∂f| of a source or condition f.

        Both are means of absolute values. A jump in f then counts by its height, where in a mean square it
        would ask for a length that shrinks with the step of the differences.
        """
        widths = self.variables.high - self.variables.low
        rates = 2 / widths
        for term, sample in self.samples.items():
            if term.role == "data":
                continue
            bases = self._residuals(term, self.scale)
            for axis in (sample.points.std(0) > DIFFERENCE_STEP * widths).nonzero()[:, 0].tolist():
                points = sample.points.clone()
                points[:, axis] += DIFFERENCE_STEP * widths[axis]
                within = points[:, axis] <= self.variables.high[axis]
                for base, perturbed in zip(
                    bases, self._residuals(term, self.scale, replace(sample, points=points)), strict=True
                ):
                    if self._rounding_level(term) < _rms(base) < math.inf:
                        change = (perturbed - base)[within].abs().nanmean() / base.abs().nanmean()
                        rate = (change / (DIFFERENCE_STEP * widths[axis])).item()
                        rates[axis] = max(rates[axis].item(), rate if math.isfinite(rate) else 0.0)
        return 1 / rates

    def _set_time_scale(self, axis: int) -> None:
        """Shorten the length along `axis` until its highest derivatives balance the rest of the equations."""
        term, sample, rates = self.terms[0], self.samples[self.terms[0]], [1.0]
        for position, symbols in enumerate(term.symbols):
            if order := max((symbol.index.count(axis) for symbol in symbols), default=0):
                whole = self._residuals(term, self.scale)[position]
                highest = [symbol for symbol in symbols if symbol.index.count(axis) == order]
                rest = term.evaluate(self._scope(sample, self.scale, highest), sample)[position].detach()
                if (own := _rms(whole - rest)) > 0 and math.isfinite(ratio := _rms(rest) / own):
                    rates.append(ratio ** (1 / order))
        width = (self.variables.high - self.variables.low)[axis]
        self.lengths[axis] = max(self.lengths[axis] / max(rates), MIN_TIME_SCALE * width)

    def _rounding_level(self, term: Term) -> float:
        """Return the residual that rounding alone leaves in a condition such as sin(pi*x) at x = 1."""
        return ROUNDING * max(1.0, *map(abs, self.offset)) if term.role != "equation" else 0.0

    def _scale(self, unknown: int) -> float:
        """Return the scale of `unknown`, or 0 if nothing determines one.

        Each equation and condition asks for the scale from `_balance`. The result is the largest of what the
        conditions ask for and the least of what the equations do. The solution must reach every condition's
        value, whereas an equation in which the unknown is a minor term would ask for far too much.
        """
        others = [0.0 if other == unknown else scale for other, scale in enumerate(self.scale)]
        sizes: dict[str, list[float]] = {"equation": [], "other": []}
        for term in self.terms:
            for position, base in enumerate(self._residuals(term, others)):
                involved = term.used if term.is_energy else term.symbols[position]
                if (
                    any(symbol.unknown == unknown for symbol in involved)
                    and self._rounding_level(term) < _rms(base) < math.inf
                ):
                    size = self._balance(term, position, unknown, others, base)
                    sizes["equation" if term is self.terms[0] else "other"] += [size] if size else []
        return max([min(sizes["equation"], default=0.0), *sizes["other"]])

    def _balance(self, term: Term, position: int, unknown: int, others: list[float], base: Tensor) -> float:
        """Return the scale of `unknown` at which its noise changes an equation by the size of `base`.

        `base` is the residual of the equation at `position` in the term, with the scales `others`. The search
        is a bisection of the decimal exponent, and gives 0 if no scale does that.
        """
        low, high, wanted = -40.0, 40.0, _rms(base)
        for _ in range(12):
            middle = (low + high) / 2
            scale = [10**middle if other == unknown else size for other, size in enumerate(others)]
            enough = _rms(self._residuals(term, scale)[position] - base) >= wanted
            low, high = (low, middle) if enough else (middle, high)
        return 10**high if -39 < high < 39 else 0.0

    def equation_scales(self, term: Term) -> list[float]:
        """Return how much each of the term's equations changes as the unknowns vary by their scales.

        The loss divides each equation by this. For an energy it is the size of the second-order change.
        """
        unperturbed = [0.0] * len(self.scale)
        if term.is_energy:
            base, perturbed = (
                self._density_gradient(term, scale, self.samples[term]) for scale in (unperturbed, self.scale)
            )
            work = sum(
                (perturbed[s] - base[s].nan_to_num(0, 0, 0)) * self._perturbation(s, self.scale)
                for s in perturbed
            )
            sizes = [torch.as_tensor(work).abs().nanmean().item()]
        else:
            pairs = zip(self._residuals(term, unperturbed), self._residuals(term, self.scale), strict=True)
            sizes = [_rms(perturbed - base.nan_to_num(0, 0, 0)) for base, perturbed in pairs]
        # An ansatz may meet a condition by itself, and then only rounding is left of it.
        least = ROUNDING * min(self.scale) if self.variables.ansatz and term.role == "condition" else 0.0
        return [size if least < size < math.inf else 1.0 for size in sizes]
