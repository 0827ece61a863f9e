"""Kernels on a tile's states, slopes and cotangents. Each count is of reals, in whole vectors."""

from llvmlite import ir

from nnode.ode.native.vectors import Code, Integer, Pointer, Value, kernel


@kernel
def combination(
    code: Code,
    out: Pointer,
    base: Pointer,
    h: Pointer,
    weights: Pointer,
    terms: Integer,
    blocks: Pointer,
    count: Integer,
) -> None:
    """out = base + h·Σ weights[n]·blocks[n], where h is one vector."""
    for i in code.loop(count, code.lanes):
        total = code.scratch(code.constant(0))
        for n in code.loop(terms):
            total.store(0, total.load() + weights[n].spread() * blocks.load(n * count + i))
        out.store(i, base.load(i) + h.load() * total.load())


@kernel
def blend(code: Code, out: Pointer, mask: Pointer, yes: Pointer, no: Pointer, count: Integer) -> None:
    for i in code.loop(count, code.lanes):
        out.store(i, (mask.load() > 0).select(yes.load(i), no.load(i)))


@kernel
def copy(code: Code, out: Pointer, source: Pointer, count: Integer) -> None:
    for i in code.loop(count, code.lanes):
        out.store(i, source.load(i))


@kernel
def clear(code: Code, out: Pointer, count: Integer) -> None:
    for i in code.loop(count, code.lanes):
        out.store(i, code.constant(0))


@kernel
def accumulate(code: Code, out: Pointer, source: Pointer, count: Integer) -> None:
    for i in code.loop(count, code.lanes):
        out.store(i, out.load(i) + source.load(i))


@kernel
def is_nonzero(code: Code, block: Pointer, count: Integer) -> Value:
    found = code.scratch(code.constant(0))
    for i in code.loop(count, code.lanes):
        found.store(0, block.load(i).compare("ne", 0).select(1, found.load()))
    return Value(code, code.builder.zext((found.load() > 0).any().value, ir.IntType(64)))


@kernel
def square_in_tolerances(
    code: Code, error: Pointer, y: Pointer, point: Pointer, rtol: Pointer, atol: Pointer, count: Integer
) -> None:
    """In place. The result is NaN where the point is not finite."""
    for i in code.loop(count, code.lanes):
        before, after = abs(y.load(i)), abs(point.load(i))
        ratio = error.load(i) / (atol.load(i) + rtol.load(i) * (before > after).select(before, after))
        error.store(i, ratio * ratio + (after - after))
