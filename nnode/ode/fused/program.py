"""Translates a recording into a program: instructions, and where each number that they read comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnode.ode.fused.builder import BATCH_TOTAL, Builder, MixesRows, Unfusable
from nnode.ode.fused.layout import Layout
from nnode.ode.fused.lookups import look_up
from nnode.ode.fused.pullback import pull_back
from nnode.ode.fused.recording import INDEXING, READS, VALUE, Recording, Slot, name_of, play
from nnode.ode.fused.rules import CASTS, MOVES, rule_for
from nnode.ode.native.vectors import VECTOR_BYTES
from nnode.ode.packing import members
from nnode.ode.problem import address

DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}
_MOST_COUPLED = 2048
_INTEGERS = (torch.int64, torch.int32)
_EXACT = {
    "add",
    "sub",
    "__radd__",
    "__rsub__",
    "mul",
    "sum",
    "clamp",
    "clip",
    "where",
    "searchsorted",
    "bucketize",
}
"""Reals stand in for integers in these."""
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
        self.untouched = [(x.view(x.shape), x.clone()) for x in self.values]
        """Codes that must still equal their copy at the end."""
        wrt = tree_leaves([args[1:] for func, args, _ in recording.calls if func is torch.autograd.grad])
        self.sources = {x.index for x in wrt if type(x) is Slot and x.kind == VALUE}
        self.marked: set[int] = set()
        self.totals: dict[int, Tensor] = {}
        self.tables = self.values, captured, places[-1].unbind()

    def _real(self, codes: Any) -> Tensor | None:
        """The recorded value that a tensor of codes stands for."""
        return next(
            (real for x, real in zip(self.values, self.recording.values, strict=False) if x is codes), None
        )

    def _gradients(self, outputs: Any, inputs: Any, **keywords: Any) -> list[Tensor]:
        b, outputs, seeds = self.builder, members(outputs), keywords.get("grad_outputs")
        if keywords.get("is_grads_batched") or not all(id(x) in self.marked for x in inputs):
            raise Unfusable("it calls autograd for a weight, or for a batch of gradients")
        if keywords.get("allow_unused") and any(
            x is None for result in self.recording.returned if type(result) is tuple for x in result
        ):
            raise Unfusable("it asks autograd for a gradient that does not exist")
        summands = [self.totals.get(id(x), x) for x in outputs]
        found = pull_back(b, summands, [None] * len(outputs) if seeds is None else members(seeds), inputs)
        return found if keywords.get("create_graph") else [b.apply("detach", x) for x in found]

    def _mark(self, first: int, results: Sequence[Tensor]) -> None:
        """Gives what autograd differentiates by registers of its own, so other uses of it do not count."""
        for index, codes in enumerate(results, first):
            if index in self.sources and id(codes) not in self.marked:
                codes.data = self.builder.apply("mul", codes, 1)
                self.untouched.append((codes, codes.clone()))
                self.marked.add(id(codes))

    def _refuse_computed_bounds(self, name: str, args: list[Any], keywords: dict[str, Any]) -> None:
        """Torch would take their codes for their values."""
        leaves = tree_leaves((args[1:], keywords))
        bounds = [x for each in leaves if type(each) is slice for x in (each.start, each.stop, each.step)]
        for real in map(self._real, bounds if name in INDEXING else leaves):
            if real is not None and real.dtype in _INTEGERS:
                raise Unfusable("it slices by a value that depends on t or y; an index fuses")

    def _call(self, name: str, func: Any, rule: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:
            return self._gradients(*args, **keywords)
        if name == "requires_grad_":
            return args[0]
        if rule is None or name == "__setitem__":
            self._refuse_computed_bounds(name, args, keywords)
        if name in INDEXING:
            index = args[1] if len(args) > 1 and type(args[1]) is tuple else tuple(args[1:2])
            others = () if name == "__setitem__" else tree_leaves((args[2:], keywords))
            computed = [self._real(x) for x in (*index, *others)]
            if places := [place for place, real in enumerate(computed) if real is not None]:
                if name != "__getitem__" or computed[places[0]].dtype not in _INTEGERS:  # type: ignore[union-attr]
                    raise Unfusable(
                        "it masks or gathers by a value that depends on t or y; torch.where fuses"
                    )
                return look_up(self.builder, args[0], index, places[0])
        if (rule is None and name not in MOVES) or keywords.get("out") is not None:
            raise Unfusable(f"the fused executor has no {name}")
        if isinstance(func, type(Tensor.where)) and name == "where":
            args[:2] = args[1], args[0]
        try:
            return func(*args, **keywords) if rule is None else rule(self.builder, *args, **keywords)
        except MixesRows:
            if not (self.sources and name == "sum" and len(args) == 1 and not keywords):
                raise
            total = torch.tensor(BATCH_TOTAL)
            self.totals[id(total)] = args[0]
            return total

    def _apply(self, func: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        name, b = name_of(func), self.builder
        rule, in_place = rule_for(name)
        in_place = (keywords.pop("inplace", False) or in_place) and name != "requires_grad_"
        if name in READS:
            raise Unfusable(f"it reads a tensor's value into Python ({name}), as a branch on t or y does")
        try:
            result = self._call(name, func, rule, args, keywords)
            result = args[0].copy_(result) if in_place else result
        except (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError) as error:
            raise Unfusable(f"the fused executor has no {name} with these arguments") from error
        codes = [x for x in tree_leaves(result) if x is not None]
        for x, real in zip(codes, self.recording.values[len(self.values) :], strict=False):
            whole = real.dtype in _INTEGERS and (rule is None or name in _EXACT or name in CASTS)
            if real.dtype not in (self.dtype, torch.bool) and not whole:
                raise Unfusable(f"{name} gives {real.dtype}, and the state is {self.dtype}")
            if not isinstance(x, Tensor) or x.shape != real.shape or x.dtype != torch.int64:
                raise Unfusable(f"the fused executor has no {name} with these arguments")
            if whole and name in CASTS:
                return b.apply("trunc", x)
            if real.dtype == torch.bool and rule and name not in _COMPARISONS:
                return result.copy_(b.apply("ne", x, 0)) if in_place else b.apply("ne", x, 0)
        self._mark(len(self.values), codes)
        if name in ("detach", "data"):
            # In torch the two share their memory, and here they do not.
            self.untouched += [(x.view(x.shape), x.clone()) for x in (args[0], result)]
        return result

    def program(self, groups: Sequence[int]) -> Program:
        b, recording = self.builder, self.recording
        self._mark(0, self.values)
        results = play(recording.calls, recording.results, self.tables, self._apply)
        if not all(torch.equal(*pair) for pair in self.untouched):
            raise Unfusable("it changes an argument, or a detached value, in place")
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
        except MixesRows:
            if separable or y.numel() > _MOST_COUPLED:
                raise
    return _Translation(recording, 1, False, inputs).program(widths * rows)
