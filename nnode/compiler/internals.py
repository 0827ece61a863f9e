"""Every private name of torch that nnode uses. It uses none of llvmlite's.

`tests/compiler/test_internals.py` checks what each is relied on to do, so a new release of torch that changes
one fails there first.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
function_modes_disabled: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction

concatenate_flat = torch._C._nn.flatten_dense_tensors
"""Flattens tensors and joins them, in one call."""
split_like = torch._C._nn.unflatten_dense_tensors
"""The inverse of `concatenate_flat`: views of a flat tensor, in the shapes of the given ones."""

add_each = torch._foreach_add_
multiply_each = torch._foreach_mul
norm_of_each = torch._foreach_norm
"""`Tensor.add_`, `mul` and `norm` over lists of tensors, in one call."""

fused_adam = torch._fused_adam_
"""One Adam update of lists of tensors, as `torch.optim.Adam(fused=True)` makes it."""

next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Autograd numbers the nodes that a thread creates. This is the number that the next one gets."""
graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
"""Within a backward pass, whether it was started with `retain_graph`."""
is_grads_batch: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
"""Whether a tensor hides the batch of `is_grads_batched`."""
func_transform_is_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
func_transforms_suspended: Callable[[], AbstractContextManager[None]] = torch._C._DisableFuncTorch
is_func_wrapper: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import `torch._dynamo`, which takes most of a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def forward_ad_is_active() -> bool:
    """Whether the caller is within `torch.autograd.forward_ad.dual_level`."""
    return forward_ad._current_level >= 0


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor within the wrappers of `torch.func` that differentiate. One of `vmap` stays."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` maps over the tensor."""
    return torch._C._functorch.is_batchedtensor(unwrapped(tensor))


def dynamo_is_loaded() -> bool:
    """Whether `torch.compile` may be in use."""
    return "torch._dynamo" in sys.modules


def uncompiled(function: Any) -> Any:
    """The module within one that `torch.compile` made, or else the function itself."""
    return (
        vars(function)["_modules"].get("_orig_mod", function)
        if isinstance(function, torch.nn.Module)
        else function
    )


def convert_module(module: torch.nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer by a function of it, as `Module.to` does."""
    module._apply(function)


def sequence_number(node: Any) -> int:
    """That of an autograd node. The nodes of leaves have the largest possible one."""
    return node._sequence_nr()


def is_custom_function(node: Any) -> bool:
    """Whether an autograd node belongs to a `torch.autograd.Function`, in Python or in C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


@cache
def _saved_names(kind: Any) -> list[str]:
    return [
        name.removeprefix("_raw")
        for name in dir(kind)
        if name.startswith("_raw_saved_") and name != "_raw_saved_tensors"
    ]


def saved_tensors(node: Any) -> list[Tensor]:
    """What an autograd node keeps for its backward pass."""
    is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    saved = (
        node.saved_tensors if is_function else [getattr(node, name) for name in _saved_names(node.__class__)]
    )
    return [x for x in tree_leaves(saved) if isinstance(x, Tensor)]


def map_batched(function: Callable[..., Sequence[Any]], tensors: Sequence[Any]) -> list[Any]:
    """Apply a function to each entry of the batch that `is_grads_batched` hides in tensors, which may be
    None."""
    if not any(x is not None and is_grads_batch(x) for x in tensors):
        return list(function(*tensors))
    vmap: Any = torch._C
    level = vmap._vmapmode_increment_nesting() - 1
    vmap._vmapmode_decrement_nesting()
    stacks = [None if x is None else torch._remove_batch_dim(x, level, 1, 0) for x in tensors]
    size = max(len(x) for x in stacks if x is not None)
    vmap._vmapmode_decrement_nesting()  # within that mode, no random number may be drawn
    try:
        results = [function(*(None if x is None else x[n % len(x)] for x in stacks)) for n in range(size)]
    finally:
        vmap._vmapmode_increment_nesting()
    return [
        None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level)
        for parts in zip(*results, strict=True)
    ]


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether user code runs, or `.grad` is filled in, when the tensor's gradient is computed."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)


@contextmanager
def gradient_hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, a gradient by these tensors neither runs their hooks nor changes their `.grad`."""
    hooks = [(x._backward_hooks, dict(x._backward_hooks)) for x in tensors if x._backward_hooks]
    retained = [(x, x.grad) for x in tensors if x.retains_grad]
    for table, _ in hooks:
        table.clear()
    for x, _ in retained:
        x.grad = None
    try:
        yield
    finally:
        for table, functions in hooks:
            table.update(functions)
        for x, gradient in retained:
            x.grad = gradient


def version(tensor: Tensor) -> int:
    """A count that rises with each write in place. Tensors made under `inference_mode` have none."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that autograd sees this one as a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    """The same number for all tensors that share memory, as long as one of them lives."""
    return tensor.untyped_storage()._cdata


@cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that an ATen op writes into."""
    arguments = enumerate(op._schema.arguments)
    return tuple((n, a.name) for n, a in arguments if a.alias_info and a.alias_info.is_write)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Torch's own definition of an ATen op in terms of simpler ones, if it has one."""
    return torch._decomp.decomposition_table.get(op)


def pull_back(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` with `retain_graph` and `allow_unused`, for arguments known to be valid.

    The public function's checks are a third of a small call's time, and import sympy on first use.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    arguments = tuple(outputs), tuple(cotangents), True, create_graph, tuple(inputs)
    return engine.run_backward(*arguments, allow_unreachable=True, accumulate_grad=False)


def apply_unwrapped(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its search for the wrappers of `torch.func`, for callers that have none."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def suspend_saved_tensor_hooks() -> list[Any]:
    """Switch off the `saved_tensors_hooks` that are in force, and return them for `resume_...`."""
    autograd: Any = torch._C._autograd
    suspended = []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        suspended.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    return suspended


def resume_saved_tensor_hooks(suspended: list[Any]) -> None:
    """Switch on again what `suspend_saved_tensor_hooks` returned."""
    for hooks in reversed(suspended):
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def linked_function(name: str) -> int:
    """The address of a C function in a library that torch is linked against, or 0 if there is none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def dopri8_coefficients() -> tuple[tuple[tuple[float, ...], ...], tuple[float, ...], tuple[float, ...]]:
    """The stage, solution and error weights of torchdiffeq's eighth-order method."""
    from torchdiffeq._impl.dopri8 import _DOPRI8_TABLEAU as table

    stages = tuple(tuple(row.tolist()) for row in table.beta)
    return stages, tuple(table.c_sol.tolist()), tuple(table.c_error.tolist())
