"""Traces one call at torch's dispatcher, where every op appears, whoever asked for it.

Ops that do not depend on the arguments are left to torch, so they may be anything, and their results are
*captured*. The others make up the `Signature`, from which a program is translated.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import Unsupported
from nnode.compiler.tracing.calls import name_of
from nnode.compiler.tracing.dispatcher import (
    Abort,
    Dispatcher,
    Op,
    Seen,
    TracedCall,
    active,
    is_view_op,
    op_name,
)
from nnode.compiler.tracing.signature import Captured, Indices, Number, Signature, Step, Window

aten = torch.ops.aten

_NUMBERS_ARE_DATA = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne", "fill", "full"}
_NUMBERS_ARE_DATA |= {
    "full_like",
    "new_full",
    "scalar_tensor",
    "masked_fill",
    "clamp",
    "clamp_min",
    "clamp_max",
}
"""A float argument of these ops is a constant of the program, so a new value needs no new program."""
_INDEX_ARGUMENT = {
    "index": 1,
    "index_put": 1,
    "_index_put_impl": 1,
    "index_select": 2,
    "gather": 2,
    "take": 1,
}
_INDEX_ARGUMENT |= dict.fromkeys(("index_add", "index_copy", "index_fill", "scatter", "scatter_add"), 2)
"""A captured tensor in this position decides where numbers go, so its values are part of the signature."""
_SCALAR_READS = ("item", "__bool__", "__int__", "__float__", "__index__", "is_nonzero")
"""The reads that reach the dispatcher."""


class Trace:
    """Calls `function(*arguments)`, or raises `Unsupported`. Either way it has no side effect.

    Args:
        function: Returns a sequence of tensors.
        arguments: Tensors that share no memory. Those that require a gradient are differentiated by.
        variables: Captured tensors that will change between uses of the program, such as weights in training.
            Ops on these alone are translated too, and nothing may read them into Python. Default none.

    Attributes:
        call: The same call, as Python sees it.
        signature: What is to be translated.
        captured, numbers: The values of the signature's `Captured` and `Number`.
        indices: The captured tensors whose values are in the signature.
        counters: (tensor, amount) for each captured tensor that the call only added a number to.
        values: (window, tensor) for the tensors that the translated ops made.
        is_determined: Whether the signature and numbers follow from `Call.key` and `indices`.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Tensor],
        variables: Sequence[Tensor] = (),
    ) -> None:
        self._dispatcher = dispatcher = Dispatcher(arguments, variables)
        self._variables = {internals.storage_id(x) for x in variables}
        self.counters, token = dispatcher.counters, active.set(dispatcher)
        try:
            with suppress(Abort), dispatcher:
                self.call = TracedCall(dispatcher, function, arguments)
            if dispatcher.refusal:
                raise dispatcher.refusal
            self._refuse_custom_gradients()
            self._build(arguments, self._dependent_ops(arguments))
        except Exception as error:
            if dispatcher.refusal:  # TorchScript turns the abort into an error of its own
                raise dispatcher.refusal from None
            raise (
                error if isinstance(error, Unsupported) else Unsupported(f"tracing it raised {error!r}")
            ) from None
        finally:
            active.reset(token)
            for tensor, amount in self.counters:
                tensor.sub_(amount)

    def _refuse_custom_gradients(self) -> None:
        """A custom backward changes no op of the forward pass, so look for one in the call's graph."""
        nodes = [x.grad_fn for x in (*self.call.results, *self.call.tensors[len(self.call.arguments) :])]
        seen = set()
        for node in nodes:
            if node and node not in seen and self.call.first_node <= internals.sequence_number(node):
                seen.add(node)
                if internals.is_custom_function(node):
                    raise Unsupported("it has a custom autograd function, or a backward hook")
                nodes += [parent for parent, _ in node.next_functions]

    def _dependent_ops(self, arguments: Sequence[Tensor]) -> list[Op]:
        """The ops that must be translated. It leaves the storages that they compute in `_dynamic`.

        Those are the ops that read such a storage or a variable, and all others within the same torch
        function, since no later guard would see their results. A storage that is written after one of them
        used it counts too, with all that went into it.
        """
        ops = [
            op
            for op in self._dispatcher.ops
            if op.written or not is_view_op(op.op) or op.op is aten.lift_fresh.default
        ]
        dynamic = {internals.storage_id(x) for x in arguments}
        calls = set()
        chosen: dict[int, Op] = {}
        while True:
            count, used = len(chosen) + len(dynamic), set()
            for index, op in enumerate(ops):
                touched = {x.storage for x in (*op.inputs, *op.results) if x}
                rewrites = any(x.storage in used for x in op.written)
                if rewrites or op.call in calls or touched & dynamic or touched & self._variables:
                    chosen[index] = op
                    used |= touched
                    dynamic |= {x.storage for x in op.results if x and x.storage in self._dispatcher.made}
                    calls |= {op.call} - {None}
            if count == len(chosen) + len(dynamic):
                self._dynamic = dynamic
                return [chosen[index] for index in sorted(chosen)]

    def _build(self, arguments: Sequence[Tensor], ops: list[Op]) -> None:
        dispatcher, call = self._dispatcher, self.call
        reads = [(name, x) for name, x in call.read if name not in _SCALAR_READS] + [
            ("a list", x) for x in dispatcher.reads
        ]
        for name, tensor in reads:
            if dispatcher.see(tensor).storage in self._dynamic | self._variables:
                raise Unsupported(f"it reads a tensor's values into Python, with {name}")
        counted = {internals.storage_id(tensor) for tensor, _ in self.counters}
        uses = [x for op in dispatcher.ops for x in op.inputs] + [dispatcher.see(x) for _, x in reads]
        if sum(x.storage in counted for x in uses) > len(self.counters):
            raise Unsupported("it depends on a tensor that it changes from call to call")
        self.captured: list[Tensor] = []
        self.literals: set[int] = set()
        self.numbers: list[float] = []
        self.indices: list[Tensor] = []
        written = {x.storage for op in dispatcher.ops for x in op.written}
        self._fixed = dispatcher.literals.keys() - written
        """The storages that hold Python data, as the call gave it."""
        self._captured_index: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._sizes: list[int] = []
        self._views = {
            id(x.tensor): (op, n)
            for op in dispatcher.ops
            for n, x in enumerate(op.results)
            if x and op.op.is_view and x.tensor is not op.inputs[0].tensor
        }
        # The guard sees neither values that are read into Python, nor ops that no torch function ran.
        unseen = [op for op in dispatcher.ops if op.call is None]
        guards = {
            id(op) for op in ops if op.call is not None and name_of(call.records[op.call][0]) in _SCALAR_READS
        }
        hidden_reads = [op for op in dispatcher.ops if op.value is not None and id(op) not in guards]
        self.is_determined = not (unseen or hidden_reads or reads or call.opaque)
        windows = tuple(self._reference(dispatcher.see(x)) for x in arguments)
        steps = tuple(map(self._step, ops))
        results = tuple(self._reference(dispatcher.see(x)) for x in call.results)
        kinds = tuple((tuple(x.shape), x.dtype) for x in self.captured)
        self.signature = Signature(windows, steps, results, tuple(self._sizes), kinds, len(self.numbers))
        # torch's recurrent cells write into parts that `unsafe_split` hides from autograd. The whole then has
        # a gradient that is not that of its value, so only the parts and their uses can be compared.
        split = {id(op.inputs[0].tensor) for op in ops if op_name(op.op).startswith("unsafe_split")}
        made = {id(x.tensor): x.tensor for op in ops for x in op.results if x and id(x.tensor) not in split}
        self.values = [(self._reference(dispatcher.see(x)), x) for x in (*call.results, *made.values())]

    def _step(self, op: Op) -> Step:
        name = op_name(op.op).removesuffix("_")
        arguments = [
            self._encode(x, name, n == _INDEX_ARGUMENT.get(name)) for n, x in enumerate(op.arguments)
        ]
        if op.op is aten.lift_fresh.default:
            literal = self._dispatcher.literals[op.inputs[0].storage]
            arguments = [self._reference(self._dispatcher.see(literal))]
            self.literals.add(id(literal))
        keywords = tuple((key, self._encode(x, name, False)) for key, x in op.keywords.items())
        results = tuple(self._reference(x)._replace(has_gradient=False) if x else None for x in op.results)
        return Step(
            op.op, tuple(arguments), keywords, results, op.value if isinstance(op.value, int) else None
        )

    def _encode(self, item: Any, name: str, is_index: bool) -> Any:
        if isinstance(item, tuple):
            return tuple(self._encode(each, name, is_index) for each in item)
        if (
            isinstance(item, Seen)
            and is_index
            and (item.storage in self._fixed or item.storage not in self._dynamic)
        ):
            x = item.tensor
            if item.storage not in self._fixed:
                self.indices.append(x)
            return Indices(x.cpu().numpy().tobytes(), tuple(x.shape), x.dtype)
        if isinstance(item, Seen):
            return self._reference(item)
        if type(item) is float and name in _NUMBERS_ARE_DATA:
            self.numbers.append(item)
            return Number(len(self.numbers) - 1)
        return item

    def _reference(self, seen: Seen) -> Any:
        x = seen.tensor
        if (
            x.layout != torch.strided
            or x.is_complex()
            or x.is_meta
            or type(x) not in (Tensor, torch.nn.Parameter)
        ):
            raise Unsupported("it uses a tensor that is sparse, complex, of a subclass or without values")
        if seen.storage in self._dynamic:
            if seen.storage not in self._storages:
                self._storages[seen.storage] = len(self._sizes)
                self._sizes.append(x.untyped_storage().nbytes() // x.itemsize)
            return Window(self._storages[seen.storage], *seen.layout, x.dtype, seen.has_gradient)
        views: list[tuple[Any, Any, Any, int]] = []
        has_gradient = seen.has_gradient
        while id(x) in self._views:
            op, n = self._views[id(x)]
            if not op.inputs[0].has_gradient and x.requires_grad and op.op is aten.detach.default:
                break  # autograd's copy of a saved result, which has the graph of the original
            if (
                op.op is aten.detach.default
                and not op.inputs[0].tensor.requires_grad
                and id(x) in self.call.slots
            ):
                break  # under a dispatch mode, a factory such as `torch.ones` hands Python an alias
            views.insert(0, (op.op, op.arguments[1:], tuple(op.keywords.items()), n))
            has_gradient &= op.inputs[0].has_gradient and op.op is not aten.detach.default
            x = op.inputs[0].tensor
        if self._captured_index.setdefault(id(x), len(self.captured)) == len(self.captured):
            self.captured.append(x)
        return Captured(
            self._captured_index[id(x)], tuple(views), seen.layout[0], seen.tensor.dtype, has_gradient
        )
