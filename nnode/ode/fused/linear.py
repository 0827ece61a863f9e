"""Linear algebra on a tile: sums of slots, and each lane's LU factorisation and matrix exponential."""

import math
from typing import Any

from nnode.compiler.native.vectors import Code, Integer, Pointer, Table, kernel

_EULER_NORM = 2.0**-10


@kernel
def linear_combination(
    code: Code,
    out: Pointer,
    base: Pointer,
    factor: Pointer,
    slots: Pointer,
    indices: Table,
    weights: Pointer,
    terms: Integer,
    block: Integer,
) -> None:
    """out = base + factor·Σ weights[n]·slots[indices[n]], where `factor` is one vector and a slot is a
    `block`."""
    for i in code.loop(block, code.lanes):
        total = code.variable(code.constant(0))
        for n in code.loop(terms):
            total.store(0, total.load() + weights[n].broadcast() * slots.load(indices[n] * block + i))
        out.store(i, base.load(i) + factor.load() * total.load())


@kernel
def spread_first(code: Code, vector: Pointer) -> None:
    """Give all lanes the number in the first."""
    vector.store(0, vector[0].broadcast())


@kernel
def largest_by_lane(code: Code, out: Pointer, values: Pointer, count: Integer) -> None:
    """The largest magnitude in each lane of so many vectors, or NaN if a number there is not finite."""
    largest, nan_if_any = code.variable(code.constant(0)), code.variable(code.constant(0))
    for n in code.loop(count):
        size = abs(values.load(n * code.lanes))
        largest.store(0, (size > largest.load()).select(size, largest.load()))
        nan_if_any.store(0, nan_if_any.load() + size * 0)
    out.store(0, largest.load() + nan_if_any.load())


def decompose(matrix: Any, pivots: Any, size: int) -> None:
    """LU with partial pivoting, in place. The diagonal is left as its reciprocals."""
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            if abs(matrix[i * size + k]) > abs(matrix[pivot * size + k]):
                pivot = i
        pivots[k] = pivot
        top, other = matrix + k * size, matrix + pivot * size
        for j in range(size if pivot != k else 0):
            top[j], other[j] = other[j], top[j]
        top[k] = 1 / top[k]
        for i in range(k + 1, size):
            row = matrix + i * size
            row[k] *= top[k]
            for j in range(k + 1, size):
                row[j] -= row[k] * top[j]


def substitute(matrix: Any, pivots: Any, size: int, x: Any, stride: int) -> None:
    """Solve A·z = x in place, given what `decompose` made of A. The numbers of x are `stride` apart."""
    for i in range(size):
        x[i * stride], x[pivots[i] * stride] = x[pivots[i] * stride], x[i * stride]
    for i in range(size):
        total = float(x[i * stride])
        for j in range(i):
            total -= matrix[i * size + j] * x[j * stride]
        x[i * stride] = total
    for i in range(size - 1, -1, -1):
        total = float(x[i * stride])
        for j in range(i + 1, size):
            total -= matrix[i * size + j] * x[j * stride]
        x[i * stride] = total * matrix[i * size + i]


def substitute_transposed(matrix: Any, pivots: Any, size: int, x: Any, stride: int) -> None:
    """The same for Aᵀ·z = x."""
    for i in range(size):
        total = float(x[i * stride])
        for j in range(i):
            total -= matrix[j * size + i] * x[j * stride]
        x[i * stride] = total * matrix[i * size + i]
    for i in range(size - 1, -1, -1):
        total = float(x[i * stride])
        for j in range(i + 1, size):
            total -= matrix[j * size + i] * x[j * stride]
        x[i * stride] = total
    for i in range(size - 1, -1, -1):
        x[i * stride], x[pivots[i] * stride] = x[pivots[i] * stride], x[i * stride]


def apply_exponential(matrix: Any, scratch: Any, size: int, x: Any, stride: int) -> None:
    """Multiply x by the transpose of exp(matrix), to about three digits. Both matrices are written over.

    The matrix is halved until an Euler step is that accurate, and the step is then squared as often. It is
    kept as its difference from the identity, in which slow modes are not rounded away.
    """
    norm, scale, squarings = 0.0, 1.0, 0
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += abs(matrix[i * size + j])
        norm = max(norm, total)
    while _EULER_NORM < norm * scale < math.inf:
        scale, squarings = scale / 2, squarings + 1
    for i in range(size * size):
        matrix[i] *= scale
    for _ in range(squarings):
        for i in range(size):  # (I + E)² − I = 2·E + E²
            row, result = matrix + i * size, scratch + i * size
            for j in range(size):
                result[j] = 2 * row[j]
            for k in range(size):
                weight = row[k]
                for j in range(size):
                    result[j] += weight * matrix[k * size + j]
        matrix, scratch = scratch, matrix
    for j in range(size):
        scratch[j] = x[j * stride]
    for i in range(size):
        for j in range(size):
            x[j * stride] += matrix[i * size + j] * scratch[i]
