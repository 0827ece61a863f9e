"""The domain and the subdomains on which terms hold, each of which can draw quadrature points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nnode.errors import ConfigError, did_you_mean
from nnode.tasks.pde.expressions import Expression
from nnode.tasks.pde.level_sets import LevelSet, crossings
from nnode.tasks.pde.settings import Condition, Problem, Span
from nnode.tasks.pde.variables import Variables

SOBOL_BITS = 30
"""The binary digits of torch's Sobol points."""
MEASURE_POINTS = 2**14
"""The points from which the part of a box inside a region is estimated."""
MIN_FRACTION = 1e-3
"""A piece that fills less of its box counts as empty, since rejection sampling would take too long."""
BOUNDARY_LINES = 2**12
"""The lines along which the points of a curved boundary are searched."""
MIN_PIECE_POINTS = 8
"""The fewest points that a piece of a subdomain gets."""
MAX_GRADED_DIMENSION = 3
"""In more dimensions, grading every axis would leave few points in the middle of a box."""
ROUNDING = 1e-9
"""The relative distance within which a point counts as on a boundary."""


@dataclass(frozen=True)
class Sample:
    """Points [points, coordinates], with a weight each. Indexing selects rows of every tensor."""

    points: Tensor
    weights: Tensor
    """[points]. As drawn, they sum to the subdomain's measure. In a batch, they are the loss's weights."""
    normals: Tensor | None = None
    """The outward unit normals, [points, coordinates], if the points lie on the boundary in space."""
    targets: Tensor | None = None
    """The measured value at each point, if these are measurements."""

    def __len__(self) -> int:
        return len(self.points)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are not None, by name."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def __getitem__(self, rows: Tensor | slice) -> Sample:
        return Sample(**{name: tensor[rows] for name, tensor in self.tensors().items()})

    def to(self, like: Tensor) -> Sample:
        """Return the sample in the dtype and on the device of `like`."""
        return Sample(**{name: tensor.to(like) for name, tensor in self.tensors().items()})

    def reweighted(self, factor: Tensor | float) -> Sample:
        """Return the same points with their weights multiplied by `factor`."""
        return replace(self, weights=self.weights * factor)

    def split(self, size: int) -> list[Sample]:
        """Return consecutive parts of at most `size` points."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    @staticmethod
    def joined(samples: Sequence[Sample]) -> Sample:
        """Concatenate samples. Normals and targets are kept only if all of them have some."""
        parts = [sample.tensors() for sample in samples]
        shared = set.intersection(*map(set, parts))
        return Sample(**{name: torch.cat([part[name] for part in parts]) for name in shared})


@lru_cache(maxsize=16)
def _sobol_digits(dimensions: int, power: int) -> Tensor:
    """Return the first 2**power Sobol points as integers of `SOBOL_BITS` binary digits."""
    return (
        torch.quasirandom.SobolEngine(dimensions).draw_base2(power, dtype=torch.float64) * 2**SOBOL_BITS
    ).long()


def sobol(count: int, low: Tensor, high: Tensor, rng: Generator) -> Tensor:
    """Return `count` Sobol points of the box from `low` to `high`, [count, coordinates].

    A random digital shift makes each point uniformly distributed, and keeps their low discrepancy.
    """
    free = (high > low).nonzero()[:, 0]
    points = low.repeat(count, 1)
    if len(free):
        digits = _sobol_digits(len(free), count.bit_length())[:count]
        shifted = digits ^ torch.from_numpy(rng.integers(2**SOBOL_BITS, size=len(free)))
        points[:, free] += (shifted.double() + 0.5) / 2**SOBOL_BITS * (high - low)[free]
    return points


class BoxPiece:
    """The part of the box from `low` to `high` in which all `level_sets` are positive.

    Where `low` equals `high` the coordinate is fixed, so the piece may be a face, a segment or a point.
    `fraction` is the part of the box that it fills, and `volume` its measure in its own `dimension`. On a
    face of the domain it has an outward `normal`.
    """

    def __init__(
        self, variables: Variables, low: Tensor, high: Tensor, level_sets: Sequence[LevelSet]
    ) -> None:
        self.variables, self.low, self.high, self.level_sets = variables, low, high, level_sets
        self.fixed_axes = [axis for axis in range(len(low)) if low[axis] == high[axis]]
        self.dimension = len(low) - len(self.fixed_axes)
        self.box = (high - low)[high > low].prod().item()
        self.fraction = (
            self._inside(sobol(MEASURE_POINTS, low, high, np.random.default_rng(0))).double().mean().item()
            if level_sets
            else 1.0
        )
        self.volume = self.fraction * self.box
        self.relative_size = (
            self.fraction * ((high - low) / (variables.high - variables.low))[high > low].prod().item()
        )
        """Its measure if the domain's box were the unit cube."""
        self.normal: Tensor | None = None
        if len(fixed_spatial := [axis for axis in self.fixed_axes if axis in variables.spatial]) == 1:
            outward = (low == variables.high).double() - (low == variables.low).double()
            if outward[fixed_spatial[0]]:
                self.normal = outward * (torch.arange(len(low)) == fixed_spatial[0])

    def _inside(self, points: Tensor) -> Tensor:
        inside = torch.ones(len(points), dtype=torch.bool)
        for level in self.level_sets:
            inside &= level(points) >= (0 if self.dimension else -ROUNDING)
        return inside

    def sample(self, count: int, rng: Generator, graded: bool = False) -> Sample:
        """Return about `count` points, by rejection from the box; or the one point of dimension 0.

        They are uniform, or with `graded` denser towards the box's edges, with weights that make up for it.
        """
        drawn = round(count / self.fraction) if self.dimension else 1
        points = sobol(drawn, self.low, self.high, rng)
        weights = points.new_full((drawn,), self.box / drawn)
        if graded and self.dimension <= MAX_GRADED_DIMENSION:
            # The map 3s² − 2s³ of [0, 1] clusters points at both ends as Chebyshev nodes are clustered.
            free, widths = self.high > self.low, self.high - self.low
            s = ((points - self.low) / widths)[:, free]
            points[:, free] = self.low[free] + widths[free] * s**2 * (3 - 2 * s)
            weights *= (6 * s * (1 - s)).prod(1)
        sample = Sample(points, weights, None if self.normal is None else self.normal.expand_as(points))
        return sample[self._inside(points)] if self.level_sets else sample


