"""The Jacobian of a stage's residuals by autograd, for stages that have none of their own."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nnode.contract import Stage
from nnode.errors import ModelError
from nnode.leastsq import jacobian_rows

BLOCK_RESIDUALS = 64
"""The residuals in each part of a batch that is split."""


def residuals_of(stage: Stage, batch: Any) -> Tensor:
    """Return the stage's residuals on `batch` as one vector."""
    residuals = stage.loss(batch).residuals
    if residuals is None:
        raise ModelError(f"The stage {stage.name} is least squares, but its loss has no residuals.")
    return residuals.reshape(-1)


def autograd_jacobian(stage: Stage, batch: Any, parameters: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield blocks of (residuals [n], Jacobian [n, weights]) that cover the stage's residuals on `batch`.

    Each residual costs a backward pass over the batch that it came from, so the batch of a `rowwise` stage
    is split into small ones.
    """
    whole = residuals_of(stage, batch)
    if not stage.rowwise:
        yield from jacobian_rows(whole, parameters)
        return
    count, done = max(min(len(whole) // BLOCK_RESIDUALS, len(batch[0]) // 2), 1), 0
    for part in zip(*(tensor.tensor_split(count) for tensor in batch), strict=True):
        own = residuals_of(stage, part)
        expected = whole.detach()[done : done + len(own)]
        # A loss that is a mean gives a part larger residuals than the whole batch does, so rescale them.
        own = own * (expected.norm() / own.detach().norm() if own.any() else (len(own) / len(whole)) ** 0.5)
        # If they still differ, the model mixes rows, as batch normalisation does, and cannot be split.
        if not done and (own - expected).norm() > 1e-3 * expected.norm():
            yield from jacobian_rows(whole, parameters)
            return
        yield from jacobian_rows(own, parameters)
        done += len(own)
