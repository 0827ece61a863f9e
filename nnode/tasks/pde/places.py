"""Where terms hold: the interior, faces, slices and curved edges, each with quadrature points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nnode.errors import ConfigError, did_you_mean
from nnode.tasks.pde.expressions import Expression
from nnode.tasks.pde.region import Level, crossings
from nnode.tasks.pde.settings import Condition, Problem, Span
from nnode.tasks.pde.space import Space

BITS = 30
TRIAL_POINTS = 2**14
LEAST_PART = 1e-3
"""The least part of its box that a place may fill."""
EDGE_POOL = 2**12
LEAST_POINTS = 8
SLACK = 1e-9


@dataclass(frozen=True)
class Sample:
    points: Tensor
    weights: Tensor
    """They sum to the place's measure, or in a batch to what the stage needs."""
    normals: Tensor | None = None
    targets: Tensor | None = None
    """The measured value at each point."""

    def __len__(self) -> int:
        return len(self.points)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def __getitem__(self, rows: Tensor | slice) -> "Sample":
        return Sample(**{name: tensor[rows] for name, tensor in self.tensors().items()})

    def to(self, like: Tensor) -> "Sample":
        return Sample(**{name: tensor.to(like) for name, tensor in self.tensors().items()})

    def times(self, factor: Tensor | float) -> "Sample":
        """The same points with their weights multiplied."""
        return replace(self, weights=self.weights * factor)

    def split(self, size: int) -> list["Sample"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    @staticmethod
    def joined(samples: Sequence["Sample"]) -> "Sample":
        parts = [sample.tensors() for sample in samples]
        shared = set.intersection(*map(set, parts))
        return Sample(**{name: torch.cat([part[name] for part in parts]) for name in shared})


@lru_cache(maxsize=16)
def _sobol_digits(dimensions: int, power: int) -> Tensor:
    return (torch.quasirandom.SobolEngine(dimensions).draw_base2(power, dtype=torch.float64) * 2**BITS).long()


def sobol(count: int, low: Tensor, high: Tensor, rng: Generator) -> Tensor:
    """Evenly spread points of a box. A random digital shift makes each of them uniform."""
    free = (high > low).nonzero()[:, 0]
    points = low.repeat(count, 1)
    if len(free):
        digits = _sobol_digits(len(free), count.bit_length())[:count]
        shifted = digits ^ torch.from_numpy(rng.integers(2**BITS, size=len(free)))
        points[:, free] += (shifted.double() + 0.5) / 2**BITS * (high - low)[free]
    return points


class Patch:
    """The part of a box that `levels` keep. The box may be flat in any of its coordinates."""

    def __init__(self, space: Space, low: Tensor, high: Tensor, levels: Sequence[Level]) -> None:
        self.space, self.low, self.high, self.levels = space, low, high, levels
        self.flat = [axis for axis in range(len(low)) if low[axis] == high[axis]]
        self.dimension = len(low) - len(self.flat)
        self.box = (high - low)[high > low].prod().item()
        self.part = len(self._kept(TRIAL_POINTS, np.random.default_rng(0))) / TRIAL_POINTS if levels else 1.0
        self.volume = self.part * self.box
        self.size = self.part * ((high - low) / (space.high - space.low))[high > low].prod().item()
        """Its measure if the domain's box were the unit cube."""
        self.normal: Tensor | None = None
        if len(walls := [axis for axis in self.flat if axis in space.spatial]) == 1:
            outward = (low == space.high).double() - (low == space.low).double()
            if outward[walls[0]]:
                self.normal = outward * (torch.arange(len(low)) == walls[0])

    def _inside(self, points: Tensor, slack: float = 0.0) -> Tensor:
        inside = torch.ones(len(points), dtype=torch.bool)
        for level in self.levels:
            inside &= level(points) >= -slack
        return inside

    def _kept(self, count: int, rng: Generator) -> Tensor:
        points = sobol(count, self.low, self.high, rng)
        return points[self._inside(points, 0 if self.dimension else SLACK)] if self.levels else points

    def sample(self, count: int, rng: Generator) -> Sample:
        drawn = round(count / self.part) if self.dimension else 1
        points = self._kept(drawn, rng)
        normals = None if self.normal is None else self.normal.expand_as(points)
        return Sample(points, points.new_full((len(points),), self.box / drawn), normals)


class Edge:
    """Where one level is zero within the others, found along lines parallel to the axes.

    Such lines meet a surface in proportion to its normal's components, which gives each point its weight.
    """

    def __init__(self, space: Space, level: Level, others: Sequence[Level]) -> None:
        self.flat: list[int] = []
        self.low = space.low
        self.dimension = len(space.axes) - 1
        rng, widths = np.random.default_rng(0), space.high - space.low
        count = max(EDGE_POOL // len(space.spatial), 1) if self.dimension else 1
        lines = torch.cat([sobol(count, space.low, space.high, rng) for _ in space.spatial], 1)
        axes = torch.tensor(space.spatial).repeat(count)
        points = crossings(level, lines.reshape(len(axes), -1), axes, space.low, space.high)
        for other in others:
            points = points[other(points) >= 0]
        normals = level.normals(points) if len(points) else points
        density = count * (normals.abs() * widths).sum(1)
        self.pool = Sample(points, widths.prod() / density, normals)[density.isfinite()]
        self.size = ((normals * widths).norm(dim=1) / density).nansum().item()
        self.volume = self.pool.weights.sum().item()
        self.part = float(len(self.pool) > 0)

    def sample(self, count: int, rng: Generator) -> Sample:
        if count >= len(self.pool):
            return self.pool
        start = int(rng.integers(len(self.pool)))
        run = self.pool[(start + torch.arange(count)) % len(self.pool)]
        return run.times(self.volume / run.weights.sum())


class Place:
    def __init__(self, pieces: Sequence[Patch | Edge]) -> None:
        self.pieces = [piece for piece in pieces if piece.part >= LEAST_PART]
        self.dimension = max((piece.dimension for piece in self.pieces), default=0)
        self.volume = sum(piece.volume for piece in self.pieces)
        self.size = sum(piece.size for piece in self.pieces)

    def sample(self, count: int, rng: Generator) -> Sample:
        """About `count` points."""
        counts = [max(round(count * piece.size / self.size), LEAST_POINTS) for piece in self.pieces]
        return Sample.joined([piece.sample(n, rng) for piece, n in zip(self.pieces, counts, strict=True)])


class Domain:
    def __init__(self, problem: Problem, space: Space) -> None:
        self.space = space
        named = problem.region if isinstance(problem.region, dict) else dict(enumerate(problem.region))
        single = isinstance(problem.region, list) and len(named) == 1
        self.levels = {
            name: Level(Expression(source, "problem.region" + f".{name}" * (not single)), space)
            for name, source in named.items()
        }
        self.interior = Place([Patch(space, space.low, space.high, list(self.levels.values()))])
        if not self.interior.pieces:
            message = f"problem.region fills less than {LEAST_PART:.1%} of the domain's box, if any of it."
            raise ConfigError(f"{message} Check its inequalities, or make the box smaller.", "problem.region")

    def contains(self, points: Tensor, slack: float = 1e-6) -> Tensor:
        """Which points lie in the domain, or within `slack` of its extent outside."""
        margin = slack * (self.space.high - self.space.low)
        inside = ((points >= self.space.low - margin) & (points <= self.space.high + margin)).all(1)
        for level in self.levels.values():
            typical = level(self.interior.sample(256, np.random.default_rng(0)).points).median()
            inside &= level(points) >= -slack * typical
        return inside

    def place(self, condition: Condition, key: str) -> Place:
        where, levels = condition.where, list(self.levels.values())
        if condition.when is not None:
            levels.append(Level(Expression(condition.when, f"{key}.when"), self.space))
        key = f"{key}.where"
        if where is None:
            raise ConfigError(f"{key} is missing. Write where: boundary, or as in where: {{t: 0}}.", key)
        if isinstance(where, dict) or where == "interior":
            boxes = self._boxes(where if isinstance(where, dict) else {}, key)
            place = Place([Patch(self.space, *box, levels) for box in boxes])
            whole = len(place.pieces) == len(boxes) or (condition.when is not None and place.pieces)
        else:
            place = Place(self._boundary(where, levels, key))
            whole = place.pieces
        if not whole:
            cause = (
                "what problem.region and `when` keep"
                if levels
                else "the domain, which has no boundary in space"
            )
            raise ConfigError(f"{key} names a place outside {cause}.", key)
        return place

    def _boundary(self, name: str, levels: list[Level], key: str) -> list[Patch | Edge]:
        space = self.space
        names = ["boundary", "interior", *(name for name in self.levels if isinstance(name, str))]
        if name not in names:
            raise ConfigError(
                f"{key} cannot be {name!r}. {did_you_mean(name, names)} Or give coordinates: {{x: 0}}.", key
            )
        pieces: list[Patch | Edge] = [
            Edge(space, level, [other for other in levels if other is not level])
            for own, level in self.levels.items()
            if space.spatial and name in (own, "boundary")
        ]
        for axis in space.spatial if name == "boundary" else []:
            for end in () if axis in space.periodic else (space.low, space.high):
                low, high = space.low.clone(), space.high.clone()
                low[axis] = high[axis] = end[axis]
                pieces.append(Patch(space, low, high, levels))
        return pieces

    def _boxes(self, where: dict, key: str) -> list[tuple[Tensor, Tensor]]:
        boxes = [(self.space.low, self.space.high)]
        for name, given in where.items():
            axis, own = self.space.axis(name, key), f"{key}.{name}"
            if isinstance(given, Span):
                ranges = [self.space.interval(given.start, given.to, own)]
            elif not given or (len(given) > 1 and len(where) > 1):
                raise ConfigError(
                    f"{own} could mean points or a range. For a range, write {name}: {{from: a, to: b}}. "
                    "For several sides or points, write a condition for each, or where: boundary.",
                    own,
                )
            else:
                ranges = [
                    (number, number) for number in dict.fromkeys(self.space.number(v, own) for v in given)
                ]
            chosen = torch.arange(len(self.space.axes)) == axis
            boxes = [
                (
                    low.masked_fill(chosen, self._on(axis, a, own)),
                    high.masked_fill(chosen, self._on(axis, b, own)),
                )
                for low, high in boxes
                for a, b in ranges
            ]
        return boxes

    def _on(self, axis: int, value: float, key: str) -> float:
        """The value, moved to an end of the axis from which only rounding parts it."""
        name, low, high = self.space.axes[axis], self.space.low[axis].item(), self.space.high[axis].item()
        for end in (low, high):
            if abs(value - end) <= SLACK * (high - low):
                return end
        if not low < value < high:
            extent = f"{name} is in [{low:.10g}, {high:.10g}]"
            raise ConfigError(f"{key}: {name} = {value:.10g} is outside the domain, where {extent}.", key)
        return value
