"""The matrix products of a linear layer, and of its gradient.

A tile of many rows keeps each feature as one vector, and multiplies it by single weights. A tile of one
row keeps its features side by side, and multiplies each by a vector of weights.

`width` is the number of reals in a vector. `lanes` is the number of rows in the tile: 1 or `width`.
"""

import numpy as np

from nnode.compiler.native.library import host_processor
from nnode.compiler.native.vectors import Code, Pointer, Value

THIN = 4
"""Up to this many inputs or outputs, a tile sums a weight's gradient lane by lane, with no transposition."""


def packed(matrix: np.ndarray, width: int, padding: int) -> np.ndarray:
    """A matrix [outputs, inputs] in the order that `product` reads: [output block, input, output in
    block]."""
    padded = np.pad(matrix.T, ((0, 0), (0, -len(matrix) % width)), constant_values=padding)
    return padded.reshape(len(padded), -1, width).transpose(1, 0, 2).ravel()


def gradient_order(matrix: np.ndarray, width: int, lanes: int) -> np.ndarray:
    """The entries of a matrix [outputs, inputs] in the order that `outer` sums them, padded with -1.

    `matrix` holds each weight's index among the constants. A thin matrix has one partial sum for each
    lane.
    """
    return matrix.T.repeat(width) if lanes > 1 and min(matrix.shape) <= THIN else packed(matrix.T, width, -1)


def _block_sizes(most: int) -> list[int]:
    """How many vectors to accumulate at once, from as many as fit the registers down to one."""
    fitting = 16 if "+avx512f" in host_processor()[1] else 4
    return [size for size in (16, 8, 4, 2, 1) if size <= min(most, fitting)]


def product(
    code: Code,
    out: Pointer,
    bias: Pointer,
    x: Pointer,
    matrix: Pointer,
    inputs: Value,
    outputs: Value,
    lanes: Value,
) -> None:
    """out = bias + matrix·x, for a matrix that is `packed`.

    `x` is [inputs, lanes], and `out` and `bias` are [outputs, lanes].
    """
    width = code.lanes
    for rows in code.cases(lanes, (1, width)):
        count = (outputs + (width - 1)) / width if rows == 1 else outputs
        done = code.integer(0)
        for size in _block_sizes(8 if rows == 1 else width):
            for first in code.loop(count - (size - 1), size, done):
                sums = [code.variable(bias.load((first + j) * width)) for j in range(size)]
                panel = (
                    first * inputs * width if rows == 1 else (first & -width) * inputs + (first & (width - 1))
                )
                for k in code.loop(inputs):
                    column = matrix + (panel + k * width)
                    value = x[k].broadcast() if rows == 1 else x.load(k * width)
                    for j, total in enumerate(sums):
                        weight = column.load(inputs * (j * width)) if rows == 1 else column[j].broadcast()
                        total.store(0, total.load() + weight * value)
                for j, total in enumerate(sums):
                    out.store((first + j) * width, total.load())
            done = count & -size


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose n vectors of n lanes, by swapping off-diagonal blocks of size n/2, n/4, ..., 1."""
    width, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(width.bit_length() - 2, -1, -1)):
        upper = [width + lane - bit if lane & bit else lane for lane in range(width)]
        lower = [width + lane if lane & bit else lane + bit for lane in range(width)]
        for n in (n for n in range(width) if not n & bit):
            a, b = vectors[n], vectors[n + bit]
            vectors[n], vectors[n + bit] = a.shuffle(b, upper), a.shuffle(b, lower)
    return vectors


def outer(
    code: Code, sums: Pointer, g: Pointer, x: Pointer, inputs: Value, outputs: Value, lanes: Value
) -> None:
    """Add g·xᵀ, summed over the tile's rows, to `sums`, which is in `gradient_order`."""
    width = code.lanes
    thin = (lanes > 1) & ((inputs <= THIN) | (outputs <= THIN))
    # Case 0 is a thin matrix on a full tile: see `THIN`. The others are the tile's number of rows.
    for rows in code.cases(thin.select(code.integer(0), lanes), (0, 1, width)):
        for k in code.loop(inputs, width if rows else 1):
            block = sums + k * outputs * (1 if rows else width)
            if rows == width:
                _outer_of_tile(code, block, g, x + k * width, outputs)
                continue
            features = x.load(k if rows else k * width)
            for m in code.loop(outputs):
                factor = g[m].broadcast() if rows else g.load(m * width)
                block.store(m * width, block.load(m * width) + factor * features)


def _outer_of_tile(code: Code, sums: Pointer, g: Pointer, x: Pointer, outputs: Value) -> None:
    """The part of `outer` for one block of inputs. Transposed, each row of the block is one vector."""
    width, done = code.lanes, code.integer(0)
    rows = code.stack(width)
    for lane, row in enumerate(transposed([x.load(j * width) for j in range(width)])):
        rows.store(lane * width, row)
    for size in _block_sizes(8):
        for first in code.loop(outputs - (size - 1), size, done):
            totals = [code.variable(sums.load((first + j) * width)) for j in range(size)]
            for each in range(width) if size > 2 else code.loop(width):  # unrolled where it pays
                row, factors = rows.load(each * width), g + (first * width + each)
                for j, total in enumerate(totals):
                    total.store(0, total.load() + factors[j * width].broadcast() * row)
            for j, total in enumerate(totals):
                sums.store((first + j) * width, total.load())
        done = outputs & -size
