"""The instruction set, and the kernel that runs it on one tile.

An instruction is `WORDS` integers: the opcode, a count, the address of the result, and up to four more.

| Opcode | Count | Further words |
|---|---|---|
| A key of `OPS` | Reals | The operands |
| (key of `OPS`, n) | Reals | g, and what the partial derivative by operand n reads |
| "sum" | Results | Where its bounds, and then its terms' addresses, begin in the table of routes |
| "linear" | Outputs | x, the bias, the packed matrix, and the number of inputs |
| "outer" | Outputs | g, x, nothing, and the number of inputs. It adds to its result |

An address is an offset in reals, times 8, plus the number of a segment.
"""

from pathlib import Path
from typing import Any

from nnode.compiler.backend.dense import outer, product
from nnode.compiler.ir.ops import OPS
from nnode.compiler.native.struct import Ints, Struct, cast, entry, struct
from nnode.compiler.native.vectors import Code, Integer, Pointer, Table, kernel

CONSTANTS, WEIGHTS, FRAME, SCRATCH, COTANGENTS, GRADIENT = range(6)
"""The segments of memory.

| Segment | Holds |
|---|---|
| `CONSTANTS` | The graph's "constant" nodes |
| `WEIGHTS` | The packed matrices |
| `FRAME` | The inputs of one evaluation, and the values that its derivatives read |
| `SCRATCH` | Values that are dead once a routine's results have been read |
| `COTANGENTS` | The values of the reverse pass that the gradient of the constants is made from |
| `GRADIENT` | That gradient, summed over evaluations |
"""
SEGMENTS = 6
WORDS = 7
_PARTIALS = [
    (name, n) for name, op in OPS.items() for n, partial in enumerate(op.partials) if callable(partial)
]
INSTRUCTIONS: list[Any] = [*OPS, *_PARTIALS, "sum", "linear", "outer"]
OPCODES = {instruction: opcode for opcode, instruction in enumerate(INSTRUCTIONS)}
SOURCES = (Path(__file__).parent, Path(__file__).parents[1] / "ir")


@kernel
def run_instructions(
    code: Code, first: Table, count: Integer, routes: Table, lanes: Integer, segments: Table
) -> None:
    def at(address: Any) -> Pointer:
        return segments.pointer(address & 7) + (address >> 3)

    for position in code.loop(count * WORDS, WORDS):
        words = first + position
        size, out = words[1], at(words[2])
        for opcode in code.cases(words[0], range(len(INSTRUCTIONS))):
            instruction = INSTRUCTIONS[opcode]
            if instruction == "linear":
                product(code, out, at(words[4]), at(words[3]), at(words[5]), words[6], size, lanes)
            elif instruction == "outer":
                outer(code, out, at(words[3]), at(words[4]), words[6], size, lanes)
            elif instruction == "sum":
                _sum(code, out, routes + words[3], size, lanes, at)
            else:
                formula, arity = formula_of(instruction)
                operands = [at(words[3 + n]) for n in range(arity)]
                for i in code.loop(size, code.lanes):
                    out.store(i, formula(*(operand.load(i) for operand in operands)))


def formula_of(instruction: Any) -> tuple[Any, int]:
    """An elementwise instruction as a function of vectors, and how many it takes."""
    if instruction in OPS:
        return OPS[instruction].value, len(OPS[instruction].partials)
    op, n = OPS[instruction[0]], instruction[1]
    partial: Any = op.partials[n]
    # Idle lanes and branches not taken have g = 0, and must give 0 even where the derivative is not finite.
    return lambda g, *needed: g.compare("ne", 0).select(g * partial(*needed), 0), 1 + len(op.needs(n))


def _sum(code: Code, out: Pointer, bounds: Table, size: Any, lanes: Any, at: Any) -> None:
    terms = bounds + (size + 1)
    for rows in code.cases(lanes, (1, code.lanes)):
        for j in code.loop(size):
            total = code.variable(code.constant(-0.0))  # adding to -0 changes no number, not even its sign
            for term in code.loop(bounds[j + 1], 1, bounds[j]):
                source = at(terms[term])
                total.store(0, total.load() + (source[0].broadcast() if rows == 1 else source.load()))
            if rows == 1:
                out[j] = total[0]
            else:
                out.store(j * rows, total.load())


@struct
class Interpreter(Struct):
    """Exports the kernel, so that it is compiled once for all of its users."""

    TITLE = "the {} kernels"
    SOURCES = SOURCES

    routes: Ints
    lanes: int

    @entry
    def interpret(self, first: int, count: int, segments: int) -> None:
        """Run `count` instructions from the address `first`. `segments` is the address of their table."""
        run_instructions(cast(first, Ints), count, self.routes, self.lanes, cast(segments, Ints))
