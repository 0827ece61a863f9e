"""The linear algebra of an implicit stage on a tile: a small LU factorisation for each lane."""

import math
from typing import Any

from nnode.ode.fused.blocks import clear
from nnode.ode.native.struct import inlined
from nnode.ode.scheme import STAGE


@inlined
def diagonal(tile: Any) -> Any:
    """Points to the method's γ."""
    return tile.job.by_row + ((STAGE + 1) * tile.control.stages + 1)


@inlined
def factor(tile: Any, frame: Any, transposed: bool) -> None:
    """Factors I − h·γ·J, or its transpose, at an evaluated frame. One pullback gives a row of J."""
    size, lanes = tile.job.size, tile.job.lanes
    for row in range(size):
        clear(tile.spare, tile.job.block)
        for lane in range(lanes):
            tile.spare[row * lanes + lane] = 1
        tile.pull_back(frame, tile.spare, False)
        for lane in range(tile.control.count):
            matrix, step = tile.matrices + lane * size * size, tile.h[lane] * diagonal(tile)[0]
            for column in range(size):
                # An infinite derivative, as of √y at 0, is left to the iteration.
                slope = tile.bars[column * lanes + lane]
                entry = (row == column) - (step * slope if abs(slope) < math.inf else 0.0)
                matrix[column * size + row if transposed else row * size + column] = entry
    for lane in range(tile.control.count):
        _decompose(tile.matrices + lane * size * size, tile.pivots + lane * size, size)


@inlined
def _decompose(matrix: Any, pivots: Any, size: int) -> None:
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            if abs(matrix[i * size + k]) > abs(matrix[pivot * size + k]):
                pivot = i
        pivots[k] = pivot
        top, other = matrix + k * size, matrix + pivot * size
        for j in range(size):
            top[j], other[j] = other[j], top[j]
        for i in range(k + 1, size):
            row = matrix + i * size
            row[k] /= top[k]
            for j in range(k + 1, size):
                row[j] -= row[k] * top[j]


@inlined
def solve(tile: Any, block: Any) -> None:
    """Applies the inverse of the factored matrix to a block, in place."""
    size, lanes = tile.job.size, tile.job.lanes
    for lane in range(tile.control.count):
        matrix, pivots, x = tile.matrices + lane * size * size, tile.pivots + lane * size, block + lane
        for i in range(size):
            x[i * lanes], x[pivots[i] * lanes] = x[pivots[i] * lanes], x[i * lanes]
        for i in range(size):
            for j in range(i):
                x[i * lanes] -= matrix[i * size + j] * x[j * lanes]
        for i in range(size - 1, -1, -1):
            for j in range(i + 1, size):
                x[i * lanes] -= matrix[i * size + j] * x[j * lanes]
            x[i * lanes] /= matrix[i * size + i]
