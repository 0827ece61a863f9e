"""Runs a program on one tile, forwards and backwards.

An instruction is `WORDS` integers: the op, where its result goes, three operands, and then

    elementwise   the count of reals, and which operands need a gradient
    GATHER        the count of results, whether a gradient is needed, and the terms of each; operand 0 is the
                  place of the terms' operands among the routes
    LINEAR        the inputs, whether x needs a gradient, the outputs, and where the weights and their
                  gradient are; the operands are x and the bias

An operand is twice an offset into the frame, or that plus one for the static registers, which hold what
does not change during a solve. Cotangents lie at the same offsets as their values.
"""

from nnode.ode.fused.dense import outer, padded, product
from nnode.ode.fused.ops import GATHER, LINEAR, OPS
from nnode.ode.native.vectors import Code, Integer, Pointer, Table, Value, kernel

WORDS = 10
_TABLE = list(OPS.values())


def _at(operand: Value, frame: Pointer, statics: Pointer) -> Pointer:
    return frame.unless((operand & 1) > 0, statics) + (operand >> 1)


@kernel
def run_forward(
    code: Code,
    program: Table,
    length: Integer,
    routes: Table,
    lanes: Integer,
    weights: Pointer,
    frame: Pointer,
    statics: Pointer,
) -> None:
    width = code.lanes
    for position in code.loop(length * WORDS, WORDS):
        words = program + position
        out, count = frame + words[1], words[5]
        for op in code.cases(words[0], range(LINEAR + 1)):
            if op == LINEAR:
                x, bias = (_at(words[n], frame, statics) for n in (2, 3))
                product(code, out, bias, x, weights + words[8], count, words[7], lanes)
            elif op == GATHER:
                terms, first = words[7], routes + words[2]
                for single in code.cases(lanes, (1, width)):
                    for j in code.loop(count):
                        total = code.scratch(code.constant(-0.0))
                        for term in code.loop(terms):
                            source = _at(first[j * terms + term], frame, statics)
                            total.store(
                                0, total.load() + (source[0].spread() if single == 1 else source.load())
                            )
                        if single == 1:
                            out[j] = total[0]
                        else:
                            out.store(j * width, total.load())
            else:
                value, *slopes = _TABLE[op]
                operands = [_at(words[2 + n], frame, statics) for n in range(len(slopes))]
                for i in code.loop(count, width):
                    out.store(i, value(*(operand.load(i) for operand in operands)))  # type: ignore[misc]


@kernel
def run_backward(
    code: Code,
    program: Table,
    length: Integer,
    routes: Table,
    lanes: Integer,
    weights: Pointer,
    frame: Pointer,
    statics: Pointer,
    bars: Pointer,
    static_bars: Pointer,
    weight_bars: Pointer,
    learning: Integer,
) -> None:
    """Adds to the cotangents of all operands. Without `learning`, it leaves out those of the weights."""
    width = code.lanes
    for position in code.loop(length * WORDS, WORDS):
        words = program + ((length - 1) * WORDS - position)
        g, count, needs = bars + words[1], words[5], words[6]
        for op in code.cases(words[0], range(LINEAR + 1)):
            if op == LINEAR:
                x_bar, bias_bar = (_at(words[n], bars, static_bars) for n in (2, 3))
                outputs = words[7]
                for i in code.loop(outputs * lanes, width):
                    bias_bar.store(i, bias_bar.load(i) + g.load(i))
                with code.when((learning > 0) & (words[9] >= 0)):
                    outer(
                        code, weight_bars + words[9], g, _at(words[2], frame, statics), count, outputs, lanes
                    )
                with code.when(needs > 0):
                    transposed = weights + (words[8] + count * padded(code, outputs))
                    product(code, x_bar, x_bar, g, transposed, outputs, count, lanes)
            elif op == GATHER:
                terms, first = words[7], routes + words[2]
                for single in code.cases(lanes * needs, (1, width)):
                    for j in code.loop(count):
                        for term in code.loop(terms):
                            bar = _at(first[j * terms + term], bars, static_bars)
                            if single == 1:
                                bar[0] = bar[0] + g[j]
                            else:
                                bar.store(0, bar.load() + g.load(j * width))
            else:
                _pull_back(code, op, words, frame, statics, bars, static_bars)


def _pull_back(
    code: Code, op: int, words: Table, frame: Pointer, statics: Pointer, bars: Pointer, static_bars: Pointer
) -> None:
    slopes = _TABLE[op][1:]
    g, count = bars + words[1], words[5]
    values = [frame + words[1], *(_at(words[2 + n], frame, statics) for n in range(len(slopes)))]
    for n, slope in enumerate(slopes):
        if slope:
            with code.when((words[6] & (1 << n)) > 0):
                bar = _at(words[2 + n], bars, static_bars)
                for i in code.loop(count, code.lanes):
                    # Padding and idle lanes have a zero cotangent, and must add zero whatever their slope is.
                    change = g.load(i) * slope(*(value.load(i) for value in values))
                    bar.store(i, bar.load(i) + g.load(i).compare("ne", 0).select(change, 0))
