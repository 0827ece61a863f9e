"""Runs the steps of a signature on `Symbolic` tensors, which adds them to a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.ir.graph import Ids
from nnode.compiler.tracing.aten import Trace
from nnode.compiler.tracing.signature import Captured, Indices, Number, Signature, Step, Window
from nnode.compiler.transfer import HOST
from nnode.compiler.translation.rules import DECOMPOSED, EXACT_ON_INTEGERS, FILLS, MOVES, RULES
from nnode.compiler.translation.symbolic import MAX_CODES, Builder, Symbolic

_INTEGERS = (torch.int64, torch.int32)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "searchsorted", "bucketize")
_READS_BY_POSITION = ("index", "index_select", "gather", "take", "embedding")
_RULE_ERRORS = (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError)
"""What a rule raises when an overload gives it arguments that it was not written for."""


class Translator:
    """Translates one signature.

    Args:
        builder: Adds to the graph.
        signature: The traced call.
        dtype: That of the program, float32 or float64.
        arguments: The codes of the call's arguments, or None for one of another dtype.
        captured, numbers: The codes of its captured tensors and of its Python numbers.
        is_branch: Whether the graph holds other branches of the function too. Default False.
        widens: Whether float32 arithmetic is done in the program's float64, without rounding. Default False.

    Attributes:
        guards: For each value that the call read into Python, numbers that are all 1 while it is the same.
    """

    def __init__(
        self,
        builder: Builder,
        signature: Signature,
        dtype: torch.dtype,
        arguments: Sequence[Tensor | None],
        captured: Sequence[Tensor],
        numbers: Sequence[Tensor],
        is_branch: bool = False,
        widens: bool = False,
    ) -> None:
        if sum(signature.storage_sizes) > 8 * MAX_CODES:
            raise Unsupported("its tensors are so large that torch is as fast")
        self.builder = builder
        self.dtype = dtype
        self.captured = captured
        self.numbers = numbers
        self.storages = [torch.zeros(size, dtype=torch.int64) for size in signature.storage_sizes]
        self.storage_dtypes: dict[int, torch.dtype] = {}
        self.guards: list[Ids] = []
        self.is_branch, self.widens = is_branch, widens
        self._unanimous: dict[int, tuple[bool, Symbolic]] = {}
        """By storage, for `any` and `all` over a whole tensor: the result that needs every number to agree,
        and which numbers do."""
        for window, codes in zip(signature.arguments, arguments, strict=True):
            failure = Unsupported(f"it computes with {window.dtype} beside {dtype}")
            self._write(window, torch.tensor(builder.failed(failure)) if codes is None else codes)
        for step in signature.steps:
            self._run(step)

    def _window(self, window: Window) -> Tensor:
        if self.storage_dtypes.setdefault(window.storage, window.dtype) != window.dtype:
            raise Unsupported("it views a tensor as another dtype")
        return self.storages[window.storage].as_strided(window.shape, window.strides, window.offset)

    def _write(self, window: Window, codes: Tensor) -> None:
        self._window(window).copy_(codes.clone())  # the codes may be a view of the same storage

    def read(self, item: Any) -> Any:
        """An argument of a step, or a result of the signature, with `Symbolic` tensors in it."""
        if isinstance(item, Window | Captured):
            codes = self._window(item) if isinstance(item, Window) else self._captured(item)
            return Symbolic(self.builder, codes if item.has_gradient else self.builder.detach(codes))
        if isinstance(item, Number):
            return Symbolic(self.builder, self.numbers[item.position])
        if isinstance(item, Indices):
            return item.tensor()
        return [self.read(each) for each in item] if isinstance(item, tuple) else item

    def _captured(self, item: Captured) -> Tensor:
        codes = self.captured[item.position]
        for op, arguments, keywords, index in item.views:
            name = op.overloadpacket.__name__
            if name == "as_strided" or op is torch.ops.aten.view.dtype:
                raise Unsupported("it views a captured tensor by its memory")
            # The codes need not have the strides of the real tensor, so a view of them may not exist.
            result = (
                codes.reshape(*arguments[:1])
                if name in ("view", "_reshape_alias")
                else op(codes, *arguments, **dict(keywords))
            )
            codes = result if isinstance(result, Tensor) else result[index]
        return codes

    def _run(self, step: Step) -> None:
        name = step.op.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        if name == "_local_scalar_dense":
            self._guard(step)
            return
        if not any(step.results):
            if name not in ("_linalg_check_errors", "is_same_size"):
                raise Unsupported(f"the compiler has no {name}")
            return
        self._refuse_hidden_writes(step)
        try:
            results = self._results(name, step)
        except Unsupported as error:
            results = [error] * len(step.results)
        except _RULE_ERRORS:
            results = [Unsupported(f"the compiler has no {name} with these arguments")] * len(step.results)
        for window, result in zip(step.results, results, strict=True):
            if window is not None:
                failure = Unsupported(f"it uses a second result of {name}") if result is None else result
                is_failure = isinstance(failure, Unsupported)
                self._write(
                    window, torch.tensor(self.builder.failed(failure)) if is_failure else result.codes
                )

    def _refuse_hidden_writes(self, step: Step) -> None:
        """Under `no_grad` or through `.data`, a write changes a value but not what autograd takes it for."""
        for position, name in internals.written_arguments(step.op):
            target = step.arguments[position] if position < len(step.arguments) else dict(step.keywords)[name]
            if not isinstance(target, Window):
                raise Unsupported("it changes several tensors in place at once")
            if not target.has_gradient and self.builder.has_gradient(self.storages[target.storage]):
                raise Unsupported("it changes a value in place, and hides that from autograd")

    def _results(self, name: str, step: Step) -> list[Any]:
        arguments = self.read(step.arguments)
        keywords = {key: self.read(item) for key, item in step.keywords if key != "out"}
        windows: list[Any] = [x for x in step.results if x is not None]
        if name in FILLS:
            source = (
                step.arguments[min(1, len(step.arguments) - 1)]
                if name in ("copy", "fill")
                else step.arguments[0]
            )
            value = self.builder.lift(FILLS[name](*arguments))
            return [
                self._converted(
                    value,
                    getattr(source, "dtype", None) if name in ("copy", "_to_copy") else None,
                    windows[0].dtype,
                )
            ]
        if name in MOVES:
            codes = internals.tree_map_only(Symbolic, lambda x: x.codes, arguments)
            moved = codes[0] if name == "lift_fresh" else getattr(torch.ops.aten, name)(*codes, **keywords)
            return [Symbolic(self.builder, x) for x in ([moved] if isinstance(moved, Tensor) else moved)]
        if name in DECOMPOSED:
            return self._decomposed(step)
        if name not in RULES:
            raise Unsupported(f"the compiler has no {name}")
        self._check_dtypes(name, step, windows[0].dtype)
        if name in _COMPARISONS and self._common_dtype(step) == torch.float32 != self.dtype:
            arguments[:2] = [self.builder.apply("round_to_float32", x) for x in arguments[:2]]
        if name in ("any", "all") and not windows[0].shape:
            agreeing = arguments[0].eq(0) if name == "any" else arguments[0].ne(0)
            self._unanimous[windows[0].storage] = name == "all", agreeing
        overload = step.op.name().partition(".")[2]
        found = RULES.get(f"{name}.{overload}", RULES[name])(*arguments, **keywords)
        results = list(found) if isinstance(found, tuple) else [found]
        exact = name in _COMPARISONS or name in _READS_BY_POSITION
        pairs = zip(results, step.results, strict=True)
        return [
            x if exact or x is None or window is None else self._rounded(x, window.dtype)
            for x, window in pairs
        ]

    def _common_dtype(self, step: Step) -> torch.dtype:
        """The dtype in which torch compares the first two arguments."""
        stand_ins: list[Any] = [
            torch.empty([1] * len(x.shape), dtype=x.dtype)
            if isinstance(x, Window | Captured)
            else 0.0
            if isinstance(x, Number)
            else x
            for x in step.arguments[:2]
        ]
        return torch.result_type(*stand_ins)

    def _holds(self, dtype: torch.dtype) -> bool:
        return dtype in (self.dtype, torch.float32, torch.bool, *_INTEGERS)

    def _check_dtypes(self, name: str, step: Step, result: torch.dtype) -> None:
        """Refuse what the program's one dtype cannot compute as torch does."""
        working = self._common_dtype(step) if name in _COMPARISONS else result
        inexact = result in _INTEGERS and name not in (
            *EXACT_ON_INTEGERS,
            *_READS_BY_POSITION,
            "argmin",
            "argmax",
        )
        if not self._holds(working) or inexact:
            raise Unsupported(f"it computes {name} in {working}, beside {self.dtype}")
        index = step.arguments[1] if name == "index" else ()
        if any(isinstance(x, Window) and x.dtype == torch.bool for x in index):
            raise Unsupported("it masks by a value that depends on its arguments; torch.where compiles")

    def _rounded(self, x: Symbolic, dtype: torch.dtype) -> Symbolic:
        if dtype == torch.bool:
            return x.ne(0)
        return x.op("round_to_float32") if dtype == torch.float32 != self.dtype and not self.widens else x

    def _converted(self, x: Symbolic, source: torch.dtype | None, target: torch.dtype) -> Symbolic:
        """`source` is None for a Python number."""
        if not self._holds(target):
            raise Unsupported(f"it computes with {target} beside {self.dtype}")
        if source in (target, torch.bool):
            return x
        return x.op("trunc") if target in _INTEGERS else self._rounded(x, target)

    def _decomposed(self, step: Step) -> list[Any]:
        """Trace torch's definition of the op on stand-ins, and translate that."""
        given = [
            x for x in (*step.arguments, *dict(step.keywords).values()) if isinstance(x, Window | Captured)
        ]
        stand_ins = [torch.ones(x.shape, dtype=x.dtype) for x in given]
        functional = getattr(
            getattr(torch.ops.aten, step.op.overloadpacket.__name__.removesuffix("_")),
            step.op.name().partition(".")[2] or "default",
        )
        definition = internals.decomposition(functional)
        wanted: list[bool] = []

        def call(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)

            def real(x: Any) -> Any:
                return (
                    next(remaining)
                    if isinstance(x, Window | Captured)
                    else list(x)
                    if type(x) is tuple
                    else x
                )

            keywords = {key: HOST if key == "device" else real(x) for key, x in step.keywords}
            found = definition(*map(real, step.arguments), **keywords)  # type: ignore[misc]
            parts = [found] if isinstance(found, Tensor) else found
            wanted.extend(x is not None for x in parts)
            return [x for x in parts if x is not None]

        with torch.enable_grad():
            trace = Trace(call, [x.requires_grad_(x.is_floating_point()) for x in stand_ins])
        literals = [
            torch.tensor([int(self.builder.lift(n).codes) for n in x.reshape(-1).tolist()]).view(x.shape)
            for x in trace.captured
        ]
        numbers = [self.builder.lift(n).codes for n in trace.numbers]
        codes = [self.read(x).codes for x in given]
        inner = Translator(
            self.builder, trace.signature, self.dtype, codes, literals, numbers, widens=self.widens
        )
        results = iter(inner.read(trace.signature.results))
        return [next(results) if present else None for present in wanted]

    def _guard(self, step: Step) -> None:
        """The call read a number into Python, so the rest of the trace holds only while that is the same."""
        source = step.arguments[0]
        if not isinstance(source, Window) or step.value is None:
            raise Unsupported("it reads a tensor's value into Python, as item() and math.sin(t) do")
        value = self.read(source)
        if self.builder.is_failed(value.codes) and source.storage in self._unanimous:
            # `y.isnan().any()` mixes the rows, but that it is false can be checked row by row.
            expected, agreeing = self._unanimous[source.storage]
            if step.value != expected:
                raise MixesRows
            self.guards.append(self.builder.ids_by_row(agreeing.codes)[0])
        else:
            self.guards.append(self.builder.row_ids(value.eq(step.value).codes))
        if self.is_branch:
            self.builder.branch_mask = self.holds()

    def holds(self) -> Ids:
        """One number, which is 1 if all guards so far hold, and else 0."""
        graph = self.builder.graph
        ids = np.concatenate([np.zeros(0, int), *self.guards])
        count = graph.constant(np.array([[graph.literal(len(ids))]]))
        return graph.elementwise("eq", graph.sum(ids, np.array([0, len(ids)])), count)
