"""Points at which the conditions jump or have a kink, and weights that keep the residuals near them bounded.

Such points are common: a moving lid meets a fixed wall, or initial values disagree with the boundary's. At a
distance r from a jump, the solution's derivatives of order k grow as r⁻ᵏ. No smooth network follows that, so
a plain mean square is ruled by the few points that happen to lie closest, and the rest is fitted poorly.

As in weighted least-squares finite elements, each residual is therefore multiplied by a power of r. The power
is k − 1 for an equation of order k, and at least 1. A higher one would hide a source or a dipole at the
point, and so admit wrong solutions. Distances are measured with the domain's box as the unit cube.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from nnode.tasks.pde.geometry import Sample, Subdomain
from nnode.tasks.pde.scales import Scales
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.terms import Term, gradients
from nnode.tasks.pde.variables import Variables

RADIUS = 0.1
"""The distance from a singular point beyond which residuals have their full weight."""
FACE_POINTS = 2**13
"""The points on each face of the box at which the conditions are searched."""
MAX_COORDINATES = 3
"""With more, those points are too far apart to tell a jump from a smooth change, and none is sought."""
NEIGHBOURS, ZOOM = 5, 4
"""A point's small neighbourhood has this many points, and its large one this many times the radius."""
MIN_JUMP = 0.02
"""The smallest jump that counts, as a part of the range of the values, or of their scale if that is more."""
MIN_CONCENTRATION = 0.75
"""The part of the large neighbourhood's range that the small one has at a jump. Smooth values give 1/ZOOM."""


class Singularities:
    """The singular `points` [points, coordinates] of a problem with these `variables`."""

    def __init__(self, points: Tensor, variables: Variables) -> None:
        self.points, self.variables, self._tree = points, variables, _tree(points, variables)

    def distances(self, points: Tensor) -> Tensor:
        """Return each point's distance from the nearest singular one, in units of `RADIUS` and at most 1."""
        distances, _ = self._tree.query(_in_unit_cube(points, self.variables), distance_upper_bound=RADIUS)
        return (points.new_tensor(distances) / RADIUS).clamp(max=1)

    def weights(self, term: Term, points: Tensor) -> Tensor:
        """Return the factor on each of the term's residuals at `points`, [points, equations]."""
        orders = [max(len(symbol.index) for symbol in symbols) for symbols in term.symbols]
        powers = (points.new_tensor(orders) - 1).clamp(min=1)
        return self.distances(points)[:, None] ** powers


def find_singularities(terms: list[Term], scales: Scales) -> Singularities | None:
    """Return where the conditions among the traced and scaled `terms` jump or have a kink, or None."""
    variables = scales.variables
    if not 1 < len(variables.axes) <= MAX_COORDINATES:
        return None
    found = [
        points[next_to_jumps(points, values, variables)] for points, values in _prescribed(terms, scales)
    ]
    return Singularities(torch.cat(found), variables) if any(map(len, found)) else None


def _prescribed(terms: list[Term], scales: Scales) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield points, and scaled values [points, columns] that are continuous if the conditions are regular.

    For each condition, these are its residuals at constant unknowns, with their gradients. For each unknown,
    they are the values that all Dirichlet conditions together give it.
    """
    variables, rng = scales.variables, np.random.default_rng(0)
    dirichlet: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for term in terms:
        place = term.subdomain
        if not (term.role == "condition" and isinstance(place, Subdomain) and place.dimension):
            continue
        sample, columns = place.sample(round(FACE_POINTS * place.relative_size), rng), []
        scope = _constant_unknowns(sample, scales)
        for residual, symbols in zip(term.scaled(scope, sample).T, term.symbols, strict=True):
            slopes = zip(gradients(residual, scope.coordinates), variables.high - variables.low, strict=True)
            columns += [residual, *(slope * width for slope, width in slopes if slope is not None)]
            unknown = min(symbols).unknown
            if symbols == {Symbol(unknown)} and unknown not in variables.ansatz:
                # One Newton step gives the value's distance from the constant, however it is written.
                (slope,) = gradients(residual, [scope.symbols[Symbol(unknown)]])
                dirichlet[unknown].append(
                    (sample.points, (residual / slope)[:, None] / scales.scale[unknown])
                )
        yield sample.points, torch.stack(columns, dim=1)
    for parts in dirichlet.values():
        points, values = map(torch.cat, zip(*parts, strict=True))
        yield points, values


def _constant_unknowns(sample: Sample, scales: Scales) -> Scope:
    """Return a scope at the sample in which each unknown equals its offset."""

    def source(symbol: Symbol) -> Tensor:
        return torch.full_like(sample.weights, 0.0 if symbol.index else scales.offset[symbol.unknown])

    return Scope(scales.variables, sample.points, source, scales.parameters, sample.normals)


def next_to_jumps(points: Tensor, values: Tensor, variables: Variables) -> np.ndarray:
    """Return the indices of the `points` next to which a column of `values` [points, columns] jumps."""
    tree, table = _tree(points, variables), values.detach().nan_to_num(0, 0, 0).numpy()
    many = NEIGHBOURS * ZOOM ** (points.shape[1] - 1)
    if len(points) < many:
        return np.empty(0, dtype=int)
    small = np.ptp(table[tree.query(tree.data, NEIGHBOURS)[1]], axis=1)
    steep = small > MIN_JUMP * np.maximum(np.ptp(table, axis=0), 1)
    (rows,) = steep.any(1).nonzero()
    around = tree.query(tree.data[rows], many)[1]
    jumps = np.zeros(len(points), dtype=bool)
    jumps[rows] = (steep[rows] & (small[rows] > MIN_CONCENTRATION * np.ptp(table[around], axis=1))).any(1)
    # Conditions that overlap and contradict each other jump everywhere. They must keep their weight, so that
    # the residual shows that there is no solution.
    return rows[jumps[rows] & (jumps[around].mean(1) < 0.5)]


def _in_unit_cube(points: Tensor, variables: Variables) -> np.ndarray:
    return ((points.detach().cpu() - variables.low) / (variables.high - variables.low)).numpy()


def _tree(points: Tensor, variables: Variables) -> KDTree:
    """Return a search tree of `points` in the unit cube, in which periodic coordinates wrap around."""
    unit, periods = _in_unit_cube(points, variables), np.zeros(points.shape[1])
    unit[:, variables.periodic] %= 1
    periods[variables.periodic] = 1
    return KDTree(unit, boxsize=periods)
