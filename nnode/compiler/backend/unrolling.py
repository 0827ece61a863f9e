"""Machine code for one program, which replaces the interpreter's loop once the program has run for long.

Equations that are written in scalars become many instructions of one number each, and the interpreter spends
far longer on decoding them and on moving their operands than on arithmetic. Here those instructions become
straight-line code that keeps its values in registers. All others are still handed to the interpreter.

The results are the interpreter's, bit for bit, so it does not matter when the change is made. That is why
only ops whose rounding IEEE 754 fixes are unrolled: where a product feeds a sum, as in `exp`, LLVM is free to
fuse the two in one place and not in another.
"""

from itertools import groupby

import numpy as np
from llvmlite import ir

from nnode.compiler.backend.interpreter import INSTRUCTIONS, SCRATCH, WORDS, formula_of
from nnode.compiler.backend.lowering import Executable
from nnode.compiler.native.library import link_module
from nnode.compiler.native.vectors import Code, Pointer, Table, Value

RUNS_BEFORE_UNROLLING = 20_000
"""Interpreting a program for so many evaluations of a tile takes about as long as unrolling it."""
_EXACT_OPS = set(
    """sum add sub mul div neg square sqrt abs relu maximum minimum clamp_min clamp_max where sign
    round_to_float32 lt le gt ge eq ne""".split()
)
_MAX_NUMBERS = 12
"""An instruction with more results, or a sum with more terms for each, keeps the interpreter busy enough."""
_LEAST_UNROLLED, _MOST_UNROLLED = 4, 2000
"""The instructions of a routine. Fewer gain nothing, and more take seconds to compile."""
_INT = ir.IntType(64)
_SIGNATURE = ir.FunctionType(_INT, [_INT, _INT, _INT, _INT.as_pointer()])
"""That of `Interpreter.interpret`."""


def count_runs(executable: Executable, runs: int) -> None:
    """Note so many evaluations of a tile, and unroll the executable when they reach the threshold."""
    before, executable.runs = executable.runs, executable.runs + runs
    # One for another batch size may have unrolled the routines that they share.
    if before < RUNS_BEFORE_UNROLLING <= executable.runs and not executable.engines:
        unroll(executable)


def unroll(executable: Executable) -> None:
    """Give machine code of its own to each routine that gains by it. Other threads may be running it."""
    module, routines = ir.Module(), executable.tables["routines"]
    names = {}
    for index, (_, start, count) in enumerate(routines.tolist()):
        first = (start - executable.tables["instructions"].ctypes.data) // (8 * WORDS)
        positions = range(first, first + count)
        if _LEAST_UNROLLED <= sum(_is_unrolled(executable, n) for n in positions) <= _MOST_UNROLLED:
            names[index] = f"routine_{index}"
            _Routine(executable, ir.Function(module, _SIGNATURE, names[index])).emit(
                positions, executable.results[index]
            )
    if names:
        engine = link_module(module)
        executable.engines.append(engine)
        for index, name in names.items():
            routines[index, 0] = engine.get_function_address(name)


def _sum_bounds(executable: Executable, position: int) -> np.ndarray:
    """Where the terms of each result of a "sum" begin in the table of routes, and where the last ones end."""
    _, size, _, first, *_ = executable.tables["instructions"][position]
    return first + size + 1 + executable.tables["routes"][first : first + size + 1]


def _is_unrolled(executable: Executable, position: int) -> bool:
    opcode, size, *_ = executable.tables["instructions"][position]
    instruction = INSTRUCTIONS[opcode]
    if instruction == "sum":
        return (
            size <= _MAX_NUMBERS and np.diff(_sum_bounds(executable, position)).max(initial=0) <= _MAX_NUMBERS
        )
    op = instruction if isinstance(instruction, str) else instruction[0]
    return op in _EXACT_OPS and size <= _MAX_NUMBERS * executable.program.lanes


class _Routine:
    """Emits one routine. A value is one number for each row of the tile, and is stored only if need be."""

    def __init__(self, executable: Executable, function: ir.Function) -> None:
        program = executable.program
        self.executable, self.arguments = executable, function.args
        self.code = Code(function, program.itemsize, program.lanes, contracts=False)
        self.stride = 8 * program.lanes
        """Between the addresses of neighbouring values."""
        self.segments: dict[int, Pointer] = {}
        self.values: dict[int, Value] = {}
        """By address, those that were computed or loaded since the interpreter last ran."""
        self.unstored: dict[int, Value] = {}

    def emit(self, positions: range, results: list[int]) -> None:
        """`positions` are those of its instructions, and `results` the addresses that its caller reads."""
        for is_unrolled, group in groupby(positions, lambda n: _is_unrolled(self.executable, n)):
            run = list(group)
            if is_unrolled:
                for position in run:
                    self._unroll(position)
            else:
                self._interpret(run[0], len(run))
        for address, value in self.unstored.items():
            if address & 7 != SCRATCH or address in results:
                self._pointer(address).store(0, value)
        self.code.builder.ret(_INT(0))

    def _pointer(self, address: int) -> Pointer:
        segment = address & 7
        if segment not in self.segments:
            self.segments[segment] = Table(self.code, self.arguments[3]).pointer(segment)
        return self.segments[segment] + (address >> 3)

    def _value(self, address: int) -> Value:
        if address not in self.values:
            self.values[address] = self._pointer(address).load()
        return self.values[address]

    def _unroll(self, position: int) -> None:
        tables = self.executable.tables
        opcode, size, out, *operands = tables["instructions"][position].tolist()
        if INSTRUCTIONS[opcode] == "sum":
            bounds = _sum_bounds(self.executable, position)
            terms = [
                list(map(self._value, tables["routes"][bounds[n] : bounds[n + 1]].tolist()))
                for n in range(size)
            ]
            results = [sum(each[1:], each[0]) if each else self.code.constant(-0.0) for each in terms]
        else:
            formula, arity = formula_of(INSTRUCTIONS[opcode])
            results = [
                formula(*(self._value(address + n * self.stride) for address in operands[:arity]))
                for n in range(size // self.code.lanes)
            ]
        for n, value in enumerate(results):
            self.values[out + n * self.stride] = self.unstored[out + n * self.stride] = value

    def _interpret(self, position: int, count: int) -> None:
        """Call the interpreter, which finds its operands in memory, and leaves no value in a register."""
        for address, value in self.unstored.items():
            self._pointer(address).store(0, value)
        self.values, self.unstored = {}, {}
        builder, (program, _, _, segments) = self.code.builder, self.arguments
        first = self.executable.tables["instructions"].ctypes.data + 8 * WORDS * position
        interpreter = builder.inttoptr(_INT(self.executable.interpreter), _SIGNATURE.as_pointer())
        builder.call(interpreter, [program, _INT(first), _INT(count), segments])
