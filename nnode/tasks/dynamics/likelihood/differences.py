"""Derivatives of the innovations by central differences, with each displaced point as a row of one solve.

The gradient of the likelihood needs second derivatives of the solution, and of the filter if there is one.
A batch of a few hundred rows costs little more than one row, so differences are cheaper here than nested
autograd. Every coordinate has a natural size of about 1, so one step serves all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nnode.tasks.dynamics.likelihood.innovations import Innovations

FIRST_ORDER, SECOND_ORDER = 1 / 2, 3 / 8
"""The step is the solver's tolerance to this power: 1e-4 and 1e-3 by default. The solver's error, divided by
the step or by its square, then stays below 1e-4 and 1e-2 even where it jumps. Mostly it is smooth."""
SMALLEST_TOLERANCE = 1e-8


class Expansion(NamedTuple):
    """The innovations with their first and second derivatives. A non-finite derivative counts as zero.

    A block is one record or window, and its cells are its observations. The axis of size 2 holds each
    observation's residual and ln(2π·variance). `axes` and `crossed` are the arguments of `expand`.
    """

    value: Tensor
    """[blocks, 2, cells]"""
    first: Tensor
    """[blocks, 2, cells, axes]"""
    second: Tensor
    """[blocks, 2, cells, crossed, axes]"""


def expand(
    innovations: Innovations, blocks: Tensor, coordinates: Tensor, axes: list[int], crossed: list[int]
) -> Expansion:
    """Differentiate the innovations of `blocks` [blocks] at `coordinates` [blocks, coordinates].

    Args:
        innovations: The function to differentiate.
        blocks: The indices of the blocks.
        coordinates: Where to differentiate.
        axes: The coordinates to take first derivatives in.
        crossed: Positions in `axes`. Second derivatives are taken in each of these and each of the axes.
    """
    tolerance = max(innovations.system.options.get("rtol", 0.0), SMALLEST_TOLERANCE)
    step, count = tolerance ** (SECOND_ORDER if crossed else FIRST_ORDER), len(axes)
    pairs = sorted({(min(i, j), max(i, j)) for i in crossed for j in range(count) if i != j})
    one, other = [i for i, _ in pairs], [j for _, j in pairs]
    moves = step * torch.eye(coordinates.shape[1]).to(coordinates)[axes]
    moves = torch.cat([moves, moves[one] + moves[other]])
    moves = torch.cat([moves.new_zeros(1, moves.shape[1]), moves, -moves])
    values = innovations(blocks.repeat(len(moves)), (moves[:, None] + coordinates).flatten(0, 1))
    values = values.unflatten(0, (len(moves), len(blocks))).movedim(0, -1)
    centre, ahead, behind = values.split([1, len(moves) // 2, len(moves) // 2], -1)
    first = (ahead - behind)[..., :count] / (2 * step)

    # The curvature along eᵢ + eⱼ is that along each, plus twice the mixed derivative.
    along = (ahead + behind - 2 * centre) / step**2
    mixed = (along[..., count:] - along[..., one] - along[..., other]) / 2
    place = {(i, i): i for i in range(count)} | {pair: count + k for k, pair in enumerate(pairs)}
    index = [place[min(i, j), max(i, j)] for i in crossed for j in range(count)]
    second = torch.cat([along[..., :count], mixed], -1)[..., index].unflatten(-1, (len(crossed), count))
    return Expansion(centre[..., 0], first.nan_to_num(0.0, 0.0, 0.0), second.nan_to_num(0.0, 0.0, 0.0))
