"""The Jacobian of a stage's residuals by autograd, for stages that have none of their own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nnode.contract import Stage
from nnode.errors import ModelError, SolverError

BLOCK_RESIDUALS = 64
CHUNK_CELLS = 2**16


def residuals_of(stage: Stage, batch: Any) -> Tensor:
    residuals = stage.loss(batch).residuals
    if residuals is None:
        raise ModelError(f"The stage {stage.name} is least squares, but its loss has no residuals.")
    return residuals.reshape(-1)


def blocks(stage: Stage, batch: Any, parameters: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Residuals with their rows of the Jacobian.

    Each row costs a backward pass over the batch that it came from, so independent examples go in small ones.
    """
    whole = residuals_of(stage, batch)
    if not stage.rowwise:
        yield from _rows(whole, parameters)
        return
    count, done = max(min(len(whole) // BLOCK_RESIDUALS, len(batch[0]) // 2), 1), 0
    for part in zip(*(tensor.tensor_split(count) for tensor in batch), strict=True):
        own = residuals_of(stage, part)
        expected = whole.detach()[done : done + len(own)]
        # A mean scales the residuals by its count, and a sum does not.
        own = own * (expected.norm() / own.detach().norm() if own.any() else (len(own) / len(whole)) ** 0.5)
        # The user's own model may mix rows after all, as batch normalisation does.
        if not done and (own - expected).norm() > 1e-3 * expected.norm():
            yield from _rows(whole, parameters)
            return
        yield from _rows(own, parameters)
        done += len(own)


def _rows(residuals: Tensor, parameters: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    places = torch.arange(len(residuals), device=residuals.device)
    for chunk in places.split(max(1, CHUNK_CELLS // len(residuals))) if len(residuals) else ():
        try:
            rows = pull_back(residuals, parameters, (chunk[:, None] == places).to(residuals.dtype))
        except SolverError:
            raise
        except RuntimeError:
            # A custom autograd function, such as a solve, takes one cotangent at a time.
            rows = torch.cat([pull_back(residuals[place], parameters) for place in chunk])
        yield residuals.detach()[chunk], rows


def pull_back(output: Tensor, parameters: list[Tensor], cotangents: Tensor | None = None) -> Tensor:
    """A row of flat gradients for each cotangent, or one row for a scalar `output`."""
    batched = cotangents is not None
    parts = torch.autograd.grad(
        output, parameters, cotangents, retain_graph=True, allow_unused=True, is_grads_batched=batched
    )
    rows = 1 if cotangents is None else len(cotangents)
    columns = [
        parameter.new_zeros(rows, parameter.numel()) if part is None else part.reshape(rows, -1)
        for parameter, part in zip(parameters, parts, strict=True)
    ]
    return torch.cat(columns, dim=1)