class CurvedBoundary:
    """The surface on which `level` is zero and the `others` are positive. A `Subdomain` samples it as it
    does a `BoxPiece`.

    Its points are found once, as the crossings of random lines parallel to the axes. Such lines hit a surface
    with a density proportional to the components of its normal, so each point's quadrature weight is the
    inverse of that density.
    """

    def __init__(self, variables: Variables, level: LevelSet, others: Sequence[LevelSet]) -> None:
        self.fixed_axes: list[int] = []
        self.low = variables.low
        self.dimension = len(variables.axes) - 1
        rng, widths = np.random.default_rng(0), variables.high - variables.low
        count = max(BOUNDARY_LINES // len(variables.spatial), 1) if self.dimension else 1
        lines = torch.cat([sobol(count, variables.low, variables.high, rng) for _ in variables.spatial], 1)
        axes = torch.tensor(variables.spatial).repeat(count)
        points = crossings(level, lines.reshape(len(axes), -1), axes, variables.low, variables.high)
        for other in others:
            points = points[other(points) >= 0]
        normals = level.normals(points) if len(points) else points
        density = count * (normals.abs() * widths).sum(1)
        self.pool = Sample(points, widths.prod() / density, normals)[density.isfinite()]
        self.relative_size = ((normals * widths).norm(dim=1) / density).nansum().item()
        self.volume = self.pool.weights.sum().item()
        self.fraction = float(len(self.pool) > 0)

    def sample(self, count: int, rng: Generator, graded: bool = False) -> Sample:
        """Return `count` consecutive points of those found, from a random start, or all if fewer.

        `graded` has no effect.
        """
        if count >= len(self.pool):
            return self.pool
        start = int(rng.integers(len(self.pool)))
        run = self.pool[(start + torch.arange(count)) % len(self.pool)]
        return run.reweighted(self.volume / run.weights.sum())


class Subdomain:
    """The union of the `pieces` that are not empty: the interior, or the set on which a condition holds."""

    def __init__(self, pieces: Sequence[BoxPiece | CurvedBoundary]) -> None:
        self.pieces = [piece for piece in pieces if piece.fraction >= MIN_FRACTION]
        self.dimension = max((piece.dimension for piece in self.pieces), default=0)
        self.volume = sum(piece.volume for piece in self.pieces)
        self.relative_size = sum(piece.relative_size for piece in self.pieces)

    def sample(self, count: int, rng: Generator, graded: bool = False) -> Sample:
        """Return about `count` points, shared among the pieces by their size. See `BoxPiece.sample`."""
        counts = [
            max(round(count * piece.relative_size / self.relative_size), MIN_PIECE_POINTS)
            for piece in self.pieces
        ]
        return Sample.joined(
            [piece.sample(n, rng, graded) for piece, n in zip(self.pieces, counts, strict=True)]
        )


class Domain:
    """The problem's box, cut by the inequalities of `problem.region`. An empty one is a `ConfigError`."""

    def __init__(self, problem: Problem, variables: Variables) -> None:
        self.variables = variables
        named = problem.region if isinstance(problem.region, dict) else dict(enumerate(problem.region))
        single = isinstance(problem.region, list) and len(named) == 1
        self.level_sets = {
            name: LevelSet(Expression(source, "problem.region" + f".{name}" * (not single)), variables)
            for name, source in named.items()
        }
        self.interior = Subdomain(
            [BoxPiece(variables, variables.low, variables.high, list(self.level_sets.values()))]
        )
        if not self.interior.pieces:
            message = f"problem.region fills less than {MIN_FRACTION:.1%} of the domain's box, if any of it."
            raise ConfigError(f"{message} Check its inequalities, or make the box smaller.", "problem.region")

    def contains(self, points: Tensor, tolerance: float = 1e-6) -> Tensor:
        """Return whether each point lies in the domain, or just outside.

        `tolerance` is a share of each coordinate's range, and of each level set's median in the domain.
        """
        margin = tolerance * (self.variables.high - self.variables.low)
        inside = ((points >= self.variables.low - margin) & (points <= self.variables.high + margin)).all(1)
        for level in self.level_sets.values():
            typical = level(self.interior.sample(256, np.random.default_rng(0)).points).median()
            inside &= level(points) >= -tolerance * typical
        return inside

    def subdomain(self, condition: Condition, key: str) -> Subdomain:
        """Return the set that a condition's `where` and `when` name. `key` is its name in error messages."""
        where, level_sets = condition.where, list(self.level_sets.values())
        if condition.when is not None:
            level_sets.append(LevelSet(Expression(condition.when, f"{key}.when"), self.variables))
        key = f"{key}.where"
        if where is None:
            raise ConfigError(f"{key} is missing. Write where: boundary, or as in where: {{t: 0}}.", key)
        if isinstance(where, dict) or where == "interior":
            boxes = self._boxes(where if isinstance(where, dict) else {}, key)
            subdomain = Subdomain([BoxPiece(self.variables, *box, level_sets) for box in boxes])
            whole = len(subdomain.pieces) == len(boxes) or (condition.when is not None and subdomain.pieces)
        else:
            subdomain = Subdomain(self._boundary(where, level_sets, key))
            whole = subdomain.pieces
        if not whole:
            cause = (
                "what problem.region and `when` keep"
                if level_sets
                else "the domain, which has no boundary in space"
            )
            raise ConfigError(f"{key} names a place outside {cause}.", key)
        return subdomain

    def _boundary(self, name: str, level_sets: list[LevelSet], key: str) -> list[BoxPiece | CurvedBoundary]:
        """Return the pieces of the whole spatial boundary, or of the boundary of the region `name`."""
        variables = self.variables
        names = ["boundary", "interior", *(name for name in self.level_sets if isinstance(name, str))]
        if name not in names:
            raise ConfigError(
                f"{key} cannot be {name!r}. {did_you_mean(name, names)} Or give coordinates: {{x: 0}}.", key
            )
        pieces: list[BoxPiece | CurvedBoundary] = [
            CurvedBoundary(variables, level, [other for other in level_sets if other is not level])
            for own, level in self.level_sets.items()
            if variables.spatial and name in (own, "boundary")
        ]
        for axis in variables.spatial if name == "boundary" else []:
            for end in () if axis in variables.periodic else (variables.low, variables.high):
                low, high = variables.low.clone(), variables.high.clone()
                low[axis] = high[axis] = end[axis]
                pieces.append(BoxPiece(variables, low, high, level_sets))
        return pieces

    def _boxes(self, where: dict, key: str) -> list[tuple[Tensor, Tensor]]:
        """Return the (low, high) corners of the boxes that a mapping such as `{x: [0, 1]}` names."""
        boxes = [(self.variables.low, self.variables.high)]
        for name, given in where.items():
            axis, own = self.variables.axis(name, key), f"{key}.{name}"
            if isinstance(given, Span):
                ranges = [self.variables.interval(given.start, given.to, own)]
            elif not given or (len(given) > 1 and len(where) > 1):
                raise ConfigError(
                    f"{own} could mean points or a range. For a range, write {name}: {{from: a, to: b}}. "
                    "For several sides or points, write a condition for each, or where: boundary.",
                    own,
                )
            else:
                ranges = [
                    (number, number) for number in dict.fromkeys(self.variables.number(v, own) for v in given)
                ]
            chosen = torch.arange(len(self.variables.axes)) == axis
            boxes = [
                (
                    low.masked_fill(chosen, self._snapped(axis, a, own)),
                    high.masked_fill(chosen, self._snapped(axis, b, own)),
                )
                for low, high in boxes
                for a, b in ranges
            ]
        return boxes

    def _snapped(self, axis: int, value: float, key: str) -> float:
        """Return the value, or an end of the axis that it equals up to rounding. Refuse one outside."""
        name, low, high = (
            self.variables.axes[axis],
            self.variables.low[axis].item(),
            self.variables.high[axis].item(),
        )
        for end in (low, high):
            if abs(value - end) <= ROUNDING * (high - low):
                return end
        if not low < value < high:
            extent = f"{name} is in [{low:.10g}, {high:.10g}]"
            raise ConfigError(f"{key}: {name} = {value:.10g} is outside the domain, where {extent}.", key)
        return value
