"""Translates a recording into a program: instructions, and where each number that they read comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnode.ode.fused.builder import Builder, MixesRows, Unfusable
from nnode.ode.fused.layout import Layout
from nnode.ode.fused.recording import INDEXING, READS, Recording, Slot, name_of, play
from nnode.ode.fused.rules import MOVES, rule_for
from nnode.ode.native.vectors import VECTOR_BYTES
from nnode.ode.problem import address

_MOST_COUPLED = 2048
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "__eq__"}


def most_weight_bytes(rows: int) -> int:
    """Weights past 1 MiB leave a core's own cache, and torch's products on many rows are then faster.

    Not so on AMD's processors, where MKL reaches half the speed of these kernels.
    """
    return 2**22 if rows <= 32 or llvm.get_host_cpu_name().startswith("znver") else 2**20


@dataclass(eq=False)
class Program:
    layout: Layout
    """With the program's own fields filled in."""
    arrays: dict[str, np.ndarray]
    """What the layout points to."""
    dtype: torch.dtype
    sizes: list[int]
    """Of the captured tensors, and then of the numbers and literals together."""
    literals: list[float]
    timed: bool
    cost: int
    """Roughly, the vector operations in one evaluation of a tile."""
    steps: dict[Any, int] = field(default_factory=dict)
    """By scheme, in the last solve. It sizes the next tape, and changes no result."""


