"""What the `adjoint_*` arguments of torchdiffeq, torchsde and torchcde ask for."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _is_same(a: Any, b: Any) -> bool:
    """Whether two settings are equal. They may hold tensors, within lists and dictionaries."""
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_is_same(a.get(key), b.get(key)) for key in a.keys() | b.keys())
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_is_same, a, b, strict=True))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


def without_norm(options: dict[str, Any] | None) -> dict[str, Any]:
    """The options that the backward solve inherits."""
    return {key: value for key, value in (options or {}).items() if key != "norm"}


def _without_savings(options: dict[str, Any] | None) -> dict[str, Any]:
    """Leave out the options that only save work in a backward solve, which the exact adjoint does better."""
    options = {key: value for key, value in (options or {}).items() if key != "max_num_steps"}
    return without_norm(options) if options.get("norm") == "seminorm" else options


def asks_for_continuous_adjoint(settings: dict[str, Any]) -> bool:
    """Whether one of these arguments of `odeint_adjoint` makes the backward solve differ."""
    forward = settings | {"method": settings.get("method") or "dopri5"}
    forward["options"] = _without_savings(without_norm(settings.get("options")))
    backward = {name: settings.get(f"adjoint_{name}") for name in ("rtol", "atol", "method")}
    if settings.get("adjoint_options") is not None:
        backward["options"] = _without_savings(settings["adjoint_options"])
    return any(x is not None and not _is_same(x, forward[name]) for name, x in backward.items())


def listed_parameters(func: Any, adjoint_params: Iterable[Tensor] | None) -> list[Tensor]:
    """Those of `adjoint_params`, or by default of the module's parameters, that need a gradient now."""
    if adjoint_params is None:
        adjoint_params = func.parameters() if isinstance(func, torch.nn.Module) else ()
    return [x for x in adjoint_params if x.requires_grad] if torch.is_grad_enabled() else []


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ys: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [(x.shape, x.dtype, x.device) for x in parameters]
        return ys.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent, *(torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.zeros)


def with_zero_gradients(result: Any, parameters: list[Tensor]) -> Any:
    """The same result, giving zeros and not None to the parameters that it does not depend on."""
    if isinstance(result, tuple):
        return tuple(with_zero_gradients(part, parameters) for part in result)
    direct = {
        id(getattr(node, "variable", None)) for node, _ in getattr(result.grad_fn, "next_functions", ())
    }
    unsure = [x for x in parameters if id(x) not in direct]
    return _ZeroGradients.apply(result, *unsure) if unsure else result
