"""Records the ops of one call at torch's dispatcher, and ends the call before any lasting effect."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.tracing.calls import Call

aten = torch.ops.aten

_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_PRODUCTS: dict[str, Any] = dict.fromkeys(("mm", "matmul", "__matmul__", "__rmatmul__", "mv", "addmm"))
_PRODUCTS |= {"_sparse_mm": torch.mm, "spmm": torch.mm, "_sparse_addmm": torch.addmm}
"""Functions that may take a sparse matrix, and what stands for each if it does not take a dense one."""
_MAX_DENSIFIED = 2**18
"""A sparse matrix with up to so many entries, zeros included, is compiled as a dense one."""
_HOOKS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook", "backward", "__set__")


@dataclass
class Seen:
    """A tensor as it was when an op used or made it."""

    tensor: Tensor
    storage: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int]
    has_gradient: bool


@dataclass
class Op:
    op: Any
    arguments: Any
    keywords: dict[str, Any]
    inputs: list[Seen]
    written: list[Seen]
    results: list[Seen | None]
    value: Any
    call: int | None
    """The index of the torch function that ran it, if one did."""


class Abort(BaseException):
    """Ends the traced call before an op that must not be run for tracing's sake.

    It is no `Exception`, so that handlers in the function let it pass.
    """


def op_name(op: Any) -> str:
    return op.overloadpacket.__name__


def is_view_op(op: Any) -> bool:
    return op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags


class Dispatcher(internals.DispatchMode):
    def __init__(self, arguments: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.call: int | None = None
        self.refusal: Unsupported | None = None
        self.reads: list[Tensor] = []
        self.counters: list[tuple[Tensor, float]] = []
        self.literals: dict[int, Tensor] = {}
        """By storage, the first values of tensors that were made from Python data."""
        self.made = {internals.storage_id(x) for x in arguments}
        self.argument_storages = set(self.made)
        self.true_leaves = {id(x) for x in (*arguments, *leaves)}

    def abort(self, refusal: Unsupported | str) -> None:
        self.refusal = self.refusal or (Unsupported(refusal) if isinstance(refusal, str) else refusal)
        raise Abort

    def see(self, x: Tensor) -> Seen:
        if x.layout != torch.strided or x.is_nested:
            return Seen(x, id(x), ((), (), 0), x.requires_grad)
        storage = internals.storage_id(x)
        base = internals.view_base(x)
        # `y.detach().requires_grad_()` starts a graph of its own, which no gradient leaves.
        new_leaf = base.is_leaf and storage in self.made and id(base) not in self.true_leaves
        has_gradient = x.requires_grad and torch.is_grad_enabled() and not new_leaf
        return Seen(x, storage, (tuple(x.shape), x.stride(), int(x.storage_offset())), has_gradient)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.function_modes_disabled():
            return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs: list[Seen] = []

        def seen(item: Any) -> Any:
            if isinstance(item, Tensor):
                inputs.append(self.see(item))
                return inputs[-1]
            return tuple(map(seen, item)) if isinstance(item, list | tuple) else item

        arguments = seen(args)
        keywords = {key: seen(item) for key, item in kwargs.items()}
        targets = [
            arguments[n] if n < len(args) else keywords.get(name)
            for n, name in internals.written_arguments(op)
        ]
        written = [] if is_view_op(op) else [x for x in internals.tree_leaves(targets) if x is not None]
        self._refuse_lasting_effects(op, args, kwargs, written)
        result = op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self.literals[internals.storage_id(result)] = result.clone()
        parts = result if isinstance(result, list | tuple) else (result,)
        results = [self.see(x) if isinstance(x, Tensor) else None for x in parts]
        if not (is_view_op(op) or written) or op is aten.lift_fresh.default:
            self.made.update(x.storage for x in results if x)
        value = None if any(results) or isinstance(result, list | tuple) else result
        self.ops.append(Op(op, arguments, keywords, inputs, written, results, value, self.call))
        return result

    def _refuse_lasting_effects(
        self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Seen]
    ) -> None:
        name = op_name(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.abort(f"it draws random numbers, in {name}")
        if "batch_norm" in name and "backward" not in name and any(x is True for x in args):
            # The op's schema does not tell that it updates the running statistics.
            self.abort(MixesRows())
        for target in written:
            if target.storage in self.argument_storages:
                self.abort("it changes an argument in place")
            if target.storage in self.made:
                continue
            counts = (
                name == "add_" and type(args[1]) in (int, float) and not (kwargs or args[0].requires_grad)
            )
            if not counts:
                self.abort("it changes a tensor of its own in place")
            self.counters.append((args[0], args[1]))


active: ContextVar[Dispatcher | None] = ContextVar("active_trace", default=None)


def refuse_tracing(reason: str) -> None:
    """If a `Trace` is in progress, end it with this reason. For functions whose ops depend on their data."""
    if dispatcher := active.get():
        dispatcher.abort(reason)


class TracedCall(Call):
    """Tells the dispatcher's trace which torch function is running, and what that trace cannot see."""

    def __init__(
        self, dispatcher: Dispatcher, function: Callable[..., Any], arguments: Sequence[Tensor]
    ) -> None:
        self.dispatcher = dispatcher
        super().__init__(function, arguments, undoes=True)

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        dispatcher = self.dispatcher
        if name in _PRODUCTS and any(map(_is_small_and_sparse, args)):
            args = [x.to_dense() if _is_small_and_sparse(x) else x for x in args]
            func = _PRODUCTS[name] or func
        if name in _HOOKS:
            dispatcher.abort(f"it uses {name.strip('_')} on a tensor")
        if name in ("numpy", "__array__") and args[0].requires_grad:
            dispatcher.abort(f"it reads a tensor's values into Python, with {name}")
        dispatcher.call = len(self.records) - 1
        first = len(dispatcher.ops)
        try:
            result = self._subscript(*args) if name == "__getitem__" else func(*args, **kwargs)
            if any(each.op is aten.lift_fresh.default for each in dispatcher.ops[first:]):
                self._show_elements(name, [*args, *kwargs.values()], result)
            return result
        finally:
            dispatcher.call = None

    def _subscript(self, x: Tensor, index: Any) -> Tensor:
        """Torch reads an index with no axes into Python. With one axis, it stays a value of the program."""
        parts = index if isinstance(index, tuple) else (index,)
        tensors = [part for part in parts if isinstance(part, Tensor | list)]
        made = self.dispatcher.made
        if not tensors or not all(
            isinstance(part, Tensor)
            and not part.ndim
            and part.dtype != torch.bool
            and internals.storage_id(part) in made
            for part in tensors
        ):
            return x[index]
        shape = x[tuple(0 if isinstance(part, Tensor) else part for part in parts)].shape
        return x[tuple(part.reshape(1) if isinstance(part, Tensor) else part for part in parts)].reshape(
            shape
        )

    def _show_elements(self, name: str, arguments: list[Any], result: Any) -> None:
        """Torch reads tensors within a list, as in `torch.tensor([t, 1.0])`, without the dispatcher."""
        if name in _CONSTRUCTORS:
            elements = [
                x for each in arguments if isinstance(each, list | tuple) for x in internals.tree_leaves(each)
            ]
        else:  # an index, where only a list becomes a tensor
            elements = [x for each in _lists_in(arguments) for x in internals.tree_leaves(each)]
        if name in _CONSTRUCTORS and len(elements) == result.numel():
            with torch.no_grad():
                for target, element in zip(result.view(-1), elements, strict=True):
                    if isinstance(element, Tensor):
                        target.copy_(element.reshape(()))
        else:
            self.dispatcher.reads += [x for x in elements if isinstance(x, Tensor)]


def _is_small_and_sparse(x: Any) -> bool:
    """A sparse tensor that needs a gradient is left alone, since that has a layout of its own."""
    is_sparse = isinstance(x, Tensor) and x.layout != torch.strided
    return is_sparse and x.numel() <= _MAX_DENSIFIED and not x.requires_grad


def _lists_in(items: Sequence[Any]) -> list[list[Any]]:
    nested = [x for item in items if isinstance(item, tuple) for x in _lists_in(item)]
    return [item for item in items if isinstance(item, list)] + nested