class _Translation:
    def __init__(
        self, recording: Recording, rows: int, claims: bool, inputs: int, moving: bool = True
    ) -> None:
        t, y, *rest = recording.values[:inputs]
        self.recording, self.dtype = recording, y.dtype
        self.sizes = [x.numel() for x in recording.captured]
        learned = np.repeat(
            [*(x.requires_grad for x in recording.captured), False], [*self.sizes, len(recording.numbers)]
        )
        width = VECTOR_BYTES // y.dtype.itemsize
        self.builder = b = Builder(rows, width if rows > 2 else 1, width, learned.astype(bool), claims)
        self.state, self.time = b.registers(y.numel() // rows, moving), b.registers(1, False)
        self.input = b.registers(rest[0].numel() // rows if rest else 0, True)
        times = b.codes(self.time, shared=rows > 1 and not t.ndim)
        self.arguments = [torch.from_numpy(times).expand(t.numel(), 1).reshape(t.shape).clone()]
        self.arguments += [
            torch.from_numpy(b.codes(x)).view(like.shape)
            for x, like in zip((self.state, self.input), (y, *rest), strict=False)
        ]
        places = (-1 - torch.arange(len(learned))).split([*self.sizes, len(recording.numbers)])
        captured = [codes.view(x.shape) for codes, x in zip(places, recording.captured, strict=False)]
        self.values = [codes.clone() for codes in self.arguments]
        self.tables = self.values, captured, places[-1].unbind()

    def _apply(self, func: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        name, b = name_of(func), self.builder
        rule, in_place = rule_for(name)
        in_place = keywords.pop("inplace", False) or in_place
        if name in READS:
            raise Unfusable(f"it reads a tensor's value into Python ({name}), as a branch on t or y does")
        if name in ("requires_grad_", "grad", "backward"):
            raise Unfusable("it calls autograd")
        if (rule is None and name not in MOVES) or keywords.get("out") is not None:
            raise Unfusable(f"the fused executor has no {name}")
        if isinstance(func, type(Tensor.where)) and name == "where":
            args[:2] = args[1], args[0]
        try:
            result = func(*args, **keywords) if rule is None else rule(b, *args, **keywords)
            result = args[0].copy_(result) if in_place else result
        except (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError) as error:
            raise Unfusable(f"the fused executor has no {name} with these arguments") from error
        codes = [x for x in tree_leaves(result) if x is not None]
        for x, real in zip(codes, self.recording.values[len(self.values) :], strict=False):
            if real.dtype not in (self.dtype, torch.bool):
                raise Unfusable(f"{name} gives {real.dtype}, and the state is {self.dtype}")
            if not isinstance(x, Tensor) or x.shape != real.shape or x.dtype != torch.int64:
                raise Unfusable(f"the fused executor has no {name} with these arguments")
            if real.dtype == torch.bool and rule and name not in _COMPARISONS:
                return result.copy_(b.apply("ne", x, 0)) if in_place else b.apply("ne", x, 0)
        return result

    def _check_indices(self) -> None:
        for func, args, keywords in self.recording.calls:
            indices = args[1:2] if name_of(func) == "__setitem__" else (args[1:], keywords)
            if name_of(func) in INDEXING and any(type(x) is Slot for x in tree_leaves(indices)):
                raise Unfusable("it indexes with a value that depends on t or y; torch.where fuses")

    def program(self, groups: Sequence[int]) -> Program:
        b, recording = self.builder, self.recording
        self._check_indices()
        results = play(recording.calls, recording.results, self.tables, self._apply)
        if not all(map(torch.equal, self.arguments, self.values)):
            raise Unfusable("it changes its arguments in place")
        slope_at, *level_at = (b.operand(b.by_row(result))[0] for result in results)
        # Whole vectors are read, so a read may run past the last register.
        b.registers(b.width, False)
        static_index = np.array(b.static_index + [b.zero] * b.width)
        learned = np.where(b.learned[np.minimum(static_index, b.zero)], static_index, -1)
        arrays = {
            "program": b.instructions,
            "routes": b.routes,
            "groups": np.cumsum(groups),
            "weight_index": np.concatenate([[], *b.weight_index]),
            "static_index": static_index,
            "own_index": np.transpose([index for _, index in b.own]),
            "own_at": [register * b.lanes for register, _ in b.own],
            "gradient_index": np.concatenate([learned.repeat(b.lanes), *b.gradient_index]),
        }
        tables = {name: np.ascontiguousarray(values, np.int64) for name, values in arrays.items()}
        if len(tables["weight_index"]) * self.dtype.itemsize > 2 * most_weight_bytes(b.rows):
            raise Unfusable("it is so wide that torch is faster")
        layout = Layout(
            **{name: address(table) for name, table in tables.items()},
            itemsize=self.dtype.itemsize,
            width=b.width,
            lanes=b.lanes,
            rows=b.rows,
            size=len(self.state),
            channels=len(self.input),
            block=int(self.time[0]) * b.lanes,
            length=len(b.instructions),
            frame=len(b.live) * b.lanes,
            statics=len(static_index) * b.lanes,
            time_at=int(self.time[0]) * b.lanes,
            input_at=int(self.input[0]) * b.lanes if len(self.input) else 0,
            slope_at=slope_at,
            level_at=level_at[0] if level_at else 0,
            group_count=len(groups),
            weight_count=len(tables["weight_index"]),
            own_count=len(b.own),
            gradient_count=len(tables["gradient_index"]),
        )
        sizes = [*self.sizes, len(recording.numbers) + len(b.literals)]
        cost = (b.products + 8 * len(b.live)) * b.lanes // b.width + 100
        return Program(layout, tables, self.dtype, sizes, b.literals, self.time[0] in b.read, cost)


def translate(
    recording: Recording,
    inputs: int,
    rows: int,
    groups: Sequence[tuple[int, int]],
    separable: bool,
    moving: bool = True,
) -> Program:
    """Each row gets a lane if the field keeps them apart. If not, the whole state may be one row.

    `groups` is a packing's, and `separable` says that the caller needs the rows apart. Unless it is
    `moving`, the state gets no gradient.
    """
    if any(x.layout != torch.strided or x.is_complex() for x in recording.captured):
        raise Unfusable("it uses a sparse or complex tensor")
    widths = [width for count, width in groups for _ in range(count)]
    y = recording.values[1]
    try:
        return _Translation(recording, rows, True, inputs, moving).program(widths)
    except MixesRows:
        try:
            return _Translation(recording, rows, False, inputs).program(widths)
        except Unfusable:
            if separable or y.numel() > _MOST_COUPLED:
                raise MixesRows from None
    return _Translation(recording, 1, False, inputs).program(widths * rows)
