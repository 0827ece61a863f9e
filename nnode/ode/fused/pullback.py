"""`torch.autograd.grad` within a field, written out as further instructions of its program.

The derivatives are those of the op table, so the reverse sweep differentiates them in turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.fused.builder import Builder, MixesRows
from nnode.ode.fused.ops import OPS


def _operator(name: str, reflected: bool = False) -> Any:
    return lambda self, other: self.named(name, *((other, self) if reflected else (self, other)))


class _Symbol:
    """Codes with the operators of a vector, so that a derivative of the table adds instructions."""

    def __init__(self, builder: Builder, codes: Tensor) -> None:
        self.builder, self.codes = builder, codes

    def named(self, name: str, *operands: Any) -> "_Symbol":
        return _Symbol(self.builder, self.builder.apply(name, *(getattr(x, "codes", x) for x in operands)))

    def compare(self, name: str, other: Any) -> "_Symbol":
        return self.named(name, self, other)

    def select(self, yes: Any, no: Any) -> "_Symbol":
        return self.named("where", self, yes, no)

    def __neg__(self) -> "_Symbol":
        return self.named("neg", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = __and__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))


class _Sweep:
    """Works on matrices of codes [rows, count], each of whose columns is one register."""

    def __init__(self, builder: Builder, sources: Sequence[Tensor]) -> None:
        self.b, self.trace = builder, list(builder.trace)
        self.terms: dict[int, list[np.ndarray]] = defaultdict(list)
        self.moving = {register for x in sources for register in self._registers(x.numpy().ravel())}
        for _, operands, out, _ in self.trace:
            if any(map(self._moves, operands)):
                self.moving.update(out.tolist())

    def _registers(self, codes: np.ndarray) -> list[int]:
        return (codes // (self.b.rows + 1)).tolist()

    def _moves(self, matrix: np.ndarray) -> bool:
        return not self.moving.isdisjoint(self._registers(matrix[0]))

    def add(self, matrix: np.ndarray, cotangent: Any) -> None:
        for register, column in zip(self._registers(matrix[0]), np.asarray(cotangent).T, strict=True):
            if register in self.moving:
                self.terms[register].append(column)

    def cotangent(self, registers: Sequence[int]) -> Tensor:
        lists = [self.terms[register] for register in registers]
        most, zero = max(1, *map(len, lists)), np.full(self.b.rows, int(self.b.lift(0)))
        padded = torch.from_numpy(np.array([each + [zero] * (most - len(each)) for each in lists]))
        return padded[:, 0].T if most == 1 else self.b.total(padded.permute(2, 0, 1))

    def run(self) -> None:
        b = self.b
        for name, operands, out, weight in reversed(self.trace):
            if not any(self.terms.get(register) for register in out.tolist()):
                continue
            g = self.cotangent(out.tolist())
            if name == "total":
                self.add(operands[0], g.repeat_interleave(operands[0].shape[1] // len(out), 1))
            elif name == "linear":
                self.add(operands[1], g)
                if self._moves(operands[0]):
                    self.add(operands[0], b.linear(g, weight.T))
            else:
                values = [_Symbol(b, torch.from_numpy(x)) for x in (b.codes(out), *operands)]
                for operand, slope in zip(operands, OPS[name][1:], strict=True):
                    if slope and self._moves(operand):
                        factor = slope(*values)
                        self.add(
                            operand,
                            g if type(factor) is int and factor == 1 else (_Symbol(b, g) * factor).codes,
                        )


def pull_back(b: Builder, outputs: Sequence[Tensor], seeds: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
    """The gradient of Σ seeds·outputs by each input, which must have registers of its own."""
    if any((x % (b.rows + 1) == b.rows).any() for x in inputs):
        raise MixesRows
    sweep = _Sweep(b, inputs)
    for output, seed in zip(outputs, seeds, strict=True):
        sweep.add(*b.arranged(output, 1 if seed is None else seed)[0])
    sweep.run()
    gradients = []
    for x in inputs:
        registers, columns = (x // (b.rows + 1)).unique(return_inverse=True)
        gradients.append(sweep.cotangent(registers.tolist())[x % (b.rows + 1), columns])
    return gradients
