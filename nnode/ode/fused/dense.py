"""The matrix products of a linear layer.

A tile keeps each feature as one vector, with a row in each lane, and multiplies it by single weights. A tile
of one row keeps its features side by side, and multiplies each by a vector of weights.
"""

import llvmlite.binding as llvm

from nnode.ode.native.vectors import Code, Pointer, Value

THIN = 4
"""Up to this many inputs or outputs, a tile sums a weight's gradient lane by lane, with no transposition."""


def padded(code: Code, count: Value) -> Value:
    return (count + (code.lanes - 1)) & -code.lanes


def _block_sizes(most: int) -> list[int]:
    """Vectors to accumulate at once, as many as fit the registers."""
    fitting = 16 if llvm.get_host_cpu_features().get("avx512f") else 4
    return [size for size in (16, 8, 4, 2, 1) if size <= min(most, fitting)]


def product(
    code: Code,
    out: Pointer,
    start: Pointer,
    x: Pointer,
    matrix: Pointer,
    inputs: Value,
    outputs: Value,
    lanes: Value,
) -> None:
    """out = start + matrixᵀ·x, for matrix[output block, input, output], which is read straight through."""
    width = code.lanes
    for single in code.cases(lanes, (1, width)):
        count, done = (padded(code, outputs) / width if single == 1 else outputs), code.integer(0)
        for size in _block_sizes(8 if single == 1 else width):
            for first in code.loop(count - (size - 1), size, done):
                sums = [code.scratch(start.load((first + j) * width)) for j in range(size)]
                panel = (
                    first * inputs * width
                    if single == 1
                    else (first & -width) * inputs + (first & (width - 1))
                )
                for k in code.loop(inputs):
                    row = matrix + (panel + k * width)
                    value = x[k].spread() if single == 1 else x.load(k * width)
                    for j, total in enumerate(sums):
                        weight = row.load(inputs * (j * width)) if single == 1 else row[j].spread()
                        total.store(0, total.load() + weight * value)
                for j, total in enumerate(sums):
                    out.store((first + j) * width, total.load())
            done = count & -size


def _transposed(vectors: list[Value]) -> list[Value]:
    """Interleaving the first half with the second, log₂ n times over, transposes n vectors of n lanes."""
    width = len(vectors)
    low = [lane // 2 + width * (lane % 2) for lane in range(width)]
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[: width // 2], vectors[width // 2 :], strict=True)
        vectors = [a.shuffle(b, [lane + half for lane in low]) for a, b in pairs for half in (0, width // 2)]
    return vectors


def outer(
    code: Code, sums: Pointer, g: Pointer, x: Pointer, inputs: Value, outputs: Value, lanes: Value
) -> None:
    """Adds g·xᵀ to sums[input block, output, input], or for a thin layer to sums[input, output, lane]."""
    width = code.lanes
    thin = (lanes > 1) & ((inputs <= THIN) | (outputs <= THIN))
    for form in code.cases(thin.select(code.integer(0), lanes), (0, 1, width)):
        for k in code.loop(inputs, width if form else 1):
            if form == width:
                rows = _transposed([x.load((k + j) * width) for j in range(width)])
            else:
                rows = [x.load(k if form else k * width)]
            block = sums + k * outputs * (1 if form else width)
            for m in code.loop(outputs):
                factors = [(g + m * form)[j].spread() for j in range(form)] or [g.load(m * width)]
                # Two chains halve the wait for each sum.
                totals = [block.load(m * width), code.constant(0)][: len(rows)]
                for j, (factor, row) in enumerate(zip(factors, rows, strict=True)):
                    totals[j % 2] = totals[j % 2] + factor * row
                block.store(m * width, sum(totals[1:], totals[0]))
